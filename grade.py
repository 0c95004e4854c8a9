"""Grade the exercises. It needs no network and no pretrained model.

python grade.py                    # every exercise
python grade.py attention heads    # some, or a part: model, training, preferences
"""

import json
from pathlib import Path

import torch
import tyro

from course.exercises import EXERCISES, ROOT, select_exercises
from course.grading import KEY_FILE, Key, format_gradescope_results, grade_exercise
from data import InputError
from tasks.commands import command, validate_new_output_path


def load_keys(names: tuple[str, ...], seeds: tuple[int, ...]) -> dict[str, Key]:
    """Return each selected exercise's key: loaded in a student's copy, computed otherwise."""
    if not (ROOT / "course/instructor").is_dir():
        if seeds:
            raise InputError("--seeds needs the solutions, which a student's copy does not have")
        keys = torch.load(ROOT / KEY_FILE, weights_only=True)
        return {name: keys[name] for name in select_exercises(names, list(keys))}
    from course.instructor.keys import make_key

    return {name: make_key(name, seeds) for name in select_exercises(names)}


def find_submitted_file(directory: Path, file: str) -> Path | None:
    """Look for `file` at its project-relative path in `directory`, then by its base name."""
    for path in (directory / file, directory / Path(file).name):
        if path.is_file():
            return path
    return None


def grade(
    names: tuple[str, ...] = (),
    /,
    submission: Path = ROOT,
    seeds: tuple[int, ...] = (),
    gradescope: Path | None = None,
) -> None:
    """Print each exercise's points, with hints, and then the total.

    Args:
        names: Exercises or parts; all of them by default.
        submission: Grade the exercises' files in this directory.
        seeds: For the instructor: grade on the inputs that these seeds give.
        gradescope: Also write Gradescope's results to this new .json file.
    """
    if gradescope:
        validate_new_output_path(gradescope, (".json",))
    if not submission.is_dir():
        raise InputError(f"--submission {submission}: no such directory")
    grades = []
    for name, key in load_keys(names, seeds).items():
        file = EXERCISES[name].file
        path = find_submitted_file(submission, file)
        source = path.read_bytes() if path else ""
        result = grade_exercise(name, source, key)
        if not path:
            result = result._replace(feedback=[f"{file} was not handed in."])
        print(f"{name:<11}{result.points:>2} of {result.max_points:>2}")
        for line in result.feedback:
            print(f"    {line}")
        grades.append(result)
    if gradescope:
        results = format_gradescope_results(grades)
        gradescope.write_text(json.dumps(results, indent=2), encoding="utf-8")
    points = sum(result.points for result in grades)
    max_points = sum(result.max_points for result in grades)
    print(f"{points} of {max_points} points")


if __name__ == "__main__":
    command(lambda: tyro.cli(grade))()
