"""The model against Hugging Face's, from its smallest parts up. Read the first failure first."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from data.sources import SONNETS
from gpt2 import GPT2, ModelError, Sampling, Tokenizer, generate, pretrained
from gpt2.model import attention

REAL = "openai-community/gpt2"


def load_hugging_face_model(name):
    return transformers.GPT2LMHeadModel.from_pretrained(name, attn_implementation="sdpa").eval()


@pytest.fixture(scope="module")
def expected(tiny_model_path):
    return load_hugging_face_model(tiny_model_path)


@pytest.fixture(scope="module")
def pretrained_models():
    return GPT2.from_pretrained("gpt2"), load_hugging_face_model(
        pretrained.resolve_model_directory(REAL)
    )


def assert_same(actual, expected, part, tolerance=1e-5):
    gap = ((actual - expected).abs().max() / expected.abs().max().clamp(min=1)).item()
    assert gap <= tolerance, f"{part} differs from Hugging Face's by {gap:.1e}"


def iterate_parts(actual, expected, ids):
    """The name and both outputs of every part, in the order in which they run."""
    parts = [("the embedding", actual.dropout, expected.transformer.drop)]
    for layer, (our, their) in enumerate(zip(actual.blocks, expected.transformer.h, strict=True)):
        parts.append((f"attention in layer {layer}", our.attention, their.attn))
        parts.append((f"the MLP in layer {layer}", our.mlp, their.mlp))
        parts.append((f"the block in layer {layer}", our, their))
    outputs = {}

    def keep(module, _, output):
        outputs[module] = output[0] if isinstance(output, tuple) else output

    hooks = [module.register_forward_hook(keep) for part in parts for module in part[1:]]
    with torch.no_grad():
        logits = actual.logits(actual(ids)), expected(ids).logits
    for hook in hooks:
        hook.remove()
    return [(name, outputs[our], outputs[their]) for name, our, their in parts] + [
        ("the head", *logits)
    ]


def assert_every_part_same(actual, expected, ids, tolerance=1e-5):
    for name, our, their in iterate_parts(actual, expected, ids):
        assert_same(our, their, f"{name}, the first part to differ,", tolerance)


def create_random_ids(*shape):
    return torch.randint(1200, shape, generator=torch.Generator().manual_seed(0))


def test_attention_function():
    query, key, value = torch.randn(3, 2, 4, 7, 8, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    causal = torch.ones(7, 7, dtype=torch.bool).tril()
    assert_same(attention(query, key, value, causal, lambda x: x), expected, "attention", 1e-6)


@pytest.mark.parametrize("layer", [0, 1])
def test_attention_and_mlp_alone(model, expected, layer):
    x = torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(0))
    our, their = model.blocks[layer], expected.transformer.h[layer]
    causal = torch.ones(9, 9, dtype=torch.bool).tril()
    assert_same(
        our.attention(x, causal, torch.arange(9).expand(2, 9)),
        their.attn(x)[0],
        f"attention in layer {layer}",
    )
    assert_same(our.mlp(x), their.mlp(x), f"the MLP in layer {layer}")


def test_every_part_of_a_tiny_model(model, expected):
    assert_every_part_same(model, expected, create_random_ids(3, 20))


def test_gradients(model, expected):
    ids = create_random_ids(3, 20)
    logits = model.logits(model(ids))[:, :-1]
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
    expected(ids, labels=ids).loss.backward()
    actual = pretrained.convert_to_hugging_face(
        {name: item.grad for name, item in model.named_parameters()}
    )
    for name, weight in expected.named_parameters():
        assert_same(actual[name], weight.grad, f"the gradient of {name}")


def test_broken_attention_is_named_with_its_layer(model, expected):
    model.blocks[1].attention.heads = 2
    with pytest.raises(AssertionError, match="attention in layer 1, the first part"):
        assert_every_part_same(model, expected, create_random_ids(1, 8))


def test_exact_gelu_would_be_caught(model, expected):
    model.blocks[0].mlp.activation = torch.nn.GELU()
    with pytest.raises(AssertionError, match="the MLP in layer 0"):
        assert_every_part_same(model, expected, create_random_ids(3, 20))


def test_real_weights_at_every_layer_up_to_1024_tokens(pretrained_models):
    ids = Tokenizer.from_pretrained(REAL).encode(SONNETS["train"].read_text(encoding="utf-8"))
    assert_every_part_same(*pretrained_models, torch.tensor([ids[:1024]]), tolerance=1e-4)


def test_real_tokens_and_greedy_text(pretrained_models):
    actual = Tokenizer.from_pretrained("gpt2")
    expected = transformers.AutoTokenizer.from_pretrained(pretrained.resolve_model_directory(REAL))
    for text in [
        "Shall I compare thee?\n\n  Thou'rt  more",
        "naïve 日本語 🙂 12345",
        "\tI'LL don't ",
    ]:
        assert actual.encode(text) == expected.encode(text)
    assert actual.encode(" yes") + actual.encode(" no") == [3763, 645]
    prompt = actual.encode("The old lighthouse keeper")
    expected = pretrained_models[1].generate(
        torch.tensor([prompt]), max_new_tokens=16, do_sample=False
    )
    assert (
        prompt + generate(pretrained_models[0], actual, [prompt], 16, Sampling(0))[0]
        == expected[0].tolist()
    )


def save_changed_copy(tiny_model_path, directory, change):
    shutil.copytree(tiny_model_path, directory)
    save_file(
        change(load_file(tiny_model_path / "model.safetensors")), directory / "model.safetensors"
    )
    return directory


def test_checkpoints_load_without_prefix_and_with_extras(tiny_model_path, model, tmp_path):
    def old_style(weights):
        extras = {
            "h.0.attn.bias": torch.ones(1, 1, 4, 4),
            "lm_head.weight": weights["transformer.wte.weight"].clone(),
        }
        return {name.removeprefix("transformer."): item for name, item in weights.items()} | extras

    loaded = GPT2.from_pretrained(save_changed_copy(tiny_model_path, tmp_path / "old", old_style))
    assert loaded(create_random_ids(1, 5)).equal(model(create_random_ids(1, 5)))


def test_a_missing_weight_is_named(tiny_model_path, tmp_path):
    directory = save_changed_copy(
        tiny_model_path,
        tmp_path / "cut",
        lambda its: {k: v for k, v in its.items() if "1.mlp.c_fc.b" not in k},
    )
    with pytest.raises(ModelError, match="h.1.mlp.c_fc.bias is missing"):
        GPT2.from_pretrained(directory)


def test_other_architectures_and_pickles_are_refused(tiny_model_path, tmp_path):
    directory = save_changed_copy(tiny_model_path, tmp_path / "relu", dict)
    config = json.loads((directory / "config.json").read_bytes()) | {"activation_function": "relu"}
    (directory / "config.json").write_text(json.dumps(config), encoding="utf-8")
    with pytest.raises(ModelError, match="activation_function"):
        GPT2.from_pretrained(directory)
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(ModelError, match="model.safetensors"):
        GPT2.from_pretrained(directory)


def test_a_directory_with_tokenizer_json_alone(tiny_model_path, tokenizer, tmp_path):
    directory = save_changed_copy(tiny_model_path, tmp_path / "new", dict)
    transformers.AutoTokenizer.from_pretrained(tiny_model_path).save_pretrained(directory)
    (directory / "merges.txt").unlink()
    (directory / "vocab.json").unlink()
    loaded = Tokenizer.from_pretrained(directory)
    assert (loaded.vocabulary, loaded.merges) == (tokenizer.vocabulary, tokenizer.merges)


def test_more_tokens_than_the_context_are_refused(model):
    with pytest.raises(ValueError, match="513 tokens"):
        model(create_random_ids(1, 513))
