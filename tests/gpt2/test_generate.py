import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpt2 import GPT2, Config, Sampling, generate
from gpt2.cache import Cache
from gpt2.generate import apply_repetition_penalties, generate_simple, sample

PROMPTS = [[5], [1, 2, 3, 4, 5, 6], [9, 8], [5]]


def measure_frequencies(probabilities, **settings):
    logits = torch.tensor(probabilities).log().expand(20_000, -1) - 100
    drawn = sample(logits, Sampling(**settings), torch.Generator().manual_seed(0))
    return (drawn.bincount(minlength=len(probabilities)) / len(drawn)).tolist()


@given(st.text())
def test_any_text_survives_the_tokenizer(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_literal_end_marker_is_ordinary_text(tokenizer):
    assert tokenizer.end_of_text not in tokenizer.encode("good <|endoftext|> bad")


def test_a_finished_row_leaves_without_disturbing_the_others(model, tokenizer):
    prompts = [[3] * 509, [4] * 506, *PROMPTS]
    together = generate(model, tokenizer, prompts, 10, Sampling(0))
    assert [len(item) for item in together[:2]] == [3, 6]  # the context is full
    assert together[2:] == generate(model, tokenizer, PROMPTS, 10, Sampling(0))


def test_sampling_follows_the_seed(model, tokenizer):
    first, again, other = (generate(model, tokenizer, PROMPTS, 8, seed=item) for item in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[3]  # two samples of one prompt


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.5, 0, 0.4]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1 / 42, 25 / 42, 0, 16 / 42]),
        ({"top_k": 2}, [0, 5 / 9, 0, 4 / 9]),
        ({"top_p": 0.6}, [0, 5 / 9, 0, 4 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
    ],
)
def test_sampling_distribution(settings, expected):
    assert measure_frequencies([0.1, 0.5, 0.0, 0.4], **settings) == pytest.approx(
        expected, abs=0.012
    )


def test_a_wide_nucleus_is_not_cut_short():
    logits = -torch.arange(6000).expand(500, -1) * 1e-6
    assert 5000 < sample(logits, Sampling(top_p=0.9), torch.Generator().manual_seed(0)).max() < 5400


def test_repetition_control():
    logits, ids = torch.zeros(1, 5), torch.tensor([[-1, 1, 2, 1, 2, 3, 1]])
    penalised = apply_repetition_penalties(logits, ids, Sampling(repetition_penalty=2))
    assert penalised.exp()[0].tolist() == pytest.approx([1, 0.5, 0.5, 0.5, 1])
    assert apply_repetition_penalties(logits, ids, Sampling(no_repeat_ngram=2)).exp().tolist() == [
        [1, 1, 0, 1, 1]
    ]


def test_a_padded_vocabulary_is_never_sampled(tokenizer):
    padded = GPT2(Config(vocabulary=4000, width=8, layers=1, heads=1))
    assert max(map(max, generate(padded, tokenizer, PROMPTS, 30))) < len(tokenizer)


@pytest.mark.parametrize("top_p", [0.2, 0.7, 0.999])
def test_a_gpu_draws_from_the_same_nucleus(monkeypatch, top_p):
    probabilities = [0.1, 0.25, 0.13, 0.35, 0.17]
    expected = measure_frequencies(probabilities, top_p=top_p)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    actual = measure_frequencies(probabilities, top_p=top_p)
    assert actual == pytest.approx(expected, abs=0.015)
    assert [share > 0 for share in actual] == [share > 0 for share in expected]


def test_a_finished_batchs_cache_is_freed_at_once(model, tokenizer, monkeypatch):
    caches, select = [], Cache.select
    monkeypatch.setattr(
        Cache, "select", lambda item, rows: caches.append(weakref.ref(item)) or select(item, rows)
    )
    generate(model, tokenizer, PROMPTS, 3)
    assert caches and not any(cache() for cache in caches)


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(0, no_repeat_ngram=2)])
def test_batched_greedy_equals_generate_simple(model, tokenizer, sampling):
    expected = [generate_simple(model, tokenizer, prompt, 10, sampling) for prompt in PROMPTS]
    assert [len(answer) for answer in expected] == [10] * len(PROMPTS)
    assert generate(model, tokenizer, PROMPTS, 10, sampling) == expected


def test_sampling_equals_generate_simple_with_the_same_seed(model, tokenizer):
    sampling = Sampling(0.8, top_k=100, top_p=0.9, repetition_penalty=1.5)
    expected = generate_simple(model, tokenizer, [1, 2], 20, sampling, seed=3)
    assert generate(model, tokenizer, [[1, 2]], 20, sampling, seed=3) == [expected]


def test_generate_restores_training_mode_when_it_raises(model, tokenizer):
    with pytest.raises(IndexError):
        generate(model.train(), tokenizer, [[model.config.vocabulary]], 3)
    assert model.training


@pytest.mark.parametrize(("name", "value"), [("top_p", 0), ("temperature", -1), ("top_k", -1)])
def test_sampling_refuses_values_out_of_range(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* but is {value}"):
        Sampling(**{name: value})
