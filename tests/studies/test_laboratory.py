import json
import math
from itertools import product

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from data import InputError
from studies import exact
from studies.lab import couplets, laboratory, policies, rlhf
from studies.lab.couplets import ANSWER_INDICES, ANSWERS, END, HELD_OUT, PROMPTS, encode
from studies.lab.evaluation import PolicyEvaluator
from studies.lab.pairs import JUDGE_SCALE, DataConfig, judge_samples, make_pairs
from studies.lab.training import ExperimentConfig, iterate_training_batches, run_experiment
from tasks.generation.ranking import Sample
from tasks.losses import LOSSES, davidson, rao_kupper

SMALL = DataConfig(groups=128)
# Two prompts with four answers each. Two answers of the first have the same reward.
REFERENCE = torch.tensor([[0.1, 0.2, 0.3, 0.4], [0.6, 0.2, 0.15, 0.05]], dtype=torch.float64).log()
REWARDS = torch.tensor([[0.9, 0.4, 0.4, 0.1], [0.0, 0.3, 0.5, 1.0]], dtype=torch.float64)


def test_the_reward_of_a_couplet():
    assert couplets.reward("sea light day", "light away") == pytest.approx((1 + 1 + 4 / 5) / 3)
    assert couplets.reward("sea light day", "day") == pytest.approx((0 + 1 / 3 + 3 / 4) / 3)


@torch.no_grad()
def test_the_prefix_tree_agrees_with_one_plain_row_for_each_answer(lab):
    model, prompt = lab.reference_model, HELD_OUT[3]
    texts = torch.tensor([[*encode(f"{PROMPTS[prompt]} {a}"), *[END] * 4][:7] for a in ANSWERS])
    steps = model.logits(model(texts)).double().log_softmax(dim=-1).tolist()
    brute_force = [
        sum(row[2 + step][text[3 + step]] for step in range(min(len(answer.split()) + 1, 4)))
        for row, text, answer in zip(steps, texts.tolist(), ANSWERS, strict=True)
    ]
    assert lab.reference[prompt].tolist() == pytest.approx(brute_force, abs=1e-4)
    assert rlhf.compute_answer_logps(model, texts).tolist() == pytest.approx(brute_force, abs=1e-4)
    assert lab.reference.exp().sum(dim=-1).tolist() == pytest.approx([1] * len(PROMPTS))


def test_the_policy_gradient_samples_from_the_policy(lab):
    torch.manual_seed(0)
    texts = rlhf.sample_answers(lab.reference_model, torch.tensor([encode(PROMPTS[5])] * 2000))
    words = (texts[:, 3:] != END).sum(dim=1).double().mean().item()
    assert words == pytest.approx(
        policies.compute_expectation(lab.reference[5], couplets.LENGTHS), abs=0.1
    )


def test_the_trainers_scorer_agrees_with_the_reference_scores(lab):
    batch = next(iterate_training_batches(lab, ExperimentConfig("kto", data=SMALL), 0))
    scores = torch.cat(lab.create_policy_scorer().score(batch))
    assert torch.allclose(scores, torch.cat([example.reference for example in batch]), atol=1e-4)


def test_reward_and_kl_agree_with_plain_sums(lab):
    policy = policies.compute_optimal_policy(lab.reference, lab.rewards, 0.3)[:2]
    terms = [
        (math.exp(logp), logp - start, couplets.reward(PROMPTS[prompt], answer))
        for prompt in range(2)
        for logp, start, answer in zip(
            policy[prompt].tolist(), lab.reference[prompt].tolist(), ANSWERS, strict=True
        )
    ]
    assert policies.compute_kl(policy, lab.reference[:2]) == pytest.approx(
        sum(p * r for p, r, _ in terms) / 2
    )
    assert policies.compute_expectation(policy, lab.rewards[:2]) == pytest.approx(
        sum(p * r for p, _, r in terms) / 2
    )


@pytest.mark.parametrize("budget", [0.01, 0.3, 1.5])
def test_the_frontier_is_what_a_general_optimiser_finds(budget):
    def to_policy(logits):
        return torch.tensor(logits).view(2, 4).log_softmax(dim=-1)

    actual = minimize(
        lambda logits: -policies.compute_expectation(to_policy(logits), REWARDS),
        (REFERENCE + 0.1 * REWARDS).flatten().numpy(),
        constraints={
            "type": "ineq",
            "fun": lambda x: budget - policies.compute_kl(to_policy(x), REFERENCE),
        },
        tol=1e-10,
    )
    assert policies.compute_optimal_reward(REFERENCE, REWARDS, budget) == pytest.approx(
        -actual.fun, abs=1e-4
    )


def test_the_frontier_runs_from_the_reference_to_the_best_answers():
    ends = policies.compute_optimal_reward(REFERENCE, REWARDS, [0, 10])
    assert ends == pytest.approx([policies.compute_expectation(REFERENCE, REWARDS), 0.95], abs=1e-3)


def test_best_of_n_agrees_with_enumerating_all_samples():
    brute_force = torch.zeros_like(REFERENCE)
    for prompt, sampled_indices in product(range(2), product(range(4), repeat=3)):
        best = max(sampled_indices, key=REWARDS[prompt].__getitem__)
        brute_force[prompt, best] += REFERENCE[prompt, list(sampled_indices)].sum().exp()
    assert torch.allclose(
        policies.compute_best_of_n_policy(REFERENCE, REWARDS, 3).exp(), brute_force
    )


def test_every_loss_raises_the_reward_and_no_run_exceeds_the_frontier(lab):
    experiments = [ExperimentConfig(name, data=SMALL, steps=6) for name in LOSSES]
    experiments.append(ExperimentConfig("dpo", data=SMALL, steps=12, policy_gradient=True))
    curves = [run_experiment(lab, experiment, 0) for experiment in experiments]
    kls = [curve[-1]["kl"] for curve in curves]
    bounds = policies.compute_optimal_reward(lab.reference[HELD_OUT], lab.rewards[HELD_OUT], kls)
    for experiment, (start, end), bound in zip(experiments, curves, bounds, strict=True):
        assert start["reward"] < end["reward"] <= bound, experiment


def test_every_loss_gets_the_same_pairs_in_the_same_order(lab):
    def get_first_batch(loss):
        batch = next(iterate_training_batches(lab, ExperimentConfig(loss, data=SMALL), 0))
        return [
            (e.prompt, e.answers[e.pairs[0].chosen], e.answers[e.pairs[0].rejected]) for e in batch
        ]

    assert get_first_batch("dpo") == get_first_batch("tpo") == get_first_batch("dpo-rk")


def test_a_setting_of_the_data_changes_one_thing(lab):
    def list_pairs(**settings):
        return [
            p for group in make_pairs(lab, DataConfig(128, **settings), 0, False) for p in group
        ]

    usual, equal_gold = list_pairs(), list_pairs(gold="as good as chosen")
    assert list_pairs(tied_groups=0) == [pair for pair in usual if not pair.tie] != usual
    assert [pair[:3] for pair in equal_gold] == [pair[:3] for pair in usual]
    for pair in (pair for pair in equal_gold if not pair.tie):
        gold, chosen = (couplets.reward(pair.prompt, text) for text in (pair.gold, pair.chosen))
        assert gold == pytest.approx(chosen)
    assert sum(pair.gold != pair.chosen for pair in equal_gold if not pair.tie) > 100
    assert not {pair.prompt for pair in usual} & {PROMPTS[index] for index in HELD_OUT}


@pytest.mark.parametrize(
    ("judge", "model", "nu", "scale"),
    [("Rao-Kupper", rao_kupper, 3, 1), ("Bradley-Terry", davidson, 1, 2)],
)
def test_a_noisy_judge_follows_its_tie_model(judge, model, nu, scale):
    rng, samples = np.random.default_rng(0), [Sample("day", 0.6), Sample("sea", 0.5)]
    pairs = [judge_samples("", samples, DataConfig(judge=judge), rng)[0] for _ in range(4000)]
    win, tie = model(torch.tensor(scale * JUDGE_SCALE * 0.1), nu)
    wins = np.mean([pair.chosen == "day" and not pair.tie for pair in pairs])
    assert wins == pytest.approx(win.exp().item(), abs=0.03)
    assert np.mean([pair.tie for pair in pairs]) == pytest.approx(tie.exp().item(), abs=0.03)


def test_probability_that_moves_to_the_best_answers_is_counted_there(lab):
    evaluator = PolicyEvaluator(
        lab, ExperimentConfig("dpo").create_options(0), SMALL, on_training_pairs=True
    )
    metrics = evaluator.evaluate(
        policies.compute_optimal_policy(evaluator.reference, evaluator.rewards, 1e-3)
    )
    assert metrics["gains_better"] == pytest.approx(1) and metrics["gains_worse"] == 0
    assert metrics["chosen_fell"] > 0.5 and metrics["reference_better"] < 0.5


def test_another_reward_gets_another_directory(lab):
    changed = lab.rewards.clone()
    changed[0, ANSWER_INDICES["day"]] += 0.1
    assert laboratory.compute_fingerprint(lab.rewards) in lab.directory.path.name
    assert laboratory.compute_fingerprint(changed) not in lab.directory.path.name


def test_the_command_ends_with_one_json_line(lab_out, capsys):
    exact.main(["--loss", "dpo", "--beta", "0.5", "--steps", "4", "--out", str(lab_out)])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert list(result) == ["start_reward", "reward", "kl", "optimal_reward"]
    assert result["start_reward"] < result["reward"] < result["optimal_reward"] and result["kl"] > 0


@pytest.mark.parametrize("arguments", ["--loss ce --beta 1", "--loss x", "--beta 0", "--steps 0"])
def test_bad_options_are_refused_before_anything_is_written(arguments, tmp_path):
    with pytest.raises(InputError, match=arguments.split()[-2]):
        exact.main([*arguments.split(), "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())
