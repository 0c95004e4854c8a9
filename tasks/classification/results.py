"""A classifier's predictions: their metrics, their files, and their part of the report."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sklearn.metrics import accuracy_score, f1_score
from torch import Tensor

from data.labelled import Record
from data.labels import NUMBER, Labels
from data.sampling import sample_subset
from tasks.batches import Example
from tasks.classification.classifier import Classifier
from tasks.classification.data import ClassData, is_scored
from tasks.classification.pairs import create_label_pairs, find_ambiguous_records
from tasks.losses import LOSSES
from tasks.metrics import compute_held_out_metrics
from tasks.runs.checkpoint import TrainerState

MAX_SHOWN_MISTAKES = 12


class DevSet:
    """The dev examples, encoded once, and the classifier that is evaluated on them as it trains."""

    def __init__(self, classifier: Classifier, data: ClassData) -> None:
        self.classifier = classifier
        self.data = data
        self.records = data.splits.get("dev", [])
        self.orders = classifier.encode([record.texts for record in self.records])
        self.reference: Tensor | None = None  # the predictions before training, for the KL
        self.epoch_logps: list[Tensor] = []  # cached, so that the best epoch needs no second pass

    def compute_logps(self) -> Tensor:
        """Return the current log-probabilities (records, classes)."""
        return self.classifier.compute_logps(self.orders)

    def evaluate(self) -> tuple[float, dict[str, float]]:
        """Return the score that selects the best epoch, and the metrics to log."""
        logps = self.compute_logps()
        self.epoch_logps.append(logps)
        metrics = compute_label_metrics(self.records, logps, self.data)
        return metrics["accuracy"], {name: metrics[name] for name in ("accuracy", "macro_f1")}

    def get_best_logps(self, state: TrainerState) -> Tensor | None:
        """Return the best epoch's logps (records, classes), or None if it preceded a resume."""
        epochs_since_best = state.evaluated_epoch_count - state.best_epoch
        if epochs_since_best >= len(self.epoch_logps):
            return None
        return self.epoch_logps[-1 - epochs_since_best]

    def evaluate_subset(self, size: int) -> dict[str, float]:
        """Return the accuracy on a fixed subset of about `size` prompts, counting each order."""
        record_count = max(1, size // len(self.orders))
        indices, _ = sample_subset(find_scored_indices(self.records), record_count, seed=0)
        orders = [[examples[index] for index in indices] for examples in self.orders]
        records = [self.records[index] for index in indices]
        logps = self.classifier.compute_logps(orders)
        metrics = compute_label_metrics(records, logps, self.data)
        return {name: metrics[name] for name in ("examples", "accuracy")}


def find_scored_indices(records: Sequence[Record]) -> list[int]:
    """Return the indices of the `records` that have a label and a text."""
    return [index for index, record in enumerate(records) if is_scored(record)]


def compute_label_metrics(
    records: Sequence[Record], logps: Tensor, data: ClassData
) -> dict[str, float]:
    """Return the accuracy, the macro F1, and the accuracy of the majority class in training.

    Args:
        records: Those without a label or a text are left out.
        logps: The predicted log-probabilities (records, classes).
        data: Supplies the classes and the training labels.
    """
    scored_indices = find_scored_indices(records)
    true_labels = [data.labels.index(records[index].label) for index in scored_indices]
    predictions = logps[scored_indices].argmax(dim=1).tolist()
    metrics = {
        "examples": len(true_labels),
        "accuracy": float(accuracy_score(true_labels, predictions)),
        "macro_f1": float(f1_score(true_labels, predictions, average="macro")),
    }
    if data.training:
        class_counts = Counter(data.labels.index(record.label) for record in data.training)
        majority_label, _ = class_counts.most_common(1)[0]
        metrics["majority_accuracy"] = true_labels.count(majority_label) / len(true_labels)
    return metrics


def compute_preference_metrics(
    logps: Tensor, reference_logps: Tensor, data: ClassData
) -> dict[str, float]:
    """Return the reward accuracies on pairs made from the dev labels, and the exact KL.

    Args:
        logps: The policy's log-probabilities (dev records, classes).
        reference_logps: Those of the reference model, with the same shape.
        data: Supplies the dev records and the loss.
    """
    options = data.options
    scored_indices = find_scored_indices(data.splits["dev"])
    records = [data.splits["dev"][index] for index in scored_indices]
    tie_indices = find_ambiguous_records(records, data.labels, options.tie_share, options.seed)
    groups, _ = create_label_pairs(records, data, use_triples=False, tie_indices=tie_indices)
    answers = [(0,)] * len(data.labels)  # only their number and their length of 1 are read
    examples = [
        Example((), answers, pairs, reference_logps[index])
        for index, pairs in zip(scored_indices, groups, strict=True)
    ]
    metrics = compute_held_out_metrics(
        examples, list(logps[scored_indices]), LOSSES[options.loss], options.get_hyperparameters()
    )
    kl = (logps.exp() * (logps - reference_logps)).sum(dim=1).mean().item()
    return metrics | {"kl": kl}


def create_prediction_rows(
    records: Sequence[Record], logps: Tensor, labels: Labels
) -> list[dict[str, Any]]:
    """Return a row for each record, from `logps` (records, classes). An empty one predicts None."""
    predictions = logps.argmax(dim=1).tolist()
    all_probabilities = logps.exp().tolist()
    rows = []
    for record, prediction, probabilities in zip(
        records, predictions, all_probabilities, strict=True
    ):
        row: dict[str, Any] = {"id": record.id, "prediction": None}
        if any(record.texts):
            row["prediction"] = labels.names[prediction]
            row["probabilities"] = dict(zip(labels.names, probabilities, strict=True))
        if is_scored(record):
            row["label"] = labels.names[labels.index(record.label)]
        rows.append(row)
    return rows


def format_submission(
    rows: Sequence[dict[str, Any]], spellings: dict[str, str], column_name: str
) -> str:
    """Return a submission file in the course's format, including its irregular spaces.

    Args:
        rows: From `create_prediction_rows`.
        spellings: What the file has for each label.
        column_name: The header of the predictions.
    """
    lines = [f"id \t {column_name} \n"]
    for row in rows:
        record_id = _escape_csv_formula(row["id"])
        prediction = _escape_csv_formula(spellings.get(row["prediction"], ""))
        lines.append(f"{record_id}, {prediction} \n")
    return "".join(lines)


def _escape_csv_formula(cell: str) -> str:
    """The format has no quoting, and a spreadsheet would evaluate a cell like `=1+1`."""
    cell = re.sub(r'[,;"\s]+', " ", cell).strip()
    is_formula = cell.startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def create_report_sections(
    records: Sequence[Record], logps: Tensor, labels: Labels
) -> dict[str, Any]:
    """Return the confusion matrix and the most confident mistakes of `logps` (records, classes)."""
    probabilities, predictions = logps.exp().max(dim=1)
    confusion = [[0] * len(labels) for _ in labels.names]  # [true label][prediction]
    mistakes = []
    for record, probability, prediction in zip(
        records, probabilities.tolist(), predictions.tolist(), strict=True
    ):
        if is_scored(record):
            true_label = labels.index(record.label)
            confusion[true_label][prediction] += 1
            if prediction != true_label:
                mistakes.append((probability, labels.names[prediction], record))
    mistakes.sort(reverse=True)
    return {
        "labels": labels.names,
        "confusion": confusion,
        "mistakes": mistakes[:MAX_SHOWN_MISTAKES],
    }
