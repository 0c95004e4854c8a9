"""The training data: the reference's samples, judged into triples and ties.

Nothing here knows which loss will learn from the pairs, so every loss gets the same ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from scipy.special import expit

from data.preferences import Preference
from studies.lab import couplets
from studies.lab.couplets import ANSWER_INDICES, ANSWERS, PROMPT_INDICES, PROMPTS
from studies.lab.laboratory import Laboratory, sample_answer_indices
from tasks.batches import Example, Pair
from tasks.generation import ranking
from tasks.preferences import Groups

SAMPLES = 8  # in a group, all for one prompt
JUDGE_SCALE = 8.0  # a judge's strength for an answer is this times its reward
JUDGE_THRESHOLD = np.log(3)  # Rao and Kupper's ln ν


@dataclass(frozen=True)
class DataConfig:
    groups: int = 2048
    ties: Literal["closest", "disagree", "correct"] = "closest"
    tied_groups: float = 1.0  # the share of the groups that keep their tie
    gold: Literal["best", "as good as chosen", "chosen"] = "best"
    # A judge compares two of a group's samples. Without one, all of them are ranked.
    judge: Literal["deterministic", "Bradley-Terry", "Rao-Kupper"] | None = None


@lru_cache(maxsize=8)
def make_pairs(lab: Laboratory, data: DataConfig, seed: int, held_out: bool) -> Groups[Preference]:
    """Each group's pairs. The samples depend on the seed alone, whatever else `data` says."""
    rng = np.random.default_rng([seed, held_out, 1])
    groups = []
    for index, (prompt, samples) in enumerate(sample_groups(lab, data.groups, seed, held_out)):
        pairs = (judge_samples if data.judge else rank_into_pairs)(prompt, samples, data, rng)
        keeps_tie = index < data.tied_groups * data.groups
        groups.append([pair for pair in pairs if keeps_tie or not pair.tie])
    return [replace_gold(lab, group, data, rng) for group in groups if group]


@lru_cache(maxsize=8)
def sample_groups(
    lab: Laboratory, count: int, seed: int, held_out: bool
) -> list[tuple[str, list[ranking.Sample]]]:
    """The prompts are cycled, so a smaller set of groups is the start of a larger one."""
    rng = np.random.default_rng([seed, held_out])
    prompts = rng.permutation(couplets.HELD_OUT if held_out else couplets.TRAINING)
    groups = []
    for prompt in np.resize(prompts, count):
        indices = sample_answer_indices(lab.reference[prompt], SAMPLES, rng)
        rewards = lab.rewards.numpy()[prompt, indices].tolist()
        samples = [
            ranking.Sample(
                ANSWERS[index], reward, couplets.score_metre(PROMPTS[prompt], ANSWERS[index])
            )
            for index, reward in zip(indices, rewards, strict=True)
        ]
        groups.append((PROMPTS[prompt], samples))
    return groups


def rank_into_pairs(
    prompt: str, samples: list[ranking.Sample], data: DataConfig, rng: np.random.Generator
) -> list[Preference]:
    """A triple (gold, chosen, rejected) of the best, second and worst sample, and a tie."""
    if data.ties == "correct":  # as in mathematics, where a judge knows only right and wrong
        right = [s._replace(reward=float(s.reward > couplets.CORRECT_ABOVE)) for s in samples]
        samples = right[: SAMPLES // 2]  # of eight, all would hardly ever be right
    order = ranking.rank_samples(samples)
    triple = ranking.select_clear_pair(prompt, order, as_triple=True)
    tie = ranking.select_tied_pair(prompt, order, data.ties, couplets.CORRECT_ABOVE)
    if tie and rng.random() < 0.5:  # the order within a tie must carry no information
        tie = tie._replace(chosen=tie.rejected, rejected=tie.chosen)
    return [pair for pair in (triple, tie) if pair]


def judge_samples(
    prompt: str, samples: list[ranking.Sample], data: DataConfig, rng: np.random.Generator
) -> list[Preference]:
    """The judge's verdict on the first two samples."""
    first, second = samples[:2]
    difference = JUDGE_SCALE * (first.reward - second.reward)
    if data.judge == "Bradley-Terry":
        # It never says "tie", so it is asked twice, and contradictions are ties. That is exactly
        # Davidson's model with ν = 1.
        votes = rng.random(2) < expit(difference)
        first_wins = votes[0]
        tie = votes[0] != votes[1]
    else:  # Rao and Kupper's judge is the deterministic one with logistic noise added
        difference += rng.logistic() if data.judge == "Rao-Kupper" else 0.0
        tie = abs(difference) < JUDGE_THRESHOLD
        first_wins = tie or difference > 0
    chosen, rejected = (first, second) if first_wins or tie else (second, first)
    pair = Preference(prompt, chosen.answer, rejected.answer, chosen.answer, bool(tie))
    return [pair] if first.answer != second.answer else []


def replace_gold(
    lab: Laboratory, group: list[Preference], data: DataConfig, rng: np.random.Generator
) -> list[Preference]:
    """The same pairs, with the gold answer that `data` asks for."""
    if data.gold == "best":
        return group
    prompt = PROMPT_INDICES[group[0].prompt]
    gold = ANSWER_INDICES[group[0].chosen]
    is_equal = lab.rewards[prompt] == lab.rewards[prompt, gold]  # (A,)
    is_equal[gold] = False
    if data.gold == "as good as chosen" and is_equal.any():
        (gold,) = sample_answer_indices(lab.reference[prompt].where(is_equal, -torch.inf), 1, rng)
    return [pair._replace(gold=ANSWERS[gold]) for pair in group]


def build_examples(
    lab: Laboratory, groups: Groups[Preference], roles: Sequence[str]
) -> list[Example]:
    """One example for each group, with the answers in these roles and their reference scores."""
    examples = []
    reference = lab.reference.float().numpy()
    for group, following in zip(groups, [*groups[1:], groups[0]], strict=True):
        indices_by_answer: dict[str, int] = {}  # of each distinct answer in the example
        pairs = []
        for pair in group:
            texts = pair._asdict() | {"mismatched": following[0].chosen}
            indices = {
                role: indices_by_answer.setdefault(texts[role], len(indices_by_answer))
                for role in roles
            }
            pairs.append(Pair(**indices, tie=pair.tie))
        prompt = group[0].prompt
        answers = list(map(couplets.encode_answer, indices_by_answer))
        scores = reference[
            PROMPT_INDICES[prompt], [ANSWER_INDICES[text] for text in indices_by_answer]
        ]
        examples.append(Example(couplets.encode(prompt), answers, pairs, torch.from_numpy(scores)))
    return examples
