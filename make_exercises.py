"""Make a student's copy of this project, with the exercises' functions left blank.

python make_exercises.py ../course                  # every exercise
python make_exercises.py ../course attention dpo    # some, or a part: model, training, preferences
"""

import re
import shutil
from pathlib import Path

import torch
import tyro

from course.exercises import EXERCISES, ROOT, select_exercises
from course.grading import KEY_FILE
from course.instructor.keys import make_key
from course.instructor.sources import create_student_source, read_project_file
from data import InputError
from tasks.commands import command

# Only these are copied. The manual, tests, benchmarks and git history all contain solutions.
SOURCE_PATTERNS = [
    "train_*.py",
    "apply_run.py",
    "compare_runs.py",
    "look_inside.py",
    "grade.py",
    "hand_in.py",
    "gpt2/**/*.py",
    "tasks/**/*.py",
    "data/*.py",
    "course/*.py",
    "studies/__init__.py",
    "studies/exact.py",
    "studies/lab/*.py",
]
RESOURCE_PATTERNS = [
    "tasks/**/*.toml",
    "tasks/**/*.jinja",
    "data/bundled/*.*",
    "notebooks/tour.ipynb",
    "pyproject.toml",
    "constraints.txt",
    "LICENSE",
    ".gitignore",
]
HANDOUT = "course/handout.md"
STUDENT_PAGES = ROOT / "course/instructor/student"


def find_project_files(patterns: list[str]) -> list[str]:
    """Return the project-relative paths that match any of the glob `patterns`."""
    paths = (path for pattern in patterns for path in ROOT.glob(pattern))
    return [path.relative_to(ROOT).as_posix() for path in paths]


def create_handout(names: list[str]) -> str:
    """Return the handout without the sections of the exercises that are not in `names`."""
    handout = read_project_file(HANDOUT)
    for name in EXERCISES.keys() - names:
        handout = re.sub(rf"(?ms)^### {name} .*?(?=^##)", "", handout)
    return handout


def make_exercises(out: Path, names: tuple[str, ...] = (), /, seeds: tuple[int, ...] = ()) -> None:
    """Write a student's copy of the project.

    Args:
        out: A new directory, outside this one.
        names: The exercises or parts to leave blank; all of them by default.
        seeds: The copy grades on the inputs that these seeds give; 0 and 1 by default.
    """
    selected_names = select_exercises(names)
    if out.exists() or out.resolve().is_relative_to(ROOT):
        raise InputError(f"{out}: name a directory that does not exist yet, outside the project")
    keys = {name: make_key(name, seeds) for name in selected_names}
    texts = {}
    for file in find_project_files(SOURCE_PATTERNS):
        source = create_student_source(file, selected_names)
        # The copy has no manual, so references to docs/ are redirected to the handout.
        texts[file] = re.sub(r"docs/\w+\.md", HANDOUT, source)
    for file in find_project_files(RESOURCE_PATTERNS):
        texts[file] = read_project_file(file)
    texts[HANDOUT] = create_handout(selected_names)
    try:
        shutil.copytree(STUDENT_PAGES, out)
    except OSError as error:
        raise InputError(f"{out}: cannot be made ({error.strerror})") from error
    for file, text in texts.items():
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        (out / file).write_text(text, encoding="utf-8", newline="\n")
    torch.save(keys, out / KEY_FILE)
    for name in selected_names:
        exercise = EXERCISES[name]
        print(f"{name:<11}{' and '.join(exercise.functions)} in {exercise.file}")
    print(f"Wrote {out}. Students begin with its README.md.")


if __name__ == "__main__":
    command(lambda: tyro.cli(make_exercises))()
