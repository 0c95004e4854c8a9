"""The expected number of character n-grams that a line shares with the unknown true ending.

This is minimum Bayes risk decoding for chrF, with the endings of the training poems as
pseudo-references. chrF counts shared character n-grams, so its expectation is a sum over n-grams,
which the search can update token by token.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from data.poems import OPENING_LINES, split_verse_lines

MAX_NGRAM_LENGTH = 6  # characters, as in chrF
MAX_POEMS = 1000  # more would hardly change the probabilities

# For each n-gram, the probability that an ending contains it at least once, at least twice, ...
NgramProbabilities = Mapping[str, Sequence[float]]


def join_ending_without_spaces(lines: Sequence[str]) -> str:
    """Return the lines after the opening as chrF sees them: one string with no whitespace."""
    ending = "".join(lines[OPENING_LINES:])
    return "".join(ending.split())


def iterate_ngram_occurrences(text: str) -> Iterator[tuple[str, int]]:
    """Yield each character n-gram of `text`, with its count up to and including that position."""
    for end in range(1, len(text) + 1):
        for start in range(max(0, end - MAX_NGRAM_LENGTH), end):
            ngram = text[start:end]
            yield ngram, text.count(ngram, 0, end)


def estimate_ngram_probabilities(poems: Sequence[str]) -> NgramProbabilities:
    endings = [join_ending_without_spaces(split_verse_lines(poem)) for poem in poems[:MAX_POEMS]]
    ending_counts: Counter[tuple[str, int]] = Counter()
    for ending in endings:
        ending_counts.update(set(iterate_ngram_occurrences(ending)))
    probabilities: dict[str, list[float]] = {"": []}
    for (ngram, _), ending_count in sorted(ending_counts.items()):
        probabilities.setdefault(ngram, []).append(ending_count / len(endings))
    return probabilities


class ExpectedOverlap:
    """The expected overlap of one new line. Repetitions within that line are not discounted.

    Args:
        previous_text: The ending so far, without whitespace.
        probabilities: The result of `estimate_ngram_probabilities`.
    """

    def __init__(self, previous_text: str, probabilities: NgramProbabilities) -> None:
        self.previous_text = previous_text
        self.probabilities = probabilities
        self.cached_matches = {"": 0.0}

    def compute_gain(self, line: str, token_text: str) -> float:
        """Return the expected matches that `token_text` adds after `line`, as a mean over n."""
        context = self.previous_text[-MAX_NGRAM_LENGTH:] + line.replace(" ", "")
        suffix = context[-MAX_NGRAM_LENGTH:]
        matches = 0.0
        for character in token_text.lstrip():
            suffix += character
            while suffix not in self.probabilities:  # the longest suffix that some ending contains
                suffix = suffix[1:]
            matches += self.compute_expected_matches(suffix)
        return matches / MAX_NGRAM_LENGTH

    def compute_expected_matches(self, ngram: str) -> float:
        """Sum, over `ngram` and its suffixes, the probability that one more occurrence matches."""
        if ngram not in self.cached_matches:
            probabilities = self.probabilities[ngram]
            count = self.previous_text.count(ngram)
            probability = probabilities[count] if count < len(probabilities) else 0.0
            self.cached_matches[ngram] = self.compute_expected_matches(ngram[1:]) + probability
        return self.cached_matches[ngram]
