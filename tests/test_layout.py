"""Imports go one way: scripts, a task, runs/, how anything is learned, and then gpt2/ and data/."""

import ast

import pytest
from helpers import ROOT

LEARNING = "errors option_spec settings losses batches scoring trainer optimizer preferences"
LEARNING += " prompts metrics"
TASKS = ["tasks.sentiment", "tasks.paraphrase", "tasks.text", "tasks.sonnet"]
# From the bottom up. A module imports only from its own layer and those below.
LAYERS = [
    "gpt2 data",
    " ".join(f"tasks.{name}" for name in LEARNING.split()),
    "tasks.runs",
    "tasks.options tasks.commands",
    "tasks.classification",
    "tasks.generation",
    " ".join(TASKS),
    "tasks.predictor tasks.inspection",
]
SOURCES = [path for name in ("gpt2", "data", "tasks") for path in (ROOT / name).rglob("*.py")]


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def get_layer_index(module):
    (index,) = [
        index
        for index, names in enumerate(LAYERS)
        for name in names.split()
        if f"{module}.".startswith(f"{name}.")
    ]
    return index


def test_imports_go_one_way():
    for path in SOURCES:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for imported in iterate_imports(path):
            if imported.partition(".")[0] in ("gpt2", "data", "tasks"):
                assert get_layer_index(imported) <= get_layer_index(module), (
                    f"{module} imports {imported}"
                )
                tasks = {".".join(name.split(".")[:2]) for name in (module, imported)} & {*TASKS}
                assert len(tasks) < 2, f"{module} imports another task, {imported}"


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("data", {"torch", "gpt2"}),
        ("gpt2", {"data"}),
        ("tasks", {"studies", "benchmarks", "course"}),
    ],
)
def test_what_a_package_never_imports(package, forbidden):
    imported = {
        name.split(".")[0]
        for path in (ROOT / package).rglob("*.py")
        for name in iterate_imports(path)
    }
    assert imported and not imported & (forbidden | {"transformers", "trl"})


def test_tasks_has_few_loose_modules():
    assert len(list((ROOT / "tasks").glob("*.py"))) <= 17
