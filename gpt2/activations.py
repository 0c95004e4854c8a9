"""Read or replace any activation by name, with torch's hooks and no change to the model.

A name is a module's path, and stands for its output: `blocks.3`, `blocks.3.mlp.activation`.
Each attention has two more: `blocks.3.attention.weights` (B, H, T, S), after the softmax, and
`blocks.3.attention.heads` (B, T, H, D), before the heads are joined. `*` matches any layer.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gpt2.config import ModelError
from gpt2.model import GPT2, SelfAttention

type Edit = Callable[[Tensor], Tensor]
type RegisterHook = Callable[[Edit], RemovableHandle]


def _register_output_hook(module: nn.Module, edit: Edit) -> RemovableHandle:
    return module.register_forward_hook(lambda _, inputs, output: edit(output))


def _register_weights_hook(attention: SelfAttention, edit: Edit) -> RemovableHandle:
    """The attention weights are the input of the attention's dropout."""
    return attention.dropout.register_forward_pre_hook(lambda _, inputs: edit(inputs[0]))


def _register_heads_hook(attention: SelfAttention, edit: Edit) -> RemovableHandle:
    """The heads' outputs are the input of the output projection."""

    def edit_heads(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        heads = inputs[0].unflatten(-1, (attention.heads, -1))  # (B, T, W) -> (B, T, H, D)
        return edit(heads).flatten(-2)

    return attention.out.register_forward_pre_hook(edit_heads)


def sites(model: GPT2, pattern: str = "") -> dict[str, RegisterHook]:
    """Return the hook points: for each matching activation, a function that registers a hook.

    An empty `pattern` matches every activation.
    """
    hook_points: dict[str, RegisterHook] = {}
    for name, module in model.named_modules():
        if name and not isinstance(module, nn.ModuleList):
            hook_points[name] = partial(_register_output_hook, module)
        if isinstance(module, SelfAttention):
            hook_points[f"{name}.weights"] = partial(_register_weights_hook, module)
            hook_points[f"{name}.heads"] = partial(_register_heads_hook, module)
    if not pattern:
        return hook_points

    regex = re.escape(pattern).replace(r"\*", r"\d+")
    matches = {name: hook_points[name] for name in hook_points if re.fullmatch(regex, name)}
    if not matches:
        raise ModelError(
            f"no activation is called {pattern!r}; layers run from 0 to {len(model.blocks) - 1}, "
            "and gpt2.activations.sites(model) has every name"
        )
    return matches


@contextmanager
def replacing(model: GPT2, pattern: str, edit: Edit) -> Iterator[None]:
    """Activation patching: inside this context, `edit(activation)` replaces each match."""
    with ExitStack() as hooks:
        for register_hook in sites(model, pattern).values():
            hooks.enter_context(register_hook(edit))
        yield


@torch.no_grad()
def record(model: GPT2, ids: Sequence[int], pattern: str = "") -> dict[str, Tensor]:
    """Run one text's token `ids`, and return the matching activations by name, with B = 1."""
    activations: dict[str, Tensor] = {}

    def store_activation(name: str, activation: Tensor) -> Tensor:
        activations[name] = activation
        return activation

    with ExitStack() as hooks:
        for name, register_hook in sites(model, pattern).items():
            hooks.enter_context(register_hook(partial(store_activation, name)))
        model(torch.tensor([ids], device=model.device))
    return activations


def without_head(model: GPT2, layer: int, head: int) -> AbstractContextManager[None]:
    """Zero ablation: inside this context, one head adds nothing to the residual stream."""
    if not 0 <= head < model.config.heads:
        raise ModelError(f"there is no head {head}; they run from 0 to {model.config.heads - 1}")
    head_index = torch.tensor([head], device=model.device)
    name = f"blocks.{layer}.attention.heads"
    return replacing(model, name, lambda heads: heads.index_fill(2, head_index, 0))


@torch.no_grad()
def logit_lens(model: GPT2, ids: Sequence[int]) -> Tensor:
    """Return the next-token probabilities, (layers, T, vocabulary), read from each block."""
    hidden = torch.cat(list(record(model, ids, "blocks.*").values()))  # (layers, T, W)
    return model.logits(model.final_norm(hidden)).softmax(dim=-1)
