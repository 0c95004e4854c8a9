"""The optimisers, each weight's share of the learning rate, and the rate's schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tasks.optimizer import adamw
from tasks.optimizer.fused import create_fused_adamw, is_fused_adamw, matches_fused_adamw
from tasks.scoring import Scorer

# It takes the parameter groups. The trainer sets each group's `lr` at every step.
type OptimizerFactory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
OPTIMIZERS: dict[str, OptimizerFactory] = {"adamw": adamw.AdamW}

# The factor on the peak rate after the warm-up, as the remaining share of steps goes from 1 to 0.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda remaining: remaining,
    "cosine": lambda remaining: (1 - math.cos(math.pi * remaining)) / 2,
    "constant": lambda remaining: 1.0,
}


def register(name: str) -> Callable[[Any], Any]:
    """Return a decorator that offers an optimiser's class or factory as `--optimizer NAME`."""

    def add_optimizer(factory: OptimizerFactory) -> OptimizerFactory:
        OPTIMIZERS[name] = factory
        return factory

    return add_optimizer


@register("sgd")
def create_sgd(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    return torch.optim.SGD(groups, momentum=0.9)


def create_optimizer(
    name: str, scorer: Scorer, weight_decay: float, lowest_lr_share: float
) -> torch.optim.Optimizer:
    """Create the optimiser that is registered as `name`, for the trainable weights of `scorer`."""
    factory = OPTIMIZERS[name]
    groups = create_parameter_groups(scorer, weight_decay, lowest_lr_share)
    if factory is adamw.AdamW and not scorer.runtime.plain and matches_fused_adamw(factory, groups):
        return create_fused_adamw(groups, capturable=scorer.runtime.graphs)
    return factory(groups)


def clip_gradient(optimizer: torch.optim.Optimizer, max_norm: float) -> Tensor:
    """Scale the gradient down to `max_norm` (0 is no limit), and return the norm that it had."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm = nn.utils.get_total_norm(gradients)
    if max_norm and is_fused_adamw(optimizer) and not norm.is_mps:
        # The kernel divides by `grad_scale` as it reads the gradient, which saves a pass over it.
        vars(optimizer)["grad_scale"] = ((norm + 1e-6) / max_norm).clamp(min=1)
    elif max_norm:
        nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
    return norm


def describe_optimizer(optimizer: torch.optim.Optimizer) -> str:
    if is_fused_adamw(optimizer):
        return "torch's fused AdamW, which gives the same updates as tasks/optimizer/adamw.py"
    return f"{type(optimizer).__module__}.{type(optimizer).__name__}"


def create_parameter_groups(
    scorer: Scorer, weight_decay: float, lowest_lr_share: float
) -> list[dict[str, Any]]:
    """Group the trainable weights by their `weight_decay` and their `share` of the learning rate.

    This is layer-wise learning-rate decay. Low layers represent words, which any task needs, and
    high layers predict the next one. So the top gets the whole rate, and the embeddings get
    `lowest_lr_share` of it. Each group lists its weights' names in `param_names`.
    """
    model = scorer.model
    embeddings = [module for module in model.children() if isinstance(module, nn.Embedding)]
    layers = [nn.ModuleList(embeddings), *model.blocks]
    shares = {
        weight: lowest_lr_share ** (1 - layer_index / len(layers))
        for layer_index, layer in enumerate(layers)
        for weight in layer.parameters()
    }
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for name, weight in scorer.named_parameters():
        if not weight.requires_grad:
            continue
        share = shares.get(weight, 1.0)
        decay = weight_decay if weight.ndim > 1 else 0.0
        new_group = {"params": [], "param_names": [], "share": share, "weight_decay": decay}
        group = groups.setdefault((share, decay), new_group)
        group["params"].append(weight)
        group["param_names"].append(name)
    return list(groups.values())


def get_lr_factor(step: int, step_count: int, warmup: float, schedule: str) -> float:
    """Return the factor on the peak rate at the index `step` of `step_count` steps.

    It rises linearly over the first share `warmup` of the steps, and then follows `schedule`.
    """
    warmup_steps = math.floor(warmup * step_count)
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    return SCHEDULES[schedule]((step_count - step) / (step_count - warmup_steps))
