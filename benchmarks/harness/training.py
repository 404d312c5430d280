"""Runs a training command, and reads the metrics that hasten and its peers both write."""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from .processes import Json, Process, Variables, run


@dataclass
class TrainingRun:
    process: Process
    # The lines of metrics.jsonl.
    steps: list[Json]

    def column(self, key: str) -> list[Any]:
        return [step[key] for step in self.steps]

    def mean(self, key: str) -> float:
        """The first step is the warm-up, and counts only if it is the only one."""
        return fmean(step[key] for step in self.steps[1:] or self.steps)

    @property
    def losses(self) -> list[float]:
        return self.column("loss")

    @property
    def seconds_per_step(self) -> float:
        return self.mean("seconds")

    @property
    def peak_mb(self) -> float:
        return self.process.peak_mb


def read_metrics(output: Path) -> list[Json]:
    """The steps that are logged so far. The run may still be going on."""
    metrics = output / "metrics.jsonl"
    if not metrics.exists():
        return []
    # What follows the last newline is still being written.
    return [json.loads(line) for line in metrics.read_text().split("\n")[:-1]]


def train(command: list[str], variables: Variables | None = None) -> TrainingRun:
    with tempfile.TemporaryDirectory() as output:
        process = run([*command, f"--output={output}"], variables)
        return TrainingRun(process, read_metrics(Path(output)))


def relative_gap(found: float, expected: float) -> float:
    gap = abs(found / expected - 1)
    # `max` may pass over a NaN, and no tolerance admits infinity.
    return math.inf if math.isnan(gap) else gap


def largest_loss_gap(found: TrainingRun, expected: TrainingRun) -> float:
    return max(relative_gap(*losses) for losses in zip(found.losses, expected.losses, strict=True))
