"""Weight averaging, added weights, and which rows each loss trains and is evaluated on."""

import pytest
import torch
from helpers import load_run_weights, read_run_metrics, write_rows
from safetensors.torch import load_file
from torch.testing import assert_close

from tasks.classification.pairs import training_pairs
from tasks.trainer import Trainer

SORTED_REVIEWS = [{"text": f"film {index}", "label": index // 20} for index in range(40)]


def test_saved_model_is_the_mean_of_the_last_steps(run, monkeypatch):
    take_step = Trainer.step
    heads = []

    def record_head(trainer, *arguments):
        metrics = take_step(trainer, *arguments)
        heads.append(trainer.scorer.head.detach().clone())
        return metrics

    monkeypatch.setattr(Trainer, "step", record_head)
    directory = run("sentiment", epochs=2, batch_size=12, lr=1e-2, average_share=0.75)
    assert len(heads) == 8
    assert_close(load_run_weights(directory)["score.weight"], torch.stack(heads[2:]).mean(dim=0))


@pytest.mark.parametrize("task", ["sentiment", "paraphrase"])
def test_added_weights_mode_leaves_the_pretrained_weights_unchanged(run, tiny_model_path, task):
    directory = run(task, fine_tune_mode="added-weights")
    actual = load_run_weights(directory)
    assert all(
        actual[name].equal(weight)
        for name, weight in load_file(tiny_model_path / "model.safetensors").items()
    )
    assert directory.read_lines("log.jsonl")[0]["gradient_norm"] > 0


def test_losses_with_and_without_ties_get_the_same_dev_set(create_task, tmp_path):
    rows = [
        {"prompt": f"film {index}", "chosen": "good", "rejected": "bad", "tie": index % 3 == 0}
        for index in range(60)
    ]
    path = write_rows(tmp_path / "pairs.jsonl", rows)
    dpo, dpo_rk = (
        create_task("sentiment", preferences=path, loss=loss) for loss in ("dpo", "dpo-rk")
    )
    assert dpo.data.splits["dev"] == dpo_rk.data.splits["dev"]
    assert len(dpo.data.preferences) < len(dpo_rk.data.preferences)


def test_mismatched_answers_do_not_follow_the_file_order(create_task, tmp_path):
    path = write_rows(tmp_path / "sorted.jsonl", SORTED_REVIEWS)
    _, groups = training_pairs(create_task("sentiment", train=path, dev=path, loss="kto").data)
    assert 10 < sum(pair.mismatched == pair.chosen for (pair,) in groups) < 30


def test_invalid_test_row_is_skipped_and_other_rows_are_scored(run, tmp_path):
    train = write_rows(tmp_path / "train.jsonl", SORTED_REVIEWS)
    test = write_rows(tmp_path / "test.jsonl", [*SORTED_REVIEWS[:3], {"text": "x", "label": 7}])
    assert read_run_metrics(run("sentiment", train=train, test=test))["test"]["examples"] == 3
