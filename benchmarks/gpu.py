"""Checks hasten on a GPU and times it beside transformers, within a time limit. docs/gpu-benchmark.md gives the method.

Run it with a Python that has torch and transformers. hasten then uses that Python's torch too.
"""

import argparse
import fnmatch
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from gpu_benchmark.jobs import Workspace
from gpu_benchmark.parts import Benchmark, MissedTarget, Part, all_parts
from gpu_benchmark.python_package import PythonPackage
from gpu_benchmark.report import Report, Result
from gpu_benchmark.sides import Hasten, make_peer, make_supervisor
from harness.arguments import make_parser
from harness.processes import PROJECT, Failure
from harness.supervisor import Supervisor

# For ending the processes and removing the models.
CLEANUP_SECONDS = 15


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--output", type=Path, default=PROJECT / "target/gpu-benchmark", help="the folder for results")
    parser.add_argument("--time-limit", type=float, default=480, metavar="SECONDS")
    parser.add_argument("--parts", nargs="+", default=["*"], metavar="PATTERN", help="such as 'llama-lora-*'")
    parser.add_argument("--python", default=sys.executable, help="a Python that has the hasten package and accelerate")
    parser.add_argument("--simulate", action="store_true", help="tiny models, a simulated card, the peer on the CPU")
    return parser.parse_args()


def choose_parts(parts: list[Part], patterns: list[str]) -> list[Part]:
    names = [part.name for part in parts]
    chosen = {"setup"}
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            sys.exit(f"No part matches {pattern!r}. The parts are: {', '.join(names)}")
        chosen.update(fnmatch.filter(names, pattern))
    return [part for part in parts if part.name in chosen]


def run_part(part: Part, result: Result, supervisor: Supervisor, deadline: float) -> None:
    start = time.monotonic()
    if start >= deadline:
        result.reason = "no time was left"
        return
    supervisor.deadline = min(start + part.timeout, deadline)
    supervisor.write_log(f"== {part.name}")
    try:
        part.run(result)
        result.conclude("passed")
    except MissedTarget:
        result.conclude("missed", "a target was missed")
    except TimeoutError:
        if supervisor.deadline < deadline:
            result.conclude("failed", f"it took more than {part.timeout:.0f} s")
        else:
            result.reason = "the time limit cut it short"
    except Failure as failure:
        result.conclude("failed", str(failure))
    except Exception:
        # A fault in one part must not cost the others their time on the GPU.
        result.conclude("failed", traceback.format_exc().strip())
    result.seconds = time.monotonic() - start
    print(result.section(), flush=True)


def main() -> None:
    options = parse_arguments()
    deadline = time.monotonic() + options.time_limit - CLEANUP_SECONDS
    # The processes are in groups of their own, so only unwinding ends them.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder).resolve(), options.simulate)
        supervisor = make_supervisor(output / "log.txt", options.simulate)
        peer = make_peer(workspace, supervisor)
        benchmark = Benchmark(workspace, Hasten(options.hasten, workspace, supervisor), peer, output)
        package = PythonPackage(options.python, workspace, supervisor)
        parts = choose_parts(all_parts(benchmark) + package.parts(), options.parts)
        report = Report(output, [part.name for part in parts], options.simulate)
        try:
            report.write()
            for part in parts:
                run_part(part, report.results[part.name], supervisor, deadline)
                report.write()
        finally:
            peer.close()

    print(f"{report.overview()}\nThe results are in {output}")
    statuses = {result.status for result in report.results.values()}
    # The small mode is there to prove that every part runs.
    accepted = {"passed"} if options.simulate else {"passed", "left out"}
    sys.exit(0 if statuses <= accepted and report.results["setup"].status == "passed" else 1)


if __name__ == "__main__":
    main()
