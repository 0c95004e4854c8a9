"""Compute the grader's keys: the outcomes of each solution and of its known mistakes."""

import tomllib
from collections.abc import Sequence
from typing import Any

from course.exercises import EXERCISES
from course.grading import Key
from course.instructor.sources import read_project_file, replace_function_body, split_at_solution
from course.observing import run_checks
from data import InputError

STUDENT_SEEDS = (0, 1)
MISTAKES: dict[str, dict[str, Any]] = tomllib.loads(
    read_project_file("course/instructor/mistakes.toml")
)


def apply_mistake(name: str, mistake: str, source: str | None = None) -> str:
    """Return `source` (by default the exercise's file) with the edit of `mistake` applied."""
    exercise = EXERCISES[name]
    edit = MISTAKES[name][mistake]
    source = source or read_project_file(exercise.file)
    function = edit.get("in", exercise.functions[-1])
    if "body" in edit:
        return replace_function_body(source, function, edit["body"], exercise.kept_statement_count)
    before, solution, after = split_at_solution(source, function, exercise.kept_statement_count)
    for old, new in edit["change"].items():
        if old not in solution:
            raise InputError(f"mistakes.toml, [{name}.{mistake}]: {function} has no {old!r}")
        solution = solution.replace(old, new)
    return before + solution + after


def make_key(name: str, seeds: Sequence[int] = ()) -> Key:
    """Run the checks of the exercise `name` on its solution and on each known mistake."""
    if not all(0 <= seed < 2**32 for seed in seeds):
        raise InputError(f"--seeds: each must be from 0 to {2**32 - 1}")
    seeds = list(seeds or STUDENT_SEEDS)
    solution = run_checks(name, read_project_file(EXERCISES[name].file), seeds)
    for outcome in solution:
        if isinstance(outcome, str):
            raise InputError(f"the solution of {name} fails: {outcome}")
    mistakes = {
        edit["hint"]: run_checks(name, apply_mistake(name, mistake), seeds)
        for mistake, edit in MISTAKES[name].items()
    }
    return Key(seeds=seeds, solution=solution, mistakes=mistakes)
