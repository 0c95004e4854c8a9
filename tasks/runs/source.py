"""Hashes of the code that a student may edit, so that runs of different code are not pooled.

Hashing starts at the model, the trainer, the scorers and the chosen loss and optimiser, and
follows every global name that they use. So code that the run does not use is not hashed, and
neither are comments, docstrings, type annotations and formatting.
"""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from gpt2 import GPT2, Config
from gpt2.lora import add_lora
from tasks.losses import LOSSES
from tasks.optimizer import OPTIMIZERS, SCHEDULES
from tasks.runs.settings import RunSettings
from tasks.scoring import ClassScorer, TextScorer
from tasks.trainer import Trainer

# These modules load files or speed up a computation, and do not define what is computed.
UNHASHED_MODULES = ("data.", "gpt2.fast.", "gpt2.packing.", "gpt2.pretrained.", "gpt2.progress.")
# Only the chosen entry of a registry is hashed, so that adding another changes no hash.
REGISTRIES = (LOSSES, OPTIMIZERS, SCHEDULES)


def hash_run_source(settings: RunSettings) -> dict[str, str]:
    """Return the hashes by name, such as `gpt2/model.py:attention` and `loss dpo`."""
    roots: list[Any] = [GPT2, Config, Trainer, ClassScorer, TextScorer]
    if settings.fine_tune_mode == "lora":
        roots.append(add_lora)
    sources = collect_sources(roots)

    loss = LOSSES[settings.loss]
    chosen_definitions: dict[str, list[Any]] = {
        f"loss {settings.loss}": [loss.function, loss.tie_model],
        f"optimizer {settings.optimizer}": [OPTIMIZERS[settings.optimizer]],
        f"schedule {settings.schedule}": [SCHEDULES[settings.schedule]],
    }
    for name, definitions in chosen_definitions.items():
        sources[name] = "\n".join(sorted(collect_sources(definitions).values()))
    return {name: _hash_text(source)[:16] for name, source in sorted(sources.items())}


def hash_source(source: str) -> str:
    """Return the SHA-256 of Python source, without its comments, docstrings and formatting."""
    return _hash_text(ast.unparse(_parse_source(source)))


def collect_sources(roots: list[Any]) -> dict[str, str]:
    """Return the normalised source of `roots` and of the editable definitions that they use."""
    sources: dict[str, str] = {}
    pending = list(roots)
    visited_ids: set[int] = set()
    while pending:
        definition = pending.pop()
        if isinstance(definition, partial):
            constants = [value for value in definition.args if _is_constant(value)]
            constants += [item for item in definition.keywords.items() if _is_constant(item)]
            sources[f"partial {len(sources)}"] = repr(constants)
            pending.append(definition.func)
            continue
        if id(definition) in visited_ids or not _is_editable(definition):
            continue
        visited_ids.add(id(definition))
        file_name = definition.__module__.replace(".", "/") + ".py"
        name = f"{file_name}:{definition.__qualname__}"
        lines = []
        for line, used_value in _iterate_source_and_uses(definition):
            lines.append(line)
            pending.append(used_value)
        sources[name] = sources.get(name, "") + "\n".join(filter(None, lines))
    return sources


def _iterate_source_and_uses(definition: Any) -> Iterator[tuple[str, Any]]:
    """Yield the source of a function or class, and then each value that it uses.

    Each item is text to hash, which may be empty, and a value to follow, which may be None.
    """
    module_tree, node = _find_definition(definition)
    yield ast.unparse(node), None
    if inspect.isclass(definition):
        namespace = vars(sys.modules[definition.__module__])
        for member in filter(inspect.isfunction, vars(definition).values()):
            if not member.__qualname__.startswith(definition.__qualname__):
                yield "", member  # a method that was replaced from outside the class
    else:
        namespace = definition.__globals__ | inspect.getclosurevars(definition).nonlocals

    for child in ast.walk(node):
        match child:
            case ast.Attribute(ast.Name(name), attribute) if inspect.ismodule(namespace.get(name)):
                yield "", vars(namespace[name]).get(attribute)
            case ast.Name(name) if name in namespace:
                yield _describe_variable(name, namespace[name], module_tree), namespace[name]


def _describe_variable(name: str, value: Any, module_tree: ast.Module) -> str:
    """Return a constant's value, or else the statements of the module that assign to `name`."""
    if _is_constant(value):
        return f"{name} = {value!r}"
    if any(value is registry for registry in REGISTRIES):
        return ""
    assignments = []
    for statement in module_tree.body:
        match statement:
            case ast.Assign([ast.Name(target)]) | ast.AnnAssign(ast.Name(target)) if target == name:
                assignments.append(ast.unparse(statement))
    return "\n".join(assignments)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str)


def _is_editable(definition: Any) -> bool:
    """Return whether `definition` is a function or class of this project or of its user."""
    if not (inspect.isfunction(definition) or inspect.isclass(definition)):
        return False
    module_name = definition.__module__ or "builtins"
    package = module_name.partition(".")[0]
    if f"{module_name}.".startswith(UNHASHED_MODULES) or package in sys.stdlib_module_names:
        return False
    if package in ("gpt2", "tasks"):
        return True
    module_path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    return not {"site-packages", "dist-packages"} & set(module_path.parts)


@cache  # the first answer stays valid if the file is edited while the process runs
def _find_definition(definition: Any) -> tuple[ast.Module, ast.AST]:
    """Return the syntax trees of the file that holds `definition`, and of the definition."""
    try:
        lines, line_index = inspect.findsource(inspect.unwrap(definition))
        module_tree = _parse_source("".join(lines))
    except (OSError, TypeError, SyntaxError):  # created by exec, or in a cell with IPython syntax
        return ast.Module([], []), ast.Constant(definition.__qualname__)
    for node in ast.walk(module_tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            decorators = getattr(node, "decorator_list", [])
            if min(part.lineno for part in [node, *decorators]) == line_index + 1:
                return module_tree, node
    return module_tree, ast.Constant(definition.__qualname__)


@cache
def _parse_source(source: str) -> ast.Module:
    """Parse `source`, and remove its docstrings and the type annotations of its functions."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.arg):
            node.annotation = None
    return tree


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
