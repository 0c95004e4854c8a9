"""Runs on plain text."""

import math

import pytest
from helpers import read_run_metrics, write_rows

from data import InputError
from data.read_log import ReadLog
from gpt2 import GPT2
from tasks.errors import RunError
from tasks.text.overlap import log_ngram_overlap


@pytest.fixture
def book(sonnet_data_directory):
    return sonnet_data_directory / "sonnets.txt"


def get_predicted_ids(task):
    return [token for example in task.training for token in example.answers[0]]


def test_every_token_is_predicted_once(create_task, tokenizer, tmp_path):
    path = tmp_path / "book.txt"
    path.write_text("My love is fair.<|endoftext|>" * 20, encoding="utf-8")
    task = create_task("text", train=path, dev=path, sequence_length=7)
    ids = tokenizer.encode_answer("My love is fair.") * 20
    assert get_predicted_ids(task) == ids[1:]
    assert [example.prompt[0] for example in task.training] == ids[:-1:7]


@pytest.mark.parametrize(("column", "settings"), [("text", {}), ("body", {"text_column": "body"})])
def test_text_column_is_a_corpus(create_task, tokenizer, tmp_path, column, settings):
    path = write_rows(tmp_path / "corpus.jsonl", [{column: "My love."}, {column: "Thy eyes."}])
    task = create_task("text", train=path, dev=path, **settings)
    expected = tokenizer.encode_answer("My love.") + tokenizer.encode_answer("Thy eyes.")
    assert get_predicted_ids(task) == expected[1:]


def test_gutenberg_header_and_licence_are_left_out(create_task, tokenizer, tmp_path):
    path = tmp_path / "book.txt"
    marker = "*** {} OF THE PROJECT GUTENBERG EBOOK POEMS ***"
    parts = ["Header", marker.format("START"), "My love. " * 20, marker.format("END")]
    path.write_text("\n".join([*parts, "Licence. " * 20]), encoding="utf-8")
    task = create_task("text", train=path)
    dev_ids = task.held_out["dev"][0].answers[0]
    text = tokenizer.decode_answer(get_predicted_ids(task) + dev_ids)
    assert "love" in tokenizer.decode(dev_ids)
    assert not any(word in text for word in ("eader", "BOOK", "Licence"))


def test_overlap_counts_shared_ngrams_at_any_offset():
    read_log = ReadLog()
    log_ngram_overlap(list(range(100)), list(range(81, 106)), "dev", read_log)
    assert read_log.lines == [
        "4 of the 10 dev sequences of 16 tokens are also in the training data."
    ]


def test_overlap_is_reported_only_if_there_is_any(create_task, book):
    assert "also in the training" in "\n".join(
        create_task("text", train=book, dev=book).read_log.lines
    )
    assert "also in the training" not in "\n".join(create_task("text", train=book).read_log.lines)


def test_model_from_scratch_starts_uniform_and_learns(run, book):
    sizes = ("width=16", "layers=1", "context=32")
    directory = run("text", train=book, from_scratch=True, set=sizes, epochs=5, lr=1e-2)
    dev = read_run_metrics(directory)["dev"]
    assert dev["start_nll"] == pytest.approx(math.log(1201), abs=0.05)
    assert dev["perplexity"] == pytest.approx(math.exp(dev["nll"]))
    assert dev["nll"] < 6.8
    assert GPT2.from_pretrained(directory.path).config.width == 16


def test_sizes_from_scratch_are_independent_of_the_tokenizers_model(run, book):
    sizes = ("width=18", "heads=3", "layers=1", "context=8")  # the tiny model has 4 heads
    directory = run("text", train=book, from_scratch=True, set=sizes, limit=8)
    config = GPT2.from_pretrained(directory.path).config
    assert (config.width, config.heads, config.context) == (18, 3, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"set": ("vocabulary=1000",)}, "vocabulary=1000: expected at least 1201"),
        ({"set": ("context=1",)}, "context=1: expected at least 8"),
        ({"set": ("context=8",), "prompt": "My love " * 8}, "--prompt has .* tokens"),
    ],
)
def test_impossible_sizes_are_refused_before_training(run, book, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run("text", train=book, from_scratch=True, **settings)
    assert not (tmp_path / "run").exists()


def test_diverged_run_with_finite_nll_finishes_without_perplexity(run, book, capsys):
    dev = read_run_metrics(run("text", train=book, lr=3e4))["dev"]
    assert dev["nll"] > 1000
    assert "perplexity" not in dev
    assert "Use a lower --lr" in capsys.readouterr().out


def test_diverged_run_with_infinite_nll_stops_with_advice(run, book):
    with pytest.raises(RunError, match="--lr"):
        run("text", train=book, lr=1e30)
