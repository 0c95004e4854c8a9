"""Replayed steps equal eager ones: on a GPU where there is one, and always on an imitation."""

import copy
import math
from dataclasses import replace

import fake_cuda
import pytest
import torch
from helpers import TASKS, create_uneven_examples, read_run_metrics
from torch.testing import assert_close

import gpt2.fast.graphs
import gpt2.model
from gpt2 import GPT2, Runtime, Sampling, generate
from gpt2.fast.compilation import with_compiled_blocks
from gpt2.fast.graphs import CapturedGraph, GraphedCallable, MutatedState
from tasks.batches import Example
from tasks.losses import LOSSES
from tasks.options import Options
from tasks.runs.trainers import trainer_for
from tasks.scoring import ClassScorer, TextScorer
from tasks.trainer import Trainer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["imitated", pytest.param("cuda", marks=needs_gpu)])
def graphed(request, monkeypatch):
    if request.param == "cuda":
        return Runtime.choose("cuda", "fp32", graphs=True)
    fake_cuda.install(monkeypatch)
    return Runtime(torch.device("cpu"), plain=False, graphs=True, packs=True)


@pytest.fixture
def replays(monkeypatch):
    """The graphs that were replayed, once for each replay. A start-up check replays once."""
    replayed = []
    replay = CapturedGraph.replay

    def record_replay(self, arguments):
        replayed.append(id(self))
        return replay(self, arguments)

    monkeypatch.setattr(CapturedGraph, "replay", record_replay)
    return replayed


@pytest.fixture
def compiler(graphed, monkeypatch):
    """The real compiler on a GPU, and only its tracing on the imitation."""
    if graphed.device.type == "cpu":
        yield from fake_cuda.record_compiled_graphs(monkeypatch)
    else:
        yield None


def train(model, runtime, steps=4, **given):
    scorer = TextScorer(copy.deepcopy(model), runtime, 2048).to(runtime.device)
    trainer, examples = trainer_for(scorer, Options.create(**given)), create_uneven_examples()
    # Metrics are read only at the end, so a replay that overwrote one would show.
    metrics = [trainer.step(examples[n : n + 4], 1e-3 / (n + 1)) for n in range(steps)]
    return trainer, metrics


def assert_replayed(trainer, replays):
    functions = trainer.graphed_step, trainer.graphed_learning, trainer.graphed_update
    used = [function for function in functions if function.graphs]
    assert used and not any(function.is_eager for function in functions)
    for function in used:
        assert sum(replays.count(id(graph)) for graph in function.graphs.values()) > 1


@pytest.mark.parametrize("loss", LOSSES)
def test_replayed_steps_equal_plain_ones(model, graphed, replays, loss):
    budget = 2048 if loss == "dpo" else 100  # one part a step, or several
    trainer, metrics = train(model, graphed, loss=loss, token_budget=budget)
    expected = train(model, Runtime(graphed.device), loss=loss, token_budget=budget)[1]
    assert_replayed(trainer, replays)
    assert_close(metrics, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_replayed_steps_in_low_precision(model, graphed, replays, precision):
    runtime = replace(graphed, precision=precision)
    trainer, metrics = train(model, runtime)
    assert_replayed(trainer, replays)
    assert_close(metrics, train(model, replace(runtime, graphs=False))[1], atol=0.02, rtol=0.02)


@pytest.mark.parametrize("compiled", [False, True])
def test_replayed_steps_with_the_prompts_loss_and_layer_rates(
    model, graphed, replays, compiler, compiled
):
    examples = [Example(item.prompt * 9, [[0], [1]]) for item in create_uneven_examples()]

    def steps(runtime):
        scorer = ClassScorer(copy.deepcopy(model), runtime, 2048, [5, 7])
        runtime.place(scorer)
        trainer = trainer_for(scorer, Options(lm_weight=1, lowest_lr_share=0.1))
        metrics = [trainer.step(examples[: 5 + 3 * (n % 2)], 1e-3) for n in range(5)]
        return trainer, metrics, scorer.score(examples)

    trainer, *results = steps(replace(graphed, compiled=compiled))
    assert_replayed(trainer, replays)
    assert_close(results, steps(Runtime(graphed.device))[1:], atol=2e-3, rtol=2e-3)


def test_steps_of_one_micro_batch_and_of_several_alternate(model, graphed, replays):
    def steps(runtime):
        trainer = train(model, runtime, steps=0, token_budget=170)[0]
        batches = [create_uneven_examples()[: 8 if n % 2 else 2] for n in range(7)]
        return trainer, [trainer.step(batch, 1e-3) for batch in batches]

    trainer, metrics = steps(graphed)
    assert trainer.graphed_step.graphs and trainer.graphed_update.graphs
    assert_replayed(trainer, replays)
    assert_close(metrics, steps(Runtime(graphed.device))[1], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("budget", [100, 2048])
def test_a_graph_that_moves_the_weights_wrongly_is_not_used(
    model, graphed, monkeypatch, capsys, budget
):
    expected, update = train(model, graphed, token_budget=budget)[1], Trainer.update
    is_recording, record = [], GraphedCallable.capture_graph

    def marked(*given):
        is_recording.append(True)
        record(*given)
        is_recording.clear()

    monkeypatch.setattr(GraphedCallable, "capture_graph", marked)
    monkeypatch.setattr(
        Trainer, "update", lambda item, lr: update(item, lr * (1 + len(is_recording)))
    )
    assert_close(train(model, graphed, token_budget=budget)[1], expected, atol=2e-3, rtol=2e-3)
    assert capsys.readouterr().err.count("its replay gives another result") == 1


def test_each_replay_draws_new_dropout(tiny_model_path, graphed, replays):
    trainer = train(GPT2.from_pretrained(tiny_model_path, dropout=0.5), graphed, steps=0)[0]
    assert len({trainer.step(create_uneven_examples(), 0.0)["loss"].item() for _ in range(4)}) == 4
    assert_replayed(trainer, replays)


def test_replayed_decoding_equals_eager_while_rows_leave(model, tokenizer, graphed, replays):
    model.to(graphed.device)
    prompts = [[n + 1] * length for n, length in enumerate([3, 509, 506, 503, 1])]
    expected = generate(model, tokenizer, prompts, 14, Sampling(0))
    assert generate(model, tokenizer, prompts, 14, Sampling(0), runtime=graphed) == expected
    assert [len(item) for item in expected] == [14, 3, 6, 9, 14]
    assert len(replays) > 10


def test_the_draw_is_replayed_with_new_numbers_each_time(model, tokenizer, graphed, replays):
    model.to(graphed.device)
    settings = [[1, 2], [3]], 20, Sampling(0.9, 50, 0.9, 1.2, 3), 1
    expected = generate(model, tokenizer, *settings, replace(graphed, graphs=False))
    assert generate(model, tokenizer, *settings, graphed) == expected
    assert len(replays) > 15


@pytest.mark.parametrize(
    ("edit", "cause"),
    [(lambda mixed: print("here"), "prints"), (lambda mixed: bool(mixed.sum() > 0), "waits")],
)
def test_an_edit_that_cannot_be_replayed_runs_eagerly(
    model, graphed, monkeypatch, capsys, edit, cause
):
    expected, original, calls = train(model, graphed)[1], gpt2.model.attention, []

    def edited(*arguments):
        calls.append(edit(mixed := original(*arguments)))
        return mixed

    monkeypatch.setattr(gpt2.model, "attention", edited)
    assert_close(train(model, graphed)[1], expected, atol=2e-3, rtol=2e-3)
    message = capsys.readouterr().err
    assert cause in message and message.count("runs eagerly") == 1 and len(calls) == 4 * 2


def test_the_number_of_graphs_is_bounded(graphed, monkeypatch):
    monkeypatch.setattr(gpt2.fast.graphs, "MAX_GRAPHS", 2)
    double = graphed.wrap_in_graph(lambda x: 2 * x, MutatedState())
    for length in [1, 2, 3, 4] * 3:
        assert double(torch.ones(length)).tolist() == [2] * length
    assert len(double.graphs) == 2


def test_rounded_batches_come_in_few_shapes():
    sizes = torch.randint(15, 70, (100, 32), generator=torch.Generator().manual_seed(0))
    runtime = Runtime(torch.device("cpu"), plain=False, graphs=True, packs=True)
    batches = [runtime.pack([[n] * size for n, size in enumerate(item)]) for item in sizes]
    assert len({item.ids.shape for item in batches}) <= 3
    assert sum(item.ids.numel() for item in batches) < 1.2 * sizes.sum()


@pytest.mark.parametrize(
    ("task", "mode"),
    [*zip(TASKS, ["last-linear-layer", "full-model", "lora", "full-model"], strict=True)],
)
def test_whole_runs_with_graphs(run, graphed, replays, monkeypatch, capsys, task, mode):
    monkeypatch.setattr(Runtime, "choose", lambda *_, **__: graphed)
    directory = run(task, loss="dpo", fine_tune_mode=mode, batch_size=2, limit=12)
    assert read_run_metrics(directory)["train"]["first_loss"] == pytest.approx(
        math.log(2), abs=1e-3
    )
    assert "runs eagerly" not in capsys.readouterr().err
    assert len(replays) > 1


def test_graphs_are_used_only_where_they_can_be():
    assert not Runtime.choose("cpu", graphs=Options.cuda_graphs).graphs
    assert not Runtime.choose(plain=True, graphs=Options.cuda_graphs).graphs
    assert Runtime.choose(graphs=Options.cuda_graphs).graphs == torch.cuda.is_available()


def test_scores_follow_replayed_updates(model, graphed, replays):
    trainer = train(model, graphed, steps=0)[0]
    examples = create_uneven_examples()
    plain_scorer = TextScorer(trainer.scorer.model, Runtime(graphed.device), 2048)
    for _ in range(4):
        trainer.step(examples[:4], 1e-2)
        expected = plain_scorer.score(examples)
        assert_close(trainer.scorer.score(examples), expected, atol=1e-3, rtol=1e-4)
    assert_replayed(trainer, replays)


def test_compiled_decoding_casts_copies_of_the_weights(model):
    block = with_compiled_blocks(model, torch.bfloat16).blocks[0]
    assert block.mlp.up.weight.equal(model.blocks[0].mlp.up.weight.bfloat16())
    assert block.mlp_norm.weight is model.blocks[0].mlp_norm.weight
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_compiled_decoding_is_replayed_and_equals_eager(
    model, tokenizer, graphed, replays, compiler
):
    model.to(graphed.device)
    arguments = model, tokenizer, [[1, 2], [3]], 12, Sampling(0)
    assert generate(*arguments, runtime=replace(graphed, compiled=True)) == generate(*arguments)
    assert len(replays) > 5


@needs_gpu
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("precision", "next_device"), [("auto", "cpu"), ("fp16", "cuda")])
def test_cuda_run_resumes(run, monkeypatch, task, precision, next_device):
    settings = {"loss": "tpo", "batch_size": 1, "checkpoint_seconds": 0}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "get_learning_rate", lambda self, step, _: 1e-4 / (step != 3))
        run(task, device="cuda", precision=precision, **settings)
    directory = run(task, resume=True, device=next_device, precision=precision, **settings)
    steps = [line["step"] for line in directory.read_lines("log.jsonl") if "loss" in line]
    assert len(steps) > 3 and steps == list(range(1, len(steps) + 1))
    assert math.isfinite(read_run_metrics(directory)["train"]["first_loss"])
