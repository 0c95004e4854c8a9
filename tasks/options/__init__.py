"""The options of the training scripts. An option that is given has an effect or is refused.

Each task has a module here, with its own options and its tuned defaults. base.py has what all
tasks share, and says in which order the sources of a value apply.
"""

from tasks.options.base import Options
from tasks.options.classification import ClassifierOptions
from tasks.options.generation import GenerationOptions
from tasks.options.paraphrase import ParaphraseOptions
from tasks.options.sentiment import SentimentOptions
from tasks.options.sonnet import SonnetOptions
from tasks.options.text import TextOptions

__all__ = [
    "ClassifierOptions",
    "Options",
    "ParaphraseOptions",
    "SentimentOptions",
    "SonnetOptions",
    "TextOptions",
    "GenerationOptions",
]
