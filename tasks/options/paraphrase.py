"""The options and tuned defaults of train_paraphrase.py."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tasks.option_spec import Group, option
from tasks.options.base import InapplicableOptions
from tasks.options.classification import ClassifierOptions


@dataclass(frozen=True)
class ParaphraseOptions(ClassifierOptions):
    """Fine-tune GPT-2 to tell whether two questions mean the same.

    Examples:

        python train_paraphrase.py --demo
        python train_paraphrase.py --limit 20000 --epochs 1 --loss dpo
        python train_paraphrase.py --train questions.csv --text-columns first second
    """

    task: ClassVar[str] = "paraphrase"

    dataset: Literal["course", "glue"] = option(
        "course",
        Group.COMMON,
        "The split of Quora Question Pairs to download: the course's or GLUE's.",
        neutral="course",
        restored_on_resume=True,
    )
    text_columns: tuple[str, str] | None = option(
        None, Group.DATA, "The columns of the two questions, by name or by 1-based index."
    )
    template: str = option(
        'Is "{}" a paraphrase of "{}"? Answer "yes" or "no":',
        Group.TASK,
        "The prompt template; each {} is replaced by a question.",
        multiline=True,
    )
    head: Literal["tokens", "linear"] = option(
        "tokens",
        Group.TASK,
        "Classify by the logits of the yes and no tokens, or by a separate linear head.",
    )
    both_orders: bool = option(
        True,
        Group.TASK,
        "Swap the two questions in every other epoch, and average both orders when predicting.",
    )

    def get_tuned_defaults(self) -> dict[str, Any]:
        shared_defaults = super().get_tuned_defaults()
        if self.preset == "report":
            return shared_defaults | {"both_orders": False}

        defaults: dict[str, Any] = {
            "lr": 5e-4,
            "lowest_lr_share": 0.05,
            "epochs": 3,
            "dropout": 0.0,
        }
        # A third of the prompt is the template, whose NLL soon falls to zero.
        defaults.update(lm_weight=1.5)
        uses_full_dataset = not (self.limit or self.train or self.preferences or self.demo)
        if uses_full_dataset and self.fine_tune_mode != "last-linear-layer":
            # Large batches and more epochs help only with this many examples.
            defaults.update(lr=8e-4, batch_size=128, epochs=4)
        defaults.update(shared_defaults)
        if "beta" in shared_defaults:
            defaults.update(beta=0.5)  # raised for the same reason as in any classifier, but less
        return defaults

    def get_inapplicable_options(self) -> InapplicableOptions:
        yield from super().get_inapplicable_options()
        if self.demo or self.train or self.preferences:
            yield "dataset", "beside --demo, --train or --preferences"
