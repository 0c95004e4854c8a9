"""Which functions a student writes. Their points are in checks.py."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from data import InputError

ROOT = Path(__file__).resolve().parent.parent


class Exercise(NamedTuple):
    part: str
    file: str
    functions: tuple[str, ...]
    kept_statement_count: int = 0  # leading statements of the function that are not removed


EXERCISES = {
    "embeddings": Exercise("model", "gpt2/model.py", ("GPT2.embed",)),
    "attention": Exercise("model", "gpt2/model.py", ("attention",)),
    "heads": Exercise("model", "gpt2/model.py", ("SelfAttention.forward",)),
    "block": Exercise("model", "gpt2/model.py", ("Block.forward",)),
    "logits": Exercise("model", "gpt2/model.py", ("GPT2.logits",)),
    "cache": Exercise("model", "gpt2/cache.py", ("LayerCache.extend",), kept_statement_count=1),
    "sampling": Exercise("model", "gpt2/generate.py", ("_draw",)),
    "pooling": Exercise("training", "tasks/scoring.py", ("ClassScorer.features",)),
    "logprob": Exercise("training", "gpt2/text.py", ("token_logps",), kept_statement_count=1),
    "adamw": Exercise("training", "tasks/optimizer/adamw.py", ("AdamW.update",)),
    "lora": Exercise("training", "gpt2/lora.py", ("LoRALinear.forward",)),
    "dpo": Exercise("preferences", "tasks/losses.py", ("reward_margin", "dpo")),
    "tpo": Exercise("preferences", "tasks/losses.py", ("tpo",)),
    "ties": Exercise("preferences", "tasks/losses.py", ("davidson",)),
}


def select_exercises(
    requested: Sequence[str], available: Sequence[str] = tuple(EXERCISES)
) -> list[str]:
    """Return the `available` exercises whose name or part is in `requested`; all if it is empty."""
    parts = dict.fromkeys(EXERCISES[name].part for name in available)
    valid_names = [*parts, *available]
    for name in requested:
        if name not in valid_names:
            raise InputError(f"there is no exercise {name}; choose from {', '.join(valid_names)}")
    if not requested:
        return list(available)
    return [name for name in available if name in requested or EXERCISES[name].part in requested]
