"""Each option has an effect or is refused, and the command line and its help are right."""

import json
import re
import shlex

import pytest
from helpers import ROOT, TASKS, load_run_weights, write_rows

from data import InputError
from gpt2 import ModelError
from tasks.option_spec import Group, format_flag, get_option_specs
from tasks.options import ParaphraseOptions, SentimentOptions, SonnetOptions, TextOptions

# These select the run, its files or its directory. Other tests show their effect.
TESTED_ELSEWHERE = {"model", "out", "resume", "overwrite", "checkpoint_seconds", "dry_run", "seeds"}
TESTED_ELSEWHERE |= {"loss", "demo", "preferences", "prompts", "train", "dev", "test", "encoding"}

# A column or directory that does not exist. An error that quotes it shows that the option is used.
MISSING_NAME = "nonexistent"
LENGTH_REWARD = f"{ROOT}/tests/rewards.py:length"
CHANGED_VALUES = {
    **{"epochs": 0, "batch_size": 3, "accumulate": 2, "lr": 0.02, "lowest_lr_share": 0.3},
    **{"warmup": 0.6, "decay": False, "schedule": "cosine", "optimizer": "sgd", "seed": 1},
    **{"weight_decay": 0.5, "clip": 1e-6, "lm_weight": 0.7, "set": "layers=1", "lora_rank": 2},
    **{"fine_tune_mode": "lora", "dropout": 0.3, "tie_weight": 0.6, "ties_as_clear": True},
    **{"swap": 0.9, "preset": "report", "data_dir": MISSING_NAME, "limit": 2},
    **dict.fromkeys(["prompt_column", "chosen_column", "rejected_column"], MISSING_NAME),
    **{"label_column": MISSING_NAME, "text_column": MISSING_NAME},
    **{"text_columns": (MISSING_NAME, "1"), "phrases": True, "average_share": 0.9},
    **{"beta": 0.7, "alpha": 0.7, "gamma": 0.7, "nu": 1.7, "delta": 0.7, "ordered": False},
    **{"smoothing": 0.9, "tie_share": 0.5, "dataset": "cfimdb", "clean": False},
    **{"label_words": False, "head": "linear", "both_orders": False, "prompt": "My love"},
    **{"max_new_tokens": 3, "temperature": 0.2, "top_k": 2, "top_p": 0.3, "samples": 5},
    **{"repetition_penalty": 1e6, "no_repeat_ngram": 1, "rounds": 3, "ties": "correct"},
    **{"kl_samples": 3, "decoding": "form", "candidates": 2, "pairs": "shakespeare"},
    **{"reward": LENGTH_REWARD, "second_reward": LENGTH_REWARD, "success_above": 0.05},
    **{"prompts_per_round": 4, "sequence_length": 9, "from_scratch": True},
    **{"plain_samples": 2, "triples": True, "template": "So: {}"},
}
PARAPHRASE_VALUES = {"template": "Is {} like {}?", "dataset": "glue"}

# For each task and loss, the options that have no effect and must be refused.
COLUMNS = "prompt_column chosen_column rejected_column"
EXPECTED_REFUSALS = {
    ("sentiment", "ce"): f"alpha beta gamma delta nu lora_rank {COLUMNS} phrases swap "
    "tie_share tie_weight ties_as_clear",
    ("paraphrase", "dpo-d"): f"alpha gamma delta lora_rank {COLUMNS} dataset smoothing "
    "tie_weight ties_as_clear",
    ("sonnet", "tpo"): f"gamma delta nu lora_rank {COLUMNS} text_column candidates tie_weight ties",
    ("text", "dpo-rk"): "alpha gamma delta lora_rank chosen_column rejected_column text_column "
    "data_dir from_scratch sequence_length kl_samples lm_weight",
}


def read_run_outputs(directory):
    """Return a run's metrics without timings, its predictions, and a checksum of each weight."""
    metrics = directory.read_json("metrics.json")
    del metrics["train"]["seconds"], metrics["train"]["examples_per_second"]
    predictions = [path.read_bytes() for path in sorted(directory.path.glob("predictions/*"))]
    checksums = [weight.sum().item() for weight in load_run_weights(directory).values()]
    return json.dumps(metrics), predictions, checksums


def create_baseline_overrides(task, loss, tmp_path):
    overrides = {"loss": loss, "lr": 0.01, "batch_size": 2}
    if task == "sentiment":
        rows = [{"text": f"It 's film {index} .", "label": index % 3} for index in range(12)]
        return overrides | {"train": write_rows(tmp_path / "reviews.jsonl", rows)}
    if task == "sonnet":
        return overrides | {"limit": 3, "max_new_tokens": 12, "batch_size": 1}
    if task == "text":
        return overrides | {"limit": 8, "max_new_tokens": 12}
    return overrides | {"limit": 8}


@pytest.mark.parametrize(("task", "loss"), EXPECTED_REFUSALS)
def test_every_option_has_an_effect_or_is_refused(run, tmp_path, task, loss):
    baseline = create_baseline_overrides(task, loss, tmp_path)
    baseline_outputs = read_run_outputs(run(task, out=tmp_path / "baseline", **baseline))
    values = CHANGED_VALUES | (PARAPHRASE_VALUES if task == "paraphrase" else {})
    refused, ignored, unexpected_errors = set(), set(), {}
    for name, spec in get_option_specs(TASKS[task][0]).items():
        if spec.group is Group.HARDWARE or name in TESTED_ELSEWHERE:
            continue
        overrides = baseline | {name: values[name]}
        if name == "epochs":  # without training, the baseline's training options are refused
            overrides = {
                key: overrides[key] for key in overrides.keys() - {"lr", "batch_size", "limit"}
            }
        try:
            directory = run(task, out=tmp_path / name, **overrides)
        except InputError as error:
            if str(error).startswith(f"{format_flag(name)} has no effect"):
                refused.add(name)
            elif MISSING_NAME not in str(error):
                unexpected_errors[name] = str(error)
            continue
        if read_run_outputs(directory) == baseline_outputs:
            ignored.add(name)
    assert unexpected_errors == {}
    assert ignored == set()
    assert refused == set(EXPECTED_REFUSALS[task, loss].split())


@pytest.mark.parametrize(
    ("options_class", "arguments", "flag"),
    [
        (SentimentOptions, "--swap 0.5", "--swap"),
        (SentimentOptions, "--loss dpo --smoothing 0.3", "--smoothing"),
        (SentimentOptions, "--lora-rank 16", "--lora-rank"),
        (SentimentOptions, "--fine-tune-mode added-weights --lora-rank 4", "--lora-rank"),
        (SentimentOptions, "--preferences a.csv --train b.csv", "--train"),
        (SentimentOptions, "--loss dpo --tie-weight 0.5", "--tie-weight"),
        (SentimentOptions, "--loss dpo --tie-share 0.1", "--tie-share"),
        (SentimentOptions, "--epochs 0 --lr 0.1", "--lr"),
        (SentimentOptions, "--epochs 0 --average-share 0.5", "--average-share"),
        (SentimentOptions, "--fine-tune-mode last-linear-layer --dropout 0.1", "--dropout"),
        (SentimentOptions, "--demo --data-dir here", "--data-dir"),
        (SentimentOptions, "--no-decay --schedule cosine", "--schedule"),
        (SentimentOptions, "--seeds 1 2 --seed 3", "--seed"),
        (SentimentOptions, "--dataset cfimdb --phrases", "--phrases"),
        (ParaphraseOptions, "--train a.csv --dataset glue", "--dataset"),
        (SonnetOptions, "--text-column poem", "--text-column"),
        (TextOptions, "--preferences a.csv --text-column text", "--text-column"),
    ],
)
def test_option_without_effect_is_refused_by_name(options_class, arguments, flag):
    with pytest.raises(InputError, match=f"^{flag} has no effect"):
        options_class.parse(arguments.split())


def test_neutral_value_is_accepted_where_the_option_has_no_effect():
    options = SentimentOptions.parse(["--loss", "dpo", "--smoothing", "0", "--tie-weight", "1"])
    assert (options.smoothing, options.tie_weight) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--lr 0", "--lr 0.0: must be above 0"),
        ("--lr nan", "--lr nan: must be above 0"),
        ("--lr inf", "--lr inf: must be above 0"),
        ("--epochs -1", "--epochs -1: must be at least 0"),
        ("--batch-size 0", "--batch-size 0: must be at least 1"),
        ("--loss dpo --beta 0", "--beta 0.0: must be above 0"),
        ("--beta 1", "--beta has no effect on --loss ce"),
        ("--loss dpo-rk --nu 1", "--loss dpo-rk: --nu 1.0"),
        ("--top-p 1.5", "--top-p 1.5: must be above 0 and at most 1"),
        ("--loss dop", "--loss dop: choose from ce, dpo"),
        ("--seeds 1 1", "--seeds 1 1: expected two or more different seeds"),
        ("--seeds 1 -1", "--seed -1: must be at least 0"),
        ("--compile --plain", "choose one of --compile and --plain"),
        ("--set heads", "--set heads: expected NAME=VALUE"),
        ("--set dropout=0.2", "--set dropout=0.2: use --dropout 0.2 instead"),
    ],
)
def test_invalid_value_is_refused(arguments, message):
    with pytest.raises(InputError, match=f"^{re.escape(message)}"):
        SonnetOptions.parse(arguments.split())


def test_invalid_choice_is_refused_in_python():
    with pytest.raises(InputError, match="--fine-tune-mode LoRA: choose from full-model"):
        SentimentOptions(fine_tune_mode="LoRA")


@pytest.mark.parametrize("mode", ["lora", "added-weights"])
def test_from_scratch_refuses_to_freeze_random_weights(mode):
    with pytest.raises(InputError, match=f"--fine-tune-mode {mode} would leave the random"):
        TextOptions(train="a.txt", from_scratch=True, fine_tune_mode=mode)


def test_compile_is_off_by_default():
    assert SentimentOptions.parse([]).compile is False
    assert SentimentOptions.parse(["--compile"]).compile is True
    assert SentimentOptions.parse(["--no-compile"]).compile is False


def test_every_spelling_of_a_flag_is_an_override():
    arguments = ["--batch_size", "3", "--lr=0.5", "--no-cuda-graphs", "--no-repeat-ngram", "2"]
    expected = {"batch_size": 3, "lr": 0.5, "cuda_graphs": False, "no_repeat_ngram": 2}
    assert SonnetOptions.parse(arguments).overrides == expected


def test_escaped_newline_becomes_a_newline():
    assert SentimentOptions.parse(["--template", r"{}\nSo \\n"]).template == "{}\nSo \\n"
    assert SonnetOptions.parse(["--prompt", r"One\ntwo"]).prompt == "One\ntwo"


def test_set_is_repeatable_and_its_names_and_types_are_validated(run):
    options = SonnetOptions.parse(["--set", "heads=2", "mlp_width=None", "--set", "kind=rope"])
    assert options.get_model_settings() == {"heads": 2, "mlp_width": None, "kind": "rope"}
    messages = {"window=4": "no field window", "heads=two": "type", "width=16": "has the shape"}
    for assignment, message in messages.items():
        with pytest.raises(ModelError, match=message):
            run("sentiment", set=assignment)


@pytest.mark.parametrize("task", TASKS)
def test_help_has_examples_then_common_options_then_every_other_option(task, capsys):
    options_class = TASKS[task][0]
    with pytest.raises(SystemExit) as exit_info:
        options_class.parse(["--help"])
    assert exit_info.value.code == 0
    help_text = capsys.readouterr().out
    section_title = re.compile(r"^\W*(\w+) options\W*$", re.MULTILINE)
    introduction, first_title, common_section, *_ = section_title.split(help_text)
    assert first_title == "common"
    assert len(section_title.findall(help_text)) >= 9
    for flag in ("--loss", "--model", "--train", "--epochs", "--lr", "--out", "--resume"):
        assert re.search(rf"^\W? {flag}[ ,]", common_section, re.MULTILINE)
    for name in get_option_specs(options_class):
        assert re.search(rf"^\W? {format_flag(name)}[ ,]", help_text, re.MULTILINE)

    examples = re.findall(rf"^ +python train_{task}\.py (.*)", introduction, re.MULTILINE)
    assert len(examples) >= 3
    for example in examples:
        assert options_class.parse(shlex.split(example)).overrides
