"""Measure how much of a held-out text also occurs in the training text."""

from collections.abc import Sequence

import numpy as np

from data.read_log import ReadLog

NGRAM_SIZE = 16  # tokens; shorter sequences recur by chance
HASH_BASE = np.uint64(1_099_511_628_211)


def log_ngram_overlap(
    training_ids: Sequence[int], held_out_ids: Sequence[int], split: str, read_log: ReadLog
) -> None:
    """Log how many n-grams of `held_out_ids`, the tokens of `split`, occur in `training_ids`."""
    size = min(NGRAM_SIZE, len(held_out_ids))
    is_shared = np.isin(hash_ngrams(held_out_ids, size), hash_ngrams(training_ids, size))
    if is_shared.any():
        read_log.add(
            f"{is_shared.sum():,} of the {len(is_shared):,} {split} sequences of {size} tokens "
            "are also in the training data."
        )


def hash_ngrams(ids: Sequence[int], size: int) -> np.ndarray:
    """Return a 64-bit polynomial hash of each window of `size` consecutive `ids`."""
    tokens = np.array(ids, dtype=np.uint64)
    window_count = max(0, len(tokens) - size + 1)
    hashes = np.zeros(window_count, dtype=np.uint64)
    for offset in range(size):
        hashes = hashes * HASH_BASE + tokens[offset : offset + window_count]
    return hashes
