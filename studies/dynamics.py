"""Study 5: where the probability goes when DPO makes the chosen answer less likely."""

import numpy as np

from studies import plots
from studies.lab.evaluation import TOP_ANSWER_COUNT
from studies.lab.pairs import DataConfig
from studies.lab.training import ExperimentConfig
from studies.real import RealRuns
from studies.runner import Runner, stack_metrics
from studies.study import StudyResult, main
from studies.verdicts import Hypothesis, format_hypotheses, format_metrics

STEPS = 256
CHECKPOINTS = (8, 32, 64, 128)
KINDS = {
    "better": "answers better than the chosen one",
    "worse": "answers worse than the chosen one",
    "unseen": "answers in no training pair",
    "likeliest": f"the reference's {TOP_ANSWER_COUNT} likeliest answers",
}


def run_in_lab(runner: Runner) -> StudyResult:
    """DPO asks only for a margin, so both answers of a pair may fall. Which answers gain?"""

    def create_experiment(loss: str, data: DataConfig, **options: float) -> ExperimentConfig:
        return ExperimentConfig(loss, options, data, STEPS, CHECKPOINTS, on_training_pairs=True)

    dpo = "dpo, β 0.1"
    control = "ce on chosen"
    experiments = {
        dpo: create_experiment("dpo", DataConfig(), beta=0.1),
        "dpo, β 1": create_experiment("dpo", DataConfig(), beta=1.0),
    }
    curves = runner.run_curves(
        experiments | {control: create_experiment("ce", DataConfig(gold="chosen"))}
    )
    for curve in curves.values():
        curve |= {
            f"{r}_change": curve[f"{r}_logp"] - curve[f"{r}_logp"][:, :1]
            for r in ("chosen", "rejected")
        }
    ends = {name: {k: v[:, -1] for k, v in curve.items()} for name, curve in curves.items()}
    excess = {
        name: {kind: end[f"gains_{kind}"] - end[f"reference_{kind}"] for kind in KINDS}
        for name, end in ends.items()
    }
    hypotheses = [
        *(
            Hypothesis(
                f"{n}: the chosen answers' log-probability falls", e["chosen_change"], "lower"
            )
            for n, e in ends.items()
        ),
        *(
            Hypothesis(f"{dpo}: more than their share goes to {text}", excess[dpo][kind])
            for kind, text in KINDS.items()
        ),
    ]

    figure, (left, middle, right) = plots.create_panels(3)
    for axes, role in ((left, "chosen"), (middle, "rejected")):
        lines = {name: list(curve[f"{role}_change"].T) for name, curve in curves.items()}
        plots.plot_lines(
            axes, (0, *CHECKPOINTS, STEPS), lines, xlabel="step", ylabel=f"change in log P({role})"
        )
    lines = {name: list(kinds.values()) for name, kinds in excess.items()}
    plots.plot_lines(right, list(KINDS), lines, ylabel="share of the gains minus share before")
    for line in right.lines:  # the kinds have no order
        line.set_linestyle("none")
    for axes in (left, middle, right):
        axes.axhline(0, color="grey", linewidth=0.8)
    shares = [f"{name}_{kind}" for kind in KINDS for name in ("reference", "gains")]
    tables = [
        format_metrics(ends, "reward", "kl", "chosen_change", "rejected_change", "chosen_fell"),
        format_metrics(ends, *shares),
    ]
    return [
        f"After {STEPS} steps, on training prompts:",
        *tables,
        format_hypotheses(hypotheses),
    ], figure


def run_on_gpt2(runs: RealRuns) -> StudyResult:
    """GPT-2's answers cannot be listed, so this shows only whether the chosen ones fall."""
    beta = 0.1
    quarters = []
    for directory in runs.run_steering(loss="dpo", beta=beta):
        steps = [line for line in directory.read_lines("log.jsonl") if "rewards/chosen" in line]
        chosen = np.array([line["rewards/chosen"] for line in steps])
        rejected = np.array([line["rewards/rejected"] for line in steps])
        quarters.append(
            [
                {"chosen": chosen[part].mean() / beta, "rejected": rejected[part].mean() / beta}
                for part in np.array_split(np.arange(len(steps)), 4)
            ]
        )
    changes = stack_metrics(quarters)  # (seeds, 4) for each of the two
    hypotheses = [
        Hypothesis(f"The {r} answers' log-probability falls", c[:, -1], "lower")
        for r, c in changes.items()
    ]
    figure, (axes,) = plots.create_panels(1)
    lines = {role: list(change.T) for role, change in changes.items()}
    plots.plot_lines(
        axes, [*"1234"], lines, xlabel="quarter of training", ylabel="change in log-probability"
    )
    return [
        "In the last quarter of training, on each batch before its step:",
        format_hypotheses(hypotheses),
    ], figure


if __name__ == "__main__":
    main("dynamics", run_in_lab, run_on_gpt2)
