"""Decide which sequences share a row, from their lengths and shared prefixes alone.

Neighbours in sorted order that share a long prefix are first merged into a segment, which stays
together. Segments then fill rows of equal width as exactly as possible.
"""

import math
from typing import NamedTuple

import numpy as np

# Large segments fill rows badly, so a merge must save at least this share of the segment's tokens.
MIN_SAVED_SHARE = 1 / 48
# On a CPU, attention over a row of this width would cost as much as the rest of a block.
BREAK_EVEN_WIDTH = 3500
CAPACITY_SLACKS = (0, 1, 2, 4, 8, 16)  # slots beyond an even division of the tokens

type Rows = list[list[int]]  # the indices of the items in each row


class Segment(NamedTuple):
    sequence_indices: range
    size: int  # tokens, without the prefix that every row starts with


def assign_rows(
    lengths: np.ndarray,
    prefix_lengths: np.ndarray,
    row_width: int,
    max_segment_size: int,
    width_multiple: int,
) -> Rows:
    """Return the indices of each row's sequences, in ascending order.

    Args:
        lengths: (N,), the lengths of the sorted sequences.
        prefix_lengths: (N,), how many tokens each shares with the one before it.
        row_width: The preferred number of slots in a row.
        max_segment_size: The most tokens that a merge may give a segment.
        width_multiple: Above 1, rows have a fixed width, which is a multiple of this.
            At 1, several widths are tried and the cheapest is taken.
    """
    root_length = int(prefix_lengths[1:].min()) if len(lengths) > 1 else 0
    segments = merge_sequences(
        (lengths - root_length).tolist(),
        (prefix_lengths - root_length).tolist(),
        max_segment_size - root_length,
    )
    sizes = [max(1, segment.size) for segment in segments]
    if width_multiple > 1:
        width = round_up(max(row_width, root_length + max(sizes)), width_multiple)
        rows = fill_rows(sizes, width - root_length)
    else:
        rows = find_cheapest_rows(sizes, root_length, row_width)
    return [
        [index for item in sorted(row) for index in segments[item].sequence_indices] for row in rows
    ]


def merge_sequences(lengths: list[int], prefix_lengths: list[int], max_size: int) -> list[Segment]:
    """Merge neighbouring sequences into segments, longest shared prefix first."""
    # Each segment is recorded at its first index, and its first index at its last one.
    sizes = list(lengths)
    last_indices = list(range(len(lengths)))
    first_indices = list(range(len(lengths)))
    for right in sorted(range(1, len(lengths)), key=prefix_lengths.__getitem__, reverse=True):
        left = first_indices[right - 1]
        saved = prefix_lengths[right]
        size = sizes[left] + sizes[right] - saved
        adds_nothing = size == max(sizes[left], sizes[right])
        if adds_nothing or (size <= max_size and saved >= MIN_SAVED_SHARE * size):
            sizes[left] = size
            last_indices[left] = last_indices[right]
            first_indices[last_indices[right]] = left

    segments = []
    first = 0
    while first < len(lengths):
        segments.append(Segment(range(first, last_indices[first] + 1), sizes[first]))
        first = last_indices[first] + 1
    return segments


def find_cheapest_rows(sizes: list[int], root_length: int, row_width: int) -> Rows:
    """Try a few row counts, and return the rows with the least arithmetic, attention included."""

    def estimate_cost(rows: Rows) -> float:
        width = root_length + max(sum(sizes[item] for item in row) for row in rows)
        return len(rows) * width * (1 + width / BREAK_EVEN_WIDTH)

    usual_count = math.ceil(sum(sizes) / max(*sizes, row_width))
    candidates = []
    for row_count in sorted({usual_count, max(1, usual_count - 1), math.ceil(usual_count / 2)}):
        even_capacity = max(*sizes, math.ceil(sum(sizes) / row_count))
        for slack in CAPACITY_SLACKS:
            candidates.append(fill_rows(sizes, even_capacity + slack))
            if len(candidates[-1]) <= row_count:
                break
    return min(candidates, key=estimate_cost)


def fill_rows(sizes: list[int], capacity: int) -> Rows:
    """Give each row the largest remaining item, and the items that fill its `capacity` best."""
    remaining: dict[int, list[int]] = {size: [] for size in sorted(set(sizes), reverse=True)}
    for item, size in enumerate(sizes):
        remaining[size].append(item)
    rows = []
    while remaining:
        row_sizes = choose_row_sizes(remaining, capacity)
        repeat_count = min(len(remaining[size]) // row_sizes.count(size) for size in row_sizes)
        for _ in range(repeat_count):
            rows.append([remaining[size].pop() for size in row_sizes])
        for size in set(row_sizes):
            if not remaining[size]:
                del remaining[size]
    return rows


def choose_row_sizes(remaining: dict[int, list[int]], capacity: int) -> list[int]:
    """Solve subset sum for one row. `remaining` has the items by size, largest first."""
    largest = next(iter(remaining))
    capacity -= largest
    sums = 1  # bit n is set if some of the items so far add up to n
    history = []
    for size, items in remaining.items():
        if size > capacity:
            continue
        available_count = len(items) - 1 if size == largest else len(items)
        for _ in range(min(available_count, capacity // size)):
            history.append((size, sums))
            sums |= sums << size
        if sums >> capacity & 1:
            break

    sums_that_fit = sums % 2 ** (capacity + 1)
    target = sums_that_fit.bit_length() - 1
    row_sizes = [largest]
    for size, sums_without in reversed(history):
        if not sums_without >> target & 1:
            row_sizes.append(size)
            target -= size
    return row_sizes


def round_up(size: int, multiple: int) -> int:
    """Round `size` up to a `multiple`, and to one of four values in each doubling."""
    lower_power = 2 ** max(0, size.bit_length() - 1)
    step = max(multiple, lower_power // 4)
    return math.ceil(size / step) * step
