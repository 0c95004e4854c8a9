"""Study 3b: more data at the same steps, and more steps on the same data."""

from dataclasses import replace

from studies import plots
from studies.lab.training import STEPS
from studies.runner import MATCHED_KL, Runner
from studies.study import StudyResult, main
from studies.verdicts import Hypothesis, format_hypotheses, format_metrics

METHODS = ("dpo", "tpo", "ce")
SIZES = (128, 512, 2048)  # groups
FIXED_SIZE, FEW_STEPS = 512, 16  # even the short runs see all of these groups twice


def run_in_lab(runner: Runner) -> StudyResult:
    """Is TPO ahead of DPO at every size of data, as "Triple Preference Optimization" finds?"""
    methods = {name: runner.tune(name) for name in METHODS}
    budgets = [*((size, STEPS) for size in SIZES), (FIXED_SIZE, FEW_STEPS)]
    results = runner.run_matched(
        {
            (name, size, steps): replace(experiment.replace_data(groups=size), steps=steps)
            for name, experiment in methods.items()
            for size, steps in budgets
        }
    )
    reward = {key: table["reward"] for key, table in results.items()}
    hypotheses = [
        Hypothesis(
            f"{size} groups: TPO beats {other}",
            reward["tpo", size, STEPS] - reward[other, size, STEPS],
        )
        for other in ("dpo", "ce")
        for size in SIZES
    ]
    for name in METHODS:
        more_data = reward[name, SIZES[-1], STEPS] - reward[name, SIZES[0], STEPS]
        more_steps = reward[name, FIXED_SIZE, STEPS] - reward[name, FIXED_SIZE, FEW_STEPS]
        hypotheses.append(Hypothesis(f"{name}: {SIZES[-1]} groups beat {SIZES[0]}", more_data))
        hypotheses.append(Hypothesis(f"{name}: {STEPS} steps beat {FEW_STEPS}", more_steps))

    figure, (left, right) = plots.create_panels(2)
    right.sharey(left)
    label = f"reward at KL {MATCHED_KL}"
    steps = (FEW_STEPS, STEPS)
    by_size = {name: [reward[name, size, STEPS] for size in SIZES] for name in METHODS}
    by_steps = {name: [reward[name, FIXED_SIZE, count] for count in steps] for name in METHODS}
    plots.plot_lines(
        left, [*map(str, SIZES)], by_size, xlabel="groups", ylabel=label, title=f"{STEPS} steps"
    )
    plots.plot_lines(
        right, [*map(str, steps)], by_steps, xlabel="steps", title=f"{FIXED_SIZE} groups"
    )
    rows = {"{}, {} groups, {} steps".format(*key): table for key, table in results.items()}
    return [
        f"At KL {MATCHED_KL}:",
        format_metrics(rows, "reward"),
        format_hypotheses(hypotheses),
    ], figure


if __name__ == "__main__":
    main("data_size", run_in_lab)
