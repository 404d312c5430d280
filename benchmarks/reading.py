"""Measures how a dry run's time and memory grow with ten times the rows, the turns and the size of a record,
and how much of the time cached tokens save.

It needs only Python itself.
"""

import csv
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness.arguments import make_parser
from harness.figures import Figure, Target, memory_ratio, ratio
from harness.jobs import FIXTURES, write_jsonl
from harness.processes import Failure, Json, Process, run
from harness.runner import Part, Runner, run_parts

# Ten, and room for noise.
MOST_GROWTH = 13.0
NO_GROWTH = 1.15
CONVERSATIONS = 1000
# Enough for all of the longest conversation.
POSITIONS = 32_768


def pairs(count: int) -> Iterator[Json]:
    for number in range(count):
        yield {"prompt": f"phrase numéro {number}", "completion": f"sentence number {number}"}


def conversations(turns: int) -> Iterator[Json]:
    roles = ["user", "assistant"]
    for number in range(CONVERSATIONS):
        yield {"messages": [{"role": roles[at % 2], "content": f"turn {at} of {number}"} for at in range(turns)]}


def words(size: int) -> str:
    return "one word more. " * (size // 15)


def document(size: int) -> Iterator[Json]:
    # A dry run prints all the ids of its first record.
    yield {"text": "A short one."}
    yield {"text": words(size)}


def long_answer(size: int) -> Iterator[Json]:
    yield {"prompt": "Go on.", "completion": words(size)}


@dataclass
class Case:
    name: str
    file: str
    model: str
    rows: Callable[[int], Iterator[Json]]
    size: int
    most_memory_growth: float = MOST_GROWTH
    max_length: int = 2048


CASES = [
    Case("rows of JSON Lines", "lines.jsonl", "t5", pairs, 100_000, NO_GROWTH),
    Case("rows of JSON around a list", "wrapped.json", "t5", pairs, 100_000, NO_GROWTH),
    Case("rows of CSV", "table.csv", "t5", pairs, 100_000, NO_GROWTH),
    Case(
        f"turns in each of {CONVERSATIONS} conversations",
        "chat.jsonl",
        "smollm2",
        conversations,
        100,
        max_length=POSITIONS,
    ),
    Case("bytes in a document", "document.jsonl", "smollm2", document, 1_500_000),
    Case("bytes in an answer", "answer.jsonl", "smollm2", long_answer, 1_500_000),
]


def write(path: Path, case: Case, size: int) -> int:
    """Returns the number of rows."""
    rows = case.rows(size)
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, ["prompt", "completion"])
            table.writeheader()
            table.writerows(rows)
    elif path.suffix == ".json":
        with path.open("w", encoding="utf-8") as file:
            file.writelines(("," if at else '{"data": [') + json.dumps(row) for at, row in enumerate(rows))
            file.write("]}")
    else:
        write_jsonl(path, rows)
    return sum(1 for _ in case.rows(size))


def with_more_positions(model: str, folder: Path) -> Path:
    copy = shutil.copytree(FIXTURES / model, folder / model)
    config = json.loads((copy / "config.json").read_text()) | {"max_position_embeddings": POSITIONS}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def dry_runs(runner: Runner, case: Case, size: int, caches_tokens: list[bool]) -> list[Process]:
    """Each is a start on the same file, with the same cache."""
    processes = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / case.file
        # A child's peak memory is never reported as less than its parent's, so this process must stay small.
        with ProcessPoolExecutor(1) as writer:
            rows = writer.submit(write, path, case, size).result()
        model = with_more_positions(case.model, Path(folder))
        job = [f"--model={model}", f"--data={path}", f"--max-length={case.max_length}", "--device=cpu"]
        for caches in caches_tokens:
            command = runner.hasten("finetune", *job, f"--cache-tokens={str(caches).lower()}", "--dry-run", "--json")
            processes.append(run(command, {"HASTEN_CACHE": str(Path(folder) / "cache")}))
    if any(process.json()["records"] != rows for process in processes):
        raise Failure(f"{size} {case.name} were not all read")
    return processes


def growth(case: Case, runner: Runner) -> Iterator[Figure]:
    [small] = dry_runs(runner, case, case.size, caches_tokens=[False])
    [large] = dry_runs(runner, case, 10 * case.size, caches_tokens=[False])
    name = f"ten times {case.size:,} {case.name}"
    yield ratio(f"{name}: processor time", large.cpu_seconds, small.cpu_seconds, "s", Target(most=MOST_GROWTH))
    yield memory_ratio(f"{name}: peak memory", large.peak_mb, small.peak_mb, Target(most=case.most_memory_growth))


def second_start(case: Case, runner: Runner) -> Iterator[Figure]:
    uncached, first, second = dry_runs(runner, case, 10 * case.size, caches_tokens=[False, True, True])
    for start, process in [("first", first), ("second", second)]:
        name = f"a {start} start on {10 * case.size:,} {case.name}: processor time, over that with no cache"
        yield ratio(name, process.cpu_seconds, uncached.cpu_seconds, "s")


def main() -> None:
    parser = make_parser(__doc__)
    parts = [Part(partial(growth, case)) for case in CASES] + [Part(partial(second_start, CASES[0]))]
    run_parts(parser, parser.parse_args(), parts)


if __name__ == "__main__":
    main()
