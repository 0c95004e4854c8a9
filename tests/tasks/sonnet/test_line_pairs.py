"""Sampling single lines, scoring them, and ranking them into pairs."""

import pytest
import torch

from data.poems import Poem, read_poems
from data.preferences import Preference
from data.sources import SONNETS
from gpt2 import Sampling
from tasks.sonnet import line_sampling
from tasks.sonnet.line_pairs import (
    balance_length_errors,
    build_line_pairs,
    build_stop_pairs,
    score_line,
)
from tasks.sonnet.line_sampling import sample_lines

POEMS = read_poems(SONNETS["train"])
SONNET = POEMS[0]  # its fourth line must rhyme with "die"
TEN = "The sun will rise and fall on yonder hill,"
NINE = "The sun will rise and fall on the sea,"
UNPUNCTUATED = "The sun will rise and fall on yonder tree"
TRUNCATED = "The sun will rise and fall again on my"
EIGHT = "The sun will rise and fall again,"
SHORT = "The sun,"
LONG = "The sun will rise and fall on yonder hill and field,"


@pytest.fixture
def biased_model(model, tokenizer, monkeypatch):
    """The tiny model, with a bias for newlines: a random one hardly ever samples one."""
    logits, bias = model.logits, torch.zeros(len(tokenizer))
    bias[tokenizer.encode("\n")] = 5.5
    monkeypatch.setattr(model, "logits", lambda hidden: logits(hidden) + bias)
    return model, bias


def test_each_token_is_sampled_after_the_true_prefix_and_its_own_line(
    biased_model, tokenizer, monkeypatch
):
    model, _ = biased_model
    (newline,) = tokenizer.encode("\n")
    letters = [tokenizer.encode(letter)[0] for letter in "abcdefgh"]
    recorded_logits = []

    def sample_letters(logits, sampling, generator):
        recorded_logits.extend(logits)
        choices = torch.tensor(letters + [newline] * 4 * bool(logits[0, newline].isfinite()))
        return choices[torch.randint(len(choices), (len(logits),), generator=generator)]

    monkeypatch.setattr(line_sampling, "sample", sample_letters)
    poems = [Poem("1", POEMS[0].lines[:7]), Poem("2", POEMS[1].lines[:5]), Poem("3", ("a",) * 4)]
    samples = sample_lines(model, tokenizer, poems, count=3, seed=0)
    assert [list(by_line) for by_line in samples] == [[3, 4, 5], [3], []]
    for poem, by_line in zip(poems, samples, strict=True):
        for index, lines in by_line.items():
            assert len(lines) == 3
            for line in lines:
                ids = tokenizer.encode("\n".join(poem.lines[:index]) + "\n")
                ids += [tokenizer.encode(letter)[0] for letter in line]
                expected = model.logits(model(torch.tensor([ids]))[0, -1])
                assert (torch.stack(recorded_logits) - expected).abs().amax(dim=1).min() < 1e-4


def test_samples_follow_the_seed_and_are_single_lines(biased_model, tokenizer):
    first, again, other = (
        sample_lines(biased_model[0], tokenizer, POEMS[:2], 2, seed, Sampling())
        for seed in (0, 0, 1)
    )
    assert first == again != other
    lines = [line for by_line in first for lines in by_line.values() for line in lines]
    assert lines and all(line and "\n" not in line for line in lines)


def test_a_sample_that_ends_the_text_is_dropped(biased_model, tokenizer):
    model, bias = biased_model
    bias[tokenizer.end_of_text] = 100
    (samples,) = sample_lines(model, tokenizer, POEMS[:1], 2, 0)
    assert not any(samples.values()) and build_line_pairs(POEMS[0], samples) == []


def test_the_score_depends_on_metre_rhyme_and_the_last_word():
    def get_total(line):
        return score_line(SONNET.lines[:3], line).total

    assert (
        get_total(TEN.replace("hill", "sky")) > get_total(TEN) > get_total(NINE) > get_total(SHORT)
    )
    assert (
        get_total(TEN)
        > get_total(UNPUNCTUATED)
        > get_total(TRUNCATED)
        == get_total(TRUNCATED + ",")
    )
    assert get_total(NINE) > get_total(TRUNCATED)
    for line in (TRUNCATED, SHORT, SONNET.lines[2], "..."):
        assert not score_line(SONNET.lines[:3], line).is_correct


def test_each_incorrect_line_is_paired_with_a_correct_one_and_the_true_line_is_gold():
    def create_pair(chosen, rejected, tie=False):
        gold = f"{SONNET.lines[3]}\n"
        return Preference(SONNET.opening, f"{chosen}\n", f"{rejected}\n", gold, tie)

    samples = {3: [NINE, SHORT, LONG, TEN, " ", EIGHT, TEN], 4: []}
    assert build_line_pairs(SONNET, samples, "closest") == [
        ("short", create_pair(TEN, SHORT)),
        ("short", create_pair(NINE, EIGHT)),
        ("long", create_pair(TEN, LONG)),
        ("closest", create_pair(TEN, NINE, tie=True)),
    ]


def test_short_and_long_rejected_lines_are_balanced():
    def get_kept_indices(kinds):
        return [
            index for _, index in balance_length_errors([(kind, n) for n, kind in enumerate(kinds)])
        ]

    assert get_kept_indices(["long"] * 6 + ["truncated", "short"]) == [0, 3, 6, 7]
    assert get_kept_indices(["short", "long", "closest"]) == [0, 1, 2]
    assert get_kept_indices(["short", "short"]) == [0] and get_kept_indices([]) == []


def test_a_sonnet_is_preferred_to_end_after_its_last_line_and_no_sooner():
    rows = build_stop_pairs(SONNET)
    assert [row.prompt.count("\n") for row in rows] == [11, 12, 13, 13]
    assert all(SONNET.text.startswith(row.prompt + row.chosen) for row in rows)
    assert [row.rejected.endswith("\n") for row in rows] == [False, False, True, True]
    assert build_stop_pairs(Poem("1", SONNET.lines[:12])) == []


def test_the_best_line_is_preferred_to_itself_truncated_at_a_weak_word():
    assert [(kind, row.rejected) for kind, row in build_line_pairs(SONNET, {3: [NINE]})] == [
        ("truncated", "The sun will rise and fall on the\n"),
        ("truncated", "The sun will rise and fall on the,\n"),
    ]
    assert build_line_pairs(SONNET, {3: [TEN, TEN]}) == []


def test_each_tie_kind_selects_its_own_lines():
    def get_tied_lines(lines, ties):
        return [
            row.rejected.strip() for _, row in build_line_pairs(SONNET, {3: lines}, ties) if row.tie
        ]

    assert get_tied_lines([TEN, TRUNCATED, NINE], "correct") == [NINE]
    assert get_tied_lines([UNPUNCTUATED, NINE], "disagree") in ([UNPUNCTUATED], [NINE])
    assert (
        get_tied_lines([TEN, TRUNCATED], "correct") == get_tied_lines([TEN, NINE], "disagree") == []
    )
    mixed = build_line_pairs(SONNET, dict.fromkeys([3, 4, 5], [NINE, UNPUNCTUATED]))
    assert {kind for kind, row in mixed if row.tie} == {"correct", "disagree", "closest"}
