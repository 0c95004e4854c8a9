"""Runs on files of preferences, instructions and chats."""

import json
import shutil

import pytest
import torch
from helpers import have_same_weights, read_run_metrics, write_rows

from data import InputError
from gpt2 import Tokenizer
from tasks.generation.generator import load_prompt_format
from tasks.predictor import load_run

ROWS = [{"prompt": f"Q{n}:", "chosen": " sweet", "rejected": f" sour {n}"} for n in range(6)]


def create_chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    turns = zip(roles, texts, strict=False)
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def decode_training_answers(task):
    answers = [ids for example in task.training.examples for ids in example.answers]
    return [task.tokenizer.decode_answer(ids) for ids in answers]


@pytest.fixture
def pairs_file(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", ROWS)


def test_invalid_rows_are_dropped_and_counted(run, tmp_path, pairs_file, capsys):
    faults = [
        {"chosen": " "},
        {"chosen": None},
        {"rejected": "sweet"},
        {"chosen": "long " * 600},
        {"tie": True},
    ]
    path = write_rows(tmp_path / "faulty.jsonl", ROWS + [ROWS[0] | fault for fault in faults])
    directory = run("text", loss="dpo", preferences=path, dev=pairs_file)
    output = capsys.readouterr().out
    assert "Dropped 2 pairs with an empty" in output
    assert "Dropped 1 pairs with identical" in output
    assert "Dropped 1 pairs too long" in output
    assert "Dropped 1 pairs that are ties" in output
    assert "6 of the 6 dev examples are also in" in output
    assert read_run_metrics(directory)["train"]["clear_pairs"] == 6
    assert len(directory.read_lines("preferences.jsonl")) == 6


@pytest.mark.parametrize(
    ("loss", "cause"), [("tpo", "`reference` column"), ("dpo-d", "`tie` column")]
)
def test_loss_without_its_column_is_refused(create_task, pairs_file, loss, cause):
    with pytest.raises(InputError, match=cause):
        create_task("text", loss=loss, preferences=pairs_file)


def test_all_losses_share_one_dev_split_with_its_ties(create_task, tmp_path):
    rows = [ROWS[0] | {"prompt": f"Q{n}:", "tie": n % 3 > 0} for n in range(60)]
    path = write_rows(tmp_path / "ties.jsonl", rows)
    tasks = [create_task("text", loss=loss, preferences=path) for loss in ("dpo-rk", "dpo", "ce")]
    for task in tasks:
        assert (task.inputs, task.answers) == (tasks[0].inputs, tasks[0].answers)
        assert len(task.held_out["dev"]) == 6
        assert any(row.tie for (row,) in task.held_out["dev"])


def test_tie_loss_warns_if_no_tie_is_left_for_training(create_task, tmp_path):
    rows = [ROWS[0] | {"prompt": f"Q{n}:", "tie": n == 0} for n in range(30)]
    settings = {"loss": "dpo-rk", "preferences": write_rows(tmp_path / "ties.jsonl", rows)}
    assert "trains on no ties" in "\n".join(create_task("text", limit=1, **settings).read_log.lines)
    assert "trains on no ties" not in "\n".join(create_task("text", **settings).read_log.lines)


def test_sonnet_script_trains_other_text_like_text_script(run, tmp_path, pairs_file):
    settings = {"loss": "dpo", "preferences": pairs_file, "lr": 1e-3, "batch_size": 2}
    sonnet_run = run("sonnet", out=tmp_path / "sonnet", **settings)
    assert have_same_weights(sonnet_run, run("text", out=tmp_path / "text", **settings))


def test_every_assistant_turn_that_fits_is_trained(create_task, tmp_path, pairs_file):
    chats = [create_chat("Q1", "A1", "Q2", "A2"), create_chat("Q3", "A3", "Q4", "long " * 600)]
    task = create_task("text", train=write_rows(tmp_path / "chats.jsonl", chats), dev=pairs_file)
    assert decode_training_answers(task) == [" A1", " A2", " A3"]
    second_prompt = task.tokenizer.decode(task.training.examples[1].prompt)
    assert second_prompt == "User: Q1\n\nAssistant: A1\n\nUser: Q2\n\nAssistant:"
    assert "Dropped 1 examples too long for the model." in task.read_log.lines


def test_turns_of_a_chat_stay_on_one_side_of_the_dev_split(create_task, tmp_path):
    chats = [create_chat(f"Q{n}", f"{n}", "Again", f"{n}") for n in range(30)]
    task = create_task("text", train=write_rows(tmp_path / "chats.jsonl", chats))
    dev_answers = {row.chosen for (row,) in task.held_out["dev"]}
    assert len(dev_answers) == 3
    assert dev_answers.isdisjoint(decode_training_answers(task))
    assert len({row_id for row_id, _ in task.prompts["dev"]}) == 6


def test_instruction_run_learns_chat_format_and_starts_a_preference_run(
    run, tmp_path, pairs_file, capsys
):
    row = {"instruction": "Name a flower", "output": "My love"}
    path = write_rows(tmp_path / "sft.jsonl", [row])
    first = run("text", train=path, dev=path, epochs=15, lr=3e-2, dropout=0.0, out=tmp_path / "sft")
    assert read_run_metrics(first)["dev"]["nll"] < 1 < read_run_metrics(first)["dev"]["start_nll"]
    predict = load_run(first.path, "cpu", temperature=0)
    assert predict("Name a flower") == "User: Name a flower\n\nAssistant: My love"
    assert predict.apply_to_file(path) == [{"id": "0", "prediction": predict("Name a flower")}]

    second = run("text", model=first.path, loss="dpo", preferences=pairs_file)
    assert second.read_lines("preferences.jsonl")[0]["prompt"] == "User: Q0:\n\nAssistant:"
    assert "replaces it" not in capsys.readouterr().out
    with pytest.raises(InputError, match="needs a rejected answer"):
        run("text", train=path, loss="dpo", out=tmp_path / "refused")


def test_own_chat_template_is_kept_or_its_replacement_is_announced(
    run, tiny_model_path, tmp_path, pairs_file, sonnet_data_directory, capsys
):
    model = shutil.copytree(tiny_model_path, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages }}", encoding="utf-8")
    kept = run("text", model=model, preferences=pairs_file, out=tmp_path / "kept")
    assert Tokenizer.from_pretrained(kept.path).chat_template == "{{ messages }}"
    assert "replaces it" not in capsys.readouterr().out

    chats = write_rows(tmp_path / "chats.jsonl", [create_chat("Q", "A")])
    replaced = run("text", model=model, train=chats, dev=chats, out=tmp_path / "replaced")
    assert "has its own chat template. This run replaces it" in capsys.readouterr().out
    template = Tokenizer.from_pretrained(replaced.path).chat_template
    assert "Assistant:" in template

    plain = run("text", model=replaced.path, train=sonnet_data_directory / "sonnets.txt")
    assert Tokenizer.from_pretrained(plain.path).chat_template == template
    assert load_prompt_format(plain.path).chat


def test_only_the_answer_gets_a_loss(run, model, tokenizer, tmp_path):
    row = {"prompt": "Say it", "completion": "now<|endoftext|>"}
    path = write_rows(tmp_path / "one.jsonl", [row])
    directory = run("text", train=path, dev=path, dropout=0.0)
    prompt = tokenizer.encode("Say it")
    answer = tokenizer.encode_answer(" now")
    logits = model.logits(model(torch.tensor([prompt + answer])))[0, len(prompt) - 1 : -1]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(answer)).item()
    assert read_run_metrics(directory)["train"]["first_loss"] == pytest.approx(expected, abs=1e-4)
    assert read_run_metrics(directory)["dev"]["start_nll"] == pytest.approx(expected, abs=1e-4)


def test_test_file_of_prompts_is_predicted_without_training(run, model, tokenizer, tmp_path):
    rows = [{"id": "a", "prompt": "Q1:"}, {"id": "b", "prompt": ""}, {"id": "c", "prompt": "Z"}]
    directory = run("text", epochs=0, test=write_rows(tmp_path / "test.jsonl", rows), temperature=0)

    def complete_greedily(prompt):
        ids = tokenizer.encode(prompt)
        for _ in range(8):
            ids.append(model.logits(model(torch.tensor([ids])))[0, -1].argmax().item())
        return tokenizer.decode(ids)

    assert directory.read_lines("predictions/test.jsonl") == [
        {"id": "a", "prediction": complete_greedily("Q1:")},
        {"id": "b", "prediction": None},
        {"id": "c", "prediction": complete_greedily("Z")},
    ]
    assert "test" not in read_run_metrics(directory)


def test_invalid_test_row_does_not_drop_the_test_metrics(run, tmp_path, pairs_file):
    rows = [row | {"tie": "perhaps" if n == 2 else "no"} for n, row in enumerate(ROWS)]
    directory = run("text", preferences=pairs_file, test=write_rows(tmp_path / "test.jsonl", rows))
    assert read_run_metrics(directory)["test"]["examples"] == 5
    predictions = directory.read_lines("predictions/test.jsonl")
    assert ["nll" in row for row in predictions] == [True, True, False, True, True, True]


def test_config_identifies_the_answers_of_the_nll(run, tmp_path):
    configs = []
    for name, answer in (("first", " sweet"), ("same", " sweet"), ("other", " sour")):
        rows = [{"prompt": row["prompt"], "completion": answer} for row in ROWS]
        path = write_rows(tmp_path / f"{name}.jsonl", rows)
        configs.append(run("text", test=path, epochs=0, out=tmp_path / name).read_config())
    first, same, other = configs
    assert first["inputs_sha256"] == other["inputs_sha256"]
    assert first["answers_sha256"] == same["answers_sha256"] != other["answers_sha256"]


def test_report_shows_multibyte_characters(run, tmp_path):
    path = write_rows(tmp_path / "one.jsonl", [{"prompt": "Mood:", "completion": " 好"}])
    settings = {"epochs": 25, "lr": 3e-2, "dropout": 0.0, "temperature": 0}
    directory = run("text", train=path, dev=path, **settings)
    assert json.dumps("Mood: 好") in (directory.path / "predictions/dev.jsonl").read_text("utf-8")
    assert ">好</span>" in (directory.path / "report.html").read_text(encoding="utf-8")
