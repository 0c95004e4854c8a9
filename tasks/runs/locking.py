"""Locks a run's directory, and backs up the run that --overwrite replaces."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from data import InputError
from gpt2 import ModelError
from tasks.runs.directory import RunDirectory, delete_large_file, replace_file
from tasks.runs.settings import RunSettings

# Everything that a run writes. Only these files are ever moved or deleted, in this order:
# metrics.json marks a finished run, and config.json a run.
RUN_FILE_PATTERNS = [
    "metrics.json",
    "log.jsonl",
    "report.html",
    "preferences.jsonl",
    "poems.jsonl",
    "evaluations.jsonl",
    "samples.jsonl",
    "state/**/*",
    "model/source/*.py.txt",
    "model/model.safetensors",
    "model/config.json",
    "model/tokenizer_config.json",
    "model/vocab.json",
    "model/merges.txt",
    "predictions/prompt.txt",
    *(
        f"predictions/{split}{ending}"
        for split in ("dev", "test")
        for ending in (".jsonl", "-submission.csv", "-submission.txt")
    ),
    "config.json",
]
RUN_SUBDIRECTORIES = ("state/partial", "state", "model/source", "model", "predictions")
FIRST_STAGE_DIRECTORY = "cross-entropy"  # a run inside a sonnet run
BACKUPS = ".replaced"  # holds an overwritten run until the new one has finished


@contextmanager
def open_output_directory(
    directory: RunDirectory,
    config: dict[str, Any],
    settings: RunSettings,
    input_paths: Sequence[Path],
) -> Iterator[None]:
    """Lock `directory` and write `config`. A refusal before any work leaves it as it was.

    Args:
        directory: The run's directory. It need not exist.
        config: The content of `config.json`, for a run that is not resumed.
        settings: Its `resume` and `overwrite` say what happens to an existing run.
        input_paths: The files that the run reads. --overwrite never deletes one.
    """
    with lock_directory(directory.path):
        is_new = not (settings.resume and (directory.path / "config.json").exists())
        if is_new:
            backup_directory = None
            if check_replaceable(directory, settings.overwrite):
                backup_directory = back_up_runs(directory.path, input_paths)
            directory.write_json("config.json", config)
        shutil.rmtree(directory.partial_files, ignore_errors=True)  # left by a killed process
        try:
            yield
        except (InputError, ModelError):
            has_work = any(directory.state.glob("samples-*")) or directory.checkpoint.exists()
            if is_new and not has_work:
                restore_backup(directory.path, backup_directory)
            elif (directory.path / BACKUPS).exists():
                print(f"The run that this one replaces is kept in {directory.path / BACKUPS}.")
            raise
        delete_resume_state(directory)


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create the directory if necessary, and hold its lock. Refuses instead of waiting."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"{path}: another run is writing to this directory") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be the run's directory ({error.strerror})") from error
    with lock:
        yield


def clean_up_finished_run(directory: RunDirectory) -> None:
    """Delete the state and backups of a run that was killed just after it wrote `metrics.json`."""
    if directory.state.exists() or (directory.path / BACKUPS).exists():
        with lock_directory(directory.path):
            delete_resume_state(directory)


def delete_resume_state(directory: RunDirectory) -> None:
    delete_large_file(directory.checkpoint)
    shutil.rmtree(directory.state, ignore_errors=True)
    shutil.rmtree(directory.path / BACKUPS, ignore_errors=True)


def list_seed_directories(path: Path) -> list[Path]:
    """Return the runs that --seeds wrote inside `path`."""
    return sorted(
        child
        for child in path.glob("seed-*")
        if re.fullmatch(r"seed-\d+", child.name) and _has_run_config(child)
    )


def list_run_files(path: Path) -> list[Path]:
    """Return the files of the run in `path` and of the runs inside it, in deletion order."""
    files = [file for pattern in RUN_FILE_PATTERNS for file in path.glob(pattern) if file.is_file()]
    nested_files = [file for child in _list_nested_runs(path) for file in list_run_files(child)]
    return files[:1] + nested_files + files[1:]


def check_replaceable(directory: RunDirectory, overwrite: bool) -> bool:
    """Return whether `directory` holds runs to replace. Refuses if they may not be replaced."""
    if not (has_own_run(directory) or list_seed_directories(directory.path)):
        return False
    if overwrite:
        return True
    if not (directory.path / "config.json").exists():
        raise InputError(
            f"{directory.path}: already holds the runs of several seeds. Repeat their command "
            "with --resume, add --overwrite to replace them, or choose another --out."
        )
    raise InputError(
        f"{directory.path}: already holds a run. Repeat its command with --resume, "
        "add --overwrite to replace it, or choose another --out."
    )


def has_own_run(directory: RunDirectory) -> bool:
    """Return whether a run is directly in `directory`. Refuses other files with its names."""
    names = {FIRST_STAGE_DIRECTORY, *(pattern.partition("/")[0] for pattern in RUN_FILE_PATTERNS)}
    existing_names = sorted(name for name in names if (directory.path / name).exists())
    if not existing_names:
        return False
    # A run that was killed while it wrote config.json leaves only the partial file.
    has_only_state = existing_names == ["state"]
    if has_only_state and list(directory.state.iterdir()) == [directory.partial_files]:
        return False
    try:
        directory.read_config()
    except (InputError, ModelError) as error:
        message = f"{error}, but it holds {existing_names[0]}. Choose another --out."
        raise InputError(message) from error
    return True


def back_up_runs(path: Path, input_paths: Sequence[Path]) -> Path:
    """Move the runs in `path` to a new backup directory, and return that directory."""
    files = list_run_files(path)
    needed_files = {file.resolve() for file in input_paths} & {file.resolve() for file in files}
    if needed_files:
        raise InputError(f"--overwrite would delete {min(needed_files)}, which this run reads")
    for seed_directory in list_seed_directories(path):
        with lock_directory(seed_directory):  # refuses if that seed is still running
            pass
    (path / BACKUPS).mkdir(exist_ok=True)
    backup_directory = Path(tempfile.mkdtemp(dir=path / BACKUPS))
    _move_run_files(path, backup_directory)
    return backup_directory


def restore_backup(path: Path, backup_directory: Path | None) -> None:
    """Delete the run in `path`, and move back the one that it replaced, if any."""
    nested_runs = _list_nested_runs(path)
    for file in list_run_files(path):
        file.unlink()
    _remove_empty_directories(path, nested_runs)
    if backup_directory:
        _move_run_files(backup_directory, path)
        for emptied_directory in (backup_directory, backup_directory.parent):
            with suppress(OSError):  # the parent may hold an earlier backup
                emptied_directory.rmdir()


def _has_run_config(path: Path) -> bool:
    try:
        RunDirectory(path).read_config()
    except (InputError, ModelError):
        return False
    return True


def _list_nested_runs(path: Path) -> list[Path]:
    first_stage = [path / FIRST_STAGE_DIRECTORY] if (path / FIRST_STAGE_DIRECTORY).is_dir() else []
    return first_stage + list_seed_directories(path)


def _move_run_files(source: Path, target: Path) -> None:
    nested_runs = _list_nested_runs(source)
    for file in list_run_files(source):
        target_file = target / file.relative_to(source)
        target_file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, target_file)
    _remove_empty_directories(source, nested_runs)


def _remove_empty_directories(path: Path, nested_runs: list[Path]) -> None:
    for nested_run in nested_runs:
        (nested_run / ".lock").unlink(missing_ok=True)
        _remove_empty_directories(nested_run, _list_nested_runs(nested_run))
    for subdirectory in [*(path / name for name in RUN_SUBDIRECTORIES), *nested_runs]:
        with suppress(OSError):  # it is absent, or it holds the user's own files
            subdirectory.rmdir()
