"""Apply a finished run, or any model, to a text, a question pair, an opening or a file.

python apply_run.py runs/sentiment-ce-1 "A warm and funny film."
python apply_run.py runs/paraphrase-ce-1 "How do I learn Go?" "How can I pick up Go?"
python apply_run.py runs/sonnet-ce-1 "The winter sun lies low upon the hill,"
python apply_run.py runs/sentiment-ce-1 --file reviews.csv
python apply_run.py gpt2 --interactive --temperature 0.7
"""

import json
import sys
from pathlib import Path
from typing import Literal

import tyro

from data import InputError
from tasks.commands import command, unescape_newlines


def apply_run(
    run: str,
    texts: tuple[str, ...] = (),
    /,
    file: Path | None = None,
    interactive: bool = False,
    text_column: str | None = None,
    text_columns: tuple[str, str] | None = None,
    prompt_column: str | None = None,
    encoding: str | None = None,
    device: str = "auto",
    seed: int | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram: int | None = None,
    decoding: Literal["form", "plain"] | None = None,
    candidates: int | None = None,
) -> None:
    """Print class probabilities, a poem or an answer. Decoding is the run's own unless set.

    Args:
        run: A run's directory, a Hugging Face directory or a hub name.
        texts: One text, or the two questions of a pair.
        file: A file of inputs instead. One JSON line is printed for each.
        interactive: Read inputs from the keyboard instead, until an empty line.
        text_column: The file's column of texts, by name or by number from 1.
        text_columns: The file's two columns of a pair of texts, by name or by number from 1.
        prompt_column: The file's column of prompts, by name or by number from 1.
        encoding: The file's encoding, such as cp1251.
        device: auto, cuda, cuda:N, mps or cpu.
        seed: The sampling seed.
        max_new_tokens: The maximum length of an answer, in tokens.
        temperature: Sampling temperature; 0 is greedy decoding.
        top_k: Sample among this many likeliest tokens; 0 is all.
        top_p: Sample among the likeliest tokens that make up this much probability.
        repetition_penalty: A token already in the text becomes this many times less likely.
        no_repeat_ngram: No n-gram of this many tokens occurs twice.
        decoding: For sonnets: the search for form, or plain sampling.
        candidates: For sonnets: the beam size of the search.
    """
    if bool(texts) + bool(file) + interactive != 1:
        raise InputError("give one of a text, --file and --interactive")
    columns = [name for name in (text_column, *(text_columns or ()), prompt_column) if name]
    if not file and (columns or encoding):
        raise InputError("a column or --encoding has no effect without --file")
    from tasks.predictor import TextPredictor, load_run  # slow to import

    predictor = load_run(
        run,
        device,
        seed,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        no_repeat_ngram=no_repeat_ngram,
        decoding=decoding,
        candidates=candidates,
    )

    def print_prediction(*texts: str) -> None:
        if isinstance(predictor, TextPredictor):
            print(predictor(*map(unescape_newlines, texts)))
        else:
            probabilities = predictor(*texts)
            for label in sorted(probabilities, key=lambda label: -probabilities[label]):
                print(f"{probabilities[label]:.4f}  {label}")

    if file:
        for row in predictor.apply_to_file(file, columns, encoding):
            print(json.dumps(row))
    elif texts:
        print_prediction(*texts)
    while interactive:
        typed_texts = read_input_lines(predictor.text_count)
        if not typed_texts:
            break
        try:
            print_prediction(*typed_texts)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)


def read_input_lines(count: int) -> list[str]:
    """Return `count` lines from the keyboard, or [] after an empty line, Ctrl-C or Ctrl-D."""
    lines = []
    for _ in range(count):
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            print()
            return []
        if not line.strip():
            return []
        lines.append(line)
    return lines


@command
def main() -> None:
    tyro.cli(apply_run)


if __name__ == "__main__":
    main()
