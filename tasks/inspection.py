"""Attention plots, the logit lens, head ablations and per-token rewards."""

import html
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure

from data import InputError
from data.labelled import LABEL_NAMES
from data.tables import Column
from gpt2 import GPT2, Tokenizer
from gpt2.activations import logit_lens, record, without_head
from gpt2.text import token_logps
from tasks.classification.classifier import ClassifierConfig
from tasks.classification.data import is_scored
from tasks.generation.report import compute_token_log_ratios, get_token_color
from tasks.predictor import ClassPredictor, load_run

MAX_PLOT_TOKENS = 48  # more would be unreadable
HEADS_PER_ROW = 4


def decode_tokens(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Return the text of each token, with control characters such as newlines escaped."""
    return [repr(tokenizer.decode([token_id]))[1:-1] for token_id in ids]


def encode_for_plot(tokenizer: Tokenizer, text: str) -> list[int]:
    ids = tokenizer.encode(text)
    if not 0 < len(ids) <= MAX_PLOT_TOKENS:
        raise InputError(f"a plot takes 1 to {MAX_PLOT_TOKENS} tokens, but the text has {len(ids)}")
    return ids


def attention_maps(model: GPT2, tokenizer: Tokenizer, text: str, layer: int) -> Figure:
    """Plot the attention weights of each head of `layer`. Rows are queries, and columns keys."""
    ids = encode_for_plot(tokenizer, text)
    name = f"blocks.{layer}.attention.weights"
    weights = record(model, ids, name).get(name)  # (1, H, T, T)
    if weights is None:
        raise InputError(
            f"the attention weights of layer {layer} are not available: they are read where "
            "`attention` in gpt2/model.py passes them to its dropout module, and a fused function "
            "such as scaled_dot_product_attention never does"
        )
    row_count = math.ceil(model.config.heads / HEADS_PER_ROW)
    panel_inches = 1 + 0.14 * len(ids)
    size = HEADS_PER_ROW * panel_inches + 1.5, row_count * panel_inches + 1
    figure = Figure(figsize=size, layout="constrained")
    labels = decode_tokens(tokenizer, ids)
    for head, head_weights in enumerate(weights[0].float().cpu().numpy()):
        axes = figure.add_subplot(row_count, HEADS_PER_ROW, head + 1)
        image = axes.imshow(head_weights, vmin=0, vmax=1, cmap="Blues")
        axes.set_title(f"layer {layer}, head {head}", fontsize=9)
        axes.set_xticks(range(len(ids)), labels, rotation=90, fontsize=7, parse_math=False)
        axes.set_yticks(range(len(ids)), labels, fontsize=7, parse_math=False)
    figure.colorbar(image, ax=figure.axes, shrink=0.5, label="attention from row to column")
    return figure


def lens_picture(model: GPT2, tokenizer: Tokenizer, text: str) -> Figure:
    """Plot each layer's most likely next token after each token of `text`."""
    ids = encode_for_plot(tokenizer, text)
    distributions = logit_lens(model, ids)[..., : len(tokenizer)].cpu()  # (layers, T, vocabulary)
    probabilities, top_ids = distributions.max(dim=-1)  # each (layers, T)
    figure = Figure(figsize=(2 + 0.8 * len(ids), 1.2 + 0.28 * len(top_ids)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        probabilities.numpy(), vmin=0, vmax=1, cmap="Blues", origin="lower", aspect="auto"
    )
    for layer, layer_ids in enumerate(top_ids.tolist()):
        for index, token in enumerate(decode_tokens(tokenizer, layer_ids)):
            color = "white" if probabilities[layer, index] > 0.6 else "black"
            axes.text(
                index, layer, token, ha="center", va="center", size=8, c=color, parse_math=False
            )
    axes.set_xticks(range(len(ids)), decode_tokens(tokenizer, ids), parse_math=False)
    axes.set(yticks=range(len(top_ids)), ylabel="after block", xlabel="the text")
    figure.colorbar(image, label="probability of the top token")
    return figure


class AblationMetric(NamedTuple):
    name: str
    model: GPT2
    compute: Callable[[], float]  # runs `model` again at each call


def load_ablation_metric(
    model_name: str, texts: Sequence[str], file: Path | None
) -> AblationMetric:
    """Load a model, with the metric that suits it and the input: `texts`, or a labelled `file`."""
    if ClassifierConfig.read_from_model(model_name) is None:
        if len(texts) != 1:
            raise InputError(
                f"{model_name} is a language model, so it takes one quoted text, got {len(texts)}"
            )
        model = GPT2.from_pretrained(model_name)
        tokenizer = Tokenizer.from_pretrained(model_name)
        ids = tokenizer.encode(texts[0])

        def compute_mean_logp() -> float:
            return token_logps(model, [tokenizer.end_of_text], ids).mean().item()

        return AblationMetric("log-probability per token", model, compute_mean_logp)

    predictor = load_run(model_name)
    assert isinstance(predictor, ClassPredictor)
    model = predictor.classifier.scorer.model
    if file is None:
        probabilities = predictor(*texts)
        label = max(probabilities, key=lambda label: probabilities[label])
        return AblationMetric(f"probability of {label!r}", model, lambda: predictor(*texts)[label])

    labels = predictor.classifier.description.labels
    records = predictor.read_records(file, label_column=Column(LABEL_NAMES))
    records = list(filter(is_scored, records))
    if not records:
        raise InputError(f"{file}: no row has one of the labels {', '.join(labels.names)}")

    def compute_accuracy() -> float:
        logps = predictor.classifier.predict([example.texts for example in records])
        return fmean(
            predicted == labels.index(example.label)
            for predicted, example in zip(logps.argmax(dim=1).tolist(), records, strict=True)
        )

    return AblationMetric(f"accuracy on {len(records):,} examples", model, compute_accuracy)


def head_effects(model: GPT2, layer: int, compute_score: Callable[[], float]) -> list[float]:
    """Return `compute_score()` with each head of `layer` ablated in turn."""
    scores = []
    for head in range(model.config.heads):
        with without_head(model, layer, head):
            scores.append(compute_score())
    return scores


def token_rewards(
    model: GPT2, reference: GPT2, tokenizer: Tokenizer, prompt: str, answer: str, beta: float
) -> list[tuple[str, float]]:
    """Return each token of `answer` with β·log(π / π_reference). The sum is DPO's reward."""
    answer_ids = tokenizer.encode_answer(answer)
    ratios = compute_token_log_ratios(model, reference, tokenizer, prompt, answer_ids)
    return [(token, beta * ratio) for token, ratio in ratios]


def coloured(prompt: str, rewards: list[tuple[str, float]]) -> str:
    """Return an HTML page on which rewarded tokens are blue and penalised ones orange."""
    max_reward = max(abs(reward) for _, reward in rewards)
    spans = "".join(
        f'<span title="{reward:+.4f}" style="background: {get_token_color(reward, max_reward)}">'
        f"{html.escape(token)}</span>"
        for token, reward in rewards
    )
    return (
        '<!doctype html><meta charset="utf-8"><title>Rewards by token</title>'
        '<pre style="white-space: pre-wrap; font: 17px/1.6 serif">'
        f"{html.escape(prompt)}{spans}</pre>"
        f"<p>Reward {sum(reward for _, reward in rewards):+.4f}. Blue tokens became likelier and "
        f"orange ones less likely; the strongest colour is ±{max_reward:.4f}.</p>"
    )
