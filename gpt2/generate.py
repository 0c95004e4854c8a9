"""Sampling text. `generate_simple` shows the idea, and `generate` gives its results quickly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt2.decoding import append_token, decode_one_token, prefill
from gpt2.fast.compilation import with_compiled_blocks
from gpt2.fast.graphs import MutatedState
from gpt2.fast.runtime import Runtime
from gpt2.fingerprint import eval_mode
from gpt2.model import GPT2
from gpt2.packing import Ids
from gpt2.progress import create_progress_bar
from gpt2.tokenizer import Tokenizer

MAX_CACHED_TOKENS = 16_384  # each takes 72 KiB in fp32 for GPT-2 small
SYNC_INTERVAL_TOKENS = 8  # on a GPU, where checking for finished texts means waiting for it


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # a token already in the text is this many times less likely
    no_repeat_ngram: int = 0  # no n-gram of this many tokens occurs twice; 0 allows repeats

    def __post_init__(self) -> None:
        minimums = {"temperature": 0, "top_k": 0, "repetition_penalty": 1, "no_repeat_ngram": 0}
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if not minimum <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least {minimum}, but is {value}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, but is {self.top_p}")


def generate_simple(
    model: GPT2,
    tokenizer: Tokenizer,
    prompt: Ids,
    max_new_tokens: int = 64,
    sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
    seed: int = 0,
) -> list[int]:
    """Return the new tokens for one prompt, by running `model` on the whole text for each."""
    generator = torch.Generator(model.device).manual_seed(seed)
    ids = torch.tensor([list(prompt)], device=model.device)  # (1, T)
    with eval_mode(model):
        for _ in range(min(max_new_tokens, model.config.context - len(prompt))):
            logits = model.logits(model(ids)[:, -1])  # (1, vocabulary)
            token = choose_next_token(logits, ids, len(tokenizer), sampling, generator)
            ids = torch.cat([ids, token[:, None]], dim=1)
            if token.item() == tokenizer.end_of_text:
                break
    return ids[0, len(prompt) :].tolist()


def generate(
    model: GPT2,
    tokenizer: Tokenizer,
    prompts: Sequence[Ids],
    max_new_tokens: int = 64,
    sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
    seed: int = 0,
    runtime: Runtime | None = None,
) -> list[list[int]]:
    """Return each prompt's new tokens, in batches and with a KV cache.

    A text ends with the end-of-text token, which is included, after `max_new_tokens`, or when the
    context is full. Without a `runtime`, nothing else is accelerated.
    """
    context = model.config.context
    for prompt in prompts:
        if not 0 < len(prompt) < context:
            raise ValueError(f"a prompt needs 1 to {context - 1} tokens, but has {len(prompt)}")
    if not (prompts and max_new_tokens):
        return [[] for _ in prompts]
    runtime = runtime or Runtime(model.device)
    generator = torch.Generator(runtime.device).manual_seed(seed)
    limits = [min(max_new_tokens, context - len(prompt)) for prompt in prompts]
    batch_size = max(1, MAX_CACHED_TOKENS // (max(map(len, prompts)) + max(limits)))

    answers = []
    progress = create_progress_bar("sampling", len(prompts), "text")
    with progress, eval_mode(model), runtime.decoding(model):
        for start in range(0, len(prompts), batch_size):
            batch = slice(start, start + batch_size)
            answers += generate_batch(
                model, tokenizer, prompts[batch], limits[batch], sampling, generator, runtime
            )
            progress.update(len(prompts[batch]))
    return answers


def generate_batch(
    model: GPT2,
    tokenizer: Tokenizer,
    prompts: Sequence[Ids],
    limits: Sequence[int],
    sampling: Sampling,
    generator: torch.Generator,
    runtime: Runtime,
) -> list[list[int]]:
    """Return at most `limits[i]` new tokens for each of `prompts`, which fit in one cache."""
    logits, ids, cache = prefill(model, prompts, max(limits))
    ids = append_token(ids, choose_next_token(logits, ids, len(tokenizer), sampling, generator))
    slot = torch.tensor([cache.length], device=model.device)
    is_static = runtime.graphs or runtime.compiled
    if runtime.compiled:
        dtype = None if runtime.is_accelerated_cpu else runtime.dtype  # as in `Runtime.decoding`
        model = with_compiled_blocks(model, dtype)

    def decode_and_sample(ids: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
        logits = decode_one_token(model, ids, cache, slot, is_static)
        tokens = choose_next_token(logits, ids, len(tokenizer), sampling, generator)
        return append_token(ids, tokens), slot + 1

    step = runtime.wrap_in_graph(decode_and_sample, MutatedState(generators=[generator]))
    answers: list[list[int]] = [[] for _ in prompts]
    prompt_indices = list(range(len(prompts)))  # of the rows that are still in the batch
    token_count = 1
    new_token_count = 1
    while True:
        unfinished_rows = []
        for row, tokens in enumerate(ids[:, -new_token_count:].tolist()):
            index = prompt_indices[row]
            if extend_answer(answers[index], tokens, limits[index], tokenizer.end_of_text):
                unfinished_rows.append(row)
        if not unfinished_rows:
            return answers

        # Each batch size needs a new graph, so there rows leave only once most have finished.
        max_kept_rows = len(ids) // 4 if is_static else len(ids) - 1
        if len(unfinished_rows) <= max_kept_rows:
            kept_rows = fill_gaps(unfinished_rows)
            prompt_indices = [prompt_indices[row] for row in kept_rows]
            cache.select(torch.tensor(kept_rows, device=model.device))
            ids = ids[kept_rows]

        sync_interval = 1 if ids.is_cpu else SYNC_INTERVAL_TOKENS
        new_token_count = min(sync_interval, max(limits) - token_count)
        token_count += new_token_count
        for _ in range(new_token_count):
            length = cache.length
            ids, slot = step(ids, slot)
            cache.set_length(length + 1)  # a replayed graph cannot count


def extend_answer(answer: list[int], tokens: list[int], limit: int, end_of_text: int) -> bool:
    """Append `tokens` until `answer` is finished, and return whether it is still unfinished."""
    for token in tokens:
        if len(answer) == limit or answer[-1:] == [end_of_text]:
            return False
        answer.append(token)
    return len(answer) < limit and answer[-1] != end_of_text


def fill_gaps(rows: list[int]) -> list[int]:
    """Reorder ascending `rows` so that most keep their index, and few are copied in the cache."""
    last_rows = reversed(rows)
    kept = set(rows)
    return [row if row in kept else next(last_rows) for row in range(len(rows))]


def choose_next_token(
    logits: Tensor,
    ids: Tensor,
    vocabulary_size: int,
    sampling: Sampling,
    generator: torch.Generator,
) -> Tensor:
    """Return one token (B,) for each of the texts `ids` (B, S), from `logits` (B, vocabulary)."""
    logits = logits[:, :vocabulary_size]  # the ids of a padded vocabulary stand for no text
    return sample(apply_repetition_penalties(logits, ids, sampling), sampling, generator)


def apply_repetition_penalties(logits: Tensor, ids: Tensor, sampling: Sampling) -> Tensor:
    """Lower the `logits` (B, vocabulary) of tokens that would repeat the texts `ids` (B, S)."""
    if sampling.repetition_penalty != 1:
        # Subtracted, not multiplied: GPT-2's logits carry an arbitrary offset near -100.
        logits = subtract_penalty(logits, ids, math.log(sampling.repetition_penalty))
    size = sampling.no_repeat_ngram
    if 0 < size <= ids.size(1):
        ngrams = ids.unfold(1, size, 1)  # (B, S - size + 1, size)
        current_start = ids[:, None, ids.size(1) - size + 1 :]  # (B, 1, size - 1)
        has_same_start = (ngrams[..., :-1] == current_start).all(dim=-1)
        logits = subtract_penalty(logits, ngrams[..., -1].where(has_same_start, -1), torch.inf)
    return logits


def subtract_penalty(logits: Tensor, tokens: Tensor, penalty: float) -> Tensor:
    """Subtract `penalty` once from the logit of each of `tokens` (B, K), where -1 is no token."""
    amounts = torch.where(tokens >= 0, penalty, 0.0)
    return logits - torch.zeros_like(logits).scatter_reduce(1, tokens.clamp(min=0), amounts, "amax")


def sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """Return one token (B,) for each row of `logits` (B, vocabulary)."""
    if sampling.temperature == 0:
        return logits.argmax(dim=-1)
    top_tokens = None
    if sampling.top_k:
        logits, top_tokens = logits.topk(min(sampling.top_k, logits.size(-1)))  # (B, k)
    if sampling.temperature != 1:  # less the largest, so that a tiny temperature cannot overflow
        logits = (logits - logits.amax(dim=-1, keepdim=True)) / sampling.temperature
    picked = _draw(logits.softmax(dim=-1), sampling.top_p, generator)  # (B, 1)
    if top_tokens is not None:
        picked = top_tokens.gather(1, picked)
    return picked[:, 0]


def _draw(probabilities: Tensor, top_p: float, generator: torch.Generator) -> Tensor:
    """Nucleus sampling: one id (B, 1) for each row of `probabilities` (B, vocabulary).

    It is drawn from the likeliest tokens that together make up `top_p`.
    """
    if top_p < 1 and not probabilities.is_cpu:  # a GPU sorts quickly
        ranked = probabilities.sort(descending=True).values
        last = (ranked.cumsum(dim=-1)[:, :-1] < top_p).sum(dim=-1, keepdim=True)  # (B, 1)
        return _draw(probabilities * (probabilities >= ranked.gather(1, last)), 1, generator)
    # One uniform number a row, looked up in the running total: far cheaper than multinomial.
    totals = probabilities.cumsum(dim=-1)
    uniform = 1 - torch.rand(len(totals), 1, generator=generator, device=totals.device)  # (0, 1]
    picked = torch.searchsorted(totals, uniform * totals[:, -1:])
    if top_p < 1:  # a CPU does better to draw again where the token lies outside the nucleus
        likelier = probabilities * (probabilities > probabilities.gather(1, picked))
        outside = likelier.sum(dim=-1) >= top_p
        if outside.any():  # the nucleus lies among the likelier tokens, so only they stay in
            picked[outside] = _draw(likelier[outside], top_p, generator)
    return picked
