"""The metrics that every task reports about preferences, and those shared by tasks that write."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from sacrebleu.metrics import CHRF
from torch import Tensor

from tasks.batches import Example, PairTable
from tasks.losses import Loss, Pairs, rao_kupper

DEFAULT_NU = 3.0  # of Rao and Kupper's model, for a loss that registers no tie model


def compute_rewards(
    pairs: Pairs, loss: Loss, hyperparameters: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """Return the chosen and the rejected answers' rewards (pairs,), as `loss` defines them."""
    beta = hyperparameters.get("beta", 1.0)
    return beta * getattr(pairs.chosen, loss.reward), beta * getattr(pairs.rejected, loss.reward)


def compute_reward_metrics(
    pairs: Pairs, loss: Loss, hyperparameters: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Return one value for each pair, under TRL's names."""
    if "chosen" not in loss.reads or "rejected" not in loss.reads:
        return {}
    chosen, rejected = compute_rewards(pairs, loss, hyperparameters)
    metrics = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
        "logps/chosen": pairs.chosen.logp,
        "logps/rejected": pairs.rejected.logp,
    }
    if loss.ties:
        is_correct = is_outcome_correct(chosen - rejected, pairs.tie, loss, hyperparameters)
        metrics["rewards/three_way_accuracies"] = is_correct
    return metrics


def is_outcome_correct(
    margin: Tensor, is_tie: Tensor, loss: Loss, hyperparameters: Mapping[str, Any]
) -> Tensor:
    """Return, for each reward `margin`, whether the likeliest of win, tie and lose was observed."""
    if loss.tie_model:
        parameters = [hyperparameters[name] for name in loss.tie_keywords]
        decided_logp, tie_logp = loss.tie_model(margin.abs(), *parameters)
    else:
        decided_logp, tie_logp = rao_kupper(margin.abs(), DEFAULT_NU)
    predicts_tie = tie_logp > decided_logp
    return torch.where(is_tie, predicts_tie, ~predicts_tie & (margin > 0))


def compute_held_out_metrics(
    examples: Sequence[Example],
    logps: Sequence[Tensor],
    loss: Loss,
    hyperparameters: Mapping[str, Any],
) -> dict[str, float]:
    """Return how well the reward of `loss` ranks the pairs of `examples`, scored as `logps`."""
    pairs = PairTable.of(examples).scored(torch.cat(list(logps)))
    chosen, rejected = compute_rewards(pairs, loss, hyperparameters)
    margin = chosen - rejected
    metrics = {"three_way_accuracy": is_outcome_correct(margin, pairs.tie, loss, hyperparameters)}
    if not pairs.tie.all():
        metrics["reward_accuracy"] = margin[~pairs.tie] > 0
    return {name: values.float().mean().item() for name, values in metrics.items()}


def list_ngrams(words: Sequence[str], size: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(size)), strict=False))


def compute_distinct_ngram_ratio(texts: Sequence[Sequence[str]], size: int) -> float:
    """Return the share of distinct n-grams among those of all `texts`, each a list of words."""
    all_ngrams = [ngram for words in texts for ngram in list_ngrams(words, size)]
    return len(set(all_ngrams)) / max(1, len(all_ngrams))


def compute_chrf(hypotheses: Sequence[str], references: Sequence[str]) -> float:
    # sacrebleu takes several *sets* of references, each as long as the hypotheses.
    return CHRF().corpus_score(hypotheses, [references]).score
