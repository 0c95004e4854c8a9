"""The options and tuned defaults that all classifiers share."""

from dataclasses import dataclass
from typing import Any

from tasks.losses import LOSSES
from tasks.option_spec import NON_NEGATIVE, UNIT_INTERVAL, Group, Range, option
from tasks.options.base import InapplicableOptions, Options, column_option


@dataclass(frozen=True)
class ClassifierOptions(Options):
    """Fine-tune GPT-2 as a classifier."""

    demo: bool = option(
        False,
        Group.COMMON,
        "Use a small, bundled, model-labelled data set, which is not a benchmark.",
        neutral=False,
    )
    label_column: str | None = column_option("the labels")
    ordered: bool = option(
        True,
        Group.DATA,
        "Treat integer labels and known scales as ordinal. Use --no-ordered for categories.",
        neutral=False,
    )
    smoothing: float = option(
        0.0,
        Group.LOSS,
        "Label smoothing for ordinal classes: "
        "the cross-entropy target is softmax(-distance / smoothing); 0 is one-hot.",
        range=NON_NEGATIVE,
        neutral=0,
        training_only=True,
        restored_on_resume=True,
    )
    tie_share: float = option(
        0.02,
        Group.PREFERENCE,
        "With two classes or unordered ones: the fraction of examples, the most ambiguous, "
        "that become ties.",
        range=Range(0, 1, excludes_minimum=True),
        training_only=True,
    )
    average_share: float = option(
        0.0,
        Group.TRAINING,
        "Evaluate and save the mean of the weights over this last fraction of the steps; "
        "0 disables averaging.",
        range=UNIT_INTERVAL,
        neutral=0,
        training_only=True,
        restored_on_resume=True,
    )

    def get_tuned_defaults(self) -> dict[str, Any]:
        """Return the defaults of any classifier. They take precedence over those of a data set."""
        if self.preset == "report":
            return super().get_tuned_defaults()
        loss = LOSSES[self.loss]
        defaults: dict[str, Any] = {}
        if self.trains_adapters:
            defaults.update(lr=5e-4, lowest_lr_share=1.0)
        if self.epochs == 1:
            defaults.update(dropout=0.0)  # no example is seen twice, so none is memorised
        if self.demo:
            defaults.update(batch_size=8, epochs=2)
        if self.fine_tune_mode == "last-linear-layer":
            defaults.update(lr=3e-3, epochs=10, lowest_lr_share=1.0, lm_weight=0.0)
            if loss.reference:
                # A reward is β times a change in the logits, and β is only 0.1.
                defaults.update(lr=3e-2)
        elif loss.reward == "log_ratio" and "beta" in loss.tunable:
            # At β = 0.1 the loss of easy pairs never saturates, and rare classes go unpredicted.
            defaults.update(beta=1.0)
        return defaults

    def get_inapplicable_options(self) -> InapplicableOptions:
        yield from super().get_inapplicable_options()
        loss = LOSSES[self.loss]
        if loss.is_pairwise or self.preferences:
            yield "smoothing", "on preferences"
        if not loss.ties or self.ties_as_clear or self.preferences:
            yield "tie_share", "unless the run makes ties for a loss that models them"
        if self.preferences:
            yield "train", "beside --preferences"
        if self.demo:
            yield "data_dir", "beside --demo"
