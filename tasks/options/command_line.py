"""Parse a training script's command line, and show its `--help` in groups."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import field, make_dataclass
from itertools import chain
from typing import Annotated, Any, get_type_hints

import tyro

from tasks.commands import unescape_newlines
from tasks.losses import LOSSES
from tasks.option_spec import Group, OptionSpec, get_option_specs

HELP_FLAGS = ("-h", "--help")
LOSS_KEYWORD_TYPE = int | float | bool | str | None


class CommandLine:
    """The flags of an options class: its fields, and every keyword of a registered loss."""

    def __init__(self, options_class: type) -> None:
        self.description = inspect.getdoc(options_class)
        self.types = get_type_hints(options_class)
        self.specs = get_option_specs(options_class)
        for loss_name, loss in LOSSES.items():
            for name in loss.defaults:
                if name not in self.specs:
                    self.specs[name] = OptionSpec(Group.LOSS, f"A keyword of --loss {loss_name}.")
                    self.types[name] = LOSS_KEYWORD_TYPE

    def parse_overrides(
        self, arguments: Sequence[str], defaults: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the values of the options that `arguments` name. Flags for help are ignored."""
        arguments = [argument for argument in arguments if argument not in HELP_FLAGS]
        values = self._run_parser(arguments, defaults)
        overrides = {}
        for name in self._find_option_names(arguments):
            value = values[name]
            if self.specs[name].repeatable:
                value = tuple(chain.from_iterable(value))
            elif self.specs[name].multiline and value is not None:
                value = unescape_newlines(value)
            overrides[name] = value
        return overrides

    def exit_with_help(self, defaults: Mapping[str, Any]) -> None:
        """Print the help, with `defaults` as each option's default, and exit with status 0."""
        self._run_parser(["--help"], defaults)

    def _find_option_names(self, arguments: Sequence[str]) -> list[str]:
        """Return the options that `arguments` name, as `--name`, `--name=value` or `--no-name`."""
        names = []
        for argument in arguments:
            if not argument.startswith("--"):
                continue
            name = argument.removeprefix("--").partition("=")[0].replace("-", "_")
            if name not in self.specs:
                name = name.removeprefix("no_")
            if name in self.specs:
                names.append(name)
        return names

    def _run_parser(self, arguments: Sequence[str], defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the value of every option. tyro shows each nested dataclass as one section."""
        sections = []
        for group in Group:
            flags = [
                self._declare_flag(name, defaults.get(name))
                for name, spec in self.specs.items()
                if spec.group is group
            ]
            section = make_dataclass(group.name, flags, frozen=True)
            section.__doc__ = ""
            sections.append((group.name.lower(), section, section()))
        parsed: Any = tyro.cli(
            make_dataclass("Sections", sections),
            args=arguments,
            description=self.description,
            config=(tyro.conf.OmitArgPrefixes,),
        )
        values: dict[str, Any] = {}
        for parsed_section in vars(parsed).values():
            values |= vars(parsed_section)
        return values

    def _declare_flag(self, name: str, default: Any) -> tuple[str, Any, Any]:
        """Return the name, annotated type and default that make tyro parse the option `name`."""
        spec = self.specs[name]
        flag_type = self.types[name]
        help_text = spec.help
        if spec.choices is not None:
            help_text += f" One of {', '.join(spec.choices)}."
        if spec.repeatable:
            flag_type = tyro.conf.UseAppendAction[tuple[flag_type, ...]]  # type: ignore[valid-type]
            default = ()
        settings = tyro.conf.arg(help=help_text)
        return name, Annotated[flag_type, settings], field(default_factory=lambda: default)
