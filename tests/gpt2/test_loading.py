"""Directories and settings that would give wrong outputs if they were loaded."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpt2 import GPT2, Config, LanguageModel, ModelError


def copy_with_head(source, destination, create_head):
    shutil.copytree(source, destination)
    weights = load_file(destination / "model.safetensors")
    weights["lm_head.weight"] = create_head(weights["transformer.wte.weight"])
    save_file(weights, destination / "model.safetensors")
    return destination


def test_untied_head_is_refused_and_a_copy_of_the_embedding_is_not(
    tiny_model_path, model, tmp_path
):
    with pytest.raises(ModelError, match="lm_head.weight differs from wte.weight"):
        GPT2.from_pretrained(copy_with_head(tiny_model_path, tmp_path / "untied", torch.ones_like))
    tied = GPT2.from_pretrained(copy_with_head(tiny_model_path, tmp_path / "tied", torch.clone))
    assert tied.token_embedding.weight.equal(model.token_embedding.weight)


def test_adapter_without_base_weights_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}', encoding="utf-8")
    with pytest.raises(ModelError, match="Merge the adapter first"):
        GPT2.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 2}, "heads=2: .* trained with heads=4"),
        ({"layers": 3}, "layers=3: .* has weights for 2 layers"),
        ({"heads": 5}, "heads=5: expected a divisor of width=32"),
        ({"layers": 0}, "layers=0: expected a positive number"),
        ({"mlp_width": -1}, "mlp_width=-1: expected a positive number"),
        ({"dropout": 2.0}, "dropout=2.0: expected a probability"),
        ({"layers": 1.5}, "layers=1.5: the field's type"),
    ],
)
def test_sizes_that_do_not_fit_the_weights_are_refused(tiny_model_path, settings, message):
    with pytest.raises(ModelError, match=message):
        GPT2.from_pretrained(tiny_model_path, **settings)


def test_dropped_layers_are_reported(tiny_model_path, capsys):
    GPT2.from_pretrained(tiny_model_path, heads=4, layers=2)
    assert capsys.readouterr().err == ""
    assert len(GPT2.from_pretrained(tiny_model_path, layers=1).blocks) == 1
    assert "drops the last 1 of the 2 trained layers" in capsys.readouterr().err


def test_added_field_marks_the_export_as_edited_even_if_the_probe_agrees(
    model, tokenizer, tmp_path
):
    @dataclass(frozen=True)
    class WindowConfig(Config):
        window: int = 512

    model.config = WindowConfig(**vars(model.config))
    LanguageModel(model, tokenizer).save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_bytes())["model_type"] == "gpt2-edited"
    with pytest.raises(ModelError, match="today's Config has no field window"):
        GPT2.from_pretrained(tmp_path)


def test_stock_export_has_the_context_under_both_keys(model, tokenizer, tmp_path):
    LanguageModel(model, tokenizer).save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert (config["model_type"], config["n_positions"], config["n_ctx"]) == ("gpt2", 512, 512)
