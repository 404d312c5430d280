"""Runs the code in each folder's model card as a user would, and prints a JSON list of what each printed.

Usage: run_cards.py FOLDER...
"""

import contextlib
import io
import json
import os
import sys
from pathlib import Path


def run_card(folder: Path) -> str:
    code = (folder / "README.md").read_text().split("```python\n")[1].split("\n```")[0]
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    return printed.getvalue()


if __name__ == "__main__":
    print(json.dumps([run_card(Path(folder)) for folder in sys.argv[1:]]))
