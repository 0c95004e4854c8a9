"""The options and tuned defaults of train_sonnet.py."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tasks.losses import LOSSES
from tasks.option_spec import Group, Range, option
from tasks.options.base import InapplicableOptions
from tasks.options.generation import GenerationOptions


@dataclass(frozen=True)
class SonnetOptions(GenerationOptions):
    """Fine-tune GPT-2 to continue sonnets.

    Examples:

        python train_sonnet.py --prompt "The winter sun lies low upon the hill,"
        python train_sonnet.py --loss dpo-rk
        python train_sonnet.py --train poems.txt --decoding plain
    """

    task: ClassVar[str] = "sonnet"

    decoding: Literal["form", "plain"] = option(
        "form",
        Group.TASK,
        "Use a beam search that is constrained to metre and rhyme, or plain sampling.",
    )
    candidates: int | None = option(
        None,
        Group.TASK,
        "The beam size of that search. By default, 8 on a CPU and 32 on a GPU.",
        range=Range(1, 1024),
    )
    plain_samples: int | None = option(
        None,
        Group.TASK,
        "Samples per dev prompt for the final metrics of plain sampling. More reduce the variance.",
        range=Range(1, 1024),
    )
    pairs: Literal["lines", "ranked", "shakespeare"] = option(
        "lines",
        Group.PREFERENCE,
        "What a pair compares: two sampled lines, two sampled endings, "
        "or the true ending and a high-temperature sample.",
        training_only=True,
        restored_on_resume=True,
    )

    @property
    def compares_lines(self) -> bool:
        """Whether the pairs are single lines. Those of a file are whole endings by default."""
        if self.preferences and "pairs" not in self.overrides:
            return False
        return self.pairs == "lines" and LOSSES[self.loss].is_pairwise

    def get_tuned_defaults(self) -> dict[str, Any]:
        if self.preset == "report":
            return super().get_tuned_defaults() | {"decoding": "plain", "pairs": "shakespeare"}
        loss = LOSSES[self.loss]
        tunes_beta = "beta" in loss.tunable
        # As in TPO: the reward is a sum over tokens, and no reference model offsets its length.
        has_summed_reward = loss.has_nll_term and loss.reward == "logp"
        defaults: dict[str, Any] = {"epochs": 1}
        if self.preferences:
            defaults.update(pairs="ranked")

        if not self.compares_lines:
            defaults.update(batch_size=4)
            if loss.has_nll_term:
                defaults.update(lr=5e-4 if self.trains_adapters else 2e-4)
            else:
                # Without the NLL of a true poem, a high rate moves the model away from verse.
                defaults.update(lr=2.5e-5 if self.trains_adapters else 1e-5)
            if has_summed_reward and tunes_beta:
                defaults.update(beta=0.01)  # the margin of whole endings sums over 100 tokens
            return defaults

        defaults.update(batch_size=2, samples=8, dropout=0.0, tie_weight=0.3)
        defaults.update(lm_weight=0.3)  # the NLL of the true poem keeps the model's lines likely
        defaults.update(lr=1.5e-4 if loss.has_nll_term else 8e-5)
        if self.trains_adapters:
            defaults.update(lr=3e-4)
        if loss.reward == "log_ratio" and tunes_beta:
            defaults.update(beta=0.2)
        if loss.ties and tunes_beta:
            defaults.update(beta=0.3)  # a win must exceed the tie threshold, so margins are larger
        if loss.has_nll_term and "alpha" in loss.tunable:
            defaults.update(alpha=0.2)
        if has_summed_reward and tunes_beta:
            # A long line is unlikely already, so at a high β only short lines get a gradient.
            # The two NLL terms shrink with β, or they would dominate the preference term.
            defaults.update(beta=0.03, lm_weight=0.18)
            if "alpha" in loss.tunable:
                defaults.update(alpha=0.07)
        return defaults

    def get_inapplicable_options(self) -> InapplicableOptions:
        yield from super().get_inapplicable_options()
        if self.decoding == "plain":
            yield "candidates", "on --decoding plain"
        if not LOSSES[self.loss].is_pairwise:
            yield "pairs rounds kl_samples", f"on --loss {self.loss}"
        if not self.compares_lines:
            yield "lm_weight", "on sonnets, except with pairs of lines"
