"""A run's directory, with atomic writes: a kill or a full disk never leaves a partial file."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from gpt2.fast import distributed
from gpt2.saving import Export, save_tensors
from tasks.runs import migrations

EVALUATIONS = "evaluations.jsonl"
RETRY_SECONDS = (0.1, 0.3, 1.0, 3.0)


def replace_file(source: Path, target: Path) -> None:
    """`os.replace` with retries: on Windows, a virus scanner may briefly hold a new file open."""
    for seconds in RETRY_SECONDS:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(seconds)
    os.replace(source, target)


def delete_large_file(path: Path) -> None:
    """Google Drive keeps a deleted file in its trash, so the file is truncated first."""
    if path.exists() and path.stat().st_nlink == 1:  # a second link would be someone's backup
        os.truncate(path, 0)
    path.unlink(missing_ok=True)


class RunDirectory:
    """The files of the run in `path`. Each `name` below is a path relative to it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model = self.path / "model"
        self.state = self.path / "state"  # needed only to resume
        self.checkpoint = self.state / "checkpoint.safetensors"
        self.next_checkpoint = self.state / "next-checkpoint.safetensors"
        self.partial_files = self.state / "partial"  # files that are still being written

    @property
    def finished(self) -> bool:
        return (self.path / "metrics.json").exists()

    def read_config(self) -> dict[str, Any]:
        return migrations.read_config(self.path)

    def read_json(self, name: str) -> Any:
        return json.loads((self.path / name).read_bytes())

    def read_lines(self, name: str) -> list[dict[str, Any]]:
        """Return the rows of a JSON Lines file, or none if it does not exist."""
        path = self.path / name
        if not path.exists():
            return []
        return [json.loads(line) for line in path.read_bytes().splitlines()]

    @contextmanager
    def write_atomically(self, target: Path) -> Iterator[Path]:
        """Yield a temporary path. It replaces `target` once it is complete and on the disk."""
        target.parent.mkdir(parents=True, exist_ok=True)
        self.partial_files.mkdir(parents=True, exist_ok=True)
        partial = self.partial_files / target.name
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            replace_file(partial, target)
        finally:
            partial.unlink(missing_ok=True)

    def write(self, name: str, text: str) -> None:
        with self.write_atomically(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8", errors="replace", newline="\n")

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=2, ensure_ascii=False) + "\n")

    def write_lines(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def write_round(
        self, name: str, rows: Iterable[Mapping[str, Any]], round_index: int
    ) -> list[dict[str, Any]]:
        """Write a round's `rows` after those of earlier rounds, and return all rows of the file.

        Rows that a stopped run wrote for this round or a later one are replaced.
        """
        all_rows = []
        if round_index > 0:
            all_rows = [row for row in self.read_lines(name) if row.get("round", 1) <= round_index]
        all_rows += [{**row, "round": round_index + 1} for row in rows]
        self.write_lines(name, all_rows)
        return all_rows

    def write_tensors(
        self, path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]
    ) -> None:
        with self.write_atomically(path) as partial:
            save_tensors(partial, tensors, metadata)

    def write_model(self, export: Export) -> None:
        for name, text in export.texts.items():
            self.write(f"model/{name}", text)
        self.write_tensors(self.model / "model.safetensors", export.tensors, export.metadata)

    def load_or_compute_tensor(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Compute a tensor once, on rank 0, and cache it in `state/` for a resumed run."""
        path = self.state / f"{name}.safetensors"
        with distributed.main_process_first():
            if not path.exists():
                self.write_tensors(path, {name: compute().cpu()}, {})
        return load_file(path)[name].clone()

    def load_or_compute_json(self, name: str, compute: Callable[[], Any]) -> Any:
        """Cache JSON data likewise, such as samples, which another device would not reproduce."""
        with distributed.main_process_first():
            if not (self.state / f"{name}.json").exists():
                self.write(f"state/{name}.json", json.dumps(compute()))
        return self.read_json(f"state/{name}.json")

    def append_log(self, row: Mapping[str, Any]) -> None:
        # JSON cannot represent the infinite gradient norm of a step that fp16's scaler skipped.
        finite_row = {
            name: value
            for name, value in row.items()
            if not isinstance(value, float) or math.isfinite(value)
        }
        with (self.path / "log.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite_row) + "\n")

    def get_log_size(self) -> int:
        return (self.path / "log.jsonl").stat().st_size

    def truncate_log(self, size: int) -> None:
        with (self.path / "log.jsonl").open("ab") as file:
            file.truncate(size)


class ReadOnlyRunDirectory(RunDirectory):
    """The directory on every rank but 0: writes do nothing."""

    def skip_write(self, *arguments: Any, **options: Any) -> Any:
        return 0

    write = write_tensors = write_model = append_log = get_log_size = truncate_log = skip_write
