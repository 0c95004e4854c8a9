"""`option`, which declares a dataclass field together with all that is known about the option."""

import math
from collections.abc import Collection
from dataclasses import Field, dataclass, field, fields
from enum import Enum, auto
from typing import Any

from data import InputError


class Group(Enum):
    """The sections of `--help`, in the order in which they are shown."""

    COMMON = auto()
    TASK = auto()
    DATA = auto()
    LOSS = auto()
    PREFERENCE = auto()
    SAMPLING = auto()
    TRAINING = auto()
    MODEL = auto()
    RUN = auto()
    HARDWARE = auto()


@dataclass(frozen=True)
class Range:
    """An interval of finite numbers. It includes `maximum`, and by default `minimum`."""

    minimum: float
    maximum: float = math.inf
    excludes_minimum: bool = False

    def __contains__(self, value: float) -> bool:
        if self.excludes_minimum and value == self.minimum:
            return False
        return self.minimum <= value <= self.maximum and value != math.inf

    def __str__(self) -> str:
        relation = "above" if self.excludes_minimum else "at least"
        if self.maximum == math.inf:
            return f"{relation} {self.minimum}"
        return f"{relation} {self.minimum} and at most {self.maximum}"


POSITIVE = Range(0, excludes_minimum=True)
NON_NEGATIVE = Range(0)
AT_LEAST_ONE = Range(1)
UNIT_INTERVAL = Range(0, 1)


@dataclass(frozen=True)
class OptionSpec:
    """The properties of one option.

    Attributes:
        group: Its section of `--help`.
        help: Its text in `--help`.
        range: The valid values of a numeric option.
        choices: The valid values of an option that names an entry of a registry, such as LOSSES.
        neutral: The value that disables the option. It is accepted where the option has no effect.
        training_only: It is refused with `--epochs 0`.
        is_loss_keyword: Its value is passed to the loss function as a keyword argument.
        mutable_on_resume: A resumed run may use another value than it began with.
        restored_on_resume: Unless it is given, a resumed run takes its value from config.json.
            Tuned defaults need this, because another release may tune them differently.
        repeatable: The flag may be repeated, and its values are concatenated.
        multiline: On the command line, a backslash followed by `n` is a newline.
    """

    group: Group = Group.TASK
    help: str = ""
    range: Range | None = None
    choices: Collection[str] | None = None
    neutral: Any = None
    training_only: bool = False
    is_loss_keyword: bool = False
    mutable_on_resume: bool = False
    restored_on_resume: bool = False
    repeatable: bool = False
    multiline: bool = False

    def validate_value(self, name: str, value: Any) -> None:
        """Raise InputError if `value` of the option `name` is outside `range` or `choices`."""
        if self.range is not None and value is not None and value not in self.range:
            raise InputError(f"{format_flag(name)} {value}: must be {self.range}")
        if self.choices is not None and value not in self.choices:
            raise InputError(f"{format_flag(name)} {value}: choose from {', '.join(self.choices)}")


def option(default: Any, group: Group, help: str, **properties: Any) -> Any:
    """Declare a dataclass field as an option. `properties` are attributes of `OptionSpec`."""
    return field(default=default, metadata={"spec": OptionSpec(group, help, **properties)})


def get_option_fields(settings_class: type) -> list[Field[Any]]:
    """Return the fields of a dataclass that the user can set."""
    return [entry for entry in fields(settings_class) if entry.init]


def get_option_specs(settings_class: type) -> dict[str, OptionSpec]:
    """Return the spec of each field of a dataclass, by name.

    A field that is declared without `option` inherits the spec of the field that it overrides,
    and otherwise has the default spec.
    """
    specs = {entry.name: OptionSpec() for entry in get_option_fields(settings_class)}
    for base in reversed(settings_class.__mro__):
        for name, entry in vars(base).get("__dataclass_fields__", {}).items():
            if "spec" in entry.metadata:
                specs[name] = entry.metadata["spec"]
    return specs


def format_flag(name: str) -> str:
    """Return the command-line spelling of an option: `--batch-size` for `batch_size`."""
    return "--" + name.replace("_", "-")
