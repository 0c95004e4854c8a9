"""The tasks of train_text.py: `steering.py`, `plain.py`, and ../generation/answers.py."""

from data import InputError
from data.documents import is_corpus
from tasks.generation.answers import Answers
from tasks.options import TextOptions
from tasks.text.plain import PlainText
from tasks.text.steering import Steering


def create_text_task(options: TextOptions) -> Steering | Answers | PlainText:
    """Choose the task from `options` and from the schema of the first data file, and read it."""
    if options.steers:
        return Steering(options)
    if options.preferences:
        return Answers(options)
    path = options.train
    if not options.epochs:  # evaluation needs no training file
        path = options.train or options.dev or options.test
    if not path:
        raise InputError("give --train, --preferences, or --prompts with --reward; or try --demo")
    if is_corpus(path, options.encoding, options.text_column):
        return PlainText(options)
    return Answers(options)
