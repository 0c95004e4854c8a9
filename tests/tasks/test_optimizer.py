import math

import pytest
import torch
from helpers import create_uneven_examples, have_same_weights
from torch.testing import assert_close

from gpt2 import Runtime
from tasks.optimizer import get_lr_factor
from tasks.optimizer.adamw import AdamW
from tasks.scoring import TextScorer
from tasks.settings import TrainingSettings
from tasks.trainer import Trainer


def test_our_adamw_equals_torchs():
    def train_weights(kind):
        torch.manual_seed(0)
        weights = [torch.randn(5, 3, requires_grad=True), torch.randn(3, requires_grad=True)]
        groups = [{"params": weights[:1], "weight_decay": 0.3}, {"params": weights[1:], "lr": 0.2}]
        optimizer = kind(groups, lr=0.05, betas=(0.8, 0.9), eps=1e-2)
        for _ in range(20):
            for weight in weights:
                weight.grad = torch.randn_like(weight) * 0.1
            optimizer.step()
        return weights, [state["exp_avg_sq"] for state in optimizer.state.values()]

    assert_close(train_weights(AdamW), train_weights(torch.optim.AdamW))


def test_run_reports_fused_adamw_until_adamw_is_edited(run, tmp_path, monkeypatch, capsys):
    start = run("sentiment", epochs=0, out=tmp_path / "start")
    assert not have_same_weights(start, run("sentiment", out=tmp_path / "fused"))
    assert "fused AdamW, which gives the same updates" in capsys.readouterr().out
    monkeypatch.setattr(AdamW, "update", lambda *_: None)
    assert have_same_weights(start, run("sentiment"))
    assert "Optimiser: tasks.optimizer.adamw.AdamW" in capsys.readouterr().out


def test_plain_runtime_uses_hand_written_adamw(model):
    trainer = Trainer(TextScorer(model, Runtime(model.device), 2048), TrainingSettings())
    losses = [trainer.step(create_uneven_examples(), 1e-2)["loss"] for _ in range(2)]
    assert type(trainer.optimizer) is AdamW and losses[1] < losses[0]


@pytest.mark.parametrize(
    ("shape", "after_warmup"),
    [
        ("linear", [left / 8 for left in range(8, 0, -1)]),
        ("cosine", [(1 + math.cos(math.pi * done / 8)) / 2 for done in range(8)]),
        ("constant", [1] * 8),
    ],
)
def test_a_schedule_rises_and_then_has_its_shape(run, shape, after_warmup):
    expected = pytest.approx([1 / 3, 2 / 3, *after_warmup])
    assert [get_lr_factor(step, 10, 0.2, shape) for step in range(10)] == expected
    directory = run("sentiment", schedule=shape, warmup=0.2, limit=10, batch_size=1, lr=1e-3)
    assert [
        line["lr"] * 1e3 for line in directory.read_lines("log.jsonl") if "lr" in line
    ] == expected
    assert directory.read_config()["settings"]["schedule"] == shape


@pytest.mark.parametrize(
    ("edit", "is_fused"),
    [
        (lambda weight, gradient, state, group: (gradient, group), True),
        (lambda weight, gradient, state, group: (gradient, group | {"eps": 1e-7}), False),
        (lambda weight, gradient, state, group: (gradient, group | {"betas": (0.9, 0.99)}), False),
        (lambda weight, gradient, state, group: (gradient, group | {"weight_decay": 0}), False),
        (lambda weight, gradient, state, group: (gradient.clamp(-1, 1), group), False),
        (
            lambda weight, gradient, state, group: (gradient * (state.get("step", 0) < 500), group),
            False,
        ),
    ],
)
def test_fused_adamw_runs_only_if_the_updates_are_equal(model, monkeypatch, edit, is_fused):
    update = AdamW.update

    def edited_update(self, weight, gradient, state, group):
        gradient, group = edit(weight, gradient, state, group)
        update(self, weight, gradient, state, group)

    monkeypatch.setattr(AdamW, "update", edited_update)
    trainer = Trainer(TextScorer(model, Runtime.choose("cpu"), 2048), TrainingSettings())
    assert type(trainer.optimizer) is (torch.optim.AdamW if is_fused else AdamW)


def test_parameter_groups_name_their_weights(model):
    scorer = TextScorer(model, Runtime.choose("cpu"), 2048)
    groups = Trainer(scorer, TrainingSettings(lowest_lr_share=0.5)).optimizer.param_groups
    names = [name for group in groups for name in group["param_names"]]
    weights = [weight for group in groups for weight in group["params"]]
    assert dict(zip(names, map(id, weights), strict=True)) == {
        name: id(weight) for name, weight in scorer.named_parameters()
    }
