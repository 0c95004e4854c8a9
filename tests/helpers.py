"""Functions that the tests share."""

import itertools
import json
import os
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import torch
from safetensors.torch import load_file

from tasks.batches import Example, Pair
from tasks.options import ParaphraseOptions, SentimentOptions, SonnetOptions, TextOptions
from tasks.paraphrase import Paraphrase
from tasks.sentiment import Sentiment
from tasks.sonnet import create_sonnet_task
from tasks.text import create_text_task

ROOT = Path(__file__).parent.parent
TASKS = {
    "sentiment": (SentimentOptions, Sentiment),
    "paraphrase": (ParaphraseOptions, Paraphrase),
    "sonnet": (SonnetOptions, create_sonnet_task),
    "text": (TextOptions, create_text_task),
}


def read_run_metrics(directory):
    return json.loads((directory.path / "metrics.json").read_bytes())


def load_run_weights(directory):
    return load_file(directory.model / "model.safetensors")


def have_same_weights(first, second):
    """Return whether the models in two run directories are bit-equal."""
    first_weights = load_run_weights(first)
    second_weights = load_run_weights(second)
    names = first_weights.keys() | second_weights.keys()
    return all(first_weights[name].equal(second_weights[name]) for name in names)


def get_gradients(module):
    return {
        name: parameter.grad.clone()
        for name, parameter in module.named_parameters()
        if parameter.grad is not None
    }


def compute_answer_logps(scorer, examples):
    """Return each answer's log-probability with gradients, which `Scorer.score` disables."""
    answer_count = sum(len(example.answers) for example in examples)
    return scorer(*scorer.build_inputs(examples)).logps[:answer_count]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def build_command_line(script, *arguments):
    return [sys.executable, str(ROOT / script), *map(str, arguments)]


def run_script(script, *arguments, cwd=None, **environment):
    return subprocess.run(
        build_command_line(script, *arguments),
        capture_output=True,
        encoding="cp1252" if "PYTHONIOENCODING" in environment else "utf-8",
        cwd=cwd,
        env=os.environ | environment,
        timeout=200,
    )


def create_uneven_examples():
    """Return eight examples whose prompts and answers have random lengths."""
    generator = torch.Generator().manual_seed(0)

    def sample_ids(length_limit):
        length = torch.randint(1, length_limit, (), generator=generator)
        return torch.randint(1200, (length,), generator=generator).tolist()

    pairs = [[Pair(0, 1, 2, 0)], [Pair(2, 0, 1, 2, weight=0.5), Pair(2, 1, 2, 0, True, 0.5)]]
    return [
        Example(
            sample_ids(9), [sample_ids(20) for _ in range(3)], pairs[index % 2], -torch.arange(3.0)
        )
        for index in range(8)
    ]


class SimulatedKill(BaseException):
    """Simulates SIGKILL: no `except Exception` handles it."""


def inject_fault(monkeypatch, owner, name, call_number, action):
    """Run `action` just before call `call_number` of `owner.name`, counting from 1."""
    original = getattr(owner, name)
    call_counter = itertools.count(1)

    def wrapper(*arguments, **options):
        if next(call_counter) == call_number:
            action(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)


def raise_simulated_kill(*_):
    raise SimulatedKill


def assert_same_run(resumed, uninterrupted):
    assert have_same_weights(resumed, uninterrupted)
    for name in ("log.jsonl", "evaluations.jsonl", "preferences.jsonl", "predictions/dev.jsonl"):
        assert resumed.read_lines(name) == uninterrupted.read_lines(name)
    assert read_run_metrics(resumed)["dev"] == read_run_metrics(uninterrupted)["dev"]
    assert not resumed.state.exists()


Pairs = namedtuple("Pairs", "gold chosen rejected mismatched tie share")  # what a loss reads
