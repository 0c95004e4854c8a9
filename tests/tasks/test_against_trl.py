"""Loss values and gradients against TRL's own code."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from helpers import Pairs
from torch.testing import assert_close
from trl import DPOTrainer, KTOTrainer
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

from tasks.losses import LOSSES, Answers

BETA, PAIRS, WIDTH = 0.3, 3, 5
LENGTHS = torch.tensor([2, 5, 3, 4, 1, 5, 3, 3, 2])  # three chosen, rejected and mismatched
MASK = torch.arange(WIDTH) < LENGTHS[:, None]


class Stand(SimpleNamespace):
    """Stands in for a trainer, so that both sides get the very same log-probabilities."""

    def __init__(self, **settings):
        accelerator = SimpleNamespace(
            device=torch.device("cpu"), gather=lambda x: x, gather_for_metrics=lambda x: x
        )
        super().__init__(beta=BETA, accelerator=accelerator, **settings)


@pytest.fixture
def scores():
    generator = torch.Generator().manual_seed(0)
    token_logps = (-3 * torch.rand(3 * PAIRS, WIDTH, generator=generator)).requires_grad_()
    reference = -2.0 * LENGTHS + torch.randn(3 * PAIRS, generator=generator)
    return token_logps, reference


def assert_matches(name, expected, scores, **settings):
    token_logps, reference = scores
    chosen, rejected, mismatched = (
        Answers(logp, its_reference, tokens.float(), tokens.float().mean())
        for logp, its_reference, tokens in zip(
            *(item.chunk(3) for item in ((token_logps * MASK).sum(dim=1), reference, LENGTHS)),
            strict=True,
        )
    )
    pairs = Pairs(
        chosen,
        chosen,
        rejected,
        mismatched,
        torch.zeros(PAIRS, dtype=torch.bool),
        torch.ones(PAIRS),
    )
    actual = LOSSES[name].function(pairs, **settings).mean()
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(item, token_logps) for item in (actual, expected)))


def call_compute_loss(trainer_class, scores, inputs, **settings):
    token_logps = (scores[0] * MASK)[: 2 * PAIRS]
    unused = torch.zeros_like(token_logps)

    class Outputs:
        log_probs, is_top1 = token_logps, unused.bool()

        def __getattr__(self, name):  # entropies and the like, which are only logged
            return unused

    stand = Stand(
        model=SimpleNamespace(training=False),
        precompute_ref_logps=True,
        aux_loss_enabled=False,
        _metrics={"eval": defaultdict(list)},
        _total_train_tokens=0,
        **settings,
    )
    completion = torch.cat([torch.zeros(2 * PAIRS, 1), MASK[: 2 * PAIRS]], dim=1).long()
    inputs |= {"input_ids": completion, "attention_mask": completion, "completion_mask": completion}
    return trainer_class._compute_loss(stand, lambda **_: Outputs(), inputs, False)


@pytest.mark.parametrize(("name", "kind"), [("dpo", "sigmoid"), ("ipo", "ipo")])
def test_dpo_and_ipo(scores, name, kind):
    chosen, rejected, _ = scores[1].chunk(3)
    expected = call_compute_loss(
        DPOTrainer,
        scores,
        {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected},
        ld_alpha=None,
        f_divergence_type="reverse_kl",
        loss_types=[kind],
        loss_weights=[1.0],
        use_weighting=False,
    )
    assert_matches(name, expected, scores, beta=BETA)


def test_kto(scores):
    token_logps, reference = scores
    mismatched = (token_logps * MASK)[2 * PAIRS :].sum(dim=1)
    assert (mismatched - reference[2 * PAIRS :]).mean() > 0  # or z would be clamped away
    expected = call_compute_loss(
        KTOTrainer,
        scores,
        {
            "label": torch.arange(2 * PAIRS) < PAIRS,
            "ref_logps": reference[: 2 * PAIRS],
            "ref_KL_logps": reference[2 * PAIRS :],
        },
        _compute_kl_logps=lambda *_: mismatched,
        calculate_KL=True,
        loss_type="kto",
        desirable_weight=1.0,
        undesirable_weight=1.0,
    )
    assert_matches("kto", expected, scores, beta=BETA)


def compute_sums_means_and_nll(scores):
    sums = (scores[0] * MASK).sum(dim=1)
    return sums.chunk(3)[:2], (sums / LENGTHS).chunk(3)[:2], -scores[0][:PAIRS][MASK[:PAIRS]].mean()


def compute_trl_cpo_loss(kind, logps):
    stand = Stand(loss_type=kind, alpha=0.0, label_smoothing=0.0, simpo_gamma=0.7)
    return CPOTrainer.cpo_loss(stand, *logps)[0].mean()


def test_cpo(scores):
    sums, _, nll = compute_sums_means_and_nll(scores)
    assert_matches("cpo", compute_trl_cpo_loss("sigmoid", sums) + nll, scores, beta=BETA)


def test_slic(scores):
    sums, _, nll = compute_sums_means_and_nll(scores)
    # TRL's hinge, max(0, 1 - βx), is β·max(0, δ - x) at δ = 1/β.
    assert_matches("slic", compute_trl_cpo_loss("hinge", sums) / BETA + nll, scores, delta=1 / BETA)


def test_simpo(scores):
    means = compute_sums_means_and_nll(scores)[1]
    assert_matches("simpo", compute_trl_cpo_loss("simpo", means), scores, beta=BETA, gamma=0.7)


def test_orpo(scores):
    _, means, nll = compute_sums_means_and_nll(scores)
    odds_term = ORPOTrainer.odds_ratio_loss(Stand(), *means)[0].mean()
    assert_matches("orpo", nll - odds_term, scores, beta=BETA)
