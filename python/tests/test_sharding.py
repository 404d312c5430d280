"""On two processes: programs that touch parameters, gradients and optimizers directly, and other libraries' models."""

from collections.abc import Callable
from pathlib import Path

import pytest


def checks_in(worker: str) -> int:
    return (Path(__file__).parent / "workers" / worker).read_text().count("\ndef check_")


@pytest.mark.parametrize("sharding", ["none", "optimizer", "gradients", "full"])
def test_each_program_is_right_or_refused(launch: Callable[..., str], tmp_path: Path, sharding: str) -> None:
    assert launch(2, sharding, "sharding.py", tmp_path, sharding).count("passed check_") == checks_in("sharding.py")


def test_other_libraries_models_train_and_generate_fully_sharded(launch: Callable[..., str]) -> None:
    assert launch(2, "full", "sharded_models.py").count("passed check_") == checks_in("sharded_models.py")
