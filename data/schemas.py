"""The schemas of files with prompts and answers, and the converter of each."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from data import InputError, InvalidRowError, UnsupportedRowError
from data.cells import parse_nested
from data.columns import ID, resolve_columns
from data.completions import Cells, CompletionBuilder
from data.headers import normalize_name
from data.labels import MISSING, normalize_label, parse_boolean
from data.tables import Column, Table

PROMPT_NAMES = ["prompt", "instruction", "question", "query", "input"]
CHOSEN_NAMES = ["chosen", "chosen response", "response chosen", "preferred", "preferred output"]
CHOSEN_NAMES += ["response j"]
REJECTED_NAMES = ["rejected", "rejected response", "response rejected", "dispreferred"]
REJECTED_NAMES += ["non preferred output", "response k"]
ANSWER_NOUNS = ["response", "conversation", "answer", "output"]
WINNER_NAMES = ["winner", "better response id", "better response", "chosen index", "best index"]
VOTES = [f"annotator{number}" for number in range(1, 10)]
SCORE_NAMES = ["score {}", "{} score", "rating {}", "{} rating", "response {} score"]
OTHER_COLUMNS = {
    # Two answers end in a and b, in 0 and 1, or in 1 and 2.
    "first answer": Column([f"{noun} {end}" for noun in ANSWER_NOUNS for end in "a01"]),
    "second answer": Column([f"{noun} {end}" for noun in ANSWER_NOUNS for end in "b12"]),
    "first score": Column([name.format(end) for name in SCORE_NAMES for end in "a01"]),
    "second score": Column([name.format(end) for name in SCORE_NAMES for end in "b12"]),
    "chosen score": Column([name.format("chosen") for name in SCORE_NAMES]),
    "rejected score": Column([name.format("rejected") for name in SCORE_NAMES]),
    "winner": Column(WINNER_NAMES),
    "answer": Column(["completion", "output", "response", "answer"]),
    "messages": Column(["messages", "conversations", "conversation"]),
    "input": Column(["input", "context"]),
    "system": Column(["system", "system prompt"]),
    "gold": Column(["reference", "gold"]),
    "gold ids": Column(["reference ids"]),
    "tie": Column(["tie", "is tie"]),
    "label": Column(["label", "labels"]),
    "id": ID,
    **{name: Column([name]) for name in ["history", "turn", "texts", *VOTES]},
    **{name: Column([name]) for name in ["chosen ids", "rejected ids"]},
}
PROMPT_ROLES = ["prompt", "input", "system", "history", "texts", "id"]
VERDICT_ROLES = ["winner", "first score", "second score", *VOTES]
SCHEMA_HELP = (
    "The columns must be one of: `prompt`, `chosen` and `rejected`; `prompt`, `response_a` and "
    "`response_b` with a `winner` (a, b or tie) or with `score_a` and `score_b`; `prompt` and "
    "`completion`, with an optional true or false `label`; `instruction` and `output`; "
    "`messages` with only the texts of system, user and assistant; or, for --train, `text`. "
    "Give --chosen-column and --rejected-column only if one column is better in every row."
)


class Preference(NamedTuple):
    prompt: str
    chosen: str
    rejected: str  # empty in a file of single answers
    gold: str = ""  # the best answer of all, for TPO
    tie: bool = False
    line: int = 0
    texts: tuple[str, ...] = ()  # what a classifier's prompt was filled with
    row_index: int = 0  # of the source row, which all turns of one conversation share
    answer_ids: Mapping[str, Sequence[int]] = {}  # by answer; an end token only if it was trained


@dataclass(frozen=True)
class PreferenceColumns:
    """The names or numbers that the user's options give to the columns."""

    prompt: str | None = None
    chosen: str | None = None
    rejected: str | None = None

    def get_columns(self, prompt_names: Sequence[str] = PROMPT_NAMES) -> dict[str, Column]:
        """Return the column of every role in any schema."""
        chosen = Column.from_option(CHOSEN_NAMES, self.chosen, "--chosen-column")
        rejected = Column.from_option(REJECTED_NAMES, self.rejected, "--rejected-column")
        return {
            "prompt": Column.from_option(prompt_names, self.prompt, "--prompt-column"),
            "chosen": replace(chosen, required=chosen.is_explicit),
            "rejected": replace(rejected, required=rejected.is_explicit),
            **OTHER_COLUMNS,
        }


def convert_tokenized(row: Cells, builder: CompletionBuilder) -> list[Preference]:
    """Convert a line of a run's preferences.jsonl. Its texts and token ids stay as they are."""
    answers = {role: str(row.get(role, "")) for role in ("chosen", "rejected", "gold")}
    answer_ids: dict[str, list[int]] = {}
    for role, answer in answers.items():
        cell = row.get(f"{role} ids") or "[]"
        ids = parse_nested(cell)
        if not isinstance(ids, list) or not all(type(id_) is int and id_ >= 0 for id_ in ids):
            raise InvalidRowError(f"expected a list of token ids as {role} ids, got {cell[:40]!r}")
        if ids:
            answer_ids.setdefault(answer, ids)
    chosen, rejected, gold = answers.values()
    return [Preference(str(row["prompt"]), chosen, rejected, gold, answer_ids=answer_ids)]


def convert_pair(row: Cells, builder: CompletionBuilder) -> list[Preference]:
    """Convert two answers. `chosen` is the better one; otherwise a verdict column decides."""
    prompt, (first, second, *gold) = builder.build_comparison(row)
    if not (first or second):
        raise UnsupportedRowError("without any answer")
    if "chosen" in row:
        margin = _compare_scores(row.get("chosen score", ""), row.get("rejected score", ""))
        if margin is not None and margin < 0:
            builder.changes["`chosen` has the lower score in {}, and is still preferred"] += 1
        winner = "tie" if margin == 0 else "a"
    else:
        winner = _find_winner(row, builder.names)
    chosen, rejected = (second, first) if winner == "b" else (first, second)
    return [Preference(prompt, chosen, rejected, "".join(gold), winner == "tie")]


def convert_labelled(row: Cells, builder: CompletionBuilder) -> list[Preference]:
    """Convert KTO's good or bad answer to half of a pair. The reader then joins the halves."""
    prompt, (answer,) = builder.build_comparison(row)
    is_good = parse_boolean(row["label"], "label")
    return [Preference(prompt, answer, "") if is_good else Preference(prompt, "", answer)]


def convert_turns(row: Cells, builder: CompletionBuilder) -> list[Preference]:
    """Convert a single answer, or every assistant turn of a conversation."""
    return [Preference(prompt, answer, "") for prompt, (answer,) in builder.build_turns(row)]


class Schema(NamedTuple):
    required: Sequence[str]  # the roles that identify it
    optional: Sequence[str]  # besides PROMPT_ROLES
    convert: Callable[[Cells, CompletionBuilder], list[Preference]]


TOKENIZED_ROLES = ["rejected", "gold", "tie", "rejected ids", "gold ids"]
SCHEMAS = [  # the first one that fits is used
    Schema(["prompt", "chosen", "chosen ids"], TOKENIZED_ROLES, convert_tokenized),
    Schema(["chosen", "rejected"], ["gold", "tie", "chosen score", "rejected score"], convert_pair),
    Schema(["chosen", "label"], [], convert_labelled),
    Schema(["chosen"], [], convert_turns),
    Schema(["first answer", "second answer"], ["gold", "turn", *VERDICT_ROLES], convert_pair),
    Schema(["answer", "label"], [], convert_labelled),
    Schema(["answer"], [], convert_turns),
    Schema(["messages", "label"], [], convert_labelled),
    Schema(["messages"], [], convert_turns),
]


def select_schema(
    table: Table, columns: Mapping[str, Column]
) -> tuple[Schema | None, dict[str, int]]:
    """Return the schema (None if `table` has no answers), and the index of each role it reads."""
    indices = resolve_columns(table, columns)
    schema = next((schema for schema in SCHEMAS if indices.keys() >= {*schema.required}), None)
    if "rejected" in indices and "chosen" not in indices:
        schema = None
    roles = [*PROMPT_ROLES, *schema.required, *schema.optional] if schema else PROMPT_ROLES
    if columns["chosen"].is_explicit:
        _refuse_overridden_verdict(table, indices)
    if "prompt" not in indices and "messages" in indices and "messages" not in roles:
        indices["prompt"] = indices["messages"]
    if "prompt" not in indices and "input" in indices:
        indices["prompt"] = indices.pop("input")
    return schema, {role: index for role, index in indices.items() if role in roles}


def _refuse_overridden_verdict(table: Table, indices: Mapping[str, int]) -> None:
    """Refuse `--chosen-column response_0` if another column says which answer is better."""
    is_numbered = re.search(r"([\W_][ab]|[012])$", table.header[indices["chosen"]].lower())
    for role in [*VERDICT_ROLES, "label"]:
        if is_numbered and role in indices:
            raise InputError(
                f"{table.path}: --chosen-column would prefer one column in every row, but "
                f"{table.format_name(indices[role])} seems to decide row by row. Leave out the "
                f"option, or remove that column if it does not. {SCHEMA_HELP}"
            )


def _find_winner(row: Cells, names: Mapping[str, str]) -> str:
    """Return a, b or tie from a winner or an index, from votes, or from a score for each answer."""
    if "winner" in row:
        if MISSING.fullmatch(row["winner"].strip()):
            raise UnsupportedRowError("without a winner")
        verdict = re.sub(
            r"^(model|response|answer)", "", normalize_name(normalize_label(row["winner"]))
        )
        if verdict.startswith(("tie", "bothbad")):
            return "tie"
        # An index refers to the end of a column's name, as 0 does to `response_0`.
        for winner, role in (("a", "first answer"), ("b", "second answer")):
            if verdict in (winner, names[role][-1]) and not row["winner"].strip().startswith("-"):
                return winner
        raise InvalidRowError(f"the winner is {row['winner'][:40]!r}; write a, b or tie")
    if VOTES[0] in row:  # PandaLM's
        votes = [normalize_label(row[role]) for role in VOTES if row.get(role, "").strip()]
        if not votes or not set(votes) <= {"0", "1", "2"}:
            raise InvalidRowError(f"the votes are {votes}; write 1, 2, or 0 for a tie")
        majority = next((vote for vote in votes if 2 * votes.count(vote) > len(votes)), "0")
        return {"0": "tie", "1": "a", "2": "b"}[majority]
    margin = _compare_scores(row["first score"], row["second score"])
    if margin is None:
        raise UnsupportedRowError("without two scores")
    if margin == 0:
        return "tie"
    return "a" if margin > 0 else "b"


def _compare_scores(first: str, second: str) -> float | None:
    """Return `first` minus `second`, or None if either is missing."""
    if MISSING.fullmatch(first.strip()) or MISSING.fullmatch(second.strip()):
        return None
    try:
        return float(normalize_label(first)) - float(normalize_label(second))
    except ValueError:
        raise InvalidRowError(f"expected two scores, got {first[:20]!r}, {second[:20]!r}") from None
