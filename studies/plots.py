"""The two kinds of panel that the studies draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from studies.verdicts import compute_interval


def create_panels(columns: int, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9.6 if columns < 3 else 12, height), layout="constrained")
    return figure, list(figure.subplots(1, columns, squeeze=False).flat)


def plot_lines(
    axes: Axes, x: Sequence[Any], lines: Mapping[str, Sequence[np.ndarray]], **labels: str
) -> None:
    """Each line has one (seeds,) array for each x, and is drawn with its 95% intervals."""
    for name, values in lines.items():
        mean, half_width = compute_interval(np.stack(values, axis=1))
        axes.errorbar(x, mean, half_width, marker="o", markersize=3, capsize=2, label=name)
    if len(lines) > 1:
        axes.legend(fontsize="small")
    axes.set(**labels)


def plot_differences(axes: Axes, differences: Mapping[str, np.ndarray], **labels: str) -> None:
    """One row for each paired difference, with its 95% interval."""
    mean, half_width = compute_interval(np.stack(list(differences.values()), axis=1))
    axes.errorbar(mean, range(len(mean)), xerr=half_width, fmt="ko", markersize=3, capsize=2)
    axes.set_yticks(range(len(mean)), list(differences), fontsize="small")
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.locator_params(axis="x", nbins=5)
    axes.set(ylim=(len(mean) - 0.5, -0.5), **labels)
