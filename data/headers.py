"""The names of columns, and which row of a file is its header."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from data.labels import NUMBER, get_classes, looks_like_labels, normalize_label

MAX_TITLE_LINES = 30


@dataclass(frozen=True)
class Column:
    """A column that is looked up under each of `names` in turn."""

    names: Sequence[str]
    required: bool = False
    option: str = ""  # the command-line option that can name it
    is_from_option: bool = False  # `names` is that option's value: a name, or a number from 1

    @classmethod
    def from_option(cls, default_names: Sequence[str], value: str | None, option: str) -> Self:
        """Return the required column that `option` names as `value`, or one of `default_names`."""
        return cls([value] if value else default_names, True, option, bool(value))

    @property
    def is_explicit(self) -> bool:
        """Whether the user chose the name. No other column may then replace this one."""
        return self.is_from_option or (self.required and not self.option)


def normalize_name(name: str) -> str:
    """Return `name` without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def find_name(names: Sequence[str], column: Column, used: Collection[int]) -> int | None:
    """Return the index of `column` among the normalised `names`, leaving out the `used` indices."""
    for name in map(normalize_name, column.names):
        if name and name in names and names.index(name) not in used:
            return names.index(name)
    return None


def find_header(rows: Sequence[list[str]], columns: Mapping[str, Column]) -> tuple[int, int]:
    """Return the most `columns` that one of the first rows names, and the index of that row."""
    required = {role for role, column in columns.items() if column.required}
    known_names = {normalize_name(name) for column in columns.values() for name in column.names}
    best_count, best_index = 0, 0
    for row_index, row in enumerate(rows[:MAX_TITLE_LINES]):
        # A column that is given by its number must not match that number in a cell.
        numbers = {str(number) for number in range(1, len(row) + 1)}
        names = [normalize_name(cell) for cell in row if cell.strip() not in numbers]
        if known_names.isdisjoint(names):
            continue
        indices: dict[str, int] = {}
        for role, column in columns.items():
            if (index := find_name(names, column, indices.values())) is not None:
                indices[role] = index
        # One name alone, such as `duplicate`, may also be a label in a file without a header.
        is_certain = len(indices) > 1 or indices.keys() >= required
        if len(indices) > best_count and (is_certain or not looks_like_data(row, rows)):
            best_count, best_index = len(indices), row_index
    return best_count, best_index


def find_first_full_row(rows: Sequence[list[str]]) -> int:
    """Return the index of the first row that is neither empty nor a title."""
    cell_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    min_count = 2 if max(cell_counts, default=0) >= 2 else 1
    return next((index for index, count in enumerate(cell_counts) if count >= min_count), 0)


def looks_like_data(row: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Return whether `row` is an example: a column's name is no number, label or sentence."""
    if len(row) == 1:
        return " " in row[0].strip()
    if list(row) == [str(index) for index in range(len(row))]:
        return False  # pandas' default column names
    if any(NUMBER.fullmatch(cell.strip()) for cell in row):
        return True
    other_rows = (cells for cells in rows if cells != row and len(cells) == len(row))
    columns = list(zip(*other_rows, strict=True))
    if any(
        normalize_label(cell) in get_classes(rest) for cell, rest in zip(row, columns, strict=False)
    ):
        return True
    return not any(map(looks_like_labels, columns)) and any(len(cell.split()) > 3 for cell in row)
