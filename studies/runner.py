"""Many runs in the laboratory: cached, run in parallel, tuned, and matched in KL."""

import json
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from gpt2.fast.allocator import reuse_memory
from gpt2.progress import create_progress_bar
from studies.lab.evaluation import Curve, Metrics
from studies.lab.laboratory import Laboratory
from studies.lab.training import LR, ExperimentConfig, run_experiment
from tasks.batches import Example, Pair, PairTable
from tasks.losses import LOSSES
from tasks.options import Options

MATCHED_KL = 0.3  # cross-entropy on the chosen answers does not get much further
MAX_MATCHING_RUNS = 4  # in the search for two learning rates on either side of that KL
TUNING_SEEDS = (1_000_000, 1_000_001)  # never reported
TUNING_FACTORS = (0.3, 1, 3, 10, 30)  # times the default of a loss's first setting

MetricTable = dict[str, np.ndarray]  # each metric as (seeds,), or as (seeds, checkpoints)


@cache
def open_lab(out: Path) -> Laboratory:
    """Return this process's laboratory, creating it on the first call."""
    torch.set_num_threads(1)  # the model is too small to gain from more
    reuse_memory()
    return Laboratory(out)


def load_or_run_experiment(lab: Laboratory, experiment: ExperimentConfig, seed: int) -> Curve:
    """Return the cached curve, keyed by the effective settings so that studies share runs."""
    options = experiment.create_options(seed)
    name = f"seed-{seed}.json"
    effective_settings = [
        options.lr,
        float(options.swap),
        options.ties_as_clear,
        describe_loss(options),
    ]
    key = json.dumps(
        [repr(replace(experiment, options={})), options.get_hyperparameters(), *effective_settings]
    )
    with FileLock(lab.directory.path / f"state/{name}.lock"):
        runs = lab.directory.read_json(name) if (lab.directory.path / name).exists() else {}
        if key not in runs:
            runs[key] = run_experiment(lab, experiment, seed)
            lab.directory.write(name, json.dumps(runs))
    return runs[key]


def describe_loss(options: Options) -> str:
    """Return the loss and gradient on synthetic pairs: a cache key that changes with an edit."""
    logps = (-4 * torch.arange(1.0, 9.0).sin().abs()).requires_grad_()
    pairs = [Pair(n, n + 1, n + 2, n + 3, tie=n % 2 == 1) for n in range(5)]
    example = Example([0], [[0] * (1 + n % 3) for n in range(8)], pairs, -torch.arange(1.0, 9.0))
    loss = LOSSES[options.loss]
    total = loss.function(
        PairTable.of([example]).scored(logps), **options.get_hyperparameters()
    ).sum()
    (gradient,) = torch.autograd.grad(total, logps)
    return f"{total:.4g} {gradient.norm():.4g} {loss.reads} {loss.ties} {loss.reward}"


def run_at_matched_kl(lab: Laboratory, experiment: ExperimentConfig, seed: int) -> Metrics:
    """The metrics of a run that ends at MATCHED_KL, with the same steps as all others.

    The learning rate is doubled or halved until two runs end on either side of that KL.
    """
    lr = experiment.create_options(seed).lr
    ends = []
    for _ in range(MAX_MATCHING_RUNS):
        ends.append(
            load_or_run_experiment(lab, experiment.replace_options(lr=lr), seed)[-1] | {"lr": lr}
        )
        if len({end["kl"] < MATCHED_KL for end in ends}) == 2:
            break
        lr *= 2 if ends[-1]["kl"] < MATCHED_KL else 0.5
    return interpolate_at_kl(ends[-2:], MATCHED_KL)


def interpolate_at_kl(points: Sequence[Metrics], kl: float) -> Metrics:
    """Interpolated in √KL, in which reward is nearly a straight line. NaN outside the points."""
    points = sorted(points, key=lambda point: point["kl"])
    roots = np.sqrt([point["kl"] for point in points])
    metrics = {
        name: np.interp(np.sqrt(kl), roots, [p[name] for p in points], np.nan, np.nan).item()
        for name in points[0]
    }
    return metrics | {"kl": kl}


def stack_metrics(results: Sequence[Any]) -> MetricTable:
    """From a list of metrics, or a list of such lists, to one array for each metric."""
    rows = [row if isinstance(row, dict) else stack_metrics(row) for row in results]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _run_seed(
    job: Callable[..., Any], out: Path, experiments: list[ExperimentConfig], seed: int
) -> list[Any]:
    return [job(open_lab(out), experiment, seed) for experiment in experiments]


class Runner:
    def __init__(self, out: Path, seeds: Sequence[int], processes: int) -> None:
        self.out = out
        self.seeds = seeds
        self.lab = open_lab(out)
        spawn = multiprocessing.get_context("spawn")  # torch is not fork-safe on every platform
        self.pool = ProcessPoolExecutor(processes, spawn) if processes > 1 else None

    def run_curves[Name](
        self, experiments: Mapping[Name, ExperimentConfig], max_seed_count: int | None = None
    ) -> dict[Name, MetricTable]:
        """One run for each experiment and seed. The metrics are (seeds, checkpoints)."""
        return self._map_over_seeds(
            load_or_run_experiment, experiments, self.seeds[:max_seed_count]
        )

    def run_to_end[Name](
        self, experiments: Mapping[Name, ExperimentConfig]
    ) -> dict[Name, MetricTable]:
        """The metrics after the last step, as (seeds,)."""
        curves = self.run_curves(experiments).items()
        return {name: {key: values[:, -1] for key, values in c.items()} for name, c in curves}

    def run_matched[Name](
        self, experiments: Mapping[Name, ExperimentConfig]
    ) -> dict[Name, MetricTable]:
        """The metrics at MATCHED_KL, as (seeds,)."""
        return self._map_over_seeds(run_at_matched_kl, experiments, self.seeds)

    def tune(self, loss: str, **settings: Any) -> ExperimentConfig:
        """Every loss gets the same budget: five values of its first setting, on two other seeds.

        The experiment also gets the learning rate at which it ends nearest to MATCHED_KL.
        """
        experiments = [ExperimentConfig(loss, **settings)]
        name, default = next(iter(LOSSES[loss].defaults.items()), ("", None))
        if isinstance(default, float):
            experiments = [
                experiments[0].replace_options(**{name: round(default * f, 9)})
                for f in TUNING_FACTORS
            ]
        tables = self._map_over_seeds(run_at_matched_kl, dict(enumerate(experiments)), TUNING_SEEDS)
        rewards = np.array([table["reward"].mean() for table in tables.values()])
        best = int(np.nan_to_num(rewards, nan=-np.inf).argmax())  # NaN: the KL was not reached
        doublings = np.nan_to_num(np.log2(tables[best]["lr"] / LR).mean())
        return experiments[best].replace_options(lr=LR * 2.0 ** round(doublings))

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)

    def _map_over_seeds[Name](
        self,
        job: Callable[..., Any],
        experiments: Mapping[Name, ExperimentConfig],
        seeds: Sequence[int],
    ) -> dict[Name, MetricTable]:
        """A process takes all experiments of one seed, since they share their samples."""
        work = partial(_run_seed, job, self.out, list(experiments.values()))
        results = self.pool.map(work, seeds) if self.pool else map(work, seeds)
        by_seed = []
        with create_progress_bar(f"{len(experiments)} experiments", len(seeds), "seed") as progress:
            for result in results:
                by_seed.append(result)
                progress.update()
        return dict(zip(experiments, map(stack_metrics, zip(*by_seed, strict=True)), strict=True))
