"""What `train_language_model` needs from a task: its data and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from data import InputError
from data.chat import PromptFormat
from data.preferences import Preference
from data.read_log import ReadLog
from gpt2 import Config, Tokenizer, pretrained
from tasks.batches import Example
from tasks.generation.generator import TextGenerator
from tasks.generation.tokenization import PreferenceTokenizer
from tasks.losses import LOSSES
from tasks.options import GenerationOptions
from tasks.preferences import Groups
from tasks.runs.directory import RunDirectory
from tasks.runs.migrations import PairConstruction, read_pair_construction
from tasks.runs.run import Run

MIN_CONTEXT = 8  # tokens; the start-up check of the model needs a prompt and several answers


@dataclass
class Models:
    """The model that is trained, and the one that training started from."""

    policy: TextGenerator
    run: Run

    @cached_property
    def reference(self) -> TextGenerator:
        """The starting model, with the policy's settings. Its weights load on first use."""
        return self.policy.replace_model(self.run.reference_model)


class RoundData(NamedTuple):
    """The training data of one round."""

    examples: list[Example]
    pairs: Groups[Preference] | None = None  # the texts of `examples`, for preferences.jsonl


class Evaluation(NamedTuple):
    """The result on the dev set after an epoch."""

    score: float  # the run keeps the model with the highest score
    metrics: dict[str, float]  # for log.jsonl


class SplitResults(NamedTuple):
    """The final results on the dev or the test set."""

    metrics: dict[str, Any]  # for metrics.json; empty if the split has no answers
    predictions: list[dict[str, Any]]  # for predictions/SPLIT.jsonl, each with id and prediction
    report_sections: Mapping[str, Any] = {}  # variables of the report.html template


class GenerationTask(ABC):
    """The base class of the tasks that write text. tasks/text/plain.py is the shortest.

    A subclass reads and validates its files in `__init__`, before any weights load.

    Attributes:
        files: The data files by role, such as "train" or "dev".
        read_log: What was read. It is printed before the model loads.
        config: The configuration of the model to train.
        pair_construction: How pairs are built. A resumed run keeps the way that it began with.
        encoder: Turns pairs of texts into examples.
        inputs: The inputs of "dev" and "test", as JSON values. Each key gets predictions, and
            compare_runs.py compares only runs with equal inputs.
        answers: Likewise, what the predictions are scored against, if `inputs` does not hold it.
        reward_hashes: Identify the rewards, if the task has any.
        prompt_format: How prompts are formatted. It is saved with the model.
        dev_pairs: Held-out pairs. The run adds their reference scores if the loss needs them.
    """

    writes_sonnets = False

    def __init__(
        self, options: GenerationOptions, files: Mapping[str, Path], config: Config | None = None
    ) -> None:
        """Load the tokenizer of `options.model`, and its configuration unless `config` is given."""
        self.loss = LOSSES[options.loss]
        self.files = files
        self.read_log = ReadLog()
        self.model_name = options.model
        self.tokenizer = Tokenizer.from_pretrained(options.model)
        self.config = config or load_model_config(options)
        validate_model_config(self.config, self.tokenizer)
        self.pair_construction = PairConstruction()
        if options.resume:
            self.pair_construction = read_pair_construction(
                options.get_output_directory(latest=True)
            )
        self.encoder = PreferenceTokenizer(
            self.tokenizer,
            self.config.context,
            options.tie_weight,
            skips_equal_mismatched=self.pair_construction.shuffles_mismatched,
        )
        self.inputs: dict[str, Sequence[object]] = {}
        self.answers: dict[str, Sequence[object]] = {}
        self.reward_hashes: list[str] = []
        self.prompt_format = PromptFormat()
        self.dev_pairs: list[Example] = []

    def get_starting_model(self, directory: RunDirectory) -> str | Path | Config:
        """Return the model to start from, or a `Config` for random weights.

        `directory` is the run's, for a task that first trains another model there.
        """
        return self.model_name

    def prepare(self, policy: TextGenerator, directory: RunDirectory) -> None:  # noqa: B027
        """Do any work that needs the untrained `policy` or the run's `directory`. Called once."""

    @abstractmethod
    def build_examples(
        self, round_index: int, policy: TextGenerator, directory: RunDirectory
    ) -> RoundData:
        """Return the training examples of a round: fixed data, or samples of the model.

        Args:
            round_index: Counts from 0.
            policy: The model as trained so far.
            directory: The run's. Cache samples in it, so that a resumed run gets the same ones.
        """

    @abstractmethod
    def evaluate(self, models: Models) -> Evaluation:
        """Evaluate `models.policy` on the dev set."""

    @abstractmethod
    def evaluate_dev_subset(self, policy: TextGenerator, size: int) -> dict[str, float]:
        """Evaluate `policy` on the same `size` dev examples each time, for the report's curves."""

    @abstractmethod
    def predict(self, split: str, models: Models, directory: RunDirectory) -> SplitResults:
        """Return the results of the best of `models` on `split`. Extra files go in `directory`."""

    def format_prompt(self, text: str) -> str:
        """Format the `text` of `--prompt` like the training prompts."""
        return self.prompt_format.apply(text)

    def complete_prompt(self, prompt: str, policy: TextGenerator) -> str:
        """Return the formatted `prompt` with the continuation that `policy` writes."""
        return policy.complete_prompts([prompt])[0]


def load_model_config(options: GenerationOptions) -> Config:
    """Read the configuration of `options.model`, and apply `--set` to it."""
    saved_config = pretrained.read_config(pretrained.resolve_model_directory(options.model))
    return Config.from_hugging_face(saved_config).with_overrides(**options.get_model_settings())


def validate_model_config(config: Config, tokenizer: Tokenizer) -> None:
    """Refuse a `config` with which a model cannot generate the tokens of `tokenizer`."""
    if config.vocabulary < len(tokenizer):
        raise InputError(
            f"vocabulary={config.vocabulary}: expected at least {len(tokenizer)}, the size of the "
            "tokenizer. For a smaller vocabulary, give a --model that has a smaller tokenizer."
        )
    if config.context < MIN_CONTEXT:
        raise InputError(
            f"context={config.context}: expected at least {MIN_CONTEXT} tokens, to hold a prompt "
            "and an answer"
        )
