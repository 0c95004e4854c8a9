"""The cells of a table. Every cell is a string, and one from JSON also keeps its value."""

import ast
import json
import re
import warnings
from typing import Any

type Row = tuple[int, list[str]]  # the line on which the row starts, and its cells

ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


class JsonCell(str):
    """The JSON text of a `value` that is not a string. The text of a missing value is empty."""

    __slots__ = ("value",)
    value: Any


def create_cell(value: Any) -> str:
    if value is None or value != value:  # pandas writes a missing value as NaN
        cell = JsonCell("")
    elif type(value) in (int, float):
        cell = JsonCell(value)
    elif type(value) in (bool, list, dict):
        cell = JsonCell(ENCODER.encode(value))
    else:
        return str(value)
    cell.value = value
    return cell


def get_value(cell: str) -> Any:
    return cell.value if isinstance(cell, JsonCell) else cell


def is_nested(cell: str) -> bool:
    """Return whether the file's own format gave this cell as a list or an object."""
    return isinstance(cell, JsonCell) and isinstance(cell.value, list | dict)


def parse_nested(cell: str) -> Any:
    """Return the list or object in `cell`, which may be JSON or Python syntax, or else None."""
    if is_nested(cell):
        return get_value(cell)
    if not cell.lstrip().startswith(("[", "{")):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # about backslashes in ordinary text
            # NumPy prints no commas between the items of an array.
            return ast.literal_eval(re.sub(r"\}\n\s*\{", "}, {", cell.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
