"""Look inside a model or a finished run.

python look_inside.py attention "The cat sat on the mat, and the cat" --layer 5
python look_inside.py lens "The Eiffel Tower is in the city of"
python look_inside.py heads "A warm and funny film." --model runs/sentiment-ce-1 --layer 11
python look_inside.py rewards runs/sonnet-dpo-1 "Shall I compare thee" " to a summer's day?"
"""

import json
from pathlib import Path

import tyro

from data import InputError
from gpt2 import GPT2, Tokenizer
from tasks import inspection
from tasks.commands import IMAGE_SUFFIXES, command, unescape_newlines, validate_new_output_path
from tasks.generation.generator import load_prompt_format
from tasks.runs.directory import RunDirectory
from tasks.runs.locking import FIRST_STAGE_DIRECTORY
from tasks.runs.settings import RunSettings


def write_attention_plot(
    text: str, /, model: str = "gpt2", layer: int = 0, out: Path = Path("attention.png")
) -> None:
    """Plot the attention weights of every head of one layer."""
    validate_new_output_path(out, IMAGE_SUFFIXES)
    gpt2 = GPT2.from_pretrained(model)
    tokenizer = Tokenizer.from_pretrained(model)
    inspection.attention_maps(gpt2, tokenizer, unescape_newlines(text), layer).savefig(out)
    print(f"Wrote {out}.")


def write_lens_plot(text: str, /, model: str = "gpt2", out: Path = Path("lens.png")) -> None:
    """Plot each layer's most likely next token (the logit lens)."""
    validate_new_output_path(out, IMAGE_SUFFIXES)
    gpt2 = GPT2.from_pretrained(model)
    tokenizer = Tokenizer.from_pretrained(model)
    inspection.lens_picture(gpt2, tokenizer, unescape_newlines(text)).savefig(out)
    print(f"Wrote {out}.")


def print_head_ablations(
    texts: tuple[str, ...] = (), /, model: str = "gpt2", layer: int = 0, file: Path | None = None
) -> None:
    """Ablate each head of a layer, and print the change in the score.

    Args:
        texts: One text, or the two questions of a pair.
        model: A language model, or a classifier's run.
        layer: The index of the layer whose heads are ablated.
        file: Labelled examples instead, on which a classifier's accuracy is measured.
    """
    if bool(texts) == bool(file):
        raise InputError("give either a text or --file")
    metric = inspection.load_ablation_metric(model, texts, file)
    ablated_scores = inspection.head_effects(metric.model, layer, metric.compute)
    baseline = metric.compute()
    print(f"{metric.name}: {baseline:.4f}")
    for head, score in enumerate(ablated_scores):
        print(f"without head {layer}.{head:<2}  {score:.4f}  {score - baseline:+.4f}")


def write_token_rewards(
    run: Path, prompt: str, answer: str, /, out: Path = Path("rewards.html")
) -> None:
    """Colour an answer's tokens by how much likelier a sonnet or text run made them."""
    validate_new_output_path(out, (".html",))
    config = RunDirectory(run).read_config()
    if config["task"] not in ("sonnet", "text"):
        raise InputError(f"{run}: a classifier's answer has no tokens; use a sonnet or text run")
    if config["settings"].get("from_scratch"):
        raise InputError(f"{run}: it started from random weights, so it has no reference model")
    settings = config["settings"]
    reference_name = (
        run / FIRST_STAGE_DIRECTORY if (run / FIRST_STAGE_DIRECTORY).exists() else settings["model"]
    )
    config_overrides = RunSettings(set=settings["set"]).get_model_settings()
    reference = GPT2.from_pretrained(reference_name, check=False, **config_overrides)
    policy = GPT2.from_pretrained(run)
    tokenizer = Tokenizer.from_pretrained(run)

    prompt = unescape_newlines(prompt)
    answer = unescape_newlines(answer)
    prompt_format = load_prompt_format(run)
    if prompt_format:
        prompt = prompt_format.apply(prompt)
    beta = settings["beta"] or 1.0
    rewards = inspection.token_rewards(policy, reference, tokenizer, prompt, answer, beta)
    out.write_text(inspection.coloured(prompt, rewards), encoding="utf-8", errors="replace")
    for token, reward in rewards:
        print(f"{reward:+.4f}  {json.dumps(token)}")
    print(f"Wrote {out}.")


@command
def main() -> None:
    tyro.extras.subcommand_cli_from_dict(
        {
            "attention": write_attention_plot,
            "lens": write_lens_plot,
            "heads": print_head_ablations,
            "rewards": write_token_rewards,
        }
    )


if __name__ == "__main__":
    main()
