"""The student's copy: it grades without the project, and contains no solution."""

import ast
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

import grade
from course.exercises import EXERCISES, ROOT
from course.grading import KEY_FILE
from course.instructor.sources import (
    NEAR_SOLUTIONS,
    read_project_file,
    replace_function_body,
    split_at_solution,
)
from data import InputError
from make_exercises import make_exercises
from tasks.losses import LossError

FILES = sorted({exercise.file for exercise in EXERCISES.values()})
# Solution lines that the handout shows, or that do not reveal the method.
ALLOWED_LINES = [
    "with eval_mode(model):",
    "return picked",
    "if not state:",
    "if cache is not None:",
]


@pytest.fixture(scope="module")
def student_copy(tmp_path_factory):
    out = tmp_path_factory.mktemp("exercises") / "course"
    make_exercises(out, seeds=(11,))
    return out


def normalize_text(text):
    """Remove whitespace, quotes and escapes, which may differ in Markdown and notebooks."""
    return re.sub(r"""\\n|[\s"'\\]""", "", text)


def iterate_solution_lines():
    """Yield each solution line without its comment; of a long one, only the right-hand side."""
    for exercise in EXERCISES.values():
        for function in exercise.functions:
            source = read_project_file(exercise.file)
            _, solution, _ = split_at_solution(source, function, exercise.kept_statement_count)
            for line in solution.splitlines():
                code = line.partition("#")[0].strip()
                value = re.sub(r"^(return|[\w, ]+ =) ", "", code)
                if len(code) > 8 and code not in ALLOWED_LINES:
                    yield normalize_text(value if len(value) > 30 else code)


def find_leaks(paths):
    texts = {path: normalize_text(path.read_bytes().decode(errors="ignore")) for path in paths}
    lines = list(iterate_solution_lines())
    return [(path.name, line) for path, text in texts.items() for line in lines if line in text]


def test_copy_contains_no_solution_line(student_copy):
    assert len(find_leaks([ROOT / file for file in FILES])) > 50  # positive control
    assert find_leaks([path for path in student_copy.rglob("*") if path.is_file()]) == []
    assert not any(
        (student_copy / name).exists() for name in ["course/instructor", "tests", "docs"]
    )


def test_near_solution_losses_raise_loss_error(student_copy):
    losses = {"__name__": "tasks.losses"}
    exec((student_copy / "tasks/losses.py").read_text("utf-8"), losses)
    for function in NEAR_SOLUTIONS:
        with pytest.raises(losses[LossError.__name__], match=f"first write {function} in"):
            losses[function](None)


def test_imports_links_and_commands_resolve_in_copy(student_copy):
    modules = set()
    for path in student_copy.rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        modules |= {node.module for node in tree.body if isinstance(node, ast.ImportFrom)}
    for page in student_copy.rglob("*.md"):
        text = page.read_text("utf-8")
        assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^):]+)\)", text))
        modules |= {*re.findall(r"python -m ([\w.]+)", text)}
        modules |= {*re.findall(r"(?:python |`)(\w+/[\w/]+|(?<=python )\w+)\.py", text)}

    def module_exists(root, module):
        path = root / module.replace(".", "/")
        return path.is_dir() or path.with_suffix(".py").is_file()

    project_modules = {module for module in modules if module_exists(ROOT, module)}
    assert {"studies.exact", "hand_in", "gpt2/model"} <= project_modules
    assert [module for module in project_modules if not module_exists(student_copy, module)] == []


def test_blank_copy_grades_submission_standalone(student_copy, tmp_path):
    """Everything that the submitted files import is blank here, so no exercise needs another."""
    for file in FILES:
        shutil.copy(ROOT / file, tmp_path)
    command = [sys.executable, "grade.py", "--submission", tmp_path]
    command += ["--gradescope", tmp_path / "results.json"]
    process = subprocess.run(command, cwd=student_copy, capture_output=True, text=True)
    assert process.stdout.endswith("\n100 of 100 points\n"), process.stdout + process.stderr
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert results["score"] == sum(test["max_score"] for test in results["tests"]) == 100
    assert [test["name"] for test in results["tests"]] == list(EXERCISES)


def test_invalid_or_missing_file_fails_only_its_exercises(
    student_copy, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(grade, "ROOT", student_copy)
    (tmp_path / "gpt2").mkdir()
    shutil.copy(ROOT / "gpt2/lora.py", tmp_path / "gpt2")
    shutil.copy(student_copy / "tasks/scoring.py", tmp_path)
    (tmp_path / "text.py").write_text(
        replace_function_body(read_project_file("gpt2/text.py"), "token_logps", "("), "utf-8"
    )
    grade.grade(("training",), tmp_path)
    stdout = capsys.readouterr().out
    assert stdout.endswith("\n5 of 28 points\n")
    assert re.search("(?s)Not written yet.*SyntaxError.*adamw.py was not handed in", stdout)


def test_only_selected_exercises_are_blank_and_graded(student_copy, tmp_path, monkeypatch, capsys):
    out = tmp_path / "course"
    make_exercises(out, ("ties",))
    changed = [file for file in FILES if "NotImplementedError(" in (out / file).read_text("utf-8")]
    assert changed == ["tasks/losses.py"]
    assert "first write" not in (out / changed[0]).read_text("utf-8")
    assert re.findall(r"### (\w+)", (out / "course/handout.md").read_text("utf-8")) == ["ties"]
    monkeypatch.setattr(grade, "ROOT", out)
    grade.grade(submission=out)
    assert capsys.readouterr().out.endswith("\n0 of 9 points\n")
    default_outcomes, seeded_outcomes = (
        torch.load(directory / KEY_FILE)["ties"]["solution"] for directory in (out, student_copy)
    )
    assert not default_outcomes[0][0].equal(seeded_outcomes[0][0])
    with pytest.raises(InputError, match="needs the solutions"):
        grade.grade(seeds=(3,))


def test_invalid_input_is_rejected_without_overwriting(student_copy, tmp_path):
    existing_file = tmp_path / "results.json"
    existing_file.write_text("original")
    for call, message in [
        (lambda: make_exercises(student_copy), "does not exist yet"),
        (lambda: make_exercises(ROOT / "inside"), "outside the project"),
        (lambda: make_exercises(existing_file / "new", ("ties",)), "cannot be made"),
        (lambda: make_exercises(tmp_path / "new", ("atention",)), "no exercise atention"),
        (lambda: make_exercises(tmp_path / "new", seeds=(-1,)), "from 0 to"),
        (lambda: grade.grade(gradescope=existing_file), "exists already"),
        (lambda: grade.grade(submission=tmp_path / "new"), "no such directory"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]
