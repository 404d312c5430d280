"""Starting workers with the installed package's own launcher."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

os.environ |= {"OMP_NUM_THREADS": "1", "HASTEN_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}

SHARDING_FLAGS = {
    "none": [],
    "optimizer": ["--use_deepspeed", "--zero_stage=1"],
    "gradients": ["--use_fsdp", "--fsdp_sharding_strategy=SHARD_GRAD_OP"],
    "full": ["--use_fsdp"],
}


@pytest.fixture(scope="session")
def launch(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., str]:
    # It hides the user's own launch config.
    os.environ["HF_HOME"] = str(tmp_path_factory.mktemp("home"))

    def run(processes: int, sharding: str, worker: str, *arguments: object, flags: tuple[str, ...] = ()) -> str:
        launcher = [sys.executable, "-m", "hasten", "launch", "--cpu", "--timeout=200"]
        options = [f"--num_processes={processes}", *SHARDING_FLAGS[sharding], *flags]
        start = [sys.executable] if processes == 1 and not flags else [*launcher, *options]
        command = [*start, str(Path(__file__).parent / "workers" / worker), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
        if done.returncode:
            pytest.fail(done.stdout + done.stderr, pytrace=False)
        return done.stdout

    return run
