"""`--seeds`: one run for each seed, and then their mean and standard deviation."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from gpt2.fast import distributed
from tasks.runs import locking
from tasks.runs.directory import RunDirectory
from tasks.runs.settings import RunSettings


def iterate_seeds[Settings: RunSettings](settings: Settings) -> Iterator[Settings]:
    """Yield the settings of each seed's run. Without `seeds`, yield `settings` itself."""
    if not settings.seeds:
        yield settings
        return
    parent = RunDirectory(settings.get_output_directory(latest=settings.resume))
    directories = [RunDirectory(parent.path / f"seed-{seed}") for seed in settings.seeds]
    writes_files = distributed.RANK == 0 and not settings.dry_run
    with _replace_existing_runs(parent, settings) if writes_files else nullcontext():
        for seed, directory in zip(settings.seeds, directories, strict=True):
            yield replace(settings, seed=seed, seeds=(), out=directory.path)
    if writes_files and all(directory.finished for directory in directories):
        shutil.rmtree(parent.path / locking.BACKUPS, ignore_errors=True)
        _print_summary(directories)
        print(f"For confidence intervals, give {parent.path} to compare_runs.py.")


@contextmanager
def _replace_existing_runs(parent: RunDirectory, settings: RunSettings) -> Iterator[None]:
    """With --overwrite, back up all runs in `parent`, and restore them if no new run starts.

    Without it, seeds may be added to earlier seeds, but not to a directory with a single run.
    """
    must_replace = settings.overwrite or locking.has_own_run(parent)
    if not (must_replace and locking.check_replaceable(parent, settings.overwrite)):
        yield
        return
    input_paths = [value for value in vars(settings).values() if isinstance(value, Path)]
    input_paths += Path(settings.model).glob("**/model.safetensors")
    with locking.lock_directory(parent.path):
        backup_directory = locking.back_up_runs(parent.path, input_paths)
    try:
        yield
    finally:  # also reached when an error in the caller's loop closes the generator
        if not locking.list_seed_directories(parent.path):
            locking.restore_backup(parent.path, backup_directory)


def _print_summary(directories: Sequence[RunDirectory]) -> None:
    dev_metrics = [directory.read_json("metrics.json").get("dev", {}) for directory in directories]
    print(f"\nDev metrics over {len(directories)} seeds, as mean ± standard deviation:")
    for name, first_value in dev_metrics[0].items():
        values = [metrics[name] for metrics in dev_metrics if name in metrics]
        if isinstance(first_value, float) and len(values) > 1:
            print(f"  {name:<24}{fmean(values):.4g} ± {stdev(values):.2g}")
