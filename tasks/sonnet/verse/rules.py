"""The constraints on a sonnet's next line, as penalties in nats.

The search subtracts them from the log-probability. A hard constraint is an infinite penalty.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from data.poems import OPENING_LINES
from tasks.sonnet.verse.form import RHYMES_WITH, SCHEME, WEAK_WORDS, get_last_word, get_word_ngrams
from tasks.sonnet.verse.lexicon import Lexicon, get_stem
from tasks.sonnet.verse.overlap import ExpectedOverlap, join_ending_without_spaces
from tasks.sonnet.verse.pronunciation import get_stress_pattern, split_words

NO_RHYME_PENALTY = 13.0  # finite, so that a line stays unrhymed if every rhyme is very unlikely
RARE_SOUND_PENALTY = 2.5  # for opening a rhyme with fewer than MIN_RHYME_PARTNERS training words
MIN_RHYME_PARTNERS = 8
REUSED_SOUND_PENALTY = 4.0  # each letter of the scheme should be a new sound
FREQUENT_END_WORD_PENALTY = 1.0  # without it, every poem rhymes on "thee", "me" and "sight"
STRESS_PENALTY = 1.5
REPEATED_WORD_PENALTY = 2.5
REPEATED_BIGRAM_PENALTY = 3.0
REPEATED_FIRST_WORD_PENALTY = 2.5
POSSESSIVE_PENALTY = 1.5  # "'s" gains n-gram overlap at no syllable, so the search would overuse it
LENGTH_PENALTIES = {9: 3.0, 10: 0.0, 11: 2.0}  # by syllable count; other counts are forbidden

# No space after punctuation, a capital inside a word, or no letter after a hyphen or apostrophe.
INVALID_SPELLING = re.compile(r"[,;:!?][^ ]|[a-z][A-Z]|[-'][^A-Za-z]")


def compute_end_word_penalties(lexicon: Lexicon, previous_lines: Sequence[str]) -> Tensor:
    """Return (end words,): the penalty for ending the next line on each word."""
    last_words = [get_last_word(line) for line in previous_lines]
    line_index = len(previous_lines)
    if line_index in RHYMES_WITH:  # the line completes a rhyme
        partner = last_words[RHYMES_WITH[line_index]]
        penalties = NO_RHYME_PENALTY * ~lexicon.build_rhyme_mask([partner])
    else:  # the line opens a rhyme
        partner_counts = lexicon.rhyme_partner_counts.clamp(max=MIN_RHYME_PARTNERS)
        partner_fraction = (1 + partner_counts) / (1 + MIN_RHYME_PARTNERS)
        penalties = -RARE_SOUND_PENALTY * partner_fraction.log()
        penalties += REUSED_SOUND_PENALTY * lexicon.build_rhyme_mask(last_words)
    penalties += FREQUENT_END_WORD_PENALTY * lexicon.end_word_frequencies.log1p()
    for word in last_words:
        if word in lexicon.end_word_indices:
            penalties[lexicon.end_word_indices[word]] = math.inf
    return penalties


class LineConstraints:
    """The penalties for the line that follows `previous_lines`."""

    def __init__(self, lexicon: Lexicon, previous_lines: Sequence[str]) -> None:
        self.lexicon = lexicon
        self.is_last_line = len(previous_lines) == len(SCHEME) - 1
        self.end_word_penalties = compute_end_word_penalties(lexicon, previous_lines)
        ending = join_ending_without_spaces(previous_lines)
        self.overlap = ExpectedOverlap(ending, lexicon.ngram_probabilities)

        poem = "\n".join(previous_lines)
        self.preceding_words = split_words(poem)[-2:]
        self.first_words = [tuple(split_words(line)[:1]) for line in previous_lines]
        self.bigrams = set(get_word_ngrams(poem, 2))
        self.trigrams = set(get_word_ngrams(poem, 3))
        # A word of the opening may be repeated once without a penalty, except in the very next
        # line. Penalising it would drive the poem away from its subject.
        counted_lines = previous_lines[OPENING_LINES:] or previous_lines[-1:]
        self.stem_counts = Counter(map(get_stem, split_words("\n".join(counted_lines))))
        self.prefix_cache: dict[tuple[str, ...], tuple[float, int]] = {(): (0.0, 0)}

    def clear_bias_of_used_words(self, logit_bias: Tensor) -> Tensor:
        """Return `logit_bias` (vocabulary,) with 0 for used words, which it would else repeat."""
        ids_by_stem = self.lexicon.content_ids_by_stem
        used_ids = [token_id for stem in self.stem_counts for token_id in ids_by_stem.get(stem, [])]
        return logit_bias.index_fill(0, torch.tensor(used_ids, dtype=torch.long), 0)

    def evaluate_text(self, text: str, is_finished: bool = False) -> tuple[float, int]:
        """Return the penalty and the syllable count of a partial or finished line.

        Unless `is_finished`, the last word may be a prefix that the next token completes.
        """
        if not text[0].isupper() or INVALID_SPELLING.search(text):
            return math.inf, 0
        words = tuple(split_words(text))
        ends_inside_word = text[-1].isalpha() or text[-1] == "'"
        is_last_word_complete = is_finished or not ends_inside_word
        if is_last_word_complete and not self.lexicon.is_word(words[-1]):
            return math.inf, 0
        penalty, syllable_count = self.evaluate_words(words)
        return penalty + POSSESSIVE_PENALTY * text.count("'s") ** 2, syllable_count

    def evaluate_words(self, words: tuple[str, ...]) -> tuple[float, int]:
        """Return the penalty and the syllable count. Cached, since hypotheses share prefixes."""
        if words not in self.prefix_cache:
            penalty, syllable_count = self.evaluate_words(words[:-1])
            penalty += self.compute_last_word_penalty(words, syllable_count)
            syllable_count += len(get_stress_pattern(words[-1]))
            self.prefix_cache[words] = penalty, syllable_count
        return self.prefix_cache[words]

    def compute_last_word_penalty(self, words: tuple[str, ...], syllable_index: int) -> float:
        """Return the penalty of `words[-1]`, which starts at `syllable_index` of its line."""
        *earlier_words, word = words
        trigram = (*self.preceding_words, *words)[-3:]
        if trigram in self.trigrams:
            return math.inf
        if earlier_words and not self.lexicon.is_word(earlier_words[-1]):  # it is complete now
            return math.inf

        penalty = REPEATED_FIRST_WORD_PENALTY * self.first_words.count(words)
        if trigram[-2:] in self.bigrams:
            penalty += REPEATED_BIGRAM_PENALTY

        # Iambs stress the odd syllable indices. The first word is exempt: it is often inverted.
        stress_pattern = get_stress_pattern(word)
        if len(stress_pattern) > 1 and "1" in stress_pattern and syllable_index > 0:
            stressed_index = syllable_index + stress_pattern.index("1")
            if stressed_index % 2 == 0:
                penalty += STRESS_PENALTY

        stem = get_stem(word)
        count_in_line = [get_stem(earlier) for earlier in earlier_words].count(stem)
        if word in WEAK_WORDS:
            if syllable_index % 2 == 1:
                penalty += STRESS_PENALTY / 2
            return penalty + REPEATED_WORD_PENALTY / 2 * count_in_line
        weight_in_poem = 1 if len(word) > 3 else 0.2  # short words recur in any text
        count_in_poem = weight_in_poem * self.stem_counts[stem]
        return penalty + REPEATED_WORD_PENALTY * (2 * count_in_line + count_in_poem)
