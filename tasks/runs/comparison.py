"""Differences between runs, with confidence intervals over both the examples and the seeds."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from data import InputError
from tasks.runs.comparison_groups import (
    FinishedRun,
    check_comparable,
    describe_differences,
    group_runs,
    list_unverified,
    load_runs,
)

# From a row of predictions and the run's settings to the row's scores, or {} if it has none.
ScoreRow = Callable[[dict[str, Any], dict[str, Any]], dict[str, float]]
UNBOUNDED_METRICS = ("reward", "NLL")  # every other metric is between 0 and 100


class ComparisonRow(NamedTuple):
    """One metric of a group of runs that differ only in their seed. The fields are CSV columns."""

    run: str
    settings: str  # the settings and hashes in which the groups differ
    seeds: int
    metric: str
    score: float  # the mean over the seeds
    spread: float  # the standard deviation over the seeds; NaN for one seed
    score_low: float  # the 95% interval of `score`
    score_high: float
    difference: float  # from the first group
    low: float  # the 95% interval of `difference`
    high: float
    unverified: str  # what these runs did not record


class Estimate(NamedTuple):
    """A mean and its 95% confidence interval."""

    mean: float
    low: float
    high: float


def compare_run_groups(
    paths: Sequence[Path], score_row: ScoreRow, split: str = "dev"
) -> list[ComparisonRow]:
    """Return a row for each group of the runs in `paths`, for each metric that all runs have."""
    runs = [run for path in paths for run in load_runs(Path(path), split)]
    if not runs:
        raise InputError("expected at least one run directory, got none")
    for first, second in combinations(runs, 2):
        check_comparable(first, second, split)
    scores = {run.path: score_examples(run, split, score_row) for run in runs}
    metrics = [name for name in scores[runs[0].path] if all(name in s for s in scores.values())]
    if not metrics:
        raise InputError(f"the runs have no {split} metric in common")

    groups = group_runs(runs)
    rows = []
    for metric in metrics:
        tables = [np.stack([scores[run.path][metric] for run in group]) for group in groups]
        baseline = tables[0]  # (seeds, examples)
        for group, table in zip(groups, tables, strict=True):
            score, score_low, score_high = estimate_mean(table)
            if metric not in UNBOUNDED_METRICS:
                score_low = max(score_low, 0)
                score_high = min(score_high, 100)
            is_baseline = table is baseline
            difference = Estimate(0.0, 0.0, 0.0) if is_baseline else estimate_mean(table, baseline)
            rows.append(
                ComparisonRow(
                    run=", ".join(dict.fromkeys(run.name for run in group)),
                    settings=describe_differences(group[0], runs),
                    seeds=len(group),
                    metric=metric,
                    score=score,
                    spread=table.mean(axis=1).std(ddof=1) if len(group) > 1 else math.nan,
                    score_low=score_low,
                    score_high=score_high,
                    difference=difference.mean,
                    low=difference.low,
                    high=difference.high,
                    unverified=", ".join(list_unverified(group[0], split)),
                )
            )
    return rows


def score_examples(run: FinishedRun, split: str, score_row: ScoreRow) -> dict[str, np.ndarray]:
    """Return each metric's values, (examples,), on the rows that have scores."""
    scores = [score_row(row, run.config["settings"]) for row in run.predictions]
    scores = [row for row in scores if row]
    if len(scores) < 2:
        raise InputError(
            f"{run.path}: has no scored {split} predictions to compare; "
            f"expected at least 2, got {len(scores)}"
        )
    return {metric: np.array([row[metric] for row in scores], float) for metric in scores[0]}


def estimate_mean(table: np.ndarray, baseline: np.ndarray | None = None) -> Estimate:
    """Return the mean of `table` (seeds, examples), minus that of `baseline` if there is one.

    The interval combines a paired bootstrap over the examples with Welch's t interval over the
    seeds. Their half-widths are added in quadrature.
    """
    values = table.mean(axis=0)  # (examples,)
    tables = [table]
    if baseline is not None:
        values = values - baseline.mean(axis=0)
        tables.append(baseline)
    mean = values.mean()
    low = high = mean
    if values.std() > 0:
        bootstrap = stats.bootstrap(
            (values,), np.mean, method="percentile", batch=200, random_state=0
        )
        low, high = bootstrap.confidence_interval
    seed_half_width = compute_welch_half_width([side.mean(axis=1) for side in tables])
    return Estimate(
        mean,
        mean - math.hypot(mean - low, seed_half_width),
        mean + math.hypot(high - mean, seed_half_width),
    )


def compute_welch_half_width(samples: Sequence[np.ndarray]) -> float:
    """Each of `samples` is a group's (seeds,) scores. A group with one seed adds no variance."""
    samples = [sample for sample in samples if len(sample) > 1]
    sizes = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes  # of the means
    if variances.sum() == 0:
        return 0.0
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return stats.t.ppf(0.975, degrees_of_freedom) * math.sqrt(variances.sum())
