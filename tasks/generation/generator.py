"""A language model with its tokenizer and sampling settings."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from data import InputError
from data.chat import CHAT_TEMPLATE, PromptFormat
from gpt2 import GPT2, Sampling, Tokenizer, generate, pretrained
from gpt2.saving import Export, Head, export_model
from tasks.scoring import TextScorer


@dataclass(frozen=True)
class TextGenerator:
    """Samples and scores text. Use `dataclasses.replace` for another seed or other sampling.

    Attributes:
        scorer: Holds the model and its runtime, and computes the log-probabilities of answers.
        tokenizer: The model's tokenizer.
        sampling: The temperature and the filters.
        max_new_tokens: The maximum length of a sampled answer.
        seed: Seeds every call, so equal prompts in equal order give equal samples.
    """

    scorer: TextScorer
    tokenizer: Tokenizer
    sampling: Sampling
    max_new_tokens: int
    seed: int

    @property
    def model(self) -> GPT2:
        return self.scorer.model

    def replace_model(self, model: GPT2) -> Self:
        """Return a generator with the same settings for `model`, which is on the same device."""
        scorer = TextScorer(model, self.scorer.runtime, self.scorer.token_budget)
        return replace(self, scorer=scorer)

    def sample_ids(self, prompts: Sequence[str]) -> list[list[int]]:
        """Sample one answer to each of `prompts`. Only a finished answer has the end token."""
        prompt_ids = [self.tokenizer.encode_prompt(prompt) for prompt in prompts]
        max_length = max(map(len, prompt_ids), default=0)
        context = self.model.config.context
        if max_length >= context:
            raise InputError(
                f"a prompt has {max_length} tokens, which fills all of the model's {context} tokens"
            )
        return generate(
            self.model,
            self.tokenizer,
            prompt_ids,
            self.max_new_tokens,
            self.sampling,
            self.seed,
            self.scorer.runtime,
        )

    def sample(self, prompts: Sequence[str]) -> list[str]:
        """Sample one answer to each of `prompts`, as text without the prompt or the end token."""
        return [self.tokenizer.decode_answer(ids) for ids in self.sample_ids(prompts)]

    def complete_prompts(self, prompts: Sequence[str]) -> list[str]:
        """Return each of `prompts` followed by a sampled answer."""
        answers = self.sample(prompts)
        return [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]

    def can_complete(self, prompt: str) -> bool:
        """Return whether `prompt` is not empty and leaves room in the context for an answer."""
        return 0 < len(self.tokenizer.encode(prompt)) < self.model.config.context

    def predict(self, prompts: Sequence[str]) -> list[str | None]:
        """Like `complete_prompts`, with None for those of `prompts` that cannot be completed."""
        indices = [index for index, prompt in enumerate(prompts) if self.can_complete(prompt)]
        completions = self.complete_prompts([prompts[index] for index in indices])
        completions_by_index = dict(zip(indices, completions, strict=True))
        return [completions_by_index.get(index) for index in range(len(prompts))]

    def export_model(self, prompt_format: PromptFormat, writes_sonnets: bool) -> Export:
        """Return the files of a Hugging Face model directory.

        Args:
            prompt_format: How the training prompts were formatted. Chat sets the chat template.
            writes_sonnets: Whether apply_run.py should search for sonnet form.
        """
        task_params = {"sonnets": writes_sonnets, "prompt_format": asdict(prompt_format)}
        head = Head(
            config={"architectures": ["GPT2LMHeadModel"], "task_specific_params": task_params},
            tokenizer_config={"chat_template": CHAT_TEMPLATE} if prompt_format.chat else {},
        )
        return export_model(self.model, self.tokenizer, head)


def load_prompt_format(model: str | Path) -> PromptFormat | None:
    """Return the prompt format that `export_model` saved with `model`, if there is one."""
    task_params = pretrained.peek_config(model).get("task_specific_params") or {}
    if "prompt_format" not in task_params:
        return None
    return PromptFormat(**task_params["prompt_format"])


def is_sonnet_model(model: str | Path) -> bool:
    """Return whether `model` was saved by a sonnet run."""
    task_params = pretrained.peek_config(model).get("task_specific_params") or {}
    return bool(task_params.get("sonnets"))
