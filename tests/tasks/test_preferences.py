"""Which pairs a loss gets, what it may read, and its metrics."""

from collections import namedtuple

import pytest
import torch
from helpers import read_run_metrics

from data import InputError
from data.preferences import Preference
from data.read_log import ReadLog
from tasks import losses, preferences
from tasks.batches import Example, Pair, PairTable
from tasks.losses import LOSSES
from tasks.metrics import compute_held_out_metrics, compute_reward_metrics
from tasks.options import SentimentOptions, SonnetOptions


@pytest.fixture
def add_loss(monkeypatch):
    monkeypatch.setitem(LOSSES, "custom", None)  # so that it is removed afterwards
    return lambda function, **traits: losses.register("custom", **traits)(function)


def test_label_noise_keeps_gold_and_turns_ties_into_clear_pairs():
    groups = [[Preference(str(n), "a", "b", "gold", tie=n == 0)] for n in range(10)]
    settings = preferences.PairSettings(swap=0.5, ties_as_clear=True)
    noisy = [row for (row,) in preferences.apply_label_noise(groups, settings, seed=0)]
    assert sum(row.chosen == "b" for row in noisy) == 5
    assert {(row.gold, row.tie) for row in noisy} == {("gold", False)}


def test_error_for_no_remaining_pairs_includes_earlier_drops():
    read_log = ReadLog()
    rows = [Preference("Q", "a", ""), Preference("Q", "a", ""), Preference("Q", "a", "a")]
    with pytest.raises(InputError, match=r"identical answers.\nDropped 2 pairs with an empty"):
        preferences.drop_invalid_pairs(rows, read_log)


def test_normalizing_weights_keeps_a_field_added_to_pair():
    ExtendedPair = namedtuple("ExtendedPair", [*Pair._fields, "advantage"])
    pairs = [ExtendedPair(*Pair(tie=tie), advantage=7.0) for tie in (False, True)]
    weighted = preferences.normalize_pair_weights(pairs, tie_weight=0.25)
    assert [(pair.weight, pair.advantage) for pair in weighted] == [(0.8, 7.0), (0.2, 7.0)]


def test_held_out_accuracies_match_known_values():
    margins = [2.0, 0.5, -2.0, -0.5, 2.0]
    ties = [False, False, False, True, True]
    examples = [
        Example([0], [[0], [1]], [Pair(chosen=0, rejected=1, tie=tie)], torch.zeros(2))
        for tie in ties
    ]
    logps = [torch.tensor([margin, 0]) for margin in margins]
    metrics = compute_held_out_metrics(examples, logps, LOSSES["dpo-rk"], {"beta": 1.0, "nu": 3.0})
    assert metrics == pytest.approx({"reward_accuracy": 2 / 3, "three_way_accuracy": 2 / 5})


@pytest.mark.parametrize(
    ("name", "reward"),
    [("dpo", -1), ("tpo", -4), ("cpo", -4), ("tpo-l", -1), ("simpo", -1), ("ipo", -0.25)],
)
def test_logged_reward_follows_the_loss(name, reward):
    example = Example([0], [[1] * 4, [2]], [Pair(0, 0, 1)], torch.tensor([-6.0, 0]))
    pairs = PairTable.of([example]).scored(torch.tensor([-8.0, -1]))
    assert compute_reward_metrics(pairs, LOSSES[name], {"beta": 0.5})["rewards/chosen"] == reward


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda pairs: pairs.gold.nll, "reads the gold answer"),
        (lambda pairs: -pairs.chosen.log_ratio, "reference=True"),
        (lambda pairs: pairs.chosen.nll.mean(), "one value for each pair"),
        (lambda pairs, smoothing=0.1: pairs.chosen.nll, "rename its keyword smoothing"),
    ],
)
def test_invalid_loss_is_refused_when_options_are_created(add_loss, function, message):
    add_loss(function)
    with pytest.raises(InputError, match=message):
        SentimentOptions(loss="custom")


def test_keyword_of_another_loss_is_refused(add_loss):
    add_loss(lambda pairs, epsilon=0.1: pairs.chosen.nll + epsilon)
    with pytest.raises(InputError, match="--epsilon has no effect on --loss dpo"):
        SentimentOptions.parse(["--loss", "dpo", "--epsilon", "1"])


@pytest.mark.parametrize("options", [SentimentOptions, SonnetOptions])
@pytest.mark.parametrize("name", LOSSES)
def test_renamed_loss_gets_the_same_settings(monkeypatch, options, name):
    monkeypatch.setitem(LOSSES, "custom", LOSSES[name])
    assert options(loss="custom").as_json() == options(loss=name).as_json() | {"loss": "custom"}


def test_renamed_dpo_d_trains_without_naming_its_tie_model(add_loss, run, tmp_path):
    add_loss(losses.dpo_d, reference=True, ties=True)
    custom, builtin = (
        run("sentiment", loss=name, out=tmp_path / name) for name in ("custom", "dpo-d")
    )
    assert read_run_metrics(custom)["dev"]["kl"] == read_run_metrics(builtin)["dev"]["kl"] > 0


@pytest.mark.parametrize(("theta", "expected_accuracy"), [(20.0, 1.0), (1.5, 0.0)])
def test_tie_model_is_used_whatever_its_keyword_is_called(add_loss, theta, expected_accuracy):
    def custom(pairs, *, beta=1.0, theta=3.0):
        return losses.dpo_rk(pairs, beta=beta, nu=theta)

    add_loss(custom, reference=True, tie_model=losses.rao_kupper)
    example = Example([0], [[1], [2]], [Pair(chosen=0, rejected=1, tie=True)], torch.zeros(2))
    logps = torch.tensor([0.0, -2.0])  # a tie is likeliest at this margin only for a large ν
    keywords = {"beta": 1.0, "theta": theta}
    metrics = compute_held_out_metrics([example], [logps], LOSSES["custom"], keywords)
    assert metrics == {"three_way_accuracy": expected_accuracy}


def test_tie_model_with_ambiguous_keywords_is_refused(add_loss):
    with pytest.raises(losses.LossError, match=r"takes \['nu'\]"):
        add_loss(lambda pairs, *, theta=3.0, scale=1.0: None, tie_model=losses.rao_kupper)
