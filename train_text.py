"""Fine-tune GPT-2 on plain text, instructions or preferences, or towards a reward.

`--help` shows examples. The options and their defaults are in tasks/options/text.py.
The tasks are in tasks/text/steering.py, tasks/text/plain.py and tasks/generation/answers.py, and
the steps of a run are in tasks/generation/run.py.
"""

from tasks.commands import command
from tasks.options import TextOptions
from tasks.runs.seeds import iterate_seeds


@command
def main() -> None:
    options = TextOptions.parse()
    from tasks.text import create_text_task  # a slow import, so it follows validation

    for run_options in iterate_seeds(options):
        create_text_task(run_options).run()


if __name__ == "__main__":
    main()
