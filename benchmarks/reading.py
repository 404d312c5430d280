"""Measures how a dry run's time and memory grow with ten times the rows, the turns and the size of a record.

It needs only Python itself.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).parent.parent
# Ten, and room for noise.
MOST_GROWTH = 13.0
NO_GROWTH = 1.15
CONVERSATIONS = 1000
# Enough for all of the longest conversation.
POSITIONS = 32_768

Row = dict[str, Any]


def pairs(count: int) -> Iterator[Row]:
    for number in range(count):
        yield {"prompt": f"phrase numéro {number}", "completion": f"sentence number {number}"}


def conversations(turns: int) -> Iterator[Row]:
    roles = ["user", "assistant"]
    for number in range(CONVERSATIONS):
        yield {"messages": [{"role": roles[at % 2], "content": f"turn {at} of {number}"} for at in range(turns)]}


def words(size: int) -> str:
    return "one word more. " * (size // 15)


def document(size: int) -> Iterator[Row]:
    # A dry run prints all the ids of its first record.
    yield {"text": "A short one."}
    yield {"text": words(size)}


def long_answer(size: int) -> Iterator[Row]:
    yield {"prompt": "Go on.", "completion": words(size)}


@dataclass
class Case:
    name: str
    file: str
    model: str
    rows: Callable[[int], Iterator[Row]]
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
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["prompt", "completion"])
            table.writeheader()
            table.writerows(rows)
        elif path.suffix == ".json":
            file.writelines(("," if at else '{"data": [') + json.dumps(row) for at, row in enumerate(rows))
            file.write("]}")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return sum(1 for _ in case.rows(size))


def with_more_positions(model: str, folder: Path) -> Path:
    copy = shutil.copytree(PROJECT / "tests/fixtures" / model, folder / model)
    config = json.loads((copy / "config.json").read_text()) | {"max_position_embeddings": POSITIONS}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def measure(hasten: Path, case: Case, size: int) -> tuple[float, float]:
    """Processor seconds, and peak resident megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / case.file
        # A child's peak memory is never reported as less than its parent's, so this process must stay small.
        with ProcessPoolExecutor(1) as writer:
            rows = writer.submit(write, path, case, size).result()
        model = with_more_positions(case.model, Path(folder))
        job = [f"--model={model}", f"--data={path}", f"--max-length={case.max_length}", "--device=cpu"]
        command = [str(hasten), "finetune", *job, "--dry-run", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            report = run.stdout.read() if run.stdout else b""
            _, status, usage = os.wait4(run.pid, 0)
    if status != 0 or json.loads(report)["records"] != rows:
        sys.exit(f"{size} {case.name} were not all read")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    hasten = parser.parse_args().hasten
    for case in CASES:
        time, memory = measure(hasten, case, case.size)
        more_time, more_memory = measure(hasten, case, 10 * case.size)
        print(f"{case.size:,} {case.name}: {time:.2f} s in {memory:.0f} MB")
        print(f"Ten times as many: {more_time:.2f} s in {more_memory:.0f} MB", flush=True)
        if more_time > MOST_GROWTH * time or more_memory > case.most_memory_growth * memory:
            sys.exit("That grows too fast")


if __name__ == "__main__":
    main()
