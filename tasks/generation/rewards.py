"""What `--reward` names: a Python function, or the probability that a classifier gives a label."""

import ast
import inspect
import math
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from data import InputError
from gpt2 import Runtime, pretrained
from tasks.classification.classifier import Classifier, ClassifierConfig
from tasks.generation.hashing import hash_json
from tasks.runs.migrations import compute_file_sha256
from tasks.runs.source import hash_source

MAX_SHOWN_CHARACTERS = 200  # of a prompt, an answer or a return value in an error message


class RewardError(InputError):
    """A reward function failed on an answer."""


class Prompt(NamedTuple):
    """One row of a prompts file."""

    id: str
    text: str  # as the model sees it; empty for an empty row
    columns: Mapping[str, Any] = {}  # the row's cells that a reward function names


class Reward(Protocol):
    """Scores answers. A higher number is better."""

    name: str  # as given on the command line
    sha256: str  # of the content, so it changes with the function's code or the model's weights
    required_columns: Sequence[str]  # of the prompts file
    optional_columns: Sequence[str]

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], runtime: Runtime
    ) -> list[float]:
        """Return the reward of each of `answers` to `prompts`. A model runs on `runtime`."""
        ...


def load_reward(name: str) -> Reward:
    """Validate `name`, which is FILE.py:FUNCTION or RUN:LABEL, and return its reward."""
    source, _, member = name.rpartition(":")
    if not (source and member):
        raise InputError(f"--reward {name}: expected FILE.py:FUNCTION or RUN:LABEL")
    if source.endswith(".py"):
        return FunctionReward(Path(source), member)
    return ClassifierReward(source, member)


class ClassifierReward:
    """The probability of `label` under the classifier of `run_path`, which loads on first use."""

    required_columns: Sequence[str] = ()
    optional_columns: Sequence[str] = ()

    def __init__(self, run_path: str, label: str) -> None:
        self.name = f"{run_path}:{label}"
        self.run_path = run_path
        self.classifier: Classifier | None = None
        config = ClassifierConfig.read_from_model(run_path)
        if not config:
            raise InputError(
                f"--reward {self.name}: {run_path} is neither a .py file nor a classifier's run"
            )
        if label not in config.labels:
            labels = ", ".join(config.labels.names)
            raise InputError(f"--reward {self.name}: the classifier's labels are {labels}")
        self.label_index = config.labels.index(label)
        self.uses_prompt = len(config.template.pieces) > 2  # it classifies pairs of texts

        weight_files = pretrained.resolve_model_directory(run_path).glob("model*.safetensors")
        weight_hashes = [compute_file_sha256(path) for path in sorted(weight_files)]
        content = [weight_hashes, list(config.template.pieces), self.label_index]
        self.sha256 = hash_json(content)

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], runtime: Runtime
    ) -> list[float]:
        """Return the label's probability for each of `answers` to `prompts`, on `runtime`."""
        if self.classifier is None:
            self.classifier = Classifier.load(self.run_path, runtime)
        inputs = [
            (prompt.text.strip(), answer.strip()) if self.uses_prompt else (answer.strip(),)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        logps = self.classifier.predict(inputs)  # (answers, classes)
        return logps[:, self.label_index].exp().tolist()


class FunctionReward:
    """The function `function_name` in the file `path`, called as `function(prompt, answer)`.

    Each further parameter receives, by keyword, the column of the prompts file with its name.
    """

    def __init__(self, path: Path, function_name: str) -> None:
        self.name = f"{path}:{function_name}"
        self.path = path
        if not path.is_file():
            raise InputError(f"--reward: {path}: no such file")
        try:
            source_files = find_source_files(path)
            module = execute_module(path, source_files[1:])
        except Exception as error:
            raise InputError(f"--reward: {describe_exception(error, path)}") from error
        function = getattr(module, function_name, None)
        if not callable(function):
            raise InputError(f"--reward: {path} has no function {function_name}")
        self.function = function
        sources = [decode_source(source_file.read_bytes()) for source_file in source_files]
        self.sha256 = hash_json([function_name, *map(hash_source, sources)])

        signature = inspect.signature(function)
        try:
            positional = signature.bind_partial("prompt", "answer").arguments
        except TypeError as error:
            raise InputError(
                f"--reward {self.name}: expected a function of (prompt, answer), "
                f"but its parameters are {signature}"
            ) from error
        keywords = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.name not in positional
            and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        self.required_columns: Sequence[str] = [p.name for p in keywords if p.default is p.empty]
        self.optional_columns: Sequence[str] = [
            p.name for p in keywords if p.default is not p.empty
        ]

    def score(
        self, prompts: Sequence[Prompt], answers: Sequence[str], runtime: Runtime
    ) -> list[float]:
        """Call the function on each of `answers` to `prompts`. `runtime` is not used."""
        return [
            self.score_answer(prompt, answer)
            for prompt, answer in zip(prompts, answers, strict=True)
        ]

    def score_answer(self, prompt: Prompt, answer: str) -> float:
        """Return the reward of `answer` to `prompt`. Raise `RewardError` if the function fails."""
        column_names = [*self.required_columns, *self.optional_columns]
        columns = {name: prompt.columns[name] for name in column_names if name in prompt.columns}
        arguments = (
            f"for the prompt {prompt.text[:MAX_SHOWN_CHARACTERS]!r} "
            f"and the answer {answer[:MAX_SHOWN_CHARACTERS]!r}"
        )
        try:
            value = self.function(prompt.text, answer, **columns)
        except Exception as error:
            raise RewardError(f"{describe_exception(error, self.path)}, {arguments}.") from error
        if math.prod(getattr(value, "shape", [0])) == 1:  # a tensor or array with one element
            value = value.item()
        is_number = hasattr(value, "__float__") and not hasattr(value, "shape")
        if not (is_number and math.isfinite(value)):
            raise RewardError(
                f"{self.name} returned {repr(value)[:MAX_SHOWN_CHARACTERS]} {arguments}; "
                "a reward must be one number, and finite."
            )
        return float(value)


def find_source_files(path: Path) -> list[Path]:
    """Return `path`, then the files in its directory that it imports, directly or indirectly."""
    source_files = [path]
    for source_file in source_files:  # the list grows during the loop
        for node in ast.walk(ast.parse(source_file.read_bytes(), str(source_file))):
            module_names = []
            if isinstance(node, ast.Import):
                module_names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                module_names = [node.module]
            for module_name in module_names:
                imported_file = path.with_name(f"{module_name}.py")
                if imported_file.is_file() and imported_file not in source_files:
                    source_files.append(imported_file)
    return source_files


def execute_module(path: Path, imported_files: Sequence[Path]) -> ModuleType:
    """Run the file `path` as a new module.

    `imported_files` are imported afresh, so that in a notebook an edit to them takes effect too.
    """
    for imported_file in imported_files:
        sys.modules.pop(imported_file.stem, None)
    sys.path.append(str(path.resolve().parent))
    spec = spec_from_file_location(f"reward_{path.stem}", path)
    assert spec is not None, "a .py file always has a loader"
    module = module_from_spec(spec)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a module up by name
    # The loader could reuse bytecode from before an edit that kept the file's size.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def describe_exception(error: Exception, path: Path) -> str:
    """Format `error` with the last line of the file `path` that its traceback passes through."""
    location = str(path)
    for frame in traceback.extract_tb(error.__traceback__):
        if Path(frame.filename).name == path.name:
            location = f"{path}, line {frame.lineno}"
    return f"{location}: {type(error).__name__}: {error}"
