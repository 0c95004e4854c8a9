"""Train on plain text: predict every next token, from pretrained or from random weights.

This is the shortest task. Copy it to write your own.
"""

import math
import sys
from pathlib import Path

from data import InputError
from data.documents import read_documents
from data.sampling import sample_subset
from gpt2 import Config, Tokenizer
from tasks.batches import Example
from tasks.generation.generator import TextGenerator, load_prompt_format
from tasks.generation.metrics import compute_nll
from tasks.generation.report import REPORT_PROMPT_COUNT, compare_answers
from tasks.generation.run import train_language_model
from tasks.generation.task import Evaluation, GenerationTask, Models, RoundData, SplitResults
from tasks.generation.tokenization import describe_text
from tasks.options import TextOptions
from tasks.runs.directory import RunDirectory
from tasks.text.overlap import log_ngram_overlap

FROM_SCRATCH_SIZES = {"width": 128, "layers": 4, "heads": 4, "context": 256}  # unless --set
MAX_DEV_TOKENS = 16_384  # of a dev set that is split off
MAX_PROMPT_TOKENS = 12  # taken from a held-out passage, for a sample
MAX_EXPONENT = math.log(sys.float_info.max)


class PlainText(GenerationTask):
    def __init__(self, options: TextOptions) -> None:
        config = create_from_scratch_config(options) if options.from_scratch else None
        super().__init__(options, options.get_user_files(), config)
        self.options = options
        if self.loss.is_pairwise:
            raise InputError(f"--loss {options.loss} needs pairs; plain text is trained with ce")
        options.reject_unused_options(
            "prompt_column chosen_column rejected_column", "on plain text"
        )
        if options.sequence_length > self.config.context and "sequence_length" in options.overrides:
            raise InputError(
                f"--sequence-length {options.sequence_length}: expected at most the model's "
                f"context of {self.config.context} tokens"
            )
        self.sequence_length = min(options.sequence_length, self.config.context)
        if not options.from_scratch:  # a chat model stays one
            self.prompt_format = load_prompt_format(options.model) or self.prompt_format

        ids_by_split = {split: self.read_tokens(path) for split, path in self.files.items()}
        training_ids = ids_by_split.pop("train", [])
        if training_ids and "dev" not in ids_by_split:
            dev_size = min(max(2, len(training_ids) // 10), MAX_DEV_TOKENS)
            ids_by_split["dev"] = training_ids[-dev_size:]
            training_ids = training_ids[:-dev_size]
            self.read_log.add(f"No dev file: the last {dev_size:,} tokens are split off as dev.")
        self.held_out = {}
        for split, ids in ids_by_split.items():
            log_ngram_overlap(training_ids, ids, split, self.read_log)
            self.held_out[split] = self.split_passages(ids)
            self.inputs[split] = [passage.answers for passage in self.held_out[split]]

        passages = self.split_passages(training_ids)
        self.training, _ = sample_subset(passages, options.limit, options.seed)
        if options.epochs:
            if not self.training:
                raise InputError(f"{options.train}: too short to train on")
            first = self.training[0]
            description = describe_text([*first.prompt, *first.answers[0]], self.tokenizer)
            self.read_log.add(f"{len(self.training):,} passages. {description}")

    def run(self) -> RunDirectory:
        return train_language_model(self, self.options)

    def read_tokens(self, path: Path) -> list[int]:
        """Return the ids of all documents in `path`, with an end token after each."""
        options = self.options
        documents = read_documents(path, self.read_log, options.encoding, options.text_column)
        ids = [token for text in documents for token in self.tokenizer.encode_answer(text)]
        self.read_log.add(f"{path}: plain text, {len(ids):,} tokens.")
        return ids

    def split_passages(self, ids: list[int]) -> list[Example]:
        """Cut `ids` into passages. Each one's prompt is the last token of the passage before."""
        length = self.sequence_length
        return [
            Example(prompt=[ids[start - 1]], answers=[ids[start : start + length]])
            for start in range(1, len(ids), length)
        ]

    def get_starting_model(self, directory: RunDirectory) -> str | Config:
        return self.config if self.options.from_scratch else self.options.model

    def build_examples(
        self, round_index: int, policy: TextGenerator, directory: RunDirectory
    ) -> RoundData:
        return RoundData(self.training)

    def evaluate(self, models: Models) -> Evaluation:
        nll = compute_nll(models.policy, self.held_out["dev"]).mean
        return Evaluation(score=-nll, metrics={"nll": nll})

    def evaluate_dev_subset(self, policy: TextGenerator, size: int) -> dict[str, float]:
        passages, _ = sample_subset(self.held_out["dev"], size, seed=0)
        return {"examples": len(passages), "nll": compute_nll(policy, passages).mean}

    def predict(self, split: str, models: Models, directory: RunDirectory) -> SplitResults:
        """Every passage gets its NLL, and the first few also get a sample."""
        passages = self.held_out[split]
        nll = compute_nll(models.policy, passages)
        metrics = {"examples": len(passages), "nll": nll.mean}
        if nll.mean < MAX_EXPONENT:
            metrics["perplexity"] = math.exp(nll.mean)
        else:
            print(f"Training diverged: the {split} NLL is {nll.mean:.3g}. Use a lower --lr.")

        prompts = [self.extract_prompt(passage) for passage in passages[:REPORT_PROMPT_COUNT]]
        completions = dict(enumerate(models.policy.predict(prompts)))
        predictions = [
            {"id": str(index), "prediction": completions.get(index), "nll": passage_nll}
            for index, passage_nll in enumerate(nll.per_example)
        ]
        if split != "dev" or not self.options.epochs:
            return SplitResults(metrics, predictions)
        metrics["start_nll"] = compute_nll(models.reference, passages).mean
        answers = compare_answers(models.policy, models.reference, prompts)
        return SplitResults(metrics, predictions, {"answers": answers})

    def extract_prompt(self, passage: Example) -> str:
        """Decode the start of `passage`, without the characters that its edges cut in half."""
        length = max(1, min(MAX_PROMPT_TOKENS, self.sequence_length // 2))
        text = self.tokenizer.decode_answer(passage.answers[0][:length])
        return text.strip("\N{REPLACEMENT CHARACTER}")

    def format_prompt(self, text: str) -> str:
        return text


def create_from_scratch_config(options: TextOptions) -> Config:
    """Return the sizes of a small model for the tokenizer of `options.model`, after `--set`."""
    vocabulary = len(Tokenizer.from_pretrained(options.model))
    sizes = FROM_SCRATCH_SIZES | {"vocabulary": vocabulary} | options.get_model_settings()
    return Config(dropout=options.dropout).with_overrides(**sizes)
