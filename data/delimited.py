"""Rows of cells from CSV and TSV text: the separator, the header and the quotation marks."""

import csv
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from data import InputError
from data.cells import Row
from data.files import MAX_FILE_BYTES
from data.headers import Column, find_first_full_row, find_header

SEPARATORS = "\t,;|"
SAMPLE_LINES = 200


def parse_delimited(
    path: Path, text: str, suffix: str, columns: Mapping[str, Column]
) -> tuple[list[Row], bool]:
    """Return the rows below any title, and whether the first of them names one of `columns`."""
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    lines = [f"{line}\n" for line in text.rstrip("\n").split("\n")]
    separator, start, has_header = _find_table_start(lines[:SAMPLE_LINES], suffix, columns)
    first_line = lines[start]
    first_row = _split_line(first_line, separator) if has_header else first_line.split(separator)
    rows = []
    if has_header:
        start += 1
        rows.append((start, first_row))
    if separator == "\t" or len(first_row) == 1:  # in a list of texts, a comma is punctuation
        separator = "\t"
        rows += _parse_tsv(path, lines[start:], start + 1, len(first_row), suffix)
    else:
        # A space after the separator is padding only if the first line has it too. In an answer
        # such as " yes", it is part of the first token.
        is_padded = f"{separator} " in first_line
        rows += _parse_quoted(path, lines[start:], start + 1, separator, is_padded)
    width = len(rows[0][1])
    for line, cells in rows:
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the first row has {width}. "
                f"A text that contains {separator!r} must be in double quotes."
            )
    return rows, has_header


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _find_table_start(
    lines: list[str], suffix: str, columns: Mapping[str, Column]
) -> tuple[str, int, bool]:
    """Return the separator, the index of the table's first line, and whether that is a header."""
    ranks = {}  # more known names are better, then an earlier line, then more cells
    for separator in SEPARATORS:
        rows = [_split_line(line, separator) for line in lines]
        name_count, index = find_header(rows, columns)
        ranks[separator] = (name_count, -index, len(rows[index]))
    separator = max(SEPARATORS, key=ranks.__getitem__)
    name_count, negative_index, _ = ranks[separator]
    if name_count:
        return separator, -negative_index, True

    # Without a known name, the separator is the first one that splits most rows equally.
    for separator in SEPARATORS:
        unquoted = [line.split(separator) for line in lines]
        rows = unquoted if separator == "\t" else list(csv.reader(lines, delimiter=separator))
        rows = [row for row in rows if "".join(row).strip()]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        has_spaces = all(row[1].startswith(" ") for row in rows if len(row) > 1)
        is_punctuation = separator == "," and has_spaces and suffix != ".csv"
        if max(widths.values(), default=0) > 0.7 * len(rows) and not is_punctuation:
            return separator, find_first_full_row(unquoted), False
    return "\t", find_first_full_row([[line] for line in lines]), False


def _parse_tsv(path: Path, lines: list[str], first_line: int, width: int, suffix: str) -> list[Row]:
    """Parse with quoting, unless a quotation mark would then merge rows: many TSVs have none."""
    is_rectangular = all(line.count("\t") == width - 1 or not line.strip() for line in lines)
    unquoted = (
        (line, text.rstrip("\n").split("\t")) for line, text in enumerate(lines, first_line)
    )
    try:
        rows = list(_parse_quoted(path, lines, first_line, "\t", is_padded=False))
    except InputError:
        if is_rectangular:
            return list(unquoted)
        raise
    if len(rows) == len(lines) or (width == 1 and suffix == ".csv"):
        return rows
    if width > 1 and is_rectangular:
        return list(unquoted)
    starts = [line - first_line for line, _ in rows]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        merged_rows = (line.split("\t") for line in lines[start:end])
        full_count = sum(len(row) == width and all(map(str.strip, row)) for row in merged_rows)
        if full_count > max(1, (end - start) / 2):
            raise InputError(
                f"{path}, line {start + first_line}: a quotation mark joins {end - start} lines "
                "that look like separate rows. Remove the mark if they are. If they are one text, "
                "save the table as a .csv file with commas."
            )
    return rows


def _parse_quoted(
    path: Path, lines: list[str], first_line: int, separator: str, is_padded: bool
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=is_padded)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quotation mark is not closed ({error}). "
            'Close it, and write a mark inside a quoted text twice ("").'
        ) from error
