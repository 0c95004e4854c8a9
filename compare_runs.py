"""Compare finished runs on the same data. Runs that differ only in their seed form a group.

python compare_runs.py runs/sentiment-ce-1 runs/sentiment-dpo-1 --plot comparison.png
python compare_runs.py runs/text-ce-1 runs/text-dpo-1 --export table.tex
"""

from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import tyro

from tasks.commands import IMAGE_SUFFIXES, command, validate_new_output_path
from tasks.runs.comparison import compare_run_groups
from tasks.runs.comparison_formats import FORMATTERS, format_markdown, plot_differences
from tasks.sonnet.verse.form import compute_form_score, measure_form


def score_row(row: dict[str, Any], settings: dict[str, Any]) -> dict[str, float]:
    """Return the scores of one row of a run's predictions. Fractions are given in percent."""
    if "label" in row:
        return {"accuracy": 100 * (row["prediction"] == row["label"])}
    if row.get("rewards"):
        success_rate = fmean(reward > settings["success_above"] for reward in row["rewards"])
        return {"success": 100 * success_rate, "reward": fmean(row["rewards"])}
    scores = {}
    if row.get("samples"):  # they show what the model learned; the search enforces form on any
        poems = row["samples"]
        scores["form score of plain samples"] = 100 * fmean(map(compute_form_score, poems))
        scores["lines in metre"] = 100 * fmean(measure_form(poem).metre for poem in poems)
    if "chrf" in row:
        scores["chrF of a poem"] = row["chrf"]
    if "nll" in row:
        scores["NLL"] = row["nll"]
    return scores


def compare_runs(
    runs: list[Path],
    /,
    split: Literal["dev", "test"] = "dev",
    plot: Path | None = None,
    export: Path | None = None,
) -> None:
    """Print each group's score, and its difference from the first group's.

    Args:
        runs: Directories of finished runs, or of --seeds commands. The first is the baseline.
        split: Which predictions to compare.
        plot: Also plot the differences in this new image file.
        export: Also write the table into this new .md, .csv or .tex file.
    """
    for path, suffixes in ((plot, IMAGE_SUFFIXES), (export, tuple(FORMATTERS))):
        if path:
            validate_new_output_path(path, suffixes)
    rows = compare_run_groups(runs, score_row, split)
    print(format_markdown(rows), end="")
    if any(row.seeds == 1 for row in rows):
        print("\nWith one seed, an interval covers the choice of examples alone; see --seeds.")
    if any(row.unverified for row in rows):
        print("\nA run has no record of what is `not verified`, so an edit there may go unnoticed.")
    if plot:
        plot_differences(rows, plot)
    if export:
        export.write_text(FORMATTERS[export.suffix](rows), encoding="utf-8")


@command
def main() -> None:
    tyro.cli(compare_runs)


if __name__ == "__main__":
    main()
