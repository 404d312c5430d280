"""Times launching two `true` processes with hasten and with torchrun, in turn. docs/performance.md gives the method.

Run it with a Python that has torch.
"""

import os
from collections.abc import Iterator

from harness.arguments import make_parser
from harness.figures import Figure, Target, speedup
from harness.processes import TORCHRUN, run
from harness.runner import Part, Runner, run_parts

FLAGS = ["--standalone", "--nproc_per_node=2", "--no_python"]
# A worker prints the peak of each launcher process above it, in KiB, up to the process given.
REPORT_PEAKS = """[ $RANK = 0 ] || exit 0
pid=$PPID
while [ $pid != $0 ]; do
  awk '/^VmHWM/ { print $2 }' /proc/$pid/status
  pid=$(awk '/^PPid/ { print $2 }' /proc/$pid/status)
done"""


def launcher_mb(launcher: list[str]) -> float:
    peaks = run([*launcher, *FLAGS, "sh", "-c", REPORT_PEAKS, str(os.getpid())]).stdout.split()
    return sum(int(peak) for peak in peaks) * 1024 / 1e6


def launch_ms(launcher: list[str]) -> float:
    return 1000 * run([*launcher, *FLAGS, "true"]).wall_seconds


def memory(runner: Runner) -> Iterator[Figure]:
    yield Figure("hasten: memory", launcher_mb(runner.hasten("launch")), Target(most=20), template="{:.1f} MB")
    yield Figure("torchrun: memory", launcher_mb(TORCHRUN), template="{:.0f} MB")


def speed(runner: Runner) -> Iterator[Figure]:
    ours = launch_ms(runner.hasten("launch"))
    peer = launch_ms(TORCHRUN)
    yield Figure("hasten: time", ours, template="{:.1f} ms")
    yield Figure("torchrun: time", peer, template="{:.0f} ms")
    yield speedup("torchrun's time, over hasten's", ours, peer, "ms", Target(least=100))


def main() -> None:
    parser = make_parser(__doc__, runs=9)
    # The runs for memory also warm the caches.
    run_parts(parser, parser.parse_args(), [Part(memory), Part(speed, repeats=True)])


if __name__ == "__main__":
    main()
