"""Preference pairs of single lines of a sonnet, from the samples of line_sampling.py.

Two whole endings differ in a hundred tokens, and a loss cannot tell which of them mattered.
Two lines after the same true prefix differ in ten, and one poem gives about thirty pairs.

Each pair has a kind. A clear pair's is the defect of its rejected line: "short", "long", "ending"
or "truncated". A tie's is one of `TIE_KINDS`.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from data.poems import Poem, join_lines
from data.preferences import Preference
from tasks.sonnet.line_sampling import LineSamples
from tasks.sonnet.verse.form import (
    RHYMES_WITH,
    SCHEME,
    TARGET_SYLLABLES,
    VALID_SYLLABLE_COUNTS,
    WEAK_WORDS,
    get_last_word,
)
from tasks.sonnet.verse.pronunciation import count_syllables, is_rhyme

MAX_REJECTED_LINES = 8  # for one prefix, which bounds the length of a poem's packed row
MIN_TRUNCATED_SYLLABLES = 7
TIE_KINDS = ("correct", "disagree", "closest")


class LineScore(NamedTuple):
    """Each component is between 0 and 1."""

    metre: float  # 1 at ten syllables, and 0.5 at five or twenty
    ending: float  # 1 with final punctuation, 0.5 without, and 0 for a weak or repeated last word
    rhyme: float  # 1 if `ending` is above 0 and the line completes its rhyme in the scheme
    is_correct: bool  # 9 to 11 syllables, and `ending` above 0

    @property
    def total(self) -> float:
        return 4 * self.metre + self.ending + self.rhyme


class LinePair(NamedTuple):
    kind: str
    chosen: str
    rejected: str


def score_line(previous_lines: Sequence[str], line: str) -> LineScore:
    """Score `line` as the next line after `previous_lines`.

    The last word is scored too, because with syllables alone a model learns to stop after ten of
    them, even at "my" or "to".
    """
    syllable_count = count_syllables(line)
    metre = min(syllable_count, TARGET_SYLLABLES) / max(syllable_count, TARGET_SYLLABLES)
    last_word = get_last_word(line)
    used_words = [get_last_word(previous) for previous in previous_lines]
    if not last_word or last_word in WEAK_WORDS or last_word in used_words:
        return LineScore(metre, ending=0.0, rhyme=0.0, is_correct=False)
    has_punctuation = not line.rstrip()[-1].isalnum()
    partner_index = RHYMES_WITH.get(len(previous_lines))
    rhymes = partner_index is not None and is_rhyme(used_words[partner_index], last_word)
    return LineScore(
        metre,
        ending=1.0 if has_punctuation else 0.5,
        rhyme=float(rhymes),
        is_correct=syllable_count in VALID_SYLLABLE_COUNTS,
    )


def truncate_at_weak_word(line: str) -> str | None:
    """Return `line` up to its last weak word, or None if that leaves too few syllables."""
    words = line.split()
    for end in range(len(words) - 1, 0, -1):
        prefix = " ".join(words[:end])
        if words[end - 1] in WEAK_WORDS and count_syllables(prefix) >= MIN_TRUNCATED_SYLLABLES:
            return prefix
    return None


def classify_defect(incorrect_line: str) -> str:
    syllable_count = count_syllables(incorrect_line)
    if syllable_count in VALID_SYLLABLE_COUNTS:
        return "ending"
    return "short" if syllable_count < TARGET_SYLLABLES else "long"


def is_tie(kind: str, better: LineScore, worse: LineScore) -> bool:
    if kind == "correct":
        return better.is_correct and worse.is_correct
    if kind == "disagree":  # one line has the better metre, and the other the better ending
        metre_margin = better.metre - worse.metre
        ending_margin = better.ending + better.rhyme - worse.ending - worse.rhyme
        return metre_margin * ending_margin < 0
    return True  # "closest" accepts any line, and the closest in score is tried first


def select_clear_pairs(ranked: Sequence[str], scores: Mapping[str, LineScore]) -> list[LinePair]:
    """Pair the incorrect lines, worst first, with the correct lines in turn, best first.

    `ranked` is sorted by descending score. If no line is correct, the best one is chosen.
    """
    chosen_lines = [line for line in ranked if scores[line].is_correct] or ranked[:1]
    rejected_lines = [line for line in reversed(ranked[1:]) if not scores[line].is_correct]
    stride = max(1, math.ceil(len(rejected_lines) / MAX_REJECTED_LINES))
    return [
        LinePair(classify_defect(rejected), chosen, rejected)
        for chosen, rejected in zip(cycle(chosen_lines), rejected_lines[::stride])
        if scores[chosen].total > scores[rejected].total
    ]


def select_tie(
    best: str, others: Sequence[str], scores: Mapping[str, LineScore], tie_kinds: Sequence[str]
) -> LinePair | None:
    """Tie `best` with the first of `others` that qualifies, trying `tie_kinds` in order."""
    for kind in tie_kinds:
        for line in others:
            if is_tie(kind, scores[best], scores[line]):
                return LinePair(kind, best, line)
    return None


def select_pairs(scores: Mapping[str, LineScore], tie_kinds: Sequence[str]) -> list[LinePair]:
    """Return one prefix's clear pairs, at most one tie, and its pairs with a truncated line."""
    ranked = sorted(scores, key=lambda line: -scores[line].total)
    best, *others = ranked
    pairs = select_clear_pairs(ranked, scores)
    if pairs:  # an incorrect line must not be both rejected and tied
        others = [line for line in others if scores[line].is_correct]
    tie = select_tie(best, others, scores, tie_kinds)
    if tie:
        pairs.append(tie)
    # Samples hardly ever end on a weak word, but a model that learns to count syllables begins to.
    truncated = truncate_at_weak_word(best)
    if truncated and scores[best].is_correct:
        pairs.append(LinePair("truncated", best, truncated + "\n"))
        pairs.append(LinePair("truncated", best, truncated + ",\n"))
    return pairs


def build_line_pairs(
    poem: Poem, samples: LineSamples, ties: str = "mixed"
) -> list[tuple[str, Preference]]:
    """Return (kind, pair) for all `samples` of `poem`. The gold answer is the poem's true line.

    `ties` is one of `TIE_KINDS`, or "mixed": the lines cycle through the kinds, and fall back to
    "closest".
    """
    pairs = []
    for index, lines in samples.items():
        previous_lines = poem.lines[:index]
        scores = {f"{line}\n": score_line(previous_lines, line) for line in lines if line.strip()}
        if not scores:
            continue
        tie_kinds = [TIE_KINDS[index % len(TIE_KINDS)], "closest"] if ties == "mixed" else [ties]
        prompt = join_lines(previous_lines)
        gold = poem.lines[index] + "\n"
        for kind, chosen, rejected in select_pairs(scores, tie_kinds):
            pairs.append((kind, Preference(prompt, chosen, rejected, gold, tie=kind in TIE_KINDS)))
    return pairs


def balance_length_errors(
    pairs: Sequence[tuple[str, Preference]],
) -> list[tuple[str, Preference]]:
    """Subsample one poem's pairs, so that its "short" and "long" counts differ by at most 1.

    "Longer" is easier to learn than "ten syllables". If most rejected lines are too short, the
    model's lines become too long, and vice versa.
    """
    short_indices = [index for index, (kind, _) in enumerate(pairs) if kind == "short"]
    long_indices = [index for index, (kind, _) in enumerate(pairs) if kind == "long"]
    minority, majority = sorted([short_indices, long_indices], key=len)
    if not majority:
        return list(pairs)
    kept_count = len(minority) + 1
    kept = {majority[step * len(majority) // kept_count] for step in range(kept_count)}
    dropped = set(majority) - kept
    return [pair for index, pair in enumerate(pairs) if index not in dropped]


def build_stop_pairs(poem: Poem) -> list[Preference]:
    """Return pairs that prefer to continue after lines 12 and 13, and to stop after line 14.

    An answer without a final newline is trained with the end-of-text token. Pairs of sampled lines
    say nothing about where a poem ends. Line 12 often has a full stop, like line 14, so the model
    cannot rely on punctuation. Line 14 is used twice, to balance the other two.
    """
    if len(poem.lines) != len(SCHEME):
        return []
    pairs = []
    for line_number in (12, 13, 14, 14):
        *previous_lines, line = poem.lines[:line_number]
        if line_number == len(SCHEME):
            chosen, rejected = line, line + "\n"
        else:
            chosen, rejected = line + "\n", line
        pairs.append(Preference(join_lines(previous_lines), chosen, rejected, gold=chosen))
    return pairs
