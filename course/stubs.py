"""Inputs for the checks, and stubs for the functions of other exercises.

A stub has the shapes of the real function but computes different values. So no exercise
depends on another, and this file contains no solution.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from gpt2 import GPT2, Config

B, T, S, H, D = 2, 5, 7, 3, 4  # as in gpt2/model.py; distinct, to detect a wrong axis
W = H * D
TINY_CONFIG = Config(vocabulary=11, context=16, width=W, layers=1, heads=H)
Module = TypeVar("Module", bound=nn.Module)


class Inputs:
    """Seeded random inputs that are identical on every platform and in every torch version."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.random = np.random.RandomState(seed)

    def sample_normal(self, *shape: int) -> Tensor:
        return torch.tensor(self.random.randn(*shape), dtype=torch.float32)

    def sample_integers(self, limit: int, *shape: int) -> Tensor:
        return torch.tensor(self.random.randint(limit, size=shape), dtype=torch.int64)

    def sample_mask(self, key_count: int) -> Tensor:
        """Return a (B, 1, T, key_count) mask that is True on the diagonal and random elsewhere."""
        return self.sample_integers(2, B, 1, T, key_count).bool() | torch.eye(T, key_count).bool()

    def initialize_module(self, module: Module) -> Module:
        """Return `module` in evaluation mode, with random weights and deterministic dropout."""
        for _, weight in sorted(module.named_parameters()):
            weight.data = self.sample_normal(*weight.shape) / 2
        for name, child in list(module.named_modules()):
            if isinstance(child, nn.Dropout):
                parent, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(parent), attribute, FixedDropout(len(name)))
        return module.eval()


class FixedDropout(nn.Dropout):
    """Zeroes the elements whose flat index plus `offset` is a multiple of 3."""

    def __init__(self, offset: int = 0) -> None:
        super().__init__(1 / 3)
        self.offset = offset

    def forward(self, x: Tensor) -> Tensor:
        kept = (torch.arange(x.numel()).view(x.shape) + self.offset) % 3 > 0
        return x * kept / (1 - self.p) if self.training else x


def stub_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: Callable[[Tensor], Tensor]
) -> Tensor:
    visible = mask[..., : key.size(2)].float()
    return dropout(query.cumsum(dim=-1) + visible @ (key.sin() + value.flip(-1)))


class StubCache:
    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return key.flip(2).repeat(1, 1, 2, 1), value.repeat(1, 1, 2, 1)


class StubSelfAttention(nn.Module):
    def forward(self, x: Tensor, mask: Tensor, positions: Tensor, cache: Any = None) -> Tensor:
        return mask[:, 0].float() @ x.sin() + positions[..., None] + (cache is not None)


class StubGPT2(GPT2):
    """A causal model with dropout: each hidden state depends only on its token's prefix."""

    def forward(self, ids: Tensor, *_: Any, read: Tensor | None = None, **__: Any) -> Tensor:
        states = self.dropout(self.token_embedding(ids).cumsum(dim=1))
        return states if read is None else states.flatten(0, 1)[read]

    def logits(self, hidden: Tensor) -> Tensor:
        return 3 * hidden[..., : self.config.vocabulary].sin()
