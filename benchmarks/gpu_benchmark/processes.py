"""Running hasten and the peer, neither of them past a deadline."""

import contextlib
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from .jobs import LEARNING_RATE, Job, Json, Workspace, to_text

POLL_SECONDS = 0.05
# The lines of hasten's stderr that say how it computed.
RECORDED_LINES = ("Attention: ", "Notice: ", "Warning: ", "Optimizer: ", "Out of memory")


class Failure(Exception):
    """A part's check has failed, or one of its processes has."""


class Processes:
    """Starts processes, each in a group of its own, so that a compiler under one ends with it."""

    def __init__(self, log: Path, simulate: bool) -> None:
        self.log = log
        # On the monotonic clock. Each part sets its own.
        self.deadline = 0.0
        inherited = {key: it for key, it in os.environ.items() if key not in ["HASTEN_FAST_KERNELS", "HASTEN_PROFILE"]}
        self.environment = inherited | {"HASTEN_TORCH": sys.executable, "HF_HUB_OFFLINE": "1"}
        if simulate:
            # Tiny operators gain nothing from threads, which stall each other on a busy machine.
            self.environment["OMP_NUM_THREADS"] = "1"
        log.write_text("")

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def write_log(self, text: str) -> None:
        with self.log.open("a") as log:
            print(text, file=log)

    def start(self, command: list[str], variables: dict[str, str], **options: Any) -> subprocess.Popen[str]:
        self.write_log("$ " + shlex.join([*(f"{key}={it}" for key, it in variables.items()), *command]))
        return subprocess.Popen(command, env=self.environment | variables, text=True, start_new_session=True, **options)


def stop(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # One that is stuck in a driver must not hold up the report.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)


def last_lines(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-6:])


@dataclass
class Outcome:
    status: int | None = None
    stdout: str = ""
    stderr: str = ""

    def check(self) -> None:
        if self.status != 0:
            raise Failure(f"hasten ended with {self.status}:\n{last_lines(self.stderr)}")

    def notes(self) -> list[str]:
        return [line for line in self.stderr.splitlines() if line.startswith(RECORDED_LINES)]


class Hasten:
    def __init__(self, binary: Path, workspace: Workspace, processes: Processes) -> None:
        self.binary = binary
        self.workspace = workspace
        self.processes = processes
        self.device = ["--device=cuda", f"--simulate={str(workspace.simulate).lower()}"]

    @contextlib.contextmanager
    def running(
        self, arguments: list[str], variables: dict[str, str] | None = None, is_done: Callable[[], bool] | None = None
    ) -> Iterator[Outcome]:
        """Runs hasten beside the block, then waits until it ends or `is_done`. Only then is the outcome filled in."""
        outcome = Outcome()
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            command = [str(self.binary), *arguments]
            process = self.processes.start(command, variables or {}, stdout=stdout, stderr=stderr)
            try:
                yield outcome
                while process.poll() is None and not (is_done and is_done()):
                    time.sleep(min(POLL_SECONDS, self.processes.seconds_left()))
                outcome.status = process.returncode or 0
            finally:
                stop(process)
                stdout.seek(0)
                stderr.seek(0)
                outcome.stdout, outcome.stderr = stdout.read(), stderr.read()
                self.processes.write_log(outcome.stderr + outcome.stdout)

    def run(
        self, arguments: list[str], variables: dict[str, str] | None = None, is_done: Callable[[], bool] | None = None
    ) -> Outcome:
        with self.running([*arguments, *self.device], variables, is_done) as outcome:
            return outcome

    def train(self, job: Job, steps: int, *, dropout: bool, variables: dict[str, str] | None = None) -> Json:
        output = Path(tempfile.mkdtemp(dir=self.workspace.folder))
        arguments = [
            "finetune",
            f"--model={self.workspace.adapter if job.lora else self.workspace.model(job.model)}",
            f"--data={self.workspace.data(job.model)}",
            f"--output={output}",
            *(["--source=source"] if job.model == "llama" else ["--source=source", "--target=target"]),
            f"--batch-size={self.workspace.batch(job.model)[0]}",
            f"--max-steps={steps}",
            f"--precision={job.precision}",
            f"--lr={LEARNING_RATE}",
            *["--no-shuffle", "--lr-schedule=constant", "--warmup-steps=0", "--weight-decay=0", "--max-grad-norm=1"],
            *([] if dropout else ["--dropout=0"]),
        ]

        def logged_steps() -> list[Json]:
            metrics = output / "metrics.jsonl"
            # What follows the last newline is still being written.
            return [json.loads(line) for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []

        # Saving a whole Llama would take longer than training it.
        skips_save = job.model == "llama" and not job.lora
        try:
            outcome = self.run(arguments, variables, lambda: skips_save and len(logged_steps()) == steps)
            outcome.check()
            lines = logged_steps()
        finally:
            shutil.rmtree(output, ignore_errors=True)
        return {
            "losses": [line["loss"] for line in lines],
            "grad_norms": [line["grad_norm"] for line in lines],
            "trained_tokens": [line["trained_tokens"] for line in lines],
            "step_seconds": [line["seconds"] for line in lines],
            "seconds": fmean(line["seconds"] for line in lines[1:]),
            "peak_memory": lines[-1]["peak_memory"],
            "micro_batches": max(line["micro_batches"] for line in lines),
            "notes": outcome.notes(),
        }

    def decode(self) -> Json:
        count = self.workspace.new_tokens
        arguments = [
            "generate",
            f"--model={self.workspace.model('llama')}",
            f"--prompt={to_text(self.workspace.prompt())}",
            *[f"--max-new-tokens={count}", f"--min-new-tokens={count}"],
            *["--temperature=0", "--precision=bf16", "--raw", "--json"],
        ]
        outcome = self.run(arguments)
        outcome.check()
        answer = json.loads(outcome.stdout)
        return {"token_ids": answer["token_ids"], "seconds": 1 / answer["tokens_per_second"], "notes": outcome.notes()}


class PeerProcess:
    """Calls the methods of `peer.Peer`. After a failure or a timeout, the next call starts a new process."""

    def __init__(self, workspace: Workspace, processes: Processes) -> None:
        self.workspace = workspace
        self.processes = processes
        self.process: subprocess.Popen[str] | None = None

    def start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", "gpu_benchmark.peer", str(self.workspace.folder)]
        command += ["--simulate"] if self.workspace.simulate else []
        with self.processes.log.open("a") as log:
            benchmarks = Path(__file__).parent.parent
            return self.processes.start(
                command, {}, cwd=benchmarks, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )

    def call(self, method: str, **arguments: Any) -> Json:
        process = self.process = self.process or self.start()
        assert process.stdin and process.stdout
        request = json.dumps({"method": method, "arguments": arguments})
        self.processes.write_log(f"peer: {request}")
        try:
            print(request, file=process.stdin, flush=True)
            while not select.select([process.stdout], [], [], self.processes.seconds_left())[0]:
                pass
            line = process.stdout.readline()
            if not line:
                raise Failure(f"the peer ended:\n{last_lines(self.processes.log.read_text(errors='replace'))}")
        except BaseException:
            self.close()
            raise
        answer: Json = json.loads(line)
        return answer

    def close(self) -> None:
        if self.process:
            stop(self.process)
        self.process = None
