"""What each part checks or measures, and their order."""

import gzip
import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from harness.figures import Target, markdown_table
from harness.processes import Failure, Json
from harness.supervisor import PeerServer
from harness.training import relative_gap

from .agreement import Agreement, family_cases, generation_cases, option_cases, rank_cases
from .jobs import (
    BERT_FULL,
    CONFIGS,
    HYBRID_FULL,
    LLAMA_DECODING,
    LLAMA_FULL,
    LLAMA_LORA,
    LLAMA_PURE,
    LLAMA_QLORA,
    T5_FULL,
    TARGETS,
    WIDE_BF16,
    WIDE_FP8,
    Job,
    Targets,
    Workspace,
)
from .report import Result, ratio_cell
from .sides import Hasten

COMPARED_STEPS = 4
# Both sides round to bf16, in different places, and updates amplify that. A random model's loss hardly depends on
# its blocks, so the first gradient's norm is held too.
FIRST_LOSS_TOLERANCE = 0.01
LATER_LOSS_TOLERANCE = 0.05
FIRST_NORM_TOLERANCE = 0.05
KERNELS_SHOWN = 20
KERNEL_NAME_WIDTH = 110


class MissedTarget(Exception):
    """All was measured, and a ratio falls short."""


class Benchmark:
    """Parts that need the same run of hasten share it."""

    def __init__(self, workspace: Workspace, hasten: Hasten, peer: PeerServer, output: Path) -> None:
        self.workspace = workspace
        self.hasten = hasten
        self.peer = peer
        self.output = output
        self.checks: list[Json] | None = None
        self.decoding: Json | None = None
        self.timed_runs: dict[Job, Json] = {}

    def setup(self, result: Result) -> None:
        # The bridge compiles on one core while the peer starts and makes the models.
        with self.hasten.setting_up() as process:
            self.workspace.write_inputs()
            result.data = self.peer.call("make_models")
            result.lines += [*(f"- {name}: {value}" for name, value in result.data.items()), ""]
        process.check()

    def self_test(self, result: Result, *, kernels: bool) -> None:
        if self.checks is None:
            # Two parts report on one run, even if it fails.
            self.checks = []
            process = self.hasten.run(["test", "--json"])
            # A failed check is an answer too.
            if not process.stdout.strip():
                process.check()
            self.checks = process.json()["checks"]
        checks = [check for check in self.checks if check["name"].startswith("kernel ") == kernels]
        result.data["checks"] = checks
        if not checks:
            raise Failure("`hasten test` gave no such checks")
        result.lines += markdown_table(
            ["Check", "Status", "Detail"], [[it["name"], it["status"], it["detail"]] for it in checks]
        )
        if failed := [check["name"] for check in checks if check["status"] == "failed"]:
            raise Failure(f"these checks failed: {', '.join(failed)}")
        if not any(check["status"] == "passed" for check in checks):
            raise Failure("none of these checks could run")

    def timed_run(self, job: Job) -> Json:
        if job not in self.timed_runs:
            self.timed_runs[job] = self.hasten.train(job, self.workspace.steps, dropout=True)
        return self.timed_runs[job]

    def losses(self, result: Result, job: Job) -> None:
        has_dropout = any("dropout" in key for key in CONFIGS[job.model])
        ours = self.hasten.train(job, COMPARED_STEPS, dropout=False) if has_dropout else self.timed_run(job)
        record(result, "hasten", ours)
        peer = self.peer.call(
            "train", job=asdict(job), steps=COMPARED_STEPS, compiled=False, dropout=False, timed=False
        )
        problems = compare_curves(result, ours, "transformers", peer)
        plain = self.hasten.train(job, COMPARED_STEPS, dropout=False, variables={"HASTEN_FAST_KERNELS": "0"})
        problems += compare_curves(result, ours, "hasten without fast kernels", plain)
        if problems:
            raise Failure("\n".join(problems))

    def beside_plain(self, result: Result, job: Job) -> None:
        """For a model that transformers cannot run on packed examples without further packages."""
        ours = self.timed_run(job)
        record(result, "hasten", ours)
        plain = self.hasten.train(job, COMPARED_STEPS, dropout=False, variables={"HASTEN_FAST_KERNELS": "0"})
        if problems := compare_curves(result, ours, "hasten without fast kernels", plain):
            raise Failure("\n".join(problems))
        if not self.workspace.simulate:
            runs = {"hasten": ours, "hasten without fast kernels": plain}
            rows = [[name, f"{1e3 * run['seconds']:.2f}", gigabytes(run)] for name, run in runs.items()]
            result.lines += markdown_table(["", "ms a step", "Peak GB"], rows)

    def speed(self, result: Result, job: Job, *, compiled: bool) -> None:
        ours = self.timed_run(job)
        record(result, "hasten", ours)
        steps = self.workspace.steps
        peer = self.peer.call("train", job=asdict(job), steps=steps, compiled=compiled, dropout=True, timed=True)
        record(result, "transformers", peer)
        if ours["trained_tokens"] != peer["trained_tokens"]:
            raise Failure("the two sides trained on different numbers of tokens")
        if not all(math.isfinite(loss) for loss in peer["losses"]):
            raise Failure("the peer's loss is not finite")
        self.compare_speed(result, job, ours, peer, compiled)

    def cost(self, result: Result, job: Job, baseline: Job, target: Target) -> None:
        """The time of a step in fewer bits, over that of hasten's own in bf16."""
        ours = self.timed_run(job)
        record(result, job.name, ours)
        other = self.timed_run(baseline)
        record(result, baseline.name, other)
        gap = relative_gap(ours["losses"][-1], other["losses"][-1])
        if not Target(most=LATER_LOSS_TOLERANCE).is_met(gap):
            raise Failure(f"the last loss is {gap:.2%} from that of {baseline.name}")
        if self.workspace.simulate:
            result.lines += ["Both ran. A simulated device gives no ratios.", ""]
            return
        time = ours["seconds"] / other["seconds"]
        result.data["time"] = time
        rows = [
            [name, f"{1e3 * run['seconds']:.2f}", gigabytes(run)]
            for name, run in [(job.name, ours), (baseline.name, other)]
        ]
        result.lines += markdown_table(["", "ms a step", "Peak GB"], [*rows, ["Ratio", ratio_cell(time, target), ""]])
        if not target.is_met(time):
            raise MissedTarget

    def decode(self, result: Result, *, compiled: bool) -> None:
        if self.decoding is None:
            self.decoding = self.hasten.decode()
        ours = self.decoding
        record(result, "hasten", ours)
        peer = self.peer.call("decode", compiled=compiled)
        record(result, "transformers", peer)
        if len(ours["token_ids"]) != len(peer["token_ids"]):
            raise Failure("the two sides made different numbers of tokens")
        # A random model's likeliest tokens are nearly tied, so rounding may part the two. That is no failure.
        same = [our == their for our, their in zip(ours["token_ids"], peer["token_ids"], strict=True)]
        result.lines += [f"The first {[*same, False].index(False)} of {len(same)} tokens are the same.", ""]
        self.compare_speed(result, LLAMA_DECODING, ours, peer, compiled)

    def compare_speed(self, result: Result, job: Job, ours: Json, peer: Json, compiled: bool) -> None:
        speed = peer["seconds"] / ours["seconds"]
        memory = ours["peak_memory"] / peer["peak_memory"] if peer.get("peak_memory") else None
        targets = TARGETS.get((job, compiled), Targets())
        speed_target = Target(least=targets.least_speed)
        memory_target = Target(most=targets.most_memory)
        ratios: Json = {
            "job": job.name,
            "peer": "compiled" if compiled else "eager",
            "speed": speed,
            "memory": memory,
            "speed_cell": ratio_cell(speed, speed_target),
            "memory_cell": ratio_cell(memory, memory_target),
        }
        rows = [
            ["hasten", f"{1e3 * ours['seconds']:.2f}", gigabytes(ours)],
            [f"transformers, {ratios['peer']}", f"{1e3 * peer['seconds']:.2f}", gigabytes(peer)],
            ["hasten's speed and memory, over the peer's", ratios["speed_cell"], ratios["memory_cell"]],
        ]
        if self.workspace.simulate:
            result.lines += ["Both sides ran. A simulated device gives no ratios.", ""]
            return
        result.data["ratios"] = ratios
        result.lines += markdown_table(["", "ms a step", "Peak GB"], rows)
        # Memory that was not measured meets no target.
        is_small = memory_target.is_met(math.nan if memory is None else memory)
        if not (speed_target.is_met(speed) and is_small):
            raise MissedTarget

    def profile(self, result: Result, job: Job) -> None:
        trace = self.workspace.folder / f"{job.name}.trace.json"
        record(result, "hasten", self.hasten.train(job, 2, dropout=True, variables={"HASTEN_PROFILE": str(trace)}))
        content = trace.read_bytes()
        (self.output / f"{trace.name}.gz").write_bytes(gzip.compress(content, 1))

        # A simulated device has no kernels, so its operators stand in.
        categories = ["cpu_op"] if self.workspace.simulate else ["kernel", "gpu_memcpy", "gpu_memset"]
        events = [it for it in json.loads(content, strict=False)["traceEvents"] if it.get("cat") in categories]
        if not events:
            raise Failure("the trace has no kernels. The profiler may not be allowed to watch this device.")
        calls = Counter(event["name"] for event in events)
        milliseconds = dict.fromkeys(calls, 0.0)
        for event in events:
            milliseconds[event["name"]] += event["dur"] / 1e3
        names = sorted(calls, key=lambda name: -milliseconds[name])
        result.data["kernels"] = [{"name": it, "calls": calls[it], "milliseconds": milliseconds[it]} for it in names]

        total = sum(milliseconds.values())
        span = (max(it["ts"] + it["dur"] for it in events) - min(it["ts"] for it in events)) / 1e3
        rows = [
            [
                f"`{it[:KERNEL_NAME_WIDTH]}`",
                str(calls[it]),
                f"{milliseconds[it]:.2f}",
                f"{milliseconds[it] / total:.1%}",
            ]
            for it in names[:KERNELS_SHOWN]
        ]
        if self.workspace.simulate:
            result.lines += markdown_table(["Operator", "Calls"], [row[:2] for row in rows])
        else:
            result.lines += [f"{len(events)} kernels and copies took {total:.1f} ms of the step's {span:.1f}.", ""]
            result.lines += markdown_table(["Kernel", "Calls", "ms", "Share"], rows)


def record(result: Result, side: str, run: Json) -> None:
    result.data[side] = run
    notes = [f"Attention: {run['attention']}"] if "attention" in run else run.get("notes", [])
    if notes:
        result.lines += [*(f"- {side}: {note}" for note in notes), ""]


def gigabytes(run: Json) -> str:
    return f"{run['peak_memory'] / 1e9:.2f}" if run.get("peak_memory") else ""


def compare_curves(result: Result, ours: Json, side: str, other: Json) -> list[str]:
    """Adds a table of the two runs' first steps, and returns what is wrong."""
    record(result, side, other)
    if ours["trained_tokens"][:COMPARED_STEPS] != other["trained_tokens"]:
        return [f"{side} trained on a different number of tokens"]
    figures = [("the first gradient's norm", ours["grad_norms"][0], other["grad_norms"][0], FIRST_NORM_TOLERANCE)]
    for step in range(COMPARED_STEPS):
        tolerance = LATER_LOSS_TOLERANCE if step else FIRST_LOSS_TOLERANCE
        figures.append((f"the loss of step {step + 1}", ours["losses"][step], other["losses"][step], tolerance))
    rows = []
    problems = []
    for name, our, their, tolerance in figures:
        gap = relative_gap(our, their)
        rows.append([name, f"{our:.4f}", f"{their:.4f}", f"{gap:.3%}", f"{tolerance:.0%}"])
        if not Target(most=tolerance).is_met(gap):
            problems.append(f"{name} is {gap:.2%} from that of {side}")
    result.lines += markdown_table(["", "hasten", side, "Apart", "Limit"], rows)
    return problems


@dataclass
class Part:
    name: str
    run: Callable[[Result], None]
    timeout: float


def all_parts(benchmark: Benchmark) -> list[Part]:
    """The most valuable come first. Each timeout is a few times what the part should take with cold caches."""

    def losses(job: Job) -> Part:
        return Part(f"{job.name}-losses", partial(benchmark.losses, job=job), 90)

    def eager(job: Job) -> Part:
        return Part(f"{job.name}-speed", partial(benchmark.speed, job=job, compiled=False), 60)

    def compiled(job: Job) -> Part:
        return Part(f"{job.name}-speed-compiled", partial(benchmark.speed, job=job, compiled=True), 150)

    def cost(job: Job, baseline: Job, most: float) -> Part:
        return Part(
            f"{job.name}-cost", partial(benchmark.cost, job=job, baseline=baseline, target=Target(most=most)), 90
        )

    def profile(job: Job) -> Part:
        return Part(f"{job.name}-profile", partial(benchmark.profile, job=job), 90)

    agreement = Agreement(benchmark.hasten)
    return [
        Part("setup", benchmark.setup, 240),
        Part("self-test", partial(benchmark.self_test, kernels=False), 120),
        Part("kernels", partial(benchmark.self_test, kernels=True), 120),
        Part("agreement-families", partial(agreement.training, cases=family_cases()), 120),
        Part("agreement-options", partial(agreement.training, cases=option_cases()), 120),
        Part("agreement-generation", partial(agreement.generation, cases=generation_cases()), 120),
        Part("agreement-ranks", partial(agreement.training, cases=rank_cases()), 190),
        losses(LLAMA_LORA),
        eager(LLAMA_LORA),
        eager(LLAMA_FULL),
        losses(LLAMA_FULL),
        Part("llama-decoding", partial(benchmark.decode, compiled=False), 60),
        cost(LLAMA_QLORA, LLAMA_LORA, most=1.15),
        cost(WIDE_FP8, WIDE_BF16, most=1),
        Part("hybrid-full-kernels", partial(benchmark.beside_plain, job=HYBRID_FULL), 90),
        compiled(LLAMA_LORA),
        compiled(LLAMA_FULL),
        profile(LLAMA_LORA),
        profile(LLAMA_FULL),
        losses(T5_FULL),
        losses(BERT_FULL),
        eager(T5_FULL),
        eager(BERT_FULL),
        Part("llama-decoding-compiled", partial(benchmark.decode, compiled=True), 180),
        eager(LLAMA_PURE),
        compiled(BERT_FULL),
        compiled(LLAMA_PURE),
        compiled(T5_FULL),
    ]
