"""The poems of a sonnet run: where they come from, and what must not see them."""

import shutil

import pytest
from helpers import read_run_metrics, write_rows

from data import InputError
from data.poems import read_poems, split_verse_lines
from data.sources import SONNETS
from tasks.sonnet.verse.pronunciation import count_syllables

POEMS = read_poems(SONNETS["train"])


def test_true_dev_endings_reach_neither_training_nor_decoding(
    run, tiny_sonnet_model_path, sonnet_data_directory, tmp_path
):
    edited_data = shutil.copytree(sonnet_data_directory, tmp_path / "edited")
    dev_path = edited_data / "TRUE_sonnets_held_out_dev.txt"
    edited_poems = [poem.opening + POEMS[50].ending for poem in read_poems(dev_path)]
    dev_path.write_text("\n\n".join(edited_poems), encoding="utf-8")
    settings = {"model": tiny_sonnet_model_path, "decoding": "form", "candidates": 2}
    original = run(
        "sonnet", data_dir=sonnet_data_directory, out=tmp_path / "original-run", **settings
    )
    edited = run("sonnet", data_dir=edited_data, out=tmp_path / "edited-run", **settings)

    predictions = original.read_lines("predictions/dev.jsonl")
    for expected, actual in zip(
        predictions, edited.read_lines("predictions/dev.jsonl"), strict=True
    ):
        assert actual.pop("chrf") != expected.pop("chrf")
        assert actual == expected
    for row in predictions:  # where the search fails it writes "...", which has no syllables
        generated_lines = split_verse_lines(row["prediction"])[3:]
        assert [0 < count_syllables(line) <= 11 for line in generated_lines] == [True] * 11

    dev = read_run_metrics(original)["dev"]
    assert dev["chrf"] != read_run_metrics(edited)["dev"]["chrf"]
    assert dev["fourteen_lines"] == 1
    assert {"chrf_continuation", "length_ratio", "nll", "chrf_no_model", "plain_sampling"} <= {*dev}


def test_dev_file_of_openings_is_refused(create_task, sonnet_data_directory):
    with pytest.raises(InputError, match="line 1: a poem needs more"):
        create_task("sonnet", dev=sonnet_data_directory / "sonnets_held_out.txt")


def test_text_column_names_the_poems_in_both_stages(
    run, create_task, tiny_sonnet_model_path, tmp_path
):
    texts = [poem.text for poem in POEMS[:3]]
    path = write_rows(tmp_path / "poems.jsonl", [{"body": text, "by": "W"} for text in texts])
    directory = run("sonnet", train=path, dev=path, text_column="body", loss="dpo")
    assert [row["poem"] for row in directory.read_lines("poems.jsonl")] == texts
    assert [row["poem"] for row in directory.read_lines("cross-entropy/poems.jsonl")] == texts
    with pytest.raises(InputError, match="--text-column has no effect"):
        create_task("sonnet", text_column="body")
