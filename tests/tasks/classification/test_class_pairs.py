"""How a classifier's pairs are made, written, read back and refused."""

import numpy as np
import pytest
import torch
from helpers import have_same_weights, read_run_metrics, write_rows
from torch.testing import assert_close

from data import InputError
from data.labelled import Record
from data.labels import Labels
from tasks.batches import Pair
from tasks.classification import Classification, pairs

FIVE_LABELS = Labels(tuple("01234"), True)
TWO_LABELS = Labels(("no", "yes"), True)
IMBALANCED_ROWS = [{"text": f"awful mess {index}", "label": "negative"} for index in range(4)]
IMBALANCED_ROWS += [{"text": f"great film {index}", "label": "positive"} for index in range(196)]


def create_pair_tuples(true_label, labels, use_triples=False, is_tie=False):
    generator = np.random.default_rng(0)
    group = pairs.create_example_pairs(true_label, labels, use_triples, is_tie, generator)
    assert {pair.gold for pair in group} == {true_label}
    return [(pair.chosen, pair.rejected, pair.tie) for pair in group]


def test_ordered_classes_give_clear_pairs_triples_and_ties():
    assert create_pair_tuples(1, FIVE_LABELS) == [
        *((1, wrong, False) for wrong in (0, 2, 3, 4)),
        (0, 2, True),
    ]
    assert create_pair_tuples(0, FIVE_LABELS, use_triples=True) == [
        (1, 2, False),
        (1, 3, False),
        (1, 4, False),
    ]
    assert [pair[:2] for pair in create_pair_tuples(2, FIVE_LABELS) if pair[2]] == [(0, 4), (1, 3)]


def test_two_or_unordered_classes_tie_only_when_ambiguous():
    assert create_pair_tuples(1, TWO_LABELS, use_triples=True) == [(1, 0, False)]
    assert create_pair_tuples(1, TWO_LABELS, is_tie=True) == [(1, 0, True)]
    assert create_pair_tuples(1, Labels(tuple("abc"), False), use_triples=True) == [
        (1, 0, False),
        (1, 2, False),
    ]


def test_smoothing_decays_with_distance_only_for_ordered_classes():
    weights = torch.tensor([pair.weight for pair in pairs.create_soft_targets(3, FIVE_LABELS, 0.5)])
    assert_close(weights, (-torch.tensor([3.0, 2, 1, 0, 1]) / 0.5).softmax(dim=0))
    assert pairs.create_soft_targets(1, Labels(tuple("abc"), False), 0.5) == [Pair(gold=1)]


def test_pair_weights_apply_tie_weight_and_sum_to_one_per_prompt(create_task):
    _, groups = pairs.training_pairs(create_task("sentiment", loss="dpo-rk", tie_weight=0.25).data)
    weights = {
        tuple(sorted((pair.tie, round(pair.weight * 4.5, 4)) for pair in group))
        for group in groups
        if len(group) == 6  # the middle class
    }
    assert weights == {((False, 1),) * 4 + ((True, 0.25),) * 2}


def test_mislabelled_example_is_found_ambiguous():
    records = [
        Record("", (f"{'good' if index % 2 else 'bad'} film {index}",), TWO_LABELS.names[index % 2])
        for index in range(40)
    ]
    records[7] = records[7]._replace(label="no")
    assert pairs.find_ambiguous_records(records, TWO_LABELS, 0.001, seed=0) == {7}


@pytest.mark.parametrize(("loss", "ties"), [("dpo", 0), ("tpo", 0), ("dpo-d", 4)])
def test_rare_class_is_neither_tied_nor_dropped(create_task, tmp_path, loss, ties):
    path = write_rows(tmp_path / "skewed.jsonl", IMBALANCED_ROWS)
    _, groups = pairs.training_pairs(create_task("sentiment", train=path, dev=path, loss=loss).data)
    assert len(groups) == 200 and sum(pair.tie for (pair,) in groups) == ties
    assert [pair[:3] + (pair.tie,) for (pair,) in groups[:4]] == [(0, 0, 1, False)] * 4


def test_run_finishes_with_one_dev_row(run, tmp_path):
    rows = [{"text": f"film {index}", "label": index % 2} for index in range(19)]
    directory = run("sentiment", train=write_rows(tmp_path / "few.jsonl", rows), loss="dpo")
    assert read_run_metrics(directory)["dev"]["examples"] == 1


@pytest.mark.parametrize("mode", ["full-model", "last-linear-layer"])
@pytest.mark.parametrize("task", ["sentiment", "paraphrase"])
def test_reference_head_is_calibrated_to_uniform_classes(run, tmp_path, monkeypatch, task, mode):
    train = Classification.train
    spreads = []

    def record_logp_spread(self, classifier, epochs, dev_set, run):
        spreads.append(torch.stack(classifier.scorer.score(epochs[0])).mean(dim=0).std())
        train(self, classifier, epochs, dev_set, run)

    monkeypatch.setattr(Classification, "train", record_logp_spread)
    for loss in ("dpo", "tpo"):
        run(task, loss=loss, fine_tune_mode=mode, out=tmp_path / loss)
    assert spreads[0] < 1e-4 < 1e-2 < spreads[1]


@pytest.mark.parametrize(
    ("task", "overrides"), [("sentiment", {}), ("paraphrase", {"template": "{} {} Same question?"})]
)
def test_written_pairs_train_to_the_same_weights_when_read_back(run, tmp_path, task, overrides):
    overrides = overrides | {"loss": "dpo-rk", "epochs": 2, "demo": True}
    original = run(task, out=tmp_path / "made", **overrides)
    assert have_same_weights(
        original, run(task, preferences=original.path / "preferences.jsonl", **overrides)
    )


def test_preferences_file_records_pairs_after_label_noise(run):
    directory = run("sentiment", loss="dpo", swap=1.0)
    rows = directory.read_lines("preferences.jsonl")
    assert len(rows) == read_run_metrics(directory)["train"]["clear_pairs"] == 45 * 4
    assert all(row["rejected"] == row["reference"] and not row["tie"] for row in rows)


def test_pairs_keep_their_texts_and_ambiguous_prompt_is_refused(create_task, tmp_path):
    overrides = {"loss": "dpo", "template": "{} {} Same question?"}
    data = create_task("paraphrase", **overrides).data
    assert pairs.training_pairs(data)[0] == [record.texts for record in data.training]
    rows = [{"prompt": "How so? Why not? Same question?", "chosen": "yes", "rejected": "no"}]
    with pytest.raises(InputError, match="line 1: .* column `texts`"):
        create_task(
            "paraphrase", preferences=write_rows(tmp_path / "pairs.jsonl", rows), **overrides
        )


def test_sentiment_takes_plain_texts_as_prompts(run, tmp_path):
    rows = [
        {
            "prompt": f"film {index}",
            "chosen": ["Bad", "Good"][index % 2],
            "rejected": ["good", "bad"][index % 2],
        }
        for index in range(20)
    ]
    path = write_rows(tmp_path / "pairs.jsonl", rows)
    metrics = read_run_metrics(run("sentiment", loss="dpo", preferences=path))
    assert (metrics["train"]["clear_pairs"], metrics["dev"]["examples"]) == (18, 2)


def test_class_kl_is_against_the_starting_model(run, tmp_path):
    def read_dev_probabilities(directory):
        rows = directory.read_lines("predictions/dev.jsonl")
        return torch.tensor([[*row["probabilities"].values()] for row in rows])

    before = read_dev_probabilities(run("sentiment", epochs=0, out=tmp_path / "start"))
    trained = run("sentiment", loss="dpo", lr=1e-2, model=str(tmp_path / "start"))
    after = read_dev_probabilities(trained)
    expected = (after * (after / before).log()).sum(dim=1).mean().item()
    assert read_run_metrics(trained)["dev"]["kl"] == pytest.approx(expected, rel=1e-3)
    assert expected > 1e-3
