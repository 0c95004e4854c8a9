"""One run in the laboratory. The last line of its output is JSON."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import tyro

from data import InputError
from studies.lab.couplets import HELD_OUT
from studies.lab.laboratory import Laboratory
from studies.lab.policies import compute_optimal_reward
from studies.lab.training import ExperimentConfig, run_experiment
from tasks.commands import command


@dataclass(frozen=True)
class ExactOptions:
    """Train one loss on toy couplets, and compare it with the best possible policy."""

    loss: str = "dpo"
    """Any loss in tasks/losses.py."""
    beta: float | None = None
    """The scale of the reward. This and the next four default to the loss's own values."""
    alpha: float | None = None
    """The weight of the NLL term."""
    gamma: float | None = None
    """The target margin."""
    nu: float | None = None
    """How likely ties are."""
    delta: float | None = None
    """The hinge's margin."""
    lr: float | None = None
    """The peak learning rate; 0.001 unless set."""
    swap: float | None = None
    """Swap chosen and rejected in this share of the pairs."""
    steps: int = 256
    """Optimiser steps."""
    seed: int = 0
    """Fixes the samples and their order. The reference model is always the same."""
    out: Path = Path("runs/studies")
    """Where the reference model is kept."""


def main(arguments: list[str] | None = None) -> None:
    options = {
        k: v for k, v in asdict(tyro.cli(ExactOptions, args=arguments)).items() if v is not None
    }
    loss, steps, seed, out = (options.pop(name) for name in ("loss", "steps", "seed", "out"))
    if steps < 1:
        raise InputError(f"--steps {steps}: must be at least 1")
    experiment = ExperimentConfig(
        loss, options, steps=steps, checkpoints=(steps // 8, steps // 4, steps // 2)
    )
    experiment.create_options(seed)  # validates the options before anything is trained
    torch.set_num_threads(1)  # the model is too small to gain from more
    lab = Laboratory(out)
    curve = run_experiment(lab, experiment, seed)

    kls = [point["kl"] for point in curve]
    best = compute_optimal_reward(lab.reference[HELD_OUT], lab.rewards[HELD_OUT], kls)
    print("On the held-out prompts:\n step  reward      KL  best possible at that KL")
    for point, bound in zip(curve, best, strict=True):
        print(f"{point['step']:5}  {point['reward']:6.3f}  {point['kl']:6.3f}  {bound:6.3f}")
    result = {"start_reward": curve[0]["reward"], "reward": curve[-1]["reward"], "kl": kls[-1]}
    print(json.dumps(result | {"optimal_reward": best[-1]}))


if __name__ == "__main__":
    command(main)()
