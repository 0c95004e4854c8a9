"""The bookkeeping of a training loop: logs, checkpoints, and when to evaluate.

The monitor never calls the loop back. A run function owns the loop, and asks it what is due:

    with TrainingMonitor(run, trainer) as monitor, monitor.track_round(epochs) as first_step:
        evaluate_if_due(monitor)
        for step in trainer.iterate_steps(epochs, first_step):
            monitor.log_and_checkpoint(step)
            evaluate_if_due(monitor)
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Self

from torch import Tensor

from data import InputError
from gpt2.fast import distributed
from gpt2.saving import Export
from tasks.batches import Example, Pair
from tasks.errors import RunError
from tasks.optimizer import describe_optimizer
from tasks.runs.checkpoint import CheckpointManager
from tasks.runs.directory import EVALUATIONS
from tasks.runs.eta import TRAINING_COST
from tasks.runs.log import StepLogger
from tasks.runs.run import Run
from tasks.runs.signals import defer_stop_signals
from tasks.trainer import Step, Trainer

# The report's curve is evaluated before the first step and during training, on one dev subset.
SUBSET_EVALUATIONS_PER_EPOCH = 4
MAX_SUBSET_EVALUATIONS = 12
MIN_SUBSET_SIZE = 8
MAX_SUBSET_SIZE = 1000
MAX_SUBSET_SIZE_ON_CPU = 200  # the first step waits for one evaluation
SUBSET_TIME_SHARE = 0.05  # of the training time, for all evaluations of the subset together

ALWAYS_HASHED_FIELDS = ("gold", "chosen", "rejected", "mismatched", "tie", "weight")


class TrainingMonitor:
    """Creating a monitor restores the run's checkpoint, if it has one, into `trainer`.

    Args:
        run: An open run. `run.state` holds the progress.
        trainer: Its `global_step` is the only step counter.
        round_count: The number of rounds. Each round has its own examples.
        extra_tensors: Tensors outside the trainer, by name, to save and restore with it.
    """

    def __init__(
        self,
        run: Run,
        trainer: Trainer,
        round_count: int = 1,
        extra_tensors: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.run = run
        self.trainer = trainer
        self.round_count = round_count
        print(f"Optimiser: {describe_optimizer(trainer.optimizer)}.")
        self.checkpoints = CheckpointManager(run.directory, trainer, extra_tensors or {})
        self.state = run.state = self.checkpoints.load_checkpoint()
        self.logger = StepLogger(run.directory, self.state)
        self.is_subset_evaluation_due = False
        self.is_epoch_evaluation_due = False
        self.is_inside_round = False

        self.has_new_reward = self.state.reward_sha256 not in ([], run.reward_sha256)
        self.state.reward_sha256 = run.reward_sha256
        if self.has_new_reward:
            self.state.best_score = None  # scores under the old reward are not comparable
            run.delete_cached_rounds("samples", first_round_index=self.state.round_index + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """Save the finished rounds if the run stops while it builds the next round's examples."""
        is_stopped = isinstance(error, KeyboardInterrupt | InputError | RunError)
        is_between_rounds = not self.is_inside_round and self.state.round_index < self.round_count
        has_unsaved_steps = self.trainer.global_step > self.checkpoints.saved_step
        if is_stopped and is_between_rounds and has_unsaved_steps:
            self.checkpoints.save_checkpoint(self.state, force=True)

    @property
    def dev_subset_size(self) -> int:
        """The size of the dev subset. It is the same at every point of the curve."""
        return self.state.dev_subset_size

    @contextmanager
    def track_round(self, epochs: Sequence[Sequence[Example]]) -> Iterator[int]:
        """Enclose the steps of one round. Inside, Ctrl-C waits for the next checkpoint.

        Args:
            epochs: The examples of each epoch. A round without examples takes no step.

        Yields:
            The number of this round's steps that were taken before the run was resumed.
        """
        state, examples = self.state, epochs[0]
        self.is_inside_round = True
        if not state.examples_sha256:
            self.run.examples_check.check_trained_tokens(self.trainer, epochs)
        self.check_same_examples(examples)
        self.run.record_resume()
        self.plan_evaluations(len(examples), len(epochs))
        if not self.run.has_eta:
            self.run.start_eta(self.trainer.scorer, examples, self.round_count)

        # A checkpoint precedes the evaluations of its step, so a resumed run starts with those.
        first_step = self.trainer.global_step - state.round_start_step
        if first_step > 0 or self.trainer.global_step == 0 or not examples:
            self.update_due_evaluations()

        self.logger.open_progress_bar(self.trainer.global_step, self.step_count)
        with closing(self.logger.progress_bar), defer_stop_signals() as self.received_signals:
            yield first_step
            self.logger.flush()
            state.round_index += 1
            state.round_start_step = self.trainer.global_step
            state.earlier_example_count += len(examples)
            state.examples_sha256 = ""
            self.run.counts["examples"] = state.earlier_example_count
            self.is_inside_round = False

    def log_and_checkpoint(self, step: Step) -> None:
        """Log `step`, and save a checkpoint if one is due. Raises KeyboardInterrupt to stop."""
        self.state.trained_example_count += len(step.batch)
        self.logger.log_step(self.trainer.global_step, step)
        self.trainer.scorer.count_work(TRAINING_COST * sum(each.size for each in step.batch))
        self.update_due_evaluations()

        must_stop = distributed.all_reduce_any(bool(self.received_signals))
        is_overdue = self.checkpoints.seconds_since_save > self.run.settings.checkpoint_seconds
        if must_stop or is_overdue or self.is_epoch_evaluation_due:
            self.logger.flush()
            self.checkpoints.save_checkpoint(self.state, force=must_stop or is_overdue)
            self.logger.start_timer()
        if must_stop:
            raise KeyboardInterrupt
        if self.is_subset_evaluation_due:
            self.logger.flush()  # so that the evaluation does not count as training time

    def record_subset_evaluation(self, metrics: dict[str, float]) -> None:
        """Add a point to the report's curve. These metrics never select a model."""
        directory, step = self.run.directory, self.trainer.global_step
        earlier_rows = [row for row in directory.read_lines(EVALUATIONS) if row["step"] < step]
        directory.write_lines(EVALUATIONS, [*earlier_rows, {"step": step, **metrics}])
        self.is_subset_evaluation_due = False
        self.logger.start_timer()

    def record_epoch_evaluation(self, score: float, metrics: dict[str, float]) -> bool:
        """Log the dev `metrics`, and return whether `score` is the highest so far."""
        state = self.state
        state.evaluated_epoch_count += 1
        state.last_evaluated_step = self.trainer.global_step
        is_best = state.best_score is None or score > state.best_score
        if is_best:
            state.best_score = score
            state.best_epoch = state.evaluated_epoch_count
        self.logger.log_epoch(self.trainer.global_step, state.evaluated_epoch_count, metrics)
        self.is_epoch_evaluation_due = False
        return is_best

    def save_best_model(self, export: Export) -> None:
        self.run.directory.write_model(export)
        self.logger.start_timer()

    def plan_evaluations(self, example_count: int, epoch_count: int) -> None:
        """Estimate the run's length from this round's, and spread the subset evaluations on it."""
        state = self.state
        self.steps_per_epoch = self.run.settings.count_steps_per_epoch(example_count)
        remaining_epoch_count = (self.round_count - state.round_index) * epoch_count
        self.step_count = state.round_start_step + remaining_epoch_count * self.steps_per_epoch

        total_epoch_count = self.round_count * epoch_count
        evaluation_count = SUBSET_EVALUATIONS_PER_EPOCH * total_epoch_count
        evaluation_count = min(evaluation_count, MAX_SUBSET_EVALUATIONS)
        self.subset_interval = max(1, math.ceil(self.step_count / evaluation_count))
        if self.trainer.global_step == 0:
            training_work = TRAINING_COST * example_count * total_epoch_count
            size = int(SUBSET_TIME_SHARE * training_work / (evaluation_count + 1))
            is_cpu = self.run.runtime.device.type == "cpu"
            max_size = MAX_SUBSET_SIZE_ON_CPU if is_cpu else MAX_SUBSET_SIZE
            state.dev_subset_size = min(max(size, MIN_SUBSET_SIZE), max_size)

    def update_due_evaluations(self) -> None:
        state, step = self.state, self.trainer.global_step
        is_subset_step = step % self.subset_interval == 0 or step == self.step_count
        has_subset = self.run.is_main_process and state.dev_subset_size > 0
        self.is_subset_evaluation_due = is_subset_step and has_subset

        ends_epoch = (step - state.round_start_step) % max(1, self.steps_per_epoch) == 0
        has_new_steps = step > state.last_evaluated_step
        self.is_epoch_evaluation_due = ends_epoch and has_new_steps

    def check_same_examples(self, examples: Sequence[Example]) -> None:
        """Refuse to resume a round on other examples, unless a new reward explains them."""
        expected, actual = self.state.examples_sha256, hash_examples(examples)
        if expected not in ("", actual):
            if not self.has_new_reward:
                raise RunError(
                    "cannot resume: the current code builds other examples than the run began "
                    "with. Restore the earlier code, or start again with --overwrite."
                )
            print(
                f"The new reward changes the pairs, so round {self.state.round_index + 1} restarts."
            )
            self.state.round_start_step = self.trainer.global_step
        self.state.examples_sha256 = actual


def hash_examples(examples: Sequence[Example]) -> str:
    """Hash the tokens and the pairs. A new field of `Pair` counts only where it is set."""
    digest = hashlib.sha256()
    for example in examples:
        pairs = [_get_hashed_values(pair) for pair in example.pairs]
        digest.update(repr((example.prompt, example.answers, pairs)).encode())
    return digest.hexdigest()


def _get_hashed_values(pair: Pair) -> tuple[object, ...]:
    return tuple(
        value
        for name, value in zip(pair._fields, pair, strict=True)
        if name in ALWAYS_HASHED_FIELDS or value != pair._field_defaults.get(name)
    )
