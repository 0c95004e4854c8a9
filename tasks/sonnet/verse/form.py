"""Metrics of how well a poem has a Shakespearean sonnet's form, and keeps to its subject."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfVectorizer

from data.poems import OPENING_LINES, split_verse_lines
from tasks.metrics import list_ngrams
from tasks.sonnet.verse.pronunciation import count_syllables, is_rhyme, split_words

SCHEME = "ABABCDCDEFEFGG"
# From the index of each line that completes a rhyme to the index of the line that opened it.
RHYMES_WITH = {
    index: SCHEME.index(letter)
    for index, letter in enumerate(SCHEME)
    if SCHEME.index(letter) < index
}
TARGET_SYLLABLES = 10
VALID_SYLLABLE_COUNTS = range(9, 12)
# Function words, which should neither be stressed nor end a line.
WEAK_WORDS = {"a", "an", "the", "and", "or", "nor", "of", "to", "as", "my", "thy", "your", "our"}
WEAK_WORDS |= {"their", "his", "its", "with", "for", "but", "if", "than", "at", "from", "in"}


class FormMetrics(NamedTuple):
    """Fractions from 0 to 1. `rhyme` and `metre` count only the lines after the opening."""

    fourteen_lines: float
    rhyme: float
    metre: float  # lines of 9 to 11 syllables
    distinct_triples: float  # word trigrams, in the whole poem

    @property
    def passes_form_test(self) -> bool:
        """The test ignores rhyme, because plain samples almost never rhyme."""
        return self.fourteen_lines == 1 and self.metre >= 0.7 and self.distinct_triples >= 0.97


def get_last_word(line: str) -> str:
    """Return the last word of `line`, or "" if it has none."""
    words = split_words(line)
    return words[-1] if words else ""


def get_word_ngrams(text: str, n: int) -> list[tuple[str, ...]]:
    return list_ngrams(split_words(text), n)


def find_rhymed_lines(lines: Sequence[str]) -> list[int]:
    """Return the indices of the lines that complete their rhyme in `SCHEME`."""
    last_words = [get_last_word(line) for line in lines]
    return [
        index
        for index, partner_index in RHYMES_WITH.items()
        if index < len(lines) and is_rhyme(last_words[partner_index], last_words[index])
    ]


def measure_form(poem: str) -> FormMetrics:
    lines = split_verse_lines(poem)
    generated_lines = lines[OPENING_LINES:]
    rhyme_count = sum(index >= OPENING_LINES for index in find_rhymed_lines(lines))
    expected_rhyme_count = sum(index >= OPENING_LINES for index in RHYMES_WITH)
    metrical_count = sum(count_syllables(line) in VALID_SYLLABLE_COUNTS for line in generated_lines)
    trigrams = get_word_ngrams(poem, 3)
    return FormMetrics(
        fourteen_lines=float(len(lines) == len(SCHEME)),
        rhyme=rhyme_count / expected_rhyme_count,
        metre=metrical_count / max(1, len(generated_lines)),
        distinct_triples=len(set(trigrams)) / max(1, len(trigrams)),
    )


def compute_form_score(poem: str) -> float:
    """Return the mean of closeness to 14 lines, rhyme, metre and distinct trigrams."""
    line_count_error = abs(len(split_verse_lines(poem)) - len(SCHEME))
    length_score = max(0.0, 1 - line_count_error / (len(SCHEME) - OPENING_LINES))
    form = measure_form(poem)
    return fmean([length_score, form.rhyme, form.metre, form.distinct_triples])


def compute_subject_score(poems: Sequence[str]) -> float:
    """Return how often an ending is more similar to its own opening than to another, by TF-IDF.

    Chance is 0.5, which is also the result if there is no other opening.
    """
    poem_lines = [split_verse_lines(poem) for poem in poems]
    openings = ["\n".join(lines[:OPENING_LINES]) for lines in poem_lines]
    endings = ["\n".join(lines[OPENING_LINES:]) for lines in poem_lines]
    distinct_openings = list(dict.fromkeys(openings))  # several samples may share one
    documents = [
        [word for word in split_words(text) if word not in ENGLISH_STOP_WORDS]
        for text in endings + distinct_openings
    ]
    if len(distinct_openings) < 2 or not any(documents):
        return 0.5
    vectors = TfidfVectorizer(analyzer=list).fit_transform(documents)
    ending_vectors = vectors[: len(poems)]
    opening_vectors = vectors[len(poems) :]
    similarity = (ending_vectors @ opening_vectors.T).toarray()  # (poems, distinct openings)
    is_own_opening = np.array(openings)[:, None] == np.array(distinct_openings)
    own_similarity = similarity[is_own_opening][:, None]  # (poems, 1)
    margins = (own_similarity - similarity)[~is_own_opening]
    return float(np.sign(margins).mean() + 1) / 2  # a tie counts 0.5


def compute_form_metrics(poems: Sequence[str], training_poems: Sequence[str]) -> dict[str, float]:
    """Return the form metrics of `poems`, as docs/sonnets.md defines them.

    `distinct_endings` falls as poems are added, so it is comparable only between equal counts.
    """
    forms = [measure_form(poem) for poem in poems]
    means = {name: fmean(getattr(form, name) for form in forms) for name in FormMetrics._fields}
    training_lines = {
        tuple(split_words(line)) for poem in training_poems for line in split_verse_lines(poem)
    }
    generated_lines = [
        tuple(split_words(line))
        for poem in poems
        for line in split_verse_lines(poem)[OPENING_LINES:]
    ]
    last_words = [words[-1] for words in generated_lines if words]
    line_count = max(1, len(generated_lines))
    return means | {
        "form_score": fmean(map(compute_form_score, poems)),
        "copied_lines": sum(line in training_lines for line in generated_lines) / line_count,
        "weak_endings": sum(word in WEAK_WORDS for word in last_words) / line_count,
        "distinct_endings": len(set(last_words)) / line_count,
        "subject": compute_subject_score(poems),
    }


def annotate_lines(poem: str) -> list[dict[str, object]]:
    """Return each line with its rhyme letter and syllable count, for the report."""
    lines = split_verse_lines(poem)
    rhymed_letters = {SCHEME[index] for index in find_rhymed_lines(lines)}
    annotations: list[dict[str, object]] = []
    for index, line in enumerate(lines):
        letter = SCHEME[index] if index < len(SCHEME) else ""
        syllable_count = count_syllables(line)
        annotations.append(
            {
                "text": line,
                "is_opening": index < OPENING_LINES,
                "letter": letter,
                "is_rhymed": letter in rhymed_letters,
                "syllable_count": syllable_count,
                "is_metrical": syllable_count in VALID_SYLLABLE_COUNTS,
            }
        )
    return annotations
