"""`workers/sharding.py`: programs that touch parameters, gradients and optimizers directly, on two processes."""

from collections.abc import Callable
from pathlib import Path

import pytest

CHECKS = (Path(__file__).parent / "workers/sharding.py").read_text().count("\ndef check_")


@pytest.mark.parametrize("sharding", ["none", "optimizer", "gradients", "full"])
def test_each_program_is_right_or_refused(launch: Callable[..., str], tmp_path: Path, sharding: str) -> None:
    assert launch(2, sharding, "sharding.py", tmp_path, sharding).count("passed check_") == CHECKS
