"""The commands as users run them, each in a process of its own."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, TASKS, run_script

from data.sources import BUNDLED


def test_apply_run_reproduces_paraphrase_predictions(tiny_model_path, tmp_path):
    trained = run_script("train_paraphrase.py", "--demo", "--model", tiny_model_path, cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert "no benchmark" in trained.stdout and "majority_accuracy" in trained.stdout
    run = tmp_path / "runs/paraphrase-ce-1"
    applied = run_script("apply_run.py", run, "--file", BUNDLED / "demo-paraphrase-dev.tsv")
    saved = (run / "predictions/dev.jsonl").read_text(encoding="utf-8")
    actual, expected = (
        [json.loads(line)["prediction"] for line in text.splitlines()]
        for text in (applied.stdout, saved)
    )
    assert actual == expected and len(actual) == 16


def test_train_sonnet_supports_cp1252_console(tiny_model_path, sonnet_data_directory, tmp_path):
    arguments = [
        "--model",
        tiny_model_path,
        "--data-dir",
        sonnet_data_directory,
        "--candidates",
        2,
        "--prompt",
        "Sweet 日本 day",
    ]
    result = run_script("train_sonnet.py", *arguments, cwd=tmp_path, PYTHONIOENCODING="cp1252")
    assert result.returncode == 0, result.stderr
    assert "Sweet ?? day" in result.stdout and "chrf" in result.stdout
    poem = (tmp_path / "runs/sonnet-ce-1/predictions/prompt.txt").read_text(encoding="utf-8")
    first_line, *generated_lines = poem.splitlines()
    assert first_line == "Sweet 日本 day"  # the file is UTF-8, whatever the console is
    assert len(generated_lines) == 13
    # With random weights and two candidates, the search fails on a few lines and outputs "...".
    assert sum(line != "..." for line in generated_lines) >= 9


def test_built_wheel_runs_without_the_checkout(tiny_model_path, tmp_path):
    source = tmp_path / "source"
    for package in ("data", "gpt2", "tasks"):
        shutil.copytree(ROOT / package, source / package)
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"]:
        shutil.copy(path, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    build_options = ["--no-index", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path]
    subprocess.run([*pip, "wheel", *build_options, source], check=True)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run(
        [*pip, "install", "--no-index", "--no-deps", "--target", site, wheel], check=True
    )

    # A user's own packages are in the working directory, and fail if they are imported.
    working_directory = tmp_path / "work"
    for package in ("data", "gpt2", "tasks"):
        (working_directory / package).mkdir(parents=True)
        (working_directory / package / "__init__.py").write_text("raise ImportError", "utf-8")
    # -S skips the .pth file of an editable install, so the checkout cannot supply a missing module.
    library_paths = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    script = site / "bin/train-sentiment"
    result = subprocess.run(
        [sys.executable, "-S", script, "--demo", "--model", tiny_model_path, "--out", "out"],
        cwd=working_directory,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *library_paths])},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stderr
    config = json.loads((working_directory / "out/config.json").read_bytes())
    assert str(site) in config["data"]["train"]["path"]
    assert (working_directory / "out/report.html").is_file()


@pytest.mark.parametrize("options", [options for options, _ in TASKS.values()])
def test_help_shows_defaults_of_selected_loss_and_preset(options, capsys):
    with pytest.raises(SystemExit, match="^0$"):
        options.parse(["--loss", "dpo-rk", "--preset", "report", "--help"])
    help_text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert (
        "top of the model. (default: 1e-05)" in help_text and "dpo-d). (default: 3.0)" in help_text
    )


def test_invalid_input_prints_error_and_creates_no_directory(tmp_path):
    (tmp_path / "bad.csv").write_text("text,label\nfine,1\nwell, maybe,0\n", encoding="utf-8")
    result = run_script("train_sentiment.py", "--train", "bad.csv", cwd=tmp_path)
    assert result.returncode == 2 and result.stderr.strip().startswith("error: bad.csv, line 3:")
    assert not (tmp_path / "runs").exists()
