"""An early warning for a run that will take hours."""

import time

from tqdm import tqdm

LONG_RUN_SECONDS = 3600
WARMUP_SECONDS = 5  # excluded from the estimate
MIN_TIMED_SECONDS = 15
TRAINING_COST = 3  # training on a token takes about this many times as long as scoring it
ADVICE = (
    "To shorten it, use --limit N, fewer --epochs, --model distilgpt2, a GPU, or for a classifier "
    "--lm-weight 0 or --fine-tune-mode last-linear-layer. Ctrl-C stops it; --resume continues it."
)


class EtaEstimator:
    """Work is counted in scored tokens, so the passes before training already give an estimate."""

    def __init__(self, total_work: float) -> None:
        self.remaining_work = total_work
        self.start_time = time.monotonic()
        self.first_sample: tuple[float, float] | None = None  # (time, remaining work) after warm-up

    def count_work(self, work: float) -> None:
        """Subtract `work`, and print the warning, once, if the rest will take too long."""
        self.remaining_work -= work
        if self.remaining_work <= 0:
            return
        now = time.monotonic()
        if now < self.start_time + WARMUP_SECONDS:
            return
        if self.first_sample is None:
            self.first_sample = (now, self.remaining_work)
        first_time, first_remaining_work = self.first_sample
        timed_seconds = now - first_time
        timed_work = first_remaining_work - self.remaining_work
        if timed_seconds < MIN_TIMED_SECONDS or timed_work <= 0:
            return
        remaining_seconds = self.remaining_work * timed_seconds / timed_work
        if remaining_seconds > LONG_RUN_SECONDS:
            hours = remaining_seconds / 3600
            tqdm.write(f"This run will take about {hours:.1f} more hours. {ADVICE}")
            self.remaining_work = 0
