"""The options that every task has, and how options get their values.

The sources of a value are, from the lowest precedence to the highest:

1. the field's default;
2. the default in the signature of the loss function;
3. the task's `get_tuned_defaults`;
4. with `resume`, the run's config.json;
5. the overrides: the values that the user gave.

`dataclasses.replace(options, loss="dpo")` is the way to copy options. It adds its changes to the
overrides and recomputes the rest, so the copy equals options that were created with all of them.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

import torch

from data import InputError
from data.preferences import PreferenceColumns
from gpt2 import ModelError
from tasks.batches import Example, Pair, PairTable
from tasks.losses import LOSSES, LossError
from tasks.option_spec import (
    AT_LEAST_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Group,
    Range,
    format_flag,
    get_option_fields,
    get_option_specs,
    option,
)
from tasks.options.command_line import HELP_FLAGS, CommandLine
from tasks.options.overrides import TracksOverrides, extract_overrides
from tasks.runs import migrations
from tasks.runs.settings import RunSettings
from tasks.settings import PairSettings

# Space-separated option names, and the end of the sentence "--NAME has no effect ...".
InapplicableOptions = Iterator[tuple[str, str]]


def path_option(group: Group, help: str) -> Any:
    """Declare the path of data. A resumed run compares data by hash, so the path may change."""
    return option(None, group, help, mutable_on_resume=True)


def column_option(content: str) -> Any:
    """Declare an option that selects the column of a table that holds `content`."""
    return option(None, Group.DATA, f"The column of {content}, by name or by 1-based index.")


def loss_option(help: str, range: Range) -> Any:
    """Declare a keyword of the loss functions. It is None for a loss that does not take it."""
    return option(
        None,
        Group.LOSS,
        help,
        range=range,
        is_loss_keyword=True,
        training_only=True,
        restored_on_resume=True,
    )


@dataclass(frozen=True)
class Options(PairSettings, RunSettings, TracksOverrides):
    """Fine-tune GPT-2."""

    preset: Literal["default", "report"] = option(
        "default",
        Group.TRAINING,
        "The set of defaults: the task's tuned ones, or the course report's. "
        "Other options override them.",
    )
    data_dir: Path | None = path_option(
        Group.DATA, "A directory of data files with the course's file names."
    )
    train: Path | None = path_option(Group.COMMON, "Your own training file.")
    dev: Path | None = path_option(
        Group.COMMON, "Your own dev file. Without one, a tenth of the training file is split off."
    )
    test: Path | None = path_option(Group.COMMON, "Your own test file. It may lack labels.")
    preferences: Path | None = path_option(
        Group.COMMON,
        "Your own preference pairs: prompt, chosen, rejected, and optionally reference and tie.",
    )
    prompt_column: str | None = column_option("the prompts")
    chosen_column: str | None = column_option("the chosen answers")
    rejected_column: str | None = column_option("the rejected answers")
    encoding: str | None = option(
        None,
        Group.DATA,
        "The encoding of your files, such as cp1251, if not UTF-8, UTF-16 or cp1252.",
    )
    limit: int | None = option(
        None,
        Group.COMMON,
        "Train on a random subset of this many examples.",
        range=AT_LEAST_ONE,
        training_only=True,
    )

    beta: float | None = loss_option("The scale of the implicit reward.", POSITIVE)
    alpha: float | None = loss_option(
        "The weight of the NLL term (tpo, tpo-l, slic).", NON_NEGATIVE
    )
    gamma: float | None = loss_option("The target reward margin (tpo-l, simpo).", NON_NEGATIVE)
    nu: float | None = loss_option(
        "The tie parameter; higher values make ties more likely (dpo-rk, dpo-d).", POSITIVE
    )
    delta: float | None = loss_option("The margin of the hinge loss (slic).", NON_NEGATIVE)

    # The keywords of a custom loss that are not declared above.
    loss_keywords: dict[str, Any] = field(init=False, hash=False)

    # `__init__` sets these on each instance. ClassVar only keeps them out of the fields.
    overrides: ClassVar[dict[str, Any]]  # the values that the user gave
    saved_settings: ClassVar[dict[str, Any]]  # of the run that is resumed, or else empty

    def __init__(self, **arguments: Any) -> None:
        overrides = extract_overrides(type(self), arguments)
        attributes = vars(self)  # a frozen dataclass refuses ordinary assignment
        attributes["overrides"] = overrides

        # The tuned defaults depend on the overrides, such as `loss`, so those are set first.
        attributes.update(self.get_field_defaults())
        attributes["loss"] = self.get_default_loss(overrides)
        self._set_values(overrides)
        self._validate_loss_keywords()
        attributes["saved_settings"] = self._load_saved_settings(arguments.get("copied_from"))

        loss = LOSSES[self.loss]
        defaults = loss.defaults | self.get_tuned_defaults()
        if loss.reference:
            defaults["dropout"] = 0.0  # dropout would add noise to every log-ratio
        for name, spec in get_option_specs(type(self)).items():
            if spec.restored_on_resume and name in self.saved_settings:
                defaults[name] = self.saved_settings[name]
        self._set_values(defaults | overrides)
        self.validate()
        if hasattr(self, "__post_init__"):  # a subclass may define it, as in any dataclass
            self.__post_init__()

    @classmethod
    def create(cls, **overrides: Any) -> Self:
        """Return the tuned defaults with `overrides` applied, as calling the class does."""
        return cls(**overrides)

    @classmethod
    def parse(cls, arguments: Sequence[str] | None = None) -> Self:
        """Return the options of a command line. `arguments` defaults to `sys.argv[1:]`."""
        if arguments is None:
            arguments = sys.argv[1:]
        command_line = CommandLine(cls)
        options = cls(**command_line.parse_overrides(arguments, cls.get_field_defaults()))
        if any(flag in arguments for flag in HELP_FLAGS):
            # The help shows the values of the run that the other arguments describe.
            command_line.exit_with_help(vars(options) | options.loss_keywords)
        return options

    @classmethod
    def get_field_defaults(cls) -> dict[str, Any]:
        """Return the untuned default of every field."""
        defaults = {}
        for entry in get_option_fields(cls):
            if entry.default_factory is not MISSING:
                defaults[entry.name] = entry.default_factory()
            elif entry.default is not MISSING:
                defaults[entry.name] = entry.default
            else:
                raise TypeError(f"{cls.__name__}.{entry.name} needs a default value")
        return defaults

    @classmethod
    def get_default_loss(cls, overrides: Mapping[str, Any]) -> str:
        """Return the name of the loss to use if `overrides` has none."""
        return cls.loss

    def get_tuned_defaults(self) -> dict[str, Any]:
        """Return the task's defaults by option name. Each task overrides this method.

        When it is called, `self` holds the overrides, and untuned defaults in its other fields.
        """
        if self.preset == "report":
            return {
                "lr": 1e-5,
                "batch_size": 8,
                "dropout": 0.1,
                "epochs": 10,
                "warmup": 0.0,
                "schedule": "constant",
            }
        return {}

    @property
    def trains_adapters(self) -> bool:
        """Whether only small added modules are trained, which need a higher learning rate."""
        return self.fine_tune_mode in ("lora", "added-weights")

    @property
    def reads_prompt_columns(self) -> bool:
        """Whether a data file may have columns of prompts and answers."""
        return self.preferences is not None

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the keyword arguments of the loss function."""
        keywords = {}
        for name, spec in get_option_specs(type(self)).items():
            if spec.is_loss_keyword and getattr(self, name) is not None:
                keywords[name] = getattr(self, name)
        return keywords | self.loss_keywords

    def get_preference_columns(self) -> PreferenceColumns:
        """Return the columns that the user selected in a file of preferences."""
        return PreferenceColumns(self.prompt_column, self.chosen_column, self.rejected_column)

    def get_user_files(self) -> dict[str, Path]:
        """Return the data files that the user gave, by role."""
        paths = {
            "train": self.train,
            "dev": self.dev,
            "test": self.test,
            "preferences": self.preferences,
        }
        return {role: path for role, path in paths.items() if path is not None}

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | self.loss_keywords

    @classmethod
    def validate_values(cls, values: Mapping[str, Any]) -> None:
        """Raise InputError if an option in `values` is outside its range or its choices."""
        specs = get_option_specs(cls)
        for entry in get_option_fields(cls):
            if entry.name not in values:
                continue
            spec = specs[entry.name]
            if get_origin(entry.type) is Literal:
                spec = replace(spec, choices=get_args(entry.type))
            spec.validate_value(entry.name, values[entry.name])

    def validate(self) -> None:
        """Raise InputError if options contradict each other, or if an override has no effect."""
        if self.compile and self.plain:
            raise InputError("choose one of --compile and --plain")
        if self.resume and self.overwrite:
            raise InputError("choose one of --resume and --overwrite")
        has_duplicate_seeds = len(set(self.seeds)) < len(self.seeds)
        if len(self.seeds) == 1 or has_duplicate_seeds:
            seeds = " ".join(map(str, self.seeds))
            raise InputError(
                f"--seeds {seeds}: expected two or more different seeds; for one, use --seed"
            )
        for seed in self.seeds:
            self.validate_values({"seed": seed})
        self.get_model_settings()  # raises on a malformed --set
        for names, condition in self.get_inapplicable_options():
            self.reject_unused_options(names, condition)
        self._validate_loss_function()

    def reject_unused_options(self, names: str, condition: str) -> None:
        """Raise InputError if the user gave one of these options a value that is not neutral.

        Tasks call this too, for options whose effect depends on the data.

        Args:
            names: Option names, separated by spaces.
            condition: The end of the message "--NAME has no effect ...".
        """
        if self.saved_settings:
            return  # a resumed run must repeat the options that it began with
        specs = get_option_specs(type(self))
        for name in names.split():
            neutral = specs[name].neutral if name in specs else None
            if self.overrides.get(name) not in (None, neutral):
                raise InputError(f"{format_flag(name)} has no effect {condition}; leave it out")

    def get_inapplicable_options(self) -> InapplicableOptions:
        """Yield the options that have no effect beside the other options, each with the reason."""
        loss = LOSSES[self.loss]
        with_this_loss = f"on --loss {self.loss}"
        for name in self.get_hyperparameters():
            if name not in loss.defaults:
                yield name, with_this_loss
        if self.epochs == 0:
            for name, spec in get_option_specs(type(self)).items():
                if spec.training_only:
                    yield name, "with --epochs 0"
            yield " ".join(self.loss_keywords), "with --epochs 0"
        if not loss.is_pairwise:
            yield "swap", with_this_loss
            if not self.preferences:
                yield "ties_as_clear", with_this_loss
        if not loss.ties or self.ties_as_clear:
            yield "tie_weight", "unless the loss trains on ties as ties"
        if not self.decay and self.schedule != "constant":
            yield "schedule", "with --no-decay"
        if self.decay and self.schedule == "constant":
            yield "decay", "on a constant --schedule"
        if self.fine_tune_mode != "lora":
            yield "lora_rank", "without --fine-tune-mode lora"
        if self.fine_tune_mode == "last-linear-layer":
            yield "lm_weight lowest_lr_share dropout", "on a frozen model"
        if not (self.get_user_files() or self.data_dir):
            yield "encoding", "without a file of your own"
        if self.seeds:
            yield "seed", "beside --seeds"
        if not self.out:
            yield "overwrite", "without --out"
        if not self.reads_prompt_columns:
            yield "prompt_column chosen_column rejected_column", "without --preferences"

    def _set_values(self, values: Mapping[str, Any]) -> None:
        """Validate `values`, and store each in its field or else in `loss_keywords`."""
        self.validate_values(values)
        option_names = get_option_specs(type(self)).keys()
        loss_keywords = {}
        for name, value in values.items():
            if name in option_names:
                vars(self)[name] = value
            elif any(name in loss.defaults for loss in LOSSES.values()):
                loss_keywords[name] = value
            else:
                raise TypeError(f"{type(self).__name__} has no option {name!r}")
        vars(self)["loss_keywords"] = loss_keywords

    def _load_saved_settings(self, original: "Options | None") -> dict[str, Any]:
        """Return the settings of the run that `resume` continues, or {} if there is no such run.

        `original` is the options object that this one is a copy of. A seed's run that has not
        started yet takes its saved settings, so that all seeds of a resumed run agree.
        """
        if not self.resume:
            return {}
        directory = self.get_output_directory(latest=True)
        if self.seeds:
            directory /= f"seed-{self.seeds[0]}"
        try:
            config = migrations.read_config(directory)
            settings = config["settings"] if config.get("task") == self.task else {}
        except (InputError, ModelError):  # the run reports a damaged directory when it opens it
            settings = original.saved_settings if original else {}
        if (
            settings.get("loss") != self.loss
            or settings.get("fine_tune_mode") != self.fine_tune_mode
        ):
            return {}
        return settings

    def _validate_loss_keywords(self) -> None:
        """Raise InputError if a keyword of the loss function has the name of another option."""
        specs = get_option_specs(type(self))
        for name in LOSSES[self.loss].defaults:
            if name in specs and not specs[name].is_loss_keyword:
                raise InputError(
                    f"--loss {self.loss}: rename its keyword {name}, which is an option's name"
                )

    def _validate_loss_function(self) -> None:
        """Call the loss on two dummy pairs, so that an error shows before the model loads."""
        loss = LOSSES[self.loss]
        answer_indices: dict[str, Any] = {role: index for index, role in enumerate(loss.reads)}
        pair = Pair(**answer_indices)
        logps = -torch.arange(1.0, 5.0)  # one for each of the four roles that a loss can read
        reference_logps = logps if loss.reference else None
        example = Example([0], [[0]] * len(logps), [pair, pair], reference_logps)
        try:
            losses = loss.function(
                PairTable.of([example]).scored(logps), **self.get_hyperparameters()
            )
        except LossError as error:
            raise InputError(f"--loss {self.loss}: {error}") from error
        if losses.shape != (2,):
            raise InputError(
                f"--loss {self.loss}: it must return one value for each pair; "
                f"expected shape (2,) for 2 pairs, got {tuple(losses.shape)}"
            )
