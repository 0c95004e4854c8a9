"""Several seeds, comparisons, the report, and the ETA."""

import csv
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import write_rows
from scipy import stats

from compare_runs import compare_runs, score_row
from data import InputError
from tasks.options import SentimentOptions
from tasks.runs import eta
from tasks.runs.comparison import compare_run_groups, estimate_mean
from tasks.runs.migrations import FORMAT_VERSION
from tasks.runs.report import METRIC_DESCRIPTIONS
from tasks.runs.seeds import iterate_seeds
from tasks.sentiment import Sentiment


def test_runs_are_compared_on_paired_examples(run, tmp_path):
    paths = [run("sentiment", epochs=0, out=tmp_path / name).path for name in "ab"]
    for path, correct_count in zip(paths, (50, 60), strict=True):
        rows = [
            {"id": str(n), "label": "x", "prediction": "xy"[n >= correct_count]} for n in range(100)
        ]
        write_rows(path / "predictions/dev.jsonl", rows)
    first, second = compare_run_groups(paths, score_row)
    assert (first.low, first.high, second.score, second.difference) == (0, 0, 60, 10)
    assert 3 < second.low < 6 and 15 < second.high < 18  # unpaired, it would include zero
    write_rows(paths[1] / "predictions/dev.jsonl", rows[1:])
    with pytest.raises(InputError, match="different dev examples"):
        compare_run_groups(paths, score_row)


def test_different_texts_with_equal_ids_and_labels_are_refused(run, tmp_path):
    paths = []
    for word in ("film", "book"):
        rows = write_rows(
            tmp_path / "rows.jsonl", [{"text": f"{word} {n}", "label": n % 2} for n in range(6)]
        )
        paths.append(run("sentiment", train=rows, dev=rows, out=tmp_path / word).path)
    with pytest.raises(InputError, match="different dev examples"):
        compare_run_groups(paths, score_row)


def write_run(path, seed=0, score="nll", settings=None, **config):
    """Write the files of a finished run that a comparison reads. None removes a config entry."""
    (path / "predictions").mkdir(parents=True)
    defaults = {
        "format_version": FORMAT_VERSION,
        "task": "text",
        "settings": {"seed": seed, "success_above": 0.5} | (settings or {}),
        "data": {"dev": {"path": "dev.jsonl", "sha256": "file"}},
        "inputs_sha256": {"dev": "inputs"},
        "answers_sha256": {"dev": "answers"},
        "source_sha256": {"loss dpo": "aaaaaaaa", "gpt2/model.py:GPT2": "bbbbbbbb"},
    }
    config = {key: value for key, value in (defaults | config).items() if value is not None}
    (path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (path / "metrics.json").write_text("{}", encoding="utf-8")
    values = [1.0, 2.0] if score == "nll" else [[0.0], [1.0]]
    rows = [{"id": str(index), score: value} for index, value in enumerate(values)]
    write_rows(path / "predictions/dev.jsonl", rows)
    return path


EDITED_SOURCE = {"loss dpo": "cccccccc", "gpt2/model.py:GPT2": "bbbbbbbb"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"source_sha256": EDITED_SOURCE}, "source[loss dpo]=cccccc"),
        ({"resumed_source_sha256": EDITED_SOURCE}, "source after resume[loss dpo]=cccccc"),
        ({"data": {"dev": {"path": "dev.jsonl", "sha256": "other"}}}, "file[dev]=other"),
    ],
)
def test_a_run_with_another_hash_is_a_separate_named_group(tmp_path, change, expected):
    paths = [write_run(tmp_path / str(seed), seed) for seed in range(2)]
    paths.append(write_run(tmp_path / "edited", 2, **change))
    baseline, edited = compare_run_groups(paths, score_row)
    assert (baseline.seeds, edited.seeds, edited.settings) == (2, 1, expected)
    assert baseline.unverified == edited.unverified == ""


def test_rewards_are_identified_by_content_and_not_by_name(tmp_path):
    def write_steering_run(name, reward, digest):
        settings = {"reward": reward}
        return write_run(tmp_path / name, 0, "rewards", settings, reward_sha256=digest)

    first = write_steering_run("first", "a.py:f", ["1"])
    moved = write_steering_run("moved", "b.py:f", ["1"])
    edited = write_steering_run("edited", "a.py:f", ["2"])
    unrecorded = write_steering_run("unrecorded", "a.py:f", None)
    assert {row.difference for row in compare_run_groups([first, moved], score_row)} == {0}
    assert compare_run_groups([first, unrecorded], score_row)[1].unverified == "reward"
    for paths in ([first, edited], [unrecorded, first, edited], [unrecorded, moved]):
        with pytest.raises(InputError, match="different rewards"):
            compare_run_groups(paths, score_row)


def test_nlls_of_different_answers_are_refused(tmp_path):
    first = write_run(tmp_path / "first")
    other = write_run(tmp_path / "other", answers_sha256={"dev": "other"})
    files = {"dev": {"path": "dev.jsonl", "sha256": "other"}}
    unrecorded = write_run(tmp_path / "old", answers_sha256=None, source_sha256={}, data=files)
    for second in (other, unrecorded):
        with pytest.raises(InputError, match="different dev answers"):
            compare_run_groups([first, second], score_row)


def test_the_table_names_what_a_run_did_not_record(tmp_path, capsys):
    unrecorded = write_run(tmp_path / "old", 1, answers_sha256=None, source_sha256={})
    compare_runs([write_run(tmp_path / "new"), unrecorded])
    header, _, new_row, old_row, *_ = capsys.readouterr().out.splitlines()
    assert header.endswith("| not verified |")
    assert new_row.endswith("|  |") and old_row.endswith("| source, answers |")


def test_seed_directories_do_not_hide_the_run_beside_them(tmp_path):
    for seed in range(2):
        write_run(tmp_path / f"seed-{seed}", seed, settings={"lr": 0.1})
    write_run(tmp_path, settings={"lr": 0.2})
    rows = compare_run_groups([tmp_path], score_row)
    assert [(row.settings, row.seeds) for row in rows] == [("lr=0.2", 1), ("lr=0.1", 2)]


def test_where_only_seeds_vary_the_interval_is_welchs():
    first, second = np.array([51.0, 54, 58]), np.array([49.0, 50, 52, 50])
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    actual = estimate_mean(*(np.repeat(seeds[:, None], 10, axis=1) for seeds in (first, second)))
    assert actual[1:] == pytest.approx(expected)


def test_seeds_are_run_resumed_grouped_and_exported(create_task, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    common = {"model": create_task("sentiment").options.model, "demo": True, "epochs": 1}
    for lr, name, resume in ((1e-4, "a_1", False), (1e-2, "=b", False), (1e-2, "=b", True)):
        for options in iterate_seeds(
            SentimentOptions(**common, lr=lr, seeds=[3, 4], out=name, resume=resume)
        ):
            assert Sentiment(options).run().read_config()["settings"]["seed"] == options.seed
    output = capsys.readouterr().out
    assert output.count("already finished") == 2 and output.count("over 2 seeds") == 3
    with pytest.raises(InputError, match="iterate_seeds"):
        Sentiment(SentimentOptions(**common, seeds=[0, 1])).run()

    paths = [Path(name) for name in ("a_1", "=b")]
    compare_runs(paths, export=tmp_path / "t.csv", plot=tmp_path / "t.png")
    assert "| =b | lr=0.01 | 2 |" in capsys.readouterr().out
    first, second = csv.DictReader((tmp_path / "t.csv").read_text(encoding="utf-8").splitlines())
    assert (first["settings"], second["run"], second["seeds"]) == ("lr=0.0001", "'=b", "2")
    compare_runs(paths, export=tmp_path / "t.tex")
    assert r"a\_1 & lr=0.0001 & 2 & " in (tmp_path / "t.tex").read_text(encoding="utf-8")
    assert (tmp_path / "t.png").stat().st_size > 1000


@pytest.mark.parametrize("kind", ["sonnet", "steering", "answers", "plain"])
def test_every_kind_of_run_is_compared_and_explained(run, tmp_path, sonnet_data_directory, kind):
    rows = [{"instruction": f"Name {n}", "output": f"A rose {n}"} for n in range(30)]
    overrides = {
        "answers": {"train": write_rows(tmp_path / "rows.jsonl", rows)},
        "plain": {"train": sonnet_data_directory / "sonnets.txt", "sequence_length": 16},
    }.get(kind, {"loss": "tpo"})
    task = "sonnet" if kind == "sonnet" else "text"
    directories = [run(task, lr=lr, out=tmp_path / str(lr), **overrides) for lr in (1e-5, 1e-2)]
    compared = compare_run_groups([directory.path for directory in directories], score_row)
    assert any(row.difference for row in compared if row.settings == "lr=0.01")
    names = {
        name.removeprefix("start_") for name in directories[0].read_json("metrics.json")["dev"]
    }
    assert names - {"plain_sampling"} <= METRIC_DESCRIPTIONS.keys()


def test_dpo_and_a_tie_loss_on_one_file_are_comparable(run, tmp_path):
    rows = [
        {"prompt": f"Name {n}", "chosen": f"A rose {n}", "rejected": "No", "tie": n % 3 == 0}
        for n in range(40)
    ]
    path = write_rows(tmp_path / "pairs.jsonl", rows)
    losses = ("dpo", "dpo-rk")
    paths = [run("text", preferences=path, loss=loss, out=tmp_path / loss).path for loss in losses]
    dpo, tie_loss = compare_run_groups(paths, score_row)
    assert "loss=dpo-rk" in tie_loss.settings and "source" not in tie_loss.settings
    assert (dpo.metric, dpo.unverified, tie_loss.unverified) == ("NLL", "", "")


def test_runs_on_equal_prompts_with_different_answers_are_refused(run, tmp_path):
    paths = []
    for word in ("rose", "thorn"):
        rows = [{"instruction": f"Name {n}", "output": f"A {word} {n}"} for n in range(30)]
        path = write_rows(tmp_path / "rows.jsonl", rows)
        paths.append(run("text", train=path, epochs=0, out=tmp_path / word).path)
    with pytest.raises(InputError, match="different dev answers"):
        compare_run_groups(paths, score_row)


def test_the_report_shows_the_start_and_a_curve_within_one_epoch(run):
    directory = run("sentiment", batch_size=4, charts=True)
    samples = directory.read_lines("evaluations.jsonl")
    assert [(row["step"], row["examples"]) for row in samples] == [(n, 8) for n in (0, 3, 6, 9, 12)]
    page = (directory.path / "report.html").read_text(encoding="utf-8")
    assert (
        "start, dev sample" in page
        and "8 dev examples" in page
        and METRIC_DESCRIPTIONS["macro_f1"][1] in page
    )


@pytest.mark.parametrize(("seconds", "warnings"), [(8, 0), (700, 1)])
@pytest.mark.parametrize("loss", ["ce", "dpo"])
def test_a_long_run_warns_once(run, monkeypatch, capsys, seconds, warnings, loss):
    clock = iter(range(0, 10**6, seconds))
    monkeypatch.setattr(eta, "time", Mock(monotonic=lambda: next(clock)))
    run("sentiment", loss=loss, batch_size=4, token_budget=50)
    output = capsys.readouterr().out
    assert output.count("more hours. To shorten it, use --limit") == warnings
    if warnings and loss == "dpo":  # it can tell from the reference scores, before training
        assert output.index("more hours") < output.index("Optimiser")
