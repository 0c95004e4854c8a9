"""Plain text for language modelling: a text file, or a table with one document in each row."""

import re
from pathlib import Path

from data import InputError
from data.columns import create_missing_column_error, log_columns, resolve_columns
from data.completions import END_MARKER
from data.files import read_text
from data.read_log import ReadLog
from data.schemas import PreferenceColumns, select_schema
from data.tables import Column, is_table, read_table

GUTENBERG_START = re.compile(r"\s*\*{3} ?START OF .*GUTENBERG", re.I)
GUTENBERG_END = re.compile(r"\s*(\*{3} ?END OF .*|End of (the |this )?Project )Gutenberg", re.I)


def is_corpus(path: Path, encoding: str | None = None, column: str | None = None) -> bool:
    """Return whether the file is plain text, or a table with a text column and no answers."""
    if column or not is_table(path):
        return True
    columns = PreferenceColumns().get_columns() | {"text": Column(["text"])}
    table = read_table(path, columns, ReadLog(), encoding)
    return "text" in resolve_columns(table, columns) and select_schema(table, columns)[0] is None


def read_documents(
    path: Path, read_log: ReadLog, encoding: str | None = None, column: str | None = None
) -> list[str]:
    """Return the non-empty documents. Each ends at `<|endoftext|>`, or with its cell or file."""
    if column or is_table(path):
        columns = {"text": Column.from_option(["text"], column, "--text-column")}
        table = read_table(path, columns, read_log, encoding)
        if not (indices := resolve_columns(table, columns)):
            raise create_missing_column_error(table, "text", columns["text"])
        log_columns(table, indices, read_log)
        texts = table.get_texts(indices["text"])
    else:
        texts = [read_text(path, encoding, read_log)]
        read_log.check_spaces(path, texts[0].split("\n"))
    parts = [part.split("\n") for text in texts for part in text.split(END_MARKER)]
    bodies = [[line for _, line in remove_gutenberg_boilerplate(lines)] for lines in parts]
    removed_count = sum(map(len, parts)) - sum(map(len, bodies))
    read_log.add_count(path, "left out {} of Gutenberg's header and licence", removed_count, "line")
    documents = [text for text in map("\n".join, bodies) if text.strip()]
    if not documents:
        raise InputError(f"{path}: holds no text")
    return documents


def remove_gutenberg_boilerplate(lines: list[str]) -> list[tuple[int, str]]:
    """Return the lines between each book's start and end markers, with their numbers from 1."""
    is_body = not any(map(GUTENBERG_START.match, lines))
    body = []
    for number, line in enumerate(lines, start=1):
        if GUTENBERG_START.match(line):
            is_body = True
        elif GUTENBERG_END.match(line):
            is_body = False
        elif is_body:
            body.append((number, line))
    return body
