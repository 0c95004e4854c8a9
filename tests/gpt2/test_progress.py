import sys
from types import SimpleNamespace

import pytest

from gpt2 import progress
from gpt2.fast import distributed


def count_steps(monkeypatch, step_count):
    """Run a loop whose steps take one simulated second each."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    with progress.create_progress_bar("training", step_count, "step", leave=True) as bar:
        for step in range(step_count):
            clock.seconds += 1
            bar.update()
            bar.set_postfix(loss=step)
            if step == 5:
                bar.write("a message", file=sys.stderr)


def test_log_file_gets_one_line_per_interval_and_a_final_line(monkeypatch, capsys):
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    count_steps(monkeypatch, 70)
    output = capsys.readouterr().err
    beginnings = [line.partition(" [")[0] for line in output.split("\n")]
    assert beginnings == ["a message", "training: 30/70", "training: 60/70", "training: 70/70", ""]
    assert "loss=69" in output
    assert "\r" not in output


def test_short_loop_logs_no_progress(monkeypatch, capsys):
    count_steps(monkeypatch, 10)
    assert capsys.readouterr().err == "a message\n"


@pytest.mark.parametrize("frontend", ["terminal", "notebook"])
def test_interactive_output_gets_a_bar(monkeypatch, capsys, frontend):
    if frontend == "terminal":
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    else:
        monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    count_steps(monkeypatch, 10)
    assert "\rtraining: 100%|" in capsys.readouterr().err


def test_other_ranks_print_no_progress(monkeypatch, capsys):
    monkeypatch.setattr(distributed, "RANK", 1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    count_steps(monkeypatch, 70)
    assert capsys.readouterr().err == "a message\n"
