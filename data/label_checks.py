"""Which of a training file's labels are classes. The others are skipped or refused."""

import re
from collections import Counter
from collections.abc import Mapping
from difflib import SequenceMatcher
from pathlib import Path

from data import InputError
from data.cells import parse_nested
from data.labels import (
    MISSING,
    NUMBER,
    POSSIBLY_MISSING,
    Labels,
    are_quantities,
    is_fraction,
    normalize_label,
)

MAX_FRACTIONAL_CLASSES = 10  # half stars from 0.5 to 5


def find_missing_labels(spellings: Counter[str]) -> set[str]:
    """Return the `spellings` which mean that a row has no label."""
    missing = {spelling for spelling in spellings if MISSING.fullmatch(spelling)}
    counts: Counter[str] = Counter()
    for spelling in spellings.keys() - missing:
        counts[normalize_label(spelling)] += spellings[spelling]
    if "+" in counts:
        missing.discard("-")  # the opposite class
    classes = counts.keys() - POSSIBLY_MISSING
    missing_keys: set[str] = set()
    if len(classes) > 1 and Labels.from_spellings(classes).ordered:
        missing_keys = POSSIBLY_MISSING - {"-1"}  # words that are not on the scale
    # SNLI and others number their classes from 0, and give -1 to the few rows without one.
    is_zero_based = len(classes) > 2 and classes == set(map(str, range(len(classes))))
    if is_zero_based and 2 * counts["-1"] <= min(counts[name] for name in classes):
        missing_keys.add("-1")
    return missing | {
        spelling for spelling in spellings if normalize_label(spelling) in missing_keys
    }


def check_classes(path: Path, counts: Counter[str], first_lines: Mapping[str, int]) -> None:
    """Refuse labels that are not classes. `counts` and `first_lines` are by normalised label."""

    def create_error(label: str, message: str) -> InputError:
        return InputError(f"{path}, line {first_lines[label]}: {message}")

    advice = "name the column of classes with --label-column."
    row_count = counts.total()
    words = [label for label in counts if not NUMBER.fullmatch(label)]
    for label in words:
        parts = [normalize_label(part) for part in re.split(r"[,;|]", label)]
        if len(parts) > 1 and (parse_nested(label) or any(part in counts for part in parts)):
            raise create_error(
                label,
                f"several labels in one row ({label[:60]}), but a classifier learns one. "
                "Keep one label in each row, or train a yes/no classifier for each label.",
            )
    if len(counts) < 2:
        raise InputError(
            f"{path}: needs at least two classes, but has {list(counts)}. "
            f"Add rows of another class, or {advice}"
        )
    fractions = [label for label in counts if is_fraction(label)]
    max_count = min(MAX_FRACTIONAL_CLASSES, max(2, row_count / 2))
    if fractions and are_quantities(fractions) and len(counts) > max_count:
        raise create_error(
            fractions[0],
            f"labels such as {fractions[0]} are scores, not classes ({len(counts):,} different "
            f"values). Round them to a few classes, or {advice}",
        )
    if len(counts) > 20 and 2 * len(counts) > row_count:
        raise InputError(
            f"{path}: {len(counts):,} different labels in {row_count:,} rows, such as "
            f"{next(iter(counts))[:40]!r}; {advice}"
        )
    if 0 < sum(counts[label] for label in words) <= row_count / 5:
        raise create_error(
            words[0],
            f"the label {words[0][:40]!r} is not a number, as most others are. "
            "Correct it, or leave it empty to skip the row.",
        )
    common_labels = counts.most_common(100)
    for rare in words:
        for common, count in common_labels:
            if count >= 4 * counts[rare] and _is_misspelling(rare, common):
                raise create_error(
                    rare,
                    f"the label {rare!r} looks like a typing mistake for {common!r}. "
                    "Correct it. If it is a class of its own, give it a more different name.",
                )


def _is_misspelling(rare: str, common: str) -> bool:
    """Return whether one word differs, by about a letter. `type a` and `type b` are two classes."""
    word_pairs = zip(rare.split(), common.split(), strict=False)
    differences = [(actual, expected) for actual, expected in word_pairs if actual != expected]
    if len(differences) != 1 or len(rare.split()) != len(common.split()):
        return False
    actual, expected = differences[0]
    if not expected.isalpha() or len(expected) < 4 or abs(len(actual) - len(expected)) > 1:
        return False
    is_anagram = sorted(actual) == sorted(expected)
    return is_anagram or SequenceMatcher(None, actual, expected).ratio() > 0.85
