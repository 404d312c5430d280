"""`workers/checks.py` on each number of processes and kind of sharding."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

CHECKS = (Path(__file__).parent / "workers/checks.py").read_text().count("\ndef check_")


@pytest.mark.parametrize(
    ("processes", "sharding"), [(3, "full"), (1, "none"), (2, "none"), (2, "optimizer"), (2, "gradients")]
)
def test_every_check_passes(
    launch: Callable[..., str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch, processes: int, sharding: str
) -> None:
    if sharding == "optimizer":
        # The route of a vendor's backend, whose groups Python makes.
        monkeypatch.setenv("HASTEN_BACKEND", "cpu:gloo")
    flags = ("--fsdp_activation_checkpointing=true",) if sharding == "gradients" else ()
    assert launch(processes, sharding, "checks.py", tmp_path, sharding, flags=flags).count("passed check_") == CHECKS


@pytest.mark.parametrize(("ending", "status", "destroyed"), [("succeed", 0, ["cpu:gloo"]), ("fail", 1, [])])
def test_only_hastens_own_groups_are_destroyed_and_none_after_an_exception(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, ending: str, status: int, destroyed: list[str]
) -> None:
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HASTEN_BACKEND", "cpu:gloo")
    worker = Path(__file__).parent / "workers/own_group.py"
    command = [sys.executable, "-m", "hasten", "launch", "--cpu", "--num_processes=2", str(worker), ending]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == status, done.stderr
    assert done.stdout.count(f"destroyed {destroyed}, and kept gloo") == 2, done.stdout + done.stderr
