"""`--phrases` adds the phrases of the training sentences in use, and no held-out sentence."""

import pytest
from helpers import read_run_metrics, write_rows

from data import InputError
from data.labelled import Record
from data.read_log import ReadLog
from tasks.classification.phrases import read_training_phrases


def create_tree(first_word, adjective):
    """Return a sentence with label 3 that contains the phrase `a very ... film`, with label 4."""
    return f"(3 (2 {first_word}) (4 (2 a) (2 very) (4 {adjective}) (2 film)))"


def write_trees(directory, trees):
    path = directory / "sst-train-trees.txt"
    path.write_text("\n".join(trees), encoding="utf-8")
    return path


def read_phrase_labels(path, training_texts, held_out_texts):
    training = [Record(id="", texts=(text,), label="3") for text in training_texts]
    held_out = [Record(id="", texts=(text,), label="3") for text in held_out_texts]
    phrases = read_training_phrases(path, training, held_out, ReadLog())
    return [(*record.texts, record.label) for record in phrases]


@pytest.mark.parametrize("direction", [1, -1])
def test_shared_phrase_is_used_whichever_sentence_comes_first(tmp_path, direction):
    trees = [create_tree("Not", "good"), create_tree("Truly", "good"), create_tree("Not", "bad")]
    path = write_trees(tmp_path, trees[::direction])
    held_out = ["Not a very good film", "Not a very bad film"]
    actual = read_phrase_labels(path, ["Truly a very good film"], held_out)
    assert actual == [("a very good film", "4")]


def test_phrase_that_equals_a_held_out_or_training_sentence_is_excluded(tmp_path):
    adjectives = ["good", "fine", "nice"]
    path = write_trees(tmp_path, [create_tree("Truly", adjective) for adjective in adjectives])
    training = [f"Truly a very {adjective} film" for adjective in adjectives]
    actual = read_phrase_labels(path, [*training, "a very fine film"], ["A very nice film"])
    assert actual == [("a very good film", "4")]


def test_trees_without_a_training_sentence_are_refused(tmp_path):
    path = write_trees(tmp_path, [create_tree("Truly", "good")])
    with pytest.raises(InputError, match="no phrase of any of the training sentences"):
        read_phrase_labels(path, ["Another sentence"], [])


@pytest.mark.parametrize("limit", [None, 5])
def test_run_trains_on_the_phrases_of_its_training_sentences(create_task, tmp_path, limit):
    adjectives = [f"good{index}" for index in range(30)]
    write_trees(tmp_path, [create_tree("Truly", adjective) for adjective in adjectives])
    rows = [
        f"{index}\tTruly a very {adjective} film\t{index % 5}\n"
        for index, adjective in enumerate(adjectives)
    ]
    training_file = tmp_path / "ids-sst-train.csv"  # without a dev file, dev is split off this
    training_file.write_text("id\tsentence\tsentiment\n" + "".join(rows), encoding="utf-8")
    test_file = write_rows(tmp_path / "test.jsonl", [{"sentence": "Unseen"}])
    task = create_task("sentiment", data_dir=tmp_path, test=test_file, phrases=True, limit=limit)

    texts = [record.texts[0] for record in task.data.training]
    sentences = [text for text in texts if text.startswith("Truly ")]
    assert len(sentences) == (limit or len(rows) - len(task.data.splits["dev"])) < len(rows)
    expected_phrases = [sentence.removeprefix("Truly ") for sentence in sentences]
    assert sorted(texts) == sorted(sentences + expected_phrases)

    directory = task.run()
    assert read_run_metrics(directory)["train"]["examples"] == len(texts)
    assert "phrases" in directory.read_config()["data"]
