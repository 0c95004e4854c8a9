"""The code in docs/recipes.md does what the page says."""

import json
import re
import runpy
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from helpers import (
    ROOT,
    have_same_weights,
    inject_fault,
    load_run_weights,
    read_run_metrics,
    write_rows,
)
from torch.testing import assert_close

import gpt2.model
from gpt2 import GPT2, ModelError, Runtime
from gpt2.cache import Cache
from tasks import losses, optimizer
from tasks.options import SentimentOptions
from tasks.predictor import load_run
from tasks.runs.directory import RunDirectory
from tasks.trainer import Trainer

PAGE = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
ATTENTION, LOSS, OPTIMIZER, TASK, MUON, MASK = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
DIFFS = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
WINDOW, ADAPTER, ALIBI, ROPE, POOLING, LORA_SCALE, CHECKPOINTING, SMART = DIFFS

# Run inside the edited copy: train both kinds of model, reload them, and compare.
TRAIN_AND_RELOAD = """
import json, sys, torch
from gpt2 import GPT2, LanguageModel
from tasks.options import SentimentOptions, SonnetOptions
from tasks.predictor import load_run
from tasks.runs import report
from tasks.sentiment import Sentiment
from tasks.sonnet import Sonnets

report.render_chart = lambda *_, **__: ""
sonnet_directory = sys.argv[1]
settings = json.loads(sys.argv[2]) | dict(device="cpu", precision="fp32", lr=0.01)
run = Sentiment(SentimentOptions(demo=True, out="classifier", **settings)).run()
actual = load_run("classifier", "cpu")("So badly made that I walked out halfway.")
expected = run.read_lines("predictions/dev.jsonl")[0]["probabilities"]
assert all(abs(actual[label] - expected[label]) < 1e-4 for label in expected), (actual, expected)

decoding = dict(decoding="plain", max_new_tokens=12, temperature=0, prompt="My love is")
Sonnets(SonnetOptions(data_dir=sonnet_directory, out="generator", **settings, **decoding)).run()
generated = load_run("generator", "cpu")("My love is")
assert generated + "\\n" == open("generator/predictions/prompt.txt", encoding="utf-8").read()
language_model = LanguageModel.from_pretrained("generator", "cpu")
ids = language_model.tokenizer.encode("My love is\\n")
for _ in range(12):
    hidden = language_model.model(torch.tensor([ids]))
    ids.append(language_model.model.logits(hidden)[0, -1].argmax().item())
assert language_model.tokenizer.decode(ids).startswith(generated)
"""


def copy_and_edit_project(diff, directory):
    for package in ("gpt2", "tasks", "data"):
        shutil.copytree(ROOT / package, directory / package)
    for name, hunk in re.findall(r"^--- (\S+)\n((?:(?!--- ).*\n)+)", diff, re.MULTILINE):
        lines = hunk.splitlines(keepends=True)
        source = (directory / name).read_text(encoding="utf-8")
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        assert source.count(old) == 1, old
        (directory / name).write_text(source.replace(old, new), encoding="utf-8")


def run_python(code, directory, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    result = subprocess.run(
        command, cwd=directory, capture_output=True, encoding="utf-8", timeout=200
    )
    assert result.returncode == 0, result.stderr
    assert "without packing" not in result.stderr
    return result.stderr


def train_with_edit(diff, directory, sonnet_directory, **overrides):
    """Train and reload a classifier and a sonnet model in an edited copy, and return stderr."""
    copy_and_edit_project(diff, directory)
    return run_python(
        TRAIN_AND_RELOAD, directory, sonnet_directory, json.dumps(overrides, default=str)
    )


def assert_refused_as_edited(run, changed_line):
    with pytest.raises(ModelError, match=f"(?s)saved under other code.*\n-.*{changed_line}"):
        load_run(run, "cpu")
    with pytest.raises(ValueError, match="gpt2-edited"):
        transformers.AutoModel.from_pretrained(run / "model")


def test_window_and_rope_train_and_reload(tiny_model_path, sonnet_data_directory, tmp_path):
    train_with_edit(
        WINDOW + ROPE, tmp_path, sonnet_data_directory, model=tiny_model_path, set=["window=5"]
    )
    assert RunDirectory(tmp_path / "generator").read_json("model/config.json")["added"] == {
        "window": 5
    }
    assert_refused_as_edited(tmp_path / "classifier", "self.window")
    assert_refused_as_edited(tmp_path / "generator", "rotate")


def test_adapter_and_alibi_train_under_lora(tiny_model_path, sonnet_data_directory, tmp_path):
    stderr = train_with_edit(
        ADAPTER + ALIBI,
        tmp_path,
        sonnet_data_directory,
        model=tiny_model_path,
        fine_tune_mode="lora",
    )
    assert "blocks.*.attention.slopes, blocks.*.adapter.0.weight" in stderr
    saved = load_run_weights(RunDirectory(tmp_path / "generator"))
    assert saved["transformer.blocks.1.adapter.2.weight"].abs().max() > 1e-3
    assert saved["transformer.blocks.0.attention.slopes"].tolist() == [
        4.0**-index for index in range(1, 5)
    ]
    assert_refused_as_edited(tmp_path / "generator", "self.adapter")


def test_mean_pooling_is_trained_and_saved(run, tiny_model_path, sonnet_data_directory, tmp_path):
    train_with_edit(POOLING, tmp_path, sonnet_data_directory, model=tiny_model_path)
    baseline_run = run("sentiment", lr=0.01, epochs=2)
    mean_pooling_run = RunDirectory(tmp_path / "classifier")
    first_losses = [
        read_run_metrics(directory)["train"]["first_loss"]
        for directory in (baseline_run, mean_pooling_run)
    ]
    assert abs(first_losses[0] - first_losses[1]) > 1e-3
    assert_refused_as_edited(mean_pooling_run.path, "is_token.sum")
    assert load_run(tmp_path / "generator", "cpu")("My love")  # the model itself is unedited


def test_scaled_lora_is_saved_as_it_was_trained(tiny_model_path, sonnet_data_directory, tmp_path):
    train_with_edit(
        LORA_SCALE, tmp_path, sonnet_data_directory, model=tiny_model_path, fine_tune_mode="lora"
    )
    classifier = RunDirectory(tmp_path / "classifier")
    assert classifier.read_json("model/config.json")["model_type"] == "gpt2"
    # The unedited code loads it too, and checks it against the trained model's probe outputs.
    trained = GPT2.from_pretrained(classifier.path).blocks[0].mlp.up.weight
    assert not trained.equal(GPT2.from_pretrained(tiny_model_path).blocks[0].mlp.up.weight)


def test_added_weights_mode_trains_only_the_adapter(
    tiny_model_path, model, sonnet_data_directory, tmp_path
):
    train_with_edit(
        ADAPTER,
        tmp_path,
        sonnet_data_directory,
        model=tiny_model_path,
        fine_tune_mode="added-weights",
    )
    saved = load_run_weights(RunDirectory(tmp_path / "generator"))
    assert saved["transformer.blocks.1.adapter.2.weight"].abs().max() > 1e-3
    for name, expected in gpt2.pretrained.convert_to_hugging_face(model.state_dict()).items():
        assert saved[name].equal(expected), name


TRAIN_CLASSIFIERS = """
import sys
from tasks.options import ParaphraseOptions, SentimentOptions
from tasks.paraphrase import Paraphrase
from tasks.sentiment import Sentiment

settings = dict(demo=True, model=sys.argv[1], epochs=1, device="cpu", precision="fp32", lr=0.01)
Sentiment(SentimentOptions(out="sentiment", **settings)).run()
Paraphrase(ParaphraseOptions(out="paraphrase", **settings)).run()
"""


def read_step_metric(directory, name):
    return [row[name] for row in directory.read_lines("log.jsonl") if "loss" in row]


def test_gradient_checkpointing_gives_the_same_gradients(run, tiny_model_path, tmp_path):
    copy_and_edit_project(CHECKPOINTING, tmp_path)
    run_python(TRAIN_CLASSIFIERS, tmp_path, tiny_model_path)
    expected = read_step_metric(run("sentiment", lr=0.01), "gradient_norm")
    actual = read_step_metric(RunDirectory(tmp_path / "sentiment"), "gradient_norm")
    assert len(expected) > 1
    assert actual == pytest.approx(expected, rel=1e-3)


def test_smart_trains_both_classifiers(tiny_model_path, tmp_path):
    copy_and_edit_project(SMART, tmp_path)
    run_python(TRAIN_CLASSIFIERS, tmp_path, tiny_model_path)
    for task in ("sentiment", "paraphrase"):
        assert max(read_step_metric(RunDirectory(tmp_path / task), "smart")) > 0


def test_change_attention(model, run, monkeypatch):
    ids = torch.arange(20)[None]
    original_attention = gpt2.model.attention
    before = model(ids)
    monkeypatch.setattr(gpt2.model, "attention", None)  # so that monkeypatch restores it
    exec(ATTENTION, vars(gpt2.model))
    with torch.no_grad():
        after = model(ids)
        cache = Cache(model.config)
        assert_close(after[:, :8], before[:, :8])
        assert not torch.allclose(after[:, 8:], before[:, 8:], atol=1e-2)
        assert_close(
            torch.cat([model(token_ids, cache=cache) for token_ids in ids.split(1, 1)], 1), after
        )
        packed = gpt2.packing.pack([[5] * 30, ids[0].tolist()])
        assert_close(
            Runtime.choose("cpu", "fp32").compute_hidden_states(model, packed)[1], after[0, -1]
        )
    directory = run("sonnet")
    assert load_run(directory.path, "cpu")("My love").removeprefix("My love").strip()
    gpt2.model.attention = original_attention
    with pytest.raises(ModelError, match="from outside them"):
        GPT2.from_pretrained(directory.path)


def test_add_a_loss(run, monkeypatch):
    monkeypatch.setitem(losses.LOSSES, "hinge", None)
    exec(LOSS, dict(vars(losses)))
    options = SentimentOptions.parse(["--loss", "hinge", "--epsilon", "2.5"])
    assert options.get_hyperparameters() == {"beta": 1.0, "epsilon": 2.5}
    directory = run("sentiment", loss="hinge", epsilon=2.5)
    assert read_run_metrics(directory)["train"]["first_loss"] == pytest.approx(2.5)
    assert directory.read_config()["settings"]["epsilon"] == 2.5
    monkeypatch.delitem(losses.LOSSES, "hinge")  # applying a run needs no loss
    assert len(load_run(directory.path, "cpu")("Fine.")) == 5


@pytest.mark.parametrize(
    ("name", "recipe", "class_name"),
    [("sign", OPTIMIZER, "SignDescent"), ("muon", MUON, "MuonWithAdamW")],
    ids=["sign", "muon"],
)
def test_optimizer_resumes_bit_equal(run, monkeypatch, tmp_path, capsys, name, recipe, class_name):
    monkeypatch.setitem(optimizer.OPTIMIZERS, name, None)
    exec(recipe, dict(vars(optimizer)))
    uninterrupted = run("sentiment", optimizer=name, out=tmp_path / "uninterrupted")
    assert class_name in capsys.readouterr().out
    inject_fault(monkeypatch, Trainer, "step", 3, lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run("sentiment", optimizer=name)
    assert have_same_weights(run("sentiment", optimizer=name, resume=True), uninterrupted)


def test_add_a_task(tiny_model_path, tmp_path, monkeypatch):
    rows = [
        {"premise": f"It is day {index}.", "hypothesis": hypothesis, "label": label}
        for index in range(12)
        for hypothesis, label in (("It is light.", "follows"), ("Thou art dark", "clashes"))
    ]
    script = tmp_path / "train_entailment.py"
    script.write_text(TASK, encoding="utf-8")
    options = ["--train", write_rows(tmp_path / "pairs.jsonl", rows), "--loss", "dpo"]
    options += [
        "--model",
        tiny_model_path,
        "--out",
        tmp_path / "run",
        "--lr",
        "0.01",
        "--epochs",
        "9",
    ]
    monkeypatch.setattr(sys, "argv", [script.name, *map(str, options)])
    runpy.run_path(str(script), run_name="__main__")
    assert read_run_metrics(RunDirectory(tmp_path / "run"))["dev"]["accuracy"] == 1
    predict = load_run(tmp_path / "run")
    assert predict("It is day 3.", "It is light.").keys() == {"follows", "clashes"}
    assert len(predict.apply_to_file(tmp_path / "pairs.jsonl")) == 24


@pytest.mark.parametrize("rows", [2, 4])  # with as many rows as tokens, it would broadcast
def test_attention_mask_is_rejected_unless_converted(model, rows):
    ids = torch.arange(4 * rows).view(rows, 4)
    attention_mask = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 0]]).repeat(rows // 2, 1)
    for arguments in ({"positions": attention_mask}, {"mask": attention_mask.bool()}):
        with pytest.raises(ValueError, match="from_attention_mask"):
            model(ids, **arguments)
    namespace = {"model": model, "ids": ids, "attention_mask": attention_mask}
    exec(MASK, namespace)
    assert_close(namespace["hidden"][0, 1:], model(ids[:1, 1:])[0])
    assert_close(namespace["hidden"][1, :3], model(ids[1:2, :3])[0])
