"""How options get their values: tuned defaults, overrides, copies and resumed runs."""

import copy
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import pytest
from helpers import TASKS

from data import InputError
from tasks.losses import LOSSES, register
from tasks.option_spec import get_option_specs
from tasks.options import ClassifierOptions, SentimentOptions, SonnetOptions, TextOptions

# Each row has a task, overrides, losses, and the defaults that differ from the untuned ones.
TUNED_ROWS = [
    json.loads(line)
    for line in Path(__file__).with_name("tuned_defaults.jsonl").read_bytes().splitlines()
]


def register_test_loss(monkeypatch, function):
    monkeypatch.setitem(LOSSES, "custom", None)  # so that the entry is removed after the test
    register("custom", reference=True)(function)


def edit_saved_settings(directory, **changes):
    config = directory.read_json("config.json")
    config["settings"] |= changes
    directory.write_json("config.json", config)


@pytest.mark.parametrize("task", TASKS)
def test_tuned_defaults_match_the_recorded_values(task):
    options_class = TASKS[task][0]
    rows = [row for row in TUNED_ROWS if row["task"] == task]
    assert rows
    for row in rows:
        for loss in row["losses"].split():
            overrides = row["overrides"] | {"loss": loss}
            untuned = options_class.get_field_defaults() | LOSSES[loss].defaults
            expected = untuned | row["tuned"] | overrides
            assert options_class(**overrides).as_json() == expected, overrides


def test_untuned_defaults_match_the_manual():
    options = ClassifierOptions()
    assert (options.optimizer, options.schedule, options.warmup) == ("adamw", "linear", 0.06)
    assert (options.clip, options.weight_decay) == (1.0, 0.01)
    assert (options.lr, options.batch_size, options.epochs, options.dropout) == (1e-4, 32, 2, 0.1)


@pytest.mark.parametrize("task", TASKS)
def test_added_weights_mode_has_the_defaults_of_lora(task):
    options_class = TASKS[task][0]
    for loss in LOSSES:
        expected = options_class(loss=loss, fine_tune_mode="lora").as_json()
        expected["fine_tune_mode"] = "added-weights"
        assert options_class(loss=loss, fine_tune_mode="added-weights").as_json() == expected


@pytest.mark.parametrize("options_class", [options_class for options_class, _ in TASKS.values()])
def test_report_preset_sets_defaults_that_other_options_override(options_class):
    report = options_class.parse(["--preset", "report"])
    assert (report.lr, report.batch_size, report.dropout, report.epochs) == (1e-5, 8, 0.1, 10)
    shorter = options_class.parse(["--preset", "report", "--epochs", "2"])
    assert shorter.as_json() == report.as_json() | {"epochs": 2}


def test_report_preset_keeps_the_model_of_the_demo():
    options = TextOptions.parse(["--demo", "--preset", "report"])
    assert (options.model, options.loss, options.lr) == ("distilbert/distilgpt2", "dpo", 1e-5)


def test_constructor_create_and_parse_give_the_same_tuned_defaults():
    options = SentimentOptions(loss="dpo", train="mine.csv")
    assert (options.lr, options.beta, options.epochs, options.dropout) == (6e-5, 1.0, 3, 0.0)
    assert options == SentimentOptions.create(loss="dpo", train=Path("mine.csv"))
    assert options == SentimentOptions.parse(["--loss=dpo", "--train", "mine.csv"])


def test_override_that_equals_the_untuned_default_is_kept():
    assert SentimentOptions.lr == 1e-4
    assert SentimentOptions(lr=1e-4).lr == 1e-4
    assert SentimentOptions.parse(["--lr", "1e-4"]).lr == 1e-4


@pytest.mark.parametrize("task", TASKS)
def test_replace_recomputes_the_defaults_for_another_loss(task):
    options_class = TASKS[task][0]
    original = options_class(loss="tpo", batch_size=5)
    for loss in LOSSES:
        assert replace(original, loss=loss) == options_class(loss=loss, batch_size=5)


def test_replace_adds_its_changes_to_the_overrides():
    original = SentimentOptions(train="mine.csv")
    assert original.dropout == 0.1
    # `dropout` is unchanged, but it is an override now, so DPO's default of 0 does not apply.
    changed = replace(original, loss="dpo", dropout=0.1)
    assert (changed.dropout, changed.beta) == (0.1, 1.0)
    assert changed.overrides == {"train": Path("mine.csv"), "loss": "dpo", "dropout": 0.1}
    assert original.overrides == {"train": Path("mine.csv")}
    assert replace(changed, seed=3).as_json() == changed.as_json() | {"seed": 3}
    assert replace(copy.deepcopy(original), loss="dpo").beta == 1.0


def test_replace_validates_the_copy():
    with pytest.raises(InputError, match="--beta has no effect on --loss ce"):
        replace(SentimentOptions(loss="dpo", beta=0.3), loss="ce")
    with pytest.raises(InputError, match="--lr 0: must be above 0"):
        replace(SentimentOptions(), lr=0)
    with pytest.raises(TypeError, match="no option 'learning_rate'"):
        replace(SentimentOptions(), learning_rate=0.1)


def test_replace_keeps_and_changes_the_keywords_of_a_custom_loss(monkeypatch):
    register_test_loss(monkeypatch, lambda pairs, beta=0.1, margin=1.0: pairs.chosen.log_ratio)
    options = SentimentOptions(loss="custom", margin=2.0)
    assert replace(options, seed=1).get_hyperparameters() == {"beta": 1.0, "margin": 2.0}
    assert replace(options, margin=3.0).get_hyperparameters() == {"beta": 1.0, "margin": 3.0}
    assert replace(options, margin=3.0) != options


def test_unconventional_default_of_a_custom_loss_is_not_tuned(monkeypatch):
    register_test_loss(monkeypatch, lambda pairs, beta=0.4: pairs.chosen.log_ratio)
    for options_class, _ in TASKS.values():
        assert options_class(loss="custom").beta == 0.4


def test_subclass_adds_fields_and_tuned_defaults():
    @dataclass(frozen=True)
    class CustomOptions(ClassifierOptions):
        task: ClassVar[str] = "custom"
        lr: float = 3e-4
        stop_words: list[str] = field(default_factory=list)

        def get_tuned_defaults(self):
            return {"batch_size": 4} | super().get_tuned_defaults()

    options = CustomOptions.parse(["--loss", "dpo", "--stop-words", "a", "the"])
    assert (options.lr, options.batch_size, options.beta) == (3e-4, 4, 1.0)
    assert replace(options, seed=1).stop_words == ["a", "the"]
    with pytest.raises(InputError, match="--lr -1: must be above 0"):
        CustomOptions(lr=-1)  # the field keeps the range of the one that it overrides


def test_resume_restores_saved_defaults_unless_they_are_overridden(run):
    directory = run("sentiment")
    edit_saved_settings(directory, lr=0.123, batch_size=7, device="cuda:3")
    options = SentimentOptions(demo=True, out=directory.path, resume=True, batch_size=2)
    assert (options.lr, options.batch_size, options.device) == (0.123, 2, "auto")
    assert replace(options, loss="dpo").lr == SentimentOptions(demo=True, loss="dpo").lr


def test_resumed_seed_that_has_not_started_gets_the_settings_of_the_first_seed(run, tmp_path):
    edit_saved_settings(run("sentiment", out=tmp_path / "seed-1", seed=1), lr=0.123)
    options = SentimentOptions(demo=True, out=tmp_path, seeds=(1, 2), resume=True)
    assert replace(options, seeds=(), seed=2, out=tmp_path / "seed-2").lr == 0.123


def test_only_paths_hardware_and_run_control_may_change_on_resume():
    expected = {"out", "resume", "overwrite", "dry_run", "seeds", "checkpoint_seconds"}
    expected |= {"device", "precision", "plain", "cuda_graphs", "compile", "token_budget"}
    expected |= {"model", "data_dir", "train", "dev", "test", "preferences"}
    assert SonnetOptions.get_resume_mutable_options() == expected
    assert TextOptions.get_resume_mutable_options() == expected | {"prompts"}


def test_every_tuned_default_is_restored_on_resume():
    for row in TUNED_ROWS:
        if "preset" in row["overrides"]:
            continue  # the report's settings are fixed
        specs = get_option_specs(TASKS[row["task"]][0])
        assert [name for name in row["tuned"] if not specs[name].restored_on_resume] == []
