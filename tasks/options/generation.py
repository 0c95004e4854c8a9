"""The options that the tasks that generate text share."""

import os
from dataclasses import dataclass, fields
from typing import Literal

from data import InputError
from gpt2 import Sampling
from tasks.losses import LOSSES
from tasks.option_spec import AT_LEAST_ONE, NON_NEGATIVE, Group, Range, option
from tasks.options.base import InapplicableOptions, Options, column_option

MAX_PROMPT_BYTES = 700  # a token has at least one byte, so the context has space for an answer
MIN_SAMPLES_FOR_TIES = 3  # two for the tie, and another for a clear pair


@dataclass(frozen=True)
class GenerationOptions(Options):
    """Fine-tune GPT-2 to generate text."""

    text_column: str | None = column_option("the texts or poems")
    prompt: str | None = option(
        None,
        Group.COMMON,
        r"After training, also continue this text. Type a newline as \n, or in a poem as ` / `.",
        multiline=True,
    )
    max_new_tokens: int = option(
        192,
        Group.SAMPLING,
        "The maximum length of a sample. A sonnet's last eleven lines take about 120 tokens.",
        range=AT_LEAST_ONE,
        restored_on_resume=True,
    )
    temperature: float = option(
        0.9,
        Group.SAMPLING,
        "Sampling temperature; 0 is greedy decoding.",
        range=NON_NEGATIVE,
        restored_on_resume=True,
    )
    top_k: int = option(
        0,
        Group.SAMPLING,
        "Sample among the k most likely tokens; 0 disables the filter.",
        range=NON_NEGATIVE,
    )
    top_p: float = option(
        0.9,
        Group.SAMPLING,
        "Nucleus sampling: sample among the most likely tokens with this total probability.",
        range=Range(0, 1, excludes_minimum=True),
        restored_on_resume=True,
    )
    repetition_penalty: float = option(
        1.0,
        Group.SAMPLING,
        "Divide the probability of a token that is already in the text by this factor.",
        range=AT_LEAST_ONE,
    )
    no_repeat_ngram: int = option(
        0,
        Group.SAMPLING,
        "Forbid repeating an n-gram of this many tokens; 0 allows repeats.",
        range=NON_NEGATIVE,
    )

    samples: int = option(
        4,
        Group.PREFERENCE,
        "Samples per prompt or line, which are ranked into pairs.",
        range=Range(2, 64),
        restored_on_resume=True,
    )
    rounds: int = option(
        1,
        Group.PREFERENCE,
        "The number of rounds. Each samples pairs from the current model and trains on them.",
        range=Range(1, 1024),
        neutral=1,
        training_only=True,
        restored_on_resume=True,
    )
    ties: Literal["mixed", "closest", "disagree", "correct"] = option(
        "mixed",
        Group.PREFERENCE,
        "Which two samples form a tie: the closest in score, "
        "two that two scores rank in opposite order, "
        "two correct ones, or a mixture.",
        training_only=True,
        restored_on_resume=True,
    )
    kl_samples: int = option(
        256,
        Group.PREFERENCE,
        "Samples for estimating the KL divergence from the starting model; 0 skips it.",
        range=NON_NEGATIVE,
        neutral=0,
        training_only=True,
    )

    def get_sampling(self) -> Sampling:
        """Return the sampling options in the form that `gpt2.generate` takes."""
        return Sampling(**{entry.name: getattr(self, entry.name) for entry in fields(Sampling)})

    def validate(self) -> None:
        if self.fine_tune_mode == "last-linear-layer":
            raise InputError(
                "--fine-tune-mode last-linear-layer: a language model has no head of its own; "
                "use full-model or lora"
            )
        if self.prompt is not None:
            byte_count = len(os.fsencode(self.prompt.strip()))
            if not 0 < byte_count <= MAX_PROMPT_BYTES:
                raise InputError(
                    f"--prompt needs 1 to {MAX_PROMPT_BYTES} bytes of text, got {byte_count}"
                )
        samples_ties = LOSSES[self.loss].ties and not self.preferences
        if samples_ties and self.samples < MIN_SAMPLES_FOR_TIES:
            raise InputError(
                f"--loss {self.loss} needs --samples {MIN_SAMPLES_FOR_TIES} or more to find ties, "
                f"got {self.samples}"
            )
        super().validate()

    def get_inapplicable_options(self) -> InapplicableOptions:
        yield from super().get_inapplicable_options()
        if self.temperature == 0:
            yield "top_k top_p", "at --temperature 0"
        trains_on_ties = LOSSES[self.loss].ties or self.ties_as_clear
        if not trains_on_ties or self.preferences:
            yield "ties", "unless the run makes ties and trains on them"
        if self.preferences:
            yield "rounds", "on the pairs of a file"
        if not (self.get_user_files() or self.data_dir):
            yield "text_column", "without a file of your own"
