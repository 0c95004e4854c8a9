"""A run's `config.json`: what it records, and what a resumed run may not change."""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from data import InputError
from gpt2 import Config, Runtime, pretrained
from tasks.runs.directory import RunDirectory
from tasks.runs.migrations import FORMAT_VERSION, compute_file_sha256
from tasks.runs.settings import RunSettings
from tasks.runs.source import hash_run_source

RECORDED_LIBRARIES = ("torch", "numpy", "tiktoken", "sacrebleu")
SHOWN_HASH_LENGTH = 12


def create_config(
    settings: RunSettings,
    runtime: Runtime,
    files: Mapping[str, Path],
    inputs: Mapping[str, Sequence[object]],
) -> dict[str, Any]:
    """Return the content of `config.json`. `files` and `inputs` are those of `Run`."""
    model_config = pretrained.read_config(pretrained.resolve_model_directory(settings.model))
    library_versions = {name: version(name) for name in RECORDED_LIBRARIES}
    return {
        "format_version": FORMAT_VERSION,
        "task": settings.task,
        "settings": settings.as_json(),
        "device": str(runtime),
        "versions": {"python": platform.python_version(), **library_versions},
        "data": {
            role: {"path": str(path), "sha256": compute_file_sha256(path)}
            for role, path in files.items()
        },
        "inputs_sha256": {
            split: hashlib.sha256(json.dumps(texts).encode()).hexdigest()
            for split, texts in inputs.items()
        },
        "starting_weights_sha256": list(map(compute_file_sha256, list_weight_files(settings))),
        "starting_config": asdict(Config.from_hugging_face(model_config)),
        "source_sha256": hash_run_source(settings),
    }


def list_weight_files(settings: RunSettings) -> list[Path]:
    return sorted(pretrained.resolve_model_directory(settings.model).glob("model*.safetensors"))


def check_resumable(directory: RunDirectory, config: dict[str, Any], settings: RunSettings) -> None:
    """Refuse to resume with other settings, data or starting weights than the run began with."""
    saved_config = directory.read_config()
    config = json.loads(json.dumps(config))  # as it would be read back: tuples become lists
    # Only the fields that the run recorded are compared.
    model_fields = list(saved_config.get("starting_config", {}))
    expected = _get_fixed_values(saved_config, settings, model_fields)
    actual = _get_fixed_values(config, settings, model_fields)
    changes = [
        f"{name} was {expected.get(name)} and is now {actual.get(name)}"
        for name in expected | actual
        if expected.get(name) != actual.get(name)
    ]
    if changes:
        raise InputError(f"{directory.path}: cannot resume, because {'; '.join(changes)}")


def _get_fixed_values(
    config: dict[str, Any], settings: RunSettings, model_fields: list[str]
) -> dict[str, Any]:
    """Return what may not change, by its name in a message. Files count by hash, not by path."""
    values = {"the task": config["task"]}
    mutable_options = settings.get_resume_mutable_options()
    for name, value in config["settings"].items():
        if name not in mutable_options:
            values[f"--{name.replace('_', '-')}"] = value
    for role, file in config["data"].items():
        values[f"the {role} file's hash"] = file["sha256"][:SHOWN_HASH_LENGTH]
    weight_hashes = config["starting_weights_sha256"]
    values["the --model's hash"] = [digest[:SHOWN_HASH_LENGTH] for digest in weight_hashes]
    for name in model_fields:
        values[f"the --model's {name}"] = config["starting_config"].get(name)
    return values
