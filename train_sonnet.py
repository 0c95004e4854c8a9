"""Fine-tune GPT-2 to continue sonnets.

`--help` shows examples. The options and their defaults are in tasks/options/sonnet.py.
The task is in tasks/sonnet/run.py, and the steps of a run are in tasks/generation/run.py.
"""

from tasks.commands import command
from tasks.options import SonnetOptions
from tasks.runs.seeds import iterate_seeds


@command
def main() -> None:
    options = SonnetOptions.parse()
    from tasks.sonnet import create_sonnet_task  # a slow import, so it follows validation

    for run_options in iterate_seeds(options):
        create_sonnet_task(run_options).run()


if __name__ == "__main__":
    main()
