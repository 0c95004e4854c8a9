"""Poems from a file: under numbered headings, between markers or blank lines, or in a table."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from data import InputError
from data.cells import parse_nested
from data.columns import ID, create_missing_column_error, log_columns, resolve_columns
from data.documents import remove_gutenberg_boilerplate
from data.files import read_text
from data.read_log import ReadLog, format_count
from data.tables import Column, is_table, read_table

OPENING_LINES = 3
SONNET_LINES = 14
SONNET_STANZAS = [(4, 4, 4, 2), (4, 4, 3, 3), (4, 4, 6), (8, 6), (12, 2)]
NUMERAL = r"(?i:sonnet\s+)?(\d+|(?=[CLXVI])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3}))"
HEADING = re.compile(rf"{NUMERAL}\.?", re.I)
TITLED_HEADING = re.compile(rf"{NUMERAL}(?:[.:]| [-–—]) \S.*")
YEAR = re.compile(r"(1\d|20)\d\d\.?")
MARKER = re.compile(r"<\|(?:start|end)oftext\|>|</?s>")
SPEAKER = re.compile(r"\w+( \w+){0,2}:|[A-Z]{2,}( [A-Z]+){0,2}\.")
POEM_NAMES = ["poem", "sonnet", "text", "content", "verse", "lines"]
PLAIN_TEXT_ADVICE = "To train on it as plain text, use `python train_text.py --train {}`."

type Line = tuple[int, str]  # its number in the file, and its text


class Poem(NamedTuple):
    id: str
    lines: tuple[str, ...]
    line: int = 0  # where it starts in its file

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    @property
    def opening(self) -> str:
        """The prompt. It ends in a newline, so its tokens are the same with the rest after it."""
        return join_lines(self.lines[:OPENING_LINES])

    @property
    def ending(self) -> str:
        return "\n".join(self.lines[OPENING_LINES:])


def split_verse_lines(text: str) -> list[str]:
    """Return the non-empty lines, without indentation."""
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def join_lines(lines: Iterable[str]) -> str:
    """Return the start of an unfinished poem: the last line has a newline too."""
    return "".join(f"{line}\n" for line in lines)


def read_poems(
    path: Path,
    read_log: ReadLog | None = None,
    encoding: str | None = None,
    openings_allowed: bool = True,
    column: str | None = None,
) -> list[Poem]:
    """Read poems. Unless `openings_allowed`, each needs more than OPENING_LINES lines."""
    read_log = read_log or ReadLog()
    min_lines = 1 if openings_allowed else OPENING_LINES + 1
    if column or is_table(path):
        poems = _read_table_poems(path, read_log, encoding, column)
    else:
        body = remove_gutenberg_boilerplate(read_text(path, encoding, read_log).split("\n"))
        lines = [(number, " ".join(text.split())) for number, text in body]
        if not openings_allowed:
            _refuse_play_or_prose(path, lines)
        poems = _build_poems(path, _split_poems(path, lines, read_log), read_log)
        if any(poem.ending for poem in poems):
            min_lines = max(min_lines, 2)  # one line is the title of a sequence of poems
    short = [poem for poem in poems if len(poem.lines) < min_lines]
    if 2 * len(short) > len(poems):
        raise InputError(
            f"{path}, line {short[0].line}: a poem needs more than its opening of {OPENING_LINES} "
            f"lines. Openings alone go in --test. {PLAIN_TEXT_ADVICE.format(path)}"
        )
    if short:
        message = f"skipped {{}} of fewer than {min_lines} lines, first at line {short[0].line}"
        read_log.add_count(path, message, len(short), "block")
    poems = [poem for poem in poems if len(poem.lines) >= min_lines]
    if not poems:
        raise InputError(f"{path}: no poems found. Put a blank line between one poem and the next.")
    sizes = sorted({len(poem.lines) for poem in poems})
    size_range = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
    read_log.add(f"{path}: {format_count(len(poems), 'poem')} of {size_range} lines.")
    return poems


def _read_table_poems(
    path: Path, read_log: ReadLog, encoding: str | None, column: str | None
) -> list[Poem]:
    """Read one poem from each row: a text, or a list of lines."""
    columns = {"poem": Column.from_option(POEM_NAMES, column, "--text-column"), "id": ID}
    table = read_table(path, columns, read_log, encoding)
    indices = resolve_columns(table, columns)
    if "poem" not in indices:
        raise create_missing_column_error(table, "poem", columns["poem"])
    log_columns(table, indices, read_log)
    poems = []
    for number, (line, cells) in enumerate(table.rows, start=1):
        text = cells[indices["poem"]]
        parts = parse_nested(text) or [text]
        if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
            raise InputError(f"{path}, line {line}: expected text or lines, got {text[:40]!r}")
        name = cells[indices["id"]].strip() if "id" in indices else ""
        if verse := split_verse_lines(MARKER.sub("", "\n".join(parts))):
            poems.append(Poem(name or str(number), tuple(verse), line))
    read_log.add_count(path, "skipped {} without a poem", len(table.rows) - len(poems))
    return poems


def _split_poems(path: Path, lines: list[Line], read_log: ReadLog) -> list[tuple[str, list[Line]]]:
    """Return each poem's id and lines. Headings divide poems, or else markers, or blank lines."""
    # A year alone is a date, unless years are the headings or the poems' numbers reach them.
    texts = [text for _, text in lines if text]
    years = [index for index, text in enumerate(texts) if YEAR.fullmatch(text)]
    if {"999", "999."}.isdisjoint(texts) and not (len(years) > 1 and years[0] < OPENING_LINES):
        read_log.add_count(path, "left out {}", len(years), "date")
        lines = [(number, "" if YEAR.fullmatch(text) else text) for number, text in lines]

    sections: list[list[Line]] = [[]]  # between markers
    for number, text in lines:
        first, *rest = MARKER.split(text)
        sections[-1].append((number, first.strip()))
        sections += [[(number, piece.strip())] for piece in rest]
    read_log.add_count(path, "left out {} such as <|endoftext|>", len(sections) - 1, "marker")
    lines = [line for section in sections for line in [*section, (0, "")]]

    headings = _find_headings(lines)
    if headings:
        bounds = pairwise([*headings, len(lines)])
        parts = [(headings[start], lines[start + 1 : end]) for start, end in bounds]
    else:
        blocks = [section for section in sections if any(text for _, text in section)]
        blocks = blocks if len(blocks) > 1 else _join_stanzas(_split_at_blank_lines(lines))
        parts = [(str(number), block) for number, block in enumerate(blocks, start=1)]
    used = {line for _, part in parts for line in part} | {lines[index] for index in headings}
    if unused := [line for line in lines if line[1] and line not in used]:
        message = (
            f"left out {{}} outside the poems, first line {unused[0][0]}: {unused[0][1][:40]!r}"
        )
        read_log.add_count(path, message, len(unused), "line")
    parts = [(name, [line for line in part if line[1]]) for name, part in parts]
    return [(name, verse) for name, verse in parts if verse]


def _find_headings(lines: list[Line]) -> dict[int, str]:
    """Return the number of each heading by its index in `lines`. It follows a blank line."""
    texts = ["", *(text for _, text in lines), ""]
    plain, titled = {}, {}
    for index, (above, text, below) in enumerate(zip(texts, texts[1:], texts[2:], strict=False)):
        if above:
            continue
        if match := HEADING.fullmatch(text):
            plain[index] = match[1]
        elif (match := TITLED_HEADING.fullmatch(text)) and not TITLED_HEADING.fullmatch(below):
            titled[index] = match[1]  # consecutive ones are a table of contents
    return dict(sorted((plain | titled).items())) if len(plain) + len(titled) > 1 else plain


def _split_at_blank_lines(lines: list[Line]) -> list[list[Line]]:
    runs = groupby(lines, key=lambda line: bool(line[1]))
    return [list(block) for has_text, block in runs if has_text]


def _join_stanzas(blocks: list[list[Line]]) -> list[list[Line]]:
    """Join the stanzas of each sonnet, and leave out titles and other blocks of 1 or 2 lines."""
    if all(len(block) < OPENING_LINES for block in blocks):
        return blocks
    blocks = [block for block in blocks if len(block) > 1]
    poems = []
    while blocks:
        sizes = tuple(len(block) for block in blocks[:4])
        count = next((len(shape) for shape in SONNET_STANZAS if sizes[: len(shape)] == shape), 1)
        poems.append([line for block in blocks[:count] for line in block])
        del blocks[:count]
    return [poem for poem in poems if len(poem) >= OPENING_LINES]


def _build_poems(path: Path, parts: list[tuple[str, list[Line]]], read_log: ReadLog) -> list[Poem]:
    """Remove each title-like first line that most poems have, is set apart, or heads a sonnet."""
    candidates = [_starts_like_title([text for _, text in verse]) for _, verse in parts]
    are_usual = sum(candidates) >= max(2, 0.7 * len(parts))
    poems, titles = [], []
    for (name, verse), is_candidate in zip(parts, candidates, strict=True):
        numbers, texts = zip(*verse, strict=True)
        for number, text in verse:
            if text != "I" and HEADING.fullmatch(text):
                raise InputError(
                    f"{path}, line {number}: {text!r} looks like a heading inside a poem. "
                    "Put a blank line above it, or remove it."
                )
        is_apart = is_candidate and numbers[1] - numbers[0] > numbers[2] - numbers[1]
        if is_candidate and (are_usual or is_apart or len(verse) == SONNET_LINES + 1):
            titles.append(texts[0])
            texts = texts[1:]
        poems.append(Poem(name, texts, numbers[0]))
    if titles:
        read_log.add_count(path, f"left out {{}}, such as {titles[0][:40]!r}", len(titles), "title")
    return poems


def _starts_like_title(texts: list[str]) -> bool:
    """Return whether the first line is short, or the only one in title case."""
    first, *verse = texts
    if len(verse) < OPENING_LINES or first.endswith((",", ";", "-", "—")):
        return False
    is_short = len(first) < 0.6 * median(map(len, verse))
    return is_short or (_is_title_case(first) and not any(map(_is_title_case, verse)))


def _is_title_case(text: str) -> bool:
    long_words = [word for word in text.split() if len(word) > 3]
    return len(long_words) > 1 and all(word[0].isupper() for word in long_words)


def _refuse_play_or_prose(path: Path, lines: list[Line]) -> None:
    blocks = _split_at_blank_lines(lines)
    speakers = Counter(match[0] for block in blocks if (match := SPEAKER.match(block[0][1])))
    speech_count = sum(count for count in speakers.values() if count > 1)
    is_play = len(speakers) > 1 and 2 * speech_count > len(blocks)
    # Prose has very long lines, or is wrapped in the middle of its sentences.
    texts = [text for _, text in lines if text]
    prose_count = sum(len(text) > 120 or (len(text) > 60 and text[0].islower()) for text in texts)
    if is_play or 2 * prose_count > len(texts):
        kind = "a play" if is_play else "prose"
        advice = PLAIN_TEXT_ADVICE.format(path)
        raise InputError(f"{path}: this looks like {kind}, not like poems. {advice}")
