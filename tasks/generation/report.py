"""How training changed a model's answers, for report.html and look_inside.py."""

from collections.abc import Sequence
from typing import Any

from gpt2 import GPT2, Tokenizer
from gpt2.text import token_logps
from tasks.generation.generator import TextGenerator

REPORT_PROMPT_COUNT = 8
SATURATED_LOG_RATIO = 3.0  # a token with this log-ratio has the strongest colour in a report


def compute_token_log_ratios(
    model: GPT2, reference: GPT2, tokenizer: Tokenizer, prompt: str, answer_ids: list[int]
) -> list[tuple[str, float]]:
    """Return the text and log(π / π_reference) of each answer token.

    Multiplied by β, the log-ratios sum to DPO's implicit reward.

    Args:
        model: The policy π.
        reference: The reference model.
        tokenizer: The tokenizer of both models.
        prompt: The text that the answer follows.
        answer_ids: The answer's tokens.
    """
    prompt_ids = tokenizer.encode_prompt(prompt)
    policy_logps = token_logps(model, prompt_ids, answer_ids)  # (answer tokens,)
    reference_logps = token_logps(reference, prompt_ids, answer_ids)
    log_ratios = (policy_logps - reference_logps).tolist()
    return list(zip(tokenizer.decode_tokens(answer_ids), log_ratios, strict=True))


def get_token_color(log_ratio: float, max_log_ratio: float) -> str:
    """Return CSS blue for a positive `log_ratio` or else orange, strongest at `max_log_ratio`."""
    rgb = "30,120,220" if log_ratio > 0 else "240,120,0"
    opacity = 0.7 * min(1, abs(log_ratio) / (max_log_ratio or 1))
    return f"rgba({rgb},{opacity:.2f})"


def compare_answers(
    policy: TextGenerator, reference: TextGenerator, prompts: Sequence[str]
) -> list[dict[str, Any]]:
    """Sample one answer from `reference` and one from `policy` for the first few `prompts`.

    Returns:
        One row for each prompt. Its "before" and "after" hold (text, log-ratio, colour) per token.
    """
    prompts = [prompt for prompt in prompts[:REPORT_PROMPT_COUNT] if policy.can_complete(prompt)]
    rows: list[dict[str, Any]] = [{"prompt": prompt} for prompt in prompts]
    for column, generator in (("before", reference), ("after", policy)):
        for row, answer_ids in zip(rows, generator.sample_ids(prompts), strict=True):
            tokens = compute_token_log_ratios(
                policy.model, reference.model, policy.tokenizer, row["prompt"], answer_ids
            )
            row[column] = [
                (text, log_ratio, get_token_color(log_ratio, SATURATED_LOG_RATIO))
                for text, log_ratio in tokens
            ]
    return rows
