"""Runs that 0.1.0, 0.2.0 and 0.3.0 saved open and resume.

The archives hold a one-layer random model (`start/`), small data files, and runs that those
releases made from them in fp32: each one finished, and again stopped by Ctrl-C in its second
step. A stopped run's `given.json` has its task and options.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    TASKS,
    SimulatedKill,
    inject_fault,
    load_run_weights,
    raise_simulated_kill,
    read_run_metrics,
)
from torch.testing import assert_close

from compare_runs import score_row
from data import InputError
from tasks.predictor import load_run
from tasks.prompts import Template
from tasks.runs import migrations, report
from tasks.runs.comparison import compare_run_groups
from tasks.runs.directory import RunDirectory
from tasks.trainer import Trainer

RUNS = [
    "0.1.0/sentiment",
    *(f"0.2.0/{name}" for name in ("sentiment", "paraphrase", "sonnet", "text")),
    *(f"0.3.0/{name}" for name in ("sentiment", "paraphrase", "sonnet")),
    *(f"0.3.0/{name}" for name in ("answers", "plain", "steering")),
]


@pytest.fixture(autouse=True)
def unpack_saved_runs(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/fixtures/format-1-runs.tar.xz", tmp_path)
    shutil.unpack_archive(ROOT / "tests/fixtures/format-2-runs.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "render_chart", lambda *_, **__: "")


def repeat_run(name, **changes):
    task, overrides = json.loads(Path(f"{name}-stopped/given.json").read_bytes())
    options_class, create_task = TASKS[task]
    return create_task(
        options_class(model="start", device="cpu", precision="fp32", **overrides | changes)
    ).run()


def assert_matches_saved_run(directory, name):
    actual, expected = load_run_weights(directory), load_run_weights(RunDirectory(name))
    # The keys' bias cancels in the softmax, so AdamW moves it by each CPU's own rounding errors.
    for key in [key for key in expected if key.endswith("c_attn.bias")]:
        actual_bias, expected_bias = (weights[key].view(3, -1) for weights in (actual, expected))
        assert_close(actual_bias[1], expected_bias[1], atol=2e-4, rtol=0)
        actual[key], expected[key] = actual_bias[::2], expected_bias[::2]
    assert_close(actual, expected, atol=2e-5, rtol=0)
    actual_losses, expected_losses = (
        [line["loss"] for line in run.read_lines("log.jsonl") if "loss" in line]
        for run in (directory, RunDirectory(name))
    )
    assert actual_losses == pytest.approx(expected_losses, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in RUNS if name != "0.2.0/sentiment"])
def test_resumed_old_run_matches_the_result_of_its_release(name):
    assert_matches_saved_run(repeat_run(name, out=f"{name}-stopped", resume=True), name)


def test_old_run_keeps_its_ties_when_resumed_twice(monkeypatch):
    settings = {"out": "0.2.0/paraphrase-stopped", "resume": True, "checkpoint_seconds": 0}
    inject_fault(monkeypatch, Trainer, "step", 3, raise_simulated_kill)
    with pytest.raises(SimulatedKill):
        repeat_run("0.2.0/paraphrase", **settings)
    assert_matches_saved_run(repeat_run("0.2.0/paraphrase", **settings), "0.2.0/paraphrase")


@pytest.mark.parametrize("name", ["0.3.0/paraphrase", "0.3.0/sonnet"])
def test_seeded_results_without_dropout_are_those_of_0_3_0(name):
    directory = repeat_run(name, out="again")
    assert_matches_saved_run(directory, name)
    if name == "0.3.0/paraphrase":
        expected = read_run_metrics(RunDirectory(name))["dev"]
        assert read_run_metrics(directory)["dev"] == pytest.approx(expected, abs=1e-4)
        assert compare_run_groups([Path(name), directory.path], score_row)[1].difference == 0


def test_run_with_unverifiable_examples_is_refused_and_not_migrated():
    with pytest.raises(InputError, match="recorded nothing that shows which examples"):
        repeat_run("0.2.0/sentiment", out="0.2.0/sentiment-stopped", resume=True)
    assert RunDirectory("0.2.0/sentiment-stopped").read_json("config.json")["format_version"] == 1


def resume_without_recorded_pairs():
    """Resume a format-1 run that has no `lm_weight`, after deleting the record of its pairs."""
    directory = RunDirectory("0.1.0/sentiment-stopped")
    (directory.path / "preferences.jsonl").unlink()
    return repeat_run("0.1.0/sentiment", out=directory.path, resume=True)


@pytest.fixture
def token_check_calls(monkeypatch):
    """Disables the check of reference scores, and records whether the token check was needed."""
    check_class = migrations.ResumedExamplesCheck
    check_trained_tokens = check_class.check_trained_tokens
    pending_flags = []

    def record_check(check, *arguments):
        pending_flags.append(check.is_pending)
        check_trained_tokens(check, *arguments)

    monkeypatch.setattr(check_class, "check_reference_scores", lambda *_: None)
    monkeypatch.setattr(check_class, "check_trained_tokens", record_check)
    return pending_flags


def test_token_check_accepts_the_same_examples(token_check_calls):
    directory = resume_without_recorded_pairs()
    assert token_check_calls == [True]
    assert_matches_saved_run(directory, "0.1.0/sentiment")


@pytest.mark.usefixtures("token_check_calls")
def test_token_check_refuses_other_examples(monkeypatch):
    monkeypatch.setattr(Template, "clean_texts", lambda _, texts: [texts[0].upper()])
    with pytest.raises(InputError, match="it trained on other tokens"):
        resume_without_recorded_pairs()


@pytest.mark.parametrize("name", ["0.2.0/paraphrase", "0.3.0/paraphrase"])
@pytest.mark.parametrize(
    ("path", "is_user_file", "expected"),
    [
        ("cache/train-00000-of-00001.parquet", False, "glue"),
        ("data/quora-train.csv", False, "course"),
        ("questions.parquet", True, "course"),
    ],
)
def test_old_paraphrase_dataset_is_inferred_from_its_files(name, path, is_user_file, expected):
    directory = RunDirectory(name)
    config = directory.read_json("config.json")
    assert "dataset" not in config["settings"]
    config["data"]["train"]["path"] = path
    config["settings"]["train"] = path if is_user_file else None
    directory.write_json("config.json", config)
    assert directory.read_config()["settings"]["dataset"] == expected


def test_resume_is_refused_when_a_file_parses_differently():
    with pytest.raises(InputError, match="read other examples.*its reference scores differ"):
        repeat_run("0.2.0/glued", out="0.2.0/glued-stopped", resume=True)


@pytest.mark.parametrize("name", [*RUNS[:3], "0.3.0/sentiment", "0.3.0/paraphrase"])
def test_old_classifier_reproduces_its_saved_predictions(name):
    rows = load_run(name, "cpu").apply_to_file("questions.tsv" if "para" in name else "reviews.tsv")
    for saved in RunDirectory(name).read_lines("predictions/dev.jsonl"):
        (row,) = [row for row in rows if row["id"] == saved["id"]]
        assert row["probabilities"] == pytest.approx(saved["probabilities"], abs=1e-5)


def test_old_text_generators_load_with_their_training_poems():
    assert len(load_run("0.2.0/sonnet", "cpu").sonnet_generator.training_poems) == 6
    assert load_run("0.2.0/text", "cpu")("Day 3 is").startswith("Day 3 is")
