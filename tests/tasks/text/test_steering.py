"""Runs that steer a model with a reward."""

import doctest
import signal
import sys

import pytest
from helpers import (
    ROOT,
    SimulatedKill,
    assert_same_run,
    inject_fault,
    raise_simulated_kill,
    read_run_metrics,
    write_rows,
)

import apply_run
from data import InputError
from gpt2 import LanguageModel
from tasks.generation.rewards import load_reward
from tasks.predictor import load_run
from tasks.runs.directory import RunDirectory
from tasks.text.steering import Steering
from tasks.trainer import Trainer


@pytest.fixture
def write_reward(tmp_path):
    """Write a reward function that returns `expression`, and return its name for --reward."""

    def write(expression, parameters="prompt, answer"):
        path = tmp_path / "mine.py"
        path.write_text(f"def score({parameters}):\n    return {expression}\n", encoding="utf-8")
        return f"{path}:score"

    return write


def interrupt_at_step(monkeypatch, step):
    inject_fault(monkeypatch, Trainer, "step", step, lambda *_: signal.raise_signal(signal.SIGINT))


@pytest.mark.parametrize("loss", ["ce", "dpo"])
def test_reward_increases_and_report_plots_it(run, tmp_path, loss):
    settings = {"lr": 1e-2, "batch_size": 4, "rounds": 4, "prompts_per_round": 24, "samples": 8}
    path = tmp_path / "dev.txt"
    path.write_text("".join(f"Day {n} was\n" for n in range(30)), encoding="utf-8")
    directory = run("text", loss=loss, dev=path, charts=True, **settings)
    dev = read_run_metrics(directory)["dev"]
    assert dev["reward"] > dev["start_reward"] + 0.02
    assert dev["kl"] > 0
    assert len(directory.read_lines("samples.jsonl")) == 4 * 24 * 8
    assert {row["round"] for row in directory.read_lines("preferences.jsonl")} == {1, 2, 3, 4}
    page = (directory.path / "report.html").read_text(encoding="utf-8")
    assert "Reward against KL" in page
    assert "rgba(30,120,220" in page


@pytest.mark.parametrize("step", [2, 3, 4])  # within the first round, at its end, within the second
def test_resumed_rounds_equal_uninterrupted_ones(run, tmp_path, monkeypatch, step):
    settings = {"loss": "dpo-d", "batch_size": 2, "lr": 1e-2, "rounds": 3}
    expected = run("text", out=tmp_path / "uninterrupted", **settings)
    interrupt_at_step(monkeypatch, step)
    with pytest.raises(KeyboardInterrupt):
        run("text", **settings)
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        inject_fault(patch, Steering, "select_pairs", 2, raise_simulated_kill)
        run("text", resume=True, **settings)
    resumed = run("text", resume=True, **settings)
    assert_same_run(resumed, expected)
    assert (
        read_run_metrics(resumed)["train"]["examples"]
        == read_run_metrics(expected)["train"]["examples"]
    )


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1 / 0", "line 2: ZeroDivisionError"),
        ("float('nan')", "returned nan"),
        ("None", "returned None"),
    ],
)
def test_failing_reward_is_explained_and_samples_are_kept(
    run, tmp_path, write_reward, expression, message
):
    with pytest.raises(InputError, match=f"mine.py.*{message}.*for the prompt.*--resume"):
        run("text", reward=write_reward(expression))
    kept_lines = (tmp_path / "run/samples.jsonl").read_text(encoding="utf-8").splitlines()
    assert len(kept_lines) == 18
    rows = run("text", reward=write_reward("len(answer)"), resume=True).read_lines("samples.jsonl")
    assert rows[0]["rewards"] == [len(rows[0]["answer"])]


@pytest.mark.parametrize("sign", [1, -1])  # the edit keeps the ranking, or reverses it
def test_edited_reward_rescores_and_forgets_the_best_score(
    run, tmp_path, monkeypatch, write_reward, sign
):
    settings = {"loss": "dpo", "batch_size": 2}
    interrupt_at_step(monkeypatch, 4)  # in round 2, after round 1 has set a best score
    with pytest.raises(KeyboardInterrupt):
        run("text", reward=write_reward("len(answer) + 1000"), **settings)
    old_hashes = RunDirectory(tmp_path / "run").read_config()["reward_sha256"]

    directory = run("text", reward=write_reward(f"{sign} * len(answer)"), resume=True, **settings)
    samples = [row for row in directory.read_lines("samples.jsonl") if row["round"] == 2]
    assert [row["rewards"] for row in samples] == [[sign * len(row["answer"])] for row in samples]
    pairs = [row for row in directory.read_lines("preferences.jsonl") if row["round"] == 2]
    assert all(sign * (len(row["chosen"]) - len(row["rejected"])) > 0 for row in pairs)
    assert read_run_metrics(directory)["train"]["best_epoch"] == 2
    assert directory.read_config()["reward_sha256"] != old_hashes


def test_constant_reward_is_refused(run, write_reward):
    with pytest.raises(InputError, match="Round 1 produced 0 preference pairs: all 3 samples"):
        run("text", reward=write_reward("1"))


def test_tie_loss_warns_if_a_round_has_no_ties(run, capsys):
    run("text", loss="dpo-rk", ties="correct", rounds=1)  # no sample's reward exceeds 0.5
    assert "trains on no ties" in capsys.readouterr().out


def test_reward_gets_the_column_of_its_own_row(run, tmp_path, write_reward):
    rows = [{"prompt": f"Day {n} was", "bonus": 1000 * n} for n in range(12)]
    reward = write_reward("bonus + len(answer)", "prompt, answer, bonus")
    directory = run("text", prompts=write_rows(tmp_path / "prompts.jsonl", rows), reward=reward)
    bonuses = {row["prompt"]: row["bonus"] for row in rows}
    samples = directory.read_lines("samples.jsonl")
    assert len(samples) == 36
    for row in samples:
        assert row["rewards"] == [bonuses[row["prompt"]] + len(row["answer"])]
    (prediction,) = directory.read_lines("predictions/dev.jsonl")
    assert prediction["rewards"][0] // 1000 == int(prediction["id"])


def test_missing_reward_column_is_refused_before_the_model_loads(create_task, write_reward):
    with pytest.raises(InputError, match="parameter `bonus`, so each row needs a column"):
        create_task("text", reward=write_reward("bonus", "prompt, answer, bonus"))


@pytest.mark.parametrize("loss", ["ce", "dpo", "tpo", "dpo-rk"])
def test_exported_preferences_train_on_the_sampled_ids(create_task, tmp_path, monkeypatch, loss):
    trained = []
    iterate_steps = Trainer.iterate_steps

    def record_examples(trainer, epochs, *arguments):
        trained.extend(epochs[0])
        return iterate_steps(trainer, epochs, *arguments)

    monkeypatch.setattr(Trainer, "iterate_steps", record_examples)
    steering = create_task("text", loss=loss, rounds=1)
    path = steering.run().path / "preferences.jsonl"
    reread = create_task("text", loss=loss, preferences=path, dev=path).training.examples
    assert [(e.prompt, e.answers) for e in reread] == [(e.prompt, e.answers) for e in trained]
    assert trained[0].answers[0][-1] != steering.tokenizer.end_of_text  # a truncated sample


def test_classifier_is_a_reward(run, tmp_path):
    classifier = run("sentiment", out=tmp_path / "classifier").path
    directory = run("text", loss="tpo", reward=f"{classifier}:Positive")
    sample = directory.read_lines("samples.jsonl")[0]
    expected = load_run(classifier)(sample["answer"])["positive"]
    assert sample["rewards"] == [pytest.approx(expected, abs=1e-4)]
    with pytest.raises(InputError, match="labels are very negative"):
        run("text", reward=f"{classifier}:glad")

    retrained = run("sentiment", out=tmp_path / "retrained", seed=1).path
    (recorded_hash,) = directory.read_config()["reward_sha256"]
    assert load_reward(f"{classifier}:positive").sha256 == recorded_hash
    assert load_reward(f"{classifier}:negative").sha256 != recorded_hash
    assert load_reward(f"{retrained}:positive").sha256 != recorded_hash


def test_interactive_mode_answers_until_an_empty_line(tiny_model_path, monkeypatch, capsys):
    lines = iter(["My love", r"Thy\neyes", "", "never read"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    decoding = ["--max-new-tokens", "2", "--temperature", "0"]
    monkeypatch.setattr(sys, "argv", ["", str(tiny_model_path), "--interactive", *decoding])
    apply_run.main()
    output = capsys.readouterr().out
    model = LanguageModel.from_pretrained(tiny_model_path, "cpu")
    for prompt in ("My love", "Thy\neyes"):
        answer = model.complete(prompt, max_new_tokens=2, temperature=0)
        assert answer
        assert prompt + answer in output
    assert next(lines) == "never read"


def test_steering_tour_runs_as_printed_on_the_real_weights():
    path = ROOT / "docs/tour-steering.md"
    outcome = doctest.testfile(str(path), module_relative=False, encoding="utf-8")
    assert outcome.attempted > 20
    assert outcome.failed == 0
