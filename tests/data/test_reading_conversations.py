"""Which turns of a conversation train, and which cells are parsed as messages."""

import csv
import json

import pytest

from data import InputError
from data.chat import PromptFormat
from data.preferences import (
    MissingAnswersError,
    PreferenceColumns,
    read_columns,
    read_preferences,
    read_prompts,
)

QUESTION = {"role": "user", "content": "Name a tree."}
REPLY = {"role": "assistant", "content": "Oak."}
THANKS = {"role": "user", "content": "Thanks."}
FAREWELL = {"role": "assistant", "content": "Bye."}
PROMPT = "User: Name a tree.\n\nAssistant:"
SECOND_PROMPT = f"{PROMPT} Oak.\n\nUser: Thanks.\n\nAssistant:"
TOOL_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "list_trees"}}]}


@pytest.fixture
def read_rows(path, read_log):
    def write_and_read(*rows, **options):
        path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        return read_preferences(path, read_log, **options)[0]

    return write_and_read


def get_examples(rows):
    return [(row.prompt, row.chosen) for row in rows]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [QUESTION, REPLY, THANKS, FAREWELL]},
        {"prompt": "Name a tree.", "messages": [QUESTION, REPLY, THANKS, FAREWELL, THANKS]},
        {"prompt": [QUESTION], "completion": [REPLY, THANKS, FAREWELL]},
        {"conversation": f"{SECOND_PROMPT} Bye."},
        [QUESTION, REPLY, THANKS, FAREWELL],
    ],
)
def test_every_assistant_turn_is_an_example(read_rows, row):
    rows = read_rows(row, row)
    assert get_examples(rows) == [(PROMPT, " Oak.")] * 2 + [(SECOND_PROMPT, " Bye.")] * 2
    assert [row.row_index for row in rows] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("weights", "expected"), [((1, 0), (PROMPT, " Oak.")), ((0.0, None), (SECOND_PROMPT, " Bye."))]
)
def test_turn_with_weight_zero_is_only_context(read_rows, path, read_log, weights, expected):
    messages = [QUESTION, REPLY | {"weight": weights[0]}, THANKS, FAREWELL | {"weight": weights[1]}]
    assert get_examples(read_rows({"messages": messages})) == [expected]
    assert "weight 0" in read_log.lines[-1]
    assert read_prompts(path, read_log)[0] == [("0", expected[0])]


def test_assistant_turns_in_prompt_are_only_context(read_rows):
    rows = read_rows({"prompt": [QUESTION, REPLY, THANKS], "completion": [FAREWELL]})
    assert get_examples(rows) == [(SECOND_PROMPT, " Bye.")]


@pytest.mark.parametrize(
    "message",
    [
        {"from": "gpt", "value": "Oak."},
        {"from": "assistant", "content": "Oak."},
        {"role": "Assistant", "content": [{"type": "text", "text": "Oak."}], "tool_calls": None},
        {"role": "assistant", "content": [{"type": "text", "value": "Oak."}]},
        {"role": "model", "parts": [{"text": "Oak."}]},
    ],
)
def test_message_keys_are_interchangeable(read_rows, message):
    assert get_examples(read_rows({"messages": [QUESTION, message]})) == [(PROMPT, " Oak.")]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([TOOL_CALL], "tool calls"),
        ([TOOL_CALL | {"content": None}, {"role": "tool", "content": "Oak"}, REPLY], "tool calls"),
        ([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}, REPLY], "not text"),
        ([{"role": "narrator", "content": "Later."}, REPLY], "the role 'narrator'"),
        ([REPLY, FAREWELL], "consecutive assistant messages"),
        ([], "without an assistant turn"),
    ],
)
def test_unsupported_conversation_is_counted_or_refused(read_rows, read_log, messages, cause):
    row = {"messages": [QUESTION, *messages]}
    assert get_examples(read_rows(row, {"messages": [QUESTION, REPLY]})) == [(PROMPT, " Oak.")]
    assert "skipped 1 row" in read_log.lines[-1] and cause in read_log.lines[-1]
    with pytest.raises(InputError, match=f"skipped 1 row.*{cause}"):
        read_rows(row)


@pytest.mark.parametrize("prompt_name", ["instruction", "prompt"])
@pytest.mark.parametrize("answer", [f"{PROMPT} Oak.", json.dumps([QUESTION, REPLY]), "['a']"])
def test_answer_text_is_not_parsed(read_rows, prompt_name, answer):
    (row,) = read_rows({prompt_name: "Write an example.", "output": answer})
    assert "Write an example." in row.prompt and row.chosen == f" {answer}"


def test_prompt_that_quotes_a_dialogue_is_not_parsed(read_rows):
    prompt = "Human: Hi\n\nAssistant: Hello\n\nSummarise this."
    assert get_examples(read_rows({"prompt": prompt, "completion": " Hi"})) == [(prompt, " Hi")]


@pytest.mark.parametrize("value", [[{"input": "a", "output": "b"}], {"text": "b"}, ["a", "b"]])
def test_structured_answer_is_refused_in_json_and_csv(read_rows, tmp_path, read_log, value):
    columns = PreferenceColumns(chosen="instances")
    with pytest.raises(InputError, match="line 1: expected text, or messages"):
        read_rows(*[{"instruction": "Copy.", "instances": value}] * 2, columns=columns)
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("instruction", "instances"), ("Copy.", value)])
    with pytest.raises(InputError, match="line 2: expected text, or messages"):
        read_preferences(tmp_path / "a.csv", read_log, columns=columns)


def test_reference_is_gold_answer_only_beside_a_pair(read_rows):
    row = {"prompt": "Tree:", "reference": " Elm"}
    assert read_rows(row | {"output": " Oak"})[0].gold == ""
    assert read_rows(row | {"chosen": " Oak", "rejected": " Cod"})[0].gold == " Elm"


@pytest.mark.parametrize(
    ("prompt", "expected"), [("In: fir\nOut:", "In: fir\nOut:"), ("Spell:", "Spell:\n\nfir")]
)
def test_input_is_appended_unless_prompt_contains_it(read_rows, prompt, expected):
    assert read_rows({"prompt": prompt, "input": "fir", "response": " F"})[0].prompt == expected


def test_openai_preferences_need_no_options(read_rows):
    row = {"input": {"messages": [QUESTION], "tools": []}, "preferred_output": [REPLY]}
    (pair,) = read_rows(row | {"non_preferred_output": [FAREWELL]})
    assert pair[:3] == (PROMPT, " Oak.", " Bye.")


def test_prompt_keeps_prefill_but_not_a_copy_of_the_answer(read_rows, path, read_log):
    answers = {"chosen": [REPLY], "rejected": [FAREWELL]}
    prefill = {"role": "assistant", "content": "One is "}
    rows = read_rows(*({"prompt": [QUESTION, last]} | answers for last in (prefill, REPLY)))
    assert get_examples(rows) == [(f"{PROMPT} One is", " Oak."), (PROMPT, " Oak.")]
    assert read_prompts(path, read_log)[0] == [("0", f"{PROMPT} One is"), ("1", PROMPT)]


EXPECTED_VERDICTS = [(" Oak", False), (" Cod", False), (" Oak", True)]


@pytest.mark.parametrize(
    ("names", "verdicts"),
    [
        ("response_a response_b winner", [["A"], ["model_b"], ["tie"]]),
        ("response_0 response_1 better_response_id", [[0], [1.0], ["tie"]]),
        ("answer1 answer2 winner", [[1], [2], ["tie"]]),
        ("response_a response_b score_a score_b", [[8, 2], [-1, "0,5"], [3, 3.0]]),
        ("output_1 output_2 rating_1 rating_2", [[10, 9], [1, 2], ["1.5", "1.50"]]),
    ],
)
def test_winner_index_and_scores_give_same_pairs(read_rows, names, verdicts):
    rows = (zip(names.split(), ["Oak", "Cod", *verdict], strict=True) for verdict in verdicts)
    pairs = read_rows(*({"prompt": "Tree:", **dict(row)} for row in rows))
    assert [(pair.chosen, pair.tie) for pair in pairs] == EXPECTED_VERDICTS


@pytest.mark.parametrize("index", [0, 3, -1])
def test_index_must_match_a_column_name(read_rows, index):
    with pytest.raises(InputError, match=f"line 1: the winner is '{index}'"):
        read_rows({"prompt": "Tree:", "response_1": "Oak", "response_2": "Cod", "winner": index})


def test_equal_scores_of_chosen_and_rejected_are_ties(read_rows, read_log):
    row = {"prompt": "Tree:", "chosen": " Oak", "rejected": " Cod", "score_chosen": 5}
    pairs = read_rows(*(row | {"score_rejected": score} for score in (2, 5.0, None, 9)))
    assert [pair.tie for pair in pairs] == [False, True, False, False]
    assert {pair.chosen for pair in pairs} == {" Oak"}
    assert "lower score in 1 row" in read_log.lines[-1]


@pytest.mark.parametrize("verdict", ["better_response_id", "label"])
@pytest.mark.parametrize("rejected", ["response_1", None])
def test_column_options_cannot_override_a_verdict(read_rows, verdict, rejected):
    row = {"prompt": "Tree:", "response_0": "Cod", "response_1": "Oak", verdict: 1}
    with pytest.raises(InputError, match=f"'{verdict}' seems to decide row by row"):
        read_rows(row, columns=PreferenceColumns(None, "response_0", rejected))


def test_turn_column_selects_compared_turn(read_rows, path, read_log):
    first = [QUESTION, REPLY, THANKS, FAREWELL]
    second = [QUESTION, REPLY | {"content": "Elm."}, THANKS, FAREWELL]
    row = {"conversation_a": first, "conversation_b": second, "winner": "model_b", "turn": 1}
    assert read_rows(row)[0][:3] == (PROMPT, " Elm.", " Oak.")
    assert read_prompts(path, read_log)[0] == [("0", PROMPT)]


def test_mostly_unpaired_labels_are_refused_with_count(read_rows):
    labelled = [("A", True), ("B", False), ("C", True), ("C", False)]
    rows = [{"prompt": text, "completion": f" {label}", "label": label} for text, label in labelled]
    with pytest.raises(InputError, match="2 of 4 rows have no partner"):
        read_rows(*rows)
    assert read_rows(*rows, skip_invalid_rows=True)[0][:3] == ("C", " True", " False")


def test_run_file_keeps_texts_and_token_ids(read_rows, path, read_log):
    row = {"prompt": "Tre ", "chosen": "e<|endoftext|>", "rejected": "", "tie": True}
    (pair,) = read_rows(row | {"chosen_ids": [5, 6], "rejected_ids": [9], "reference_ids": []})
    assert pair[:5] == ("Tre ", "e<|endoftext|>", "", "", True)
    assert pair.answer_ids == {"e<|endoftext|>": [5, 6], "": [9]}
    assert read_prompts(path, read_log)[0] == [("0", "Tre ")]
    with pytest.raises(InputError, match="line 1: expected a list of token ids"):
        read_rows(row | {"chosen_ids": [1.5]})


def test_run_file_with_prefill_is_chat(read_rows, path, read_log):
    read_rows({"prompt": f"{PROMPT} One is", "chosen": " oak", "chosen_ids": [1]})
    assert read_preferences(path, read_log)[1] == PromptFormat(chat=True)


def test_invalid_row_of_test_file_is_counted_and_still_predicted(read_rows, path, read_log):
    rows = [{"prompt": "Tree:", "completion": answer} for answer in (" Oak", {"name": "Elm"})]
    assert get_examples(read_rows(*rows, skip_invalid_rows=True))[0][1] == " Oak"
    assert "line 2" in read_log.lines[1] and "skipped 1 row" in read_log.lines[-1]
    prompts, _ = read_prompts(path, read_log)
    assert [prompt.count("Tree:") for _, prompt in prompts] == [1, 1]


@pytest.mark.parametrize(
    "row", [{"prompt": "Tree:"}, {"prompt": "Tree:", "completion": None}, {"messages": [QUESTION]}]
)
def test_file_without_answers_is_refused_with_schemas(read_rows, row):
    with pytest.raises(MissingAnswersError, match="`chosen` and `rejected`.*`messages`"):
        read_rows(row)


def test_prompt_columns_keep_json_types_and_row_order(path, tmp_path):
    rows = [{"prompt": "1+1", "answer": 2, "tags": ["sum"]}, {"prompt": "", "answer": "x"}]
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    assert read_columns(path, ["answer", "absent"]) == [{"answer": 2}, {"answer": "x"}]
    assert read_columns(path, None) == [rows[0], rows[1] | {"tags": None}]
    (tmp_path / "a.txt").write_text("One\n\nThree\n", encoding="utf-8")
    assert read_columns(tmp_path / "a.txt", None) == [{}, {}, {}]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [({"score_a": "n/a"}, "two scores"), ({"response_a": "", "response_b": None}, "any answer")],
)
def test_incomplete_comparison_is_skipped_and_counted(read_rows, read_log, cells, cause):
    row = {
        "prompt": "Tree:",
        "response_a": " Oak",
        "response_b": " Cod",
        "score_a": 2,
        "score_b": 1,
    }
    assert [pair.line for pair in read_rows(row | cells, row)] == [2]
    assert f"skipped 1 row without {cause}" in read_log.lines[-1]
