"""Prints the table of speed targets, from hasten and its peers run in turn. docs/performance.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt, and run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

from compare import AS_THE_PEER, FIRST_LOSS_TOLERANCE, JOBS, LEAST_SPEED, MOST_MEMORY, PROJECT, Measurement, measure
from precision import WITHOUT_16_BITS

CLASSIFY = [
    *["--model=sentence-transformers/all-MiniLM-L6-v2", "--source=text", "--target=label"],
    *["--batch-size=32", "--max-steps=9"],
]
DECODER, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
PROMPT = "The history of the printing press begins"
ENVIRONMENT = os.environ | {"HASTEN_TORCH": sys.executable}


@dataclass
class Figure:
    name: str
    value: float
    detail: str
    least: float | None = None
    most: float | None = None


def script(name: str) -> list[str]:
    return [sys.executable, str(PROJECT / "benchmarks" / name)]


def json_from(command: list[str]) -> Any:
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command} ended with {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout)


class Round:
    """One run of each side. Rows that need the same measurement share it."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.measured: dict[tuple[str, ...], Measurement] = {}

    @cached_property
    def limits(self) -> Any:
        return json_from(script("limits.py"))

    def command(self, side: str, job: str, *more: str) -> list[str]:
        program = [str(self.options.hasten), "finetune", *AS_THE_PEER] if side == "hasten" else script(side)
        return [*program, "--lr=1e-4", *JOBS.get(job, CLASSIFY), f"--data={getattr(self.options, job)}", *more]

    def once(self, side: str, job: str) -> Measurement:
        if (side, job) not in self.measured:
            self.measured[side, job] = measure(self.command(side, job))
        return self.measured[side, job]

    def training(self, job: str) -> Iterator[Figure]:
        ours, peer = self.once("hasten", job), self.once("peer.py", job)
        if ours.tokens != peer.tokens:
            sys.exit(f"The batches of {job} differ: hasten's tokens are {ours.tokens}, and the peer's {peer.tokens}")
        is_headline = job in JOBS
        yield speed_figure(f"{job}: steps per second, over the peer's", ours, peer, LEAST_SPEED if is_headline else 2)
        yield memory_figure(f"{job}: peak memory, over the peer's", ours, peer, MOST_MEMORY if is_headline else None)
        counts = f"{peer.padded_flops_per_step / 1e9:.0f} and {peer.flops_per_step / 1e9:.0f} GFLOP a step"
        yield Figure(
            f"{job}: the peer's FLOPs, over the useful", peer.padded_flops_per_step / peer.flops_per_step, counts
        )
        rate = peer.flops_per_step / ours.seconds_per_step
        for key, name in [("flops", "PyTorch's product rate"), ("best_flops", "the better of that and oneDNN's")]:
            detail = f"{rate / 1e9:.0f} and {self.limits[key] / 1e9:.0f} GFLOP/s"
            yield Figure(
                f"{job}: useful FLOP/s, over {name}", rate / self.limits[key], detail, 0.65 if is_headline else None
            )

    def packed(self) -> Iterator[Figure]:
        ours, peer = self.once("hasten", "chat"), self.once("packed_peer.py", "chat")
        if abs(ours.losses[0] / peer.losses[0] - 1) > FIRST_LOSS_TOLERANCE:
            sys.exit(f"The first loss is {ours.losses[0]}, and the hand-packed peer's is {peer.losses[0]}")
        yield speed_figure("chat: steps per second, over hand-packed PyTorch's", ours, peer, 1.35)

    def bf16(self) -> Iterator[Figure]:
        for job in JOBS:
            exact = self.once("hasten", job)
            narrow = measure(self.command("hasten", job, "--precision=bf16"), WITHOUT_16_BITS)
            name, times = f"{job}, bf16 without its instructions", [narrow.seconds_per_step, exact.seconds_per_step]
            yield Figure(f"{name}: time, over fp32's", times[0] / times[1], seconds(*times), most=1.15)
            yield memory_figure(f"{name}: peak memory, over fp32's", narrow, exact, 1)

    def decoding(self) -> Iterator[Figure]:
        flags = [f"--model={DECODER}", f"--prompt={PROMPT}", f"--max-new-tokens={NEW_TOKENS}", "--temperature=0"]
        ours = json_from([str(self.options.hasten), "generate", *flags, "--raw", "--device=cpu", "--json"])
        peers = json_from([*script("decoding_peer.py"), DECODER, PROMPT, str(NEW_TOKENS)])
        if ours["token_ids"] != peers["fp32"]["token_ids"]:
            sys.exit(f"hasten chose {ours['token_ids']}, and transformers in fp32 {peers['fp32']['token_ids']}")
        speed = ours["tokens_per_second"]
        for name, peer in peers.items():
            detail = f"{speed:.1f} and {peer['tokens_per_second']:.1f} tokens/s"
            title = f"decoding: tokens per second, over transformers' in {name}"
            yield Figure(title, speed / peer["tokens_per_second"], detail, 4)
        rate, limit = speed * peers["bf16"]["weight_bytes"], self.limits["read_bytes"]
        detail = f"{rate / 1e9:.1f} and {limit / 1e9:.1f} GB/s"
        yield Figure("decoding: weights read, over the memory-read limit", rate / limit, detail, 0.6)

    def one_step(self) -> Iterator[Figure]:
        times = []
        for side, more in [("hasten", []), ("peer.py", ["--save"])]:
            command = self.command(side, "translate", "--batch-size=1", "--max-steps=1", *more)
            # The first run warms the caches.
            times.append([measure(command) for _ in range(2)][1].whole_seconds)
        yield Figure("one step from start to exit: the peer's time, over ours", times[1] / times[0], seconds(*times), 6)


def seconds(ours: float, other: float) -> str:
    return f"{ours:.2f} and {other:.2f} s"


def speed_figure(name: str, ours: Measurement, peer: Measurement, least: float) -> Figure:
    detail = f"{seconds(ours.seconds_per_step, peer.seconds_per_step)} a step"
    return Figure(name, peer.seconds_per_step / ours.seconds_per_step, detail, least)


def memory_figure(name: str, ours: Measurement, other: Measurement, most: float | None) -> Figure:
    return Figure(name, ours.peak_mb / other.peak_mb, f"{ours.peak_mb:.0f} and {other.peak_mb:.0f} MB", most=most)


# Each with the data that it needs.
ROWS: dict[str, tuple[Callable[[Round], Iterator[Figure]], list[str]]] = {
    "translate": (lambda it: it.training("translate"), ["translate"]),
    "chat": (lambda it: it.training("chat"), ["chat"]),
    "packed": (Round.packed, ["chat"]),
    "classify": (lambda it: it.training("classify"), ["classify"]),
    "bf16": (Round.bf16, ["translate", "chat"]),
    "decoding": (Round.decoding, []),
    "one-step": (Round.one_step, ["translate"]),
}


def print_table(figures: dict[str, list[Figure]]) -> bool:
    """Whether every target is met."""
    print("| What | Ratio | Range | Target | From |\n|---|---|---|---|---|")
    are_met = True
    for name, runs in figures.items():
        runs = sorted(runs, key=lambda figure: figure.value)
        value, middle = median(figure.value for figure in runs), runs[len(runs) // 2]
        target = f"at least {middle.least}" if middle.least else f"at most {middle.most}" if middle.most else ""
        if not (middle.least or 0) <= value <= (middle.most or value):
            target, are_met = f"{target}: **missed**", False
        print(
            f"| {name} | **{value:.2f}** | {runs[0].value:.2f} to {runs[-1].value:.2f} | {target} | {middle.detail} |"
        )
    return are_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--translate", type=Path, help="JSON Lines with `fr` and `en`")
    parser.add_argument("--chat", type=Path, help="JSON Lines with `prompt` and `completion`")
    parser.add_argument("--classify", type=Path, help="a .csv file with `text` and `label`")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    options = parser.parse_args()
    if missing := sorted({f"--{job}" for row in options.rows for job in ROWS[row][1] if not getattr(options, job)}):
        parser.error(f"these rows need {' and '.join(missing)}")
    if options.runs < 1:
        parser.error("pass at least one run")

    # A compiler that hasten started would count towards its peak memory.
    subprocess.run([options.hasten, "setup"], env=ENVIRONMENT, stdout=sys.stderr, check=True)
    figures: dict[str, list[Figure]] = {}
    for _ in range(options.runs):
        this_round = Round(options)
        for figure in (figure for row in options.rows for figure in ROWS[row][0](this_round)):
            print(f"{figure.name}: {figure.value:.2f} ({figure.detail})", file=sys.stderr, flush=True)
            figures.setdefault(figure.name, []).append(figure)
    if not print_table(figures):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
