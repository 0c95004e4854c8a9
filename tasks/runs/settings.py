"""The settings that a run needs beside those of training: its model, device and directory."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from data import InputError
from tasks.option_spec import AT_LEAST_ONE, NON_NEGATIVE, Group, Range, get_option_specs, option
from tasks.settings import TrainingSettings

FineTuneMode = Literal["full-model", "last-linear-layer", "lora", "added-weights"]


@dataclass(frozen=True)
class RunSettings(TrainingSettings):
    task: ClassVar[str]

    model: str = option(
        "openai-community/gpt2",
        Group.COMMON,
        "A Hugging Face Hub name, a Hugging Face directory, or an earlier run's directory.",
        mutable_on_resume=True,  # the weights are compared by hash, so they may be moved
        restored_on_resume=True,
    )
    set: tuple[str, ...] = option(
        (),
        Group.MODEL,
        "NAME=VALUE for a field of the model's Config, including one that you added.",
        repeatable=True,
    )
    fine_tune_mode: FineTuneMode = option(
        "full-model",
        Group.COMMON,
        "Which weights are trained: all, a classifier's head, LoRA adapters, "
        "or the head and the weights that an edit added to the model.",
        training_only=True,
    )
    lora_rank: int = option(16, Group.MODEL, "The rank of the LoRA adapters.", range=AT_LEAST_ONE)
    dropout: float = option(
        0.1,
        Group.MODEL,
        "The dropout probability during training.",
        range=Range(0, 0.99),
        neutral=0,
        training_only=True,
        restored_on_resume=True,
    )

    device: str = option(
        "auto", Group.HARDWARE, "auto, cuda, cuda:N, mps or cpu.", mutable_on_resume=True
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto",
        Group.HARDWARE,
        "The dtype of matrix multiplications. The weights stay in fp32.",
        mutable_on_resume=True,
    )
    plain: bool = option(
        False,
        Group.HARDWARE,
        "Disable acceleration and packing, for debuggers, print calls and hooks.",
        mutable_on_resume=True,
    )
    cuda_graphs: bool = option(
        True,
        Group.HARDWARE,
        "On one CUDA GPU, capture a step's kernels once and replay them.",
        mutable_on_resume=True,
    )
    compile: bool = option(
        False,
        Group.HARDWARE,
        "Train, score and decode through torch.compile. It is slow to start, and needs a C "
        "compiler.",
        mutable_on_resume=True,
    )

    seeds: tuple[int, ...] = option(
        (),
        Group.RUN,
        "One run per seed, in subdirectories seed-N of --out, "
        "then their mean and standard deviation.",
        mutable_on_resume=True,
    )
    dry_run: bool = option(
        False,
        Group.RUN,
        "Print what was read from the data files, and stop before the model loads.",
        mutable_on_resume=True,
    )
    out: Path | None = option(
        None,
        Group.COMMON,
        "The output directory. By default, a new one under runs/.",
        mutable_on_resume=True,
    )
    resume: bool = option(
        False,
        Group.COMMON,
        "Continue the run in --out, or else the latest run of this task and loss.",
        mutable_on_resume=True,
    )
    overwrite: bool = option(
        False, Group.RUN, "Replace the run in --out.", neutral=False, mutable_on_resume=True
    )
    checkpoint_seconds: float = option(
        180,
        Group.RUN,
        "The interval between checkpoints. One is also saved after each epoch and on Ctrl-C.",
        range=NON_NEGATIVE,
        mutable_on_resume=True,
    )

    @classmethod
    def get_resume_mutable_options(cls) -> frozenset[str]:
        """Return the names of the options that may differ when a run is resumed."""
        specs = get_option_specs(cls)
        return frozenset(name for name, spec in specs.items() if spec.mutable_on_resume)

    def get_output_directory(self, latest: bool) -> Path:
        """Return the output directory: `out`, or else runs/TASK-LOSS-N.

        N is the highest existing number if `latest`, and otherwise the next one.
        """
        if self.out:
            return self.out
        prefix = f"{self.task}-{self.loss}-"
        suffixes = [path.name.removeprefix(prefix) for path in Path("runs").glob(f"{prefix}*")]
        run_number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
        if not latest or run_number == 0:
            run_number += 1
        return Path("runs", f"{prefix}{run_number}")

    def get_model_settings(self) -> dict[str, Any]:
        """Return the fields of the model's Config that `--set` assigns, by name."""
        config_values: dict[str, Any] = {}
        for assignment in self.set:
            name, _, text = assignment.partition("=")
            if not text:
                raise InputError(f"--set {assignment}: expected NAME=VALUE")
            if name == "dropout":
                raise InputError(f"--set {assignment}: use --dropout {text} instead")
            config_values[name] = _parse_literal(text)
        return config_values

    def as_json(self) -> dict[str, Any]:
        """Return every setting by name, as config.json stores it."""
        values = {}
        for name in get_option_specs(type(self)):
            value = getattr(self, name)
            values[name] = str(value) if isinstance(value, Path) else value
        return values


def _parse_literal(text: str) -> Any:
    """Return `text` as a Python literal or a lower-case boolean, or else as the string itself."""
    if text in ("true", "false"):
        return text == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
