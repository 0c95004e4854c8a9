"""The metrics, predictions and report section of generated sonnets."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from data.poems import OPENING_LINES, Poem, split_verse_lines
from tasks.batches import Example
from tasks.generation.generator import TextGenerator
from tasks.generation.metrics import compute_nll
from tasks.metrics import compute_chrf
from tasks.sonnet.data import SonnetData
from tasks.sonnet.verse.form import SCHEME, annotate_lines, compute_form_metrics

REPORT_POEM_COUNT = 24
SUBMISSION_HEADER = "--Generated Sonnets-- \n\n"


def compute_ending_nll(generator: TextGenerator, poems: Sequence[Poem]) -> float:
    """Return the NLL per token of the true endings of `poems`, given their openings."""
    tokenizer = generator.tokenizer
    examples = [
        Example(tokenizer.encode_prompt(poem.opening), [tokenizer.encode_answer(poem.ending)])
        for poem in poems
    ]
    return compute_nll(generator, examples).mean


def compute_poem_metrics(
    generated: Sequence[str], poems: Sequence[Poem], data: SonnetData
) -> dict[str, float]:
    """Compare the `generated` poems, openings included, with the true `poems`.

    The training poems of `data` are used to count copied lines.
    """
    true_texts = [poem.text for poem in poems]
    endings = [text[len(poem.opening) :] for text, poem in zip(generated, poems, strict=True)]
    return {
        "chrf": compute_chrf(generated, true_texts),
        "chrf_continuation": compute_chrf(endings, [poem.ending for poem in poems]),
        "length_ratio": sum(map(len, generated)) / sum(map(len, true_texts)),
        "lines": fmean(len(split_verse_lines(text)) for text in generated),
        **compute_form_metrics(generated, [poem.text for poem in data.poems]),
    }


def compute_baseline_chrf(poems: Sequence[Poem], training_poems: Sequence[Poem]) -> float:
    """Return the chrF of each opening of `poems` followed by random lines of `training_poems`."""
    lines = [line for poem in training_poems for line in poem.lines]
    endings = np.random.default_rng(0).choice(lines, (len(poems), len(SCHEME) - OPENING_LINES))
    texts = [poem.opening + "\n".join(ending) for poem, ending in zip(poems, endings, strict=True)]
    return compute_chrf(texts, [poem.text for poem in poems])


def build_predictions(
    generated: Sequence[str], poems: Sequence[Poem], plain_samples: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the rows of a predictions file.

    Args:
        generated: One generated poem for each of `poems`.
        poems: The poems of the split. Rows get a chrF if all of these have true endings.
        plain_samples: None or more passes of samples over `poems`, one pass after another.
    """
    has_endings = all(poem.ending for poem in poems)
    rows = []
    for index, (poem, text) in enumerate(zip(poems, generated, strict=True)):
        row: dict[str, Any] = {"id": poem.id, "prediction": text}
        if has_endings:
            row["chrf"] = compute_chrf([text], [poem.text])
        if plain_samples:
            row["samples"] = plain_samples[index :: len(poems)]
        rows.append(row)
    return rows


def format_numbered_poems(generated: Sequence[str], poems: Sequence[Poem]) -> str:
    """Put the id of each of `poems` above its `generated` text, as the course's scorer expects."""
    return "".join(f"\n{poem.id}\n{text}\n\n" for poem, text in zip(poems, generated, strict=True))


def build_report_section(
    generated: Sequence[str], poems: Sequence[Poem]
) -> list[tuple[str, dict[str, Any]]]:
    """Annotate the first few `generated` and true `poems` with their rhymes and syllables."""
    return [
        (poem.id, {"written": annotate_lines(text), "original": annotate_lines(poem.text)})
        for poem, text in zip(poems[:REPORT_POEM_COUNT], generated, strict=False)
    ]
