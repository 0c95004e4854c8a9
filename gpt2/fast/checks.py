"""An edit to the model may be right in a plain pass and wrong under packing or the KV cache."""

import sys
from dataclasses import replace

import torch
from torch import Tensor

from gpt2.cache import Cache
from gpt2.config import ModelError
from gpt2.fast.runtime import Runtime
from gpt2.fingerprint import create_probe_ids, eval_mode
from gpt2.model import GPT2
from gpt2.packing import from_attention_mask

ADVICE = "Use `positions` and `mask`, and never a token's column; see docs/recipes.md."


def verify_and_prepare_model(model: GPT2, runtime: Runtime, decodes: bool) -> Runtime:
    """Move `model` to the device, and return `runtime` without packing if the model needs that.

    Raises ModelError if padding changes the model's outputs, or, where it `decodes`, the cache.
    """
    model.to(runtime.device)
    exact = replace(runtime, precision="fp32", graphs=False, compiled=False)
    ids = create_probe_ids(model).tolist()
    unit = max(1, min(80, len(ids)) // 10)
    # The prompts share a prefix, and each answer but the first stands far from its prompt.
    prompts = [ids[: 2 * unit], ids[:unit] + ids[-unit:]]
    answers = [[ids[2 * unit : 6 * unit], ids[-3:], ids[6 * unit : 9 * unit]], [ids[-4:]]]
    with eval_mode(model):
        expected = [
            compute_plain_states(model, prompt, answer)
            for prompt, prompt_answers in zip(prompts, answers, strict=True)
            for answer in prompt_answers
        ]

        def matches_plain_pass(runtime: Runtime) -> bool:
            packed = runtime.move_to_device(runtime.pack(prompts, answers))
            return are_close(runtime.compute_hidden_states(model, packed), torch.cat(expected))

        if not matches_plain_pass(exact):
            if not matches_plain_pass(replace(exact, packs=False)):
                raise ModelError(f"the model's outputs depend on padding or later tokens. {ADVICE}")
            message = "Packing changes this model's outputs, so the run goes on without packing."
            print(message, ADVICE, file=sys.stderr)
            runtime = replace(runtime, packs=False)
        if decodes:
            cached = compute_cached_states(model, prompts[0], answers[0][1])
            if not are_close(cached, expected[1]):
                raise ModelError(f"the KV cache changes this model's outputs. {ADVICE}")
    runtime.place(model)
    return runtime


def compute_plain_states(model: GPT2, prompt: list[int], answer: list[int]) -> Tensor:
    """Return the states (len(answer), W) that predict `answer`, from one unpadded row."""
    ids = torch.tensor([prompt + answer[:-1]], device=model.device)
    return model(ids)[0, -len(answer) :]


def compute_cached_states(model: GPT2, prompt: list[int], answer: list[int]) -> Tensor:
    """Return the same states as in decoding: a prompt padded on the left, then single tokens."""
    ids = torch.tensor([[-1, -1, *prompt, *answer[:-1]]], device=model.device)
    positions, mask = from_attention_mask(ids >= 0)
    cache = Cache(model.config, ids.size(1))
    states = []
    for end in range(2 + len(prompt), ids.size(1) + 1):
        new = slice(cache.length, end)
        hidden = model(ids[:, new].clamp(min=0), positions[:, new], mask[:, :, new, :end], cache)
        states.append(hidden[0, -1])
    return torch.stack(states)


def are_close(actual: Tensor, expected: Tensor) -> bool:
    # Relative to the states' spread, since a few of GPT-2's features are large and hardly vary.
    spread = (expected - expected.mean(dim=0)).norm(dim=1).mean()
    return bool((actual - expected).norm(dim=1).max() <= 2e-3 * spread)
