"""Runs hasten and its peer in turn on the same jobs, and compares them. docs/performance.md gives the method.

Run it with a Python that has the packages in .ci/requirements.txt. hasten then uses that Python's torch too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

PROJECT = Path(__file__).parent.parent
JOBS = {
    "translate": [
        *["--model=google-t5/t5-small", "--source=fr", "--target=en", "--prefix=translate French to English: "],
        *["--batch-size=32", "--max-steps=7"],
    ],
    "chat": [
        *["--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--source=prompt", "--target=completion"],
        *["--lora-rank=8", "--max-length=1024", "--batch-size=4", "--max-steps=4"],
    ],
}
# What the peer always does.
AS_THE_PEER = ["--no-shuffle", "--lr-schedule=constant", "--warmup-steps=0", "--device=cpu", "--precision=fp32"]
LEAST_SPEED, MOST_MEMORY = 3.0, 0.5
FIRST_LOSS_TOLERANCE, LATER_LOSS_TOLERANCE = 1e-3, 1e-2


@dataclass
class Measurement:
    losses: list[float]
    seconds_per_step: float
    peak_mb: float
    whole_seconds: float
    # Each step's tokens, and those that it trains on.
    tokens: list[tuple[int, int]]
    # Only the peer counts these.
    flops_per_step: float
    padded_flops_per_step: float


def measure(command: list[str], variables: dict[str, str] | None = None) -> Measurement:
    with tempfile.TemporaryDirectory() as output, tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"HASTEN_TORCH": sys.executable} | (variables or {})
        start = time.perf_counter()
        process = subprocess.Popen([*command, f"--output={output}"], env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        whole_seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            log.seek(0)
            sys.exit(f"{command} ended with {process.returncode}:\n{log.read()}")
        steps = [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds, *flops = (
        fmean(it.get(key, 0) for it in steps[1:] or steps) for key in ["seconds", "flops", "padded_flops"]
    )
    tokens = [(step.get("tokens", 0), step.get("trained_tokens", 0)) for step in steps]
    return Measurement([step["loss"] for step in steps], seconds, peak_bytes / 1e6, whole_seconds, tokens, *flops)


def measure_both(hasten: Path, job: list[str]) -> tuple[Measurement, Measurement]:
    ours = measure([str(hasten), "finetune", *AS_THE_PEER, "--lr=1e-4", *job])
    return ours, measure([sys.executable, str(PROJECT / "benchmarks/peer.py"), "--lr=1e-4", *job])


def compare_losses(name: str, hasten: Path, job: list[str]) -> bool:
    ours, peer = measure_both(hasten, [*job, "--dropout=0"])
    gaps = [abs(our / their - 1) for our, their in zip(ours.losses, peer.losses, strict=True)]
    for step, (our, their, gap) in enumerate(zip(ours.losses, peer.losses, gaps, strict=True), 1):
        print(f"{name} step {step}: loss {our:.6f}, the peer's {their:.6f}, {gap:.5%} apart")
    return gaps[0] <= FIRST_LOSS_TOLERANCE and all(gap <= LATER_LOSS_TOLERANCE for gap in gaps)


def compare_speed(name: str, hasten: Path, job: list[str], runs: int) -> bool:
    speeds, memories = [], []
    for _ in range(runs):
        ours, peer = measure_both(hasten, job)
        speeds.append(peer.seconds_per_step / ours.seconds_per_step)
        memories.append(ours.peak_mb / peer.peak_mb)
        print(
            f"{name}: {ours.seconds_per_step:.2f} s a step in {ours.peak_mb:.0f} MB, "
            f"the peer {peer.seconds_per_step:.2f} s in {peer.peak_mb:.0f} MB",
            flush=True,
        )
    print(
        f"{name}: {median(speeds):.2f}x the peer's steps per second ({min(speeds):.2f} to {max(speeds):.2f}), "
        f"at {median(memories):.2f} of its peak memory"
    )
    return median(speeds) >= LEAST_SPEED and median(memories) <= MOST_MEMORY


def run_comparison(
    description: str | None,
    speed: Callable[[str, Path, list[str], int], bool],
    losses: Callable[[str, Path, list[str]], bool],
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("what", choices=["speed", "losses"])
    parser.add_argument("--translate", type=Path, help="JSON Lines with `fr` and `en`")
    parser.add_argument("--chat", type=Path, help="JSON Lines with `prompt` and `completion`")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    options = parser.parse_args()
    jobs = {name: [*job, f"--data={data}"] for name, job in JOBS.items() if (data := getattr(options, name))}
    if not jobs or options.runs < 1:
        parser.error("pass --translate FILE, --chat FILE or both, and at least one run")

    # A compiler that hasten started would count towards its peak memory.
    subprocess.run([options.hasten, "setup"], env=os.environ | {"HASTEN_TORCH": sys.executable}, check=True)
    missed = []
    for name, job in jobs.items():
        if options.what == "losses":
            is_met = losses(name, options.hasten, job)
        else:
            is_met = speed(name, options.hasten, job, options.runs)
        if not is_met:
            missed.append(name)
    if missed:
        sys.exit(f"The target for {options.what} was missed on: {', '.join(missed)}")


if __name__ == "__main__":
    run_comparison(__doc__, compare_speed, compare_losses)
