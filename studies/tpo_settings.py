"""Study 4: the argument of "Triple Preference Optimization", one step at a time."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from studies import plots
from studies.lab.pairs import DataConfig
from studies.lab.training import LR, ExperimentConfig
from studies.runner import MATCHED_KL, MetricTable, Runner
from studies.study import StudyResult, main
from studies.verdicts import Hypothesis, format_hypotheses, format_metrics

EQUAL_GOLD = "tpo, gold as good as chosen"
NO_MARGIN = "tpo-l, β 1, γ 0"
WIDE_MARGIN = "tpo-l, β 1, γ 5"


def run_in_lab(runner: Runner) -> StudyResult:
    """Why is TPO better than CPO, and what do α, β, γ and length normalisation do?"""
    # The default settings, at which TPO and CPO differ in nothing but the answer they imitate.
    tpo = ExperimentConfig("tpo")
    tpo_l = ExperimentConfig("tpo-l", {"gamma": 0.0})
    experiments = {
        "tpo": tpo,
        EQUAL_GOLD: tpo.replace_data(gold="as good as chosen"),
        "cpo": ExperimentConfig("cpo"),
        "ce on gold": runner.tune("ce"),
        "ce on chosen": runner.tune("ce", data=DataConfig(gold="chosen")),
        "tpo, α 0": tpo.replace_options(alpha=0.0),
        "tpo, α 0.25": tpo.replace_options(alpha=0.25),
        "tpo, β 1": tpo.replace_options(beta=1.0),
        NO_MARGIN: tpo_l,
        WIDE_MARGIN: tpo_l.replace_options(gamma=5.0),
    }
    results = runner.run_matched(experiments)
    # A better gold answer also lies further from the reference, so at matched KL it must be learned
    # more slowly. The paper does not match KL, so its way of comparing is shown too.
    at_fixed_lr = runner.run_to_end(
        {name: experiment.replace_options(lr=LR) for name, experiment in experiments.items()}
    )
    trained = {
        n: replace(experiments[n], on_training_pairs=True) for n in ("ce on chosen", "cpo", "tpo")
    }
    before = runner.run_curves({"cpo": trained["cpo"]})["cpo"]["chosen_logp"][:, 0]
    rise = {name: t["chosen_logp"] - before for name, t in runner.run_matched(trained).items()}

    hypotheses = [
        Hypothesis("Under CPO the chosen answers' log-probability falls", rise["cpo"], "lower"),
        Hypothesis(
            "It rises less than under imitation", rise["cpo"] - rise["ce on chosen"], "lower"
        ),
        Hypothesis("It is higher under TPO than under CPO", rise["tpo"] - rise["cpo"]),
    ]

    figure, (left, *others) = plots.create_panels(4)
    matched = f"At KL {MATCHED_KL}"
    unmatched = f"At learning rate {LR}"
    plots.plot_differences(left, rise, xlabel="change in log P(chosen)", title=matched)
    shown = (
        (results, "reward", matched),
        (at_fixed_lr, "reward", unmatched),
        (results, "length", matched),
    )
    for axes, (tables, key, title) in zip(others, shown, strict=True):
        differences_by_name = {
            name: t[key] - tables["tpo"][key] for name, t in tables.items() if name != "tpo"
        }
        plots.plot_differences(axes, differences_by_name, xlabel=f"{key} minus TPO's", title=title)
        axes.tick_params(labelleft=axes is others[0])
    names = "reward", "kl", "length", "reward_accuracy", "margin_spread"
    text = [
        f"{matched}:",
        format_metrics(results, *names),
        format_hypotheses(hypotheses + build_hypotheses(results)),
    ]
    text += [
        f"{unmatched}:",
        format_metrics(at_fixed_lr, *names),
        format_hypotheses(build_hypotheses(at_fixed_lr)),
    ]
    return text, figure


def build_hypotheses(results: Mapping[str, MetricTable]) -> list[Hypothesis]:
    def subtract_results(first: str, second: str, metric: str = "reward") -> np.ndarray:
        return results[first][metric] - results[second][metric]

    beyond_gold = subtract_results("tpo", "cpo") - subtract_results("ce on gold", "ce on chosen")
    shorter = subtract_results(NO_MARGIN, "tpo, β 1", "length")
    return [
        Hypothesis("TPO beats CPO", subtract_results("tpo", "cpo")),
        Hypothesis("It does so by more than ce on gold beats ce on chosen", beyond_gold),
        Hypothesis(
            "It does so with a gold answer only as good as chosen",
            subtract_results(EQUAL_GOLD, "cpo"),
        ),
        Hypothesis(
            "Such a gold answer does as well as a better one",
            subtract_results(EQUAL_GOLD, "tpo"),
            "same",
        ),
        Hypothesis("α 1 beats α 0", subtract_results("tpo", "tpo, α 0")),
        Hypothesis("α 1 beats α 0.25", subtract_results("tpo", "tpo, α 0.25")),
        Hypothesis("β 0.1 beats β 1", subtract_results("tpo", "tpo, β 1")),
        Hypothesis(
            "A larger γ spreads the margins",
            subtract_results(WIDE_MARGIN, NO_MARGIN, "margin_spread"),
        ),
        Hypothesis("A larger γ costs reward", subtract_results(WIDE_MARGIN, NO_MARGIN), "lower"),
        Hypothesis(
            "A larger γ lengthens the answers (words)",
            subtract_results(WIDE_MARGIN, NO_MARGIN, "length"),
        ),
        Hypothesis("TPO-L's answers are shorter than TPO's (words)", shorter, "lower"),
    ]


if __name__ == "__main__":
    main("tpo_settings", run_in_lab)
