"""The steps before and after a training loop. A run function calls them from top to bottom."""

import gc
import io
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data import InputError
from data.preferences import Preference
from data.read_log import ReadLog
from gpt2 import GPT2, ModelError, Runtime, fingerprint
from gpt2.fast import distributed
from gpt2.fast.checks import verify_and_prepare_model
from gpt2.lora import add_lora, freeze_stock_weights
from tasks import preferences
from tasks.batches import Example
from tasks.runs.checkpoint import TrainerState
from tasks.runs.config import check_resumable, create_config, list_weight_files
from tasks.runs.directory import ReadOnlyRunDirectory, RunDirectory
from tasks.runs.eta import TRAINING_COST, EtaEstimator
from tasks.runs.locking import clean_up_finished_run, open_output_directory
from tasks.runs.migrations import ResumedExamplesCheck, must_keep_recorded_pairs
from tasks.runs.models import ModelSource, load_starting_model
from tasks.runs.report import format_summary, write_report
from tasks.runs.settings import RunSettings
from tasks.scoring import Scorer, TextScorer


class Run:
    """One run of a task: its directory, its device, its models and its results.

    Args:
        settings: The run's options.
        files: The data files by role, such as `train`. Their hashes may not change on resume.
        read_log: What the readers reported. `start` prints it.
        inputs: The texts of each evaluated split. Their hashes show which runs are comparable.
        extra_config: More entries for `config.json`. They may change on resume.
        reward_sha256: The hash of each reward. A resumed run rescores if these have changed.
    """

    def __init__(
        self,
        settings: RunSettings,
        files: Mapping[str, Path],
        read_log: ReadLog,
        inputs: Mapping[str, Sequence[object]],
        extra_config: Mapping[str, Any] | None = None,
        reward_sha256: Sequence[str] = (),
    ) -> None:
        self.start_time = time.perf_counter()
        self.settings = settings
        self.files = files
        self.read_log = read_log
        self.inputs = inputs
        self.extra_config = dict(extra_config or {})
        self.reward_sha256 = list(reward_sha256)
        self.directory = RunDirectory(settings.get_output_directory(latest=settings.resume))
        self.is_main_process = distributed.RANK == 0
        self.is_resumed = False
        self.state = TrainerState()  # a TrainingMonitor replaces it with the checkpoint's
        self.counts: dict[str, int] = {"examples": 0}  # for metrics.json, under `train`
        self.has_eta = False

    def start(self) -> bool:
        """Print what was read, choose the device, and return whether there is work to do."""
        settings = self.settings
        if settings.seeds:
            raise InputError("for --seeds, run the task in `for options in iterate_seeds(options)`")
        print("\n".join(self.read_log.lines))
        if settings.dry_run:
            print("A dry run stops here.")
            return False
        if is_run(settings.model):
            warn_if_unfinished(RunDirectory(settings.model))
        self.runtime = Runtime.choose(
            settings.device,
            settings.precision,
            settings.plain,
            settings.cuda_graphs,
            settings.compile,
        )
        self.config = create_config(settings, self.runtime, self.files, self.inputs)
        self.config |= self.extra_config
        if self.reward_sha256:
            self.config["reward_sha256"] = self.reward_sha256

        self.is_resumed = settings.resume and (self.directory.path / "config.json").exists()
        is_checked = self.is_resumed and self.is_main_process
        self.examples_check = ResumedExamplesCheck(self.directory.path, is_checked)
        if self.is_resumed:
            check_resumable(self.directory, self.config, settings)
            if self.directory.finished:
                if self.is_main_process:
                    clean_up_finished_run(self.directory)
                print(f"{self.directory.path} has already finished.")
                return False
        distributed.barrier()
        return True

    @contextmanager
    def open(self) -> Iterator[RunDirectory]:
        """Lock the run's directory and write `config.json`. Only rank 0 ever writes to it."""
        settings = self.settings
        if self.is_main_process:
            input_paths = [*self.files.values(), *list_weight_files(settings)]
            with open_output_directory(self.directory, self.config, settings, input_paths):
                if self.is_resumed:
                    self.invalidate_changed_rewards()
                distributed.barrier()
                print(f"Running on {self.runtime}. Writing to {self.directory.path}.")
                yield self.directory
        else:
            distributed.barrier()  # until rank 0 has created the directory
            self.directory = ReadOnlyRunDirectory(settings.get_output_directory(latest=True))
            yield self.directory
        distributed.barrier()
        print(f"Done. The report is in {self.directory.path / 'report.html'}")

    def load_model(self, source: ModelSource, decodes: bool) -> GPT2:
        """Return the policy on the device, with only the weights of --fine-tune-mode trainable.

        Args:
            source: A model's name or directory, or a `Config` for random weights.
            decodes: Whether the run generates text, so that the KV cache must be verified.
        """
        self.model_source = source
        self.decodes = decodes
        settings = self.settings
        model = load_starting_model(source, settings, settings.dropout)
        torch.manual_seed(settings.seed)
        if settings.fine_tune_mode == "lora":
            add_lora(model, settings.lora_rank)
        if settings.fine_tune_mode == "added-weights":
            freeze_stock_weights(model)
            if decodes and not any(weight.requires_grad for weight in model.parameters()):
                raise InputError(
                    "--fine-tune-mode added-weights: the model has no added weight to train. "
                    "Add one (see docs/recipes.md), or use full-model or lora."
                )
        self.runtime = verify_and_prepare_model(model, self.runtime, decodes)
        if settings.epochs:
            self.check_same_model_outputs(model)
        return model

    def check_same_model_outputs(self, model: GPT2) -> None:
        """Refuse to resume if the starting weights now give other outputs on a fixed input."""
        actual = fingerprint.compute_probe_outputs(model)
        expected = self.directory.load_or_compute_tensor("probe", lambda: actual)
        if not fingerprint.outputs_match(actual, expected):
            raise ModelError(
                f"{self.directory.path}: cannot resume, because the model's code has changed what "
                "it computes. Restore the earlier code, or start again with --overwrite."
            )

    @cached_property
    def reference_model(self) -> GPT2:
        """A copy of the starting model on the device, without dropout. Loaded on first use."""
        with redirect_stderr(io.StringIO()):  # loading the policy has printed the same notices
            model = load_starting_model(self.model_source, self.settings, dropout=0.0)
            verify_and_prepare_model(model, self.runtime, self.decodes)
        return model.eval()

    def add_reference_scores(self, examples: Sequence[Example], policy: Scorer, name: str) -> None:
        """Set each example's `reference`: its answers' log-probabilities (answers,) at the start.

        Args:
            examples: They are scored once, instead of at every step.
            policy: The scorer that is trained.
            name: The scores' name in the cache: the round's index, or `dev`.
        """
        if not examples:
            return
        scores = self.directory.load_or_compute_tensor(
            f"reference-{name}", lambda: self.compute_reference_scores(examples, policy)
        )
        if self.examples_check.is_pending and name == "0":
            actual_scores = self.compute_reference_scores(examples, policy)
            self.examples_check.check_reference_scores(scores, actual_scores)
        answer_counts = [len(example.answers) for example in examples]
        if len(scores) != sum(answer_counts):
            raise InputError(
                f"{self.directory.path}: cannot resume, because the run began with other examples: "
                f"it scored {len(scores)} answers, and now there are {sum(answer_counts)}. "
                "Restore the earlier code, or start again with --overwrite."
            )
        for example, reference in zip(examples, scores.split(answer_counts), strict=True):
            example.reference = reference

    def compute_reference_scores(self, examples: Sequence[Example], policy: Scorer) -> Tensor:
        """Until its first step the policy is the reference model, so no copy need be loaded."""
        scorer = policy
        if self.state.trained_example_count > 0:
            scorer = TextScorer(self.reference_model, policy.runtime, policy.token_budget)
        return torch.cat(scorer.score(examples, "reference scores"))

    def record_pairs(self, groups: Sequence[Sequence[Preference]], round_index: int = 0) -> None:
        """Write a round's pairs to `preferences.jsonl`, and count the pairs of all rounds."""
        rows = [preferences.serialize_preference(pair) for group in groups for pair in group]
        self.examples_check.check_pairs(rows)
        all_rows = rows
        if not must_keep_recorded_pairs(self.directory.path):
            all_rows = self.directory.write_round("preferences.jsonl", rows, round_index)
        tied_count = sum(bool(row["tie"]) for row in all_rows)
        self.counts |= {"clear_pairs": len(all_rows) - tied_count, "tied_pairs": tied_count}

    def start_eta(self, scorer: Scorer, examples: Sequence[Example], round_count: int = 1) -> None:
        """Time `scorer` from now on, and print a warning if training on `examples` will be long."""
        pass_count = TRAINING_COST * self.settings.epochs * round_count
        if self.settings.fine_tune_mode == "last-linear-layer":
            pass_count = 1  # the frozen model reads each text once
        token_count = sum(example.size for example in examples)
        scorer.count_work = EtaEstimator(pass_count * token_count).count_work
        self.has_eta = True

    def invalidate_changed_rewards(self) -> None:
        """Delete the cached values that depend on a reward, if the reward has changed."""
        saved_config = self.directory.read_config()
        if saved_config.get("reward_sha256", self.reward_sha256) == self.reward_sha256:
            return
        print("The reward has changed, so the samples are rescored and the best score is reset.")
        self.delete_cached_rounds("rewards")
        self.delete_cached_rounds("reference")
        self.directory.write_json(
            "config.json", saved_config | {"reward_sha256": self.reward_sha256}
        )

    def delete_cached_rounds(self, name: str, first_round_index: int = 0) -> None:
        """Delete the files `state/NAME-N` of the rounds from `first_round_index` on."""
        if not self.is_main_process:
            return
        for path in list(self.directory.state.glob(f"{name}-[0-9]*")):
            round_index = int(path.stem.split("-")[1])
            if round_index >= first_round_index:
                path.unlink()

    def record_resume(self) -> None:
        """Rewrite a resumed run's `config.json` in the current format, with any edited source.

        This waits until the examples have been checked, so that a run that is refused stays
        readable for the release that began it.
        """
        if not self.is_resumed:
            return
        self.is_resumed = False
        config = self.directory.read_config()
        if config["source_sha256"] not in ({}, self.config["source_sha256"]):
            config["resumed_source_sha256"] = self.config["source_sha256"]
            print("The source has been edited since this run began; config.json records both.")
        if self.reward_sha256:
            config["reward_sha256"] = self.reward_sha256
        self.directory.write_json("config.json", config)

    def finish_training(self) -> None:
        """Free the optimiser's memory, once the trainer is out of scope, and wait for all ranks."""
        gc.collect()  # a trainer that replays CUDA graphs refers to itself
        torch.cuda.empty_cache()  # only those graphs could use the memory that they had reserved
        distributed.barrier()

    @property
    def best_is_last(self) -> bool:
        """Whether the model in memory is the one that was saved."""
        return self.state.best_epoch == self.state.evaluated_epoch_count

    def write_prompt_completion(self, text: str) -> None:
        """Print and save the continuation of --prompt."""
        self.directory.write("predictions/prompt.txt", f"{text}\n")
        print(f"From your prompt:\n{text}\n")

    def finish(self, metrics: dict[str, dict[str, Any]], **report_sections: Any) -> None:
        """Print the `metrics` of each split, and write the report and `metrics.json`."""
        print(format_summary(metrics))
        state = self.state
        metrics["train"] = self.counts | {
            "first_loss": state.first_loss,
            "best_epoch": state.best_epoch,
            "seconds": time.perf_counter() - self.start_time,
            "examples_per_second": state.trained_example_count / (state.training_seconds or 1),
        }
        if self.runtime.device.type == "cuda":
            metrics["train"]["peak_gpu_gibibytes"] = torch.cuda.max_memory_reserved() / 2**30
        write_report(self.directory, metrics, report_sections)
        self.directory.write_json("metrics.json", metrics)  # last: it marks the run as finished


def is_run(name: str | Path) -> bool:
    return (Path(name) / "model").is_dir() and (Path(name) / "config.json").is_file()


def warn_if_unfinished(directory: RunDirectory) -> None:
    directory.read_config()  # refuses a newer format
    if not directory.finished:
        print(
            f"{directory.path} is unfinished, so this is its best model so far. "
            "Repeat its command with --resume to finish it.",
            file=sys.stderr,
        )
