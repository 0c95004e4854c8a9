"""Judge steering runs by a sentiment model that they never trained against.

python -m benchmarks.second_judge runs/text-ce-1 runs/text-dpo-1
"""

from pathlib import Path
from statistics import fmean
from typing import Any

import transformers
import tyro

from tasks.commands import command
from tasks.runs.comparison import compare_run_groups
from tasks.runs.comparison_formats import format_markdown

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def second_judge(runs: list[Path], /) -> None:
    """Print the share of each run's dev answers that the judge calls positive."""
    judge = transformers.pipeline("text-classification", JUDGE)

    def score_row(row: dict[str, Any], settings: dict[str, Any]) -> dict[str, float]:
        if not row.get("rewards"):
            return {}
        verdicts = judge(row["samples"], batch_size=len(row["samples"]))
        return {"positive": 100 * fmean(verdict["label"] == "POSITIVE" for verdict in verdicts)}

    print(format_markdown(compare_run_groups(runs, score_row)))


if __name__ == "__main__":
    command(lambda: tyro.cli(second_judge))()
