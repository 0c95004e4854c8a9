import sys

import pytest
import torch
import transformers
from torch.testing import assert_close

import look_inside
from data import InputError
from data.sources import BUNDLED
from gpt2 import GPT2, ModelError, Runtime
from gpt2.activations import logit_lens, record, replacing, sites, without_head
from tasks import inspection
from tasks.batches import Example
from tasks.inspection import attention_maps, coloured, token_rewards
from tasks.scoring import TextScorer

IDS = [5, 80, 7, 300, 12]


def test_every_name_is_recorded_and_attention_matches_hugging_face(model, tiny_model_path):
    assert record(model, IDS).keys() == sites(model).keys()
    reference = transformers.GPT2Model.from_pretrained(tiny_model_path, attn_implementation="eager")
    expected = reference(torch.tensor([IDS]), output_attentions=True).attentions
    assert_close([*record(model, IDS, "blocks.*.attention.weights").values()], [*expected])


def test_a_replaced_activation_propagates_and_its_hook_is_removed(model):
    ids, other = torch.tensor([IDS]), IDS[::-1]
    before = model(ids)
    replacement = record(model, other, "blocks.0")["blocks.0"]
    with replacing(model, "blocks.0", lambda _: replacement):
        patched = model(ids)
    assert_close(patched, model(torch.tensor([other])))
    assert model(ids).equal(before)


@torch.no_grad()
def test_ablating_a_head_equals_zeroing_its_weights(model):
    ids = torch.tensor([IDS])
    with without_head(model, 1, 2):
        ablated = model(ids)
    with replacing(
        model,
        "blocks.1.attention.weights",
        lambda weights: weights * (torch.arange(4) != 2)[:, None, None],
    ):
        assert_close(model(ids), ablated)
    assert not torch.allclose(ablated, model(ids))
    model.blocks[1].attention.out.weight[:, 16:24] = 0
    assert_close(model(ids), ablated)


def test_the_lens_ends_at_the_models_own_prediction(model):
    lens = logit_lens(model, IDS)
    assert lens.shape == (2, 5, 1201) and not torch.allclose(lens[0], lens[1])
    assert_close(lens[-1], model.logits(model(torch.tensor([IDS])))[0].softmax(dim=-1))


@pytest.mark.parametrize(("layer", "head"), [(2, 0), (-1, 0), (0, 4)])
def test_a_missing_layer_or_head_is_named(model, layer, head):
    with pytest.raises(ModelError, match="run from 0 to"), without_head(model, layer, head):
        pass


def test_token_rewards_add_up_to_the_dpo_reward_and_text_is_escaped(
    model, tiny_model_path, tokenizer
):
    reference = GPT2.from_pretrained(tiny_model_path)
    reference.final_norm.weight.data *= 0.5
    rewards = token_rewards(model, reference, tokenizer, "<b>Say", " my <i>love", 0.3)
    answer = [*tokenizer.encode(" my <i>love"), tokenizer.end_of_text]
    policy_logp, reference_logp = (
        TextScorer(scored_model, Runtime.choose("cpu", "fp32"), 2048)
        .score([Example(tokenizer.encode("<b>Say"), [answer])])[0]
        .item()
        for scored_model in (model, reference)
    )
    assert sum(reward for _, reward in rewards) == pytest.approx(
        0.3 * (policy_logp - reference_logp), abs=1e-4
    )
    page = coloured("<b>Say", rewards)
    assert "&lt;b&gt;Say" in page and "&lt;|endoftext|&gt;" in page and "<b>" not in page


def test_each_subcommand_writes_or_prints_its_result(
    run, tiny_model_path, tmp_path, monkeypatch, capsys
):
    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["look_inside.py", *map(str, arguments)])
        look_inside.main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    classifier, sonnet_run = (
        run("sentiment").path,
        run("sonnet", loss="dpo", out=tmp_path / "dpo").path,
    )
    for picture in ("attention", "lens"):
        run_command(picture, "It costs $5 or $_6", "--model", tiny_model_path)
        assert (tmp_path / f"{picture}.png").read_bytes().startswith(b"\x89PNG")
    dev = BUNDLED / "demo-sentiment-dev.tsv"
    assert run_command("heads", "My love", "--model", tiny_model_path).count("without head 0.") == 4
    assert "probability of" in run_command("heads", "Fine.", "--model", classifier, "--layer", 1)
    assert "accuracy on 15" in run_command("heads", "--model", classifier, "--file", dev)
    assert '" love"' in run_command("rewards", sonnet_run, "My", " love")
    for refused in (
        ["lens", "again", "--model", tiny_model_path],
        ["rewards", classifier, "a", "b", "--out", "new.html"],
    ):
        with pytest.raises(SystemExit, match="2"):
            run_command(*refused)


@pytest.mark.parametrize(
    "write_plot", [look_inside.write_attention_plot, look_inside.write_lens_plot]
)
def test_a_typed_backslash_n_is_a_newline(
    write_plot, tiny_model_path, tokenizer, tmp_path, monkeypatch
):
    plotted_ids = []
    encode = inspection.encode_for_plot

    def encode_and_record(*arguments):
        plotted_ids.append(encode(*arguments))
        return plotted_ids[-1]

    monkeypatch.setattr(inspection, "encode_for_plot", encode_and_record)
    write_plot(r"My\nlove", model=str(tiny_model_path), out=tmp_path / "plot.png")
    assert plotted_ids == [tokenizer.encode("My\nlove")]


def test_fused_attention_has_no_weights_to_plot(model, tokenizer, monkeypatch):
    def fused_attention(query, key, value, *_):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    monkeypatch.setattr("gpt2.model.attention", fused_attention)
    with pytest.raises(InputError, match="attention weights of layer 1 are not available"):
        attention_maps(model, tokenizer, "My love", 1)
