"""Pairs, triples and ties from ranked samples."""

import pytest

from tasks.generation.ranking import Sample, rank_samples, select_clear_pair, select_tied_pair

RANKED = rank_samples(
    [
        Sample("c", 0.3, second_reward=9, ids=[3]),
        Sample("a", 0.9, second_reward=1, ids=[1]),
        Sample("d", 0.1, ids=[4]),
        Sample("b", 0.8, second_reward=1, ids=[2]),
        Sample("a", 0.9, second_reward=1, ids=[1]),
    ]
)


def test_clear_pair_prefers_best_to_worst_and_carries_sampled_ids():
    pair = select_clear_pair("", RANKED, as_triple=False)
    assert (pair.chosen, pair.rejected, pair.gold, pair.tie) == ("a", "d", "a", False)
    assert pair.answer_ids == {"a": [1], "d": [4]}


def test_triple_chooses_second_best_sample():
    pair = select_clear_pair("", RANKED, as_triple=True)
    assert (pair.chosen, pair.rejected, pair.gold) == ("b", "d", "a")


def test_equal_rewards_give_no_clear_pair():
    assert select_clear_pair("", [Sample("a", 1), Sample("b", 1)], as_triple=False) is None


@pytest.mark.parametrize(
    ("kind", "success_above", "expected"),
    [("closest", 0.5, "ab"), ("disagree", 0.5, "bc"), ("mixed", 0.5, "bc"), ("correct", 0.0, "ab")],
)
def test_tie_of_each_kind(kind, success_above, expected):
    pair = select_tied_pair("", RANKED, kind, success_above)
    assert (pair.chosen + pair.rejected, pair.gold, pair.tie) == (expected, "a", True)


def test_correct_tie_needs_all_samples_to_succeed():
    assert select_tied_pair("", RANKED, "correct", success_above=0.5) is None
