"""The grader's checks. Each one calls the student's code and returns its outputs.

`module` is the exercise's file, loaded as a module. The grader compares the returned values with
the solution's values for the same inputs. Other properties, such as dtypes, are asserted.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from course import stubs
from course.stubs import TINY_CONFIG, B, D, H, Inputs, S, T, W
from gpt2 import GPT2, Runtime


class Check(NamedTuple):
    title: str
    points: int
    tolerance: float
    run: Callable[[Any, Inputs], Any]


CHECKS: dict[str, list[Check]] = {}


def register_check(
    exercise: str, points: int, title: str, tolerance: float = 1e-4, **settings: Any
) -> Callable[[Any], Any]:
    """Register a check. One function can make several checks, each with its own `settings`."""

    def decorator(function: Any) -> Any:
        checks = CHECKS.setdefault(exercise, [])
        checks.append(Check(title, points, tolerance, partial(function, **settings)))
        checks.sort(key=lambda check: -check.points)
        return function

    return decorator


def append_gradients(values: Tensor, sources: Sequence[Tensor]) -> list[Tensor]:
    """Return `values`, then the gradient of their sum for each of `sources` (zeros if unused)."""
    total = values.sum() + 0 * sum(source.sum() for source in sources)
    return [values, *torch.autograd.grad(total, sources, retain_graph=True)]


def collapse_non_finite(values: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return one NaN if any of `values` is not finite, so that every overflow gets one hint."""
    if all(tensor.isfinite().all() for tensor in values):
        return values
    return [torch.tensor(torch.nan)]


# Part 1: the model.


@register_check("embeddings", 3, "tokens at given positions")
@register_check("embeddings", 1, "dropout", training=True)
def check_embeddings(module: Any, inputs: Inputs, training: bool = False) -> Any:
    model = inputs.initialize_module(module.GPT2(TINY_CONFIG)).train(training)
    return model.embed(
        inputs.sample_integers(TINY_CONFIG.vocabulary, B, T),
        inputs.sample_integers(TINY_CONFIG.context, B, T),
    )


def sample_attention_inputs(inputs: Inputs) -> list[Tensor]:
    return [inputs.sample_normal(B, H, token_count, D) for token_count in (T, S, S)]


@register_check("attention", 3, "some keys are hidden, with gradients", masked=True)
@register_check("attention", 3, "every key is visible")
@register_check("attention", 2, "dropout", training=True)
def check_attention(
    module: Any, inputs: Inputs, masked: bool = False, training: bool = False
) -> Any:
    mask = inputs.sample_mask(S)
    if not masked:
        mask = torch.ones_like(mask)
    dropout = stubs.FixedDropout().train(training)
    tensors = [tensor.requires_grad_() for tensor in sample_attention_inputs(inputs)]
    result = module.attention(*(tensor.clone() for tensor in tensors), mask, dropout)
    return append_gradients(result, tensors) if masked else result


@register_check(
    "attention", 2, "a query that sees no key stays finite, in fp32 and fp16", tolerance=0.02
)
def check_fully_masked_query(module: Any, inputs: Inputs) -> Any:
    tensors = sample_attention_inputs(inputs)
    mask = inputs.sample_mask(S)
    mask[:, :, 0] = False
    results = [
        module.attention(*(tensor.to(dtype) for tensor in tensors), mask, nn.Identity())
        for dtype in (torch.float32, torch.float16)
    ]
    # Multiplying the fully masked row by 0 maps finite values to 0 and infinite ones to NaN.
    return collapse_non_finite([result * mask.any(dim=-1, keepdim=True) for result in results])


@register_check("heads", 5, "without a cache")
@register_check("heads", 2, "both dropouts", training=True)
@register_check("heads", 2, "with a cache", cache=stubs.StubCache())
def check_heads(module: Any, inputs: Inputs, training: bool = False, cache: Any = None) -> Any:
    module.attention = stubs.stub_attention
    layer = inputs.initialize_module(module.SelfAttention(TINY_CONFIG)).train(training)
    mask = inputs.sample_mask(2 * T if cache else T)
    return layer(inputs.sample_normal(B, T, W), mask, inputs.sample_integers(S, B, T), cache)


@register_check("block", 3, "without a cache")
@register_check("block", 1, "with a cache", cache=stubs.StubCache())
@register_check("block", 2, "the gradient of the input", with_gradients=True)
def check_block(
    module: Any, inputs: Inputs, cache: Any = None, with_gradients: bool = False
) -> Any:
    layer = inputs.initialize_module(module.Block(TINY_CONFIG))
    x = inputs.sample_normal(B, T, W).requires_grad_()
    layer.attention = stubs.StubSelfAttention()
    result = layer(x.clone(), inputs.sample_mask(T), inputs.sample_integers(S, B, T), cache)
    return append_gradients(result, [x]) if with_gradients else result


@register_check("logits", 2, "the gradient reaches the token embedding", with_gradients=True)
@register_check("logits", 2, "states of two and of three dimensions")
def check_logits(module: Any, inputs: Inputs, with_gradients: bool = False) -> Any:
    model = inputs.initialize_module(module.GPT2(TINY_CONFIG))
    if with_gradients:
        return append_gradients(
            model.logits(inputs.sample_normal(T, W)), [model.token_embedding.weight]
        )
    return [model.logits(inputs.sample_normal(B, T, W)), model.logits(inputs.sample_normal(T, W))]


@register_check("logits", 1, "fp32 logits from bf16 states, under autocast")
def check_logits_under_autocast(module: Any, inputs: Inputs) -> Any:
    model = inputs.initialize_module(module.GPT2(TINY_CONFIG))
    hidden = inputs.sample_normal(T, W).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        result = model.logits(hidden)
    assert result.dtype == torch.float32, f"the logits are {result.dtype}"
    return result


def extend_cache(cache: Any, inputs: Inputs, token_count: int, row_count: int = B) -> list[Tensor]:
    """Append random keys and values to `cache`, and return copies of its outputs."""
    # float64 detects a buffer that was allocated with torch's default dtype.
    key, value = inputs.sample_normal(2, row_count, H, token_count, D).double()
    return [tensor.clone() for tensor in cache.extend(key, value)]


@register_check("cache", 4, "three tokens, then one, then two")
def check_cache_in_steps(module: Any, inputs: Inputs) -> Any:
    cache = module.LayerCache(S)
    outputs = []
    for token_count in (3, 1, 2):
        outputs += extend_cache(cache, inputs, token_count)
    return outputs


@register_check("cache", 2, "`length`, and one `buffer` of the keys' dtype, filled in place")
def check_cache_buffer(module: Any, inputs: Inputs) -> Any:
    cache = module.LayerCache(S)
    extend_cache(cache, inputs, 3)
    first_buffer = cache.buffer
    extend_cache(cache, inputs, 2)
    assert cache.length == 5, f"`length` is {cache.length} after 5 tokens"
    assert cache.buffer is first_buffer, "the second call made a new buffer"
    assert first_buffer.dtype == torch.float64, "the buffer has another dtype than the keys"
    return first_buffer


@register_check("cache", 2, "after `select` has repeated a row")
def check_cache_after_select(module: Any, inputs: Inputs) -> Any:
    cache = module.LayerCache(S)
    extend_cache(cache, inputs, 3)
    cache.select(torch.tensor([1, 0, 1]))
    return extend_cache(cache, inputs, 1, row_count=3)


# Two correct implementations may draw different tokens, so only token frequencies are compared.
# The tolerance is five standard deviations of the difference between two correct implementations.
@register_check(
    "sampling", 3, "each token's share of 10,000 draws, at top_p = 0.7", 0.036, top_p=0.7
)
@register_check("sampling", 2, "the same at top_p = 1", 0.036, top_p=1.0)
@register_check("sampling", 1, "the same where one token alone passes top_p", 0.036, top_p=0.2)
def check_sampling(module: Any, inputs: Inputs, top_p: float) -> Any:
    probabilities = torch.tensor([[0.1, 0.25, 0.13, 0.35, 0.17], [0.3, 0.05, 0.45, 0.12, 0.08]])
    probabilities = probabilities.roll(inputs.seed % 5, dims=1)
    draw_count = 10_000
    generator = torch.Generator().manual_seed(inputs.seed)
    ids = module._draw(probabilities.repeat(draw_count, 1), top_p, generator)
    assert ids.shape == (2 * draw_count, 1), (
        f"the shape is {tuple(ids.shape)} for {2 * draw_count} rows"
    )
    assert ids.dtype == torch.int64, f"the ids are {ids.dtype}, and should be torch.int64"
    return (ids.reshape(draw_count, 2, 1) == torch.arange(5)).sum(dim=0) / draw_count


@register_check("sampling", 2, "the generator's seed decides the draws")
def check_sampling_determinism(module: Any, inputs: Inputs) -> Any:
    probabilities = inputs.sample_normal(64, S).softmax(dim=1)
    first, same_seed, other_seed = (
        module._draw(probabilities.clone(), 0.9, torch.Generator().manual_seed(seed))
        for seed in (0, 0, 1)
    )
    assert first.equal(same_seed), "the same seed gave different draws"
    assert not first.equal(other_seed), "different seeds gave the same draws"
    return []


# Part 2: training.


@register_check("pooling", 3, "prompts of different lengths")
def check_pooling(module: Any, inputs: Inputs) -> Any:
    scorer = module.ClassScorer(
        GPT2(TINY_CONFIG), Runtime(torch.device("cpu")), 64, torch.zeros(2, W)
    )
    is_token = torch.arange(T) >= torch.tensor([[0], [2], [4]])
    return scorer.features(inputs.sample_normal(3, T, W), is_token)


@register_check("logprob", 4, "a prompt of 4 tokens and an answer of 3")
@register_check("logprob", 2, "a prompt of 1 token and an answer of 1", sizes=(1, 1))
@register_check(
    "logprob", 2, "no dropout and no gradient, and the model keeps its mode", training=True
)
def check_logprob(module: Any, inputs: Inputs, sizes: Any = (4, 3), training: bool = False) -> Any:
    model = inputs.initialize_module(stubs.StubGPT2(TINY_CONFIG)).train(training)
    ids = inputs.random.permutation(TINY_CONFIG.vocabulary).tolist()
    prompt_length, answer_length = sizes
    prompt_ids = ids[:prompt_length]
    answer_ids = ids[prompt_length : prompt_length + answer_length]
    logps = module.token_logps(model, prompt_ids, answer_ids)
    if training:
        assert not logps.requires_grad, "gradients are on"
        assert model.training, "the model's mode has changed"
    return logps


@register_check("adamw", 3, "weight decay", weight_decay=0.5)
@register_check("adamw", 3, "four steps")
@register_check("adamw", 3, "the first step", steps=1)
@register_check("adamw", 2, "a new optimiser goes on from `state_dict()`", resumes=True)
@register_check("adamw", 1, "a large eps", eps=0.5)
def check_adamw(
    module: Any, inputs: Inputs, steps: int = 4, resumes: bool = False, **overrides: Any
) -> Any:
    weights = [nn.Parameter(inputs.sample_normal(*shape)) for shape in [(H, D), (D,)]]
    settings = {"betas": (0.8, 0.95), "eps": 1e-8, "weight_decay": 0.0} | overrides
    optimizer = module.AdamW(weights, **settings)
    for step in range(steps):
        if resumes:
            state = copy.deepcopy(optimizer.state_dict())
            optimizer = module.AdamW(weights)
            optimizer.load_state_dict(state)
        optimizer.param_groups[0]["lr"] = torch.tensor(0.3 / (step + 1))  # as the trainer does
        for weight in weights:
            noise = inputs.sample_normal(*weight.shape)
            weight.grad = noise + 0.1 * noise.sign()  # far from 0, where a small eps would matter
        optimizer.step()
    return weights


@register_check("lora", 2, "the gradients of A and B", with_gradients=True)
@register_check("lora", 2, "the output")
@register_check("lora", 1, "fewer multiplications than forming B·A takes", count_flops=True)
def check_lora(
    module: Any, inputs: Inputs, with_gradients: bool = False, count_flops: bool = False
) -> Any:
    layer = inputs.initialize_module(module.LoRALinear(nn.Linear(W, 2 * W), rank=H))
    x = inputs.sample_normal(1, B, W)
    if with_gradients:
        return append_gradients(layer(x), [layer.a, layer.b])
    if not count_flops:
        return layer(x)
    with FlopCounterMode(display=False) as counter:
        result = layer(x)
    assert counter.get_total_flops() < 2 * (B + H) * layer.weight.numel(), "there are too many"
    return result


# Part 3: preferences.


def evaluate_on_pairs(
    module: Any, inputs: Inputs, function: str, scale: float, reference: bool, **settings: float
) -> Sequence[Tensor]:
    """Return `function`'s values on six pairs, and their gradient for the log-probabilities."""
    logps, reference_logps = -scale * inputs.sample_normal(2, 3, 6).abs()  # each (role, pair)
    # Pair 0 has a large negative margin, and pair 1 a large positive one.
    logps[1:, :2] = torch.tensor([[-scale, -1], [-1, -scale]])
    logps.requires_grad_()
    token_counts = 2.0 + inputs.sample_integers(5, 3, 6)
    answers = {}
    for index, role in enumerate(("gold", "chosen", "rejected")):
        reference_logp = reference_logps[index] if reference else None
        answers[role] = module.Answers(
            logps[index], reference_logp, token_counts[index], token_counts[index].mean()
        )
    values = getattr(module, function)(SimpleNamespace(**answers), **settings)
    return collapse_non_finite(append_gradients(values, [logps]))


@register_check("dpo", 3, "the loss and its gradient")
@register_check("dpo", 2, "margins in the thousands", 0.01, scale=1e4)
@register_check("dpo", 2, "`reward_margin` alone", function="reward_margin")
def check_dpo(module: Any, inputs: Inputs, function: str = "dpo", scale: float = 5) -> Any:
    return evaluate_on_pairs(module, inputs, function, scale, reference=True, beta=0.3)


@register_check("tpo", 4, "the loss and its gradient")
@register_check("tpo", 2, "margins in the thousands", 0.01, scale=1e4)
def check_tpo(module: Any, inputs: Inputs, scale: float = 5) -> Any:
    return evaluate_on_pairs(module, inputs, "tpo", scale, reference=False, beta=0.3, alpha=0.6)


@register_check("ties", 5, "both log-probabilities and their gradients")
@register_check("ties", 4, "margins of ±10,000", 0.01, max_margin=1e4)
def check_ties(module: Any, inputs: Inputs, max_margin: float = 4) -> Any:
    margins = torch.cat(
        [inputs.sample_normal(5), torch.tensor([-max_margin, max_margin])]
    ).requires_grad_()
    win, tie = module.davidson(margins, 0.7)
    return collapse_non_finite(
        [*append_gradients(win, [margins]), *append_gradients(tie, [margins])]
    )
