"""Compare a student's outcomes with the key: points, and a hint where the mistake is known."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from course.checks import CHECKS, Check
from course.observing import Outcome, run_checks

KEY_FILE = "course/key.pt"  # in a student's copy. It holds outputs and hints, and no code


class Key(TypedDict):
    """For one exercise: the outcomes of the solution and of each known mistake."""

    seeds: list[int]
    solution: list[Outcome]
    mistakes: dict[str, list[Outcome]]  # by hint


class Grade(NamedTuple):
    name: str
    points: int
    max_points: int
    feedback: list[str]


def grade_exercise(name: str, source: str | bytes, key: Key) -> Grade:
    """Grade the exercise `name` against `key`. `source` is the text of its whole file."""
    checks = CHECKS[name]
    outcomes = run_checks(name, source, key["seeds"])
    max_points = sum(check.points for check in checks)
    if all(str(outcome).startswith("NotImplementedError: the exercise") for outcome in outcomes):
        return Grade(name, 0, max_points, ["Not written yet."])

    passed = compare_outcomes(checks, outcomes, key["solution"])
    failed_indices = [index for index, has_passed in enumerate(passed) if not has_passed]
    points = max_points
    feedback = []
    for index in failed_indices:
        check = checks[index]
        points -= check.points
        difference = describe_difference(outcomes[index], key["solution"][index])
        feedback.append(f"-{check.points}  {check.title}: {difference}")
    matches = {
        hint: compare_outcomes(checks, outcomes, mistake_outcomes)
        for hint, mistake_outcomes in key["mistakes"].items()
    }
    feedback += [f"Hint: {hint}" for hint in select_hints(matches, failed_indices)]
    return Grade(name, points, max_points, feedback)


def select_hints(matches: dict[str, list[bool]], failed_indices: Sequence[int]) -> list[str]:
    """Return at most one hint per failed check, so that two mistakes can both be reported.

    `matches[hint][index]` is whether check `index` had the outcome of that hint's mistake. If
    several mistakes match a check, the one that matches the most checks is selected.
    """
    ranked_hints = sorted(matches, key=lambda hint: -sum(matches[hint]))
    hints = []
    for index in failed_indices:
        best_hint = next((hint for hint in ranked_hints if matches[hint][index]), None)
        if best_hint and best_hint not in hints:
            hints.append(best_hint)
    return hints


def compare_outcomes(
    checks: Sequence[Check], actual: Sequence[Outcome], expected: Sequence[Outcome]
) -> list[bool]:
    """Return, for each of `checks`, whether its outcomes match within its tolerance."""
    tolerances = [check.tolerance for check in checks]
    return list(map(outcomes_match, actual, expected, tolerances))


def outcomes_match(actual: Outcome, expected: Outcome, tolerance: float) -> bool:
    if isinstance(actual, str) or isinstance(expected, str):
        # Compare only the start of an error message, since the rest depends on the student's code.
        return str(actual).splitlines()[0][:80] == str(expected).splitlines()[0][:80]
    if get_shapes(actual) != get_shapes(expected):
        return False
    return all(
        torch.allclose(first, second, rtol=1e-4, atol=tolerance, equal_nan=True)
        for first, second in zip(actual, expected, strict=True)
    )


def get_shapes(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


def describe_difference(actual: Outcome, expected: Outcome) -> str:
    if isinstance(actual, str):
        return actual.removeprefix("AssertionError: ").replace("\n", " ")
    assert not isinstance(expected, str), "a key is made only from a solution that runs"
    if not all(tensor.isfinite().all() for tensor in actual):
        return "a value or a gradient is infinite or NaN"
    for shape, expected_shape in zip(get_shapes(actual), get_shapes(expected), strict=False):
        if shape != expected_shape:
            return f"the shape is {shape}, and should be {expected_shape}"
    if len(actual) != len(expected):
        return "wrong number of results"
    max_errors = [
        (first - second).abs().max() for first, second in zip(actual, expected, strict=True)
    ]
    return f"differs by up to {max(max_errors):.2g}"


def format_gradescope_results(grades: Sequence[Grade]) -> dict[str, Any]:
    tests = [
        {"name": name, "score": points, "max_score": max_points, "output": "\n".join(feedback)}
        for name, points, max_points, feedback in grades
    ]
    return {"score": sum(grade.points for grade in grades), "tests": tests}
