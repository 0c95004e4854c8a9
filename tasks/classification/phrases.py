"""`--phrases`: the treebank's labelled phrases as additional training records."""

from collections.abc import Sequence
from pathlib import Path

from data import InputError
from data.labelled import Record, get_text_key
from data.read_log import ReadLog, format_count
from data.treebank import read_phrases


def read_training_phrases(
    path: Path, training: Sequence[Record], held_out: Sequence[Record], read_log: ReadLog
) -> list[Record]:
    """Return each phrase in the trees of `path` that occurs in at least one `training` sentence.

    A phrase that equals a `held_out` sentence is never returned. Nor is one that equals a
    `training` sentence, which is trained on already.
    """
    candidates = read_phrases(path, read_log, held_out, sentences=training)
    training_keys = {get_text_key(record.texts) for record in training}
    phrases = [record for record in candidates if get_text_key(record.texts) not in training_keys]
    if not phrases:
        raise InputError(f"--phrases: {path} has no phrase of any of the training sentences")
    read_log.add(
        f"Added {format_count(len(phrases), 'phrase')} to "
        f"{format_count(len(training), 'training sentence')}."
    )
    return phrases
