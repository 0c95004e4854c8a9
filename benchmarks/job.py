"""One timed piece of work. It imports little, so that neither side pays for the other's imports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

type Batch = list[tuple[list[int], int, list[list[int]]]]  # prompt, label, [chosen, rejected]
type Pass = Callable[[], object]  # runs all of a job's batches once

TEMPERATURE = 0.9
TOP_P = 0.9
BETA = 0.1
LEARNING_RATE = 1e-5


@dataclass
class Job:
    kind: str
    class_count: int  # 0 for text
    batches: list[Batch]
    new_tokens: int
    model: str
    device: str
    precision: str
    side: Literal["ours", "peers"] = "ours"
    compiled: bool = False
    dropout: float = 0.0
    lm_weight: float = 0.0
    token_budget: int | None = None  # of our side, if not the default
    profiles: bool = False  # whether to profile one more pass after the timed ones

    @property
    def trains(self) -> bool:
        return self.kind not in ("sample", "predict")

    @property
    def unit_count(self) -> int:
        """The examples, pairs or sampled tokens in one pass."""
        example_count = sum(map(len, self.batches))
        return example_count * self.new_tokens if self.kind == "sample" else example_count
