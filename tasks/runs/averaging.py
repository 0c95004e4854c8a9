"""`--average-share`: the mean of the weights over the last steps of a run.

Near the end of training the weights move around a minimum, and their mean lies closer to it than
any one of them. See "Averaging Weights Leads to Wider Optima and Better Generalization".
"""

import math

import torch
from torch import Tensor, nn


class WeightAverage:
    """A running mean of the trainable weights, which replaces them after the last step.

    Args:
        module: The module that is trained.
        share: The share of the steps to average over, at the end. 0 turns averaging off.
        step_count: The number of steps of the whole run.
    """

    def __init__(self, module: nn.Module, share: float, step_count: int) -> None:
        self.last_step = step_count
        self.first_step = step_count - math.ceil(share * step_count) + 1
        self.weights: dict[str, Tensor] = {}
        if share > 0:
            parameters = module.named_parameters()
            self.weights = {name: weight for name, weight in parameters if weight.requires_grad}
        self.means = {name: torch.zeros_like(weight) for name, weight in self.weights.items()}

    @torch.no_grad()
    def update(self, global_step: int) -> None:
        """Add the weights after step `global_step`, counted from 1, to the mean."""
        if global_step < self.first_step:
            return
        weights, means = list(self.weights.values()), list(self.means.values())
        averaged_step_count = global_step - self.first_step + 1
        torch._foreach_lerp_(means, weights, 1 / averaged_step_count)
        if global_step == self.last_step:
            torch._foreach_copy_(weights, means)  # in place, so that CUDA graphs stay valid
