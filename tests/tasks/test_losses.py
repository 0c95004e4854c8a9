"""The losses against their probability models, worked out separately in float64."""

import math

import pytest
import torch
from helpers import Pairs
from torch.testing import assert_close

from tasks.losses import LOSSES, Answers, davidson, rao_kupper

MARGINS = torch.linspace(-6, 6, 25, dtype=torch.float64)


def create_pairs(d, tie=False):
    """One-token answers whose margin is `d` at β = 1."""

    def answers(logp):
        return Answers(logp, torch.zeros_like(d), torch.ones_like(d), 1.0)

    chosen, rejected = answers(d.clamp(max=0) - 1), answers(d.clamp(max=0) - 1 - d)
    return Pairs(chosen, chosen, rejected, rejected, torch.full(d.shape, tie), torch.ones_like(d))


def loss(name, d, tie=False, **settings):
    return LOSSES[name].function(create_pairs(d, tie), beta=1.0, **settings)


def compute_outcome_probabilities(name, d, nu):
    """Win, lose and tie from the two answers' strengths, as the models were first written."""
    first, second = d.exp(), torch.ones_like(d)
    if name == "dpo-rk":
        win, lose = first / (first + nu * second), second / (second + nu * first)
        return win, lose, 1 - win - lose
    total = first + second + 2 * nu * (first * second).sqrt()
    return first / total, second / total, 1 - (first + second) / total


@pytest.mark.parametrize(
    ("name", "nu"), [("dpo-rk", 3), ("dpo-rk", 1.3), ("dpo-d", 1), ("dpo-d", 0.2)]
)
def test_tie_losses_and_gradients_match_their_probability_models(name, nu):
    d = MARGINS.clone().requires_grad_()
    actual = [loss(name, d, nu=nu), loss(name, -d, nu=nu), loss(name, d, tie=True, nu=nu)]
    assert_close(sum((-item).exp() for item in actual), torch.ones_like(d))
    for our, probability in zip(actual, compute_outcome_probabilities(name, d, nu), strict=True):
        expected = -probability.log()
        assert_close(our, expected)
        assert_close(
            *(torch.autograd.grad(item.sum(), d, retain_graph=True) for item in (our, expected))
        )


@pytest.mark.parametrize("name", ["dpo-rk", "dpo-d"])
def test_a_ties_loss_is_even_and_flat_at_zero(name):
    assert_close(loss(name, MARGINS, tie=True), loss(name, -MARGINS, tie=True))
    zero = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(loss(name, zero, tie=True), zero)[0].item() == pytest.approx(0)


@pytest.mark.parametrize(
    ("name", "tie", "odds"),
    [
        ("dpo", False, 2),
        ("dpo-rk", False, 4),
        ("dpo-d", False, 4),
        ("dpo-rk", True, 2),
        ("dpo-d", True, 2),
    ],
)
def test_values_at_zero_margin(name, tie, odds):
    assert loss(name, torch.zeros(1), tie).item() == pytest.approx(math.log(odds))


@pytest.mark.parametrize(("name", "nu"), [("dpo-rk", 1 + 1e-10), ("dpo-d", 1e-10)])
def test_without_room_for_ties_they_are_dpo(name, nu):
    assert_close(loss(name, MARGINS, nu=nu), loss("dpo", MARGINS))


@pytest.mark.parametrize(
    ("model", "nu", "edge"), [(rao_kupper, 3, math.log(7 / 3)), (davidson, 1, 2 * math.log(2))]
)
def test_where_a_tie_is_the_likeliest_outcome(model, nu, edge):
    win, tie = model(torch.tensor([edge - 1e-3, edge + 1e-3]), nu)
    assert (tie > win).tolist() == [True, False]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("tie", [False, True])
def test_finite_at_enormous_margins(name, tie):
    d = torch.tensor([-1e4, 1e4], requires_grad=True)
    settings = {"beta": 1.0} if "beta" in LOSSES[name].defaults else {}
    values = LOSSES[name].function(create_pairs(d, tie), **settings)
    assert values.isfinite().all() and torch.autograd.grad(values.sum(), d)[0].isfinite().all()


def test_orpo_is_finite_for_a_certain_classifier():
    logp = torch.tensor([0.0, -200.0], requires_grad=True)
    chosen, rejected = (Answers(item, item, torch.ones(1), 1.0) for item in logp.split(1))
    value = LOSSES["orpo"].function(
        Pairs(chosen, chosen, rejected, rejected, torch.tensor([False]), torch.ones(1))
    )
    assert value.isfinite() and torch.autograd.grad(value, logp)[0].isfinite().all()


def test_tpo_with_gold_as_chosen_is_cpo():
    assert_close(loss("tpo", MARGINS, alpha=1.0), loss("cpo", MARGINS))


def test_gold_and_length_terms_by_hand():
    gold, chosen, rejected = (
        Answers(torch.tensor([s]), torch.zeros(1), torch.tensor([n]), n)
        for s, n in [(-6.0, 3.0), (-4.0, 4.0), (-10.0, 2.0)]
    )
    pairs = Pairs(gold, chosen, rejected, rejected, torch.tensor([False]), torch.ones(1))
    expected = {
        "tpo": ({"beta": 0.5, "alpha": 0.25}, math.log1p(math.exp(-3)) + 0.5),
        "tpo-l": ({"beta": 0.5, "gamma": 3, "alpha": 0.25}, math.log1p(math.exp(1)) + 0.5),
        "slic": ({"delta": 8, "alpha": 0.25}, 2 + 0.25),
    }
    for name, (settings, value) in expected.items():
        assert LOSSES[name].function(pairs, **settings).item() == pytest.approx(value)
