"""The text-level API, and model directories exchanged with transformers and TRL."""

import os
import shutil

import datasets
import pytest
import torch
import transformers
import trl
from helpers import write_rows

from data import InputError
from gpt2 import GPT2, LanguageModel, ModelError, Tokenizer
from tasks.predictor import load_run

CHAT = [{"role": "user", "content": "Name a flower"}]


def test_complete_score_and_save_in_one_call_each(tiny_model_path, tmp_path):
    language_model = LanguageModel.from_pretrained(tiny_model_path, "cpu")
    language_model.runtime = None  # fp32 on any CPU
    saved = tmp_path / "saved"
    language_model.save(str(saved))
    reference = transformers.pipeline("text-generation", str(saved), device="cpu")
    settings = {"max_new_tokens": 6, "do_sample": False, "return_full_text": False}
    assert (
        language_model.complete("My love", 6, temperature=0)
        == reference("My love", **settings)[0]["generated_text"]
    )

    ids = torch.tensor([language_model.tokenizer.encode("My love is sweet and fair")])
    prompt_length = len(language_model.tokenizer.encode("My love"))
    labels = ids.masked_fill(torch.arange(ids.size(1)) < prompt_length, -100)
    expected = -reference.model(ids, labels=labels).loss.item() * (labels >= 0).sum().item()
    assert language_model.score("My love", [" is sweet and fair", " no"])[0] == pytest.approx(
        expected, abs=1e-3
    )
    with pytest.raises(ModelError, match="exists already"):
        language_model.save(saved)


@pytest.mark.parametrize(("name", "value"), [("top_p", 0), ("temperature", -1)])
def test_complete_refuses_invalid_sampling_settings(model, tokenizer, name, value):
    with pytest.raises(ValueError, match=name):
        LanguageModel(model, tokenizer).complete("My love", **{name: value})


def test_saved_weights_have_default_file_permissions(run):
    directory = run("sentiment", epochs=0)
    modes = {
        os.stat(directory.model / name).st_mode for name in ("model.safetensors", "config.json")
    }
    assert len(modes) == 1


def test_a_pipeline_truncates_to_the_context(run):
    directory = run("sentiment", epochs=0)
    classify = transformers.pipeline("text-classification", str(directory.model), device="cpu")
    assert classify.tokenizer.model_max_length == 512
    assert classify("long " * 2000, truncation=True)[0]["label"] in load_run(directory.path)("long")


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_trains_chat_export_on_identical_token_ids(run, tokenizer, tmp_path, kind):
    rows = [{"instruction": f"Name flower {index}", "output": "A rose"} for index in range(4)]
    directory = run("text", train=write_rows(tmp_path / "chat.jsonl", rows))
    rose, weed = ([{"role": "assistant", "content": text}] for text in ("A rose", "A weed"))
    row = {"completion": rose} if kind == "SFT" else {"chosen": rose, "rejected": weed}
    settings = {
        "max_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    trainer = getattr(trl, f"{kind}Trainer")(
        str(directory.model),
        args=getattr(trl, f"{kind}Config")(str(tmp_path / "trl"), **settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": CHAT} | row] * 2),
    )
    encoded = trainer.train_dataset[0]
    ids = encoded["input_ids"] if kind == "SFT" else encoded["prompt_ids"] + encoded["chosen_ids"]
    assert ids == tokenizer.encode("User: Name a flower\n\nAssistant:") + tokenizer.encode_answer(
        " A rose"
    )
    assert trainer.train().global_step == 1


def test_added_tokens_are_used_and_kept(run, tiny_model_path, tmp_path):
    reference = transformers.AutoTokenizer.from_pretrained(tiny_model_path)
    reference.add_special_tokens({"pad_token": "<pad>", "sep_token": "<sep>"})
    reference.add_tokens(["fairy", transformers.AddedToken("rosy", lstrip=True, single_word=True)])
    model = transformers.GPT2LMHeadModel.from_pretrained(tiny_model_path)
    model.resize_token_embeddings(len(reference), mean_resizing=False)
    for part in (reference, model):
        part.save_pretrained(tmp_path / "added")
    directory = run("sonnet", model=tmp_path / "added")
    text = "A rosy fairy day<sep> of prosy <pad>"
    expected = reference.encode(text)
    assert {1201, 1202, 1203, 1204} <= {*expected}
    for name in (tmp_path / "added", directory.model):
        assert Tokenizer.from_pretrained(name).encode(text) == expected
    assert transformers.AutoTokenizer.from_pretrained(directory.model).encode(text) == expected


@pytest.mark.parametrize("names", [None, ["positive", "negative"]])
def test_transformers_classifier_head_is_loaded(
    run, tiny_model_path, tokenizer, tmp_path, capsys, names
):
    config_overrides = {"id2label": dict(enumerate(names))} if names else {}
    reference = transformers.GPT2ForSequenceClassification.from_pretrained(
        tiny_model_path, **config_overrides
    )
    initial_model = shutil.copytree(tiny_model_path, tmp_path / "reference")
    reference.save_pretrained(initial_model)
    names = names or ["0", "1"]
    logits = reference(torch.tensor([tokenizer.encode("So fair 0")])).logits[0]
    expected = pytest.approx(dict(zip(names, logits.softmax(0).tolist(), strict=True)), abs=1e-4)
    rows = [{"text": f"So fair {index}", "label": names[index % 2]} for index in range(4)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    directory = run("sentiment", model=initial_model, train=path, dev=path, lr=1e-9)
    assert directory.read_lines("predictions/dev.jsonl")[0]["probabilities"] == expected
    other = write_rows(path, [{"text": "x", "label": "spam"}])
    run("sentiment", model=initial_model, test=other, epochs=0, out=tmp_path / "other")
    assert "the label 'spam' is not among those seen" in "".join(capsys.readouterr())


def test_a_hub_style_directory_is_applied_with_sampling_options(tiny_model_path):
    greedy = [
        load_run(tiny_model_path, "cpu", seed, temperature=0, max_new_tokens=4)("My love")
        for seed in (0, 1)
    ]
    assert greedy[0] == greedy[1] != load_run(tiny_model_path, "cpu", max_new_tokens=4)("My love")
    with pytest.raises(InputError, match="--candidates has no effect"):
        load_run(tiny_model_path, "cpu", candidates=3)


def test_edited_code_can_fine_tune_but_not_apply_unedited_run(run, tmp_path, monkeypatch):
    initial_model = run("sentiment", out=tmp_path / "start")
    logits = GPT2.logits
    monkeypatch.setattr(GPT2, "logits", lambda *arguments: 2 * logits(*arguments))
    with pytest.raises(ModelError, match="saved under other code"):
        load_run(initial_model.path)
    edited = run("sentiment", model=initial_model.path)
    assert edited.read_json("model/config.json")["model_type"] == "gpt2-edited"
    assert len(load_run(edited.path)("Fine.")) == 5
