"""The schema of classification: one text or a pair of texts, with a label."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from data import InputError, InvalidRowError
from data.cells import parse_nested
from data.columns import log_columns
from data.label_checks import check_classes, find_missing_labels
from data.labels import MISSING, POSSIBLY_MISSING, Labels, normalize_label, parse_boolean
from data.layout import (
    OPTIONAL_COLUMNS,
    TIE,
    Layout,
    get_held_out_columns,
    resolve_held_out_columns,
    resolve_training_columns,
)
from data.read_log import ReadLog
from data.tables import Column, Table, read_table

TEXT_NAMES = ["sentence", "text", "review", "review text", "content", "comment", "phrase", "tweet"]
FIRST_NAMES = ["sentence1", "question1", "text1", "q1", "s1", "text a", "sentence a", "#1 string"]
SECOND_NAMES = ["sentence2", "question2", "text2", "q2", "s2", "text b", "sentence b", "#2 string"]
LABEL_NAMES = ["label", "sentiment", "is duplicate", "is paraphrase", "duplicate", "paraphrase"]
LABEL_NAMES += ["labels", "class", "target", "polarity", "rating", "stars", "category", "quality"]


class Record(NamedTuple):
    id: str
    texts: tuple[str, ...]  # one text, or the two of a pair
    label: str  # empty if the row has none
    line: int = 0
    doubtful: bool = False  # marked in a `tie` column
    group: str = ""  # the rows of one group are versions or parts of one text


def read_training(
    path: Path,
    texts: Mapping[str, Column],
    label: Column,
    read_log: ReadLog,
    encoding: str | None = None,
) -> tuple[list[Record], Layout]:
    """Return the rows that have every text and a label, and the columns that they came from."""
    table = read_table(path, {**texts, "label": label, **OPTIONAL_COLUMNS}, read_log, encoding)
    indices, layout = resolve_training_columns(table, texts, label)
    records = [row for row in _build_records(table, texts, indices, read_log) if all(row.texts)]
    read_log.add_count(path, "skipped {} without a text", len(table.rows) - len(records))

    spellings = Counter(record.label for record in records)
    if missing := find_missing_labels(spellings):
        records = [record for record in records if record.label not in missing]
        shown = ", ".join(repr(spelling) if spelling else "empty" for spelling in sorted(missing))
        skipped_count = spellings.total() - len(records)
        read_log.add_count(path, f"skipped {{}} without a label ({shown})", skipped_count)

    keys = [normalize_label(record.label) for record in records]
    counts = Counter(keys)
    for last in records[-1:]:
        is_total = normalize_label(last.texts[0]).rstrip(":") in ("total", "sum", "grand total")
        if is_total and counts[keys[-1]] == 1:
            raise InputError(
                f"{path}, line {last.line}: this looks like a row of totals; remove it"
            )
    first_lines = {key: record.line for key, record in zip(keys[::-1], records[::-1], strict=True)}
    check_classes(path, counts, first_lines)
    return records, layout


def read_held_out(
    path: Path,
    texts: Mapping[str, Column],
    label: Column | None,
    layout: Layout | None,
    labels: Labels | None,
    read_log: ReadLog,
    encoding: str | None = None,
    skip_invalid_rows: bool = False,
) -> list[Record]:
    """Return one record for every row of a dev or test file, even for an empty row.

    `layout` and `labels` are the training file's. No labels are read if `label` is None. A label
    that is not in `labels` is refused; with `skip_invalid_rows` its row is only left unscored.
    """
    columns = get_held_out_columns(texts, label, layout)
    if label and not skip_invalid_rows:
        columns["tie"] = TIE
    expect_header = layout is None or any(layout.names)
    table = read_table(path, columns, read_log, encoding, expect_header)
    indices = resolve_held_out_columns(table, texts, columns, layout)
    if label is None:
        indices.pop("label", None)
    records = _build_records(table, texts, indices, read_log)
    empty_count = sum(not any(record.texts) for record in records)
    read_log.add_count(path, "no prediction for {}", empty_count, "empty row")
    if label is None:
        return records

    spellings = {record.label for record in records} - {""}
    is_withheld = set(map(normalize_label, spellings)) == {"-1"}  # as in GLUE's test files
    unscored = (
        spellings if is_withheld else {name for name in spellings if _is_missing(name, labels)}
    )
    if labels and (unseen := {name for name in spellings - unscored if name not in labels}):
        first = next(record for record in records if record.label in unseen)
        message = (
            f"{path}, line {first.line}: the label {first.label[:40]!r} is not among those seen in "
            f"training ({', '.join(labels.names[:20])})."
        )
        if not skip_invalid_rows:
            raise InputError(f"{message} Correct it, or leave it empty to skip scoring the row.")
        read_log.add(f"{message} Such rows count as unlabelled.")
        unscored |= unseen
    records = [row._replace(label="") if row.label in unscored else row for row in records]
    unlabelled_count = sum(any(record.texts) and not record.label for record in records)
    read_log.add_count(path, "{} without a label: predicted, not scored", unlabelled_count)
    return records


def get_text_key(texts: Sequence[str]) -> Hashable:
    """Return what equal examples share, whatever their letter case, spacing and order."""
    return tuple(sorted("".join(text.casefold().split()) for text in texts))


def get_split_keys(record: Record) -> list[Hashable]:
    """Return the keys for `split_off_dev`: records that share one stay on the same side."""
    return (
        [get_text_key(record.texts), record.group] if record.group else [get_text_key(record.texts)]
    )


def _build_records(
    table: Table, texts: Mapping[str, Column], indices: Mapping[str, int], read_log: ReadLog
) -> list[Record]:
    """Convert every row, and log the columns and the first record."""

    def get_cells(role: str) -> list[str]:
        if role not in indices:
            return [""] * len(table.rows)
        index = indices[role]
        return [cells[index].strip() for _, cells in table.rows]

    lines = [line for line, _ in table.rows]
    ids = [cell or str(row_index) for row_index, cell in enumerate(get_cells("id"))]
    text_columns = [map(str.strip, table.get_texts(indices[role])) for role in texts]
    labels = [_unwrap_label(cell) if cell[:1] == "[" else cell for cell in get_cells("label")]
    groups = ["" if cell and MISSING.fullmatch(cell) else cell for cell in get_cells("group")]
    ties = []
    for line, cell in zip(lines, get_cells("tie"), strict=True):
        try:
            ties.append(bool(cell) and parse_boolean(cell, "tie"))
        except InvalidRowError as error:
            raise InputError(f"{table.path}, line {line}: {error}") from error
    records = list(map(Record, ids, zip(*text_columns, strict=True), labels, lines, ties, groups))

    log_columns(table, indices, read_log)
    first = next((record for record in records if any(record.texts)), records[0])
    shown = [repr(cell[:70]) for cell in (*first.texts, first.label) if cell]
    read_log.add(f"  Line {first.line} reads {', '.join(shown)}.")
    return records


def _unwrap_label(cell: str) -> str:
    """Return the only item of a list such as `["good"]`, and any other cell unchanged."""
    items = parse_nested(cell)
    return str(items[0]) if isinstance(items, list) and len(items) == 1 else cell


def _is_missing(spelling: str, labels: Labels | None) -> bool:
    if labels and spelling in labels:
        return False
    return bool(
        MISSING.fullmatch(spelling) or (labels and normalize_label(spelling) in POSSIBLY_MISSING)
    )
