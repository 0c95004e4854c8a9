"""What a run records of its code and examples, and optimisers that wrap others."""

import runpy
import signal
from typing import NamedTuple

import pytest
import torch
from helpers import assert_same_run, inject_fault

from data import InputError
from tasks.batches import Example, Pair
from tasks.optimizer import OPTIMIZERS
from tasks.runs.monitor import hash_examples
from tasks.runs.seeds import iterate_seeds
from tasks.runs.source import collect_sources
from tasks.sentiment import Sentiment
from tasks.trainer import Trainer

LOSS_SOURCE = "SCALE = 2\ndef scale(x):\n    return SCALE * x\ndef loss(x):\n    return scale(x)\n"


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("    return scale", '    """Text."""\n    # Text.\n    return  scale', True),
        ("SCALE = 2\n", "SCALE = 2\ndef unused():\n    pass\n", True),
        ("SCALE = 2", "SCALE = 3", False),
        ("SCALE * x", "SCALE + x", False),
    ],
)
def test_recorded_source_changes_only_with_the_code_in_use(tmp_path, old, new, is_same):
    sources = []
    for index, text in enumerate([LOSS_SOURCE, LOSS_SOURCE.replace(old, new)]):
        (path := tmp_path / f"loss_{index}.py").write_text(text, encoding="utf-8")
        sources.append(collect_sources([runpy.run_path(str(path))["loss"]]))
    assert (sources[0] == sources[1]) == is_same


def test_examples_hash_ignores_a_new_field_at_its_default():
    class ExtendedPair(NamedTuple):
        gold: int = -1
        chosen: int = -1
        rejected: int = -1
        mismatched: int = -1
        tie: bool = False
        weight: float = 1.0
        advantage: float = 0.0

    pairs = [Pair(gold=0), ExtendedPair(gold=0), ExtendedPair(gold=0, advantage=1.0)]
    hashes = [hash_examples([Example([1], [[2]], [pair])]) for pair in pairs]
    assert hashes[0] == hashes[1] != hashes[2]


class WrappingOptimizer(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.0})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        self.inner = [torch.optim.Adam(weights[::2]), torch.optim.RMSprop(weights[1::2])]

    def step(self):
        for optimizer in self.inner:
            optimizer.step()


def test_optimizer_that_wraps_others_resumes_exactly(run, monkeypatch, tmp_path):
    monkeypatch.setitem(OPTIMIZERS, "wrapper", WrappingOptimizer)
    expected = run("sentiment", optimizer="wrapper", out=tmp_path / "expected")
    inject_fault(monkeypatch, Trainer, "step", 2, lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run("sentiment", optimizer="wrapper")
    assert_same_run(run("sentiment", optimizer="wrapper", resume=True), expected)


def test_resume_deletes_the_checkpoint_of_a_finished_run(run):
    directory = run("sentiment", epochs=0)
    directory.state.mkdir()
    directory.checkpoint.write_bytes(b"left by a kill")
    assert not run("sentiment", epochs=0, resume=True).state.exists()


def test_overwrite_replaces_all_seeds_and_single_runs(create_task, tmp_path):
    def run_seeds(**overrides):
        for options in iterate_seeds(create_task("sentiment", epochs=0, **overrides).options):
            Sentiment(options).run()
        out = tmp_path / "run"
        return sorted(path.parent.name for path in out.rglob("metrics.json"))

    assert run_seeds() == ["run"]
    with pytest.raises(InputError, match="already holds a run"):
        run_seeds(seeds=(1, 2))
    assert run_seeds(seeds=(1, 2), overwrite=True) == ["seed-1", "seed-2"]
    with pytest.raises(InputError, match="--template alone"):
        run_seeds(seeds=(3, 4), overwrite=True, template="long " * 600 + "{}")
    with pytest.raises(InputError, match="several seeds"):
        run_seeds()
    assert run_seeds(seeds=(2, 3), overwrite=True) == ["seed-2", "seed-3"]
    assert run_seeds(overwrite=True) == ["run"]
