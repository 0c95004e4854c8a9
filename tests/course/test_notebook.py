"""The notebook runs, on a tiny model, and runs the handout's experiments."""

import json
import re
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell

import grade
from course.exercises import ROOT
from course.instructor.sources import read_project_file
from studies import exact
from tasks.runs import report

CELLS = json.loads(read_project_file("notebooks/tour.ipynb"))["cells"]
SETUP_CELL, SETTINGS_CELL, *REMAINING_CELLS = [
    "".join(cell["source"]) for cell in CELLS if "outputs" in cell
]


@pytest.mark.parametrize("working_directory", ["clone/notebooks", "clone", "."])
def test_setup_cell_finds_project_root(tmp_path, monkeypatch, working_directory):
    for directory in ("clone/gpt2", "clone/notebooks"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "clone/gpt2/model.py").touch()
    monkeypatch.chdir(tmp_path / working_directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec(SETUP_CELL.partition("%pip")[0], {})
    assert ROOT.cwd() == tmp_path / "clone" and sys.path[0] == str(tmp_path / "clone")


def test_notebook_runs_on_tiny_model(
    tiny_model_path, sonnet_data_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    # These three are slow, and have tests of their own.
    monkeypatch.setattr(report, "render_chart", lambda *_, **__: "")
    monkeypatch.setattr(grade, "load_keys", lambda *_: {})
    exact_calls = []
    monkeypatch.setattr(exact, "main", exact_calls.append)
    shell = InteractiveShell()
    shell.enable_gui = lambda gui=None: None  # only kernels implement it; no GUI is needed
    shell.display_formatter.active_types = ["text/plain"]  # drawing the figures takes seconds
    shell.run_cell(SETTINGS_CELL).raise_error()
    shell.user_ns["MODEL"] = str(tiny_model_path)
    shell.user_ns["SENTIMENT_SETTINGS"] |= {"epochs": 1, "limit": 10}
    shell.user_ns["SONNET_SETTINGS"] |= {"data_dir": sonnet_data_directory, "limit": 2, "epochs": 1}
    shell.user_ns["SONNET_SETTINGS"] |= {"max_new_tokens": 8, "decoding": "plain"}
    for cell in REMAINING_CELLS:
        outcome = shell.run_cell(cell)
        outcome.raise_error()
    assert "<span" in outcome.result.data
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 4
    max_errors = re.findall(r"\d ms +(\S+)$", capsys.readouterr().out, re.M)
    assert (
        len(max_errors) == 3 and max(map(float, max_errors)) < 1e-4
    )  # the cache changes no result
    handout_arguments = re.findall(
        "python -m studies.exact (.*)", read_project_file("course/handout.md")
    )
    assert exact_calls == [arguments.split() for arguments in handout_arguments]
