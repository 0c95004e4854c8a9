"""`torch.compile`, applied to a view of the model, so that the model itself stays eager.

One block is compiled, and all blocks share that code. This starts several times sooner than
compiling the whole model, and CUDA graphs remove the cost of the calls between blocks.
"""

import copy
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from gpt2.model import GPT2

MAX_COMPILATIONS = 32  # of one function: training, scoring and decoding each need a few


@cache
def compile_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function`, compiled on its first call."""
    warnings.filterwarnings("ignore", r"\s*Online softmax")  # a note on the compiler's own choices
    torch._dynamo.config.recompile_limit = MAX_COMPILATIONS
    return torch.compile(function)  # type: ignore[return-value]


def call_block(block: nn.Module, *arguments: Any, **keywords: Any) -> Tensor:
    return block(*arguments, **keywords)


class CompiledBlock:
    """Calls `block` through the compiler, and otherwise stands for it."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        # `PreparedWeights` looks each weight up, which would give each block code of its own.
        with torch._C.DisableTorchFunction():
            return compile_function(call_block)(self.block, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.block, name)


def with_compiled_blocks(model: GPT2, dtype: torch.dtype | None = None) -> GPT2:
    """Return a shallow copy of `model`, with the same weights and hooks, whose blocks are compiled.

    With `dtype`, the blocks get their linear layers' weights already cast, for inference.
    """
    blocks = list(model.blocks)
    if dtype is not None:
        blocks = [cast_linear_layers(block, dtype) for block in blocks]
    view = copy.copy(model)
    vars(view)["blocks"] = [CompiledBlock(block) for block in blocks]
    return view


def cast_linear_layers(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a shallow copy of `module` in which each `nn.Linear` has weights of `dtype`."""
    view = copy.copy(module)
    view._modules = {
        name: cast_linear_layers(child, dtype) for name, child in module.named_children()
    }
    if type(module) is nn.Linear:
        view._parameters = dict(module._parameters)
        for name, weight in module.named_parameters():
            setattr(view, name, nn.Parameter(weight.to(dtype), requires_grad=False))
    return view
