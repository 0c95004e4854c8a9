"""`torchrun` with two CPU processes trains as one process does."""

import subprocess
import sys

import pytest
from helpers import ROOT, load_run_weights, read_run_metrics
from torch.testing import assert_close

from tasks.runs.directory import RunDirectory


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        # 21 examples leave a last batch of one, and each process gets several micro-batches.
        ("sentiment", {"loss": "dpo-d", "limit": 21, "batch_size": 10, "token_budget": 90}),
        # Here the first process samples the pairs, and the second reads them.
        ("sonnet", {"loss": "dpo", "max_new_tokens": 8, "kl_samples": 2, "decoding": "plain"}),
        ("text", {"loss": "dpo", "max_new_tokens": 8, "samples": 3, "prompts_per_round": 6}),
    ],
)
def test_two_processes_give_the_gradients_of_one(
    run, tiny_model_path, sonnet_data_directory, dev_prompts_path, tmp_path, task, settings
):
    settings = settings | {
        "model": str(tiny_model_path),
        "device": "cpu",
        "precision": "fp32",
        "epochs": 2,
    }
    if task == "sonnet":  # the report preset starts from the given model, without dropout
        settings |= {
            "data_dir": sonnet_data_directory,
            "samples": 3,
            "preset": "report",
            "pairs": "ranked",
        }
    if task == "text":
        settings |= {"dev": dev_prompts_path, "reward": f"{ROOT}/tests/rewards.py:letters"}
    single_process = run(task, **settings)
    command_line = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
    ]
    command_line += ["--local-addr", "127.0.0.1", str(ROOT / f"train_{task}.py")]
    command_line += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    if task != "sonnet":
        command_line.append("--demo")
    process = subprocess.run(
        command_line, cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Running on") == 1 and "in 2 processes" in process.stdout

    (distributed,) = map(RunDirectory, (tmp_path / "runs").iterdir())
    logs = [
        [row for row in directory.read_lines("log.jsonl") if "loss" in row]
        for directory in (single_process, distributed)
    ]
    for name in ("loss", "gradient_norm"):
        assert [row[name] for row in logs[1]] == pytest.approx(
            [row[name] for row in logs[0]], rel=1e-3
        )
    assert_close(load_run_weights(distributed), load_run_weights(single_process), atol=5e-5, rtol=0)
    assert (
        read_run_metrics(distributed)["train"]["examples"]
        == read_run_metrics(single_process)["train"]["examples"]
    )
