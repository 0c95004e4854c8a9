"""A stopped or killed run resumes, and its result equals that of an uninterrupted run."""

import errno
import json
import signal
import subprocess
import time
from functools import partial
from unittest.mock import Mock

import filelock
import pytest
from helpers import (
    SimulatedKill,
    assert_same_run,
    build_command_line,
    inject_fault,
    raise_simulated_kill,
    write_rows,
)
from safetensors import SafetensorError

import gpt2.saving
import tasks.runs.checkpoint
import tasks.runs.directory
from data import InputError
from tasks.commands import command
from tasks.errors import RunError
from tasks.losses import LOSSES
from tasks.runs.directory import RunDirectory
from tasks.sonnet import pairs
from tasks.trainer import Trainer


@pytest.mark.parametrize(
    "settings",
    [{"loss": name} for name in LOSSES]
    + [{"fine_tune_mode": "lora"}, {"fine_tune_mode": "last-linear-layer"}, {"precision": "fp16"}]
    + [{"plain": True}, {"optimizer": "sgd"}, {"average_share": 0.9}],
    ids=str,
)
def test_resume_after_stop_signal_mid_epoch_is_exact(run, monkeypatch, tmp_path, settings):
    dropout = 0.0 if "last-linear-layer" in settings.values() else 0.1
    settings = settings | {"epochs": 2, "dropout": dropout, "lr": 3e-3, "batch_size": 16}
    stop_signal = signal.SIGTERM if "precision" in settings else signal.SIGINT
    uninterrupted = run("paraphrase", out=tmp_path / "unbroken", **settings)
    inject_fault(monkeypatch, Trainer, "step", 2, lambda *_: signal.raise_signal(stop_signal))
    with pytest.raises(KeyboardInterrupt):
        run("paraphrase", **settings)
    # Only four of the six steps are left, so a fifth would mean that the run started again.
    inject_fault(monkeypatch, Trainer, "step", 5, raise_simulated_kill)
    assert_same_run(run("paraphrase", resume=True, **settings), uninterrupted)


def test_resume_after_kill_during_any_write_is_exact(run, monkeypatch, tmp_path):
    settings = {"loss": "dpo", "epochs": 2, "batch_size": 64, "lr": 1e-2}
    write_atomically = RunDirectory.write_atomically
    writes = []

    def record_write(directory, path):
        writes.append(path)
        return write_atomically(directory, path)

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write_atomically", record_write)
        uninterrupted = run("sentiment", out=tmp_path / "unbroken", **settings)
    assert len(writes) > 12
    for call in range(1, len(writes) + 1):
        with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
            inject_fault(patch, tasks.runs.directory.os, "fsync", call, raise_simulated_kill)
            run("sentiment", out=tmp_path / str(call), **settings)
        assert_same_run(
            run("sentiment", out=tmp_path / str(call), resume=True, **settings), uninterrupted
        )


def test_resume_after_kill_during_sampling_is_exact(run, monkeypatch, tmp_path):
    uninterrupted = run("sonnet", loss="dpo-d", out=tmp_path / "unbroken")
    # The first call samples the held-out pairs.
    inject_fault(monkeypatch, pairs, "sample_lines", 2, raise_simulated_kill)
    with pytest.raises(SimulatedKill):
        run("sonnet", loss="dpo-d")
    assert_same_run(run("sonnet", loss="dpo-d", resume=True), uninterrupted)


def test_subprocess_resumes_exactly_after_sighup_and_sigkill(run, tiny_model_path, tmp_path):
    directory = RunDirectory(tmp_path / "killed")
    command_line = build_command_line(
        "train_sentiment.py",
        "--demo",
        "--model",
        tiny_model_path,
        "--out",
        directory.path,
        "--resume",
    )
    command_line += [
        "--epochs",
        "8",
        "--batch-size",
        "2",
        "--device",
        "cpu",
        "--precision",
        "fp32",
        "--checkpoint-seconds",
        "0",
    ]
    restore_default_sighup = partial(
        signal.signal, signal.SIGHUP, signal.SIG_DFL
    )  # even under nohup
    for stop_signal, step_count, status in (
        (signal.SIGHUP, 5, 130),
        (signal.SIGKILL, 40, -signal.SIGKILL),
    ):
        with subprocess.Popen(
            command_line,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=restore_default_sighup,
        ) as process:
            log = directory.path / "log.jsonl"
            while process.poll() is None and not (
                log.exists() and log.read_bytes().count(b"\n") > step_count
            ):
                time.sleep(0.005)
            process.send_signal(stop_signal)
        assert process.returncode == status
    resumed = run("sentiment", epochs=8, batch_size=2, out=directory.path, resume=True)
    assert_same_run(resumed, run("sentiment", epochs=8, batch_size=2))


def test_nan_weights_do_not_replace_the_last_checkpoint(run, monkeypatch, tmp_path):
    uninterrupted = run("sentiment", epochs=2, out=tmp_path / "unbroken")

    def insert_nan(trainer, *_):  # a position that no loss reads, so only the weights show it
        trainer.scorer.model.position_embedding.weight.data[-1] = float("nan")

    inject_fault(monkeypatch, Trainer, "step", 8, insert_nan)
    with pytest.raises(RunError, match="lower --lr"):
        run("sentiment", epochs=2)
    assert_same_run(run("sentiment", epochs=2, resume=True), uninterrupted)


@pytest.mark.parametrize(
    ("owner", "name", "error", "advice"),
    [
        (gpt2.saving, "save_file", SafetensorError("No space left on device"), "free some space"),
        (
            RunDirectory,
            "append_log",
            OSError(errno.ENOSPC, "No space left on device"),
            "free some space",
        ),
        (Trainer, "step", RuntimeError("CUDA out of memory"), "--token-budget"),
    ],
    ids=["checkpoint", "log", "memory"],
)
def test_full_disk_or_out_of_memory_prints_advice_and_resumes(
    run, monkeypatch, tmp_path, capsys, owner, name, error, advice
):
    def raise_error(*_):
        raise error

    uninterrupted = run("sentiment", out=tmp_path / "unbroken")
    inject_fault(monkeypatch, owner, name, 3, raise_error)
    with pytest.raises(SystemExit, match="^1$"):
        command(lambda: run("sentiment", checkpoint_seconds=0))()
    assert advice in capsys.readouterr().err
    assert_same_run(run("sentiment", resume=True), uninterrupted)


def test_changed_settings_or_data_are_refused_with_the_difference(run, tmp_path):
    rows = [{"text": f"film {index}", "label": index % 2} for index in range(10)]
    train = write_rows(tmp_path / "train.jsonl", rows)
    run("sentiment", train=train, lr=0.5e-3)
    with pytest.raises(InputError, match="--lr was 0.0005 and is now 0.001"):
        run("sentiment", train=train, lr=1e-3, resume=True)
    with pytest.raises(InputError, match="the train file's hash was"):
        run("sentiment", train=write_rows(train, rows[1:]), lr=0.5e-3, resume=True)


def test_slow_checkpoint_is_skipped_after_a_short_epoch_but_not_on_ctrl_c(run, monkeypatch):
    write = RunDirectory.write_tensors
    saved_steps = []
    clock = [0.0]

    def write_slowly(directory, path, tensors, metadata):
        if "checkpoint" in path.name:
            clock[0] += 2
            saved_steps.append(json.loads(metadata["checkpoint"])["global_step"])
        write(directory, path, tensors, metadata)

    monkeypatch.setattr(RunDirectory, "write_tensors", write_slowly)
    monkeypatch.setattr(tasks.runs.checkpoint, "time", Mock(monotonic=lambda: clock[0]))
    inject_fault(monkeypatch, Trainer, "step", 3, lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run("sentiment", epochs=4, batch_size=64)  # one step an epoch
    assert saved_steps == [1, 3]


def test_existing_run_is_replaced_only_with_overwrite(run, tmp_path):
    directory = run("sentiment")
    (user_file := directory.path / "notes.txt").write_text("mine", encoding="utf-8")
    with pytest.raises(InputError, match="already holds a run"):
        run("sentiment")
    with pytest.raises(InputError, match="would delete"):
        run("sentiment", model=str(directory.path), overwrite=True)
    assert (
        run("paraphrase", overwrite=True).read_config()["task"] == "paraphrase"
        and user_file.exists()
    )
    (tmp_path / "mine" / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="not a run's directory"):
        run("sentiment", out=tmp_path / "mine", overwrite=True)


def test_default_directories_are_numbered(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [
        run("sentiment", out=None, epochs=0, resume=resume).path.name
        for resume in (False, False, True)
    ]
    assert names == ["sentiment-ce-1", "sentiment-ce-2", "sentiment-ce-2"]


def test_two_runs_cannot_share_a_directory(create_task):
    task = create_task("sentiment", resume=True)
    with (
        filelock.FileLock(task.options.out / ".lock"),
        pytest.raises(InputError, match="another run"),
    ):
        task.run()


def test_newer_format_is_refused(run, tmp_path):
    directory = run("sentiment", epochs=0)
    directory.write_json("config.json", directory.read_config() | {"format_version": 99})
    with pytest.raises(InputError, match="newer release"):
        run("sentiment", model=str(directory.path), out=tmp_path / "next")
