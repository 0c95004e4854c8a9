"""From preferences to the token ids that are trained."""

import pytest

from data.preferences import Preference
from data.read_log import ReadLog
from tasks.generation.tokenization import PreferenceTokenizer, describe_example
from tasks.losses import LOSSES


@pytest.fixture
def build_examples(tokenizer):
    def build(groups, loss="dpo", read_log=None):
        encoder = PreferenceTokenizer(tokenizer, context=512)
        encoded = encoder.encode_pairs(groups, read_log or ReadLog())
        return encoder.build_examples(encoded, LOSSES[loss].reads)

    return build


def test_prompt_and_distinct_answers_are_encoded_separately(build_examples, tokenizer):
    rows = [Preference("my lo", "ve is", "st"), Preference("my lo", "ve is", "rd")]
    (example,) = build_examples([rows])
    assert example.prompt == tokenizer.encode("my lo")
    assert [tokenizer.decode(ids) for ids in example.answers] == [
        f"{text}<|endoftext|>" for text in ("ve is", "st", "rd")
    ]


def test_saved_ids_are_trained_unless_the_text_was_edited(build_examples, tokenizer):
    by_letter = [token for letter in " love" for token in tokenizer.encode(letter)]
    assert by_letter != tokenizer.encode(" love")
    answer_ids = {" love": by_letter, " edited": by_letter}
    read_log = ReadLog()
    row = Preference("My", " love", " edited", answer_ids=answer_ids)
    (example,) = build_examples([[row]], read_log=read_log)
    assert example.answers == [by_letter, tokenizer.encode_answer(" edited")]
    assert "Encoded 1 answer again" in read_log.lines[0]


def test_ids_of_a_larger_vocabulary_are_encoded_again(build_examples, tokenizer):
    row = Preference("My", " love", " hate", answer_ids={" love": [50_000]})
    (example,) = build_examples([[row]])
    assert example.answers[0] == tokenizer.encode_answer(" love")


@pytest.mark.parametrize(
    ("chosen", "expected"), [("aaabbb", "bbbaaa"), ("abc", "bca"), ("abba", "baab"), ("aa", "aa")]
)
def test_kto_mismatched_answer_is_the_next_different_one(
    build_examples, tokenizer, chosen, expected
):
    groups = [[Preference(f"Q{index}", answer, "z")] for index, answer in enumerate(chosen)]
    mismatched = [
        tokenizer.decode_answer(example.answers[example.pairs[0].mismatched])
        for example in build_examples(groups, "kto")
    ]
    assert "".join(mismatched) == expected


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("ce", "'c<|endoftext|>'"),
        ("dpo", "'a<|endoftext|>' over 'b<|endoftext|>'"),
        ("tpo", "'a<|endoftext|>' over 'b<|endoftext|>', with gold 'c<|endoftext|>'"),
    ],
)
def test_description_shows_the_answers_that_the_loss_reads(
    build_examples, tokenizer, loss, expected
):
    (example,) = build_examples([[Preference("Q:", "a", "b", gold="c")]], loss)
    assert describe_example(example, tokenizer) == f"The model sees: 'Q:' -> {expected}"
