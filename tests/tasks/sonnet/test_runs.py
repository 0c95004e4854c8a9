"""Sonnet runs: their pairs, their files, and applying them."""

import shutil

import pytest
import torch
from helpers import have_same_weights, read_run_metrics, write_rows

from data import InputError
from data.poems import read_poems
from data.preferences import Preference
from data.sources import SONNETS
from gpt2 import GPT2
from gpt2.text import token_logps
from tasks.generation.generator import is_sonnet_model
from tasks.predictor import load_run
from tasks.sonnet.ending_pairs import build_ranked_pairs


def test_ending_pairs_include_each_kind_of_tie():
    poem, other = read_poems(SONNETS["train"])[:2]
    short = "\n".join(poem.lines[3:12])
    bad = "la la la la la la"
    samples = [bad, short, other.ending]
    pairs = build_ranked_pairs(poem, samples, ["disagree"])
    assert pairs["clear"] == Preference(poem.opening, other.ending, bad, poem.ending)
    assert pairs["disagree"] == Preference(poem.opening, other.ending, short, poem.ending, tie=True)
    assert build_ranked_pairs(poem, samples, ["correct"]).keys() == {"clear"}
    for kind in ("correct", "closest"):
        tie = build_ranked_pairs(poem, [bad, other.ending, poem.ending], [kind])[kind]
        assert {tie.chosen, tie.rejected} == {other.ending, poem.ending}
    assert build_ranked_pairs(poem, [bad, bad, " "], ["closest"]) == {}


def test_rejected_ending_is_selected_to_balance_lengths():
    poem = read_poems(SONNETS["train"])[0]
    short = "\n".join(poem.lines[3:12])
    long = "la la la\n" * 99
    rejected = [
        build_ranked_pairs(poem, [short, poem.ending, long], [], surplus)["clear"].rejected
        for surplus in (0, -50, 50)
    ]
    assert rejected == [long, long, short]


@pytest.mark.parametrize("pairs", ["lines", "ranked"])
def test_pairs_come_from_training_poems_and_train_equally_when_read_back(
    run, tiny_sonnet_model_path, sonnet_data_directory, tmp_path, pairs
):
    settings = {
        "loss": "dpo-rk",
        "epochs": 2,
        "data_dir": sonnet_data_directory,
        "max_new_tokens": 24,
    }
    settings |= {"model": tiny_sonnet_model_path}
    sampled = run("sonnet", pairs=pairs, out=tmp_path / "sampled", **settings)
    training_texts = [poem.text for poem in read_poems(sonnet_data_directory / "sonnets.txt")]
    for row in sampled.read_lines("preferences.jsonl"):
        assert any(text.startswith(row["prompt"] + row["reference"]) for text in training_texts)
    assert (sampled.path / "cross-entropy" / "model").is_dir()

    settings |= {"preferences": sampled.path / "preferences.jsonl"}
    if pairs == "lines":
        with pytest.raises(InputError, match="add --pairs lines"):
            run("sonnet", **settings)
        settings |= {"pairs": "lines"}
    assert have_same_weights(sampled, run("sonnet", **settings))


def test_first_step_on_lines_equals_separate_forward_passes(
    run, tiny_sonnet_model_path, tokenizer, sonnet_data_directory
):
    model = GPT2.from_pretrained(tiny_sonnet_model_path)
    directory = run("sonnet", loss="tpo", limit=1, dropout=0.0, lm_weight=1.0)
    rows = directory.read_lines("preferences.jsonl")
    logged = directory.read_lines("log.jsonl")[0]

    def encode_line(line):
        return tokenizer.encode(line) if line.endswith("\n") else tokenizer.encode_answer(line)

    chosen_logps = [
        token_logps(model, tokenizer.encode(row["prompt"]), encode_line(row["chosen"])).sum()
        for row in rows
    ]
    assert len(rows) > 1
    assert logged["logps/chosen"] == pytest.approx(
        torch.stack(chosen_logps).mean().item(), abs=1e-3
    )

    poems = read_poems(sonnet_data_directory / "sonnets.txt")
    (poem,) = [poem for poem in poems if poem.text.startswith(rows[0]["prompt"])]
    ids = tokenizer.encode_answer(poem.text)
    expected_nll = -token_logps(model, ids[:1], ids[1:]).mean().item()
    assert logged["prompt_nll"] == pytest.approx(expected_nll, abs=1e-4)


def test_second_round_resamples_and_keeps_the_reference_model(run):
    directory = run("sonnet", loss="dpo", rounds=2, lr=1e-2, batch_size=6)
    first, second = (line for line in directory.read_lines("log.jsonl") if "loss" in line)
    assert first["rewards/chosen"] == pytest.approx(0, abs=1e-4)
    assert abs(second["rewards/chosen"]) > 0.01
    assert {row["round"] for row in directory.read_lines("preferences.jsonl")} == {1, 2}


def test_report_preset_prefers_true_endings_and_skips_the_first_stage(run):
    directory = run("sonnet", loss="dpo", preset="report")
    rows = directory.read_lines("preferences.jsonl")
    assert {row["chosen"] == row["reference"] for row in rows} == {True}
    assert not (directory.path / "cross-entropy").exists()


def test_own_pairs_on_a_sonnet_run_stay_a_sonnet_run(
    run, tokenizer, sonnet_data_directory, tmp_path
):
    first = run("sonnet", out=tmp_path / "first")
    row = {"prompt": "The sun lies low,\n", "chosen": "And all is still.\n", "rejected": "La la.\n"}
    path = write_rows(tmp_path / "judgements.jsonl", [row])
    settings = {"decoding": "plain", "samples": 2, "plain_samples": 1}
    second = run("sonnet", model=first.path, preferences=path, loss="dpo", **settings)
    assert is_sonnet_model(second.path)
    assert "chrf" in read_run_metrics(second)["dev"]
    assert second.read_lines("poems.jsonl") == first.read_lines("poems.jsonl")
    (trained,) = second.read_lines("preferences.jsonl")
    assert trained["chosen_ids"] == tokenizer.encode(row["chosen"])  # the poem does not end here


def test_applying_a_run_reproduces_its_poems(run, sonnet_data_directory, tmp_path):
    data_directory = shutil.copytree(sonnet_data_directory, tmp_path / "data")
    settings = {"seed": 5, "decoding": "form", "candidates": 2, "prompt": "My love is"}
    directory = run("sonnet", data_dir=data_directory, **settings)
    shutil.rmtree(data_directory)
    predict = load_run(directory.path, "cpu")
    expected_poem = (directory.path / "predictions/prompt.txt").read_text("utf-8")
    assert predict("My love is") + "\n" == expected_poem
    expected_rows = directory.read_lines("predictions/test.jsonl")
    assert predict.apply_to_file(sonnet_data_directory / "sonnets_held_out.txt") == expected_rows


def test_only_course_files_produce_a_submission(run, tmp_path):
    course = run("sonnet", epochs=0, out=tmp_path / "course")
    assert (course.path / "predictions/test-submission.txt").read_text("utf-8").startswith("--Gen")
    bundled = run("sonnet", epochs=0, test=SONNETS["test"])
    assert read_run_metrics(bundled)["test"]["examples"] == 11
    assert not list(bundled.path.glob("*/*submission*"))
