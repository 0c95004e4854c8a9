"""Training examples, and how they are drawn into batches and split into micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gpt2.packing import ROW_WIDTH, Ids, count_tokens
from tasks.losses import Answers, LossError

ROLES = ("gold", "chosen", "rejected", "mismatched")
ABSENT = -1
LENGTH_GROUP_BATCHES = 16  # long examples are sorted by length within this many batches
SORT_KEY_TOKENS = 16  # of a prompt, when examples are sorted for scoring


class Pair(NamedTuple):
    """The index of the example's answer that plays each role."""

    gold: int = ABSENT
    chosen: int = ABSENT
    rejected: int = ABSENT
    mismatched: int = ABSENT
    tie: bool = False
    weight: float = 1.0


@dataclass(slots=True)
class Example:
    """One prompt with all of its answers. For a classifier these are the classes."""

    prompt: Ids
    answers: Sequence[Ids]
    pairs: Sequence[Pair] = (Pair(gold=0),)
    reference: Tensor | None = None  # (answers,): their log-probabilities before training
    forks: Sequence[int] = ()  # how many prompt tokens each answer follows, if not all of them

    @property
    def size(self) -> int:
        """The number of tokens that the model must read."""
        return count_tokens(self.prompt, self.answers)


class PairTable(NamedTuple):
    """The pairs of some examples as tensors: what a loss reads, once it has been `scored`."""

    roles: tuple[str, ...]  # those that every pair has
    answer_indices: Tensor  # (roles, pairs): into the answers of all the examples
    reference: Tensor | None  # (roles, pairs): the reference model's log-probabilities
    tokens: Tensor  # (roles, pairs): each answer's token count
    step_tokens: Tensor  # (roles,): its mean over the optimiser step
    tie: Tensor  # (pairs,)
    share: Tensor  # (pairs,): each pair's weight in the step's loss
    logps: Tensor | None = None  # (roles, pairs)

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "PairTable":
        """Build the table of all pairs of `examples`. Their shares add up to 1."""
        pairs = [pair for example in examples for pair in example.pairs]
        columns = dict(zip(Pair._fields, zip(*pairs, strict=True), strict=True))
        roles = tuple(role for role in ROLES if ABSENT not in columns[role])
        first_answers = np.cumsum([0] + [len(example.answers) for example in examples[:-1]])
        offsets = np.repeat(first_answers, [len(example.pairs) for example in examples])
        own_indices = np.array([columns[role] for role in roles], np.int64).reshape(-1, len(pairs))
        answer_indices = torch.from_numpy(own_indices + offsets)

        references = [example.reference for example in examples if example.reference is not None]
        reference = None
        if len(references) == len(examples):
            reference = torch.cat(references)[answer_indices]
        lengths = [float(len(answer)) for example in examples for answer in example.answers]
        tokens = torch.tensor(lengths)[answer_indices]
        weights = np.array(columns["weight"], np.float32)
        share = torch.from_numpy(weights / weights.sum())
        tie = torch.from_numpy(np.array(columns["tie"], bool))
        return cls(roles, answer_indices, reference, tokens, tokens @ share, tie, share)

    def select(self, pair_indices: range, first_answer: int, length: int) -> "PairTable":
        """Return the table of one micro-batch, whose answers begin at the index `first_answer`.

        It is padded to `length` pairs with copies of the last, which have no share.
        """
        columns = (pair_indices.start + torch.arange(length)).clamp(max=pair_indices[-1])
        is_padding = torch.arange(length) >= len(pair_indices)
        return self._replace(
            answer_indices=self.answer_indices[:, columns] - first_answer,
            reference=None if self.reference is None else self.reference[:, columns],
            tokens=self.tokens[:, columns],
            tie=self.tie[columns],
            share=self.share[columns].masked_fill(is_padding, 0),
        )

    def scored(self, logps: Tensor) -> "PairTable":
        """Return the table with the policy's log-probabilities, given as `logps` (answers,)."""
        return self._replace(logps=logps[self.answer_indices])

    def get_answers(self, role: str) -> Answers:
        """Return the answer that plays `role` in each pair."""
        if role not in self.roles:
            raise LossError(f"it reads the {role} answer; register it with that among its `reads`")
        assert self.logps is not None, "call `scored` first"
        row = self.roles.index(role)
        reference = None if self.reference is None else self.reference[row]
        return Answers(self.logps[row], reference, self.tokens[row], self.step_tokens[row])

    @property
    def gold(self) -> Answers:
        return self.get_answers("gold")

    @property
    def chosen(self) -> Answers:
        return self.get_answers("chosen")

    @property
    def rejected(self) -> Answers:
        return self.get_answers("rejected")

    @property
    def mismatched(self) -> Answers:
        return self.get_answers("mismatched")


def draw_batches(
    examples: Sequence[Example], batch_size: int, seed: int, epoch: int
) -> list[list[Example]]:
    """Shuffle `examples` into batches, by `seed` and `epoch` alone, so that a run can resume."""
    random = np.random.default_rng([seed, epoch])
    order = random.permutation(len(examples))
    sizes = np.array([example.size for example in examples])
    # Short examples fill rows evenly in any mix. Long ones get a row each, so they are grouped
    # with others of their length.
    if sizes.mean() > ROW_WIDTH:
        groups = np.arange(len(order)) // (LENGTH_GROUP_BATCHES * batch_size)
        order = order[np.lexsort((sizes[order], groups))]
    starts = random.permutation(range(0, len(order), batch_size))
    return [[examples[index] for index in order[start : start + batch_size]] for start in starts]


def split_by_tokens(sizes: ArrayLike, token_budget: int) -> list[slice]:
    """Split examples of `sizes` tokens into consecutive micro-batches within `token_budget`.

    A longer example is a micro-batch by itself.
    """
    tokens = np.asarray(sizes)
    costs = tokens * (1 + tokens / 1024)  # attention's memory grows with the square
    cumulative_costs = np.concatenate([[0], costs.cumsum()])
    micro_batches = []
    start = 0
    while start < len(tokens):
        limit = cumulative_costs[start] + token_budget
        end = max(start + 1, int(cumulative_costs.searchsorted(limit, side="right")) - 1)
        micro_batches.append(slice(start, end))
        start = end
    return micro_batches


def split_for_scoring(
    examples: Sequence[Example], sizes: np.ndarray, token_budget: int
) -> list[np.ndarray]:
    """Return the indices of each micro-batch of `examples`, whose token counts are `sizes`.

    Examples longer than a row go first, longest first, so that the memory that they free fits all
    later ones. The others are sorted by prompt, so that packing can share long prefixes.
    """
    keys = [list(example.prompt[:SORT_KEY_TOKENS]) for example in examples]
    order = np.array(sorted(range(len(examples)), key=keys.__getitem__))
    short = order[sizes[order] <= ROW_WIDTH]
    long = order[sizes[order] > ROW_WIDTH]
    long = long[np.argsort(-sizes[long], kind="stable")]
    return [
        indices[micro_batch]
        for indices in (long, short)
        for micro_batch in split_by_tokens(sizes[indices], token_budget)
    ]


def split_batch(
    batch: Sequence[Example],
    token_budget: int,
    pad_to_bucket: Callable[[int, int], int],
    shard: slice,
) -> Iterator[tuple[list[Example], PairTable]]:
    """Yield the micro-batches of `batch[shard]`, each within `token_budget`, with their tables.

    Each pair keeps its share of the whole batch. `pad_to_bucket` is the runtime's method.
    """
    table = PairTable.of(batch)
    first_pairs = np.cumsum([0] + [len(example.pairs) for example in batch]).tolist()
    first_answers = np.cumsum([0] + [len(example.answers) for example in batch]).tolist()
    shard_indices = range(len(batch))[shard]
    for micro_batch in split_by_tokens([example.size for example in batch[shard]], token_budget):
        indices = shard_indices[micro_batch]
        pair_indices = range(first_pairs[indices.start], first_pairs[indices.stop])
        length = pad_to_bucket(len(pair_indices), 256)
        examples = [batch[index] for index in indices]
        yield examples, table.select(pair_indices, first_answers[indices.start], length)
