"""Scripts that were written for accelerate give its results with only their imports changed."""

import functools
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

SCRIPTS = ["convnet", "bert", "resume"]
RUNS = [f"{script}-{rule}" for script in SCRIPTS for rule in ("sgd", "adamw")]
Results = Callable[..., Path]


@pytest.fixture(scope="module")
def results(launch: Callable[..., str], tmp_path_factory: pytest.TempPathFactory) -> Results:
    @functools.cache
    def run(library: str, processes: int, sharding: str = "none") -> Path:
        folder = tmp_path_factory.mktemp(library)
        conventions = ["conventions-sgd"] if sharding == "none" else []
        launch(processes, sharding, "run_scripts.py", library, folder, *RUNS, *conventions)
        return folder

    return run


def assert_same_run(ours: Path, theirs: Path) -> None:
    found, expected = torch.load(ours), torch.load(theirs)
    assert expected["losses"].std() > 1e-3
    if ours.name.endswith("adamw"):
        # Adam magnifies rounding where a gradient is near zero.
        found, expected = found["losses"], expected["losses"]
    assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("run", RUNS)
def test_a_script_reaches_accelerates_result(results: Results, run: str, processes: int) -> None:
    assert_same_run(results("hasten", processes) / run, results("accelerate", processes) / run)


@pytest.mark.parametrize("run", RUNS)
def test_a_fully_sharded_script_reaches_its_replicated_result(results: Results, run: str) -> None:
    assert_same_run(results("hasten", 2, "full") / run, results("hasten", 2) / run)


@pytest.mark.parametrize(("processes", "rank"), [(1, 0), (2, 0), (2, 1)])
def test_batches_collectives_and_loops_follow_accelerates_conventions(
    results: Results, processes: int, rank: int
) -> None:
    found, expected = (
        torch.load(results(it, processes) / f"conventions-sgd.{rank}") for it in ("hasten", "accelerate")
    )
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if "tensor" in repr(value):
            assert_close(found[name], value, msg=name)
        else:
            assert found[name] == value, name
