"""From examples to the log-probability of each of their answers.

A scorer is all that the trainer knows of a model. `TextScorer` scores answers of any length;
`ClassScorer` treats each class as a one-token answer, normalised over the classes.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpt2 import GPT2, Runtime
from gpt2.fast.fused_head import can_fuse_head, compute_target_logps
from gpt2.packing import Ids, Packed, pad
from gpt2.progress import create_progress_bar
from tasks.batches import Example, split_for_scoring

IGNORE_INDEX = -100  # the target for which torch's cross-entropy is zero
HEAD_CHUNK_TOKENS = 256  # logits of one size reuse each other's memory; of many, they fragment it


class Scores(NamedTuple):
    logps: Tensor  # (answers,): each summed over its tokens
    prompt_nll: Tensor | None = None  # (answers,): per token of each one's prompt, if requested


class Targets(NamedTuple):
    """The tokens to be predicted. Texts that start alike share their predictions."""

    ids: Tensor  # (predictions,): one for each hidden state that is read
    prediction_indices: Tensor  # (answer tokens,): the prediction of each token of each answer
    answer_indices: Tensor  # (answer tokens,): the answer that each token belongs to


class Scorer(nn.Module):
    """`self(*self.build_inputs(examples))` gives the scores of every answer, in order.

    `inputs` is the host's work and `forward` the device's. Some devices get inputs padded to
    a few shapes, so the answers' scores may be followed by padding.

    Args:
        model: The GPT-2, which the caller moves to the runtime's device.
        runtime: The device, precision and acceleration.
        token_budget: The tokens in a micro-batch.
    """

    def __init__(self, model: GPT2, runtime: Runtime, token_budget: int) -> None:
        super().__init__()
        self.model = model
        self.runtime = runtime
        self.token_budget = token_budget
        self.fuses_head = not runtime.plain and can_fuse_head(model)
        self.count_work: Callable[[float], None] = lambda token_count: None  # for a run's ETA

    def build_inputs(
        self, examples: Sequence[Example], with_prompt_nll: bool = False
    ) -> Sequence[Any]:
        """Return the arguments of `forward` for `examples`, on the host."""
        raise NotImplementedError

    def pack_answers(
        self,
        prompts: Sequence[Ids],
        answers: Sequence[Sequence[Ids]],
        forks: Sequence[Sequence[int]] | None = None,
    ) -> tuple[Packed, Targets]:
        """Pack the texts as `gpt2.packing.pack` does, and read each distinct prediction once."""
        packed = self.runtime.pack(prompts, answers, forks)
        all_answers = list(chain.from_iterable(answers))
        ids = np.fromiter(chain.from_iterable(all_answers), np.int64)  # (answer tokens,)
        answer_indices = np.repeat(range(len(all_answers)), list(map(len, all_answers)))
        # A prediction is a hidden state and a target, here combined into one integer.
        keys = (packed.read.numpy() << 32) + ids
        _, first, prediction_indices = np.unique(keys, return_index=True, return_inverse=True)

        prediction_count = self.runtime.pad_to_bucket(len(first), 128)
        token_count = self.runtime.pad_to_bucket(len(ids), 1024)
        padding_index = token_count - 1  # if there is padding, no answer has this index
        targets = Targets(
            pad(ids[first], prediction_count, IGNORE_INDEX),
            pad(prediction_indices, token_count),
            pad(answer_indices, token_count, padding_index),
        )
        return packed._replace(read=pad(packed.read.numpy()[first], prediction_count)), targets

    def compute_answer_logps(self, hidden: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return each answer's summed log-probability and its NLL per token, both (answers,).

        `hidden` (predictions, W) holds the states that predict `targets`.
        """
        logps = self.compute_token_logps(hidden, targets.ids)  # (predictions,)
        logps = logps.index_select(0, targets.prediction_indices)  # (answer tokens,)
        is_scored = targets.ids[targets.prediction_indices] != IGNORE_INDEX
        zeros = torch.zeros_like(logps)
        sums = zeros.index_add(0, targets.answer_indices, logps)
        token_counts = zeros.index_add(0, targets.answer_indices, is_scored.float())
        return sums, -sums / token_counts.clamp(min=1)

    def compute_token_logps(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the log-probability (tokens,) of each of `targets` after `hidden` (tokens, W)."""
        if self.fuses_head:  # never if `GPT2.logits` has been edited
            return compute_target_logps(self.model, hidden, targets, self.runtime)
        logps = []
        for start in range(0, len(hidden), HEAD_CHUNK_TOKENS):
            chunk = slice(start, start + HEAD_CHUNK_TOKENS)
            logits = self.model.logits(hidden[chunk])  # (tokens, vocabulary)
            logps.append(-nn.functional.cross_entropy(logits, targets[chunk], reduction="none"))
        return torch.cat(logps)

    def score(self, examples: Sequence[Example], activity: str = "scoring") -> list[Tensor]:
        """Return each example's log-probabilities (answers,), on the host, with dropout off."""

        def compute_logps(micro_batch: list[Example]) -> Tensor:
            return self(*self.runtime.move_to_device(self.build_inputs(micro_batch))).logps

        answer_counts = [len(example.answers) for example in examples]
        return self.run_inference(compute_logps, examples, answer_counts, activity)

    def run_inference(
        self,
        compute: Callable[[list[Example]], Tensor],
        examples: Sequence[Example],
        result_counts: Sequence[int],
        activity: str,
    ) -> list[Tensor]:
        """Call `compute` on micro-batches, and return `result_counts[i]` rows for example i.

        Nothing waits for the device until the end, so the host packs while a GPU computes.
        `activity` names the progress bar.
        """
        if not examples:
            return []
        self.eval()
        sizes = np.array([example.size for example in examples])
        counts = np.array(result_counts)
        budget = self.runtime.get_inference_budget(self.token_budget)
        micro_batches = split_for_scoring(examples, sizes, budget)
        results = []
        progress = create_progress_bar(activity, len(examples), "example")
        with progress, self.runtime.inference(self.model):
            for indices in micro_batches:
                result = compute([examples[index] for index in indices.tolist()])
                results.append(result[: counts[indices].sum()])
                progress.update(len(indices))
                self.count_work(sizes[indices].sum())
        order = np.concatenate(micro_batches)
        by_example = torch.cat(results).cpu().split(counts[order].tolist())
        return [by_example[index] for index in np.argsort(order).tolist()]


class TextScorer(Scorer):
    def build_inputs(
        self, examples: Sequence[Example], with_prompt_nll: bool = False
    ) -> Sequence[Any]:
        prompts = [example.prompt for example in examples]
        answers = [list(example.answers) for example in examples]
        forks = [
            list(example.forks or [len(example.prompt)] * len(example.answers))
            for example in examples
        ]
        if not with_prompt_nll:
            return self.pack_answers(prompts, answers, forks)

        # A prompt is scored as one more answer, which follows the prompt's first token.
        for prompt, prompt_answers, prompt_forks in zip(prompts, answers, forks, strict=True):
            prompt_answers.append(prompt[1:])
            prompt_forks.append(1)
        answer_counts = np.array([len(example.answers) for example in examples])
        prompt_indices = (answer_counts + 1).cumsum() - 1
        answer_indices = np.delete(np.arange(prompt_indices[-1] + 1), prompt_indices)
        length = self.runtime.pad_to_bucket(len(answer_indices), 256)
        packed, targets = self.pack_answers(prompts, answers, forks)
        prompt_indices = prompt_indices.repeat(answer_counts)
        return packed, targets, pad(answer_indices, length), pad(prompt_indices, length)

    def forward(
        self,
        packed: Packed,
        targets: Targets,
        answer_indices: Tensor | None = None,
        prompt_indices: Tensor | None = None,
    ) -> Scores:
        """If prompts are scored too, the indices (answers,) locate each answer and its prompt."""
        hidden = self.runtime.compute_hidden_states(self.model, packed)  # (predictions, W)
        logps, nll = self.compute_answer_logps(hidden, targets)
        if answer_indices is None:
            return Scores(logps)
        return Scores(logps[answer_indices], nll[prompt_indices])


class ClassScorer(Scorer):
    """`head` is a (classes, W) matrix of its own, or the id of one word for each class."""

    def __init__(
        self, model: GPT2, runtime: Runtime, token_budget: int, head: Tensor | list[int]
    ) -> None:
        super().__init__(model, runtime, token_budget)
        self.tied = not isinstance(head, Tensor)
        self.head: Tensor
        if isinstance(head, Tensor):
            self.head = nn.Parameter(head)
        else:
            self.head = nn.Buffer(torch.tensor(head))

    def features(self, states: Tensor, is_token: Tensor) -> Tensor:
        """The pooling: reduce `states` (examples, T, W) to (examples, W).

        Prompts are padded on the left, where `is_token` (examples, T) is False. The last token
        is the only one that has seen the whole prompt.
        """
        return states[:, -1]

    def compute_class_logps(self, features: Tensor) -> Tensor:
        """Return the log-probabilities (examples, classes) for `features` (examples, W)."""
        return (features @ self.get_head_weight().T).log_softmax(dim=-1)

    def get_head_weight(self) -> Tensor:
        """Return the head (classes, W). For words, these are their rows of the token embedding."""
        return self.model.token_embedding(self.head) if self.tied else self.head

    def forward(
        self, packed: Packed, state_indices: Tensor, targets: Targets | None = None
    ) -> Scores:
        """`state_indices` is as for `pool`. With `targets`, the prompts' NLL is computed too."""
        hidden = self.runtime.compute_hidden_states(self.model, packed)  # (tokens, W)
        logps = self.compute_class_logps(self.pool(hidden, state_indices))  # (examples, classes)
        if targets is None:
            return Scores(logps.flatten())
        _, nll = self.compute_answer_logps(hidden, targets)
        nll = nll[: len(logps), None].expand_as(logps)  # (examples, classes)
        return Scores(logps.flatten(), nll.flatten())

    def pool(self, hidden: Tensor, state_indices: Tensor) -> Tensor:
        """Return the features (examples, W) of the prompts' states in `hidden` (tokens, W).

        `state_indices` (examples, T) holds each prompt's indices into `hidden`; -1 is padding.
        """
        states = hidden.index_select(0, state_indices.clamp(min=0).flatten())
        return self.features(states.unflatten(0, state_indices.shape), state_indices >= 0)

    def build_inputs(
        self, examples: Sequence[Example], with_prompt_nll: bool = False
    ) -> Sequence[Any]:
        return self.pack_prompts(examples, with_prompt_nll)

    def pack_prompts(
        self, examples: Sequence[Example], with_prompt_nll: bool = False
    ) -> tuple[Packed, Tensor, Targets | None]:
        """Return the arguments of `forward` for the prompts of `examples`."""
        prompts = [example.prompt for example in examples]
        example_count = self.runtime.pad_to_bucket(len(prompts), 128)
        if self.pools_last_token and not with_prompt_nll:
            packed = self.runtime.pack(prompts)
            packed = packed._replace(read=pad(packed.read, example_count))
            return packed, torch.arange(example_count)[:, None], None

        # As the answer to its own first token, a prompt has all of its states read.
        continuations = [[[*prompt[1:], IGNORE_INDEX]] for prompt in prompts]
        packed, targets = self.pack_answers([prompt[:1] for prompt in prompts], continuations)
        lengths = pad(list(map(len, prompts)), example_count, 1)[:, None]  # (examples, 1)
        ends = lengths.cumsum(dim=0).clamp(max=len(targets.prediction_indices))
        pooled_count = 1 if self.pools_last_token else packed.ids.size(1)
        distances = torch.arange(pooled_count, 0, -1)  # (T,): from each prompt's end
        state_indices = targets.prediction_indices[(ends - distances).clamp(min=0)]
        state_indices = state_indices.where(distances <= lengths, -1)  # (examples, T)
        return packed, state_indices, targets if with_prompt_nll else None

    def create_probe_hidden_states(self) -> tuple[Tensor, Tensor]:
        """Return fixed arguments for `features`, to find out what the pooling does."""
        states = torch.arange(2 * 8 * self.model.config.width).sin().view(2, 8, -1)
        is_token = torch.arange(8) >= torch.tensor([[0], [3]])
        return self.runtime.move_to_device((states, is_token))

    @cached_property
    def pools_last_token(self) -> bool:
        """Whether `features` needs only the last state, so that the others need not be read."""
        states, is_token = self.create_probe_hidden_states()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            try:
                from_last_state = self.features(states[:, -1:], is_token[:, -1:])
            except (IndexError, RuntimeError):
                return False
            return from_last_state.equal(self.features(states, is_token))

    def compute_features(self, examples: Sequence[Example]) -> Tensor:
        """Return the features (examples, W) of `examples`, on the host, with dropout off."""

        def compute(micro_batch: list[Example]) -> Tensor:
            packed, state_indices, _ = self.runtime.move_to_device(self.pack_prompts(micro_batch))
            return self.pool(self.runtime.compute_hidden_states(self.model, packed), state_indices)

        return torch.cat(self.run_inference(compute, examples, [1] * len(examples), "features"))

    def shift_head(self, change: Tensor) -> None:
        """Add `change` (classes, W) to the head. Call it without gradients."""
        if self.tied:
            self.model.token_embedding.weight[self.head] += change
        else:
            self.head.add_(change)
