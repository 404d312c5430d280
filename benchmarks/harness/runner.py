"""Runs a benchmark's parts in rounds, and reports their figures."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .figures import Figure, Row, rows_table
from .jobs import CPU_FP32, PEER_SCHEDULE, Job
from .processes import HAS_TORCH, Failure, run, script


class Runner:
    """Makes the commands of both sides. Each round has its own runner, so a cache keyed by it lasts for a round."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def data(self, job: Job) -> Path:
        path: Path = getattr(self.options, job.name)
        return path

    def hasten(self, *arguments: str) -> list[str]:
        return [str(self.options.hasten), *arguments]

    def finetune(self, job: Job, *overrides: str) -> list[str]:
        """hasten's command for a standard job."""
        return self.hasten("finetune", *PEER_SCHEDULE, *CPU_FP32, *self.job_flags(job), *overrides)

    def peer(self, job: Job, *overrides: str, program: str = "peer.py") -> list[str]:
        """A peer's command for a standard job."""
        return [*script(program), *self.job_flags(job), *overrides]

    def job_flags(self, job: Job) -> list[str]:
        return [*job.flags(), f"--data={self.data(job)}"]


@dataclass
class Part:
    # Runs each side once, and yields the figures.
    measure: Callable[[Runner], Iterator[Figure]]
    # The jobs whose data it needs.
    jobs: Sequence[Job] = ()
    # Otherwise it runs only in the first round.
    repeats: bool = False


class Results:
    def __init__(self, *, shows_progress: bool = True) -> None:
        self.shows_progress = shows_progress
        self.figures: dict[str, list[Figure]] = {}
        self.failures: list[Failure] = []

    def measure(self, options: argparse.Namespace, parts: list[Part]) -> None:
        """A round runs each side of each part once, so the sides alternate and a drift in speed reaches both alike."""
        for _ in range(options.runs):
            runner = Runner(options)
            next_parts = []
            for part in parts:
                try:
                    for figure in part.measure(runner):
                        self.add(figure)
                except Failure as failure:
                    self.failures.append(failure)
                    self.print_progress(f"Failed: {failure}")
                    continue
                if part.repeats:
                    next_parts.append(part)
            parts = next_parts

    def add(self, figure: Figure) -> None:
        self.figures.setdefault(figure.name, []).append(figure)
        detail = f" ({figure.detail})" if figure.detail else ""
        self.print_progress(f"{figure.name}: {figure.template.format(figure.value)}{detail}")

    def print_progress(self, text: str) -> None:
        if self.shows_progress:
            print(text, file=sys.stderr)

    def report(self) -> None:
        """Prints the table, and exits with 1 if a part failed or a target was missed."""
        rows = [Row(runs) for runs in self.figures.values()]
        if rows:
            print("\n".join(rows_table(rows)), flush=True)
        problems = [f"Missed: {row.middle.name}" for row in rows if not row.is_met]
        problems += [f"Failed: {failure}" for failure in self.failures]
        if problems:
            sys.exit("\n".join(problems))


def run_parts(parser: argparse.ArgumentParser, options: argparse.Namespace, parts: list[Part]) -> None:
    """The table goes to stdout, and the progress to stderr."""
    missing = {f"--{job.name} FILE" for part in parts for job in part.jobs if not getattr(options, job.name)}
    if missing:
        parser.error(f"this needs {' and '.join(sorted(missing))}")
    if HAS_TORCH:
        # A compiler that hasten started in a measured run would count towards its peak memory.
        try:
            run(Runner(options).hasten("setup"))
        except Failure as failure:
            sys.exit(str(failure))
    results = Results()
    results.measure(options, parts)
    results.report()
