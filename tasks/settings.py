"""The settings that the trainer and the pair filters read.

Each field is an option of the training scripts. The defaults here are the untuned ones, which a
task's `get_tuned_defaults` in tasks/options/ overrides.
"""

import math
from dataclasses import dataclass
from typing import Any

from tasks.losses import LOSSES
from tasks.optimizer import OPTIMIZERS, SCHEDULES
from tasks.option_spec import (
    AT_LEAST_ONE,
    NON_NEGATIVE,
    POSITIVE,
    UNIT_INTERVAL,
    Group,
    Range,
    option,
)


@dataclass(frozen=True)
class TrainingSettings:
    """The loss, the batches, the optimiser and its schedule."""

    loss: str = option("ce", Group.COMMON, "The training objective.", choices=LOSSES)
    epochs: int = option(
        2,
        Group.COMMON,
        "Passes over the training examples; 0 only evaluates and predicts.",
        range=NON_NEGATIVE,
        restored_on_resume=True,
    )
    batch_size: int = option(
        32,
        Group.COMMON,
        "Prompts per batch, each with all of its pairs.",
        range=AT_LEAST_ONE,
        training_only=True,
        restored_on_resume=True,
    )
    accumulate: int = option(
        1,
        Group.TRAINING,
        "Gradient accumulation: batches per optimiser step.",
        range=AT_LEAST_ONE,
        training_only=True,
    )
    lr: float = option(
        1e-4,
        Group.COMMON,
        "The peak learning rate, at the top of the model.",
        range=POSITIVE,
        training_only=True,
        restored_on_resume=True,
    )
    lowest_lr_share: float = option(
        1.0,
        Group.TRAINING,
        "Layer-wise learning-rate decay: the embeddings' fraction of --lr.",
        range=UNIT_INTERVAL,
        neutral=1,
        training_only=True,
        restored_on_resume=True,
    )
    warmup: float = option(
        0.06,
        Group.TRAINING,
        "The fraction of the steps over which the learning rate rises.",
        range=UNIT_INTERVAL,
        training_only=True,
        restored_on_resume=True,
    )
    decay: bool = option(
        True,
        Group.TRAINING,
        "Follow --schedule after the warm-up, instead of keeping --lr constant.",
        training_only=True,
        restored_on_resume=True,
    )
    schedule: str = option(
        "linear",
        Group.TRAINING,
        "The learning-rate schedule; linear and cosine end at zero.",
        choices=SCHEDULES,
        training_only=True,
        restored_on_resume=True,
    )
    optimizer: str = option(
        "adamw",
        Group.TRAINING,
        "The optimiser, as registered in tasks/optimizer/.",
        choices=OPTIMIZERS,
        training_only=True,
    )
    weight_decay: float = option(
        0.01,
        Group.TRAINING,
        "The weight decay of matrices; biases and norms have none.",
        range=NON_NEGATIVE,
        training_only=True,
    )
    clip: float = option(
        1.0,
        Group.TRAINING,
        "The maximum gradient norm; 0 disables clipping.",
        range=NON_NEGATIVE,
        training_only=True,
    )
    lm_weight: float = option(
        0.0,
        Group.LOSS,
        "The weight of an auxiliary loss: the mean NLL of the prompt's tokens.",
        range=NON_NEGATIVE,
        neutral=0,
        training_only=True,
        restored_on_resume=True,
    )
    token_budget: int = option(
        2048,
        Group.HARDWARE,
        "Tokens per micro-batch. A lower value saves memory and gives the same gradient.",
        range=AT_LEAST_ONE,
        mutable_on_resume=True,
    )
    seed: int = option(
        0,
        Group.RUN,
        "The random seed of the data order, dropout and sampling.",
        range=Range(0, 2**32 - 1),
    )

    @property
    def effective_batch_size(self) -> int:
        """The number of examples in one optimiser step."""
        return self.batch_size * self.accumulate

    def count_steps_per_epoch(self, example_count: int) -> int:
        """Return the number of optimiser steps in one pass over `example_count` examples."""
        return math.ceil(example_count / self.effective_batch_size)

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the keyword arguments of the loss function."""
        return LOSSES[self.loss].defaults


@dataclass(frozen=True)
class PairSettings:
    """How preference pairs are weighted and perturbed before training."""

    tie_weight: float = option(
        1.0,
        Group.PREFERENCE,
        "The weight of a tied pair, relative to a clear pair of the same prompt.",
        range=POSITIVE,
        neutral=1,
        training_only=True,
        restored_on_resume=True,
    )
    ties_as_clear: bool = option(
        False,
        Group.PREFERENCE,
        "Train on tied pairs as if they were clear: the DPO(CP+TP) baseline.",
        neutral=False,
        training_only=True,
    )
    swap: float = option(
        0.0,
        Group.PREFERENCE,
        "Label noise: the fraction of pairs whose chosen and rejected answers are swapped.",
        range=UNIT_INTERVAL,
        neutral=0,
        training_only=True,
    )
