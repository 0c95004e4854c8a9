"""Which runs may be compared, and which may be pooled as seeds of one experiment."""

import ast
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data import InputError
from tasks.runs.directory import RunDirectory

# These settings change where and how fast a run executes, or are what varies within a group.
IGNORED_SETTINGS = {"seed", "seeds", "out", "resume", "overwrite", "dry_run", "checkpoint_seconds"}
IGNORED_SETTINGS |= {"token_budget", "device", "precision", "plain", "cuda_graphs", "compile"}
IGNORED_SETTINGS |= {"data_dir", "dev", "test"}  # the files are compared by hash
SHOWN_HASH_DIGITS = 6


@dataclass(frozen=True)
class FinishedRun:
    name: str  # in the table; the runs of one `--seeds` command share it
    path: Path
    config: dict[str, Any]
    predictions: list[dict[str, Any]]  # of the compared split
    hashes: dict[str, str]  # the result of `collect_hashes`

    @property
    def settings(self) -> dict[str, Any]:
        settings = self.config["settings"]
        return {name: value for name, value in settings.items() if name not in IGNORED_SETTINGS}

    @property
    def has_source_record(self) -> bool:
        return bool(self.config.get("source_sha256"))


def load_runs(path: Path, split: str) -> list[FinishedRun]:
    """Return the run in `path`, and the runs in its `seed-N` subdirectories."""
    seed_paths = sorted(child for child in path.glob("seed-*") if child.is_dir())
    if seed_paths and not (path / "config.json").exists():
        return [load_finished_run(str(path), seed_path, split) for seed_path in seed_paths]
    seed_runs = [load_finished_run(str(path / "seed-*"), child, split) for child in seed_paths]
    return [load_finished_run(str(path), path, split), *seed_runs]


def load_finished_run(name: str, path: Path, split: str) -> FinishedRun:
    directory = RunDirectory(path)
    config = directory.read_config()
    if not directory.finished:
        raise InputError(f"{path}: is unfinished; finish it with --resume")
    predictions = directory.read_lines(f"predictions/{split}.jsonl")
    return FinishedRun(name, path, config, predictions, collect_hashes(directory, config))


def collect_hashes(directory: RunDirectory, config: dict[str, Any]) -> dict[str, str]:
    """Return the hash of each input of a run that may differ although the settings are equal."""
    hashes = {f"file[{role}]": file["sha256"] for role, file in config["data"].items()}
    if config.get("starting_weights_sha256"):
        hashes["starting weights"] = "".join(config["starting_weights_sha256"])
    for index, digest in enumerate(config.get("reward_sha256") or []):
        hashes[f"reward[{index}]"] = digest
    source = config.get("source_sha256") or {}
    hashes |= {f"source[{name}]": digest for name, digest in source.items()}
    for name, digest in config.get("resumed_source_sha256", {}).items():
        if digest != source.get(name):
            hashes[f"source after resume[{name}]"] = digest
    if not source:  # the saved model may still have a copy of its source files
        for file in directory.model.glob("source/*.py.txt"):
            without_comments = ast.unparse(ast.parse(file.read_bytes()))
            hashes[f"source[{file.name}]"] = hashlib.sha256(without_comments.encode()).hexdigest()
    return hashes


def get_split_file_hash(run: FinishedRun, split: str) -> str | None:
    """Return the hash of the split's own file, or else of the file that it was split from."""
    files = run.config["data"]
    file = files.get(split) or files.get("preferences") or files.get("train", {})
    return file.get("sha256")


def get_answers_hash(run: FinishedRun, split: str) -> str | None:
    return (run.config.get("answers_sha256") or {}).get(split)


def has_answer_nll(run: FinishedRun) -> bool:
    """Return whether the run may have measured the NLL of answers that its inputs do not fix.

    A run with a source record also records such answers, so without them it ran on plain text.
    """
    if run.has_source_record and not run.config.get("answers_sha256"):
        return False
    return any("nll" in row for row in run.predictions)


def check_comparable(first: FinishedRun, second: FinishedRun, split: str) -> None:
    """Raise InputError unless both runs were evaluated on the same examples, answers and reward.

    Where a run has no record of one of these, the data file's hash or the reward's name is used.
    """
    runs = first, second
    prefix = f"{second.path} and {first.path} were evaluated"
    file_hashes = [get_split_file_hash(run, split) for run in runs]

    # Ids are often just row numbers, so the texts are compared too.
    input_hashes = [(run.config.get("inputs_sha256") or {}).get(split) for run in runs]
    if not all(input_hashes):
        input_hashes = file_hashes
    row_keys = [[(row["id"], row.get("label")) for row in run.predictions] for run in runs]
    if input_hashes[0] != input_hashes[1] or row_keys[0] != row_keys[1]:
        raise InputError(f"{prefix} on different {split} examples; give both the same --{split}")

    if has_answer_nll(first) and has_answer_nll(second):
        answer_hashes = [get_answers_hash(run, split) for run in runs]
        if not all(answer_hashes):
            answer_hashes = file_hashes
        if answer_hashes[0] != answer_hashes[1]:
            raise InputError(
                f"{prefix} on different {split} answers, so their NLLs are not comparable; "
                f"give both the same --{split}"
            )

    reward_names = [run.config["settings"].get("reward") for run in runs]
    if not any(reward_names):
        return
    reward_hashes = [run.hashes.get("reward[0]") for run in runs]
    reward_ids = reward_hashes if all(reward_hashes) else reward_names
    if reward_ids[0] != reward_ids[1]:
        raise InputError(
            f"{prefix} by different rewards: the content of {reward_names[1]} differed from that "
            f"of {reward_names[0]}"
        )
    thresholds = [run.config["settings"].get("success_above") for run in runs]
    if thresholds[0] != thresholds[1]:
        raise InputError(
            f"{prefix} by different rewards: --success-above {thresholds[1]} and {thresholds[0]}"
        )


def list_unverified(run: FinishedRun, split: str) -> list[str]:
    """Return what the run did not record, and so cannot be shown to equal the other runs'."""
    unverified = []
    if not run.has_source_record:
        unverified.append("source")
    if run.config["settings"].get("reward") and "reward[0]" not in run.hashes:
        unverified.append("reward")
    if has_answer_nll(run) and not get_answers_hash(run, split):
        unverified.append("answers")
    return unverified


def group_runs(runs: Sequence[FinishedRun]) -> list[list[FinishedRun]]:
    """Group runs with equal settings and hashes. A repeated seed starts another group."""
    groups: dict[tuple[str, int], list[FinishedRun]] = {}
    seed_counts: Counter[tuple[str, int]] = Counter()
    for run in runs:
        experiment = json.dumps([run.settings, run.hashes], sort_keys=True)
        seed = run.config["settings"]["seed"]
        seed_counts[experiment, seed] += 1
        groups.setdefault((experiment, seed_counts[experiment, seed]), []).append(run)
    return list(groups.values())


def describe_differences(run: FinishedRun, all_runs: Sequence[FinishedRun]) -> str:
    """Return `name=value` for each setting or hash of `run` in which another run differs."""
    differences = [
        f"{name}={value}"
        for name, value in run.settings.items()
        if value is not None and any(other.settings.get(name, value) != value for other in all_runs)
    ]
    # If a run lacks a hash, that usually follows from a setting, such as another --loss. It is a
    # difference of its own only between runs with equal settings that record the same things.
    peers = [
        other
        for other in all_runs
        if other.settings == run.settings and other.has_source_record == run.has_source_record
    ]
    for name, digest in run.hashes.items():
        has_other_value = any(other.hashes.get(name, digest) != digest for other in all_runs)
        is_missing_in_peer = any(name not in peer.hashes for peer in peers)
        if has_other_value or is_missing_in_peer or name.startswith("source after resume"):
            differences.append(f"{name}={digest[:SHOWN_HASH_DIGITS]}")
    return " ".join(differences)
