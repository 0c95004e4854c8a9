"""Stage 2 of every reader: find the column that has each role, such as `text` or `label`."""

import re
from collections.abc import Mapping
from itertools import chain

from data import InputError
from data.headers import Column, find_name, normalize_name
from data.labels import looks_like_labels
from data.read_log import ReadLog, format_count
from data.tables import Table

ID = Column(["id", "idx", "test id", "pair id", "phrase id"])


def resolve_columns(table: Table, columns: Mapping[str, Column]) -> dict[str, int]:
    """Return the index of each of `columns` that `table` has. No column gets two roles.

    A required column that the user named must exist. The caller decides about the others.
    """
    names = [normalize_name(name) for name in table.header]
    indices: dict[str, int] = {}
    # The user's choices come first, so that no default name takes their column.
    for role, column in sorted(columns.items(), key=lambda item: not item[1].is_explicit):
        index = find_name(names, column, indices.values())
        if index is not None and names.count(names[index]) > 1:
            name = table.header[index]
            raise InputError(f"{table.path}: two columns are called {name!r}; rename one")
        if index is None and column.is_explicit and column.names[0].isdecimal():
            index = int(column.names[0]) - 1
        if index is not None and 0 <= index < len(names) and index not in indices.values():
            indices[role] = index
        elif column.is_explicit and column.required:
            raise create_missing_column_error(table, role, column)
    return indices


def get_unused_columns(table: Table, indices: Mapping[str, int]) -> list[int]:
    """Return the indices of the non-empty columns that have no role."""
    unused = (index for index in range(len(table.header)) if index not in indices.values())
    return [index for index in unused if any(map(str.strip, table.sample_cells(index)))]


def find_text_columns(table: Table, indices: Mapping[str, int]) -> list[int]:
    """Return the unused columns whose cells vary, mostly have several words and are not labels."""
    text_columns = []
    for index in get_unused_columns(table, indices):
        cells = table.sample_cells(index)
        texts = [cell for cell in cells if cell.strip()]
        phrase_count = sum(bool(re.search(r"[^\W\d][^\w\s]*\s\W*\w", text)) for text in texts)
        varies = len(set(texts)) > 1 or len(cells) == 1
        if 2 * phrase_count > len(texts) and varies and not looks_like_labels(cells):
            text_columns.append(index)
    return text_columns


def log_columns(table: Table, indices: Mapping[str, int], read_log: ReadLog) -> None:
    """Log the row count, the column of each role, and the columns that are not read."""
    roles = ", ".join(f"{role} from {table.format_name(index)}" for role, index in indices.items())
    message = f"{table.path}: {format_count(len(table.rows), 'row')}; {roles}."
    if unused := get_unused_columns(table, indices):
        names = (table.format_name(index).removeprefix("column ") for index in unused[:12])
        message += f" Columns not read: {', '.join(names)}."
    read_log.add(message)
    read_log.check_spaces(table.path, chain(*map(table.sample_cells, indices.values())))


def create_missing_column_error(table: Table, role: str, column: Column) -> InputError:
    """Return the refusal for a missing column. It shows the first row with its column numbers."""
    line, cells = next(row for row in table.rows if any(row[1]))
    shown_cells = []
    for number, (name, cell) in enumerate(zip(table.header[:12], cells, strict=False), start=1):
        title = f"{number} ({name[:30]})" if name else number
        shown_cells.append(f"{title}: {cell[:40]!r}")
    remedies = [f"give its name or number with {column.option}"] if column.option else []
    if not column.names[0].isdecimal():
        remedies.append(f"call it {column.names[0]!r} in a header row")
    expected = f" {column.names[0]!r}" if column.is_explicit else ""
    cause = "" if table.has_header else " The header row is missing."
    return InputError(
        f"{table.path}, line {line}: no {role} column{expected} was found.{cause} The first row "
        f"has {'; '.join(shown_cells)}. To choose the column, {', or '.join(remedies) or 'add it'}."
    )
