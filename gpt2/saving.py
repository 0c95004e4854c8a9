"""Convert a model to the files of a Hugging Face directory."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from gpt2 import fingerprint, pretrained
from gpt2.config import EDITED_TYPE
from gpt2.lora import merge_lora_weights
from gpt2.model import GPT2
from gpt2.tokenizer import Tokenizer

# The parameter prefixes of a Block, and those of torch's TransformerEncoderLayer.
TORCH_PREFIXES = {
    "attention_norm.": "norm1.",
    "attention.qkv.": "self_attn.in_proj_",
    "attention.out.": "self_attn.out_proj.",
    "mlp_norm.": "norm2.",
    "mlp.up.": "linear1.",
    "mlp.down.": "linear2.",
}


class Head(NamedTuple):
    """What a task adds to a saved model."""

    config: Mapping[str, Any] = {"architectures": ["GPT2LMHeadModel"]}
    weights: Mapping[str, Tensor] = {}
    tokenizer_config: Mapping[str, Any] = {}  # a "chat_template" here replaces the tokenizer's
    probe: Tensor | None = None  # the head's outputs on a fixed input; see gpt2.fingerprint
    modules: tuple[str, ...] = ()  # the Python modules that compute those outputs
    edited: bool = False  # whether transformers would compute other outputs


class Export(NamedTuple):
    texts: dict[str, str]  # the contents of the text files, by their paths in the directory
    tensors: dict[str, Tensor]  # the tensors of model.safetensors
    metadata: dict[str, str]  # its header, so that weights and probe outputs are replaced together


def export_model(model: GPT2, tokenizer: Tokenizer, head: Head) -> Export:
    """Return the contents of a directory that holds the model, its tokenizer and a task's head."""
    weights = merge_lora_weights(model)
    probe_outputs = fingerprint.compute_probe_outputs(model)

    config = model.config.to_hugging_face()
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        config[key] = tokenizer.end_of_text
    config.update(head.config)
    if head.edited or not _is_stock_gpt2(model, weights, probe_outputs):
        config["model_type"] = EDITED_TYPE
        config["architectures"] = ["EditedGPT2"]

    texts = tokenizer.export_files(model_max_length=model.config.context, **head.tokenizer_config)
    texts |= fingerprint.read_sources([*_list_source_modules(model), *head.modules])
    texts["config.json"] = json.dumps(config, indent=2, ensure_ascii=False) + "\n"

    metadata = {"format": "pt"}
    metadata[fingerprint.get_metadata_key("model")] = json.dumps(probe_outputs.tolist())
    if head.probe is not None:
        metadata[fingerprint.get_metadata_key("head")] = json.dumps(head.probe.tolist())
    tensors = pretrained.convert_to_hugging_face(weights) | dict(head.weights)
    return Export(texts, tensors, metadata)


def _list_source_modules(model: GPT2) -> list[str]:
    """Return the names of the Python modules that define the saved model."""
    names = {type(module).__module__ for module in model.modules()}
    excluded_prefixes = ("torch.", "gpt2.fast", "gpt2.lora")  # LoRA is merged before saving
    source_names = [name for name in sorted(names) if not name.startswith(excluded_prefixes)]
    return [*source_names, "gpt2.config"]


def _is_stock_gpt2(model: GPT2, weights: Mapping[str, Tensor], probe_outputs: Tensor) -> bool:
    """Return whether transformers' GPT-2 would compute the same as `model` from `weights`."""
    # An added field, such as a window of 512, may matter only in texts longer than the probe.
    if model.config.get_added_fields():
        return False
    if not all(pretrained.STOCK_WEIGHT.fullmatch(name) for name in weights):
        return False
    try:
        stock_outputs = _compute_stock_probe_outputs(model, weights)
    except (KeyError, RuntimeError):  # an edit removed or resized a weight
        return False
    return fingerprint.outputs_match(stock_outputs, probe_outputs)


@torch.no_grad()
def _compute_stock_probe_outputs(model: GPT2, weights: Mapping[str, Tensor]) -> Tensor:
    """Run the probe through torch's own transformer layer, which no edit to the model reaches."""
    config = model.config
    layer = nn.TransformerEncoderLayer(
        d_model=config.width,
        nhead=config.heads,
        dim_feedforward=config.mlp_width or 4 * config.width,
        dropout=0.0,
        activation=nn.GELU("tanh").forward,
        layer_norm_eps=config.norm_epsilon,
        norm_first=True,
    ).to(model.device)
    ids = fingerprint.create_probe_ids(model)  # (T,)
    is_future = torch.ones(len(ids), len(ids), dtype=torch.bool, device=model.device).triu(1)

    embedding = weights["token_embedding.weight"]
    x = embedding[ids] + weights["position_embedding.weight"][: len(ids)]  # (T, W)
    for layer_index in range(config.layers):
        for prefix, torch_prefix in TORCH_PREFIXES.items():
            for suffix in ("weight", "bias"):
                weight = weights[f"blocks.{layer_index}.{prefix}{suffix}"]
                layer.get_parameter(torch_prefix + suffix).copy_(weight)
        x = layer(x, is_future)
    hidden = nn.functional.layer_norm(
        fingerprint.select_probe_positions(x),
        (config.width,),
        weights["final_norm.weight"],
        weights["final_norm.bias"],
        config.norm_epsilon,
    )
    return fingerprint.summarize_logits(hidden @ embedding.T)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file with the permissions that the user's umask gives."""
    path.touch()
    default_mode = path.stat().st_mode  # safetensors would let only the owner read the file
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:  # how safetensors reports a full disk
        raise OSError(str(error)) from error
    path.chmod(default_mode)
