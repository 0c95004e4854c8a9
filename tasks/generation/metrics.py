"""The metrics that the text-generation tasks share: NLL, KL and the accuracy of held-out pairs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from gpt2 import Sampling
from tasks.batches import Example
from tasks.errors import RunError
from tasks.generation.generator import TextGenerator
from tasks.losses import LOSSES
from tasks.metrics import compute_held_out_metrics
from tasks.options import GenerationOptions


class NegativeLogLikelihood(NamedTuple):
    """In nats per answer token."""

    mean: float  # over the tokens of all examples
    per_example: list[float]


def compute_nll(generator: TextGenerator, examples: Sequence[Example]) -> NegativeLogLikelihood:
    """Return the NLL of all answers of `examples` under the model of `generator`."""
    sums = [-logps.sum().item() for logps in generator.scorer.score(examples)]
    token_counts = [sum(map(len, example.answers)) for example in examples]
    mean = sum(sums) / sum(token_counts)
    if not math.isfinite(mean):
        raise RunError(
            f"the NLL is {mean}, so training has diverged. Start again with a lower --lr."
        )
    per_example = [total / count for total, count in zip(sums, token_counts, strict=True)]
    return NegativeLogLikelihood(mean, per_example)


def estimate_kl(
    policy: TextGenerator,
    reference: TextGenerator,
    prompts: Sequence[str],
    answer_ids: Sequence[list[int]] | None = None,
) -> float:
    """Estimate KL(policy ‖ reference) in nats per answer, as the mean log-ratio of samples.

    Args:
        policy: The trained model.
        reference: The starting model.
        prompts: One prompt for each sample.
        answer_ids: Samples of `policy` for `prompts`. New ones are drawn if these are absent, or
            if a temperature or filter made them follow another distribution than the model's.
    """
    if answer_ids is None or policy.sampling != Sampling():
        answer_ids = replace(policy, sampling=Sampling()).sample_ids(prompts)
    examples = [
        Example(policy.tokenizer.encode_prompt(prompt), [ids])
        for prompt, ids in zip(prompts, answer_ids, strict=True)
    ]
    policy_logps = torch.cat(policy.scorer.score(examples))  # (samples,)
    reference_logps = torch.cat(reference.scorer.score(examples))
    return (policy_logps - reference_logps).mean().item()


def sample_kl(
    policy: TextGenerator, reference: TextGenerator, prompts: Sequence[str], sample_count: int
) -> float:
    """Estimate KL(`policy` ‖ `reference`) from `sample_count` samples, cycling over `prompts`."""
    print(f"Estimating the KL from {sample_count} samples (see --kl-samples).")
    repeated_prompts = [prompts[index % len(prompts)] for index in range(sample_count)]
    return estimate_kl(policy, reference, repeated_prompts)


def evaluate_pairs(
    policy: TextGenerator, examples: Sequence[Example], options: GenerationOptions
) -> dict[str, float]:
    """Return how well `policy` ranks the pairs of `examples`, by the loss of `options`."""
    if not examples:
        return {}
    logps = policy.scorer.score(examples)
    loss = LOSSES[options.loss]
    return compute_held_out_metrics(examples, logps, loss, options.get_hyperparameters())
