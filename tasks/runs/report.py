"""The summary table that a run prints, and `report.html`."""

import io
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure

from tasks.runs.directory import EVALUATIONS, RunDirectory

Points = list[tuple[float, float]]

METRIC_DESCRIPTIONS = tomllib.loads(
    Path(__file__).with_name("metric_descriptions.toml").read_text(encoding="utf-8")
)
# Each chart of the training steps: its title, and the logged metrics that it draws.
TRAINING_CHARTS = {
    "Training loss": ["loss"],
    "Rewards of the training pairs": ["rewards/chosen", "rewards/rejected"],
    "Log-probabilities of the answers": ["logps/chosen", "logps/rejected"],
    "Training pairs ranked correctly": ["rewards/accuracies", "rewards/three_way_accuracies"],
}
DEV_CHART_METRICS = ["accuracy", "reward", "form_score", "reward_accuracy", "nll"]


def format_metric(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def build_metric_table(
    metrics: Mapping[str, Mapping[str, Any]], first_evaluation: Mapping[str, Any]
) -> list[list[str]]:
    """Return a header and a row for each metric, with columns for each split and its start.

    `first_evaluation` was measured before training, on a subset of dev.
    """
    subset_start = {name: value for name, value in first_evaluation.items() if name != "step"}
    columns = {"start, dev sample": subset_start}
    for split, split_metrics in metrics.items():
        if split == "train":
            continue
        final = dict(split_metrics)
        plain_sampling = final.pop("plain_sampling", {})
        start_names = [name for name in final if name.startswith("start_")]
        start = {name.removeprefix("start_"): final.pop(name) for name in start_names}
        if start:  # measured on the whole split, so it replaces the subset's column
            columns.pop("start, dev sample", None)
        columns[f"start, {split}"] = start
        columns[split] = final
        columns[f"{split}, plain sampling"] = plain_sampling
    columns = {title: values for title, values in columns.items() if values}
    table = [["", *columns]]
    for name in dict.fromkeys(name for title in sorted(columns) for name in columns[title]):
        table.append([name, *(format_metric(column.get(name)) for column in columns.values())])
    return table


def format_summary(metrics: Mapping[str, Mapping[str, Any]]) -> str:
    rows = build_metric_table(metrics, {})
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def render_chart(series: Mapping[str, Points], **labels: Any) -> Markup:
    """Return an SVG with one line for each series."""
    figure = Figure(figsize=(4.4, 2.8))
    figure.subplots_adjust(left=0.15, bottom=0.18)
    axes = figure.subplots()
    for name, points in series.items():
        marker = "o" if len(points) < 20 else ""
        axes.plot(*zip(*points, strict=True), marker=marker, label=name, linewidth=1)
    axes.set(**labels)
    axes.legend(frameon=False)
    with io.StringIO() as svg, rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
        document = svg.getvalue()
    return Markup(document[document.index("<svg") :])  # without the XML declaration


def extract_points(lines: list[dict[str, Any]], y_name: str, x_name: str = "step") -> Points:
    return [(line[x_name], line[y_name]) for line in lines if y_name in line]


def render_charts(directory: RunDirectory, dev_metrics: Mapping[str, Any]) -> list[Markup]:
    """Return the charts for which the run has logged values."""
    log = directory.read_lines("log.jsonl")
    epoch_evaluations = [{"step": line["step"], **line["dev"]} for line in log if "dev" in line]
    subset_evaluations = directory.read_lines(EVALUATIONS)

    series_by_title: dict[str, dict[str, Points]] = {}
    for name in DEV_CHART_METRICS:
        series = {"all of dev": extract_points(epoch_evaluations, name)}
        if subset_evaluations:
            label = f"{subset_evaluations[0]['examples']:,} dev examples"
            series[label] = extract_points(subset_evaluations, name)
        series_by_title[f"Dev: {METRIC_DESCRIPTIONS[name][0]}"] = series
    for title, names in TRAINING_CHARTS.items():
        series_by_title[title] = {name: extract_points(log, name) for name in names}

    charts = []
    if "start_reward" in dev_metrics and epoch_evaluations:
        points = [(0.0, dev_metrics["start_reward"])]
        points += extract_points(epoch_evaluations, "reward", x_name="kl")
        labels = {"xlabel": "KL from the starting model, in nats", "ylabel": "dev reward"}
        charts.append(
            render_chart({"after each round": points}, title="Reward against KL", **labels)
        )
    for title, series in series_by_title.items():
        nonempty_series = {label: points for label, points in series.items() if points}
        if nonempty_series:
            charts.append(render_chart(nonempty_series, title=title, xlabel="step"))
    return charts


def write_report(
    directory: RunDirectory, metrics: dict[str, Any], sections: dict[str, Any]
) -> None:
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    first_evaluation = next(iter(directory.read_lines(EVALUATIONS)), {})
    page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        config=directory.read_config(),
        table=build_metric_table(metrics, first_evaluation),
        metric_descriptions=METRIC_DESCRIPTIONS,
        train=metrics["train"],
        charts=render_charts(directory, metrics.get("dev", {})),
        **sections,
    )
    directory.write("report.html", page)
