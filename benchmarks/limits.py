"""Start-up, packing and the cost of a preference step: `python -m benchmarks.limits`."""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from array import array
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import tyro

from benchmarks.worker import get_peak_gibibytes
from benchmarks.workloads import create_random_items
from data.read_log import ReadLog
from data.sources import SONNETS
from gpt2.fast.runtime import GPU_INFERENCE_FACTOR
from gpt2.packing import pack
from tasks.batches import Example, split_for_scoring
from tasks.classification.pairs import training_pairs
from tasks.commands import command
from tasks.options import ParaphraseOptions, SentimentOptions
from tasks.paraphrase import Paraphrase
from tasks.runs.run import Run
from tasks.sentiment import Sentiment
from tasks.trainer import Trainer

ROOT = Path(__file__).parent.parent
CHUNK_ROWS = 10_000
WARM_UP_STEPS = 2
TIMED_STEPS = 5


def write_table(path: Path, header: str, row_count: int, word_count: int, class_count: int) -> Path:
    """Write a CSV file of random texts of `word_count` words, with the label in the last column."""
    random = np.random.default_rng(0)
    text_count = header.count(",")
    words = sorted({word for word in SONNETS["train"].read_text("utf-8").split() if word.isalpha()})
    vocabulary = np.array([word.lower() for word in words if len(word) < 6], dtype=object)
    with path.open("w", encoding="utf-8") as file:
        print(header, file=file)
        for start in range(0, row_count, CHUNK_ROWS):
            count = min(CHUNK_ROWS, row_count - start)
            rows = vocabulary[
                random.integers(len(vocabulary), size=(count, text_count, word_count))
            ]
            labels = random.integers(class_count, size=count)
            for row, label in zip(rows.tolist(), labels, strict=True):
                print(*map(" ".join, row), label, sep=",", file=file)
    return path


def run_until_first_step(train_path: Path, model: str) -> float:
    """Run the paraphrase task up to its first step, and return the peak memory in GiB."""
    options = ParaphraseOptions(train=train_path, model=model, out=train_path.with_suffix(""))
    with (
        patch.object(Trainer, "step", side_effect=InterruptedError),
        contextlib.suppress(InterruptedError),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        Paraphrase(options).run()
    return get_peak_gibibytes("cpu")


def time_start_up(pair_count: int, model: str, directory: Path) -> None:
    path = directory / f"{pair_count}.csv"
    write_table(path, "question1,question2,label", pair_count, word_count=11, class_count=2)
    start = time.perf_counter()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        peak = pool.submit(run_until_first_step, path, model).result()
        seconds = time.perf_counter() - start
    print(f"start-up on {pair_count:,} pairs: {seconds:.1f} s, {peak:.1f} GiB")


def time_preference_steps(model: str, directory: Path) -> None:
    """Five ordered classes have the most pairs. The losses alternate on the same texts."""
    path = write_table(directory / "reviews.csv", "text,label", 64, word_count=20, class_count=5)
    trainers = {}
    for loss in ("ce", "dpo", "tpo", "dpo-d"):
        options = SentimentOptions(
            train=path, dev=path, model=model, loss=loss, dropout=0, out=directory / loss
        )
        task = Sentiment(options)
        run = Run(options, {}, ReadLog(), {})
        with contextlib.redirect_stdout(io.StringIO()):
            run.start()
            classifier = task.build_classifier(run.load_model(model, decodes=False), run)
            (examples,) = task.encode_training(classifier, *training_pairs(task.data), run)
            run.add_reference_scores(examples, classifier.scorer, "0")
        trainers[loss] = Trainer(classifier.scorer, options), examples[: options.batch_size]

    seconds: dict[str, list[float]] = {loss: [] for loss in trainers}
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        for loss, (trainer, batch) in trainers.items():
            start = time.perf_counter()
            trainer.step(batch, 1e-5)["gradient_norm"].item()
            seconds[loss].append(time.perf_counter() - start)
    medians = {loss: median(times[WARM_UP_STEPS:]) for loss, times in seconds.items()}
    for loss, value in medians.items():
        print(f"a {loss} step: {value / medians['ce']:.3f} of cross-entropy's")


def time_packing() -> None:
    """Time the host's part of prediction, with micro-batches and rows as a GPU gets them."""
    items = create_random_items("qqp", 20_000, np.random.default_rng(0))
    examples = [Example(array("i", item.prompt), [(0,), (1,)]) for item in items]
    start = time.perf_counter()
    sizes = np.array([example.size for example in examples])
    token_budget = GPU_INFERENCE_FACTOR * ParaphraseOptions.token_budget
    for indices in split_for_scoring(examples, sizes, token_budget):
        pack([examples[index].prompt for index in indices], rounded=True)
    microseconds = 1e6 * (time.perf_counter() - start) / len(examples)
    print(f"sorting and packing for prediction: {microseconds:.1f} µs an example")


def measure_limits(pairs: tuple[int, ...] = (400_000, 4_000_000), model: str = "gpt2") -> None:
    """Measure the costs that must stay small.

    Args:
        pairs: The sizes of the random training files.
        model: A hub name or a directory.
    """
    for option in ("--help", "--loss=unknown"):
        start = time.perf_counter()
        subprocess.run([sys.executable, ROOT / "train_sonnet.py", option], capture_output=True)
        print(f"{option}: {time.perf_counter() - start:.2f} s")
    time_packing()
    with tempfile.TemporaryDirectory() as directory:
        for pair_count in pairs:
            time_start_up(pair_count, model, Path(directory))
        time_preference_steps(model, Path(directory))


if __name__ == "__main__":
    command(lambda: tyro.cli(measure_limits))()
