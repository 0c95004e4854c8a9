"""The classes of a data set: how the user spells them, and whether they have an order."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Self

from data import InvalidRowError

# Words whose order is known, lowest first.
SCALES = [
    ["very negative", "negative", "somewhat negative", "neutral"]
    + ["somewhat positive", "positive", "very positive"],
    ["neg", "neu", "pos"],
    ["terrible", "very bad", "bad", "okay", "good", "very good", "great"],
    ["no", "yes"],
    ["false", "true"],
    ["different", "same"],
    *([f"not {word}", word] for word in ("duplicate", "paraphrase", "equivalent")),
]
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]\d\d)?")  # NumPy writes 1 as 1.000e+00
# What pandas, spreadsheets, R, databases and people write for a missing value.
MISSING = re.compile(r"|nan|<na>|#?n/a|#[a-z/0]+[!?]|n\.?a\.?|null|\\N|[–—?.]+|-|\[\]", re.I)
# These may also be real classes, as in none, mild, severe or -1, 0, 1.
POSSIBLY_MISSING = {"none", "unknown", "missing", "unlabeled", "unlabelled", "-1"}
MAX_INFERRED_CLASSES = 20


@lru_cache(maxsize=4096)
def normalize_label(spelling: str) -> str:
    """Return what all spellings of one label share: `1` and `1.0`, or `Good` and `good`."""
    key = unicodedata.normalize("NFKC", spelling).strip().casefold()
    key = key.removesuffix(".") or key
    if NUMBER.fullmatch(key):
        number = Decimal(key.replace(",", "."))  # it keeps trailing zeros: 1.10 is not 1.1
        integer = number.to_integral_value()
        return f"{integer if number == integer else number:zf}"
    return " ".join(key.replace("_", " ").split())


def parse_boolean(cell: str, name: str) -> bool:
    """Return the value of a cell of the column `name`."""
    if normalize_label(cell) not in BOOLEANS:
        raise InvalidRowError(f"{name} is {cell[:40]!r}; write true or false, or remove the column")
    return BOOLEANS[normalize_label(cell)]


def is_fraction(key: str) -> bool:
    return bool(NUMBER.fullmatch(key)) and "." in key


def are_quantities(keys: Collection[str]) -> bool:
    """Return whether `keys` are distinct numbers. Beside 1.1, the label 1.10 is a section."""
    return all(map(NUMBER.fullmatch, keys)) and len(set(map(Decimal, keys))) == len(keys)


def get_classes(cells: Sequence[str]) -> set[str]:
    return {normalize_label(cell) for cell in set(cells) if not MISSING.fullmatch(cell.strip())}


def looks_like_labels(cells: Sequence[str]) -> bool:
    """Return whether `cells` are a few short values that repeat."""
    classes = get_classes(cells)
    max_count = min(max(2, len(cells) // 2), MAX_INFERRED_CLASSES, len(cells) - 1)
    return 2 <= len(classes) <= max_count and all(len(name.split()) <= 3 for name in classes)


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]  # in their order if it is known, otherwise alphabetical
    ordered: bool

    @classmethod
    def from_spellings(cls, spellings: Iterable[str]) -> Self:
        """Return the classes among `spellings`, each under its most common spelling."""
        names: dict[str, str] = {}
        for spelling, _ in Counter(map(str.strip, spellings)).most_common():
            names.setdefault(normalize_label(spelling), spelling)
        if are_quantities(names):
            return cls(tuple(names[key] for key in sorted(names, key=Decimal)), ordered=True)
        for scale in SCALES:
            if names.keys() <= set(scale):
                return cls(tuple(names[key] for key in scale if key in names), ordered=True)
        return cls(tuple(names[key] for key in sorted(names)), ordered=False)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, spelling: str) -> bool:
        return normalize_label(spelling) in self._indices

    def index(self, spelling: str) -> int:
        return self._indices[normalize_label(spelling)]

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {normalize_label(name): index for index, name in enumerate(self.names)}
