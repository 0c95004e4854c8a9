"""An edit to LoRA is saved as it was trained, or is refused before training."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gpt2 import GPT2, LanguageModel, ModelError, lora


class ScaledLinear(lora.LoRALinear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) + 1.01 * (x @ self.a.T @ self.b.T)


class DoRALinear(lora.LoRALinear):
    """Edits `forward` only."""

    def __init__(self, linear, rank):
        super().__init__(linear, rank)
        self.magnitude = nn.Parameter(self.weight.detach().norm(dim=1))

    def compute_dora_weight(self):
        direction = self.weight + self.b @ self.a
        return self.magnitude[:, None] * direction / direction.norm(dim=1, keepdim=True)

    def forward(self, x):
        return nn.functional.linear(x, self.compute_dora_weight(), self.bias)


@pytest.mark.parametrize("layer_class", [ScaledLinear, DoRALinear])
def test_edit_to_forward_alone_is_refused(model, monkeypatch, layer_class):
    monkeypatch.setattr(lora, "LoRALinear", layer_class)
    with pytest.raises(ModelError, match="Change compute_merged_weight"):
        lora.add_lora(model, rank=2)


@torch.no_grad()
def test_layer_with_an_extra_parameter_is_saved_as_gpt2(model, tokenizer, monkeypatch, tmp_path):
    monkeypatch.setattr(DoRALinear, "compute_merged_weight", DoRALinear.compute_dora_weight)
    monkeypatch.setattr(lora, "LoRALinear", DoRALinear)
    ids = torch.arange(9)[None]
    torch.manual_seed(0)
    untrained = model(ids)
    lora.add_lora(model, rank=2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    assert (model(ids) - untrained).abs().max() > 0.1

    LanguageModel(model, tokenizer).save(tmp_path)
    assert_close(GPT2.from_pretrained(tmp_path)(ids), model(ids), atol=1e-4, rtol=0)
    assert '"model_type": "gpt2",' in (tmp_path / "config.json").read_text(encoding="utf-8")


def test_verify_merge_leaves_the_layer_and_the_random_state_unchanged():
    layer = lora.LoRALinear(nn.Linear(8, 8), rank=2)
    random_state = torch.get_rng_state()
    lora.verify_merge(layer)
    assert torch.get_rng_state().equal(random_state)
    assert layer.training
    assert not layer.b.any()


def test_freeze_stock_weights_leaves_added_weights_trainable(model):
    model.blocks[0].adapter = nn.Linear(4, 4, bias=False)
    lora.freeze_stock_weights(model)
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert trainable == ["blocks.0.adapter.weight"]
