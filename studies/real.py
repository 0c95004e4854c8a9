"""Runs on real GPT-2: the scripts' own runs, cached and shared by the studies."""

import contextlib
import io
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from studies.runner import MetricTable, stack_metrics
from tasks.generation.generator import TextGenerator
from tasks.options import SonnetOptions, TextOptions
from tasks.runs.directory import RunDirectory
from tasks.sonnet.run import Sonnets
from tasks.text.steering import SampleGroup, Steering

# In one round, every loss learns from the same samples, and no best round is picked.
# As in the paper, a tie counts as much as a clear pair.
STEERING: dict[str, Any] = {"demo": True, "rounds": 1, "prompts_per_round": 256, "tie_weight": 1}


class SteeringOnSharedSamples(Steering):
    """All runs of a seed would draw the same first samples, so the first run draws them for all."""

    def __init__(self, options: TextOptions, shared: RunDirectory) -> None:
        super().__init__(options)
        self.shared = shared

    def sample_round(
        self, round_index: int, policy: TextGenerator, directory: RunDirectory
    ) -> list[SampleGroup]:
        return super().sample_round(round_index, policy, directory if round_index else self.shared)


class RealRuns:
    def __init__(self, out: Path, seeds: Sequence[int], common: dict[str, Any]) -> None:
        self.seeds = seeds
        self.common = common  # options for every run
        model = re.sub(r"[^\w-]+", "-", str(common.get("model", "default"))).strip("-")
        self.directory = RunDirectory(out / f"real-{model}")

    def run_steering(self, **settings: Any) -> list[RunDirectory]:
        """`train_text.py --demo`, once for each seed."""

        def start_run(**overrides: Any) -> None:
            shared = RunDirectory(self.directory.path / f"samples,seed={overrides['seed']}")
            SteeringOnSharedSamples(TextOptions(**STEERING | overrides), shared).run()

        return [
            self.run_once("steering", start_run, settings | {"seed": seed}) for seed in self.seeds
        ]

    def run_sonnets(
        self, evaluate_best_model: Callable[[Sonnets, RunDirectory], None], **settings: Any
    ) -> list[RunDirectory]:
        """`train_sonnet.py`, once for each seed. Each model is evaluated before it is deleted."""

        def start_run(**overrides: Any) -> None:
            task = Sonnets(SonnetOptions(**overrides))
            evaluate_best_model(task, task.run())

        return [
            self.run_once("sonnets", start_run, settings | {"seed": seed}) for seed in self.seeds
        ]

    def run_once(
        self, task: str, start_run: Callable[..., None], settings: dict[str, Any]
    ) -> RunDirectory:
        settings = {key: value for key, value in settings.items() if (key, value) != ("swap", 0)}
        name = ",".join([task, *(f"{key}={value}" for key, value in sorted(settings.items()))])
        directory = RunDirectory(self.directory.path / name)
        if directory.model.exists() or not directory.finished:
            print(f"Running {name}.", flush=True)
            with contextlib.redirect_stdout(io.StringIO()):
                start_run(**settings | self.common, out=directory.path, resume=True)
            shutil.rmtree(directory.model)  # the models of one study would fill gigabytes
        return directory


def read_dev_metrics(directories: Sequence[RunDirectory]) -> MetricTable:
    """Each number under `dev` in metrics.json, as (seeds,)."""
    devs = (directory.read_json("metrics.json")["dev"] for directory in directories)
    return stack_metrics(
        [{k: v for k, v in dev.items() if isinstance(v, int | float)} for dev in devs]
    )
