"""Read and split the prompts of a steering run."""

import json
from collections.abc import Sequence
from pathlib import Path

from data import InputError
from data.chat import PromptFormat
from data.preferences import read_columns, read_prompts
from data.read_log import ReadLog
from gpt2 import Tokenizer
from tasks.generation.rewards import Prompt, Reward
from tasks.options import TextOptions


def read_prompt_file(
    path: Path,
    options: TextOptions,
    rewards: Sequence[Reward],
    known_format: PromptFormat | None,
    read_log: ReadLog,
) -> tuple[list[Prompt], PromptFormat]:
    """Return one prompt for each row of a file, and the format of the prompts.

    Args:
        path: A table, or a text file with one prompt on each line.
        options: Gives the encoding and the prompts' column.
        rewards: Each prompt carries the columns that these name.
        known_format: The format of the model or of an earlier file, if there is one.
        read_log: Receives what was read.
    """
    rows, prompt_format = read_prompts(
        path, read_log, options.encoding, options.prompt_column, known_format
    )
    column_names = [
        name for reward in rewards for name in (*reward.required_columns, *reward.optional_columns)
    ]
    cells = read_columns(path, column_names, options.encoding, options.prompt_column)
    prompts = [
        Prompt(row_id, text, columns) for (row_id, text), columns in zip(rows, cells, strict=True)
    ]
    for reward in rewards:
        for name in reward.required_columns:
            if any(prompt.text and name not in prompt.columns for prompt in prompts):
                raise InputError(
                    f"{path}: the reward {reward.name} has the parameter `{name}`, so each row "
                    "needs a column of that name. Add the column, or give the parameter a default."
                )
    return prompts, prompt_format


def check_prompt_lengths(
    path: Path, prompts: Sequence[Prompt], tokenizer: Tokenizer, context: int
) -> None:
    """Refuse the `prompts` of `path` if all are empty, or one fills the `context` in tokens."""
    max_length, longest = max((len(tokenizer.encode(p.text)), p.text) for p in prompts)
    if not 0 < max_length < context:
        raise InputError(
            f"{path}: prompts need 1 to {context - 1} tokens, "
            f"and the longest, {longest[:40]!r}, has {max_length}"
        )


def drop_duplicate_prompts(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Keep the first of the `prompts` that have the same text and the same columns."""
    distinct_prompts: dict[str, Prompt] = {}
    for prompt in prompts:
        distinct_prompts.setdefault(json.dumps([prompt.text, prompt.columns], default=str), prompt)
    return list(distinct_prompts.values())
