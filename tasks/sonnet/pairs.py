"""Sample the pairs of a sonnet run as `--pairs` says, and turn pairs of lines into examples."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from data.poems import Poem, split_verse_lines
from data.preferences import Preference
from tasks.generation.generator import TextGenerator
from tasks.generation.tokenization import PreferenceTokenizer, SharedPrefixGroup
from tasks.options import SonnetOptions
from tasks.preferences import Groups
from tasks.runs.directory import RunDirectory
from tasks.sonnet.data import index_poem_prefixes
from tasks.sonnet.ending_pairs import sample_ending_pairs
from tasks.sonnet.line_pairs import (
    TIE_KINDS,
    balance_length_errors,
    build_line_pairs,
    build_stop_pairs,
)
from tasks.sonnet.line_sampling import sample_lines
from tasks.sonnet.verse.form import SCHEME

CACHED_FIELDS = ("prompt", "chosen", "rejected", "gold", "tie")  # of a pair in state/pairs-*.json


def load_or_sample_pairs(
    name: str,
    poems: Sequence[Poem],
    generator: TextGenerator,
    options: SonnetOptions,
    directory: RunDirectory,
) -> tuple[list[Preference], str]:
    """Call `sample_pairs`, and cache the result in `directory` under `name` for a resumed run."""

    def sample_and_serialize() -> tuple[list[list[object]], str]:
        rows, origin = sample_pairs(poems, generator, options)
        return [[getattr(row, field) for field in CACHED_FIELDS] for row in rows], origin

    saved_rows, origin = directory.load_or_compute_json(f"pairs-{name}", sample_and_serialize)
    rows = [Preference(**dict(zip(CACHED_FIELDS, row, strict=False))) for row in saved_rows]
    return rows, origin


def sample_pairs(
    poems: Sequence[Poem], generator: TextGenerator, options: SonnetOptions
) -> tuple[list[Preference], str]:
    """Return pairs of samples of `generator` for `poems`, and a sentence on how they were made."""
    if options.pairs != "lines":
        return sample_ending_pairs(poems, generator, options)
    with generator.scorer.runtime.decoding(generator.model):
        samples = sample_lines(
            generator.model,
            generator.tokenizer,
            poems,
            options.samples,
            generator.seed,
            generator.sampling,
        )
    kinds_and_rows = []
    for poem, lines in zip(poems, samples, strict=True):
        poem_pairs = balance_length_errors(build_line_pairs(poem, lines, options.ties))
        poem_pairs += [("stop", row) for row in build_stop_pairs(poem)]
        # The rows of one prompt are adjacent, as they are when read back from preferences.jsonl.
        kinds_and_rows += sorted(poem_pairs, key=lambda pair: len(pair[1].prompt))
    kind_counts = Counter(kind for kind, _ in kinds_and_rows)
    ties = ", ".join(f"{kind_counts[kind]} {kind}" for kind in TIE_KINDS)
    origin = (
        f"after each true prefix, the best of {options.samples} sampled lines over the incorrect "
        f"ones, with the true line as gold. Ties: {ties}."
    )
    return [row for _, row in kinds_and_rows], origin


def sample_held_out_poems(
    poems: Sequence[Poem], generator: TextGenerator, options: SonnetOptions
) -> list[Poem]:
    """Return the poems on which the held-out pairs are built.

    No sample may follow a true dev line, so with pairs of lines `generator` rewrites `poems`.
    """
    if options.pairs != "lines":
        return list(poems)
    texts = generator.complete_prompts([poem.opening for poem in poems])
    return [Poem(id="", lines=tuple(split_verse_lines(text)[: len(SCHEME)])) for text in texts]


def group_lines_by_poem(
    groups: Groups[Preference], poems: Sequence[Poem], encoder: PreferenceTokenizer
) -> list[SharedPrefixGroup]:
    """Collect the pairs of lines in `groups` by poem, so that they share one copy of its tokens."""
    tokenizer = encoder.tokenizer
    poems_by_prefix = index_poem_prefixes(poems)
    rows = [row for group in groups for row in group]
    prefix_groups = []
    for poem, poem_rows in groupby(rows, key=lambda row: poems_by_prefix[row.prompt]):
        ids: list[int] = []
        prefix = ""
        prompt_lengths = {}
        for line in poem.lines[:-1]:
            prefix += f"{line}\n"
            ids += tokenizer.encode(f"{line}\n")
            prompt_lengths[prefix] = len(ids)
        ids += tokenizer.encode_answer(poem.lines[-1])
        prefix_groups.append(
            SharedPrefixGroup(ids[: encoder.context], list(poem_rows), prompt_lengths)
        )
    return prefix_groups
