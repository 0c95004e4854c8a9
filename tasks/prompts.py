"""Templates that wrap a classifier's texts in a prompt."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from data import InputError
from data.cleaning import clean_review
from gpt2 import Tokenizer


@dataclass(frozen=True)
class Template:
    """A prompt with a placeholder for each text. Its fields are saved with the model."""

    text: str  # with {} where each text goes; other braces are ordinary characters
    clean: bool = False  # whether `clean_texts` changes the texts
    both_orders: bool = False  # whether two texts are also encoded in reverse order

    @classmethod
    def create_bare(cls, text_count: int) -> "Template":
        """Return the template that only joins `text_count` texts with spaces."""
        return cls(" ".join(["{}"] * text_count))

    @cached_property
    def pieces(self) -> list[str]:
        """The literal text before, between and after the placeholders."""
        return self.text.split("{}")

    @property
    def text_count(self) -> int:
        return len(self.pieces) - 1

    def fill(self, texts: Sequence[str]) -> str:
        """Return the prompt with each `{}` replaced by the next of `texts`."""
        parts = zip(self.pieces, [*texts, ""], strict=False)
        return "".join(piece + text for piece, text in parts)

    def extract_texts(self, prompt: str) -> tuple[str, ...] | None:
        """Return the texts in a filled `prompt`, or None unless it splits in exactly one way."""
        pieces = list(map(re.escape, self.pieces))
        lazy_match = re.fullmatch("(.*?)".join(pieces), prompt, re.DOTALL)
        greedy_match = re.fullmatch("(.*)".join(pieces), prompt, re.DOTALL)
        if lazy_match and greedy_match and lazy_match.groups() == greedy_match.groups():
            return lazy_match.groups()
        return None

    def clean_texts(self, texts: Sequence[str]) -> list[str]:
        """Return `texts` without pre-tokenisation and HTML line breaks, if `clean` is set."""
        return [clean_review(text) if self.clean else text for text in texts]

    def encode(
        self, texts: Sequence[str], tokenizer: Tokenizer, context: int
    ) -> tuple[Sequence[int], bool]:
        """Return the prompt's token ids (T,), and whether a text was truncated to fit.

        Args:
            texts: One text for each `{}`. The template's own words are never truncated.
            tokenizer: The model's tokenizer.
            context: The maximum number of tokens.
        """
        texts = self.clean_texts(texts)
        was_truncated = False
        ids = tokenizer.encode(self.fill(texts))
        while len(ids) > context:
            if not any(texts):
                raise InputError(f"--template alone is longer than the model's {context} tokens")
            text_ids = [tokenizer.encode(text) for text in texts]
            longest_index = max(range(len(texts)), key=lambda index: len(text_ids[index]))
            length = len(text_ids[longest_index])
            excess = len(ids) - context
            # No text is truncated below an equal share of the context while another exceeds it.
            new_length = max(length - excess, context // len(texts))
            new_length = min(new_length, length - 1)
            truncated_text = tokenizer.decode(text_ids[longest_index][:new_length])
            texts[longest_index] = truncated_text.rstrip("\ufffd")  # an incomplete character
            was_truncated = True
            ids = tokenizer.encode(self.fill(texts))
        # An array takes a seventh of a list's memory, and none of the garbage collector's time.
        return array("i", ids or [tokenizer.end_of_text]), was_truncated
