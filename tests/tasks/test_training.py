"""Every script with every loss, through the real trainer."""

import math
from functools import partial
from itertools import combinations

import pytest
import torch
from helpers import (
    TASKS,
    compute_answer_logps,
    create_uneven_examples,
    get_gradients,
    have_same_weights,
    read_run_metrics,
    write_rows,
)
from torch.testing import assert_close

from data.sources import BUNDLED
from gpt2 import GPT2, Sampling, generate
from gpt2.fast.runtime import Runtime
from tasks import losses
from tasks.batches import Example, draw_batches, split_by_tokens
from tasks.classification.frozen import FrozenClassScorer
from tasks.classification.results import DevSet
from tasks.losses import LOSSES
from tasks.options import Options
from tasks.predictor import load_run
from tasks.scoring import TextScorer
from tasks.trainer import Trainer

HEADLINE = ["ce", "dpo", "tpo", "tpo-l", "dpo-rk", "dpo-d"]
CPU = Runtime.choose("cpu", "fp32")


def compute_gradient(model, examples, runtime=CPU, **given):
    trainer = Trainer(TextScorer(model, runtime, 2048), Options.create(**given))
    model.zero_grad()
    trainer.backward(examples)
    trainer.scaler.unscale_(trainer.optimizer)
    return get_gradients(model)


@pytest.mark.parametrize("task", TASKS)
def test_every_loss_runs_and_the_headline_six_differ(run, tiny_sonnet_model_path, tmp_path, task):
    start = run(
        task,
        model=tiny_sonnet_model_path,
        out=tmp_path / "start",
        **({"epochs": 0} if task == "text" else {}),
    )
    if task == "sonnet":  # samples long enough that some differ in their form
        run = partial(run, max_new_tokens=24)
    directories = {
        name: run(task, loss=name, model=str(start.path), out=tmp_path / name) for name in LOSSES
    }
    for first, second in combinations(HEADLINE, 2):
        assert not have_same_weights(directories[first], directories[second]), (
            f"{first} trained as {second}"
        )
    for name, directory in directories.items():
        metrics = read_run_metrics(directory)
        assert not have_same_weights(directory, start) and math.isfinite(
            metrics["train"]["first_loss"]
        )
        if name != "ce":
            judged = {"reward"} if task == "text" else {"reward_accuracy", "three_way_accuracy"}
            assert judged | {"kl"} <= metrics["dev"].keys()
            assert (metrics["train"]["tied_pairs"] > 0) == LOSSES[name].ties
            assert {"rewards/margins", "logps/chosen", "logps/rejected"} <= directory.read_lines(
                "log.jsonl"
            )[0].keys()
    first_losses = {
        name: read_run_metrics(item)["train"]["first_loss"] for name, item in directories.items()
    }
    assert first_losses["dpo"] == pytest.approx(math.log(2), abs=1e-4)
    assert first_losses["kto"] == pytest.approx(0.5, abs=1e-4)
    for name in ("dpo-rk", "dpo-d"):  # a mix of clear pairs at ln 4 and ties at ln 2
        assert math.log(2) < first_losses[name] < math.log(4) + 1e-4


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "kto"])
def test_splitting_a_step_leaves_its_gradient(model, name):
    examples = create_uneven_examples()
    whole = compute_gradient(model, examples, loss=name)
    for budget, parts in ((1, 8), (170, 3)):
        assert len(split_by_tokens([item.size for item in examples], budget)) == parts
        assert_close(
            compute_gradient(model, examples, loss=name, token_budget=budget),
            whole,
            atol=1e-4,
            rtol=1e-3,
        )


def test_accumulated_micro_batches_equal_one_large_batch(run, tmp_path, monkeypatch):
    learn_from, calls = Trainer.learn_from, []
    monkeypatch.setattr(Trainer, "learn_from", lambda *given: calls.append(1) or learn_from(*given))
    large = run("sentiment", batch_size=8, out=tmp_path / "large")
    assert len(calls) == 6
    small = run("sentiment", batch_size=2, accumulate=4, token_budget=1)
    assert len(calls) == 6 + 45
    norms = [
        [line["gradient_norm"] for line in directory.read_lines("log.jsonl") if "loss" in line]
        for directory in (small, large)
    ]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@pytest.mark.parametrize("name", LOSSES)
def test_accelerated_and_plain_gradients_agree(model, name):
    runtime = Runtime.choose("cpu", plain=True)
    assert len(runtime.pack([[1, 2], [1, 3]]).ids) == 2 > len(CPU.pack([[1, 2], [1, 3]]).ids)
    plain = compute_gradient(model, create_uneven_examples(), runtime, loss=name)
    CPU.place(model)
    assert_close(
        compute_gradient(model, create_uneven_examples(), loss=name), plain, atol=1e-4, rtol=1e-3
    )


def test_fp16_gradients_are_scaled_and_unscaled(model):
    exact, half = (
        torch.cat(
            [
                item.flatten()
                for item in compute_gradient(model, create_uneven_examples(), runtime).values()
            ]
        )
        for runtime in (CPU, Runtime.choose("cpu", "fp16"))
    )
    assert 0 < (half - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_dpo_starts_at_ln_2_in_low_precision(run, precision):
    directory = run("paraphrase", loss="dpo", precision=precision, preset="report")
    assert read_run_metrics(directory)["train"]["first_loss"] == pytest.approx(
        math.log(2), abs=2e-3
    )


def test_cross_entropy_is_the_mean_over_answer_tokens(model):
    examples = [Example([1, 2], [[3]]), Example([4], [[5, 6, 7, 8, 9]])]
    scorer = TextScorer(model, CPU, 2048)
    loss = Trainer(scorer, Options()).backward(examples)["loss"]
    assert_close(loss, -compute_answer_logps(scorer, examples).sum() / 6)


def test_an_overfitted_model_stops_by_itself(run, tokenizer, tmp_path):
    rows = [{"prompt": "Say:", "chosen": " my love", "rejected": " no"}]
    path = write_rows(tmp_path / "one.jsonl", rows)
    directory = run("sonnet", preferences=path, dev=path, epochs=12, lr=3e-2, dropout=0.0)
    answer = generate(
        GPT2.from_pretrained(directory.path), tokenizer, [tokenizer.encode("Say:")], 20, Sampling(0)
    )[0]
    assert tokenizer.decode(answer) == " my love<|endoftext|>"


def test_four_pairs_overfit(run, tmp_path):
    rows = [{"prompt": f"Q{n}:", "chosen": f" sweet {n}", "rejected": " sour"} for n in range(4)]
    path = write_rows(tmp_path / "four.jsonl", rows)
    directory = run("sonnet", loss="dpo", preferences=path, dev=path, epochs=10, lr=1e-2, beta=0.5)
    assert [item["loss"] for item in directory.read_lines("log.jsonl") if "loss" in item][-1] < 0.1
    assert read_run_metrics(directory)["dev"]["reward_accuracy"] == 1


def test_the_saved_model_is_the_best_not_the_last(run, monkeypatch):
    evaluate, scores, seen = DevSet.evaluate, iter([1, 3, 2]), []

    def scripted(dev):
        metrics = evaluate(dev)[1]
        seen.append(dev.epoch_logps[-1].exp())
        return next(scores), metrics

    monkeypatch.setattr(DevSet, "evaluate", scripted)
    directory = run("sentiment", epochs=3, lr=1e-2)
    assert read_run_metrics(directory)["train"]["best_epoch"] == 2
    applied = load_run(directory.path, "cpu").apply_to_file(BUNDLED / "demo-sentiment-dev.tsv")
    for rows in (directory.read_lines("predictions/dev.jsonl"), applied):
        assert_close(torch.tensor([[*row["probabilities"].values()] for row in rows]), seen[1])
    assert not torch.allclose(seen[1], seen[2])


def test_frozen_mode_reads_each_text_once_and_leaves_the_model(run, model, monkeypatch):
    read, pack = [], FrozenClassScorer.pack_prompts
    monkeypatch.setattr(
        FrozenClassScorer,
        "pack_prompts",
        lambda self, batch: read.extend(batch) or pack(self, batch),
    )
    directory = run("sentiment", fine_tune_mode="last-linear-layer", epochs=5, lr=0.05)
    assert len(read) == 45 + 15
    assert_close(
        GPT2.from_pretrained(directory.path).state_dict(), model.state_dict(), atol=0, rtol=0
    )
    losses = [item["loss"] for item in directory.read_lines("log.jsonl") if "loss" in item]
    assert sum(losses[-6:]) < sum(losses[:6])


@pytest.mark.parametrize("task", TASKS)
def test_lora_changes_only_the_blocks_matrices(run, tiny_sonnet_model_path, task):
    directory = run(task, model=tiny_sonnet_model_path, fine_tune_mode="lora", loss="tpo")
    trained = GPT2.from_pretrained(directory.path).state_dict()
    for name, weight in GPT2.from_pretrained(tiny_sonnet_model_path).state_dict().items():
        assert weight.equal(trained[name]) != (name.startswith("blocks") and weight.ndim == 2)


def test_a_newly_registered_loss_reaches_every_script(run, monkeypatch, tmp_path):
    monkeypatch.setitem(LOSSES, "squared", None)  # so that it is removed afterwards

    @losses.register("squared", reference=True)
    def squared(pairs, *, beta=0.5):
        return (losses.reward_margin(pairs, beta) - 2).square()

    for task, (options, _) in TASKS.items():
        assert options.parse(["--loss", "squared"]).beta == 0.5
        directory = run(task, loss="squared", out=tmp_path / task)
        assert read_run_metrics(directory)["train"]["first_loss"] == pytest.approx(4, abs=1e-3)


@pytest.mark.parametrize("length", [5, 200])
def test_an_epoch_uses_each_example_once(length):
    examples = [Example([0] * (length + n), [[0]]) for n in range(50)]
    first, second = (draw_batches(examples, 8, 0, epoch) for epoch in (0, 1))
    assert sorted(item.size for batch in first for item in batch) == [
        item.size for item in examples
    ]
    assert first != second
