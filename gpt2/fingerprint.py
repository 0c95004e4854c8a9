"""Detect that a saved model is loaded under code that computes something else.

A model is saved with a copy of its source and with its outputs on a fixed input, the probe.
Loading runs the probe again. The saved source is only shown in a diff, and is never executed.
"""

import difflib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from gpt2 import pretrained
from gpt2.config import Config, ModelError

PROBE_TOKENS = 288  # long enough to detect an attention window of 256
PROBE_POSITION_STRIDE = 41
PROBE_VOCABULARY = 8  # how many tokens' log-probabilities are saved at each position
TOLERANCE = 5e-3  # in nats. Devices, and merging LoRA, differ by about a tenth of this
SOURCE_DIRECTORY = "source"
SOURCE_SUFFIX = ".py.txt"


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients inside the context, and then restore the module's mode."""
    was_training = module.training
    with torch.no_grad():
        module.eval()
        try:
            yield
        finally:
            module.train(was_training)


def create_probe_ids(model: Any) -> Tensor:
    """Return (T,) token ids. They come from a formula, so no version of torch changes them."""
    indices = torch.arange(min(PROBE_TOKENS, model.config.context))
    ids = (indices**2 + 7919 * indices) % model.config.vocabulary
    return ids.to(model.device)


def select_probe_positions(hidden: Tensor) -> Tensor:
    """(T, W) -> (positions, W): evenly spaced hidden states, starting from the last."""
    return hidden.flip(0)[::PROBE_POSITION_STRIDE]


def summarize_logits(logits: Tensor) -> Tensor:
    """(positions, vocabulary) -> the log-probabilities of the first tokens, as a flat tensor."""
    return logits.log_softmax(dim=-1)[:, :PROBE_VOCABULARY].flatten().cpu()


def compute_probe_outputs(model: Any) -> Tensor:
    """Return the model's log-probabilities on the probe, as a flat tensor."""
    with eval_mode(model):
        hidden = model(create_probe_ids(model)[None])[0]  # (T, W)
        return summarize_logits(model.logits(select_probe_positions(hidden)))


def outputs_match(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() < TOLERANCE)


def get_metadata_key(part: str) -> str:
    """Return the key of the probe outputs of "model" or "head" in model.safetensors."""
    return f"probe of the {part}"


def read_sources(module_names: Sequence[str]) -> dict[str, str]:
    """Return the text of these Python modules, by the path of its copy in a model's directory."""
    sources = {}
    for name in module_names:
        try:
            source = inspect.getsource(sys.modules[name])
        except (KeyError, OSError, TypeError):  # a notebook's cell has no file
            continue
        sources[f"{SOURCE_DIRECTORY}/{name}{SOURCE_SUFFIX}"] = source
    return sources


def verify_saved_outputs(directory: Path, part: str, compute_outputs: Callable[[], Tensor]) -> None:
    """Raise ModelError unless `compute_outputs` gives the probe outputs saved for `part`."""
    path = directory / "model.safetensors"
    if not path.is_file():  # a sharded model, which this project does not write
        return
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata() or {}
    if get_metadata_key(part) not in metadata:
        return

    expected = torch.tensor(json.loads(metadata[get_metadata_key(part)]))
    # A field may matter only in texts that are longer than the probe.
    missing_fields = _find_missing_fields(directory)
    if missing_fields:
        difference = f"today's Config has no field {', '.join(missing_fields)}"
    elif not outputs_match(expected, compute_outputs()):
        difference = "today's code gives other outputs"
    else:
        return
    raise ModelError(
        f"{directory}: the {part} was saved under other code, and {difference}. Restore the code "
        f"that {directory / SOURCE_DIRECTORY} shows, or train again.\n"
        + diff_saved_sources(directory)
    )


def _find_missing_fields(directory: Path) -> list[str]:
    """Return the fields that were saved in config.json and that Config does not have."""
    saved = pretrained.read_config(directory)
    known_fields = Config.from_hugging_face(saved).get_added_fields()
    return [name for name in saved.get("added", {}) if name not in known_fields]


def diff_saved_sources(directory: Path) -> str:
    """Return the unified diff from the source saved in `directory` to the source in use."""
    lines: list[str] = []
    for path in sorted((directory / SOURCE_DIRECTORY).glob(f"*{SOURCE_SUFFIX}")):
        name = path.name.removesuffix(SOURCE_SUFFIX)
        saved_lines = path.read_text(encoding="utf-8").splitlines()
        current_lines = "".join(read_sources([name]).values()).splitlines()
        lines += difflib.unified_diff(
            saved_lines, current_lines, f"{name}, saved", f"{name}, now", lineterm=""
        )
    return "\n".join(lines) or "The files are the same, so the change was made from outside them."
