"""The work that both sides do, as token ids: real data, or made-up tokens of the real lengths."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.job import Batch, Job
from data import InputError
from data.labelled import LABEL_NAMES, read_training
from data.poems import read_poems
from data.read_log import ReadLog
from data.sources import SOURCES
from data.tables import Column
from gpt2 import Runtime, Tokenizer, pretrained
from tasks.options import ClassifierOptions, ParaphraseOptions, SentimentOptions
from tasks.paraphrase import get_question_columns
from tasks.prompts import Template
from tasks.sentiment import get_review_columns

NO, YES = 645, 3763
RANDOM = {"random": {}, "random-medium": {"n_embd": 1024, "n_layer": 24, "n_head": 16}}
GROUPED_BATCHES = 50  # transformers' length grouping sorts this many at a time
GPU_SAMPLING_BATCHES = 5


class Work(NamedTuple):
    kind: Literal["ce", "dpo", "sample", "predict"]
    data: str
    batch_size: int
    cpu_batches: int  # a GPU runs more
    unit: str
    dropout: float = 0.0
    lm_weight: float = 0.0
    new_tokens: int = 128  # of each sample
    samples: int = 1  # of each prompt


def create_recipe_work(data: str, cpu_batches: int, options: ClassifierOptions) -> Work:
    """The step that a command takes by default."""
    settings = options.dropout, options.lm_weight
    return Work("ce", data, options.batch_size, cpu_batches, "examples", *settings)


WORKS = {
    "sst": Work("ce", "sst", 32, 5, "examples", dropout=0.1),
    "cfimdb": Work("ce", "cfimdb", 8, 3, "examples", dropout=0.1),
    "qqp": Work("ce", "qqp", 32, 4, "examples", dropout=0.1),
    "sst-recipe": create_recipe_work("sst", 4, SentimentOptions()),
    "cfimdb-recipe": create_recipe_work("cfimdb", 1, SentimentOptions(dataset="cfimdb")),
    "qqp-recipe": create_recipe_work("qqp", 1, ParaphraseOptions()),
    "qqp-dpo": Work("dpo", "qqp", 16, 3, "pairs"),
    "sonnet-dpo": Work("dpo", "sonnets", 4, 2, "pairs"),
    "12-poems": Work("sample", "sonnets", 12, 1, "tokens"),
    "1-poem": Work("sample", "sonnets", 1, 1, "tokens"),
    "steering": Work("sample", "sst", 16, 1, "tokens", new_tokens=20, samples=8),
    "predict": Work("predict", "qqp", 32, 10, "examples"),
}


def check_work_names(works: Sequence[str]) -> None:
    if unknown := set(works) - set(WORKS):
        raise InputError(f"--works {unknown.pop()}: choose from {', '.join(WORKS)}")


class Item(NamedTuple):
    prompt: list[int]
    label: int
    answers: list[list[int]]  # chosen and rejected


class Lengths(NamedTuple):
    """Of a data set's prompts, templates included."""

    mean: int
    spread: float  # the standard deviation of the logarithm
    longest: int
    shared: int  # tokens that open every prompt


LENGTHS = {
    "sst": Lengths(29, 0.37, 84, 2),
    "cfimdb": Lengths(205, 0.45, 500, 2),
    "qqp": Lengths(43, 0.28, 330, 2),
    "sonnets": Lengths(33, 0.1, 50, 0),
}
CLASSES = {"sst": 5, "cfimdb": 2, "qqp": 2}


def create_random_items(data: str, count: int, random: np.random.Generator) -> list[Item]:
    def draw_tokens(mean: int, spread: float, longest: int, shared: int = 0) -> list[int]:
        length = np.clip(mean * random.lognormal(-(spread**2) / 2, spread), shared + 1, longest)
        return [0] * shared + random.integers(50000, size=round(length) - shared).tolist()

    items = []
    for label in random.integers(CLASSES.get(data, 2), size=count).tolist():
        endings = [draw_tokens(121, 0.06, 192) for _ in range(2)]
        answers = endings if data == "sonnets" else get_yes_no_answers(label)
        items.append(Item(draw_tokens(*LENGTHS[data]), label, answers))
    return items


def get_yes_no_answers(label: int) -> list[list[int]]:
    return [[YES], [NO]] if label else [[NO], [YES]]


def read_real_items(
    data: str, count: int, random: np.random.Generator, directory: Path
) -> list[Item]:
    tokenizer, path = (
        Tokenizer.from_pretrained("gpt2"),
        SOURCES[data].find_in_directory(directory)["train"],
    )
    if data == "sonnets":  # another poem's ending stands in for a rejected sample
        poems = read_poems(path)
        return [
            Item(
                tokenizer.encode(poems[first].opening),
                0,
                [tokenizer.encode(poems[n].ending) for n in (first, first - 1)],
            )
            for first in np.resize(random.permutation(len(poems)), count)
        ]
    if data == "qqp":
        template, columns = Template(ParaphraseOptions.template), get_question_columns(None)
    else:
        template, columns = (
            Template(SentimentOptions.template, clean=True),
            get_review_columns(None),
        )
    records, _ = read_training(
        path, columns, Column.from_option(LABEL_NAMES, None, "--label-column"), ReadLog()
    )
    items = []
    for index in random.choice(len(records), count):
        texts, label = records[index].texts, int(float(records[index].label))
        prompt = list(template.encode(texts, tokenizer, 1024)[0])
        items.append(Item(prompt, label, get_yes_no_answers(label)))
    return items


def create_batches(work: Work, batch_count: int, directory: Path | None, seed: int) -> list[Batch]:
    """Batches as tightly grouped by length as the peers would get them from a whole data set."""
    random, count = np.random.default_rng(seed), GROUPED_BATCHES * work.batch_size
    items = (
        read_real_items(work.data, count, random, directory)
        if directory
        else create_random_items(work.data, count, random)
    )
    if work.kind != "sample":
        items.sort(key=lambda item: len(item.prompt) + max(map(len, item.answers)))
    spread_evenly = ((np.arange(batch_count) + 0.5) * GROUPED_BATCHES / batch_count).astype(int)
    batches = (
        items[index * work.batch_size : (index + 1) * work.batch_size] for index in spread_evenly
    )
    return [[(*item,) for item in batch for _ in range(work.samples)] for batch in batches][::-1]


def create_job(work: Work, model: str, runtime: Runtime, data_dir: Path | None, seed: int) -> Job:
    """Return our side's job for `work`, on the model in the directory `model`."""
    if runtime.device.type == "cpu":
        batch_count = work.cpu_batches
    elif work.kind == "sample":
        batch_count = GPU_SAMPLING_BATCHES
    else:
        batch_count = GROUPED_BATCHES
    return Job(
        work.kind,
        CLASSES.get(work.data, 0),
        create_batches(work, batch_count, data_dir, seed),
        work.new_tokens,
        model,
        str(runtime.device),
        runtime.precision,
        dropout=work.dropout,
        lm_weight=work.lm_weight,
    )


@contextmanager
def open_model_directory(model: str) -> Iterator[str]:
    """A directory that both sides can load."""
    with tempfile.TemporaryDirectory() as scratch:
        if model in RANDOM:
            import transformers  # slow to load, and it would count towards our start-up

            config = transformers.GPT2Config.from_dict(RANDOM[model])
            transformers.GPT2LMHeadModel(config).save_pretrained(scratch)
        yield scratch if model in RANDOM else str(pretrained.resolve_model_directory(model))
