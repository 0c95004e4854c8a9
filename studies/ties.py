"""Study 2: the claims of "On Extending Direct Preference Optimization to Accommodate Ties"."""

from typing import Any

import numpy as np

from studies import plots
from studies.lab.training import ExperimentConfig
from studies.real import RealRuns, read_dev_metrics
from studies.runner import MATCHED_KL, Runner, interpolate_at_kl
from studies.study import StudyResult, main
from studies.verdicts import Hypothesis, format_hypotheses, format_metrics

AS_CLEAR = "ties as clear"
TIE_LOSSES = ("dpo-rk", "dpo-d")
CONDITIONS: dict[str, dict[str, Any]] = {  # what each changes in the data
    "closest": {},
    "disagree": {"ties": "disagree"},
    "correct": {"ties": "correct"},
    "deterministic judge": {"judge": "deterministic"},
    "Bradley-Terry judge": {"judge": "Bradley-Terry"},
    "Rao-Kupper judge": {"judge": "Rao-Kupper"},
}
TIED_GROUPS = {0: 0.0, 25: 1 / 3, 50: 1.0}  # by the percentage of all pairs that are then ties
REAL_BETAS = (0.1, 1.0)


def run_in_lab(runner: Runner) -> StudyResult:
    """Do DPO-RK and DPO-D gain from the ties that DPO throws away?"""
    tuned = {name: runner.tune(name) for name in ("dpo", *TIE_LOSSES)}
    # β moves the reward as much as ties do, and its best value depends on the data. So all methods
    # share one. With a higher β than its own, a loss may never reach the matched KL.
    shared = min(
        (experiment.options for experiment in tuned.values()), key=lambda options: options["beta"]
    )
    methods = {name: ExperimentConfig(name, shared) for name in tuned}
    methods[AS_CLEAR] = methods["dpo"].replace_options(ties_as_clear=True)
    experiments = {
        (condition, name): experiment.replace_data(**data)
        for condition, data in CONDITIONS.items()
        for name, experiment in methods.items()
        if not (name == AS_CLEAR and "judge" in data)
    }
    experiments["disagree", "dpo"] = experiments["closest", "dpo"]  # they have the same clear pairs
    experiments |= {("own β", name): experiment for name, experiment in tuned.items()}
    compared = [(condition, name) for condition, name in experiments if name != "dpo"]
    for name in TIE_LOSSES:  # against these, only the ties differ, and not the form of the loss
        for percent, share in TIED_GROUPS.items():
            experiments[f"{percent}% ties", name] = methods[name].replace_data(tied_groups=share)
        experiments["correct, no ties", name] = experiments["correct", name].replace_data(
            tied_groups=0.0
        )
    results = runner.run_matched(experiments | {("control", "ce"): runner.tune("ce")})

    def subtract_dpo(condition: str, name: str, metric: str = "reward") -> np.ndarray:
        return results[condition, name][metric] - results[condition, "dpo"][metric]

    differences_by_name = {
        f"{condition}: {name}": subtract_dpo(condition, name) for condition, name in compared
    }
    hypotheses = [
        build_dpo_hypothesis(name, difference) for name, difference in differences_by_name.items()
    ]
    for name in TIE_LOSSES:
        gain = results["50% ties", name]["reward"] - results["0% ties", name]["reward"]
        margins = subtract_dpo("closest", name, "relative_tied_margin")
        kept, without = (
            results[c, name]["correct_on_easy"] for c in ("correct", "correct, no ties")
        )
        keeps = f"{name} keeps more of what the reference did well"
        hypotheses += [
            Hypothesis(f"{name} is better with ties than without", gain),
            Hypothesis(f"{name} has smaller relative margins on ties than DPO", margins, "lower"),
            Hypothesis(f"{keeps} than DPO", subtract_dpo("correct", name, "correct_on_easy")),
            Hypothesis(f"{keeps} with ties than without", kept - without),
        ]

    figure, (left, middle, right) = plots.create_panels(3, height=4.2)
    plots.plot_differences(
        left, differences_by_name, xlabel="reward minus DPO's", title=f"At KL {MATCHED_KL}"
    )
    dpo = results["closest", "dpo"]
    for axes, key, label in (
        (middle, "reward", "reward minus DPO's"),
        (right, "relative_tied_margin", "tied margin / clear margin, minus DPO's"),
    ):
        lines = {
            n: [results[f"{p}% ties", n][key] - dpo[key] for p in TIED_GROUPS] for n in TIE_LOSSES
        }
        plots.plot_lines(axes, list(TIED_GROUPS), lines, xlabel="ties (% of pairs)", ylabel=label)
        axes.axhline(0, color="grey", linewidth=0.8)
    names = "reward", "correct_on_easy", "clear_margin", "tied_margin", "relative_tied_margin"
    table = format_metrics({": ".join(key): table for key, table in results.items()}, *names)
    return [
        f"At KL {MATCHED_KL} and β {shared['beta']}:",
        table,
        format_hypotheses(hypotheses),
    ], figure


def build_dpo_hypothesis(name: str, difference: np.ndarray) -> Hypothesis:
    """The paper finds that ties help a loss which models them, and harm one which does not."""
    if name.endswith(AS_CLEAR):
        return Hypothesis(f"{name} is worse than DPO", difference, "lower")
    return Hypothesis(f"{name} is better than DPO", difference)


def run_on_gpt2(runs: RealRuns) -> StudyResult:
    """Each method at two values of β, compared at the highest KL that all of them reach."""
    methods: dict[str, dict[str, Any]] = {name: {"loss": name} for name in ("dpo", *TIE_LOSSES)}
    methods[AS_CLEAR] = {"loss": "dpo", "ties_as_clear": True}
    curves = {
        name: {
            f"{name}, β {b}": read_dev_metrics(runs.run_steering(**overrides, beta=b))
            for b in REAL_BETAS
        }
        for name, overrides in methods.items()
    }
    curves["ce"] = {"ce": read_dev_metrics(runs.run_steering(loss="ce"))}
    starts = curves["ce"]["ce"]["start_reward"]

    def compute_matched_rewards(seed: int) -> list[float]:
        start = {"kl": 0.0, "reward": starts[seed]}
        points = []
        for curve in curves.values():
            # A KL that is estimated from samples can be below 0.
            ends = [
                {"kl": max(0, dev["kl"][seed]), "reward": dev["reward"][seed]}
                for dev in curve.values()
            ]
            points.append([start, *ends])
        kl = min(max(point["kl"] for point in curve) for curve in points)
        return [interpolate_at_kl(curve, kl)["reward"] for curve in points]

    rewards_by_seed = np.array([compute_matched_rewards(seed) for seed in range(len(starts))])
    reward = dict(zip(curves, rewards_by_seed.T, strict=True))
    differences_by_name = {name: reward[name] - reward["dpo"] for name in curves if name != "dpo"}
    hypotheses = [
        build_dpo_hypothesis(name, difference) for name, difference in differences_by_name.items()
    ]

    figure, (left, right) = plots.create_panels(2)
    for name, curve in curves.items():
        x, y = ([dev[key].mean() for dev in curve.values()] for key in ("kl", "reward"))
        left.plot(x, y, "o-", label=name)
    left.set(xlabel="KL to the reference (nats)", ylabel="reward on dev prompts")
    left.legend(fontsize="small")
    plots.plot_differences(right, differences_by_name, xlabel="reward minus DPO's, at matched KL")
    every = {name: dev for curve in curves.values() for name, dev in curve.items()}
    return [
        format_metrics(every, "start_reward", "reward", "success", "kl"),
        format_hypotheses(hypotheses),
    ], figure


if __name__ == "__main__":
    main("ties", run_in_lab, run_on_gpt2)
