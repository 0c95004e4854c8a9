"""RLHF, which DPO replaces: a Bradley-Terry reward model, and then a policy gradient.

A text is a prompt and an answer, padded with end tokens to T = 7. N counts texts.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from gpt2 import GPT2
from studies.lab.couplets import END, MAX_ANSWER_WORDS, PROMPT_WORDS, PROMPTS, TRAINING, encode
from studies.lab.laboratory import Laboratory
from tasks.batches import Example
from tasks.trainer import Trainer

REWARD_MODEL_LR = 3e-3
PROMPTS_PER_STEP, SAMPLES = 32, 4  # as many answers as DPO reads in a step


def pad_answer(ids: Sequence[int]) -> list[int]:
    return [*ids] + [END] * (MAX_ANSWER_WORDS - len(ids))


class RewardModel(nn.Module):
    def __init__(self, start: GPT2) -> None:
        super().__init__()
        self.body = deepcopy(start)
        self.head = nn.Linear(start.config.width, 1)

    def forward(self, texts: Tensor) -> Tensor:
        """(N, T) -> (N,)"""
        return self.head(self.body(texts)[:, -1]).squeeze(-1)

    def fit(self, batches: Iterable[Sequence[Example]]) -> None:
        """Bradley-Terry: -log σ(r_w - r_l), on the same batches that DPO would get."""
        optimizer = torch.optim.AdamW(self.parameters(), REWARD_MODEL_LR, fused=True)
        for batch in batches:
            texts = [
                [*example.prompt, *pad_answer(example.answers[index])]
                for example in batch
                for pair in example.pairs
                for index in (pair.chosen, pair.rejected)
            ]
            chosen, rejected = self(torch.tensor(texts)).view(-1, 2).T
            optimizer.zero_grad()
            (-nn.functional.logsigmoid(chosen - rejected).mean()).backward()
            optimizer.step()


class PolicyGradient:
    """REINFORCE on the reward model's reward - β·KL. It uses the trainer's optimiser."""

    def __init__(
        self, lab: Laboratory, trainer: Trainer, batches: Iterable[Sequence[Example]]
    ) -> None:
        torch.manual_seed(trainer.settings.seed)
        self.trainer = trainer
        self.reference = lab.reference_model
        self.prompts = torch.tensor([encode(PROMPTS[index]) for index in TRAINING])
        self.reward_model = RewardModel(self.reference)
        self.reward_model.fit(batches)

    def step(self, learning_rate: float) -> None:
        model = self.trainer.scorer.model
        beta = self.trainer.hyperparameters["beta"]
        prompts = self.prompts[torch.randperm(len(self.prompts))[:PROMPTS_PER_STEP]]
        texts = sample_answers(model, prompts.repeat_interleave(SAMPLES, dim=0))
        logps = compute_answer_logps(model, texts)
        with torch.no_grad():
            log_ratio = logps - compute_answer_logps(self.reference, texts)
            rewards = (self.reward_model(texts) - beta * log_ratio).view(-1, SAMPLES)
            advantages = rewards - rewards.mean(dim=1, keepdim=True)  # per prompt
        (-(advantages.flatten() * logps).mean()).backward()
        self.trainer.update(torch.tensor(learning_rate))


@torch.no_grad()
def sample_answers(model: GPT2, texts: Tensor) -> Tensor:
    """Sample an answer to each prompt: (N, 3) -> (N, T)."""
    for _ in range(MAX_ANSWER_WORDS):
        tokens = model.logits(model(texts)[:, -1]).softmax(dim=-1).multinomial(1)
        texts = torch.cat([texts, tokens.where(texts[:, -1:] != END, END)], dim=1)
    return texts


def compute_answer_logps(model: GPT2, texts: Tensor) -> Tensor:
    """(N, T) -> (N,). What follows the first end token is padding."""
    logps = model.logits(model(texts[:, :-1])).log_softmax(dim=-1).gather(-1, texts[:, 1:, None])
    return (logps.squeeze(-1) * (texts[:, :-1] != END))[:, PROMPT_WORDS - 1 :].sum(dim=-1)
