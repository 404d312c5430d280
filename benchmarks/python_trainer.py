"""Measures an unchanged Trainer script under `hasten launch --engine hasten`: its step, and its memory when sharded.

Run it with a Python that has the hasten package, accelerate and transformers. docs/python-sharding.md gives the method.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from harness.arguments import make_parser
from harness.figures import Figure, Target, memory_ratio, speedup
from harness.processes import BENCHMARKS, ONE_THREAD, Failure, Json, run
from harness.runner import Part, Results, Runner
from harness.training import relative_gap

TIMED_JOB = ["--shape=small", "--steps=40", "--batch-size=8", "--length=64"]
MEMORY_JOB = ["--steps=3", "--length=32"]
# The table stays whole on every rank. It is a fifth of the first model, and an eighth of the second.
MEMORY_SHAPES = ["smollm2-135m", "smollm2-360m"]
MEMORY_RANKS = 4
LOSS_TOLERANCE = 1e-4


def train(engine: str, processes: int, job: list[str], *launch_flags: str) -> list[Json]:
    """Each rank's figures."""
    launcher = [sys.executable, "-m", "hasten", "launch", "--cpu", f"--num_processes={processes}", *launch_flags]
    if engine == "hasten":
        launcher.append("--engine=hasten")
    with tempfile.TemporaryDirectory() as folder:
        run([*launcher, str(BENCHMARKS / "trainer_job.py"), folder, "--cpu", *job], ONE_THREAD)
        ranks = [json.loads(Path(folder, f"rank-{rank}.json").read_text()) for rank in range(processes)]
    if ranks[0]["accelerator"] != engine:
        raise Failure(f"Trainer ran on {ranks[0]['accelerator']}, and not on {engine}")
    return ranks


def step(_runner: Runner) -> Iterator[Figure]:
    ours = train("hasten", 2, TIMED_JOB)[0]
    peer = train("accelerate", 2, TIMED_JOB)[0]
    gap = max(map(relative_gap, ours["losses"], peer["losses"]))
    yield Figure("Losses' largest distance from accelerate's", gap, Target(most=LOSS_TOLERANCE), template="{:.1e}")
    our_ms = 1000 * median(ours["step_seconds"])
    peer_ms = 1000 * median(peer["step_seconds"])
    yield speedup("Two ranks' steps per second, over accelerate's", our_ms, peer_ms, "ms a step", Target(least=1))


def memory(shape: str, _runner: Runner) -> Iterator[Figure]:
    # Each process has one example, so that activations are the same on both sides.
    job = [*MEMORY_JOB, f"--shape={shape}"]
    replica = train("hasten", 1, [*job, "--batch-size=1"])[0]
    ranks = train("hasten", MEMORY_RANKS, [*job, f"--batch-size={MEMORY_RANKS}"], "--use_fsdp")
    largest = max(rank["host_mb"] for rank in ranks)
    name = f"{shape}: memory with full sharding on {MEMORY_RANKS} ranks, over a replica's"
    yield memory_ratio(name, largest, replica["host_mb"], Target(most=0.4))


def main() -> None:
    parts = {"step": [Part(step, repeats=True)], "memory": [Part(partial(memory, shape)) for shape in MEMORY_SHAPES]}
    parser = make_parser(__doc__, runs=5, takes_binary=False)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    results = Results()
    results.measure(options, [part for name in options.parts for part in parts[name]])
    results.report()


if __name__ == "__main__":
    main()
