"""Every training objective, as a pure function from log-probabilities to one loss per pair.

To add one, write a function under `@register`; every script then accepts its name.
docs/losses.md derives each formula. In the docstrings, for an answer to a prompt,

    s = its summed log-probability      m = s / its number of tokens      r = s - s_reference

and w, l, g mark the chosen (winning), rejected (losing) and gold answers. d = β(r_w - r_l).
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch.nn.functional as F
from torch import Tensor


class LossError(ValueError):
    """A loss reads something that it did not register, or cannot work with a setting."""


@dataclass(frozen=True)
class Answers:
    """One answer of each pair in a batch. Every tensor is (pairs,)."""

    logp: Tensor  # s
    reference_logp: Tensor | None
    tokens: Tensor  # n
    step_tokens: Tensor | float  # the mean of `tokens` over the whole optimiser step

    @property
    def mean_logp(self) -> Tensor:  # m
        return self.logp / self.tokens

    @property
    def log_ratio(self) -> Tensor:  # r
        if self.reference_logp is None:
            raise LossError(
                "it reads the reference model's scores; register it with reference=True"
            )
        return self.logp - self.reference_logp

    @property
    def mean_log_ratio(self) -> Tensor:  # r / n
        return self.log_ratio / self.tokens

    @property
    def nll(self) -> Tensor:
        """Scaled so that its mean over the step's pairs is the mean over the step's tokens."""
        return -self.logp / self.step_tokens


class Pairs(Protocol):
    """What a loss may read. In a run, this is a `PairTable` from batches.py."""

    @property
    def gold(self) -> Answers: ...
    @property
    def chosen(self) -> Answers: ...
    @property
    def rejected(self) -> Answers: ...
    @property
    def mismatched(self) -> Answers: ...  # another prompt's answer, scored after this prompt
    @property
    def tie(self) -> Tensor: ...  # True where neither of chosen and rejected is better
    @property
    def share(self) -> Tensor: ...  # of the step's loss; 0 for pairs that only pad the batch


TieModel = Callable[..., tuple[Tensor, Tensor]]  # d, ν -> log P(win), log P(tie)
Reward = Literal["log_ratio", "mean_log_ratio", "logp", "mean_logp"]  # of `Answers`; times β


@dataclass(frozen=True)
class Loss:
    """All that the rest of the project knows about a loss."""

    function: Callable[..., Tensor]
    reads: tuple[str, ...]  # the answers that must be scored
    reference: bool  # whether it compares with the starting model
    ties: bool  # whether it can learn from tied pairs
    tie_model: TieModel | None
    tie_keywords: tuple[str, ...]  # those of its keywords that the tie model takes after d
    reward: Reward  # which property of an answer, times β, is logged as its reward
    defaults: dict[str, Any]  # its keyword arguments, each of which is an option

    @property
    def is_pairwise(self) -> bool:
        return self.reads != ("gold",)

    @property
    def has_nll_term(self) -> bool:
        return "gold" in self.reads

    @property
    def tunable(self) -> set[str]:
        """The keywords that a task may tune. A default other than the conventional one is kept."""
        conventional = {"beta": 1.0 if self.reward == "mean_logp" else 0.1, "alpha": 1.0}
        return {name for name, value in conventional.items() if self.defaults.get(name) == value}


LOSSES: dict[str, Loss] = {}
PAIR = ("chosen", "rejected")


def register(
    name: str,
    reads: tuple[str, ...] = PAIR,
    reference: bool = False,
    ties: bool = False,
    tie_model: TieModel | None = None,
    reward: Reward | None = None,
) -> Callable[[Any], Callable[..., Tensor]]:
    """Return a decorator that offers a function as `--loss NAME`. `Loss` describes the arguments.

    The function takes `Pairs` and keywords with defaults, and returns one loss for each pair.
    """

    def add_loss(function: Any) -> Callable[..., Tensor]:
        _, *keywords = inspect.signature(function).parameters.values()
        defaults = {keyword.name: keyword.default for keyword in keywords}
        LOSSES[name] = Loss(
            function=function,
            reads=reads,
            reference=reference,
            ties=ties or tie_model is not None,
            tie_model=tie_model,
            tie_keywords=find_tie_keywords(tie_model, list(defaults)) if tie_model else (),
            reward=reward or ("log_ratio" if reference else "logp"),
            defaults=defaults,
        )
        return function

    return add_loss


def find_tie_keywords(tie_model: TieModel, keywords: list[str]) -> tuple[str, ...]:
    """Match the parameters of `tie_model` with a loss's `keywords`, by name or by elimination."""
    _, *parameters = inspect.signature(tie_model).parameters
    if set(parameters) <= set(keywords):
        return tuple(parameters)
    candidates = [keyword for keyword in keywords if keyword != "beta"]
    if len(parameters) == len(candidates) == 1:
        return tuple(candidates)
    raise LossError(f"the tie model takes {parameters}, but the loss has the keywords {keywords}")


def reward_margin(pairs: Pairs, beta: float) -> Tensor:
    """Return d (pairs,): the chosen answer's implicit reward less the rejected one's."""
    return beta * (pairs.chosen.log_ratio - pairs.rejected.log_ratio)


@register("ce", reads=("gold",))
def cross_entropy(pairs: Pairs) -> Tensor:
    """NLL(gold)"""
    return pairs.gold.nll


@register("dpo", reference=True)
def dpo(pairs: Pairs, *, beta: float = 0.1) -> Tensor:
    """-log σ(d)"""
    return -F.logsigmoid(reward_margin(pairs, beta))


@register("tpo", reads=("gold", *PAIR))
def tpo(pairs: Pairs, *, beta: float = 0.1, alpha: float = 1.0) -> Tensor:
    """-log σ(β(s_w - s_l)) + α·NLL(gold)"""
    margin = beta * (pairs.chosen.logp - pairs.rejected.logp)
    return -F.logsigmoid(margin) + alpha * pairs.gold.nll


@register("tpo-l", reads=("gold", *PAIR), reward="mean_logp")
def tpo_l(pairs: Pairs, *, beta: float = 1.0, gamma: float = 0.5, alpha: float = 1.0) -> Tensor:
    """-log σ(β(m_w - m_l) - γ) + α·NLL(gold)"""
    return simpo(pairs, beta=beta, gamma=gamma) + alpha * pairs.gold.nll


def rao_kupper(d: Tensor, nu: float) -> tuple[Tensor, Tensor]:
    """log P(win) and log P(tie), where a win must clear a threshold of ln ν.

    P(win) = σ(d - ln ν)        P(tie) = (ν² - 1)·P(win)·P(lose)
    """
    if nu <= 1:
        raise LossError(f"--nu {nu} gives ties no probability; Rao-Kupper needs more than 1")
    win, lose = F.logsigmoid(d - math.log(nu)), F.logsigmoid(-d - math.log(nu))
    return win, win + lose + math.log(nu**2 - 1)


def davidson(d: Tensor, nu: float) -> tuple[Tensor, Tensor]:
    """log P(win) and log P(tie), where win : lose : tie = 1 : e^(-d) : 2ν·e^(-d/2)."""
    tie = math.log(2 * nu) - d / 2
    log_total = (-F.logsigmoid(d)).logaddexp(tie)  # log(1 + e^(-d) + 2ν·e^(-d/2))
    return -log_total, tie - log_total


@register("dpo-rk", reference=True, tie_model=rao_kupper)
def dpo_rk(pairs: Pairs, *, beta: float = 0.1, nu: float = 3.0) -> Tensor:
    """-log P(what was observed), under Rao and Kupper's model."""
    win, tie = rao_kupper(reward_margin(pairs, beta), nu)
    return -tie.where(pairs.tie, win)


@register("dpo-d", reference=True, tie_model=davidson)
def dpo_d(pairs: Pairs, *, beta: float = 0.1, nu: float = 1.0) -> Tensor:
    """-log P(what was observed), under Davidson's model."""
    win, tie = davidson(reward_margin(pairs, beta), nu)
    return -tie.where(pairs.tie, win)


# The baselines of the TPO paper.


@register("ipo", reference=True, reward="mean_log_ratio")
def ipo(pairs: Pairs, *, beta: float = 0.1) -> Tensor:
    """(r_w/n_w - r_l/n_l - 1/(2β))², with n the number of tokens."""
    gap = pairs.chosen.mean_log_ratio - pairs.rejected.mean_log_ratio
    return (gap - 1 / (2 * beta)).square()


@register("slic")
def slic(pairs: Pairs, *, delta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """max(0, δ - (s_w - s_l)) + α·NLL(chosen)"""
    return (delta - (pairs.chosen.logp - pairs.rejected.logp)).relu() + alpha * pairs.chosen.nll


@register("cpo")
def cpo(pairs: Pairs, *, beta: float = 0.1) -> Tensor:
    """-log σ(β(s_w - s_l)) + NLL(chosen)"""
    return -F.logsigmoid(beta * (pairs.chosen.logp - pairs.rejected.logp)) + pairs.chosen.nll


@register("simpo", reward="mean_logp")
def simpo(pairs: Pairs, *, beta: float = 2.0, gamma: float = 0.5) -> Tensor:
    """-log σ(β(m_w - m_l) - γ)"""
    return -F.logsigmoid(beta * (pairs.chosen.mean_logp - pairs.rejected.mean_logp) - gamma)


@register("orpo", reward="mean_logp")
def orpo(pairs: Pairs, *, beta: float = 0.1) -> Tensor:
    """NLL(chosen) - β·log σ(logit(e^m_w) - logit(e^m_l))"""

    def log_odds(answers: Answers) -> Tensor:
        m = answers.mean_logp.clamp(max=-1e-6)  # a certain answer would have infinite odds
        return m - (-m.expm1()).log()

    return pairs.chosen.nll - beta * F.logsigmoid(log_odds(pairs.chosen) - log_odds(pairs.rejected))


@register("kto", reads=(*PAIR, "mismatched"), reference=True)
def kto(pairs: Pairs, *, beta: float = 0.1) -> Tensor:
    """The mean of 1 - σ(β(r_w - z)) and 1 - σ(β(z - r_l)), with z an estimate of the KL."""
    mean = pairs.mismatched.log_ratio @ pairs.share / pairs.share.sum().clamp(min=1e-9)
    z = mean.clamp(min=0).detach()
    gain = (beta * (pairs.chosen.log_ratio - z)).sigmoid()
    avoided = (beta * (z - pairs.rejected.log_ratio)).sigmoid()
    return 1 - (gain + avoided) / 2
