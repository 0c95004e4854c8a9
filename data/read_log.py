"""What a reader did with a file. The commands print it before the model loads."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class ReadLog:
    lines: list[str] = field(default_factory=list)

    def add(self, text: str) -> None:
        self.lines.append(text)

    def add_count(self, path: Path, template: str, count: int, noun: str = "row") -> None:
        """Log `template`, with its first `{}` replaced by the count, unless `count` is 0."""
        if count:
            self.add(f"{path}: {template.replace('{}', format_count(count, noun), 1)}.")

    def check_spaces(self, path: Path, texts: Iterable[str]) -> None:
        """Log the first text that has several no-break spaces."""
        for text in texts:
            if text.count("\xa0") > 1:
                self.add(
                    f"{path}: no-break spaces are tokenised unlike spaces, as in {text[:40]!r}."
                )
                return


def format_count(count: int, noun: str) -> str:
    """Return `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
