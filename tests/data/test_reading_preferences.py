"""Preference files in their public forms, the chat format, and files of prompts."""

import gzip
import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from data import InputError
from data.chat import CHAT_TEMPLATE, PromptFormat, format_chat
from data.preferences import PreferenceColumns, read_preferences, read_prompts

FACTS = [("Name a fruit", "A pear.", "Tuesday."), ("Name a river", "The Nile.", "A sock.")]
CHAT = PromptFormat(chat=True)


def create_question(text):
    return {"role": "user", "content": text}


def create_reply(text):
    return {"role": "assistant", "content": text}


def format_question(text):
    return f"User: {text}\n\nAssistant:"


@pytest.fixture
def read(path, read_log):
    def read_rows(*rows, **options):
        path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        return read_preferences(path, read_log, **options)

    return read_rows


# Each makes a row from a question, a good answer and a bad one.
CHAT_FORMS = {
    "message objects": lambda q, good, bad: {
        "prompt": [create_question(q)],
        "chosen": create_reply(good),
        "rejected": create_reply(bad),
    },
    "whole conversations": lambda q, good, bad: {
        "prompt": q,
        "chosen": [create_question(q), create_reply(good)],
        "rejected": [create_question(q), create_reply(bad)],
    },
    "Python syntax": lambda q, good, bad: {
        "prompt": q,
        "chosen": str([create_question(q), create_reply(good)]),
        "rejected": f"[{create_question(q)}\n {create_reply(bad)}]",
    },
    "ShareGPT": lambda q, good, bad: {
        "conversations": [{"from": "human", "value": q}],
        "chosen": {"from": "gpt", "value": good},
        "rejected": {"from": "gpt", "value": bad},
    },
    "HH-RLHF": lambda q, good, bad: {
        "chosen": f"\n\nHuman: {q}\n\nAssistant: {good}",
        "rejected": f"\n\nHuman: {q}\n\nAssistant: {bad}",
    },
    "HH-RLHF's prompt": lambda q, good, bad: {
        "prompt": f"\n\nHuman: {q}\n\nAssistant:",
        "chosen": f" {good}",
        "rejected": f" {bad}",
    },
    "Arena": lambda q, good, bad: {
        "winner": "model_b",
        "conversation_a": [create_question(q), create_reply(bad)],
        "conversation_b": [create_question(q), create_reply(good)],
    },
    "instruction": lambda q, good, bad: {
        "instruction": q,
        "input": "",
        "output": "no gold answer",
        "chosen": good,
        "rejected": bad,
    },
    "our own": lambda q, good, bad: {
        "prompt": format_question(q),
        "chosen": f" {good}",
        "rejected": f" {bad}",
    },
}
PLAIN_FORMS = {
    "no space": lambda q, good, bad: {"prompt": q, "chosen": good, "rejected": bad},
    "space in the prompt": lambda q, good, bad: {
        "prompt": f"{q} ",
        "chosen": good,
        "rejected": bad,
    },
    "repeated prompt": lambda q, good, bad: {
        "prompt": q,
        "chosen": f"{q} {good}",
        "rejected": f"{q} {bad}",
    },
    "end marker": lambda q, good, bad: {
        "prompt": q,
        "chosen": f" {good}<|endoftext|>",
        "rejected": f" {bad} <|endoftext|>\n",
    },
    "implicit prompt": lambda q, good, bad: {"chosen": f"{q} {good}", "rejected": f"{q} {bad}"},
    "longer names": lambda q, good, bad: {
        "prompt": q,
        "chosen_response": good,
        "rejected_response": bad,
    },
    "j and k": lambda q, good, bad: {"question": q, "response_j": good, "response_k": bad},
    "clean": lambda q, good, bad: {"prompt": q, "chosen": f" {good}", "rejected": f" {bad}"},
}


@pytest.mark.parametrize("name", CHAT_FORMS | PLAIN_FORMS)
def test_every_form_gives_the_same_pairs_and_prompts(read, path, read_log, name):
    rows, form = read(*((CHAT_FORMS | PLAIN_FORMS)[name](*fact) for fact in FACTS))
    assert form == PromptFormat(chat=name in CHAT_FORMS)
    expected = [(form.apply(q), f" {good}", f" {bad}", "", False) for q, good, bad in FACTS]
    assert [row[:5] for row in rows] == expected
    assert read_prompts(path, read_log) == ([("0", rows[0].prompt), ("1", rows[1].prompt)], form)


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [("Verse\n", "More"), ("Well", ", no"), ("It", "'s late"), ("Say", " a <|endoftext|> b")],
)
def test_no_space_is_added_after_newline_or_before_punctuation(read, read_log, prompt, answer):
    (row,), form = read({"prompt": prompt, "chosen": answer, "rejected": ""})
    assert row[:3] == (prompt, answer, "")
    assert form.apply(prompt.strip() + " ") == prompt


def test_system_and_history_are_part_of_the_prompt(read):
    answers = {"question": "Another?\n", "chosen": "Plum.", "rejected": "Sock."}
    rows, _ = read(
        answers | {"system": "Be brief."},
        answers | {"history": [["Name a fruit", "A pear."]]},
        answers | {"history": []},
    )
    assert [row.prompt for row in rows] == [
        "System: Be brief.\n\n" + format_question("Another?"),
        format_question("Name a fruit") + " A pear.\n\n" + format_question("Another?"),
        format_question("Another?"),
    ]


def test_arena_reads_ties_and_skips_diverging_conversations(read, read_log):
    def create_row(winner, *turns):
        first, second = ([create_question("Hi"), create_reply(text), *turns] for text in "AB")
        return {"winner": winner, "conversation_a": first, "conversation_b": second}

    rows, _ = read(
        *map(create_row, ["model_a", "model_b", "tie", "tie (bothbad)"]),
        create_row("model_a", create_question("More"), create_reply("C")),
    )
    assert [(row.chosen, row.tie) for row in rows] == [
        (" A", False),
        (" B", False),
        (" A", True),
        (" A", True),
    ]
    assert "skipped 1 row whose two conversations differ" in read_log.lines[-1]


def test_votes_become_preferences_by_majority(read):
    rows, _ = read(
        *(
            {"instruction": "Spell:", "input": "freind", "response1": "a", "response2": False}
            | {f"annotator{number}": vote for number, vote in enumerate(votes, 1)}
            for votes in [(1, 1, 2), (2, 2, 0), (0, 0, 1), (0, 1, 2)]
        )
    )
    assert rows[0].prompt == format_question("Spell:\n\nfreind")
    assert [(row.chosen, row.tie) for row in rows] == [
        (" a", False),
        (" false", False),
        (" a", True),
        (" a", True),
    ]


def test_good_and_bad_answers_are_paired_by_prompt(read, read_log):
    marked = [("A\n", "bad", False), ("B\n", "alone", True), ("A\n", "good", True)]
    rows, _ = read(*({"prompt": q, "completion": text, "label": mark} for q, text, mark in marked))
    assert [row[:3] for row in rows] == [("A\n", "good", "bad")]
    assert "1 row without a partner" in read_log.lines[-1]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Greet", "input": "", "output": "Hello"}, format_question("Greet")),
        (
            {"instruction": "Greet", "context": "Ann", "response": "Hello"},
            format_question("Greet\n\nAnn"),
        ),
        ({"messages": [create_question("Greet"), create_reply("Hello")]}, format_question("Greet")),
        ({"prompt": "Greet", "completion": "Hello"}, "Greet"),
    ],
)
def test_single_answers_have_no_rejected_one(read, row, prompt):
    assert read(row)[0][0][:3] == (prompt, " Hello", "")


def test_options_name_unusual_columns(read):
    row = {"ask": "Name a fruit", "worse": " Sock", "better": " Pear"}
    with pytest.raises(InputError, match="--chosen-column"):
        read(row)
    with pytest.raises(InputError, match="--prompt-column"):
        read(row, columns=PreferenceColumns(None, "better", "worse"))
    (pair,), _ = read(row, columns=PreferenceColumns("ask", "3", "worse"))
    assert pair[:3] == ("Name a fruit", " Pear", " Sock")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "response 1": "a", "response 2": "b", "label": 0}, "`winner`"),
        ({"prompt": "Q", "response_a": "a", "response_b": "b", "winner": 1}, "a, b or tie"),
        ({"prompt": "Q", "completion": "a", "label": True}, "no pair can be made"),
        (
            {"prompt": "Q", "chosen": str([create_question("Q")])[:-4], "rejected": "b"},
            "line 1.*cut short",
        ),
        ({"prompt": "Q", "chosen": "a", "rejected": "b", "tie": "maybe"}, "true or false"),
        ({"chosen": "One text", "rejected": "Another text"}, "have no prompt"),
    ],
)
def test_ambiguous_rows_are_refused(read, row, message):
    with pytest.raises(InputError, match=message):
        read(row)


def test_a_classifiers_rows_stay_as_written_and_one_prompt_stays_together(read, read_log):
    rows = [
        {"instruction": text, "chosen": "1", "rejected": "0", "reference": "1", "texts": ["x", "y"]}
        for text in ("A ", "B", "A ")
    ]
    pairs, form = read(*rows, answers_are_labels=True)
    assert pairs[0][:7] == ("A ", "1", "0", "1", False, 1, ("x", "y"))
    assert [pair.line for pair in pairs] == [1, 3, 2]
    assert not form.chat


def test_a_known_chat_format_makes_a_plain_file_chat(read, read_log):
    (row,), form = read(PLAIN_FORMS["clean"](*FACTS[0]), known=CHAT)
    assert (row.prompt, form) == (format_question("Name a fruit"), CHAT)


def test_compressed_csv_keeps_leading_space_of_answer(tmp_path, read_log):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"prompt,chosen,rejected\nA:, y, n"))
    assert (
        read_preferences(path, read_log)[0][0][:3] == ("A:", " y", " n")
        and len(read_log.lines) == 1
    )


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("a.txt", "Well, hello\n\nBye \n\n", "012"),
        ("a.csv", 'id,text\nx,"Well, hello"\ny,\nz,Bye\n', "xyz"),
    ],
)
@pytest.mark.parametrize("form", [CHAT, PromptFormat(ending="\n\n")])
def test_every_row_gives_a_prompt_as_trained(tmp_path, read_log, name, content, ids, form):
    (path := tmp_path / name).write_text(content, encoding="utf-8")
    prompts = [form.apply("Well, hello"), "", form.apply("Bye")]
    assert read_prompts(path, read_log, known=form) == (list(zip(ids, prompts, strict=True)), form)


def test_conversation_ending_with_user_is_whole_prompt(path, read_log):
    path.write_text(
        json.dumps({"messages": [create_question("A"), create_reply("B"), create_question("C")]}),
        "utf-8",
    )
    assert read_prompts(path, read_log)[0] == [
        ("0", format_question("A") + " B\n\n" + format_question("C"))
    ]


def test_the_chat_template_writes_the_same_text():
    turns = [("system", "Be brief. "), ("user", "Hi\n"), ("assistant", "Hello"), ("user", "Bye")]
    messages = [{"role": role, "content": text} for role, text in turns]
    prompt = format_chat(turns)
    assert prompt == "System: Be brief.\n\nUser: Hi\n\nAssistant: Hello\n\nUser: Bye\n\nAssistant:"
    options = {"chat_template": CHAT_TEMPLATE, "eos_token": "<end>"}
    (text,), _ = render_jinja_template([messages], add_generation_prompt=True, **options)
    assert text == prompt == CHAT.apply(prompt)
    (text,), (spans,) = render_jinja_template(
        [[*messages, create_reply("Go")]], return_assistant_tokens_mask=True, **options
    )
    assert text == prompt + " Go<end>"
    assert [text[start:end] for start, end in spans] == [" Hello", " Go<end>"]
