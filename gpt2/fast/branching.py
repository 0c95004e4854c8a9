"""Try many continuations of a text at once, without copying its KV cache.

The branches of one text share one row. Each step appends one token for every branch to that
row, and the mask lets a branch attend to the text and to its own tokens only. Forking a branch
copies a row of the mask and nothing else.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpt2.cache import Cache
from gpt2.model import GPT2


class Branches:
    """B texts with K branches each, in a cache of `capacity` slots for each text."""

    def __init__(self, model: GPT2, texts: int, capacity: int) -> None:
        self.model = model
        self.device = model.device
        self.cache = Cache(model.config, capacity)
        # (B, S): True at the slots that hold a token of the text itself
        self.trunk = torch.zeros(texts, 0, dtype=torch.bool, device=self.device)

    def extend(self, additions: Sequence[Sequence[int]]) -> Tensor:
        """Drop all branches, append `additions` to the texts, and return their states (B, W)."""
        self.cache.set_length(self.trunk.size(1))
        width = max(map(len, additions))
        left_padded = [[-1] * (width - len(tokens)) + [*tokens] for tokens in additions]
        ids = torch.tensor(left_padded, device=self.device)  # (B, T)
        self.trunk = torch.cat([self.trunk, ids >= 0], dim=1)
        slots = torch.arange(self.trunk.size(1), device=self.device)
        mask = self.trunk[:, None, None, :] & (slots[-width:, None] >= slots)  # (B, 1, T, S)
        positions = (self.trunk.cumsum(dim=1) - 1)[:, -width:].clamp(min=0)
        self.branch_mask = self.trunk[:, None, :]  # (B, K, S), with the text as the only branch
        last_tokens = torch.arange(1, len(ids) + 1, device=self.device) * width - 1
        return self.model(ids.clamp(min=0), positions, mask, self.cache, last_tokens)

    def grow(self, moves: Sequence[Sequence[tuple[int, int]]]) -> Tensor:
        """Give each text one new branch for each (parent branch index, token) in its `moves`.

        Returns the new branches' states, text after text: (branches, W).
        """
        width = max(map(len, moves))
        padded = [[*row, *[(0, 0)] * (width - len(row))] for row in moves]
        parents, tokens = torch.tensor(padded, device=self.device).unbind(dim=2)  # (B, K)
        text_indices = torch.arange(len(moves), device=self.device)[:, None]
        parent_mask = self.branch_mask[text_indices, parents]  # (B, K, S)
        own_mask = torch.eye(width, dtype=torch.bool, device=self.device).expand(len(moves), -1, -1)
        self.branch_mask = torch.cat([parent_mask, own_mask], dim=2)
        hidden = self.model(tokens, parent_mask.sum(dim=2), self.branch_mask[:, None], self.cache)
        return torch.cat([states[: len(row)] for states, row in zip(hidden, moves, strict=True)])
