"""The read log, and how a run locks, overwrites and restores its directory."""

import errno
import json
import os
import shutil
import signal

import pytest
from helpers import SimulatedKill, inject_fault, raise_simulated_kill, write_rows

import gpt2.model
from data import InputError
from gpt2 import GPT2, ModelError
from tasks.commands import command
from tasks.errors import RunError
from tasks.predictor import load_run
from tasks.runs import directory as directories
from tasks.runs.locking import list_run_files
from tasks.runs.signals import defer_stop_signals
from tasks.trainer import Trainer


def read_file_contents(path):
    return {
        file: file.read_bytes()
        for file in path.rglob("*")
        if file.is_file() and file.name != ".lock"
    }


def kill_at_step(monkeypatch, step, start_run):
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        inject_fault(patch, Trainer, "step", step, raise_simulated_kill)
        start_run()


@pytest.mark.parametrize("task", ["sentiment", "paraphrase", "sonnet", "text"])
def test_dry_run_prints_read_log_and_writes_nothing(run, monkeypatch, capsys, task):
    monkeypatch.setattr(GPT2, "__init__", raise_simulated_kill)
    assert not run(task, dry_run=True).path.exists()
    assert "The model sees: " in capsys.readouterr().out


def test_columns_classes_skipped_rows_and_overlap_are_printed(run, tmp_path, capsys):
    rows = [
        {"body": f"It 's film {index}", "mood": ["sad", "glad", "NA"][index % 3]}
        for index in range(12)
    ]
    path = write_rows(tmp_path / "moods.jsonl", rows)
    run("sentiment", train=path, dev=path, test=path, dry_run=True)
    output = capsys.readouterr().out
    assert (
        "'body'" in output
        and "'mood'" in output
        and "skipped 4 rows without a label ('NA')" in output
    )
    assert "glad (4), sad (4)" in output and "8 of the 12 test examples are also in" in output
    assert """"Review: It's film 0\\nOverall, the movie was" -> sad""" in output


@pytest.mark.parametrize("task", ["sentiment", "sonnet", "text"])
def test_overwrite_deletes_only_the_run_files(run, task):
    directory = run(task, loss="dpo")
    assert {*list_run_files(directory.path)} == read_file_contents(directory.path).keys()
    user_files = [
        directory.path / name for name in ("notes.txt", "model/README.md", "predictions/a.csv")
    ]
    for path in user_files:
        path.write_text("mine", encoding="utf-8")
    run("paraphrase", epochs=0, overwrite=True)
    assert read_file_contents(directory.path).keys() - {*list_run_files(directory.path)} == {
        *user_files
    }
    assert not any(
        (directory.path / name).exists() for name in ("preferences.jsonl", "cross-entropy")
    )


def test_input_error_after_overwrite_restores_the_old_run(run):
    before = read_file_contents(path := run("sonnet", loss="dpo").path)
    with pytest.raises(InputError, match="--template alone is longer"):
        run("sentiment", template="long " * 600 + "{}", overwrite=True)
    assert read_file_contents(path) == before


def test_refused_run_does_not_block_its_directory(run):
    with pytest.raises(ModelError):
        run("sentiment", set="window=3")
    assert run("sentiment").finished


def test_changed_base_config_is_not_resumed(run, tiny_model_path, tmp_path, monkeypatch):
    base = shutil.copytree(tiny_model_path, tmp_path / "base")
    kill_at_step(monkeypatch, 2, lambda: run("sentiment", model=base))
    config = json.loads((base / "config.json").read_bytes()) | {"n_head": 2}
    (base / "config.json").write_text(json.dumps(config), encoding="utf-8")
    with pytest.raises(InputError, match="heads was 4 and is now 2"):
        run("sentiment", model=base, resume=True)


def test_changed_code_is_not_resumed(run, monkeypatch):
    kill_at_step(monkeypatch, 3, lambda: run("sentiment", checkpoint_seconds=0))
    with monkeypatch.context() as patch, pytest.raises(RunError, match="other examples"):
        patch.setattr("tasks.prompts.clean_review", str.upper)
        run("sentiment", resume=True)
    original_attention = gpt2.model.attention
    monkeypatch.setattr(gpt2.model, "attention", lambda *arguments: -original_attention(*arguments))
    with pytest.raises(ModelError, match="code has changed"):
        run("sentiment", resume=True)


def test_unfinished_run_is_applied_with_a_notice(run, monkeypatch, tmp_path, capsys):
    kill_at_step(monkeypatch, 8, lambda: run("sentiment", epochs=2))
    load_run(tmp_path / "run")
    assert "is unfinished" in capsys.readouterr().err
    run("sentiment", model=tmp_path / "run", epochs=0, out=tmp_path / "next")
    assert "is unfinished" in capsys.readouterr().err


def test_resume_deletes_partial_files(run, monkeypatch, tmp_path):
    kill_at_step(monkeypatch, 2, lambda: run("sentiment"))
    (partial_file := tmp_path / "run/state/partial/.tmpA1b2C3").write_bytes(b"half")
    kill_at_step(monkeypatch, 2, lambda: run("sentiment", resume=True))
    assert not partial_file.exists()


def test_rename_is_retried_after_permission_error(run, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setattr(directories, "RETRY_SECONDS", (0, 0))
    inject_fault(monkeypatch, os, "replace", 3, raise_permission_error)
    assert run("sentiment").finished


def test_checkpoints_are_truncated_before_deletion(run, monkeypatch):
    deleted_sizes = []
    unlink, replace = os.unlink, os.replace

    def record_size(path):
        if "checkpoint" in os.path.basename(path) and os.path.exists(path):
            deleted_sizes.append(os.path.getsize(path))

    monkeypatch.setattr(
        os, "unlink", lambda path, **options: record_size(path) or unlink(path, **options)
    )
    monkeypatch.setattr(
        os, "replace", lambda source, path: record_size(path) or replace(source, path)
    )
    run("sentiment", checkpoint_seconds=0)
    assert deleted_sizes == [0] * 6


def test_ignored_sighup_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with defer_stop_signals() as received:
        signal.raise_signal(signal.SIGHUP)
    assert signal.signal(signal.SIGHUP, before) == signal.SIG_IGN and not received


def test_unexpected_os_error_keeps_its_traceback(tmp_path):
    with pytest.raises(FileNotFoundError):
        command(lambda: (tmp_path / "absent").read_text())()
