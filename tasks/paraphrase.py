"""Paraphrase: the prompt is a question, and the logits of the tokens yes and no classify.

Its tuned defaults are in tasks/options/paraphrase.py.
"""

from collections.abc import Sequence

from torch import Tensor

from data import InputError
from data.labelled import FIRST_NAMES, SECOND_NAMES
from data.tables import Column
from gpt2 import GPT2
from tasks.classification import Classification
from tasks.options import ParaphraseOptions
from tasks.prompts import Template

ANSWERS = (" no", " yes")  # with the space, as they follow the prompt's colon in real text
DATASETS = {"course": "qqp", "glue": "glue-qqp"}  # keys of data.sources.SOURCES
COURSE_LABELS = ("3919", "8505")  # the course scores the token ids of "no" and "yes"


def get_question_columns(column_names: tuple[str, str] | None) -> dict[str, Column]:
    """Return the two text columns: `column_names` (--text-columns), or those with usual names."""
    first, second = column_names or (None, None)
    return {
        "first question": Column.from_option(FIRST_NAMES, first, "--text-columns"),
        "second question": Column.from_option(SECOND_NAMES, second, "--text-columns"),
    }


class Paraphrase(Classification[ParaphraseOptions]):
    """The paraphrase task. Creating it reads and checks the files that `options` names."""

    submission_column = "Predicted_Is_Paraphrase"

    def __init__(self, options: ParaphraseOptions) -> None:
        template = Template(options.template, both_orders=options.both_orders)
        columns = get_question_columns(options.text_columns)
        super().__init__(options, DATASETS[options.dataset], columns, template)
        if options.head == "tokens" and not self.is_yes_or_no:
            options.reject_unused_options("head", "on labels that are not a yes and a no")
            self.data.read_log.add("The labels are not a yes and a no, so the head is linear.")

    @property
    def is_yes_or_no(self) -> bool:
        return len(self.labels) == 2 and self.labels.ordered

    def new_head(self, model: GPT2) -> Tensor | list[int]:
        """Return the token ids of no and yes, or with --head linear a (classes, W) matrix."""
        if self.options.head == "tokens" and self.is_yes_or_no:
            no_ids, yes_ids = (self.tokenizer.encode(answer) for answer in ANSWERS)
            if len(no_ids + yes_ids) > 2:
                raise InputError(
                    "this model has no single tokens for yes and no; use --head linear"
                )
            return no_ids + yes_ids
        return super().new_head(model)

    def get_submission_labels(self, split: str) -> Sequence[str] | None:
        """Return each class's spelling in the submission file of `split`, or None to write none."""
        if self.options.dataset == "glue" and split not in self.options.get_user_files():
            return None  # the course does not know GLUE's ids
        return COURSE_LABELS if self.is_yes_or_no else self.labels.names
