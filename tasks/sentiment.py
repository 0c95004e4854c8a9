"""Sentiment: a linear head on the last token of a review.

Its tuned defaults are in tasks/options/sentiment.py.
"""

import torch
from torch import Tensor

from data.labelled import TEXT_NAMES
from data.labels import NUMBER
from data.tables import Column
from gpt2 import GPT2
from tasks.classification import Classification
from tasks.options import SentimentOptions
from tasks.prompts import Template

# What a reviewer would write after the template's cue, for each step of a numeric scale.
LABEL_WORDS = {
    2: ["bad", "good"],
    3: ["bad", "okay", "good"],
    4: ["terrible", "bad", "good", "great"],
    5: ["terrible", "bad", "okay", "good", "great"],
}


def get_review_columns(column_name: str | None) -> dict[str, Column]:
    """Return the text column: `column_name` (--text-column), or one with a usual name."""
    return {"text": Column.from_option(TEXT_NAMES, column_name, "--text-column")}


class Sentiment(Classification[SentimentOptions]):
    """The sentiment task. Creating it reads and checks the files that `options` names."""

    submission_column = "Predicted_Sentiment"

    def __init__(self, options: SentimentOptions) -> None:
        template = Template(options.template, clean=options.clean)
        super().__init__(
            options, options.dataset, get_review_columns(options.text_column), template
        )
        self.label_words = LABEL_WORDS.get(len(self.labels)) if self.labels.ordered else None
        if self.label_words is None and not any(map(NUMBER.fullmatch, self.labels.names)):
            self.label_words = [name.casefold() for name in self.labels.names]
        if self.label_words is None:
            options.reject_unused_options(
                "label_words", "on these classes, which no words stand for"
            )

    def new_head(self, model: GPT2) -> Tensor | list[int]:
        """Return the label words' embeddings (classes, W) in `model`, which classify untrained."""
        if self.label_words is None or not self.options.label_words:
            return super().new_head(model)
        embedding = model.token_embedding.weight.detach()
        word_ids = [self.tokenizer.encode(f" {word}") for word in self.label_words]
        head = torch.stack([embedding[ids].mean(dim=0) for ids in word_ids])
        return head - head.mean(dim=0)  # the softmax is invariant to a shift of all rows
