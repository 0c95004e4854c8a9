"""The one training loop, for every task and every loss."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tasks.batches import Example, PairTable, draw_batches, split_batch
from tasks.losses import LOSSES
from tasks.metrics import compute_reward_metrics
from tasks.optimizer import clip_gradient, create_optimizer, get_lr_factor
from tasks.scoring import Scorer
from tasks.settings import TrainingSettings

type Metrics = dict[str, Tensor]


class Step(NamedTuple):
    """An optimiser step that has been taken."""

    batch: Sequence[Example]
    learning_rate: float
    metrics: Metrics  # scalar tensors on the device
    ends_epoch: bool


class Trainer:
    """Trains the weights of `scorer` with the loss and the optimiser that `settings` name."""

    def __init__(self, scorer: Scorer, settings: TrainingSettings) -> None:
        self.scorer = scorer
        self.policy: nn.Module = scorer  # a subclass may wrap it
        self.settings = settings
        self.runtime = scorer.runtime
        self.loss = LOSSES[settings.loss]
        self.hyperparameters = settings.get_hyperparameters()
        self.optimizer = create_optimizer(
            settings.optimizer, scorer, settings.weight_decay, settings.lowest_lr_share
        )
        self.scaler = self.runtime.create_gradient_scaler()  # does nothing except in fp16
        self.global_step = 0

    def fit(self, epochs: Sequence[Sequence[Example]]) -> None:
        """Train on the examples of each epoch in `epochs`, without logging or saving."""
        for _ in self.iterate_steps(epochs):
            pass

    def iterate_steps(
        self,
        epochs: Sequence[Sequence[Example]],
        first_step: int = 0,
        round_index: int = 0,
        round_count: int = 1,
    ) -> Iterator[Step]:
        """Take the optimiser steps of one round, and yield after each so that a run can log it.

        Args:
            epochs: The examples of each epoch. All epochs have the same length.
            first_step: The number of this round's steps that a resumed run has already taken.
            round_index: The index of this round.
            round_count: The number of rounds. One learning-rate schedule spans them all.
        """
        settings = self.settings
        steps_per_epoch = settings.count_steps_per_epoch(len(epochs[0]))
        step_count = len(epochs) * steps_per_epoch
        for step in range(first_step, step_count):
            epoch, batch_index = divmod(step, steps_per_epoch)
            if batch_index == 0 or step == first_step:
                batch_size = settings.effective_batch_size
                batches = draw_batches(epochs[epoch], batch_size, settings.seed, epoch)
            learning_rate = self.get_learning_rate(
                round_index * step_count + step, round_count * step_count
            )
            torch.manual_seed(self.get_dropout_seed())
            metrics = self.step(batches[batch_index], learning_rate)
            ends_epoch = batch_index == len(batches) - 1
            yield Step(batches[batch_index], learning_rate, metrics, ends_epoch)

    def step(self, batch: Sequence[Example], learning_rate: float) -> Metrics:
        """Take one optimiser step on `batch`, with `learning_rate` at the top of the model."""
        metrics = self.backward(batch)
        rate = self.runtime.move_to_device(torch.tensor(learning_rate))
        metrics["gradient_norm"] = self.update(rate)
        self.global_step += 1
        return metrics

    def backward(self, batch: Sequence[Example]) -> Metrics:
        """Add up the gradient of the mean loss of `batch`, in micro-batches that fit in memory."""
        self.scorer.train()
        metrics: Metrics = {}
        for micro_batch, table in self.iterate_micro_batches(batch):
            inputs, table = self.runtime.move_to_device((self.build_inputs(micro_batch), table))
            for name, value in self.learn_from(inputs, table).items():
                metrics[name] = metrics.get(name, 0) + value
        return metrics

    def learn_from(self, inputs: Sequence[Any], table: PairTable) -> Metrics:
        """Compute one micro-batch's log-probabilities, its loss, and the gradient.

        `inputs` are the scorer's arguments, and `table` says which answers form pairs.
        Returns the micro-batch's part of each metric's mean over the batch.
        """
        logps, prompt_nll = self.policy(*inputs)
        pairs = table.scored(logps)
        losses = self.loss.function(pairs, **self.hyperparameters)  # (pairs,)
        metrics = {"loss": losses, **compute_reward_metrics(pairs, self.loss, self.hyperparameters)}
        if prompt_nll is not None:
            metrics["prompt_nll"] = prompt_nll[pairs.answer_indices[0]]
            losses = losses + self.settings.lm_weight * metrics["prompt_nll"]
        # Each pair counts by its share of the whole batch, so no split changes the gradient.
        self.scaler.scale(losses @ pairs.share).backward()
        return {name: values.detach().float() @ pairs.share for name, values in metrics.items()}

    def update(self, learning_rate: Tensor) -> Tensor:
        """Clip the gradient, step at the scalar `learning_rate`, and return the gradient's norm."""
        self.scaler.unscale_(self.optimizer)
        norm = clip_gradient(self.optimizer, self.settings.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["share"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    def build_inputs(self, micro_batch: Sequence[Example]) -> Sequence[Any]:
        """Return the scorer's arguments for `micro_batch`, on the host."""
        return self.scorer.build_inputs(micro_batch, with_prompt_nll=self.settings.lm_weight > 0)

    def iterate_micro_batches(
        self, batch: Sequence[Example], shard: slice = slice(None)
    ) -> Iterator[tuple[list[Example], PairTable]]:
        """Yield the micro-batches of `batch[shard]`, each with the table of its pairs."""
        return split_batch(batch, self.settings.token_budget, self.runtime.pad_to_bucket, shard)

    def get_learning_rate(self, step: int, step_count: int) -> float:
        """Return the scheduled rate at the index `step` of a run of `step_count` steps."""
        schedule = self.settings.schedule if self.settings.decay else "constant"
        return self.settings.lr * get_lr_factor(step, step_count, self.settings.warmup, schedule)

    def get_dropout_seed(self) -> int:
        """It depends on the step alone, so that a resumed run repeats the uninterrupted one."""
        return self.settings.seed * 1_000_003 + self.global_step
