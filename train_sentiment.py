"""Fine-tune GPT-2 to classify sentiment.

`--help` shows examples. The options and their defaults are in tasks/options/sentiment.py.
The task is in tasks/sentiment.py, and the steps of a run are in tasks/classification/run.py.
"""

from tasks.commands import command
from tasks.options import SentimentOptions
from tasks.runs.seeds import iterate_seeds


@command
def main() -> None:
    options = SentimentOptions.parse()
    from tasks.sentiment import Sentiment  # a slow import, so it follows validation

    for run_options in iterate_seeds(options):
        Sentiment(run_options).run()


if __name__ == "__main__":
    main()
