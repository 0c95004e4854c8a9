"""Everything that a stopped run needs in order to continue exactly as if it had not stopped."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpt2.fast import distributed
from tasks.errors import RunError
from tasks.runs import migrations
from tasks.runs.directory import RunDirectory, delete_large_file, replace_file
from tasks.runs.optimizer_state import (
    decode_state,
    encode_state,
    list_optimizers,
    load_optimizer_state,
)
from tasks.trainer import Trainer

SLOW_SAVE_SECONDS = 0.5
MAX_SAVE_TIME_SHARE = 0.1  # of the run's time, for slow checkpoints that are not forced


@dataclass
class TrainerState:
    """A run's progress, apart from `Trainer.global_step`. The field names are checkpoint keys."""

    round_index: int = 0
    round_start_step: int = 0
    earlier_example_count: int = 0  # distinct examples of the finished rounds
    examples_sha256: str = ""  # of the current round's examples
    reward_sha256: list[str] = field(default_factory=list)  # of the rewards behind `best_score`
    trained_example_count: int = 0  # summed over all steps
    training_seconds: float = 0.0  # spent in training steps
    first_loss: float | None = None
    dev_subset_size: int = 0
    evaluated_epoch_count: int = 0
    last_evaluated_step: int = 0
    best_score: float | None = None
    best_epoch: int = 0


class CheckpointManager:
    """Saves and restores one safetensors file. Frozen weights are left out of it.

    Args:
        directory: The run's directory.
        trainer: Its weights, optimiser, gradient scaler and step count are saved.
        extra_tensors: Other tensors of the run by name. They are restored in place.
    """

    def __init__(
        self, directory: RunDirectory, trainer: Trainer, extra_tensors: Mapping[str, Tensor]
    ) -> None:
        self.directory = directory
        self.trainer = trainer
        self.path = directory.checkpoint
        self.next_path = directory.next_checkpoint

        state_dict = trainer.scorer.state_dict(keep_vars=True)
        self.weights = {name: value for name, value in state_dict.items() if value.requires_grad}
        buffer_names = [name for name, _ in trainer.scorer.named_buffers() if name in state_dict]
        self.tensors = {
            f"weight/{name}": state_dict[name] for name in [*self.weights, *buffer_names]
        }
        self.tensors |= {f"extra/{name}": tensor for name, tensor in extra_tensors.items()}

        self.saved_step = 0
        self.saved_time = time.monotonic()
        self.save_seconds = 0.0

    @property
    def seconds_since_save(self) -> float:
        return time.monotonic() - self.saved_time

    def save_checkpoint(self, state: TrainerState, force: bool) -> None:
        """Write the checkpoint. Without `force`, a slow write soon after another is skipped."""
        if not torch.nn.utils.get_total_norm(self.weights.values()).isfinite():
            raise RunError.diverged(self.trainer.global_step)
        # On a fast GPU, a short epoch takes less time than writing its checkpoint.
        is_slow = self.save_seconds > SLOW_SAVE_SECONDS
        is_too_soon = self.save_seconds > MAX_SAVE_TIME_SHARE * self.seconds_since_save
        if distributed.RANK != 0 or (is_slow and is_too_soon and not force):
            return

        start_time = time.monotonic()
        optimizer_tensors: dict[str, Tensor] = {}
        state_dicts = [each.state_dict() for each in list_optimizers(self.trainer.optimizer)]
        metadata = {
            "global_step": self.trainer.global_step,
            "trainer_state": asdict(state),
            "optimizers": encode_state(state_dicts, optimizer_tensors),
            "parameter_groups": self.list_parameter_groups(),
            "scaler": self.trainer.scaler.state_dict(),
            "log_size": self.directory.get_log_size(),
        }
        tensors = {key: value.detach() for key, value in (self.tensors | optimizer_tensors).items()}
        self.directory.write_tensors(self.next_path, tensors, {"checkpoint": json.dumps(metadata)})
        self.replace_previous_checkpoint()
        self.saved_step = self.trainer.global_step
        self.saved_time = time.monotonic()
        self.save_seconds = self.saved_time - start_time

    def replace_previous_checkpoint(self) -> None:
        """The file at `next_path` is always complete, so the previous one can be deleted."""
        if self.next_path.exists():
            delete_large_file(self.path)
            replace_file(self.next_path, self.path)

    def load_checkpoint(self) -> TrainerState:
        """Restore the checkpoint, if there is one, and truncate the log to match it."""
        with distributed.main_process_first():
            self.replace_previous_checkpoint()
        if not self.path.exists():
            self.directory.truncate_log(0)
            return TrainerState()

        try:
            with safe_open(self.path, framework="pt") as file:  # on the CPU, whatever saved it
                keys = list(file.keys())
                metadata = migrations.read_checkpoint_metadata(
                    file.metadata(), keys, self.list_parameter_groups()
                )
                self.check_same_parameters(keys, metadata["parameter_groups"])
                for key in self.tensors.keys() & set(keys):
                    self.tensors[key].data.copy_(file.get_tensor(key))
                optimizer_keys = [key for key in keys if not key.startswith(("weight/", "extra/"))]
                optimizer_tensors = {key: file.get_tensor(key).clone() for key in optimizer_keys}
        except SafetensorError as error:
            raise RunError(
                f"{self.path} is damaged ({error}). Delete it; --resume then trains from step 0."
            ) from error

        self.load_optimizers(decode_state(metadata["optimizers"], optimizer_tensors))
        if metadata["scaler"]:
            self.trainer.scaler.load_state_dict(metadata["scaler"])
        self.trainer.global_step = self.saved_step = metadata["global_step"]
        self.directory.truncate_log(metadata["log_size"])
        print(f"Resuming after step {self.trainer.global_step}.")
        return TrainerState(**metadata["trainer_state"])

    def load_optimizers(self, state_dicts: list[dict[str, Any]]) -> None:
        optimizers = list_optimizers(self.trainer.optimizer)
        if len(optimizers) != len(state_dicts):
            raise RunError(
                f"cannot resume: the checkpoint holds the state of {len(state_dicts)} "
                f"optimiser(s), but --optimizer {self.trainer.settings.optimizer} consists of "
                f"{len(optimizers)}. Start again with --overwrite."
            )
        for optimizer, state_dict in zip(optimizers, state_dicts, strict=True):
            load_optimizer_state(optimizer, state_dict)

    def list_parameter_groups(self) -> list[list[str]]:
        """Return the weights' names in each group. A `state_dict` knows them only by index."""
        names = {weight: name for name, weight in self.weights.items()}
        groups = self.trainer.optimizer.param_groups
        return [[names.get(weight, "") for weight in group["params"]] for group in groups]

    def check_same_parameters(self, saved_keys: list[str], saved_groups: list[list[str]]) -> None:
        advice = "Restore the earlier code, or start again with --overwrite."
        saved_weights = {key for key in saved_keys if key.startswith("weight/")}
        added = {f"weight/{name}" for name in self.weights} - saved_weights
        removed = saved_weights - self.tensors.keys()
        if added or removed:
            name = min(added | removed).removeprefix("weight/")
            raise RunError(f"cannot resume: the model gained or lost {name}. {advice}")
        if saved_groups != self.list_parameter_groups():
            raise RunError(f"cannot resume: the optimiser's parameter groups changed. {advice}")
