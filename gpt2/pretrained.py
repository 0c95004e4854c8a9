"""Find and read Hugging Face GPT-2 directories."""

import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from gpt2 import hub
from gpt2.config import Config, ModelError

HUB_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
}
# The names of the modules in gpt2/model.py, and their names in transformers.
MODULE_NAMES = {
    "token_embedding": "wte",
    "position_embedding": "wpe",
    "blocks": "h",
    "attention_norm": "ln_1",
    "attention": "attn",
    "qkv": "c_attn",
    "out": "c_proj",
    "mlp_norm": "ln_2",
    "up": "c_fc",
    "down": "c_proj",
    "final_norm": "ln_f",
}
# The weights that every GPT-2 has. Any other was added by an edit to the model.
STOCK_WEIGHT = re.compile(
    r"(token_embedding|position_embedding|final_norm|blocks\.\d+\."
    r"(attention_norm|attention\.(qkv|out)|mlp_norm|mlp\.(up|down)))\.(weight|bias)"
)


def resolve_model_directory(name: str | Path) -> Path:
    """Return the directory of a model: a run's `model/`, a local directory or a hub download."""
    path = Path(name)
    for directory in (path / "model", path):
        if (directory / "config.json").is_file() and any(directory.glob(hub.WEIGHT_FILES)):
            return directory
    if (path / "adapter_config.json").is_file():
        raise ModelError(
            f"{name}: holds a PEFT adapter without the base model's weights. Merge the adapter "
            "first, with peft's merge_and_unload() and save_pretrained(), and name that directory."
        )
    repository = HUB_NAMES.get(str(name), str(name))
    if Path(repository).exists() or Path(repository).is_absolute():
        raise ModelError(f"{name}: not a directory with config.json and model.safetensors")
    return hub.fetch_model(repository)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"{path}: cannot be read ({error})") from error


def read_config(directory: Path) -> dict[str, Any]:
    return read_json(directory / "config.json")


def peek_config(name: str | Path) -> dict[str, Any]:
    """Return a model's config.json, to see what it adds to GPT-2, or {} if it cannot be read.

    The models in HUB_NAMES add nothing, so they are not downloaded for this.
    """
    is_stock_model = str(name) in HUB_NAMES or str(name) in HUB_NAMES.values()
    if is_stock_model and not Path(name).exists():
        return {}
    try:
        return read_config(resolve_model_directory(name))
    except ModelError:  # loading the model reports this, after any error in the data
        return {}


def read_tensors(directory: Path) -> dict[str, Tensor]:
    """Return the saved tensors by their Hugging Face names, without the `transformer.` prefix."""
    tensors: dict[str, Tensor] = {}
    for shard in sorted(directory.glob(hub.WEIGHT_FILES)):
        try:
            tensors |= load_file(shard)
        except SafetensorError as error:
            raise ModelError(
                f"{shard}: damaged ({error}). Delete it and download it again."
            ) from error
    return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}


def load_weights(model: nn.Module, directory: Path) -> None:
    """Copy the weights saved in `directory` into `model`, a GPT2.

    A weight that an edit added keeps its initial value if the directory lacks it.
    """
    config: Any = model.config
    _validate_sizes(config, directory)
    saved_weights = read_tensors(directory)
    model_weights = model.state_dict()
    if "lm_head.weight" not in model_weights:
        _validate_tied_head(saved_weights, directory)

    new_names = []
    for name, weight in model_weights.items():
        saved_name = _get_hugging_face_name(name)
        if saved_name in saved_weights:
            value = _swap_layout(name, saved_weights[saved_name])
            if value.shape != weight.shape:
                raise ModelError(
                    f"{directory}: {saved_name} has the shape {tuple(value.shape)}, but the "
                    f"model's sizes ask for {tuple(weight.shape)}"
                )
            weight.copy_(value)
        elif STOCK_WEIGHT.fullmatch(name):
            raise ModelError(f"{directory}: the weight {saved_name} is missing")
        else:
            new_names.append(re.sub(r"^blocks\.\d+", "blocks.*", name))
    if new_names:
        names = ", ".join(dict.fromkeys(new_names))
        print(f"New, so starting from their initial values: {names}", file=sys.stderr)


def _validate_sizes(config: Config, directory: Path) -> None:
    """Check the two sizes that the shapes of the weights do not reveal."""
    saved = Config.from_hugging_face(read_config(directory))
    advice = "Other sizes need random weights: train_text.py --from-scratch."
    if config.heads != saved.heads:
        raise ModelError(
            f"heads={config.heads}: the weights in {directory} were trained with "
            f"heads={saved.heads}, and give wrong outputs with any other count. {advice}"
        )
    if config.layers > saved.layers:
        raise ModelError(
            f"layers={config.layers}: {directory} has weights for {saved.layers} layers. {advice}"
        )
    if config.layers < saved.layers:
        print(
            f"Warning: layers={config.layers} drops the last {saved.layers - config.layers} of the "
            f"{saved.layers} trained layers. The model will predict far worse until it is trained.",
            file=sys.stderr,
        )


def _validate_tied_head(saved_weights: Mapping[str, Tensor], directory: Path) -> None:
    head = saved_weights.get("lm_head.weight")
    embedding = saved_weights.get("wte.weight")
    if head is not None and embedding is not None and not head.equal(embedding):
        raise ModelError(
            f"{directory}: lm_head.weight differs from wte.weight. GPT-2's output head is tied to "
            "its token embedding, so a model with an untied head cannot be loaded."
        )


def convert_to_hugging_face(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a model's state dict with the names and layouts that transformers saves."""
    return {
        f"transformer.{_get_hugging_face_name(name)}": _swap_layout(name, weight.detach().cpu())
        for name, weight in weights.items()
    }


def _get_hugging_face_name(name: str) -> str:
    if not STOCK_WEIGHT.fullmatch(name):
        return name
    return ".".join(MODULE_NAMES.get(part, part) for part in name.split("."))


def _swap_layout(name: str, weight: Tensor) -> Tensor:
    """GPT-2's files hold a block's matrices as (in, out); nn.Linear holds them as (out, in)."""
    is_matrix = name.startswith("blocks.") and STOCK_WEIGHT.fullmatch(name) and weight.ndim == 2
    return weight.T if is_matrix else weight
