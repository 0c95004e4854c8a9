"""Fine-tune GPT-2 to tell whether two questions mean the same.

`--help` shows examples. The options and their defaults are in tasks/options/paraphrase.py.
The task is in tasks/paraphrase.py, and the steps of a run are in tasks/classification/run.py.
"""

from tasks.commands import command
from tasks.options import ParaphraseOptions
from tasks.runs.seeds import iterate_seeds


@command
def main() -> None:
    options = ParaphraseOptions.parse()
    from tasks.paraphrase import Paraphrase  # a slow import, so it follows validation

    for run_options in iterate_seeds(options):
        Paraphrase(run_options).run()


if __name__ == "__main__":
    main()
