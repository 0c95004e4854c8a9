"""Collect finished runs' predictions under the file names of the CS224N starter code.

python hand_in.py runs/sentiment-ce-1 runs/paraphrase-dpo-1 runs/sonnet-ce-1 --data-dir course-data

Paraphrase labels are written as 8505 and 3919, GPT-2's token ids for "yes" and "no". The starter
code treats the task as predicting the next token, so its scorer compares token ids.
"""

import csv
import io
import re
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import tyro

from data import InputError
from data.sources import SOURCES
from tasks.commands import command
from tasks.paraphrase import COURSE_LABELS
from tasks.runs.directory import RunDirectory
from tasks.runs.run import is_run

LABELS = {"sst": tuple("01234"), "cfimdb": tuple("01"), "qqp": COURSE_LABELS}


class SubmissionKey(NamedTuple):
    """Identifies one submission file. `mode` is set only for sentiment, which has one per mode."""

    dataset: str
    split: str
    mode: str = ""


def build_file_names() -> dict[SubmissionKey, str]:
    """Return the starter code's name for each submission file."""
    names = {}
    for mode in ("last-linear-layer", "full-model"):
        for dataset in ("sst", "cfimdb"):
            for split in ("dev", "test"):
                names[SubmissionKey(dataset, split, mode)] = f"{mode}-{dataset}-{split}-out.csv"
    for split in ("dev", "test"):
        names[SubmissionKey("qqp", split)] = f"para-{split}-output.csv"
    names[SubmissionKey("sonnets", "test")] = "generated_sonnets.txt"
    return names


FILE_NAMES = build_file_names()


def get_fine_tune_mode(run: RunDirectory) -> str:
    """Return the run's mode. The course has no LoRA mode, so LoRA counts as full-model."""
    settings = run.read_config()["settings"]
    if not settings["epochs"] and is_run(settings["model"]):  # a prediction-only run
        return get_fine_tune_mode(RunDirectory(settings["model"]))
    return "full-model" if settings["fine_tune_mode"] == "lora" else settings["fine_tune_mode"]


def find_submission_files(run: RunDirectory) -> dict[SubmissionKey, Path]:
    """Return the paths of a finished run's predictions for the course's data files."""
    config = run.read_config()
    if not run.finished:
        raise InputError(f"{run.path}: unfinished; repeat its command with --resume")
    datasets = {"paraphrase": "qqp", "sonnet": "sonnets"}
    dataset = datasets.get(config["task"]) or config["settings"].get("dataset")
    mode = get_fine_tune_mode(run) if config["task"] == "sentiment" else ""
    paths = {}
    for key in FILE_NAMES:
        if key.dataset == dataset and key.mode == mode:
            for path in run.path.glob(f"predictions/{key.split}-submission.*"):
                paths[key] = path
    if not paths:
        raise InputError(
            f"{run.path}: no predictions for the course's files. Give --data-dir to "
            "train_sentiment.py, train_paraphrase.py or train_sonnet.py."
        )
    return paths


def read_text(path: Path) -> str:
    """Read a file as the starter code does, and not with the readers in data/."""
    return path.read_text(encoding="utf-8", errors="replace")


def check_labels(path: Path, course_file: Path, labels: tuple[str, ...]) -> int:
    """Check that `path` has the ids of `course_file` and only `labels`. Return the row count."""
    table = csv.DictReader(io.StringIO(read_text(course_file)), delimiter="\t")
    if "id" not in (table.fieldnames or []):
        raise InputError(f"{course_file}: not the course's file, which has tabs and an id column")
    expected_ids = [(row["id"] or "").lower().strip() for row in table]
    lines = read_text(path).splitlines()[1:]  # without the header
    for line_number, (line, expected_id) in enumerate(zip_longest(lines, expected_ids), start=2):
        is_missing = line is None
        actual_id, _, label = (line or "").strip().rpartition(",")
        if is_missing or actual_id.lower() != expected_id:
            raise InputError(
                f"{path}, line {line_number}: {'nothing' if is_missing else actual_id}, "
                f"where {course_file} has {expected_id or 'nothing'}. "
                f"Did the run use --data-dir {course_file.parent}?"
            )
        if label.strip() not in labels:
            raise InputError(
                f"{path}, line {line_number}: the label must be one of {', '.join(labels)}"
            )
    return len(expected_ids)


def read_poems(path: Path) -> list[list[str]]:
    """Return each poem's words. Like the course's scorer, split at every line that is a number."""
    poems = re.split(r"\n\s*\d+\s*\n", read_text(path))[1:]
    return [re.findall(r"\w+", poem) for poem in poems]


def check_sonnets(path: Path, course_file: Path) -> int:
    """Check that each poem starts with its opening in `course_file`. Return the poem count.

    The course's scorer pairs poems by index, so the order matters.
    """
    poems = read_poems(path)
    openings = read_poems(course_file)
    if len(poems) != len(openings):
        raise InputError(f"{path}: {len(poems)} poems, where {course_file} has {len(openings)}")
    for index, (poem, opening) in enumerate(zip(poems, openings, strict=True)):
        if poem[: len(opening)] != opening:
            raise InputError(f"{path}: poem {index + 1} does not begin as it does in {course_file}")
    return len(poems)


def check_submission(key: SubmissionKey, path: Path, data_dir: Path) -> str:
    """Check `path` against its data file in `data_dir`, and return its size, such as "12 poems"."""
    course_file = data_dir / SOURCES[key.dataset].file_names[key.split]
    if not course_file.is_file():
        raise InputError(f"{course_file}: no such file, so {path} cannot be checked")
    if key.dataset == "sonnets":
        poem_count = check_sonnets(path, course_file)
        return f"{poem_count} poems"
    row_count = check_labels(path, course_file, LABELS[key.dataset])
    return f"{row_count:,} rows"


def hand_in(runs: list[Path], /, data_dir: Path, out: Path = Path("predictions")) -> None:
    """Check the runs' predictions against the course's files, and copy them into one directory.

    Args:
        runs: Finished runs' directories, at most one for each data set and mode.
        data_dir: The directory with the course's data files.
        out: A new directory.
    """
    if not runs:
        raise InputError("name at least one run's directory")
    if out.exists() or not out.parent.is_dir():
        raise InputError(f"--out {out}: name a new directory inside an existing one")
    paths: dict[SubmissionKey, Path] = {}
    for run in runs:
        for key, path in find_submission_files(RunDirectory(run)).items():
            if key in paths:
                previous_run = paths[key].parents[1]
                raise InputError(
                    f"{previous_run} and {run} would both be {FILE_NAMES[key]}; choose one"
                )
            paths[key] = path
    sizes = {key: check_submission(key, path, data_dir) for key, path in paths.items()}
    out.mkdir()
    for key, name in FILE_NAMES.items():
        if key in paths:
            (out / name).write_bytes(paths[key].read_bytes())
            status = f"{sizes[key]} from {paths[key].parents[1]}"
        else:
            status = "missing"
        print(f"{name:<39} {status}")
    print(f"Wrote {len(paths)} of the course's {len(FILE_NAMES)} files to {out}.")


if __name__ == "__main__":
    command(lambda: tyro.cli(hand_in))()
