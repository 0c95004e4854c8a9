"""Overrides: the values that the user gave, as opposed to the defaults.

A dataclass's generated `__init__` cannot tell the two apart, and `dataclasses.replace` passes every
field back to it. This module recovers the overrides in both cases.
"""

from dataclasses import InitVar, dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints


@dataclass(frozen=True)
class TracksOverrides:
    """A base for dataclasses with a hand-written `__init__`. It must be the last base class."""

    # `dataclasses.replace` reads this like a field, and so passes the original to `__init__`.
    copied_from: InitVar[Any] = property(lambda self: self)

    def __init_subclass__(cls) -> None:
        # @dataclass generates `__init__` only for a class that has none of its own.
        cls.__init__ = cls.__init__  # type: ignore[method-assign]


def extract_overrides(options_class: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the overrides among `arguments`, the keyword arguments of `__init__`.

    `dataclasses.replace` passes its changes first, and then the other fields in the order of their
    declaration, which begins with `copied_from`. A copy's overrides are the original's and these
    changes; the other fields are recomputed.
    """
    names = takewhile(lambda name: name != "copied_from", arguments)
    field_types = get_type_hints(options_class)
    overrides = {name: _convert_value(arguments[name], field_types.get(name)) for name in names}
    if "copied_from" in arguments:
        return arguments["copied_from"].overrides | overrides
    return overrides


def _convert_value(value: Any, field_type: Any) -> Any:
    """Accept a string for a path, a path for a string, and a string or any iterable for a tuple."""
    allowed_types = (field_type, *get_args(field_type))
    if get_origin(field_type) is tuple:
        return (value,) if isinstance(value, str) else tuple(value)
    if isinstance(value, str) and Path in allowed_types:
        return Path(value)
    if isinstance(value, Path) and str in allowed_types:
        return str(value)
    return value
