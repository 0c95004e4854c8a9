"""The trainer, wrapped for CUDA graphs or for several processes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gpt2.fast.distributed import RANK, WORLD_SIZE, all_reduce_sum
from gpt2.fast.graphs import GraphedCallable, MutatedState, list_tensors
from tasks.batches import Example, PairTable, split_by_tokens
from tasks.scoring import Scorer
from tasks.settings import TrainingSettings
from tasks.trainer import Metrics, Trainer


def trainer_for(scorer: Scorer, settings: TrainingSettings) -> Trainer:
    """Create the trainer that suits the runtime of `scorer` and the number of processes."""
    if WORLD_SIZE > 1:
        return DistributedTrainer(scorer, settings)
    if scorer.runtime.graphs:
        return GraphedTrainer(scorer, settings)
    return Trainer(scorer, settings)


class GraphedTrainer(Trainer):
    """A step of one micro-batch is one graph, whose gradient never leaves it.

    Otherwise each micro-batch's graph adds to gradients at fixed addresses, where the update's
    graph reads them and then sets them to zero.
    """

    def __init__(self, scorer: Scorer, settings: TrainingSettings) -> None:
        super().__init__(scorer, settings)
        self.weights = [weight for weight in scorer.parameters() if weight.requires_grad]
        # A replay runs no Python, so an optimiser that it steps must count its steps in tensors.
        self.can_replay_updates = self.optimizer.defaults.get("capturable", False)

        device = self.runtime.device
        is_compiled = self.runtime.compiled
        pool = torch.cuda.graph_pool_handle()
        gradients = MutatedState(self.get_gradients_and_buffers)
        whole_state = MutatedState(self.get_whole_state)
        self.graphed_learning = GraphedCallable(
            super().learn_from, device, gradients, is_compiled, pool
        )
        self.graphed_step = GraphedCallable(
            self.learn_and_update, device, whole_state, is_compiled, pool
        )
        self.graphed_update = GraphedCallable(
            self.update_and_zero, device, whole_state, False, pool
        )

    def step(self, batch: Sequence[Example], learning_rate: float) -> Metrics:
        micro_batches = split_by_tokens(
            [example.size for example in batch], self.settings.token_budget
        )
        if len(micro_batches) > 1 or not self.can_replay_updates:
            return super().step(batch, learning_rate)
        self.scorer.train()
        _, table = next(self.iterate_micro_batches(batch))
        metrics = self.graphed_step(self.build_inputs(batch), table, torch.tensor(learning_rate))
        self.global_step += 1
        return metrics

    def learn_from(self, inputs: Sequence[Any], table: PairTable) -> Metrics:
        return self.graphed_learning(inputs, table)

    def update(self, learning_rate: Tensor) -> Tensor:
        if self.can_replay_updates:
            return self.graphed_update(learning_rate)
        return self.update_and_zero(learning_rate)

    def learn_and_update(
        self, inputs: Sequence[Any], table: PairTable, learning_rate: Tensor
    ) -> Metrics:
        with self.keep_gradient_tensors():
            self.optimizer.zero_grad()
            metrics = super().learn_from(inputs, table)
            return metrics | {"gradient_norm": super().update(learning_rate)}

    def update_and_zero(self, learning_rate: Tensor) -> Tensor:
        with self.keep_gradient_tensors():
            norm = super().update(learning_rate)
        self.optimizer.zero_grad(set_to_none=False)
        return norm

    @contextmanager
    def keep_gradient_tensors(self) -> Iterator[None]:
        """An update sets the gradients to None, but captured graphs go on using their memory."""
        gradients = [weight.grad for weight in self.weights]
        try:
            yield
        finally:
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = gradient

    def get_gradients_and_buffers(self) -> list[Tensor]:
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        return [*gradients, *self.scorer.buffers()]

    def get_whole_state(self) -> list[Tensor]:
        optimizer_state = list_tensors(list(self.optimizer.state.values()))
        scaler_state = [value for value in vars(self.scaler).values() if isinstance(value, Tensor)]
        return [*self.get_gradients_and_buffers(), *self.weights, *optimizer_state, *scaler_state]


class DistributedTrainer(Trainer):
    """Under `torchrun`, each rank takes a shard of every batch."""

    policy: DistributedDataParallel  # its backward pass averages the ranks' gradients

    def __init__(self, scorer: Scorer, settings: TrainingSettings) -> None:
        super().__init__(scorer, settings)
        self.policy = DistributedDataParallel(scorer)

    def iterate_micro_batches(
        self, batch: Sequence[Example], shard: slice = slice(None)
    ) -> Iterator[tuple[list[Example], PairTable]]:
        shard = slice(len(batch) * RANK // WORLD_SIZE, len(batch) * (RANK + 1) // WORLD_SIZE)
        factor = WORLD_SIZE  # turns the average over ranks into a sum
        if not batch[shard]:  # a rank with no example must still take part in the reduction
            shard = slice(0, 1)
            factor = 0
        micro_batches = list(super().iterate_micro_batches(batch, shard))
        for index, (micro_batch, table) in enumerate(micro_batches):
            is_last = index == len(micro_batches) - 1
            with nullcontext() if is_last else self.policy.no_sync():
                yield micro_batch, table._replace(share=factor * table.share)

    def backward(self, batch: Sequence[Example]) -> Metrics:
        metrics = super().backward(batch)
        return {name: all_reduce_sum(value) / WORLD_SIZE for name, value in metrics.items()}

    def get_dropout_seed(self) -> int:
        return super().get_dropout_seed() * WORLD_SIZE + RANK
