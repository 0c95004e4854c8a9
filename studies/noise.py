"""Study 3a: swapped pairs, as in Figure 9 of "Triple Preference Optimization"."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from studies import plots
from studies.real import RealRuns, read_dev_metrics
from studies.runner import MATCHED_KL, MetricTable, Runner
from studies.study import StudyResult, main
from studies.verdicts import Hypothesis, format_hypotheses, format_metrics

SWAPS = (0.0, 0.5, 1.0)
REAL_SWAPS = (0.0, 1.0)
NO_GOLD = "tpo, α 0"
CONTROL = "ce on gold"

Results = Mapping[tuple[str, float], MetricTable]  # by the method and the share of swapped pairs


def run_in_lab(runner: Runner) -> StudyResult:
    """Is TPO more robust to label noise than DPO, and is its clean gold answer the reason?"""
    dpo, tpo, ce = (runner.tune(name) for name in ("dpo", "tpo", "ce"))
    methods = {"dpo": dpo, "tpo": tpo, NO_GOLD: tpo.replace_options(alpha=0.0)}
    methods["tpo, β 1"] = tpo.replace_options(beta=1.0)  # the pairs count for more beside the gold
    experiments = {
        (name, s): experiment.replace_options(swap=s)
        for name, experiment in methods.items()
        for s in SWAPS
    }
    results = runner.run_to_end(
        experiments | {(CONTROL, swap): ce for swap in SWAPS}
    )  # it reads no pairs
    start = runner.run_curves({"dpo": dpo})["dpo"]["reward"][:, 0]

    # With half of the pairs swapped, DPO has nothing to learn, so its KL cannot be matched.
    matched = runner.run_matched(
        {name: experiments[name, 1] for name in ("dpo", "tpo", NO_GOLD)} | {CONTROL: ce}
    )
    reward = {name: table["reward"] for name, table in matched.items()}
    where = f"All swapped, at KL {MATCHED_KL}:"
    hypotheses = [
        *build_hypotheses(results, SWAPS),
        Hypothesis(f"{where} DPO ends below the reference", reward["dpo"] - start, "lower"),
        Hypothesis(f"{where} TPO beats DPO", reward["tpo"] - reward["dpo"]),
        Hypothesis(f"{where} TPO beats TPO without its gold term", reward["tpo"] - reward[NO_GOLD]),
        Hypothesis(f"{where} TPO is as good as {CONTROL}", reward["tpo"] - reward[CONTROL], "same"),
    ]
    return [format_results(results), format_hypotheses(hypotheses)], plot_results(
        results, SWAPS, start.mean()
    )


def run_on_gpt2(runs: RealRuns) -> StudyResult:
    """The same question on steering. Every loss gets TPO's triples."""
    methods: dict[str, dict[str, Any]] = {
        "dpo": {"loss": "dpo", "triples": True},
        "tpo": {"loss": "tpo"},
        NO_GOLD: {"loss": "tpo", "alpha": 0},
    }
    results = {
        (name, swap): read_dev_metrics(runs.run_steering(**overrides, swap=swap))
        for name, overrides in methods.items()
        for swap in REAL_SWAPS
    }
    results |= {
        (CONTROL, swap): read_dev_metrics(runs.run_steering(loss="ce")) for swap in REAL_SWAPS
    }
    figure = plot_results(results, REAL_SWAPS, results["dpo", 0]["start_reward"].mean())
    return [
        format_results(results),
        format_hypotheses(build_hypotheses(results, REAL_SWAPS)),
    ], figure


def build_hypotheses(results: Results, swaps: Sequence[float]) -> list[Hypothesis]:
    """As in the paper, a method keeps its settings while the noise grows."""
    change = {key: table["reward"] - results[key[0], 0]["reward"] for key, table in results.items()}
    return [
        Hypothesis(
            f"{swap:.0%} swapped: TPO loses less than {other}",
            change["tpo", swap] - change[other, swap],
        )
        for swap in swaps[1:]
        for other in ("dpo", NO_GOLD)
    ]


def format_results(results: Results) -> str:
    rows = {f"{name}, {swap:.0%} swapped": table for (name, swap), table in results.items()}
    return format_metrics(rows, "reward", "kl")


def plot_results(results: Results, swaps: Sequence[float], start: float) -> Figure:
    figure, panels = plots.create_panels(2)
    panels[0].axhline(start, color="grey", linewidth=0.8, label="reference")
    for axes, key, label in zip(panels, ("reward", "kl"), ("reward", "KL (nats)"), strict=True):
        lines = {name: [results[name, swap][key] for swap in swaps] for name, _ in results}
        plots.plot_lines(axes, swaps, lines, xlabel="share of swapped pairs", ylabel=label)
    return figure


if __name__ == "__main__":
    main("noise", run_in_lab, run_on_gpt2)
