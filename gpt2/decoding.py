"""The two passes of decoding with a KV cache: over the prompts, and over one new token.

Both describe B texts by `ids` (B, capacity). Each text ends in the last column, and -1 fills the
columns before it. So the shapes stay the same from token to token, as a CUDA graph needs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpt2.bin_packing import round_up
from gpt2.cache import Cache
from gpt2.model import GPT2
from gpt2.packing import Ids, from_attention_mask


def prefill(
    model: GPT2, prompts: Sequence[Ids], max_new_tokens: int
) -> tuple[Tensor, Tensor, Cache]:
    """Run `model` on B prompts. Equal prompts are computed once.

    Returns the next token's logits (B, vocabulary), `ids`, and the filled cache, which has the
    capacity for `max_new_tokens` more.
    """
    distinct_prompts = dict.fromkeys(map(tuple, prompts))
    width = max(map(len, distinct_prompts))
    left_padded = [(-1,) * (width - len(prompt)) + prompt for prompt in distinct_prompts]
    ids = torch.tensor(left_padded, device=model.device)  # (distinct prompts, width)
    positions, mask = from_attention_mask(ids >= 0)
    last_tokens = torch.arange(1, len(ids) + 1, device=model.device) * width - 1
    cache = Cache(model.config, round_up(width + max_new_tokens, 8))  # a size for fast kernels
    logits = model.logits(model(ids.clamp(min=0), positions, mask, cache, read=last_tokens))

    row_by_prompt = {prompt: row for row, prompt in enumerate(distinct_prompts)}
    rows = torch.tensor([row_by_prompt[tuple(prompt)] for prompt in prompts], device=model.device)
    cache.select(rows)
    ids = nn.functional.pad(ids, (cache.capacity - width, 0), value=-1)
    return logits[rows], ids[rows], cache


def decode_one_token(
    model: GPT2, ids: Tensor, cache: Cache, slot: Tensor, is_static: bool
) -> Tensor:
    """Run `model` on each text's last token, and return the next logits (B, vocabulary).

    `slot` (1,) is that token's index in the cache. If `is_static`, attention gets all of the
    cache's capacity, with the empty slots masked, so that every call has the same shapes.
    """
    if is_static:
        cache.write_at(slot)
    key_count = cache.capacity if is_static else cache.length + 1
    key_slots = torch.arange(key_count, device=ids.device)  # (S,)
    earlier_counts = (ids[:, :-1] >= 0).sum(dim=1, keepdim=True)  # (B, 1)
    mask = (slot - earlier_counts <= key_slots) & (key_slots <= slot)  # (B, S)
    # Only a finished row that has not left the batch yet can pass the context's end.
    positions = earlier_counts.clamp(max=model.config.context - 1)
    hidden = model(ids[:, -1:], positions, mask[:, None, None, :], cache)  # (B, 1, W)
    return model.logits(hidden[:, 0])


def append_token(ids: Tensor, tokens: Tensor) -> Tensor:
    """Return `ids` shifted left, with `tokens` (B,) in the last column."""
    return torch.cat([ids[:, 1:], tokens[:, None]], dim=1)
