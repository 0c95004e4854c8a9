"""Writes each step's metrics to `log.jsonl` and the progress bar."""

import math
import time

from gpt2.progress import create_progress_bar
from tasks.errors import RunError
from tasks.runs.checkpoint import TrainerState
from tasks.runs.directory import RunDirectory
from tasks.trainer import Metrics, Step

MAX_LOGGED_STEPS = 200  # for a run; longer runs log at regular intervals
FLUSH_INTERVAL_SECONDS = 1


class StepLogger:
    """Reading a value synchronises with the GPU, so metrics are buffered and read in batches.

    It also adds the time between `start_timer` and `flush` to `state.training_seconds`.
    """

    def __init__(self, directory: RunDirectory, state: TrainerState) -> None:
        self.directory = directory
        self.state = state
        self.buffered_steps: list[tuple[int, float, Metrics]] = []
        self.latest_metrics: Metrics | None = None  # None if no step was taken since the flush
        self.start_timer()

    def open_progress_bar(self, global_step: int, step_count: int) -> None:
        """Show the bar for a run that has taken `global_step` of about `step_count` steps."""
        self.logging_interval = max(1, math.ceil(step_count / MAX_LOGGED_STEPS))
        self.progress_bar = create_progress_bar("training", step_count, "step", initial=global_step)
        self.start_timer()

    def start_timer(self) -> None:
        self.timer_start = time.perf_counter()

    def log_step(self, global_step: int, step: Step) -> None:
        if (global_step - 1) % self.logging_interval == 0:
            self.buffered_steps.append((global_step, step.learning_rate, step.metrics))
        self.latest_metrics = step.metrics
        self.progress_bar.update()
        if time.perf_counter() - self.timer_start > FLUSH_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Wait for the steps so far, count their time, and write their metrics."""
        if self.latest_metrics is None:
            return
        self.progress_bar.set_postfix(loss=self.latest_metrics["loss"].item(), refresh=False)
        self.state.training_seconds += time.perf_counter() - self.timer_start
        for global_step, learning_rate, metrics in self.buffered_steps:
            values = {name: value.item() for name, value in metrics.items()}
            if not math.isfinite(values["loss"]):
                raise RunError.diverged(global_step)
            self.directory.append_log({"step": global_step, "lr": learning_rate, **values})
            if global_step == 1:
                self.state.first_loss = values["loss"]
        self.buffered_steps.clear()
        self.latest_metrics = None
        self.start_timer()

    def log_epoch(self, global_step: int, epoch: int, dev_metrics: dict[str, float]) -> None:
        self.directory.append_log({"step": global_step, "epoch": epoch, "dev": dev_metrics})
        values = ", ".join(f"dev {name} {value:.4f}" for name, value in dev_metrics.items())
        self.progress_bar.write(f"epoch {epoch}: {values}")
        self.start_timer()
