"""The command's jobs as functions. Each runs in a process of its own, so a notebook keeps none of its memory."""

import codecs
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

COMMAND = [sys.executable, "-m", "hasten"]
ENDS_WITH_PARENT = "_HASTEN_ENDS_WITH_PARENT"
# The command appends the message of each failure to the file that this variable names.
_ERROR_FILE = "_HASTEN_ERROR_FILE"
_REFUSED = 2


def finetune(**options: Any) -> dict[str, Any]:
    """Runs `hasten finetune` and returns its report. A keyword is a flag's name, with underscores.

    Ctrl-C saves a checkpoint after the current step and raises `KeyboardInterrupt`. A second one stops at once.
    """
    return _run("finetune", options)


def generate(**options: Any) -> dict[str, Any]:
    """Runs `hasten generate` and returns `text`, `token_ids` and `tokens_per_second`. Keywords are flags' names."""
    return _run("generate", options)


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Mapping):
                yield f"--{name}=" + ",".join(f"{key}={each}" for key, each in item.items())
            elif item is not None:
                yield f"--{name}={str(item).lower() if isinstance(item, bool) else item}"


def _run(job: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if "json" in options:
        raise ValueError(f"{job} takes no `json`: its result is always a dict")
    command = [*COMMAND, job, *_flags(options), "--json"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as result:
        error_file = Path(folder, "error")
        # In a group of its own it gets each Ctrl-C once, from here, whether a terminal or a notebook sent it.
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=result,
            stderr=subprocess.PIPE,
            start_new_session=True,
            env={**os.environ, ENDS_WITH_PARENT: "1", _ERROR_FILE: str(error_file)},
        ) as process:
            try:
                _follow(process)
            finally:
                process.kill()
        if process.returncode == 0:
            result.seek(0)
            return dict(json.load(result))
        if error_file.exists():
            message = error_file.read_text(encoding="utf-8").strip()
        else:
            message = f"hasten {job} ended with status {process.returncode}"
    raise (ValueError if process.returncode == _REFUSED else RuntimeError)(message)


def _follow(process: "subprocess.Popen[bytes]") -> None:
    assert process.stderr is not None
    try:
        _relay(process.stderr)
        process.wait()
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        _relay(process.stderr)
        process.wait()
        raise


def _relay(stream: IO[bytes]) -> None:
    """Copies to `sys.stderr`, which in a notebook is not the process's own."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while chunk := os.read(stream.fileno(), 4096):
        print(decoder.decode(chunk), end="", file=sys.stderr, flush=True)
