"""`workers/checks.py` on each number of processes and kind of sharding."""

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
