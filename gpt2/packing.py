"""Lay a batch out in a few full rows, so that almost no work goes to padding or repeats.

    token      Review :  dull  film  bad   fine  play  good  .
    part       shared    1, 2  1     ans.  ans.  2     3     padding
    position   0      1  2     3     4     4     3     2     0

A token's hidden state depends only on the tokens before it, so sequences that start alike can
share those tokens. Each row is a prefix tree of several sequences, written depth first. Above,
prompts 1 and 2 share `Review: dull`, and prompt 1 has two answers.

The model needs no change for this. `positions` holds each token's depth in the tree, and the mask
lets a token attend only to its ancestors. Shapes use N sequences of at most L tokens, in B rows
of T slots.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gpt2.bin_packing import assign_rows, round_up

type Ids = Sequence[int]

# Wider rows share more tokens and are easier to fill, but attention costs the square of the width.
ROW_WIDTH = 128
WIDTH_MULTIPLE = 64  # of rounded rows


class Packed(NamedTuple):
    ids: Tensor  # (B, T)
    positions: Tensor  # (B, T)
    attention_end: Tensor  # (B, T): the column after each token's last descendant
    read: Tensor  # the tokens whose hidden states are needed, as indices into B·T

    def mask(self) -> Tensor:
        """Return (B, 1, T, T), True where the key is the query or one of its ancestors."""
        columns = torch.arange(self.ids.size(1), device=self.ids.device)
        query_columns = columns[:, None]  # (T, 1)
        is_earlier = columns <= query_columns  # (T, T)
        return is_earlier & (query_columns < self.attention_end[:, None, None, :])


def pack(
    prompts: Sequence[Ids],
    answers: Sequence[Sequence[Ids]] | None = None,
    rounded: bool = False,
    forks: Sequence[Sequence[int]] | None = None,
    share_rows: bool = True,
    row_width: int = ROW_WIDTH,
) -> Packed:
    """Pack prompts, with or without answers, into rows.

    Args:
        prompts: The token ids of each prompt. None may be empty.
        answers: The answers to each prompt. `read` then lists the token before each answer
            token, answer by answer. Without answers, it lists each prompt's last token.
        rounded: Make T a multiple of `WIDTH_MULTIPLE`, as a GPU's fast kernels need.
        forks: For each answer, how many of its prompt's tokens it follows. The default is all.
        share_rows: False turns packing off, so that each sequence gets a row of its own.
        row_width: The preferred T. Rows are wider if one prompt with its answers needs it.
    """
    if answers is None:
        sequences = prompts
        read_counts = [1] * len(prompts)
        max_tree_size = row_width
    else:
        sequences, read_counts = join_answers(prompts, answers, forks)
        max_tree_size = max(row_width, *map(count_tokens, prompts, answers))

    tokens = pad_sequences(sequences)  # (N, L)
    if share_rows:
        order = sort_sequences(tokens)
        lengths = (tokens[order] >= 0).sum(axis=1)
        prefix_lengths = count_shared_tokens(tokens[order])
        width_multiple = WIDTH_MULTIPLE if rounded else 1
        rows = assign_rows(lengths, prefix_lengths, row_width, max_tree_size, width_multiple)
        order = order[np.concatenate(rows)]
        sequences_per_row = [len(row) for row in rows]
    else:
        order = np.arange(len(tokens))
        sequences_per_row = [1] * len(tokens)

    packed, slots = write_prefix_trees(tokens[order], sequences_per_row, rounded)
    slots = slots[np.argsort(order)]  # (N, L), in the order of `sequences` again
    tokens_to_end = (tokens >= 0).sum(axis=1, keepdims=True) - np.arange(tokens.shape[1])
    is_read = (tokens_to_end > 0) & (tokens_to_end <= np.array(read_counts)[:, None])  # (N, L)
    return packed._replace(read=torch.from_numpy(slots[is_read]))


def count_tokens(prompt: Ids, answers: Sequence[Ids]) -> int:
    """Return how many tokens the model reads. An answer's last token is only predicted."""
    return len(prompt) + sum(map(len, answers)) - len(answers)


def join_answers(
    prompts: Sequence[Ids], answers: Sequence[Sequence[Ids]], forks: Sequence[Sequence[int]] | None
) -> tuple[list[Ids], list[int]]:
    """Return the model's input for each answer, and how many of its last tokens are read."""
    sequences: list[Ids] = []
    read_counts = []
    for index, prompt in enumerate(prompts):
        prompt_forks = forks[index] if forks and forks[index] else None
        for answer_index, answer in enumerate(answers[index]):
            fork = prompt_forks[answer_index] if prompt_forks else len(prompt)
            sequences.append([*prompt[:fork], *answer[:-1]])
            read_counts.append(len(answer))
    return sequences, read_counts


def pad_sequences(sequences: Sequence[Ids]) -> np.ndarray:
    """Return (N, L), with -1 after the end of each sequence."""
    lengths = np.fromiter(map(len, sequences), np.int64)
    tokens = np.full((len(sequences), lengths.max()), -1, np.int32)
    is_token = np.arange(tokens.shape[1]) < lengths[:, None]
    tokens[is_token] = np.fromiter(chain.from_iterable(sequences), np.int32)
    return tokens


def sort_sequences(tokens: np.ndarray) -> np.ndarray:
    """Return the order (N,) that sorts the sequences `tokens` (N, L) lexicographically.

    In that order, each sequence shares its longest prefix with a neighbour.
    """
    # As big-endian bytes, a whole sequence is one string, which numpy compares in one call.
    strings = (tokens + 1).astype(">u4").view(f"S{4 * tokens.shape[1]}")  # (N, 1)
    return strings[:, 0].argsort(kind="stable")


def count_shared_tokens(tokens: np.ndarray) -> np.ndarray:
    """Return (N,): the length of the prefix that each of `tokens` shares with the one before."""
    is_equal = (tokens[1:] == tokens[:-1]) & (tokens[1:] >= 0)  # (N - 1, L)
    is_shared = np.logical_and.accumulate(is_equal, axis=1)
    return np.concatenate([[0], is_shared.sum(axis=1)])


def write_prefix_trees(
    tokens: np.ndarray, sequences_per_row: Sequence[int], rounded: bool
) -> tuple[Packed, np.ndarray]:
    """Write the sequences `tokens` (N, L) into rows. Each adds the tokens that it does not share.

    Returns the rows, with `read` still empty, and each token's slot (N, L) as an index into B·T.
    """
    row_count = len(sequences_per_row)
    row_indices = np.repeat(np.arange(row_count), sequences_per_row)  # (N,)
    first_in_row = np.searchsorted(row_indices, np.arange(row_count))  # (B,)
    prefix_lengths = count_shared_tokens(tokens)
    prefix_lengths[first_in_row] = 0

    is_token = tokens >= 0
    lengths = is_token.sum(axis=1)
    new_counts = lengths - prefix_lengths
    ends = new_counts.cumsum()
    ends -= (ends - new_counts)[first_in_row][row_indices]  # (N,): the column after each sequence
    width = int(ends.max())
    if rounded:
        width = round_up(width, WIDTH_MULTIPLE)

    depths = np.arange(tokens.shape[1])
    is_new = is_token & (depths >= prefix_lengths[:, None])  # (N, L)
    slots = (row_indices * width + ends - lengths)[:, None] + depths
    # A shared token has the slot that the latest earlier sequence wrote at that depth.
    slots = np.maximum.accumulate(np.where(is_new, slots, 0), axis=0)

    ids = np.zeros(row_count * width, np.int64)
    positions = np.zeros(row_count * width, np.int64)
    attention_end = np.tile(np.arange(1, width + 1), row_count)  # padding attends to itself
    ids[slots[is_new]] = tokens[is_new]
    positions[slots[is_new]] = np.broadcast_to(depths, tokens.shape)[is_new]
    # Where a slot is repeated, numpy keeps the last value, which is the last descendant's end.
    attention_end[slots[is_token]] = ends.repeat(lengths)
    rows = torch.from_numpy(np.stack([ids, positions, attention_end])).view(3, row_count, width)
    return Packed(rows[0], rows[1], rows[2], read=torch.empty(0, dtype=torch.int64)), slots


def pad_rows(packed: Packed, row_count: int) -> Packed:
    """Return `packed` with rows of padding added, up to `row_count` rows."""
    zeros = packed.ids.new_zeros(row_count - len(packed.ids), packed.ids.size(1))
    own_ends = zeros + torch.arange(1, zeros.size(1) + 1)
    return packed._replace(
        ids=torch.cat([packed.ids, zeros]),
        positions=torch.cat([packed.positions, zeros]),
        attention_end=torch.cat([packed.attention_end, own_ends]),
    )


def pad(values: ArrayLike, length: int, fill_value: int = 0) -> Tensor:
    """Return the integers `values` as a tensor (length,), followed by `fill_value`."""
    array = np.asarray(values, dtype=np.int64)
    return torch.from_numpy(np.concatenate([array, np.full(length - len(array), fill_value)]))


def from_attention_mask(attention_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the model's `positions` (B, T) and `mask` (B, 1, T, T) for padded rows.

    `attention_mask` (B, T) is 1 at tokens and 0 at padding, as in transformers.
    """
    is_token = attention_mask.bool()
    width = is_token.size(1)
    causal = torch.ones(width, width, dtype=torch.bool, device=is_token.device).tril()
    positions = (is_token.cumsum(dim=1) - 1).clamp(min=0)
    return positions, causal & is_token[:, None, None, :]


def check_layout(positions: Tensor | None, mask: Tensor | None) -> None:
    """Refuse transformers' `attention_mask`, whose shape fits both arguments."""
    if mask is None and positions is None:
        return
    if mask is None or mask.ndim != 4 or mask.dtype != torch.bool:
        actual = "None" if mask is None else f"{mask.dtype} {tuple(mask.shape)}"
        raise ValueError(
            f"`mask` must be a boolean (B, 1, T, S), and `positions` need one, but it is {actual}. "
            "For an attention_mask of transformers, call "
            "model(ids, *gpt2.packing.from_attention_mask(attention_mask))."
        )
