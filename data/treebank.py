"""The labelled phrases of the Stanford Sentiment Treebank, from its parse trees."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from data import InputError
from data.files import read_text
from data.labelled import Record, get_text_key
from data.read_log import ReadLog, format_count

MIN_PHRASE_WORDS = 4
# The start of a node with its label, the end of a node, or a word. In `(3 (2 A) (4 delight))`
# the words are separated by ordinary spaces only: `8 1\/2` with a no-break space is one word.
TREE_TOKEN = re.compile(r"\(([0-4]) |(\))|([^() ]+|\()")


def read_phrases(
    path: Path,
    read_log: ReadLog,
    held_out: Iterable[Record] = (),
    sentences: Iterable[Record] | None = None,
) -> list[Record]:
    """Return each distinct sentence, and each distinct phrase of MIN_PHRASE_WORDS or more words.

    Args:
        path: A file with one tree on each line.
        read_log: Receives the counts.
        held_out: Texts that equal one of these are left out.
        sentences: Only the trees of these sentences are used. None uses every tree.
    """
    sentence_keys = None if sentences is None else {get_text_key(row.texts) for row in sentences}
    records: dict[str, Record] = {}
    for line, nodes in _iterate_trees(path, read_log):
        _, sentence = nodes[0]
        if sentence_keys is not None and get_text_key([sentence]) not in sentence_keys:
            continue
        for label, text in nodes:
            if text not in records and (text == sentence or len(text.split()) >= MIN_PHRASE_WORDS):
                records[text] = Record(str(len(records)), (text,), label, line)
    held_out_keys = {get_text_key(record.texts) for record in held_out}
    phrases = [row for row in records.values() if get_text_key(row.texts) not in held_out_keys]
    read_log.add(
        f"{path}: {format_count(len(phrases), 'labelled phrase')}; left out "
        f"{len(records) - len(phrases):,} that equal a dev or test text."
    )
    return phrases


def _iterate_trees(path: Path, read_log: ReadLog) -> Iterator[tuple[int, list[tuple[str, str]]]]:
    """Yield each tree's line number, and the label and text of its nodes, the root first."""
    for line, tree in enumerate(read_text(path, read_log=read_log).split("\n"), start=1):
        if not tree.strip():
            continue
        try:
            nodes = list(_iterate_nodes(tree.strip()))
        except ValueError as error:
            raise InputError(
                f"{path}, line {line}: expected a tree such as (3 (2 A) (4 delight)), "
                f"got {tree[:40]!r} ({error})."
            ) from error
        yield line, [(label, " ".join(words)) for label, words in reversed(nodes)]


def _iterate_nodes(tree: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the label and the words of each node, children before their parent."""
    words: list[str] = []
    open_nodes: list[tuple[str, int]] = []  # the label and the index of the first word
    for label, end, word in TREE_TOKEN.findall(tree):
        if label and (open_nodes or not words):
            open_nodes.append((label, len(words)))
        elif not open_nodes or word == "(":
            raise ValueError("text outside the root node, or a label that is not 0 to 4")
        elif end:
            node_label, start = open_nodes.pop()
            yield node_label, words[start:]
        else:
            words.append(word)
    if open_nodes:
        raise ValueError("a parenthesis is not closed")
