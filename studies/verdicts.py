"""From paired differences to intervals, verdicts and tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

NEGLIGIBLE = 0.01  # in reward: a claim of "the same" allows a difference of this size


def compute_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, the seeds, and half the width of Student's 95% interval."""
    seeds = len(values)
    error = values.std(axis=0, ddof=1) / np.sqrt(seeds)
    return values.mean(axis=0), stats.t.ppf(0.975, seeds - 1) * error


def format_interval(values: np.ndarray, sign: str = "") -> str:
    missing_count = np.isnan(values).sum()
    if missing_count:  # omitting those seeds would bias the mean
        return f"no value in {missing_count} of {len(values)} seeds"
    mean, half_width = compute_interval(values)
    digits = 3 if half_width >= 0.001 else 4
    return f"{mean:{sign}.{digits}f} ± {half_width:.{digits}f}"


class Hypothesis(NamedTuple):
    text: str
    differences: np.ndarray  # (seeds,): one experiment minus another, on the same samples
    expected_sign: Literal["higher", "lower", "same"] = "higher"

    @property
    def verdict(self) -> str:
        """An interval that includes zero decides nothing, unless all of it is negligible."""
        mean, half_width = compute_interval(self.differences)
        low = mean - half_width
        high = mean + half_width
        if self.expected_sign == "same":
            held = low > -NEGLIGIBLE and high < NEGLIGIBLE
            failed = low > NEGLIGIBLE or high < -NEGLIGIBLE
        elif self.expected_sign == "higher":
            held = low > 0
            failed = high < 0
        else:
            held = high < 0
            failed = low > 0
        if held:
            return "held"
        return "did not hold" if failed else "undecided"


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def format_metrics(experiments: Mapping[str, Mapping[str, np.ndarray]], *names: str) -> str:
    rows = (
        [experiment, *(format_interval(table[name]) for name in names)]
        for experiment, table in experiments.items()
    )
    return format_markdown_table(["", *names], rows)


def format_hypotheses(hypotheses: Iterable[Hypothesis]) -> str:
    rows = (
        [hypothesis.text, format_interval(hypothesis.differences, "+"), hypothesis.verdict]
        for hypothesis in hypotheses
    )
    return format_markdown_table(["claim", "paired difference", "verdict"], rows)
