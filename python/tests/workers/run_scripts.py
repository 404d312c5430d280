"""Runs scripts that were written for accelerate, changing only their imports. One process spares the time to import."""

import re
import sys
from pathlib import Path

from hasten.forking import guard_forks

library, folder, *runs = sys.argv[1:]
if library == "accelerate":
    # A loader's worker that is forked just after a collective can hang under it too.
    guard_forks()
else:
    # It must not even be found, by the package or by transformers.
    sys.modules["accelerate"] = None
for run in runs:
    name, rule = run.split("-")
    path = Path(__file__).parent.parent / "scripts" / f"{name}.py"
    source = re.sub(r"^from accelerate\b", f"from {library}", path.read_text(), flags=re.MULTILINE)
    sys.argv = [str(path), rule, f"{folder}/{run}"]
    exec(compile(source, path, "exec"), {"__name__": "__main__"})
