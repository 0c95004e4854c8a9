"""Stage 1 of every reader: a file of any supported format becomes a table of cells."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from data import InputError, delimited, files, structured
from data.cells import Row, is_nested
from data.headers import Column, find_first_full_row, find_header, looks_like_data
from data.read_log import ReadLog

MAX_CELL_CHARACTERS = 1_000_000
SAMPLE_ROWS = 1000
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *files.JSON_SUFFIXES)
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
CODE_FENCE = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)  # as chatbots write a table


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # every name is empty if the file has no header row
    rows: list[Row]  # each as wide as the header, empty rows included
    is_typed: bool = False  # JSON and Parquet distinguish a string from a list or an object

    @property
    def has_header(self) -> bool:
        return any(self.header)

    def get_texts(self, index: int) -> list[str]:
        """Return the cells of the column at `index`, which must not be lists or objects."""
        for line, cells in self.rows if self.is_typed else ():
            if is_nested(cells[index]):
                raise InputError(
                    f"{self.path}, line {line}: expected text in {self.format_name(index)}, got "
                    f"{cells[index][:40]}. Save the text as one string, or choose another column."
                )
        return [cells[index] for _, cells in self.rows]

    def sample_cells(self, index: int) -> list[str]:
        """Return one column's cells from all over the table, which may be sorted by its label."""
        # An integer step could meet only one of two labels that alternate.
        step = max(1, len(self.rows) / SAMPLE_ROWS * 2**0.5)
        rows = (self.rows[int(number * step)][1] for number in range(int(len(self.rows) / step)))
        return [cells[index] for cells in rows if any(cells)]

    def format_name(self, index: int) -> str:
        name = self.header[index].strip()
        return f"column {name[:40]!r}" if name else f"column {index + 1}"


def is_table(path: Path) -> bool:
    """Return whether the file is a table, as opposed to plain text."""
    with files.open_decompressed(path) as (suffix, file):
        # JSON's first characters are ASCII in every encoding, apart from UTF-16's zero bytes.
        start = file.read(4096).decode("ascii", errors="ignore").replace("\0", "")
    return suffix in TABLE_SUFFIXES or bool(JSON_START.match(start))


def read_table(
    path: Path,
    columns: Mapping[str, Column],
    read_log: ReadLog,
    encoding: str | None = None,
    expect_header: bool = True,
) -> Table:
    """Read a table. The names in `columns` identify the header row below a title.

    With `expect_header`, a first row of other names is a header unless it looks like an example.
    """
    suffix, content = files.read_bytes(path)
    has_header, is_typed = True, False
    if suffix == ".parquet":
        rows, is_typed = structured.parse_parquet(path, content), True
    elif suffix == ".xlsx":
        rows = structured.parse_workbook(path, content, read_log)
        top_rows = [cells for _, cells in rows[: delimited.SAMPLE_LINES]]
        name_count, header_index = find_header(top_rows, columns)
        has_header = name_count > 0
        rows = rows[header_index if has_header else find_first_full_row(top_rows) :]
    else:
        text = files.decode_text(path, suffix, content, encoding, read_log)
        if fenced := CODE_FENCE.fullmatch(text):
            text = fenced[1]
        if suffix in files.JSON_SUFFIXES or JSON_START.match(text):
            rows, is_typed = structured.parse_json(path, text), True
        elif re.match(r"\s*__label__", text):
            rows = structured.parse_fasttext(text)
        else:
            rows, has_header = delimited.parse_delimited(path, text, suffix, columns)

    first_row = rows[0][1]
    if expect_header and not has_header:
        has_header = not looks_like_data(first_row, [cells for _, cells in rows[1:SAMPLE_ROWS]])
    if has_header:
        rows = [row for row in rows if row[1] != first_row]  # concatenated files repeat the header
    header = first_row if has_header else [""] * len(first_row)
    return Table(path, header, _pad_rows(path, rows, len(header)), is_typed)


def _pad_rows(path: Path, rows: list[Row], width: int) -> list[Row]:
    """Give each row `width` cells, and refuse oversized cells and a table without any content."""
    padded_rows = []
    for line, cells in rows:
        if len(cells) != width:
            # A blank line is not a row, except in a list of texts: there it is an empty text.
            if width > 1 and len(cells) < 2 and not "".join(cells).strip():
                continue
            cells = (cells + [""] * width)[:width]
        is_long = len("".join(cells)) > MAX_CELL_CHARACTERS  # quicker than measuring each cell
        if is_long and max(map(len, cells)) > MAX_CELL_CHARACTERS:
            raise InputError(
                f"{path}, line {line}: over {MAX_CELL_CHARACTERS:,} characters in one cell. "
                "Shorten it."
            )
        padded_rows.append((line, cells))
    if not any("".join(cells).strip() for _, cells in padded_rows):
        raise InputError(f"{path}: the file has no rows with anything in them")
    return padded_rows
