"""Rows of cells from JSON, Parquet, Excel and fastText. The first row is the header."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data import InputError
from data.cells import Row, create_cell
from data.files import check_size
from data.read_log import ReadLog

FASTTEXT_LABEL = re.compile(r"__label__(\S+)\s*")
JSON_GAP = re.compile(r"[\s,]*")


def parse_json(path: Path, text: str) -> list[Row]:
    values = list(_iterate_json_values(path, text.rstrip()))
    if len(values) == 1 and (inner_rows := _unwrap_rows(values[0][1])):
        values = list(enumerate(inner_rows, start=1))
    return _convert_objects(path, values)


def parse_parquet(path: Path, content: bytes) -> list[Row]:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(path, sum(group.total_byte_size for group in groups))
        return _convert_objects(path, list(enumerate(file.read().to_pylist(), start=1)))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({error})") from error


def parse_workbook(path: Path, content: bytes, read_log: ReadLog) -> list[Row]:
    """Return the rows of the visible sheet that has values in the most rows."""
    import openpyxl  # slow to import, and seldom needed

    try:
        parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
        check_size(path, sum(part.file_size for part in parts))
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            sheets = {sheet.title: _read_sheet(sheet) for sheet in visible or workbook.worksheets}
        title = max(sheets, key=lambda title: len(sheets[title]))
    except (zipfile.BadZipFile, OSError, LookupError, ValueError, SyntaxError) as error:
        raise InputError(f"{path}: not a readable workbook ({error}). Save it as CSV.") from error
    if len(workbook.worksheets) > 1:
        read_log.add(f"{path}: read the sheet {title!r}, which has the most rows.")
    rows = sheets[title]
    width = max(map(len, rows.values()), default=0)
    lines = range(1, max(rows, default=1) + 1)
    return [(line, (rows.get(line, []) + [""] * width)[:width]) for line in lines]


def parse_fasttext(text: str) -> list[Row]:
    """Parse lines such as `__label__good A fine film`."""
    rows = [(0, ["label", "text"])]
    for line, row in enumerate(text.split("\n"), start=1):
        labels = FASTTEXT_LABEL.findall(row)
        label = labels[0] if len(labels) == 1 else json.dumps(labels)
        rows.append((line, [label, FASTTEXT_LABEL.sub("", row)] if row.strip() else []))
    return rows


def _read_sheet(sheet: Any) -> dict[int, list[str]]:
    """Return the rows that have a value, by line number, without trailing empty cells."""
    sheet.reset_dimensions()  # the recorded size includes cells that only have a format
    rows = {}
    for line, values in enumerate(sheet.values, start=1):
        filled = [index for index, value in enumerate(values) if value not in (None, "")]
        if filled:
            rows[line] = [create_cell(value) for value in values[: filled[-1] + 1]]
    return rows


def _iterate_json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each value of a JSON list or of JSON Lines, with the line on which it starts."""
    position, end = 0, len(text)
    has_list_on_each_line = re.match(r"\s*\[.*\]\s*\n\s*\[", text)
    if text.lstrip().startswith("[") and not has_list_on_each_line:
        if not text.endswith("]"):
            raise InputError(f"{path}: the JSON list is never closed; is the file cut short?")
        position, end = text.index("[") + 1, end - 1
    decoder = json.JSONDecoder()
    line, previous_start = 1, 0
    while (gap := JSON_GAP.match(text, position)) and gap.end() < end:
        line += text.count("\n", previous_start, gap.end())
        previous_start = gap.end()
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: not valid JSON ({error}).") from error
        is_conversation = isinstance(value, list) and value and isinstance(value[0], dict)
        yield line, {"messages": value} if is_conversation else value


def _unwrap_rows(table: Any) -> list[dict[str, Any]]:
    """Return the rows of a table that was saved as one object, or [] if `table` is one row."""
    if not isinstance(table, dict) or not table:
        return []
    values = list(table.values())
    if isinstance(table.get("columns"), list) and isinstance(table.get("data"), list):
        rows = [row for row in table["data"] if isinstance(row, list)]  # pandas' orient="split"
        return [dict(zip(map(str, table["columns"]), row, strict=False)) for row in rows]
    if all(isinstance(value, dict) for value in values):
        if all(map(str.isdigit, table)):  # orient="index"
            return values
        if all(map(str.isdigit, values[0])):  # orient="columns"
            return [{name: table[name].get(key) for name in table} for key in values[0]]
    lists = [value for value in values if isinstance(value, list) and value]
    row_lists = [items for items in lists if all(isinstance(item, dict) for item in items)]
    if len(row_lists) == 1 and not row_lists[0][0].keys() & {"role", "from"}:  # not messages
        has_own_texts = sum(isinstance(value, str) for value in values) > 1
        return [] if has_own_texts else row_lists[0]
    if not row_lists and len(lists) == len(values) and len(set(map(len, lists))) == 1:
        return [dict(zip(table, row, strict=True)) for row in zip(*lists, strict=True)]
    return []


def _convert_objects(path: Path, objects: list[tuple[int, Any]]) -> list[Row]:
    for line, value in objects:
        if not isinstance(value, dict):
            raise InputError(
                f'{path}, line {line}: expected an object such as {{"text": ...}}, '
                f"got {create_cell(value)[:40]!r}"
            )
    header = list({name: None for _, value in objects for name in value})
    rows = [(line, [create_cell(value.get(name)) for name in header]) for line, value in objects]
    return [(1, header), *rows]
