"""Turn one prompt's samples and their rewards into pairs, triples and ties."""

from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from data.preferences import Preference

TIE_DESCRIPTIONS = {
    "mixed": "two correct samples, or else as for disagree, or else the closest pair",
    "closest": "the pair with the closest rewards",
    "disagree": "a pair that the two rewards rank differently",
    "correct": "the best two samples, where all are correct",
}


class Sample(NamedTuple):
    """One sampled answer with its rewards."""

    answer: str  # the decoded `ids`, with the end token if it was sampled
    reward: float
    second_reward: float = 0.0
    ids: Sequence[int] = ()


def rank_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the distinct answers among `samples`, highest reward first.

    Pairs depend only on this order, so the scale of a reward does not matter.
    """
    distinct_samples = {sample.answer: sample for sample in samples}
    return sorted(distinct_samples.values(), key=lambda sample: -sample.reward)


def select_clear_pair(prompt: str, ranked: Sequence[Sample], as_triple: bool) -> Preference | None:
    """Prefer the best sample to the worst. Return None if all rewards are equal.

    Args:
        prompt: The prompt that the samples answer.
        ranked: The result of `rank_samples`. The best sample is always the gold answer.
        as_triple: Choose the second-best sample instead, if its reward exceeds the worst one's.
    """
    best = ranked[0]
    worst = ranked[-1]
    if best.reward == worst.reward:
        return None
    chosen = ranked[1] if as_triple and ranked[1].reward > worst.reward else best
    return create_preference(prompt, chosen, worst, gold=best, tie=False)


def select_tied_pair(
    prompt: str, ranked: Sequence[Sample], kind: str, success_above: float
) -> Preference | None:
    """Select a tie as in "On Extending Direct Preference Optimization to Accommodate Ties".

    Args:
        prompt: The prompt that the samples answer.
        ranked: The result of `rank_samples`.
        kind: A key of `TIE_DESCRIPTIONS`.
        success_above: A sample whose reward exceeds this is correct.

    Returns:
        The candidate of this kind with the smallest reward difference, or None if there is none.
    """
    best = ranked[0]
    worst = ranked[-1]
    has_clear_pair = best.reward > worst.reward
    are_all_correct = len(ranked) > 1 and worst.reward > success_above
    candidates_by_kind = {
        "correct": [(best, ranked[1])] if are_all_correct else [],
        "disagree": [
            (better, worse)
            for better, worse in combinations(ranked, 2)
            if better.reward > worse.reward and better.second_reward < worse.second_reward
        ],
        "closest": list(pairwise(ranked)) if has_clear_pair else [],
    }
    kinds = list(candidates_by_kind) if kind == "mixed" else [kind]
    for candidate_kind in kinds:
        candidates = candidates_by_kind[candidate_kind]
        if has_clear_pair:  # one pair must not be both clear and tied
            candidates = [pair for pair in candidates if pair != (best, worst)]
        if candidates:
            better, worse = min(candidates, key=lambda pair: pair[0].reward - pair[1].reward)
            return create_preference(prompt, better, worse, gold=best, tie=True)
    return None


def create_preference(
    prompt: str, chosen: Sample, rejected: Sample, gold: Sample, tie: bool
) -> Preference:
    """Return a pair for `prompt`, with the sampled ids of `chosen`, `rejected` and `gold`."""
    return Preference(
        prompt=prompt,
        chosen=chosen.answer,
        rejected=rejected.answer,
        gold=gold.answer,
        tie=tie,
        answer_ids={sample.answer: sample.ids for sample in (chosen, rejected, gold) if sample.ids},
    )
