"""Edits that take a column for a position, or look ahead, are noticed at start-up."""

import pytest
import torch
from helpers import read_run_metrics

import gpt2.model
from gpt2 import ModelError, Runtime
from gpt2.fast.checks import verify_and_prepare_model

ORIGINAL_ATTENTION = gpt2.model.attention


def biased_by_column(query, key, value, mask, dropout):
    """Right in a plain pass and with a cache, but not when texts share a row."""
    keys = torch.arange(key.size(-2))
    distance = keys[-query.size(-2) :, None] - keys
    return ORIGINAL_ATTENTION(query, key, value, mask & (distance < 6), dropout)


def test_an_edit_that_packing_breaks_runs_unpacked(run, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(gpt2.model, "attention", biased_by_column)
    fast = run("sentiment", lr=1e-2)
    assert "goes on without packing" in capsys.readouterr().err
    plain = run("sentiment", lr=1e-2, plain=True, out=tmp_path / "plain")
    assert "packing" not in capsys.readouterr().err
    losses = [read_run_metrics(directory)["train"]["first_loss"] for directory in (fast, plain)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_an_edit_that_the_cache_breaks_stops_a_run_that_writes(run, monkeypatch, tmp_path):
    def rotated_by_column(query, *rest):
        return ORIGINAL_ATTENTION(query * torch.arange(query.size(-2)).cos()[:, None], *rest)

    monkeypatch.setattr(gpt2.model, "attention", rotated_by_column)
    with pytest.raises(ModelError, match="the KV cache changes"):
        run("sonnet")
    assert run("sentiment").finished


def test_an_edit_that_ignores_the_mask_stops(run, monkeypatch):
    def unmasked(query, key, value, mask, dropout):
        return ORIGINAL_ATTENTION(query, key, value, torch.ones_like(mask), dropout)

    monkeypatch.setattr(gpt2.model, "attention", unmasked)
    with pytest.raises(ModelError, match="depend on padding or later tokens"):
        run("sentiment")


def test_scaled_dot_product_attention_keeps_packing(model, monkeypatch):
    def fused(self, x, mask, positions, cache):
        parts = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(*parts, mask)
        return self.out(mixed.transpose(1, 2).flatten(2))

    monkeypatch.setattr(gpt2.model.SelfAttention, "forward", fused)
    assert verify_and_prepare_model(model, Runtime.choose("cpu"), decodes=False).packs
