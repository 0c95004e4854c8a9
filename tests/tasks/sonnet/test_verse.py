"""Pronunciation, the form metrics, the constraints and the constrained beam search."""

import math

import pytest
import torch
from sacrebleu.metrics import CHRF

from data import InputError
from data.poems import read_poems
from data.sources import SONNETS
from gpt2 import GPT2, Runtime, Tokenizer
from tasks.sonnet.verse.form import compute_form_metrics, compute_subject_score, measure_form
from tasks.sonnet.verse.lexicon import Lexicon
from tasks.sonnet.verse.line_search import LineSearch
from tasks.sonnet.verse.overlap import ExpectedOverlap, estimate_ngram_probabilities
from tasks.sonnet.verse.pronunciation import (
    count_syllables,
    get_rhyme_sounds,
    guess_rhyme_sounds,
    is_rhyme,
)
from tasks.sonnet.verse.rules import LineConstraints
from tasks.sonnet.verse.search import ConstrainedBeamSearch, select_minimum_bayes_risk

POEMS = read_poems(SONNETS["train"])
TEXTS = [poem.text for poem in POEMS]


@pytest.fixture(scope="module")
def lexicon(tokenizer):
    return Lexicon(tokenizer, TEXTS)


def test_shakespeare_keeps_to_his_subject_and_swapped_endings_do_not():
    assert compute_subject_score(TEXTS[:40]) > 0.7
    swapped = [poem.opening + POEMS[index + 60].ending for index, poem in enumerate(POEMS[:40])]
    assert 0.35 < compute_subject_score(swapped) < 0.6


def test_subject_is_the_share_of_other_openings_that_the_own_one_beats():
    def create_poem(opening, ending):
        return f"{opening}\n" * 3 + ending

    rose, sea, war = (
        create_poem("rose", "the rose"),
        create_poem("sea", "rose"),
        create_poem("the war", "snow"),
    )
    assert compute_subject_score([rose, sea, war]) == (1 + 0.25 + 0.5) / 3
    assert (
        compute_subject_score([rose, rose, create_poem("sea", "sea")]) == 1
    )  # equal openings count once
    assert (
        compute_subject_score([rose])
        == compute_subject_score([create_poem("the", ""), create_poem("a", "")])
        == 0.5
    )


def test_weak_and_distinct_endings_count_written_lines_only():
    metrics = compute_form_metrics(["of\nof\nof\nall my,\nthe Day;\na day\nby night."], TEXTS)
    assert (metrics["weak_endings"], metrics["distinct_endings"]) == (1 / 4, 3 / 4)
    assert compute_form_metrics([POEMS[0].opening], TEXTS)["weak_endings"] == 0


def test_a_word_of_the_opening_may_be_repeated_once_without_a_penalty(lexicon):
    opening = POEMS[0].lines[:3]  # it has "beauty's", "rose" and "time"

    def get_penalty(lines, word):
        return LineConstraints(lexicon, lines).evaluate_text(f"Now {word}", is_finished=True)[0]

    assert get_penalty(opening, "rose") == get_penalty(opening, "snow") == 0
    assert get_penalty([*opening, "A rose for you"], "rose") > 0
    assert get_penalty([*opening, "They mourned"], "mourn") > 0


def test_the_logit_bias_goes_to_unused_words_that_the_opening_makes_likelier(
    model, tokenizer, lexicon
):
    search, opening = ConstrainedBeamSearch(model, tokenizer, lexicon), POEMS[0].lines[:3]
    with torch.no_grad():
        logit_bias = search.compute_subject_bias(opening)
        pmi = search.compute_probe_logps(opening) - search.baseline_logps
    assert logit_bias.min() == 0 and (pmi[logit_bias > 0] > 0).all()
    assert logit_bias[tokenizer.encode(" the and,\n")].sum() == 0
    best = int(logit_bias.argmax())
    word = tokenizer.decode([best])
    assert LineConstraints(lexicon, opening).clear_bias_of_used_words(logit_bias)[best] > 0
    assert (
        LineConstraints(lexicon, [*opening, word]).clear_bias_of_used_words(logit_bias)[best] == 0
    )


def test_a_poem_depends_on_its_opening_and_the_seed_alone(model, tokenizer, lexicon):
    first, second, third = ("\n".join(poem.lines[:12]) for poem in POEMS[:3])
    generate_sonnets = ConstrainedBeamSearch(model, tokenizer, lexicon).generate_sonnets
    (alone,) = generate_sonnets([first], 4, seed=0)
    assert generate_sonnets([second, first, third, first], 4, seed=0)[1::2] == [alone, alone]
    assert generate_sonnets([first], 4, seed=1) != [alone]


def test_rhymes_and_syllables_follow_the_dictionary():
    for first, second in [("day", "away"), ("deceiv'd", "believed"), ("pleasure", "treasure")]:
        assert is_rhyme(first, second)
    for first, second in [("day", "day"), ("day", "date"), ("zzyx", "day")]:
        assert not is_rhyme(first, second)
    assert count_syllables("Shall I compare thee to a summer’s day?") == 10
    assert guess_rhyme_sounds("snorflight") == get_rhyme_sounds("light")


def test_shakespeare_has_the_form_and_a_repeated_line_does_not():
    metrics = compute_form_metrics(TEXTS, TEXTS[:1])
    assert 0.74 < metrics["rhyme"] < 0.82 and metrics["metre"] > 0.96
    assert metrics["fourteen_lines"] == 129 / 131 and 0 < metrics["copied_lines"] < 0.01
    repeated = measure_form(POEMS[0].opening + "my earth, my dost\n" * 20)
    assert repeated[:3] == (0, 0, 0) and repeated.distinct_triples < 0.3


def test_constraints_prefer_iambs_and_forbid_repeated_trigrams_and_non_words(lexicon):
    constraints = LineConstraints(lexicon, POEMS[0].lines[:3])

    def get_penalty(text, is_finished=False):
        return constraints.evaluate_text(text, is_finished)[0]

    assert get_penalty("Now winter comes", True) < get_penalty("Now cold winter comes", True)
    assert get_penalty("And fairest creatures we", True) == math.inf
    assert get_penalty("And blorf") < get_penalty("And blorf it") == math.inf


def test_expected_overlap_is_the_mean_of_the_matches_that_chrf_counts():
    endings = ["sweet love\nremembered", "such sweet wealth", "my love"]
    probabilities = estimate_ngram_probabilities([POEMS[0].opening + text for text in endings])
    statistics = CHRF()._extract_corpus_statistics(["sweet love so sweet"] * 3, [endings])
    expected = sum(sum(counts[2::3]) for counts in statistics) / (len(endings) * 6)

    def compute_gain(previous_text, token_text, line=""):
        return ExpectedOverlap(previous_text, probabilities).compute_gain(line, token_text)

    text = "sweetlovesosweet"
    actual = sum(compute_gain(text[:index], text[index]) for index in range(len(text)))
    assert actual == pytest.approx(expected)
    first_gain = compute_gain("", "love")
    assert compute_gain("", "lo") + compute_gain("", " ve", "l o") == pytest.approx(first_gain)
    assert compute_gain("love", "love") < first_gain / 2


def test_minimum_bayes_risk_selects_the_consensus():
    poems = ["xyz qqq", "sweet love", "sweet love so", "love so"]
    assert select_minimum_bayes_risk(poems) == "sweet love so"


@pytest.fixture
def word_model(model, lexicon, monkeypatch):
    """The tiny model, biased towards whole words. With random subwords, most lines never finish."""
    bias = torch.zeros(len(lexicon.token_texts))
    bias[lexicon.end_word_ids] = 5
    bias[[lexicon.token_texts.index(word) for word in ("And", "But", "The", "When")]] = 6
    compute_logits = model.logits
    monkeypatch.setattr(model, "logits", lambda hidden: compute_logits(hidden) + bias)
    return model


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_search_fills_the_poem_with_metrical_lines(word_model, tokenizer, lexicon, precision):
    search = ConstrainedBeamSearch(word_model, tokenizer, lexicon)
    with torch.autocast("cpu", enabled=precision == "bf16"):
        (poem,) = search.generate_sonnets(["\n".join(POEMS[0].lines[:11])], 8, seed=0)
    syllable_counts = [count_syllables(line) for line in poem.splitlines()[11:]]
    assert len(syllable_counts) == 3 and set(syllable_counts) <= {9, 10, 11}
    assert poem[-1] in ".?!"


@torch.no_grad()
def test_each_line_is_conditioned_on_the_poem_so_far(word_model, tokenizer, lexicon, monkeypatch):
    first_step_logps = []
    step = LineSearch.step

    def record_and_step(search, candidates):
        if not search.beam[0].text:
            first_step_logps.append(candidates.terminator_logps[0])
        step(search, candidates)

    monkeypatch.setattr(LineSearch, "step", record_and_step)
    search = ConstrainedBeamSearch(word_model, tokenizer, lexicon)
    (poem,) = search.generate_sonnets(["\n".join(POEMS[0].lines[:12])], 4, seed=0)
    for line_count, actual in zip((12, 13), first_step_logps, strict=True):
        ids = tokenizer.encode("\n".join(poem.splitlines()[:line_count]) + "\n")
        logps = word_model.logits(word_model(torch.tensor([ids])))[0, -1].log_softmax(dim=0)
        assert actual == pytest.approx(logps[lexicon.terminator_ids].numpy(), abs=1e-4)


def test_only_unfinished_lines_are_reported(word_model, tokenizer, lexicon, monkeypatch, capsys):
    search = ConstrainedBeamSearch(word_model, tokenizer, lexicon)
    openings = ["\n".join(POEMS[0].lines[:11])]
    search.generate_sonnets(openings, 8, seed=0)
    assert "could not finish" not in capsys.readouterr().err
    monkeypatch.setattr(LineConstraints, "evaluate_text", lambda *_: (math.inf, 0))
    (poem,) = search.generate_sonnets(openings, 8, seed=0)
    assert poem.splitlines()[11:] == ["..."] * 3
    assert "could not finish 3 of 3 lines" in capsys.readouterr().err


def test_an_opening_that_leaves_too_little_context_is_refused(model, tokenizer, lexicon):
    search = ConstrainedBeamSearch(model, tokenizer, lexicon)
    with pytest.raises(InputError, match="context is 512 tokens"):
        search.generate_sonnets(["my love " * 200], 2, seed=0)


def test_the_real_model_keeps_the_form_after_an_unknown_last_word():
    model = GPT2.from_pretrained("gpt2")
    tokenizer = Tokenizer.from_pretrained("gpt2")
    first, _, third = POEMS[17].lines[:3]
    opening = f"{first}\nThou art more lovely than a snorflight,\n{third}\n"
    search = ConstrainedBeamSearch(model, tokenizer, Lexicon(tokenizer, TEXTS))
    with Runtime.choose("cpu", "fp32").decoding(model):
        (poem,) = search.generate_sonnets([opening], 4, seed=0)
    form = measure_form(poem)
    assert form.passes_form_test and form.metre == 1 and form.rhyme >= 0.5
