"""Exact metrics: a model's whole policy, its reward and KL, and the best that any policy can do."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gpt2 import GPT2
from studies.lab.couplets import (
    ANSWERS,
    END,
    MAX_ANSWER_WORDS,
    PROMPT_WORDS,
    PROMPTS,
    encode,
    encode_answer,
)

PROMPTS_PER_BATCH = 2  # their attention scores then fit in the CPU's cache


@cache
def build_prefix_tree() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One row that holds a prompt and every unfinished answer, each as its last word alone.

    A token sees only the tokens on its own path, so one forward pass scores all answers.
    """
    prompt = (END,) * PROMPT_WORDS  # a placeholder for any prompt
    paths = [prompt[:length] for length in range(1, PROMPT_WORDS)]
    paths += [
        prompt + encode(answer) for answer in ANSWERS if len(encode(answer)) < MAX_ANSWER_WORDS
    ]
    ids = torch.tensor([path[-1] for path in paths])  # (T,)
    positions = torch.tensor([len(path) - 1 for path in paths])  # (T,)
    mask = torch.tensor([[query[: len(key)] == key for key in paths] for query in paths])  # (T, T)

    # Where each answer token's log-probability lies among the row's T·vocabulary. -1 is padding.
    columns = {path: column for column, path in enumerate(paths)}
    token_indices = np.full((len(ANSWERS), MAX_ANSWER_WORDS), -1)
    for index, tokens in enumerate(map(encode_answer, ANSWERS)):
        for step, token in enumerate(tokens):
            token_indices[index, step] = columns[prompt + tokens[:step]] * (END + 1) + token
    return ids, positions, mask, torch.from_numpy(token_indices)


@torch.no_grad()
def compute_policy(model: GPT2, prompts: Sequence[int]) -> Tensor:
    """(P, A): the log-probability of every answer to the prompts with these indices."""
    tree, positions, mask, token_indices = build_prefix_tree()
    ids = tree.repeat(len(prompts), 1)  # (P, T)
    ids[:, :PROMPT_WORDS] = torch.tensor([encode(PROMPTS[index]) for index in prompts])
    model.eval()
    hidden = [
        model(rows, positions.expand_as(rows), mask[None, None])
        for rows in ids.split(PROMPTS_PER_BATCH)
    ]
    logps = model.logits(torch.cat(hidden)).double().log_softmax(dim=-1)  # (P, T, vocabulary)
    return (logps.flatten(1)[:, token_indices] * (token_indices >= 0)).sum(dim=-1)


def compute_expectation(policy: Tensor, values: Tensor) -> float:
    """The mean of `values` (P, A) under the policy, with every prompt counting the same."""
    return (policy.exp() * values).sum(dim=-1).mean().item()


def compute_kl(policy: Tensor, reference: Tensor) -> float:
    return max(
        0.0, compute_expectation(policy, policy - reference)
    )  # rounding can leave it just below 0


def compute_optimal_policy(reference: Tensor, rewards: Tensor, beta: float) -> Tensor:
    """π_ref·exp(R/β)/Z, which maximises reward - β·KL."""
    return (reference + rewards / beta).log_softmax(dim=-1)


def compute_optimal_reward(reference: Tensor, rewards: Tensor, kls: ArrayLike) -> np.ndarray:
    """The frontier: the highest reward that any policy can have at each of these KLs.

    The optimal policy's reward - β·KL is β·log Z. So every policy has reward ≤ β·KL + β·log Z,
    for every β, and the lowest of these bounds is reached. The grid of β is fine enough for
    four decimals.
    """
    betas = np.geomspace(1e-4, 1e4, 600) * (rewards.max() - rewards.min() + 1e-9).item()
    log_z = [(reference + rewards / beta).logsumexp(dim=-1).mean().item() for beta in betas]
    return (betas * np.add.outer(kls, log_z)).min(axis=-1)


def compute_best_of_n_policy(reference: Tensor, rewards: Tensor, n: int) -> Tensor:
    """The policy that draws n answers from the reference and keeps one with the highest reward."""
    ordered, order = rewards.sort(dim=-1)
    cumulative = torch.nn.functional.pad(reference.exp().gather(-1, order).cumsum(dim=-1), (1, 0))
    below = cumulative.gather(-1, torch.searchsorted(ordered, rewards))  # P(a lower reward)
    up_to = cumulative.gather(-1, torch.searchsorted(ordered, rewards, right=True))
    # The best of n has this reward with probability up_to^n - below^n, and answers of equal reward
    # share that as under the reference. The sum is (up_to^n - below^n) / (up_to - below).
    factor = torch.stack([up_to**k * below ** (n - 1 - k) for k in range(n)]).sum(dim=0)
    return reference + factor.clamp(min=1e-300).log()
