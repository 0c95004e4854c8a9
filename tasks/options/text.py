"""The options and tuned defaults of train_text.py."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from data import InputError
from tasks.losses import LOSSES
from tasks.option_spec import AT_LEAST_ONE, Group, option
from tasks.options.base import InapplicableOptions, path_option
from tasks.options.generation import GenerationOptions


@dataclass(frozen=True)
class TextOptions(GenerationOptions):
    """Fine-tune GPT-2 on plain text, instructions or preferences, or towards a reward.

    Examples:

        python train_text.py --demo
        python train_text.py --prompts prompts.txt --reward my_reward.py:score --loss dpo
        python train_text.py --preferences pairs.jsonl --loss dpo
        python train_text.py --train book.txt --from-scratch
    """

    task: ClassVar[str] = "text"

    demo: bool = option(
        False,
        Group.COMMON,
        "Steer distilgpt2 towards positive reviews with DPO, "
        "on bundled prompts and a bundled reward.",
        neutral=False,
    )
    prompts: Path | None = path_option(
        Group.COMMON, "The prompts for steering: a table, or one prompt per line."
    )
    reward: str | None = option(
        None,
        Group.COMMON,
        "The reward for steering: FILE.py:FUNCTION, which is called with a prompt and an answer, "
        "or RUN:LABEL for the probability that a classifier gives to LABEL.",
    )
    second_reward: str | None = option(
        None, Group.TASK, "A second reward, which is reported and is used by --ties disagree."
    )
    success_above: float = option(
        0.5, Group.TASK, "The reward above which an answer counts as a success."
    )
    prompts_per_round: int = option(
        160,
        Group.PREFERENCE,
        "Prompts that each round samples answers to, taken in a shuffled order.",
        range=AT_LEAST_ONE,
        training_only=True,
    )
    triples: bool = option(
        False,
        Group.PREFERENCE,
        "Use the best sample as the gold answer and the second best as the chosen one. "
        "Otherwise the best is both.",
        neutral=False,
        training_only=True,
        restored_on_resume=True,
    )
    sequence_length: int = option(
        256,
        Group.TASK,
        "The length in tokens of the sequences that plain text is split into.",
        range=AT_LEAST_ONE,
    )
    from_scratch: bool = option(
        False,
        Group.MODEL,
        "Start from random weights. Only the tokenizer comes from --model; sizes come from --set.",
    )

    @classmethod
    def get_default_loss(cls, overrides: Mapping[str, Any]) -> str:
        return "dpo" if overrides.get("demo") else cls.loss

    @property
    def steers(self) -> bool:
        """Whether the run trains on its own samples, ranked by a reward."""
        return bool(self.demo or self.prompts or self.reward)

    @property
    def reads_prompt_columns(self) -> bool:
        return True  # tables of instructions and of prompts have them too

    def get_user_files(self) -> dict[str, Path]:
        files = super().get_user_files()
        if self.prompts is not None:
            files["prompts"] = self.prompts
        return files

    def get_tuned_defaults(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        if self.demo:
            defaults.update(model="distilbert/distilgpt2")
        if self.preset == "report":
            return defaults | super().get_tuned_defaults()
        loss = LOSSES[self.loss]
        defaults.update(epochs=1, batch_size=8)

        if not self.steers:  # plain text, instructions or a file of preferences
            defaults.update(lr=5e-4 if self.trains_adapters else 1e-4)
            if self.from_scratch:
                defaults.update(lr=3e-3, epochs=3)
            if not loss.has_nll_term:
                # Without the NLL of a gold answer, a high rate moves the model away from the data.
                defaults.update(lr=5e-5 if self.trains_adapters else 1e-5)
            return defaults

        defaults.update(rounds=2, samples=8, max_new_tokens=20, dropout=0.0)
        defaults.update(ties="closest", tie_weight=0.25)
        # Unfiltered samples follow the model's own distribution, so they also estimate the KL.
        defaults.update(temperature=1.0, top_p=1.0)
        if not loss.has_nll_term:
            defaults.update(lr=5e-5)  # a higher rate reduces the diversity of the samples
        elif loss.is_pairwise:
            defaults.update(lr=1.2e-4, triples=True)
        else:
            defaults.update(lr=2e-4)
        if self.trains_adapters:
            defaults.update(lr=5e-4)
        if loss.has_nll_term and "alpha" in loss.tunable:
            defaults.update(alpha=0.1)
        if loss.reward == "logp" and "beta" in loss.tunable:
            defaults.update(beta=0.02)  # the margin sums over 20 tokens
        if loss.has_nll_term and loss.reward == "mean_logp" and "beta" in loss.tunable:
            defaults.update(beta=0.5)
        return defaults

    def validate(self) -> None:
        if self.steers and not self.demo and not (self.prompts and self.reward):
            missing = "--reward" if self.prompts else "--prompts"
            raise InputError(f"steering needs both --prompts and --reward; {missing} is missing")
        if self.ties == "disagree" and not self.second_reward:
            raise InputError("--ties disagree needs --second-reward")
        if self.from_scratch and self.trains_adapters:
            raise InputError(
                f"--fine-tune-mode {self.fine_tune_mode} would leave the random "
                "weights of --from-scratch frozen; "
                "use full-model"
            )
        super().validate()

    def get_inapplicable_options(self) -> InapplicableOptions:
        yield from super().get_inapplicable_options()
        yield "data_dir lm_weight", "on train_text.py"
        if self.steers:
            yield "train preferences chosen_column rejected_column kl_samples", "on steering"
        else:
            yield "samples rounds ties prompts_per_round triples", "without a reward"
            yield "second_reward success_above", "without a reward"
        if self.steers or self.preferences:
            yield "from_scratch sequence_length text_column", "except on plain text"
        if self.preferences:
            yield "train", "beside --preferences (train on it first, and give that run as --model)"
        if not LOSSES[self.loss].is_pairwise:
            yield "kl_samples triples", f"on --loss {self.loss}"
