"""Measures how time and memory grow with the rows of a data file, in a dry run. It needs only Python itself."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).parent.parent
ROWS, MOST_MEMORY_GROWTH, MOST_TIME_GROWTH = (100_000, 1_000_000), 1.15, 13.0


def write(path: Path, count: int) -> None:
    rows = ({"fr": f"phrase numéro {number}", "en": f"sentence number {number}"} for number in range(count))
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["fr", "en"])
            table.writeheader()
            table.writerows(rows)
        elif path.suffix == ".json":
            file.writelines(("," if at else '{"data": [') + json.dumps(row) for at, row in enumerate(rows))
            file.write("]}")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(hasten: Path, path: Path, count: int) -> tuple[float, float]:
    """Processor seconds, and peak resident megabytes."""
    write(path, count)
    job = [f"--model={PROJECT}/tests/fixtures/t5", f"--data={path}", "--source=fr", "--target=en", "--device=cpu"]
    command = [str(hasten), "finetune", *job, "--dry-run", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        _, _, usage = os.wait4(run.pid, 0)
        if not run.stdout or json.load(run.stdout)["records"] != count:
            sys.exit(f"{path.name} did not give {count} records")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hasten", type=Path, default=PROJECT / "target/release/hasten")
    hasten = parser.parse_args().hasten
    for name in ["lines.jsonl", "wrapped.json", "table.csv"]:
        with tempfile.TemporaryDirectory() as folder:
            few, many = (measure(hasten, Path(folder) / name, count) for count in ROWS)
        print(f"{name}: {few[0]:.1f} s in {few[1]:.1f} MB, then {many[0]:.1f} s in {many[1]:.1f} MB", flush=True)
        if many[0] > MOST_TIME_GROWTH * few[0] or many[1] > MOST_MEMORY_GROWTH * few[1]:
            sys.exit("That grows too fast")


if __name__ == "__main__":
    main()
