"""Study 1: reward against KL for every loss, under the exact frontier."""

import numpy as np

from studies import plots
from studies.lab.couplets import HELD_OUT
from studies.lab.pairs import DataConfig
from studies.lab.policies import (
    compute_best_of_n_policy,
    compute_expectation,
    compute_kl,
    compute_optimal_reward,
)
from studies.runner import MATCHED_KL, Runner, interpolate_at_kl
from studies.study import StudyResult, main
from studies.verdicts import Hypothesis, format_hypotheses, format_interval, format_markdown_table
from tasks.losses import LOSSES

LR_FACTORS = (0.5, 1, 2, 4)  # times the tuned learning rate: the points of a loss's curve
CURVE_SEEDS = 4  # the curves need many runs; the comparisons at the matched KL use all seeds
HIGHER_KL = 0.5  # the order of the losses depends on the KL, so the curves are read here too
CONTROL = "ce on chosen"
RLHF = "reward model + PG"


def run_in_lab(runner: Runner) -> StudyResult:
    """How near does each loss come to the best reward that is possible at its KL?"""
    experiments = {name: runner.tune(name) for name in LOSSES}
    # A loss without a gold term never sees the best sample. This control does not either.
    experiments[CONTROL] = runner.tune("ce", data=DataConfig(gold="chosen"))
    experiments[RLHF] = runner.tune("dpo", policy_gradient=True)
    reward = {name: table["reward"] for name, table in runner.run_matched(experiments).items()}
    runs = runner.run_curves(
        {
            (name, factor): experiment.replace_options(lr=factor * experiment.options["lr"])
            for name, experiment in experiments.items()
            for factor in LR_FACTORS
        },
        CURVE_SEEDS,
    )

    reference = runner.lab.reference[HELD_OUT]
    rewards = runner.lab.rewards[HELD_OUT]
    start = compute_expectation(reference, rewards)
    best = compute_optimal_reward(reference, rewards, MATCHED_KL)
    ends = {key: np.array([run[key][:, -1] for run in runs.values()]) for key in ("kl", "reward")}
    frontier_gaps = compute_optimal_reward(reference, rewards, ends["kl"]) - ends["reward"]
    policies = {n: compute_best_of_n_policy(reference, rewards, n) for n in (2, 3, 4)}
    sampled = {
        n: (compute_kl(p, reference), compute_expectation(p, rewards)) for n, p in policies.items()
    }

    order = sorted(experiments, key=lambda name: -np.nan_to_num(reward[name].mean()))
    figure, (left, right) = plots.create_panels(2, height=4.8)
    kls = np.linspace(0, 0.9, 100) ** 2
    left.plot(kls, compute_optimal_reward(reference, rewards, kls), "k", label="best possible")
    left.plot(*zip(*sampled.values(), strict=True), "k^", label="best of 2, 3, 4")
    left.plot(0, start, "ko", clip_on=False, label="reference")
    for index, name in enumerate(order):
        x, y = ([runs[name, f][key][:, -1].mean() for f in LR_FACTORS] for key in ("kl", "reward"))
        left.plot(x, y, ".-" if index < 10 else ".--", linewidth=1.2, label=name)  # ten colours
    left.axvline(MATCHED_KL, color="grey", linewidth=0.8)
    left.set(
        xlabel="KL to the reference (nats)", ylabel="reward on held-out prompts", xlim=(0, 0.8)
    )
    left.set(title="Each loss at four learning rates")
    left.legend(fontsize="x-small", ncols=2, loc="lower right")
    differences_by_name = {name: reward[name] - reward["dpo"] for name in order}
    plots.plot_differences(
        right, differences_by_name, xlabel="reward minus DPO's", title=f"At KL {MATCHED_KL}"
    )
    left.get_gridspec().set_width_ratios([2, 1])  # type: ignore[union-attr]

    rows = [
        [
            name,
            str(experiments[name].options),
            format_interval(reward[name]),
            format_interval((reward[name] - start) / (best - start)),
        ]
        + [format_interval(reward[name] - reward[other], "+") for other in ("dpo", "ce", CONTROL)]
        for name in order
    ]
    header = [
        "",
        "tuned",
        "reward",
        "share of the best gain",
        "minus dpo",
        "minus ce",
        f"minus {CONTROL}",
    ]

    def compute_reward_at_higher_kl(name: str) -> np.ndarray:
        curves = [runs[name, factor] for factor in LR_FACTORS]
        seeds = range(len(curves[0]["kl"]))
        points = ([{k: v[seed, -1] for k, v in c.items()} for c in curves] for seed in seeds)
        return np.array([interpolate_at_kl(curve, HIGHER_KL)["reward"] for curve in points])

    hypotheses = [
        Hypothesis("DPO beats a reward model with a policy gradient", reward["dpo"] - reward[RLHF]),
        Hypothesis(
            "DPO beats cross-entropy on the chosen answers", reward["dpo"] - reward[CONTROL]
        ),
        Hypothesis("TPO beats DPO", reward["tpo"] - reward["dpo"]),
        Hypothesis("TPO beats cross-entropy on the gold answers", reward["tpo"] - reward["ce"]),
        Hypothesis(
            f"At KL {HIGHER_KL}, TPO beats DPO",
            compute_reward_at_higher_kl("tpo") - compute_reward_at_higher_kl("dpo"),
        ),
    ]
    summary_lines = [
        f"Reward: {start:.3f} for the reference, and at most {best:.3f} at KL {MATCHED_KL}.",
        f"Of {frontier_gaps.size:,} runs, the nearest to the frontier is "
        f"{frontier_gaps.min():.3f} below it.",
        *(f"Best of {n}: reward {y:.3f} at KL {x:.3f}." for n, (x, y) in sampled.items()),
    ]
    return [
        "\n".join(summary_lines),
        format_markdown_table(header, rows),
        format_hypotheses(hypotheses),
    ], figure


if __name__ == "__main__":
    main("frontier", run_in_lab)
