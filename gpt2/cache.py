"""Keys and values of earlier tokens, so that decoding runs the model on new tokens alone."""

import torch
from torch import Tensor

from gpt2.config import Config


class LayerCache:
    """One layer's keys and values, in a buffer that is allocated once and filled in place."""

    buffer: Tensor  # (2, B, H, capacity, D)

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.slot: Tensor | None = None

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new `key` and `value` (B, H, T, D), and return all so far (B, H, S, D)."""
        if self.slot is not None:
            keys, values = self.buffer
            return keys.index_copy_(2, self.slot, key), values.index_copy_(2, self.slot, value)
        rows, heads, new, depth = key.shape
        if self.length == 0:
            self.buffer = key.new_zeros(2, rows, heads, self.capacity, depth)
        end = self.length + new
        self.buffer[0, :, :, self.length : end] = key
        self.buffer[1, :, :, self.length : end] = value
        self.length = end
        return self.buffer[0, :, :, :end], self.buffer[1, :, :, :end]

    def select(self, rows: Tensor) -> None:
        """Keep the rows with the indices `rows`, in that order."""
        filled = self.buffer[..., : self.length, :]
        if len(rows) > filled.size(1):  # more rows need a larger buffer
            self.length = 0
            self.extend(filled[0, rows], filled[1, rows])
        else:
            moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
            filled[:, moved] = filled[:, rows[moved]]
            self.buffer = self.buffer[:, : len(rows)]


class Cache:
    """The KV cache of all layers, for at most `capacity` tokens. The default is the context."""

    def __init__(self, config: Config, capacity: int | None = None) -> None:
        self.capacity = capacity or config.context
        self.layers = [LayerCache(self.capacity) for _ in range(config.layers)]

    @property
    def length(self) -> int:
        return self.layers[0].length

    def select(self, rows: Tensor) -> None:
        """Keep the rows `rows`. Repeat an index to copy a text, and omit a finished one."""
        for layer in self.layers:
            layer.select(rows)

    def write_at(self, slot: Tensor) -> None:
        """Fix the shapes, for a CUDA graph: new tokens go to `slot`, and all slots are returned."""
        for layer in self.layers:
            layer.slot = slot

    def set_length(self, length: int) -> None:
        """Count the first `length` tokens as filled, and discard any others."""
        for layer in self.layers:
            layer.length = length
