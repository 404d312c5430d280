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
    config = tmp_path_factory.mktemp("config") / "launch.yaml"
    config.write_text("use_cpu: true\n")

    def run(processes: int, sharding: str, worker: str, *arguments: object, flags: tuple[str, ...] = ()) -> str:
        launcher = [sys.executable, "-m", "hasten", "launch", f"--config_file={config}", "--timeout=200"]
        options = [f"--num_processes={processes}", *SHARDING_FLAGS[sharding], *flags]
        command = [*launcher, *options, str(Path(__file__).parent / "workers" / worker), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
