"""Readers for preferences, single answers, conversations and prompts."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from data import InputError, InvalidRowError, UnsupportedRowError, schemas
from data.cells import get_value, parse_nested
from data.chat import PromptFormat
from data.columns import create_missing_column_error, find_text_columns, log_columns
from data.completions import TRANSCRIPT, Cells, CompletionBuilder
from data.files import read_text
from data.labels import parse_boolean
from data.read_log import ReadLog, format_count
from data.schemas import SCHEMA_HELP, Preference, PreferenceColumns, select_schema
from data.tables import Column, Table, is_table, read_table


class MissingAnswersError(InputError):
    """The file has no answers, so it can only be used for its prompts."""


def read_preferences(
    path: Path,
    read_log: ReadLog,
    encoding: str | None = None,
    columns: PreferenceColumns = PreferenceColumns(),  # noqa: B008 (it is frozen)
    known: PromptFormat | None = None,
    answers_are_labels: bool = False,
    skip_invalid_rows: bool = False,
) -> tuple[list[Preference], PromptFormat]:
    """Return the examples, with those of one prompt next to each other, and the prompts' format.

    `known` is the format that the model already has. With `answers_are_labels`, the cells stay as
    they are written. With `skip_invalid_rows`, a malformed row is counted instead of refused.
    """
    expected_columns = columns.get_columns()
    try:
        table = read_table(path, expected_columns, read_log, encoding)
        schema, indices = select_schema(table, expected_columns)
    except InputError as error:
        if is_table(path):
            raise
        raise MissingAnswersError(*error.args) from error  # a text file with one prompt a line
    if schema is None:
        found = ", ".join(repr(name[:30]) for name in table.header[:20] if name) or "no header"
        raise MissingAnswersError(f"{path}: no answer column was found ({found}). {SCHEMA_HELP}")
    _check_verdict_columns(table, indices)
    builder = CompletionBuilder(table, indices, bool(known and known.chat), answers_are_labels)
    _check_prompt_column(table, indices, builder, expected_columns["prompt"])
    log_columns(table, indices, read_log)

    examples: list[Preference] = []
    skipped: Counter[str] = Counter()
    for row_index, ((line, cells), row) in enumerate(zip(table.rows, builder.rows, strict=True)):
        if not "".join(cells).strip():
            continue
        try:
            converted = schema.convert(row, builder)
            examples += [_add_row_fields(example, row, line, row_index) for example in converted]
        except UnsupportedRowError as error:
            skipped[str(error)] += 1
        except InvalidRowError as error:
            if not skip_invalid_rows:
                raise InputError(f"{path}, line {line}: {error}.") from error
            if not skipped["with invalid cells"]:
                read_log.add(f"{path}, line {line}: {error}.")
            skipped["with invalid cells"] += 1
    causes = [f"skipped {format_count(count, 'row')} {cause}" for cause, count in skipped.items()]
    if not any(example.chosen or example.rejected or example.answer_ids for example in examples):
        cause = "; ".join(causes) or "every answer is empty"
        raise MissingAnswersError(f"{path}: no row gives an example: {cause}. {SCHEMA_HELP}")

    is_chat = builder.is_chat
    if "chosen ids" in indices:
        is_chat = all(TRANSCRIPT.match(example.prompt) for example in examples)
    if is_chat:
        read_log.add(f"{path}: read as chat, in the form 'User: ... Assistant:'.")
    for template, count in builder.changes.items():
        read_log.add_count(path, template, count)
    for cause in causes:
        read_log.add(f"{path}: {cause}.")
    if "label" in indices:
        examples = _pair_by_prompt(path, examples, read_log, skip_invalid_rows)
    ranks: dict[str, int] = {}  # of the prompts, in the order of their first rows
    examples.sort(key=lambda example: ranks.setdefault(example.prompt, len(ranks)))
    return examples, _infer_format(ranks, is_chat)


def read_prompts(
    path: Path,
    read_log: ReadLog,
    encoding: str | None = None,
    column: str | None = None,
    known: PromptFormat | None = None,
) -> tuple[list[tuple[str, str]], PromptFormat]:
    """Return every row's id and prompt (empty for an unusable row), and the prompts' format."""
    table, columns = _read_prompt_table(path, read_log, encoding, column)
    _, indices = select_schema(table, columns)
    builder = CompletionBuilder(table, indices, bool(known and known.chat))
    _check_prompt_column(table, indices, builder, columns["prompt"])
    log_columns(table, indices, read_log)
    prompts, errors = [], []
    for (line, _), row in zip(table.rows, builder.rows, strict=True):
        try:
            prompts.append(builder.build_prompt(row) if "".join(row.values()).strip() else "")
        except InvalidRowError as error:
            prompts.append("")
            subject = "a row " if isinstance(error, UnsupportedRowError) else ""
            errors.append(f"{path}, line {line}: {subject}{error}.")
    if errors and not any(prompts):
        raise InputError(f"{errors[0]} No row gives a prompt.")
    read_log.lines += errors[:1]
    prompt_format = _infer_format(prompts, builder.is_chat)
    if known and known.chat == builder.is_chat:
        prompt_format = known
    if not builder.is_chat and "chosen ids" not in indices:
        prompts = [prompt_format.apply(prompt) if prompt.strip() else "" for prompt in prompts]
    read_log.add_count(path, "no prediction for {}", prompts.count(""), "empty or invalid row")
    ids = [row.get("id", "").strip() or str(index) for index, row in enumerate(builder.rows)]
    return list(zip(ids, prompts, strict=True)), prompt_format


def read_columns(
    path: Path,
    names: Collection[str] | None,
    encoding: str | None = None,
    column: str | None = None,
) -> list[dict[str, Any]]:
    """Return the values of the columns `names` (all for None) in each row of `read_prompts`."""
    table, _ = _read_prompt_table(path, ReadLog(), encoding, column)
    header = enumerate(map(str.strip, table.header) if column or is_table(path) else [])
    indices = {name: index for index, name in header if name and (names is None or name in names)}
    return [
        {name: get_value(row[index]) for name, index in indices.items()} for _, row in table.rows
    ]


def _read_prompt_table(
    path: Path, read_log: ReadLog, encoding: str | None, column: str | None
) -> tuple[Table, dict[str, Column]]:
    names = ["prompt", "instruction", "question", "text", *schemas.PROMPT_NAMES]
    columns = PreferenceColumns(column).get_columns(names)
    if column or is_table(path):
        return read_table(path, columns, read_log, encoding), columns
    lines = read_text(path, encoding, read_log).rstrip("\n").split("\n")
    rows = [(line, [text]) for line, text in enumerate(lines, start=1)]
    return Table(path, ["prompt"], rows, is_typed=True), columns


def _check_verdict_columns(table: Table, indices: Mapping[str, int]) -> None:
    has_scores = "first score" in indices and "second score" in indices
    has_verdict = has_scores or "winner" in indices or schemas.VOTES[0] in indices
    if "first answer" in indices and not has_verdict:
        raise MissingAnswersError(
            f"{table.path}: two answers, but no column that is known to say which is better: a "
            "label such as 0 or 1 means different things in different files. Add a column "
            "`winner` with a, b or tie, or the columns `score_a` and `score_b` (higher is better)."
        )


def _check_prompt_column(
    table: Table, indices: Mapping[str, int], builder: CompletionBuilder, column: Column
) -> None:
    """Without a prompt column, the answers must be conversations or two whole texts."""
    if "prompt" in indices or builder.has_messages:
        return
    if "rejected" not in indices or find_text_columns(table, indices):
        raise create_missing_column_error(table, "prompt", column)


def _add_row_fields(example: Preference, row: Cells, line: int, row_index: int) -> Preference:
    is_marked_tie = bool(row.get("tie", "").strip()) and parse_boolean(row["tie"], "tie")
    items = parse_nested(row["texts"]) if "texts" in row else None
    texts = tuple(map(str, items)) if isinstance(items, list) else ()
    tie = example.tie or is_marked_tie
    return example._replace(tie=tie, line=line, texts=texts, row_index=row_index)


def _pair_by_prompt(
    path: Path, halves: Sequence[Preference], read_log: ReadLog, is_test: bool
) -> list[Preference]:
    """Pair the good and the bad answers to each prompt, in the file's order."""
    bad_answers: dict[str, list[str]] = {}
    for half in reversed(halves):
        if half.rejected:
            bad_answers.setdefault(half.prompt, []).append(half.rejected)
    pairs = []
    for half in halves:
        if half.chosen and bad_answers.get(half.prompt):
            pairs.append(half._replace(rejected=bad_answers[half.prompt].pop()))
    unpaired_count = len(halves) - 2 * len(pairs)
    paired_share = len({pair.prompt for pair in pairs}) / len({half.prompt for half in halves})
    if not pairs or (paired_share < 0.5 and not is_test):
        raise MissingAnswersError(
            f"{path}: no pair can be made for most prompts: {unpaired_count:,} of {len(halves):,} "
            "rows have no partner. Give each prompt a good and a bad answer, or remove those rows. "
            "For --loss ce, keep the good rows and remove the label column."
        )
    read_log.add_count(path, "skipped {} without a partner for the prompt", unpaired_count)
    return pairs


def _infer_format(prompts: Iterable[str], is_chat: bool) -> PromptFormat:
    newline_counts = (len(prompt) - len(prompt.rstrip("\n")) for prompt in prompts if prompt)
    return PromptFormat(is_chat, "\n" * min(newline_counts, default=0))
