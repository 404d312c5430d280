"""Child processes that are logged and may not run past a deadline, for a machine whose time is rented."""

import contextlib
import json
import select
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .processes import BENCHMARKS, POLL_SECONDS, Failure, Json, Process, Variables, last_lines


class Supervisor:
    """Starts each process in a group of its own, so that a compiler under a process ends with it."""

    def __init__(self, log: Path, environment: Variables) -> None:
        self.log = log
        self.environment = environment
        # On the monotonic clock. Each part of a benchmark sets its own.
        self.deadline = 0.0
        log.write_text("")

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def write_log(self, text: str) -> None:
        with self.log.open("a") as log:
            print(text, file=log)

    def start(self, command: list[str], variables: Variables, **popen_options: Any) -> Process:
        assignments = [f"{name}={value}" for name, value in variables.items()]
        self.write_log("$ " + shlex.join([*assignments, *command]))
        return Process(command, self.environment | variables, start_new_session=True, **popen_options)

    @contextlib.contextmanager
    def running(
        self, command: list[str], variables: Variables | None = None, is_done: Callable[[], bool] | None = None
    ) -> Iterator[Process]:
        """Runs a command beside the block, and then waits for it. Once `is_done`, it is killed and has succeeded."""
        process = self.start(command, variables or {})
        is_cut_short = False
        try:
            yield process
            while not process.has_ended():
                if is_done and is_done():
                    is_cut_short = True
                    break
                time.sleep(min(POLL_SECONDS, self.seconds_left()))
        finally:
            process.kill_group()
            self.write_log(process.stderr + process.stdout)
        if is_cut_short:
            process.status = 0

    def run(
        self, command: list[str], variables: Variables | None = None, is_done: Callable[[], bool] | None = None
    ) -> Process:
        """The caller checks the exit status."""
        with self.running(command, variables, is_done) as process:
            return process


class PeerServer:
    """A peer that answers each line of JSON with another. After a failure or a timeout, the next call restarts it."""

    def __init__(self, command: list[str], supervisor: Supervisor) -> None:
        self.command = command
        self.supervisor = supervisor
        self.process: Process | None = None

    def start(self) -> Process:
        with self.supervisor.log.open("a") as log:
            return self.supervisor.start(
                self.command, {}, cwd=BENCHMARKS, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )

    def call(self, method: str, **arguments: Any) -> Json:
        if self.process is None:
            self.process = self.start()
        requests = self.process.popen.stdin
        answers = self.process.popen.stdout
        assert requests and answers
        request = json.dumps({"method": method, "arguments": arguments})
        self.supervisor.write_log(f"peer: {request}")
        try:
            print(request, file=requests, flush=True)
            while not select.select([answers], [], [], self.supervisor.seconds_left())[0]:
                pass
            line = answers.readline()
            if not line:
                log = self.supervisor.log.read_text(errors="replace")
                raise Failure(f"the peer ended:\n{last_lines(log, count=6)}")
        except BaseException:
            self.close()
            raise
        answer: Json = json.loads(line)
        return answer

    def close(self) -> None:
        if self.process:
            self.process.kill_group()
        self.process = None
