"""The added language-model loss, and learning rates by layer."""

import pytest
import torch
import transformers
from helpers import get_gradients, read_run_metrics
from torch.testing import assert_close

from data import InputError
from gpt2 import Runtime
from tasks.batches import Example, Pair
from tasks.options import Options, SentimentOptions, SonnetOptions
from tasks.scoring import ClassScorer
from tasks.trainer import Trainer

HEAD = [5, 7]
PROMPTS = [[3, 9, 27, 81, 243], [3, 9, 4], [8], list(range(100, 240))]
EXAMPLES = [Example(item, [[0], [1]], [Pair(gold=n % 2)]) for n, item in enumerate(PROMPTS)]


def create_trainer(model, **given):
    scorer = ClassScorer(model, Runtime.choose("cpu", "fp32"), 2048, HEAD)
    return Trainer(scorer, Options(**given))


@pytest.mark.parametrize("budget", [1, 2048])
def test_the_gradient_is_that_of_both_losses_in_transformers(model, tiny_model_path, budget):
    hugging_face_model, class_losses, prompt_losses = (
        transformers.GPT2LMHeadModel.from_pretrained(tiny_model_path),
        [],
        [],
    )
    for number, prompt in enumerate(PROMPTS):
        output = hugging_face_model(torch.tensor([prompt]), labels=torch.tensor([prompt]))
        class_losses.append(-output.logits[0, -1, HEAD].log_softmax(-1)[number % 2])
        prompt_losses.append(output.loss if len(prompt) > 1 else torch.tensor(0.0))
    loss, nll = torch.stack(class_losses).mean(), torch.stack(prompt_losses).mean()
    (loss + 0.7 * nll).backward()

    metrics = create_trainer(model, lm_weight=0.7, token_budget=budget).backward(EXAMPLES)
    assert_close(metrics, {"loss": loss, "prompt_nll": nll}, atol=1e-4, rtol=1e-4)
    expected = hugging_face_model.transformer.wte.weight.grad
    assert_close(get_gradients(model)["token_embedding.weight"], expected, atol=1e-4, rtol=1e-3)


def test_each_layer_moves_by_its_share_of_the_learning_rate(model):
    before = {name: item.clone() for name, item in model.state_dict().items()}
    create_trainer(model, lowest_lr_share=1 / 8, weight_decay=0).step(EXAMPLES, 0.01)
    # Adam's first step moves a weight by the learning rate itself.
    moved = {name: (item - before[name]).abs().max() for name, item in model.state_dict().items()}
    names = ["position_embedding", "blocks.0.mlp.up", "blocks.1.mlp_norm", "final_norm"]
    shares = [moved[f"{name}.weight"].item() / 0.01 for name in names]
    assert shares == pytest.approx([1 / 8, 1 / 4, 1 / 2, 1], rel=1e-3)


def test_the_first_loss_leaves_the_added_term_out(run, tmp_path):
    runs = [run("sentiment", lm_weight=item, out=tmp_path / str(item)) for item in (0, 1)]
    plain, added = (read_run_metrics(item)["train"]["first_loss"] for item in runs)
    assert added == pytest.approx(plain, abs=1e-4)
    assert ["prompt_nll" in item.read_lines("log.jsonl")[0] for item in runs] == [False, True]


def test_the_added_term_is_refused_where_it_would_do_nothing():
    with pytest.raises(InputError, match="no effect on sonnets"):
        SonnetOptions.create(lm_weight=1)
    with pytest.raises(InputError, match="no effect on a frozen model"):
        SentimentOptions.create(lm_weight=1, fine_tune_mode="last-linear-layer")
    report = SentimentOptions.create(preset="report")
    assert (report.lm_weight, report.lowest_lr_share) == (0, 1)
