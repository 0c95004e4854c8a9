"""Lookup tables over the vocabulary, built once for the constrained beam search.

Shapes are written with V tokens in the vocabulary, and E words that may end a line.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor

from data.poems import split_verse_lines
from gpt2 import Tokenizer
from tasks.sonnet.verse.form import WEAK_WORDS, get_last_word
from tasks.sonnet.verse.overlap import estimate_ngram_probabilities
from tasks.sonnet.verse.pronunciation import (
    get_pronunciations,
    get_rhyme_sounds,
    get_stress_pattern,
    guess_rhyme_sounds,
    split_words,
)

ALLOWED_TOKEN = re.compile(r" ?[A-Za-z]+|'[a-z]*|[,;:!?-]")  # inside a line
TERMINATORS = ["\n", ",", ";", ":", ".", "?", "!"]  # the last three also end a sentence


def get_stem(word: str) -> str:
    """Return the first five letters, so that "mourn", "mourned" and "mourners" are equal."""
    return word[:5]


def estimate_token_syllables(token_text: str) -> int:
    """Return the syllables of a token that starts a word, and 0 for any other token."""
    starts_word = token_text[:1] == " " or token_text[:1].isupper()
    word = token_text.strip()
    if not (starts_word and word.isalpha()):
        return 0
    return len(get_stress_pattern(word.lower()))


class Lexicon:
    """The text of each token, and the tokens that may be a content word or a line's last word.

    `training_poems` supply archaic words, the frequencies of last words, and n-gram statistics.
    """

    def __init__(self, tokenizer: Tokenizer, training_poems: Sequence[str]) -> None:
        self.training_poems = training_poems
        self.training_words = {word for poem in training_poems for word in split_words(poem)}
        self.ngram_probabilities = estimate_ngram_probabilities(training_poems)
        self.terminator_ids = [tokenizer.encode(text)[0] for text in TERMINATORS]

        # Each of these four is (V,).
        texts = [tokenizer.decode([token_id]) for token_id in range(len(tokenizer))]
        self.token_texts = texts
        self.is_allowed = torch.tensor([bool(ALLOWED_TOKEN.fullmatch(text)) for text in texts])
        self.token_lengths = np.array([len(text.strip()) for text in texts])
        self.token_syllables = np.array([estimate_token_syllables(text) for text in texts])

        word_ids = {
            text[1:]: token_id
            for token_id, text in enumerate(texts)
            if re.fullmatch(" [a-z]{2,}", text) and self.is_word(text[1:])
        }
        self.content_ids_by_stem: dict[str, list[int]] = {}
        for word, token_id in word_ids.items():
            if len(word) > 2 and word not in ENGLISH_STOP_WORDS:
                self.content_ids_by_stem.setdefault(get_stem(word), []).append(token_id)

        # End words are single tokens, so one forward pass gives the probabilities of them all.
        end_words = [word for word in word_ids if get_rhyme_sounds(word) and word not in WEAK_WORDS]
        self.end_word_indices = {word: index for index, word in enumerate(end_words)}
        indices_by_sound: dict[str, list[int]] = {}
        for index, word in enumerate(end_words):
            for sound in get_rhyme_sounds(word):
                indices_by_sound.setdefault(sound, []).append(index)
        self.end_word_indices_by_sound = {
            sound: torch.tensor(indices) for sound, indices in indices_by_sound.items()
        }

        lines = [line for poem in training_poems for line in split_verse_lines(poem)]
        word_counts = Counter(map(get_last_word, lines))
        sound_counts = Counter(sound for word in word_counts for sound in get_rhyme_sounds(word))
        # Each of these four is (E,). The last two count the training lines that end on the word,
        # and the distinct last words of training lines that have its sound.
        self.end_word_ids = torch.tensor([word_ids[word] for word in end_words], dtype=torch.long)
        self.end_word_syllables = torch.tensor(
            [len(get_stress_pattern(word)) for word in end_words], dtype=torch.long
        )
        self.end_word_frequencies = torch.tensor([word_counts[word] for word in end_words])
        self.rhyme_partner_counts = torch.tensor(
            [min(sound_counts[sound] for sound in get_rhyme_sounds(word)) for word in end_words]
        )

    def is_word(self, word: str) -> bool:
        """Short words must occur in the training poems: the dictionary also lists abbreviations."""
        return word in self.training_words or (len(word) > 3 and bool(get_pronunciations(word)))

    def build_rhyme_mask(self, words: Sequence[str]) -> Tensor:
        """Return (E,): whether each end word shares a rhyme sound with one of `words`."""
        sounds = {sound for word in words for sound in guess_rhyme_sounds(word)}
        mask = torch.zeros_like(self.end_word_ids, dtype=torch.bool)
        for sound in sounds & self.end_word_indices_by_sound.keys():
            mask[self.end_word_indices_by_sound[sound]] = True
        return mask
