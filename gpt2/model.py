"""GPT-2, from token ids to logits.

Shapes are written with B rows, T tokens in a row, S tokens that can be attended to (more
than T when a cache holds earlier ones), W the model's width, H heads and D = W / H.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from gpt2 import fingerprint, pretrained
from gpt2.cache import Cache, LayerCache
from gpt2.config import Config
from gpt2.packing import check_layout


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: Callable[[Tensor], Tensor]
) -> Tensor:
    """softmax(Q Kᵀ / √D) V, where each query sees only the keys at which `mask` is True.

    `query` is (B, H, T, D), `key` and `value` are (B, H, S, D), and `mask` is (B, 1, T, S).
    Training, scoring and sampling all run this function, so an edit here changes all three.
    """
    # Scaling the query first keeps the product inside fp16's range.
    scores = (query / math.sqrt(query.size(-1))) @ key.transpose(-2, -1)  # (B, H, T, S)
    # The lowest finite number rather than -inf, which turns a fully masked row into NaN.
    scores = torch.where(mask, scores, torch.finfo(scores.dtype).min)
    weights = scores.softmax(dim=-1, dtype=scores.dtype)  # or a GPU's autocast would store fp32
    return dropout(weights) @ value  # (B, H, T, D)


class SelfAttention(nn.Module):
    """The only module in which one token reads another."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.out = nn.Linear(config.width, config.width)
        self.out_dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, mask: Tensor, positions: Tensor, cache: LayerCache | None = None
    ) -> Tensor:
        """Mix `x` (B, T, W) across tokens, as `mask` (B, 1, T, S) allows. Returns (B, T, W).

        `cache` adds earlier tokens' keys and values. GPT-2 has no use for `positions` (B, T)
        here, but an edit such as RoPE does.
        """
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # (B, T, W) -> (B, H, T, D)
            for part in self.qkv(x).chunk(3, dim=-1)
        )
        if cache is not None:
            key, value = cache.extend(key, value)  # (B, H, S, D)
        mixed = attention(query, key, value, mask, self.dropout)
        mixed = mixed.transpose(1, 2).flatten(2)  # heads side by side: (B, T, W)
        return self.out_dropout(self.out(mixed))


class MLP(nn.Module):
    """Works on each token by itself."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        inner = config.mlp_width or 4 * config.width
        self.up = nn.Linear(config.width, inner)
        self.activation = nn.GELU(approximate="tanh")  # the form the weights were trained with
        self.down = nn.Linear(inner, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.up(x))  # (B, T, W) -> (B, T, 4W)
        return self.dropout(self.down(x))  # (B, T, W)


class Block(nn.Module):
    """Attention and the MLP each read a normalised copy of `x` and add their result to `x`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.attention = SelfAttention(config)
        self.mlp_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        self.mlp = MLP(config)

    def forward(
        self, x: Tensor, mask: Tensor, positions: Tensor, cache: LayerCache | None = None
    ) -> Tensor:
        """`x` and the result are (B, T, W). The other arguments are for `SelfAttention`."""
        x = x + self.attention(self.attention_norm(x), mask, positions, cache)
        return x + self.mlp(self.mlp_norm(x))


class GPT2(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocabulary, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = nn.LayerNorm(config.width, config.norm_epsilon)
        # torch's default of 1 would start the tied head with enormous logits.
        self.token_embedding.weight.data *= 0.02
        self.position_embedding.weight.data *= 0.01

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        read: Tensor | None = None,
    ) -> Tensor:
        """Hidden states (B, T, W) for token ids (B, T).

        By default a row is one text, and each token sees itself and the tokens before. Packing
        and batched decoding pass their own `positions` (B, T) and `mask` (B, 1, T, S).
        `cache` holds the keys and values of earlier tokens, and receives those of `ids`.
        `read` picks some of the B·T tokens, and the result is then (len(read), W).
        """
        check_layout(positions, mask)
        if positions is None or mask is None:
            start = 0 if cache is None else cache.length
            slots = torch.arange(start + ids.size(1), device=ids.device)  # (S,)
            if len(slots) > self.config.context:
                raise ValueError(f"{len(slots)} tokens exceed the context of {self.config.context}")
            positions = slots[start:].expand_as(ids)
            if mask is None:
                mask = positions[:, None, :, None] >= slots  # (B, 1, T, S)

        x = self.embed(ids, positions)
        for layer, block in enumerate(self.blocks):
            x = block(x, mask, positions, cache.layers[layer] if cache else None)
        if read is not None:
            x = x.flatten(0, 1).index_select(0, read)  # (B, T, W) -> (len(read), W)
        return self.final_norm(x)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Return the first block's input (B, T, W) for `ids` and their `positions` (B, T)."""
        return self.dropout(self.token_embedding(ids) + self.position_embedding(positions))

    @property
    def device(self) -> torch.device:
        return self.token_embedding.weight.device

    def logits(self, hidden: Tensor) -> Tensor:
        """The tied head: (..., W) -> (..., vocabulary), one score for each possible next token."""
        # Not autocast: GPT-2's logits lie near -100, where bf16 can only step by 0.5.
        # fast/prepared_weights.py centres the head, which makes low precision safe.
        with torch.autocast(hidden.device.type, enabled=False):
            return nn.functional.linear(hidden.float(), self.token_embedding.weight)

    @classmethod
    def from_pretrained(
        cls, name: str | Path, dropout: float | None = None, check: bool = True, **settings: Any
    ) -> Self:
        """Load a hub name or a directory, in evaluation mode. `settings` change fields of `Config`.

        With `check`, a model saved by this project is refused if today's code computes another.
        """
        directory = pretrained.resolve_model_directory(name)
        saved = Config.from_hugging_face(pretrained.read_config(directory))
        config = saved.with_overrides(**settings)
        model = cls(config if dropout is None else config.with_overrides(dropout=dropout)).eval()
        pretrained.load_weights(model, directory)
        if check and config == saved:
            fingerprint.verify_saved_outputs(
                directory, "model", lambda: fingerprint.compute_probe_outputs(model)
            )
        return model
