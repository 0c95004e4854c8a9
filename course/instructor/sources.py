"""Locate a solution in its source file, to remove it or to apply a mistake to it."""

import ast
from collections.abc import Sequence

from course.exercises import EXERCISES, ROOT

# Losses that differ from an exercise in a term or two, and the exercises that each reveals.
NEAR_SOLUTIONS = {
    "cpo": {"dpo", "tpo"},
    "simpo": {"dpo", "tpo"},
    "tpo_l": {"dpo", "tpo"},  # it calls simpo
    "slic": {"tpo"},
}


def read_project_file(file: str) -> str:
    return (ROOT / file).read_text(encoding="utf-8")


def split_at_solution(
    source: str, function: str, kept_statement_count: int = 0
) -> tuple[str, str, str]:
    """Return the text before the solution of `function`, the solution, and the text after it.

    The solution is the body without its docstring and its first `kept_statement_count` statements.
    """
    node: ast.AST = ast.parse(source)
    for name in function.split("."):
        children = ast.iter_child_nodes(node)
        node = next(child for child in children if getattr(child, "name", None) == name)
    assert isinstance(node, ast.FunctionDef) and node.returns
    docstring_count = 1 if ast.get_docstring(node) else 0
    kept_statements = node.body[: docstring_count + kept_statement_count]
    last_kept_node = kept_statements[-1] if kept_statements else node.returns
    start = last_kept_node.end_lineno
    end = node.end_lineno
    lines = source.splitlines(keepends=True)
    return "".join(lines[:start]), "".join(lines[start:end]), "".join(lines[end:])


def replace_function_body(
    source: str, function: str, body: str, kept_statement_count: int = 0
) -> str:
    """Return `source` with the solution of `function` replaced by the unindented `body`."""
    before, _, after = split_at_solution(source, function, kept_statement_count)
    indent = "    " * len(function.split("."))
    return before + "".join(f"{indent}{line}\n" for line in body.splitlines()) + after


def create_student_source(file: str, names: Sequence[str]) -> str:
    """Return the text of `file` without the solutions of the exercises in `names`."""
    source = read_project_file(file)
    for name in names:
        exercise = EXERCISES[name]
        if exercise.file != file:
            continue
        for function in exercise.functions:
            blank = f'# Read "{name}" in course/handout.md. Check with: python grade.py {name}\n'
            blank += f'raise NotImplementedError("the exercise {name}")'
            source = replace_function_body(source, function, blank, exercise.kept_statement_count)
    for function, revealed_exercises in NEAR_SOLUTIONS.items():
        if file == "tasks/losses.py" and revealed_exercises.intersection(names):
            blank = "# Not graded. It is left out because it is so close to an exercise.\n"
            blank += f'raise LossError("to use it, first write {function} in {file}")'
            source = replace_function_body(source, function, blank)
    return source
