"""Seeded subsets of a data set, and the overlap of two subsets."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np

from data import InputError
from data.labels import normalize_label
from data.read_log import ReadLog

MAX_DEV_SIZE = 10_000


def sample_subset[T](items: Sequence[T], count: int | None, seed: int) -> tuple[list[T], list[T]]:
    """Return `count` of the items (all for None) and the rest, both in their original order."""
    order = np.random.default_rng(seed).permutation(len(items)).tolist()
    count = len(items) if count is None else count
    sampled = [items[index] for index in sorted(order[:count])]
    return sampled, [items[index] for index in sorted(order[count:])]


def split_off_dev[T](
    items: Sequence[T],
    path: Path,
    read_log: ReadLog,
    keys: Callable[[T], Iterable[Hashable]] = lambda item: (),
    label: Callable[[T], str] = lambda item: "",
    max_size: int = MAX_DEV_SIZE,
) -> tuple[list[T], list[T]]:
    """Return a tenth as the dev set, and the rest. It ignores --seed, so that runs are comparable.

    Items that share one of their `keys` stay on one side, and every `label` keeps a training item.
    """
    size = min(max(1, len(items) // 10), max_size)
    order = np.random.default_rng(0).permutation(len(items)).tolist()
    labels = [normalize_label(label(item)) for item in items]
    training_counts = Counter(labels)

    def keeps_every_label(group: list[int]) -> bool:
        group_counts = Counter(labels[index] for index in group)
        return all(count < training_counts[name] for name, count in group_counts.items())

    groups = _find_connected_groups([keys(item) for item in items], order)
    dev: set[int] = set()
    for group in groups:
        if len(dev) + len(group) <= size and keeps_every_label(group):
            dev.update(group)
            training_counts.subtract(labels[index] for index in group)
    if not dev:  # every group is larger than a tenth
        groups.sort(key=len)
        dev = next((set(group) for group in groups if keeps_every_label(group)), set())
    if not dev:
        raise InputError(f"{path}: too few different examples to split off a dev set; add --dev")

    message = f"No dev file: {len(dev):,} of the {len(items):,} in {path} are split off as dev."
    if dev != set(order[:size]):
        message += (
            " Equal texts and groups stay together, and every class keeps a training example."
        )
    read_log.add(message)
    rest = [item for index, item in enumerate(items) if index not in dev]
    return [items[index] for index in sorted(dev)], rest


def log_overlap(
    training_keys: Iterable[Hashable],
    held_out_keys: Iterable[Hashable],
    split: str,
    read_log: ReadLog,
) -> None:
    seen = set(training_keys)
    are_seen = [key in seen for key in held_out_keys]
    if any(are_seen):
        count = f"{sum(are_seen):,} of the {len(are_seen):,}"
        read_log.add(f"{count} {split} examples are also in the training data.")


def _find_connected_groups(keys: Sequence[Iterable[Hashable]], order: list[int]) -> list[list[int]]:
    """Group the indices that shared `keys` connect (by union-find), as they appear in `order`."""
    parents = list(range(len(keys)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_indices: dict[Hashable, int] = {}
    for index, item_keys in enumerate(keys):
        for key in item_keys:
            if (first := first_indices.setdefault(key, index)) != index:
                parents[find_root(index)] = find_root(first)
    groups: dict[int, list[int]] = {}
    for index in order:
        groups.setdefault(find_root(index), []).append(index)
    return list(groups.values())
