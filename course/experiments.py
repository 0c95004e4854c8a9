"""The handout's measurements that no other command makes.

python -m course.experiments cache
"""

import time

import torch
import tyro

from gpt2 import GPT2, LanguageModel, Sampling, Tokenizer, generate
from gpt2.cache import Cache
from tasks.commands import command
from tasks.metrics import compute_distinct_ngram_ratio

MODEL = "distilgpt2"


@torch.no_grad()
def cache(model: str = MODEL) -> None:
    """Time the decoding step for one more token, with the KV cache and without it."""
    gpt2 = GPT2.from_pretrained(model)
    print("tokens  without the cache  with the cache  largest difference")
    for length in (16, 64, 256):
        ids = torch.arange(length)[None]
        kv_cache = Cache(gpt2.config, length)
        gpt2(ids[:, :-1], cache=kv_cache)
        uncached_ms = []
        cached_ms = []
        for _ in range(3):  # report the minimum, since other processes add timing noise
            kv_cache.set_length(length - 1)
            start = time.perf_counter()
            uncached = gpt2(ids)
            middle = time.perf_counter()
            cached = gpt2(ids[:, -1:], cache=kv_cache)
            uncached_ms.append(1000 * (middle - start))
            cached_ms.append(1000 * (time.perf_counter() - middle))
        max_error = (uncached[:, -1] - cached[:, -1]).abs().max()
        print(
            f"{length:6}  {min(uncached_ms):14.0f} ms  {min(cached_ms):11.0f} ms  {max_error:18.1e}"
        )


def sampling(model: str = MODEL, prompt: str = "To make a good soup, first") -> None:
    """Sample eight texts at each of three values of top_p, and measure their repetition."""
    gpt2 = GPT2.from_pretrained(model)
    tokenizer = Tokenizer.from_pretrained(model)
    prompts = [tokenizer.encode(prompt)] * 8
    for top_p in (0.1, 0.7, 1.0):
        answers = generate(gpt2, tokenizer, prompts, 24, Sampling(1, 0, top_p))
        texts = list(map(tokenizer.decode_answer, answers))
        distinct = compute_distinct_ngram_ratio([text.split() for text in texts], 3)
        print(f"top_p {top_p}: {distinct:.0%} of the word triples are distinct")
        print("\n".join(f"    {prompt + text!r}" for text in texts[:2]))


def scores(model: str = MODEL) -> None:
    """Score correct and incorrect answers of different lengths."""
    language_model = LanguageModel.from_pretrained(model)
    prompt = "The capital of France is"
    answers = [" Paris.", " London.", " a banana.", " Paris, the largest city in the country."]
    print(f"{prompt}\n    sum  tokens  per token  answer")
    for answer, total in zip(answers, language_model.score(prompt, answers), strict=True):
        token_count = len(language_model.tokenizer.encode(answer))
        print(f"{total:7.2f}  {token_count:6}  {total / token_count:9.2f}  {answer!r}")


@command
def main() -> None:
    tyro.extras.subcommand_cli_from_dict({"cache": cache, "sampling": sampling, "scores": scores})


if __name__ == "__main__":
    main()
