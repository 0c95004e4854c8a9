"""A classifier's run, from labelled texts to predictions."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from data.sampling import sample_subset
from data.tables import Column
from gpt2 import GPT2, Tokenizer
from tasks.batches import Example, Pair
from tasks.classification import results
from tasks.classification.classifier import Classifier, ClassifierConfig, load_saved_head
from tasks.classification.data import ClassData, is_scored
from tasks.classification.frozen import FrozenClassScorer
from tasks.classification.pairs import convert_to_preferences, training_pairs
from tasks.losses import LOSSES
from tasks.options import ClassifierOptions
from tasks.prompts import Template
from tasks.runs.averaging import WeightAverage
from tasks.runs.directory import RunDirectory
from tasks.runs.monitor import TrainingMonitor
from tasks.runs.run import Run
from tasks.runs.trainers import trainer_for
from tasks.scoring import ClassScorer

CALIBRATION_EXAMPLE_COUNT = 64


class Classification[TaskOptions: ClassifierOptions]:
    """A classification task. A subclass supplies columns and a prompt, and may override `new_head`.

    Args:
        options: The run's options.
        dataset: A key of `data.sources.SOURCES`, or None to read only the user's files.
        columns: The column of each text that fills the template, by its name in messages.
        template: The prompt.
    """

    submission_column: ClassVar[str] = "Prediction"

    def __init__(
        self,
        options: TaskOptions,
        dataset: str | None,
        columns: dict[str, Column],
        template: Template,
    ) -> None:
        self.options = options
        self.data = ClassData(options, dataset, columns, template)  # bad files fail here
        self.labels = self.data.labels

    def run(self) -> RunDirectory:
        """Train, evaluate and predict, and return the directory that holds the results."""
        options, data = self.options, self.data
        texts, pairs = training_pairs(data)
        inputs = {split: [row.texts for row in records] for split, records in data.splits.items()}
        run = Run(options, data.files, data.read_log, inputs)
        if not run.start():
            return run.directory

        with run.open() as directory:
            model = run.load_model(options.model, decodes=False)
            classifier = self.build_classifier(model, run)
            dev_set = results.DevSet(classifier, data)
            if options.epochs:
                orders = self.encode_training(classifier, texts, pairs, run)
                if LOSSES[options.loss].reference:
                    for order_index, examples in enumerate(orders):
                        run.add_reference_scores(examples, classifier.scorer, str(order_index))
                if LOSSES[options.loss].is_pairwise:
                    dev_set.reference = directory.load_or_compute_tensor(
                        "reference-dev", dev_set.compute_logps
                    )
                epochs = [orders[epoch % len(orders)] for epoch in range(options.epochs)]
                self.train(classifier, epochs, dev_set, run)
            else:
                directory.write_model(classifier.export_model())
            run.finish_training()

            if run.is_main_process:
                if not run.best_is_last:
                    classifier = Classifier.load(directory.model, run.runtime, options.token_budget)
                self.write_results(classifier, dev_set, run)
        return directory

    def train(
        self, classifier: Classifier, epochs: list[list[Example]], dev_set: results.DevSet, run: Run
    ) -> None:
        """Train `classifier` on the examples of each of `epochs`, and save the best on `dev_set`.

        If `run` has a checkpoint, training continues from there.
        """
        options = self.options
        trainer = trainer_for(classifier.scorer, options)
        step_count = len(epochs) * options.count_steps_per_epoch(len(epochs[0]))
        average = WeightAverage(classifier.scorer, options.average_share, step_count)
        monitor = TrainingMonitor(run, trainer, extra_tensors=average.means)
        with monitor, monitor.track_round(epochs) as first_step:
            self.evaluate_if_due(monitor, dev_set)
            for step in trainer.iterate_steps(epochs, first_step):
                average.update(trainer.global_step)
                monitor.log_and_checkpoint(step)
                self.evaluate_if_due(monitor, dev_set)

    def evaluate_if_due(self, monitor: TrainingMonitor, dev_set: results.DevSet) -> None:
        """Evaluate on `dev_set`, or on a subset of it, if `monitor` says that this is due."""
        if monitor.is_subset_evaluation_due:
            monitor.record_subset_evaluation(dev_set.evaluate_subset(monitor.dev_subset_size))
        if monitor.is_epoch_evaluation_due:
            score, metrics = dev_set.evaluate()
            if self.options.average_share:  # the last model is the mean, and is always kept
                score = monitor.trainer.global_step
            if monitor.record_epoch_evaluation(score, metrics):
                monitor.save_best_model(dev_set.classifier.export_model())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_pretrained(self.options.model)

    def new_head(self, model: GPT2) -> Tensor | list[int]:
        """Return the initial head for `model`: a (classes, W) matrix, or a token id per class."""
        return torch.zeros(len(self.labels), model.config.width)

    def get_submission_labels(self, split: str) -> Sequence[str] | None:
        """Return each class's spelling in the submission file of `split`, or None to write none."""
        return self.labels.names

    def build_classifier(self, model: GPT2, run: Run) -> Classifier:
        """Put a head on `model`, on the device of `run`. A classifier in --model keeps its head."""
        options, data = self.options, self.data
        head = self.new_head(model)
        if data.saved_config and (isinstance(head, Tensor) or not data.saved_config.tied):
            head = load_saved_head(options.model, self.labels)
        if options.fine_tune_mode == "added-weights" and not isinstance(head, Tensor):
            head = model.token_embedding.weight[head].detach()  # it is frozen, so a copy learns
        is_frozen = options.fine_tune_mode == "last-linear-layer"
        scorer_class = FrozenClassScorer if is_frozen else ClassScorer
        scorer = scorer_class(model, run.runtime, options.token_budget, head)
        config = ClassifierConfig(
            options.task, self.labels, data.template, scorer.tied, data.layout
        )
        classifier = Classifier(scorer.to(run.runtime.device), self.tokenizer, config)
        if data.saved_config:
            classifier.load_added_weights(options.model)
        return classifier

    def encode_training(
        self,
        classifier: Classifier,
        texts: list[tuple[str, ...]],
        pairs: list[list[Pair]],
        run: Run,
    ) -> list[list[Example]]:
        """Return the training examples, once for each order of their texts, and prepare the head.

        Args:
            classifier: It encodes the texts.
            texts: The texts of each example.
            pairs: The pairs of each example, as class indices.
            run: It records the pairs, and caches a frozen model's features.
        """
        options, scorer = self.options, classifier.scorer
        loss = LOSSES[options.loss]
        if loss.is_pairwise or options.preferences:
            run.record_pairs(convert_to_preferences(texts, pairs, self.data))
        orders = classifier.encode(texts, options.epochs)
        for examples in orders:
            for example, example_pairs in zip(examples, pairs, strict=True):
                example.pairs = example_pairs
        run.start_eta(scorer, orders[0])
        if isinstance(scorer, FrozenClassScorer):
            all_examples = [example for examples in orders for example in examples]
            features = run.directory.load_or_compute_tensor(
                "features", lambda: scorer.compute_features(all_examples)
            )
            scorer.fit_preconditioner(all_examples, features)
        if loss.reference and not self.data.saved_config and options.preset == "default":
            # The trained model is the reference times exp(reward / β), so it would keep the
            # pretrained model's bias towards one label word, which other losses soon remove.
            subset, _ = sample_subset(orders[0], CALIBRATION_EXAMPLE_COUNT, seed=0)
            classifier.calibrate_head(subset)
        return orders

    def write_results(self, classifier: Classifier, dev_set: results.DevSet, run: Run) -> None:
        """Write the best `classifier`'s predictions, metrics and report, and finish `run`.

        `dev_set` may hold the dev predictions already.
        """
        data = self.data
        metrics: dict[str, dict[str, Any]] = {}
        sections: dict[str, Any] = {}
        for split, records in data.splits.items():
            logps = dev_set.get_best_logps(run.state) if split == "dev" else None
            if logps is None:
                logps = classifier.predict([record.texts for record in records])
            rows = results.create_prediction_rows(records, logps, self.labels)
            run.directory.write_lines(f"predictions/{split}.jsonl", rows)
            submission_labels = self.get_submission_labels(split)
            if submission_labels is not None:
                spellings = dict(zip(self.labels.names, submission_labels, strict=True))
                submission = results.format_submission(rows, spellings, self.submission_column)
                run.directory.write(f"predictions/{split}-submission.csv", submission)
            if any(map(is_scored, records)):
                metrics[split] = results.compute_label_metrics(records, logps, data)
            if split == "dev":
                sections = results.create_report_sections(records, logps, self.labels)
            if split == "dev" and dev_set.reference is not None:
                metrics[split] |= results.compute_preference_metrics(logps, dev_set.reference, data)
        run.finish(metrics, **sections)
