"""The model with its tokenizer, for notebooks: text in, text or scores out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from gpt2.config import ModelError
from gpt2.fast.checks import verify_and_prepare_model
from gpt2.fast.runtime import Runtime
from gpt2.fingerprint import eval_mode
from gpt2.generate import Sampling, generate
from gpt2.model import GPT2
from gpt2.saving import Head, export_model, save_tensors
from gpt2.tokenizer import Tokenizer


@dataclass
class LanguageModel:
    model: GPT2
    tokenizer: Tokenizer
    runtime: Runtime | None = None  # without one, nothing is accelerated

    @classmethod
    def from_pretrained(cls, name: str | Path, device: str = "auto", **settings: Any) -> Self:
        """Load a hub name, a directory or a run. `settings` override fields of `Config`."""
        model = GPT2.from_pretrained(name, **settings)
        runtime = verify_and_prepare_model(model, Runtime.choose(device), decodes=True)
        return cls(model, Tokenizer.from_pretrained(name), runtime)

    def complete(self, text: str, max_new_tokens: int = 64, seed: int = 0, **sampling: Any) -> str:
        """Return a continuation of `text`. `sampling` takes the fields of `Sampling`."""
        settings = Sampling(**sampling)
        prompts = [self.tokenizer.encode_prompt(text)]
        (answer,) = generate(
            self.model, self.tokenizer, prompts, max_new_tokens, settings, seed, self.runtime
        )
        return self.tokenizer.decode_answer(answer)

    def score(self, prompt: str, answers: Sequence[str]) -> list[float]:
        """Return each answer's summed log-probability after `prompt`.

        GPT-2's tokens include the space before a word, so write " yes" rather than "yes".
        """
        if isinstance(answers, str):
            raise TypeError(f"answers={answers!r}: expected a list of strings, even for one answer")
        prompt_ids = self.tokenizer.encode_prompt(prompt)
        return [
            token_logps(self.model, prompt_ids, self.tokenizer.encode(answer)).sum().item()
            for answer in answers
        ]

    def save(self, directory: str | Path) -> None:
        """Write the model and its tokenizer to a new or empty Hugging Face directory."""
        directory = Path(directory)
        if directory.is_file() or any(directory.glob("*")):
            raise ModelError(f"{directory}: exists already; name a new or empty directory")
        texts, tensors, metadata = export_model(self.model, self.tokenizer, Head())
        for name, text in texts.items():
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="\n")
        save_tensors(directory / "model.safetensors", tensors, metadata)


def token_logps(model: GPT2, prompt: list[int], answer: list[int]) -> Tensor:
    """Return each answer token's log-probability, (len(answer),), from one plain forward pass.

    `prompt` and `answer` are token ids, and `prompt` has at least one.
    """
    if not answer or len(prompt + answer) > model.config.context:
        raise ModelError(
            f"the answer has {len(answer)} tokens and the prompt {len(prompt)}; expected an answer "
            f"of at least 1 token, and at most {model.config.context} tokens in all"
        )
    ids = torch.tensor([prompt + answer], device=model.device)
    with eval_mode(model):
        logps = model.logits(model(ids)[0, len(prompt) - 1 : -1]).log_softmax(dim=-1)
    return logps.gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()
