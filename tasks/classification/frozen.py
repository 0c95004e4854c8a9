"""`--fine-tune-mode last-linear-layer`: a head that learns from features computed once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpt2 import GPT2, Runtime
from tasks.batches import Example
from tasks.scoring import ClassScorer, Scores


class FrozenClassScorer(ClassScorer):
    """Caches each prompt's features. The head is `initial_head + head @ preconditioner`.

    The arguments are those of `ClassScorer`. Only `head` is trained, and it starts at zero.
    """

    def __init__(
        self, model: GPT2, runtime: Runtime, token_budget: int, head: Tensor | list[int]
    ) -> None:
        if not isinstance(head, Tensor):  # the embedding is frozen, so a copy learns instead
            head = model.token_embedding.weight[head].detach()
        super().__init__(model, runtime, token_budget, torch.zeros_like(head))
        self.requires_grad_(False)
        self.head.requires_grad_(True)
        self.initial_head = head.to(runtime.device)  # (classes, W)
        self.preconditioner = torch.eye(head.size(1), device=runtime.device)  # (W, W)
        self.feature_cache: dict[tuple[int, ...], Tensor] = {}  # by the prompt's token ids

    def compute_features(self, examples: Sequence[Example]) -> Tensor:
        """Return the features (examples, W). Only uncached prompts go through the model."""
        cache = self.feature_cache
        new_examples = [example for example in examples if tuple(example.prompt) not in cache]
        if new_examples:
            self.cache_features(new_examples, super().compute_features(new_examples))
        return torch.stack([cache[tuple(example.prompt)] for example in examples])

    def cache_features(self, examples: Sequence[Example], features: Tensor) -> None:
        """Store `features` (examples, W) under the prompts of `examples`."""
        prompts = (tuple(example.prompt) for example in examples)
        self.feature_cache.update(zip(prompts, features, strict=True))

    def fit_preconditioner(self, examples: Sequence[Example], features: Tensor) -> None:
        """Cache the `features` (examples, W) of the training set, and fit a whitening to them.

        A few directions of GPT-2's hidden states are hundreds of times larger than the rest, and
        a learning rate that suits those is too small for all others. The preconditioner shrinks
        them. It is linear, so the head is still one matrix.
        """
        self.cache_features(examples, features)
        variances, directions = torch.linalg.eigh(features.double().T @ features.double())
        variances = variances.clamp(min=0) / len(features)  # (W,), ascending
        # Directions with less variance than the damping are scaled almost equally.
        shrunk_count = max(1, min(features.shape) // 24)
        damping = variances[-shrunk_count].clamp(min=1e-7 * variances[-1])
        whitening = (directions / (variances + damping).sqrt()) @ directions.T
        self.preconditioner = whitening.to(self.initial_head)

    def shift_head(self, change: Tensor) -> None:
        self.initial_head = self.initial_head + change

    def get_head_weight(self) -> Tensor:
        return self.initial_head + super().get_head_weight() @ self.preconditioner

    def score(self, examples: Sequence[Example], activity: str = "scoring") -> list[Tensor]:
        with torch.no_grad():
            features = self.compute_features(examples).to(self.runtime.device)
            return list(self.compute_class_logps(features).cpu())

    def build_inputs(
        self, examples: Sequence[Example], with_prompt_nll: bool = False
    ) -> Sequence[Any]:
        return [self.compute_features(examples)]

    def forward(self, features: Tensor) -> Scores:  # type: ignore[override]
        return Scores(self.compute_class_logps(features).flatten())
