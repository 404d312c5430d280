"""Starts a child process, and measures it."""

import contextlib
import importlib.util
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BENCHMARKS = Path(__file__).resolve().parent.parent
PROJECT = BENCHMARKS.parent
HAS_TORCH = importlib.util.find_spec("torch") is not None
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_THREAD = {"OMP_NUM_THREADS": "1"}

POLL_SECONDS = 0.05
KILL_SECONDS = 5
# Enough to reach past torchrun's own report, to the traceback of a rank.
ERROR_LINES = 100
MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024

Json = dict[str, Any]
Variables = dict[str, str]


class Failure(Exception):
    """A process or a check has failed. That ends one part of a benchmark, and the other parts still run."""


def script(name: str) -> list[str]:
    """The command that runs a file in `benchmarks/` with this Python."""
    return [sys.executable, str(BENCHMARKS / name)]


def environment_with(variables: Variables | None = None) -> Variables:
    environment = dict(os.environ)
    if HAS_TORCH:
        # hasten and its peer must run on the same PyTorch.
        environment["HASTEN_TORCH"] = sys.executable
    return environment | (variables or {})


def last_lines(text: str, count: int = ERROR_LINES) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


class Process:
    """A child that starts at once. Its status and measurements are filled in when it is seen to have ended."""

    def __init__(self, command: list[str], environment: Variables, **popen_options: Any) -> None:
        self.command = command
        self.status: int | None = None
        self.wall_seconds = 0.0
        self.cpu_seconds = 0.0
        # The peak resident size.
        self.peak_mb = 0.0
        self.stdout = ""
        self.stderr = ""

        # A pipe would stall the child once it is full, so the output goes to files. `read_output` closes them.
        self.stdout_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.stderr_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        options: dict[str, Any] = {"stdout": self.stdout_file, "stderr": self.stderr_file} | popen_options
        self.start_time = time.perf_counter()
        self.popen = subprocess.Popen(command, env=environment, text=True, **options)

    def wait(self) -> None:
        self.reap(block=True)

    def has_ended(self) -> bool:
        self.reap(block=False)
        return self.status is not None

    def reap(self, *, block: bool) -> None:
        if self.status is not None:
            return
        # Unlike Popen's wait, wait4 gives this child's own use of resources.
        pid, wait_status, usage = os.wait4(self.popen.pid, 0 if block else os.WNOHANG)
        if pid == 0:
            return
        self.wall_seconds = time.perf_counter() - self.start_time
        self.cpu_seconds = usage.ru_utime + usage.ru_stime
        self.peak_mb = usage.ru_maxrss * MAXRSS_UNIT_BYTES / 1e6
        self.status = os.waitstatus_to_exitcode(wait_status)
        self.popen.returncode = self.status
        self.read_output()

    def read_output(self) -> None:
        if self.stdout_file.closed:
            return
        with self.stdout_file, self.stderr_file:
            self.stdout_file.seek(0)
            self.stdout = self.stdout_file.read()
            self.stderr_file.seek(0)
            self.stderr = self.stderr_file.read()

    def kill_group(self) -> None:
        """Ends a child that was started with `start_new_session`, and everything under it."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        # A child that is stuck in a driver must not hold up the report.
        give_up = time.monotonic() + KILL_SECONDS
        while not self.has_ended() and time.monotonic() < give_up:
            time.sleep(POLL_SECONDS)
        self.read_output()

    def check(self, expected_status: int = 0) -> None:
        if self.status != expected_status:
            raise Failure(f"{shlex.join(self.command)} ended with {self.status}:\n{last_lines(self.stderr)}")

    def json(self) -> Any:
        return json.loads(self.stdout)

    def stderr_lines(self, *prefixes: str) -> list[str]:
        return [line for line in self.stderr.splitlines() if line.startswith(prefixes)]


def run(command: list[str], variables: Variables | None = None, *, expected_status: int = 0) -> Process:
    """Runs a command to its end."""
    process = Process(command, environment_with(variables))
    process.wait()
    process.check(expected_status)
    return process


def run_in_terminal(command: list[str], variables: Variables | None = None) -> int | None:
    """Runs a command that prints for itself, and returns its exit status."""
    process = Process(command, environment_with(variables), stdout=None, stderr=None)
    process.wait()
    return process.status


def run_ranks(command: list[str], world_size: int) -> list[Process]:
    """Runs the ranks of a job with one thread each. There is no launcher, so each rank is measured by itself."""
    job_variables = ONE_THREAD | {"WORLD_SIZE": str(world_size), "MASTER_PORT": str(free_port())}
    processes = []
    for rank in range(world_size):
        rank_variables = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        processes.append(Process(command, environment_with(job_variables | rank_variables)))
    for process in processes:
        process.wait()
    if any(process.status != 0 for process in processes):
        # Any rank may be the one that knows the cause.
        endings = [f"Rank {rank} ended with {it.status}:\n{last_lines(it.stderr)}" for rank, it in enumerate(processes)]
        raise Failure("\n".join([shlex.join(command), *endings]))
    return processes


def loopback_bytes() -> int:
    rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()]
    return next(int(row[1]) for row in rows if row[0] == "lo:")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
    return port
