"""torch's fused AdamW is far faster than ours, and replaces it if both give the same updates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

type Groups = list[dict[str, Any]]

# The probe covers tiny and huge gradients, and both the first steps and late ones.
PROBE_GRADIENT_SCALES = (1.0, 1e-8, 1e-3, 100.0, 1e-5, 1.0)
PROBE_LATE_STEP = 100_000
PROBE_LEARNING_RATE = 0.1


def create_fused_adamw(groups: Groups, capturable: bool = False) -> torch.optim.Optimizer:
    """With `capturable`, it counts steps on the device, so that a CUDA graph can hold it."""
    return torch.optim.AdamW(groups, foreach=False, fused=True, capturable=capturable)


def is_fused_adamw(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) is torch.optim.AdamW and bool(optimizer.defaults["fused"])


def matches_fused_adamw(factory: Callable[[Groups], torch.optim.Optimizer], groups: Groups) -> bool:
    """Return whether `factory`'s optimiser moves small stand-ins for `groups` as torch's does."""
    with torch.random.fork_rng(devices=[]):
        actual = run_probe(factory, groups)
    expected = run_probe(create_fused_adamw, groups)
    return actual.allclose(expected, rtol=1e-5, atol=1e-5)


def run_probe(factory: Callable[[Groups], torch.optim.Optimizer], groups: Groups) -> Tensor:
    """Return the stand-in weights after each of a few steps on fixed gradients, as one vector."""
    generator = torch.Generator().manual_seed(0)
    probe_groups: Groups = []
    for group in groups:
        shape = (4,) * group["params"][0].ndim
        weight = nn.Parameter(torch.randn(shape, generator=generator))
        names = group["param_names"][:1]
        probe_groups.append(
            group | {"params": [weight], "param_names": names, "lr": PROBE_LEARNING_RATE}
        )
    weights = [group["params"][0] for group in probe_groups]
    optimizer = factory(probe_groups)

    history = []
    for is_late in (False, True):
        for state in optimizer.state.values():
            if is_late and "step" in state:
                state["step"] += PROBE_LATE_STEP
        for scale in PROBE_GRADIENT_SCALES:
            for weight in weights:
                # Each element keeps a scale of its own, so that `eps` matters for some.
                element_scales = torch.logspace(-8, 0, weight.numel()).view_as(weight)
                noise = torch.randn(weight.shape, generator=generator)
                weight.grad = scale * element_scales * noise
            optimizer.step()
            history.append(nn.utils.parameters_to_vector(weights).detach())
    return torch.cat(history)
