"""The options and tuned defaults of train_sentiment.py."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tasks.option_spec import Group, option
from tasks.options.base import InapplicableOptions, column_option
from tasks.options.classification import ClassifierOptions


@dataclass(frozen=True)
class SentimentOptions(ClassifierOptions):
    """Fine-tune GPT-2 to classify sentiment.

    Examples:

        python train_sentiment.py --demo
        python train_sentiment.py --dataset cfimdb --fine-tune-mode last-linear-layer
        python train_sentiment.py --train reviews.csv --loss tpo
    """

    task: ClassVar[str] = "sentiment"

    dataset: Literal["sst", "cfimdb"] = option(
        "sst",
        Group.COMMON,
        "SST has five classes and CFIMDB two. With --train, it only selects the tuned defaults.",
    )
    text_column: str | None = column_option("the texts")
    template: str = option(
        "Review: {}\nOverall, the movie was",
        Group.TASK,
        "The prompt template; {} is replaced by the text.",
        multiline=True,
    )
    clean: bool = option(True, Group.TASK, "Undo pre-tokenisation and replace HTML line breaks.")
    label_words: bool = option(
        True,
        Group.TASK,
        "Initialise the head from the embeddings of words such as `bad` and `good`.",
        neutral=False,
    )
    phrases: bool = option(
        False,
        Group.TASK,
        "Also train on the labelled phrases of the treebank (SST only).",
        neutral=False,
        training_only=True,
        restored_on_resume=True,
    )

    def get_tuned_defaults(self) -> dict[str, Any]:
        shared_defaults = super().get_tuned_defaults()
        if self.preset == "report":
            return shared_defaults | {"template": "{}", "clean": False, "label_words": False}

        # At a tie weight of 1, ties lower the middle label of a scale until it goes unpredicted.
        defaults: dict[str, Any] = {"batch_size": 16, "tie_weight": 0.2}
        if self.dataset == "sst":
            defaults.update(lr=6e-5, lm_weight=0.3, epochs=1, smoothing=0.5, dropout=0.0)
        if self.dataset == "cfimdb":
            defaults.update(lr=2e-4, lowest_lr_share=0.05, lm_weight=1.0, epochs=6, smoothing=0.3)
        if self.train:
            # Users' files are often so small that one epoch would be only a few steps.
            defaults.update(epochs=3, dropout=0.1)
        return defaults | shared_defaults

    def get_inapplicable_options(self) -> InapplicableOptions:
        yield from super().get_inapplicable_options()
        if self.dataset != "sst" or self.demo or self.train or self.preferences:
            yield "phrases", "unless the run trains on SST"
