"""Samples of single lines, after each true prefix of a poem.

All samples of a poem share one copy of its KV cache. Shapes are written with B poems, N unfinished
samples, V tokens in the vocabulary and model width W.
"""

from collections.abc import Sequence
from itertools import batched

import torch

from data.poems import OPENING_LINES, Poem
from gpt2 import GPT2, Sampling, Tokenizer
from gpt2.fast.branching import Branches
from gpt2.generate import sample
from gpt2.progress import create_progress_bar

MAX_LINE_TOKENS = 24  # Shakespeare's lines have about 11
MAX_SAMPLES_PER_BATCH = 128
DEFAULT_SAMPLING = Sampling(temperature=0.9, top_p=0.9)

LineSamples = dict[int, list[str]]  # one poem's samples, by the index of the line they replace


def get_sampled_indices(poem: Poem) -> range:
    """The last line is excluded: a newline after it would teach the model never to stop."""
    return range(OPENING_LINES, len(poem.lines) - 1)


@torch.no_grad()
def sample_lines(
    model: GPT2,
    tokenizer: Tokenizer,
    poems: Sequence[Poem],
    count: int,
    seed: int,
    sampling: Sampling = DEFAULT_SAMPLING,
) -> list[LineSamples]:
    """Sample up to `count` lines after each prefix of each poem. Call under `Runtime.decoding`."""
    model.eval()
    generator = torch.Generator(model.device).manual_seed(seed)
    samples: list[LineSamples] = []
    with create_progress_bar("sampling lines", len(poems), "poem") as progress:
        for batch in batched(poems, max(1, MAX_SAMPLES_PER_BATCH // count)):
            samples += _sample_batch(model, tokenizer, batch, count, sampling, generator)
            progress.update(len(batch))
    return samples


def _sample_batch(
    model: GPT2,
    tokenizer: Tokenizer,
    poems: Sequence[Poem],
    count: int,
    sampling: Sampling,
    generator: torch.Generator,
) -> list[LineSamples]:
    steps = _encode_prefix_steps(tokenizer, poems)
    prefix_length = sum(max(map(len, new_ids)) for new_ids in steps)
    branches = Branches(model, len(poems), prefix_length + count * MAX_LINE_TOKENS)
    samples: list[LineSamples] = [{} for _ in poems]
    for line_index, new_ids in enumerate(steps, start=OPENING_LINES):
        counts = [count if line_index in get_sampled_indices(poem) else 0 for poem in poems]
        lines = _sample_next_lines(branches, tokenizer, new_ids, counts, sampling, generator)
        for poem_index, poem_samples in enumerate(samples):
            if counts[poem_index]:
                poem_samples[line_index] = lines[poem_index]
    return samples


def _encode_prefix_steps(tokenizer: Tokenizer, poems: Sequence[Poem]) -> list[list[list[int]]]:
    """Return the ids that each step appends to each poem: its opening, then one line a step."""
    steps = [[tokenizer.encode(poem.opening) for poem in poems]]
    max_line_count = max(len(poem.lines) for poem in poems)
    for index in range(OPENING_LINES, max_line_count - 2):
        lines = [poem.lines[index] + "\n" if index < len(poem.lines) else "" for poem in poems]
        steps.append([tokenizer.encode(line) for line in lines])
    return steps


def _sample_next_lines(
    branches: Branches,
    tokenizer: Tokenizer,
    new_ids: Sequence[Sequence[int]],
    counts: Sequence[int],
    sampling: Sampling,
    generator: torch.Generator,
) -> list[list[str]]:
    """Append `new_ids[b]` to poem b, and return up to `counts[b]` lines sampled after it.

    A sample that ends the text is dropped. As a rejected answer, it would teach the model not to
    stop.
    """
    model = branches.model
    (newline_id,) = tokenizer.encode("\n")
    repeats = torch.tensor(counts, device=model.device)
    hidden = branches.extend(new_ids).repeat_interleave(repeats, dim=0)  # (B, W) -> (N, W)
    prefix_lengths = branches.trunk.sum(dim=1).tolist()
    unfinished: list[list[list[int]]] = [[[] for _ in range(count)] for count in counts]
    lines: list[list[str]] = [[] for _ in counts]
    for step in range(MAX_LINE_TOKENS):
        logits = model.logits(hidden)[:, : len(tokenizer)]  # (N, V)
        if step == 0:  # before fine-tuning, GPT-2 nearly always leaves a blank line
            logits[:, newline_id] = -torch.inf
        token_ids = iter(sample(logits, sampling, generator).tolist())
        extensions: list[list[tuple[int, int]]] = [[] for _ in counts]
        for poem_index, sequences in enumerate(unfinished):
            unfinished[poem_index] = []
            for sequence_index, ids in enumerate(sequences):
                token_id = next(token_ids)
                ids.append(token_id)
                line, newline, _ = tokenizer.decode(ids).partition("\n")
                fits_context = prefix_lengths[poem_index] + len(ids) < model.config.context
                if newline:
                    lines[poem_index].append(line)
                elif token_id != tokenizer.end_of_text and fits_context:
                    # At step 0 there is only branch 0, the prefix itself.
                    parent_index = sequence_index if step > 0 else 0
                    extensions[poem_index].append((parent_index, token_id))
                    unfinished[poem_index].append(ids)
        if not any(extensions):
            break
        hidden = branches.grow(extensions)
    return lines
