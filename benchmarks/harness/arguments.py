"""The arguments that several benchmarks take."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

from .jobs import Job
from .processes import PROJECT


def make_parser(
    description: str | None, *, jobs: Sequence[Job] = (), runs: int | None = None, takes_binary: bool = True
) -> argparse.ArgumentParser:
    """Each job gets an argument for its data. A benchmark that repeats gives the default number of runs."""
    parser = argparse.ArgumentParser(description=description)
    if takes_binary:
        parser.add_argument("--hasten", type=binary, default=str(PROJECT / "target/release/hasten"), metavar="PATH")
    for job in jobs:
        columns = f"{job.file_format} with `{job.source}` and `{job.target}`"
        parser.add_argument(f"--{job.name}", type=data_file, metavar="FILE", help=columns)
    if runs is None:
        parser.set_defaults(runs=1)
    else:
        parser.add_argument("--runs", type=positive, default=runs, help="a figure is the median of so many runs")
    return parser


def binary(text: str) -> Path:
    found = shutil.which(text)
    if found is None:
        raise argparse.ArgumentTypeError(f"there is no {text}. Pass --hasten PATH, or run `cargo build --release`.")
    return Path(found).resolve()


def data_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return Path(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def jobs_with_data(parser: argparse.ArgumentParser, options: argparse.Namespace, jobs: Sequence[Job]) -> list[Job]:
    """For a benchmark that runs whichever jobs it is given data for."""
    given = [job for job in jobs if getattr(options, job.name)]
    if not given:
        parser.error("pass at least one of " + ", ".join(f"--{job.name} FILE" for job in jobs))
    return given
