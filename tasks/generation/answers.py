"""Train on a file of prompts with answers: instructions, chats or preferences.

Both train_text.py and train_sonnet.py run this task.
"""

from collections import Counter
from pathlib import Path
from typing import Any

from data import InputError
from data.chat import PromptFormat
from data.preferences import Preference, read_preferences, read_prompts
from data.read_log import ReadLog
from data.sampling import log_overlap, sample_subset, split_off_dev
from tasks import preferences
from tasks.batches import Example
from tasks.generation.generator import TextGenerator, load_prompt_format
from tasks.generation.metrics import compute_nll, evaluate_pairs, sample_kl
from tasks.generation.report import compare_answers
from tasks.generation.run import train_language_model
from tasks.generation.task import Evaluation, GenerationTask, Models, RoundData, SplitResults
from tasks.generation.tokenization import describe_example
from tasks.losses import PAIR
from tasks.options import GenerationOptions
from tasks.preferences import Groups
from tasks.runs.directory import RunDirectory


class Answers(GenerationTask):
    """Only the answers get a loss.

    Attributes:
        training: The training examples and their pairs.
        prompts: The id and the prompt of each row of "dev" and "test".
        held_out: The answers of those splits that have any, grouped by prompt.
    """

    def __init__(self, options: GenerationOptions) -> None:
        super().__init__(options, options.get_user_files())
        options.reject_unused_options(
            "from_scratch sequence_length text_column", "on a file of prompts and answers"
        )
        self.options = options
        self.training = RoundData([])
        self.prompts: dict[str, list[tuple[str, str]]] = {}
        self.held_out: dict[str, Groups[Preference]] = {}

        # The first file that is read fixes the prompt format for the others.
        self.known_format = load_prompt_format(options.model)
        training_path = self.files.get("preferences") or self.files.get("train")
        groups: Groups[Preference] = []
        if training_path:
            rows, self.known_format = self.read_rows(training_path)
            preferences.require_columns(training_path, rows, options.loss)
            groups = self.validate_rows(rows)
        for split in ("dev", "test"):
            if split in self.files:
                self.read_held_out(split, self.files[split])
        self.prompt_format = self.known_format or self.prompt_format

        if training_path:
            if not self.pair_construction.splits_before_filtering:
                groups = preferences.filter_pairs_for_loss(
                    groups, self.loss, options, self.read_log
                )
            if "dev" not in self.files:  # before the loss drops rows, so all losses share a dev set
                groups = self.split_dev_set(groups, training_path)
            self.training = self.build_training_data(groups, training_path)
        if options.epochs and self.loss.is_pairwise and self.held_out["dev"][0][0].rejected:
            self.dev_pairs = self.encoder.build_examples(self.held_out["dev"], PAIR)
        self.inputs = dict(self.prompts)
        for split, split_groups in self.held_out.items():
            self.answers[split] = [example.answers for example in self.encode_chosen(split_groups)]

    def run(self) -> RunDirectory:
        return train_language_model(self, self.options)

    def read_rows(
        self, path: Path, skip_invalid_rows: bool = False
    ) -> tuple[list[Preference], PromptFormat]:
        return read_preferences(
            path,
            self.read_log,
            self.options.encoding,
            self.options.get_preference_columns(),
            self.known_format,
            skip_invalid_rows=skip_invalid_rows,
        )

    def validate_rows(self, rows: list[Preference]) -> Groups[Preference]:
        """Tokenise `rows`, and drop those that no loss could train on."""
        groups = preferences.drop_invalid_pairs(rows, self.read_log)
        return self.encoder.encode_pairs(groups, self.read_log)

    def read_held_out(self, split: str, path: Path) -> None:
        """Read the prompts and answers of `split` from `path`. A test file may lack answers."""
        options = self.options
        is_test = split == "test"
        prompt_log = self.read_log if is_test else ReadLog()  # `read_rows` describes a dev file
        self.prompts[split], prompt_format = read_prompts(
            path, prompt_log, options.encoding, options.prompt_column, self.known_format
        )
        self.known_format = self.known_format or prompt_format
        try:
            rows, _ = self.read_rows(path, skip_invalid_rows=is_test)
            groups = self.validate_rows(rows)
        except InputError as error:
            if not is_test:
                raise
            self.read_log.add(f"The test set is predicted, but not scored. {error}")
            return
        if groups:
            self.held_out[split] = groups

    def split_dev_set(self, groups: Groups[Preference], path: Path) -> Groups[Preference]:
        """Hold out some of `groups` as dev, and return the rest. A chat's turns stay together."""
        self.held_out["dev"], training_groups = split_off_dev(
            groups, path, self.read_log, keys=lambda group: [group[0].row_index]
        )
        dev_rows = sorted((row.line, row.prompt) for group in self.held_out["dev"] for row in group)
        self.prompts["dev"] = []
        line_counts: Counter[int] = Counter()
        for line, prompt in dev_rows:
            line_counts[line] += 1  # the turns of a chat share a line, and ids must differ
            row_id = str(line) if line_counts[line] == 1 else f"{line}-{line_counts[line]}"
            self.prompts["dev"].append((row_id, prompt))
        return training_groups

    def build_training_data(self, groups: Groups[Preference], path: Path) -> RoundData:
        """Select the `groups` of `path` that the loss and `--limit` allow, and log a summary."""
        options = self.options
        groups = preferences.filter_pairs_for_loss(groups, self.loss, options, self.read_log)
        groups, _ = sample_subset(groups, options.limit, options.seed)
        preferences.reject_unused_tie_options(groups, options.reject_unused_options)
        groups = preferences.apply_label_noise(groups, options, options.seed)
        examples = self.encoder.build_examples(groups, self.loss.reads)

        training_prompts = [group[0].prompt for group in groups]
        for split, rows in self.prompts.items():
            log_overlap(training_prompts, [prompt for _, prompt in rows], split, self.read_log)
        if groups[0][0].rejected:
            self.read_log.add(preferences.describe_pairs(groups, f"read from {path}.", self.loss))
        else:
            answer_count = sum(map(len, groups))
            self.read_log.add(f"{answer_count:,} examples with a single answer, read from {path}.")
        self.read_log.add(describe_example(examples[0], self.tokenizer))
        return RoundData(examples, groups)

    def encode_chosen(self, groups: Groups[Preference]) -> list[Example]:
        """Return one example for each of `groups`, with the chosen answer of each of its rows."""
        return [
            Example(
                prompt=self.tokenizer.encode_prompt(group[0].prompt),
                answers=[row.answer_ids[row.chosen] for row in group],
            )
            for group in groups
        ]

    def build_examples(
        self, round_index: int, policy: TextGenerator, directory: RunDirectory
    ) -> RoundData:
        return self.training

    def evaluate(self, models: Models) -> Evaluation:
        """The score is the reward accuracy on clear dev pairs, or without any the negative NLL."""
        nll = compute_nll(models.policy, self.encode_chosen(self.held_out["dev"])).mean
        metrics = {"nll": nll} | evaluate_pairs(models.policy, self.dev_pairs, self.options)
        return Evaluation(metrics.get("reward_accuracy", -nll), metrics)

    def evaluate_dev_subset(self, policy: TextGenerator, size: int) -> dict[str, float]:
        groups, _ = sample_subset(self.held_out["dev"], size, seed=0)
        nll = compute_nll(policy, self.encode_chosen(groups)).mean
        return {"examples": len(groups), "nll": nll}

    def predict(self, split: str, models: Models, directory: RunDirectory) -> SplitResults:
        policy = models.policy
        rows = self.prompts[split]
        completions = policy.predict([prompt for _, prompt in rows])
        predictions: list[dict[str, Any]] = [
            {"id": row_id, "prediction": completion}
            for (row_id, _), completion in zip(rows, completions, strict=True)
        ]
        if split not in self.held_out:
            return SplitResults({}, predictions)

        groups = self.held_out[split]
        examples = self.encode_chosen(groups)
        nll = compute_nll(policy, examples)
        prompts = [group[0].prompt for group in groups]
        nll_by_prompt = dict(zip(prompts, nll.per_example, strict=True))
        for prediction, (_, prompt) in zip(predictions, rows, strict=True):
            if prompt in nll_by_prompt:
                prediction["nll"] = nll_by_prompt[prompt]
        metrics = {"examples": sum(map(len, groups)), "nll": nll.mean}
        if split != "dev":
            return SplitResults(metrics, predictions)

        metrics["start_nll"] = compute_nll(models.reference, examples).mean
        metrics |= evaluate_pairs(policy, self.dev_pairs, self.options)
        if self.dev_pairs and self.options.kl_samples:
            metrics["kl"] = sample_kl(policy, models.reference, prompts, self.options.kl_samples)
        answers = compare_answers(policy, models.reference, prompts)
        return SplitResults(metrics, predictions, {"answers": answers})
