"""`workers/checks.py` on each number of processes and kind of sharding."""

import os
import socket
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


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"])
def test_a_job_on_one_machine_listens_on_loopback_only(backend: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # `127.1` stands for a machine's name: it is no literal address, and reaches nothing else.
    job = {"MASTER_ADDR": "127.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "absent0", "HASTEN_TIMEOUT": "200"}
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "HASTEN_BACKEND": backend}
    command = [sys.executable, str(Path(__file__).parent / "workers/sockets.py")]
    environments = [{**os.environ, **job, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    workers = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE, text=True) for each in environments]
    addresses = [worker.communicate(timeout=400)[0].split() for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]
    # The store on rank 0, and on each rank three groups of Gloo.
    assert len(addresses[0]) >= 4 and len(addresses[1]) >= 3
    assert set(addresses[0] + addresses[1]) <= {"0100007F", "00000000000000000000000001000000"}
