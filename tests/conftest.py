import gc
import json

import pytest
import tokenizers
import torch
import transformers
from helpers import ROOT, TASKS
from hypothesis import settings

from data.sources import SONNETS
from gpt2 import GPT2, LanguageModel, Tokenizer
from tasks.losses import LOSSES
from tasks.runs import report

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

gc.freeze()  # each run calls gc.collect(), which then skips the objects of transformers


@pytest.fixture(scope="session")
def tiny_model_path(tmp_path_factory):
    """The directory of a random two-layer GPT-2 with its own vocabulary, saved by transformers."""
    directory = tmp_path_factory.mktemp("tiny")
    bpe = tokenizers.ByteLevelBPETokenizer()
    corpus = [SONNETS["train"].read_text(encoding="utf-8"), " yes no" * 100]
    bpe.train_from_iterator(corpus, 1200, show_progress=False)
    bpe.save_model(str(directory))
    vocabulary = bpe.get_vocab() | {"<|endoftext|>": 1200}
    (directory / "vocab.json").write_text(json.dumps(vocabulary), encoding="utf-8")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=1201,
        n_positions=512,
        n_embd=32,
        n_layer=2,
        n_head=4,
        bos_token_id=1200,
        eos_token_id=1200,
    )
    model = transformers.GPT2LMHeadModel(config)
    with torch.no_grad():  # with this noise, a wrong GELU, bias or norm changes the outputs
        for name, weight in model.named_parameters():
            noise_scale = 0.15 if ".h." in name else 0.05
            weight += noise_scale * torch.randn_like(weight)
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_sonnet_model_path(tiny_model_path, tokenizer, tmp_path_factory):
    """The same model, biased to sample a newline about every eighth token, for pairs of lines."""
    model = GPT2.from_pretrained(tiny_model_path)
    model.final_norm.weight.data[0] = 0  # feature 0 of the hidden state becomes the constant 1
    model.final_norm.bias.data[0] = 1
    model.token_embedding.weight.data[tokenizer.encode("\n"), 0] = 5
    directory = tmp_path_factory.mktemp("sonnet-model")
    LanguageModel(model, tokenizer).save(directory)
    return directory


@pytest.fixture
def model(tiny_model_path):
    return GPT2.from_pretrained(tiny_model_path, dropout=0.0)


@pytest.fixture(scope="session")
def tokenizer(tiny_model_path):
    return Tokenizer.from_pretrained(tiny_model_path)


@pytest.fixture(scope="session")
def sonnet_data_directory(tmp_path_factory):
    """A directory with the course's file names: six training, two dev and one test sonnet."""
    directory = tmp_path_factory.mktemp("sonnets")
    poems = SONNETS["train"].read_text(encoding="utf-8").split("\n\n")[1::2]
    files = {
        "sonnets.txt": poems[:6],
        "TRUE_sonnets_held_out_dev.txt": poems[6:8],
        "sonnets_held_out.txt": ["\n".join(poems[8].splitlines()[:3])],
    }
    for name, file_poems in files.items():
        (directory / name).write_text("\n\n".join(file_poems), encoding="utf-8")
    return directory


@pytest.fixture(scope="session")
def dev_prompts_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "dev.txt"
    path.write_text("My love is\nThy eyes are\nThe day was\n", encoding="utf-8")
    return path


@pytest.fixture
def create_task(
    tiny_model_path,
    tiny_sonnet_model_path,
    sonnet_data_directory,
    dev_prompts_path,
    tmp_path,
    monkeypatch,
):
    """A function that creates a task on the tiny model, with small data unless it is given files.

    Charts take most of such a run's time, so they are drawn only with `charts=True`.
    """
    draw_chart = report.render_chart

    def get_test_defaults(task, overrides):
        defaults = {"model": tiny_model_path, "out": tmp_path / "run", "epochs": 1}
        defaults.update(device="cpu", precision="fp32")
        has_data = overrides.keys() & {"train", "preferences", "data_dir", "test", "prompts"}
        if not has_data and task == "sonnet":
            defaults.update(data_dir=sonnet_data_directory)
        elif not has_data:
            defaults.update(demo=True)
        if task not in ("sonnet", "text"):
            return defaults

        defaults.update(max_new_tokens=8)
        values = defaults | overrides
        trains = values["epochs"] > 0
        trains_on_pairs = trains and LOSSES[values.get("loss", "ce")].is_pairwise
        if task == "sonnet":
            if "preferences" not in overrides or "data_dir" in overrides:
                defaults.update(decoding="plain", samples=3)
            if trains_on_pairs and "preferences" not in overrides:
                defaults.update(model=tiny_sonnet_model_path)
        if task == "text" and (values.get("demo") or "prompts" in overrides):
            defaults.update(reward=f"{ROOT}/tests/rewards.py:letters", samples=3)
            if "prompts" not in overrides:
                defaults.update(dev=dev_prompts_path)
            if trains:
                defaults.update(prompts_per_round=6, rounds=2)
        elif trains_on_pairs:
            defaults.update(kl_samples=2)
        return defaults

    def create(task, charts=False, **overrides):
        monkeypatch.setattr(report, "render_chart", draw_chart if charts else lambda *_, **__: "")
        options_class, task_factory = TASKS[task]
        return task_factory(options_class(**get_test_defaults(task, overrides) | overrides))

    return create


@pytest.fixture
def run(create_task):
    """A function that runs such a task and returns its directory."""
    return lambda task, **overrides: create_task(task, **overrides).run()
