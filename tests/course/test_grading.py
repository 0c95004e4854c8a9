"""Correct solutions get full points, and each known mistake loses points and gets its hint."""

import functools
import re
import signal
import tomllib

import pytest

from course import observing
from course.checks import CHECKS
from course.exercises import EXERCISES
from course.grading import grade_exercise
from course.instructor.keys import MISTAKES, apply_mistake, make_key
from course.instructor.sources import (
    create_student_source,
    read_project_file,
    replace_function_body,
)

OTHER_SOLUTIONS = tomllib.loads(read_project_file("tests/course/other_solutions.toml"))


@functools.cache
def get_key(name):
    return make_key(name, [7])


def grade_source(name, source):
    return grade_exercise(name, source, get_key(name))


def extract_hints(grade):
    return [line.removeprefix("Hint: ") for line in grade.feedback if line.startswith("Hint: ")]


@pytest.mark.parametrize("name", EXERCISES)
def test_alternative_solution_gets_full_points_in_blank_file(name):
    source = create_student_source(EXERCISES[name].file, list(EXERCISES))
    for function, body in OTHER_SOLUTIONS[name].items():
        source = replace_function_body(source, function, body, EXERCISES[name].kept_statement_count)
    grade = grade_source(name, source)
    assert (grade.points, grade.feedback) == (grade.max_points, [])


@pytest.mark.parametrize("name", EXERCISES)
def test_each_mistake_loses_points_and_gets_matching_hint(name):
    assert len(get_key(name)["mistakes"]) == len(MISTAKES[name]) >= 4
    for mistake, edit in MISTAKES[name].items():
        grade = grade_source(name, apply_mistake(name, mistake))
        assert grade.points < grade.max_points, mistake
        assert extract_hints(grade) == [edit["hint"]], mistake
        assert not re.search("SyntaxError|NameError", " ".join(grade.feedback)), mistake


def test_two_mistakes_get_both_hints():
    mistakes = ["no-dropout", "minus-infinity"]
    source = apply_mistake("attention", mistakes[0], apply_mistake("attention", mistakes[1]))
    grade = grade_source("attention", source)
    assert {*extract_hints(grade)} == {
        MISTAKES["attention"][mistake]["hint"] for mistake in mistakes
    }
    assert (grade.points, grade.max_points) == (6, 10)


@pytest.mark.parametrize(
    "body, message",
    [
        ("return states.nothing", r"AttributeError.*at line \d+ of tasks/scoring.py"),
        ("return states", r"the shape is \(3, 5, 12\), and should be \(3, 12\)"),
        ("pass", "returned None"),
        ("return states[:, 1] * 2", "differs by up to"),
        ("return states[:, 1] / 0", "infinite or NaN"),
        ("return (", "SyntaxError"),
        ("raise SystemExit", "SystemExit"),
    ],
)
def test_unknown_mistake_is_described_without_hint(body, message):
    grade = grade_source(
        "pooling",
        replace_function_body(read_project_file("tasks/scoring.py"), "ClassScorer.features", body),
    )
    assert grade.points == 0 and len(grade.feedback) == 1
    assert re.search(message, grade.feedback[0])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no such timer")
def test_infinite_loop_times_out(monkeypatch):
    get_key("pooling")
    monkeypatch.setattr(observing, "TIMEOUT_SECONDS", 0.1)
    source = replace_function_body(
        read_project_file("tasks/scoring.py"), "ClassScorer.features", "while True: pass"
    )
    assert "TimeoutError" in grade_source("pooling", source).feedback[0]


@pytest.mark.parametrize("name", EXERCISES)
def test_blank_exercise_gets_zero_points(name):
    grade = grade_source(name, create_student_source(EXERCISES[name].file, [name]))
    assert (grade.points, grade.feedback) == (0, ["Not written yet."])


def test_documented_points_and_mistake_counts_match_code():
    documented_points = re.findall(
        r"^### (\w+) \((\d+) points\)", read_project_file("course/handout.md"), re.M
    )
    points = {name: sum(check.points for check in CHECKS[name]) for name in EXERCISES}
    assert [(name, int(value)) for name, value in documented_points] == list(points.items())
    assert sum(points.values()) == 100
    table = re.findall(
        r"`(\w+)` \| (\d+) \|.*\| (\d+) \|$", read_project_file("docs/exercises.md"), re.M
    )
    assert table == [(name, str(points[name]), str(len(MISTAKES[name]))) for name in EXERCISES]
