"""Starting a function on several processes of this machine, from a notebook or a test."""

import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch.multiprocessing

from . import _engine
from .state import AcceleratorState


def notebook_launcher(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: str | int | None = None,
    master_addr: str = "127.0.0.1",
    node_rank: int = 0,
    num_nodes: int = 1,
    rdzv_backend: str = "static",
    rdzv_endpoint: str = "",
    rdzv_conf: None = None,
    rdzv_id: str = "none",
    max_restarts: int = 0,
    monitor_interval: float = 0.1,
    log_line_prefix_template: None = None,
) -> None:
    """Forks `num_processes` workers on this machine, which call `function(*args)`. If one fails, the others are ended.

    Without `use_port`, one machine takes a free port.
    """
    _engine.refuse_given(
        "Use `hasten launch`, which has it.",
        rdzv_backend=rdzv_backend != "static",
        rdzv_endpoint=bool(rdzv_endpoint),
        rdzv_conf=rdzv_conf,
        rdzv_id=rdzv_id != "none",
        max_restarts=max_restarts != 0,
        monitor_interval=monitor_interval != 0.1,
        log_line_prefix_template=log_line_prefix_template,
    )
    if num_processes is None or num_processes < 1:
        raise ValueError(f"num_processes is {num_processes}. Pass the number of workers, such as one for each card.")
    if not 0 <= node_rank < num_nodes:
        raise ValueError(f"node_rank is {node_rank}, and must be below num_nodes, which is {num_nodes}")
    variables = {"ACCELERATE_MIXED_PRECISION": mixed_precision}
    if num_processes * num_nodes == 1:
        _call_here(function, args, variables)
        return
    variables["MASTER_ADDR"] = master_addr
    variables["MASTER_PORT"] = str(use_port or (29500 if num_nodes > 1 else _free_port()))
    _fork(function, args, variables, num_processes, node_rank, num_nodes)


def debug_launcher(function: Callable[..., Any], args: Sequence[Any] = (), num_processes: int = 2) -> None:
    """As `notebook_launcher`, on the CPU."""
    variables = {"ACCELERATE_USE_CPU": "true", "ACCELERATE_MIXED_PRECISION": "no"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
    _fork(function, args, variables, num_processes, node_rank=0, num_nodes=1)


def _call_here(function: Callable[..., Any], args: Sequence[Any], variables: dict[str, str]) -> None:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        function(*args)
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _fork(
    function: Callable[..., Any],
    args: Sequence[Any],
    variables: dict[str, str],
    workers: int,
    node_rank: int,
    num_nodes: int,
) -> None:
    if _engine.has_joined() and (_engine.join().size > 1 or _engine.join().device != "cpu"):
        raise ValueError(
            "this process has already taken a device or joined a job, which forked workers cannot inherit. Restart "
            "it, and make the Accelerator only inside the function."
        )
    threads = max(torch.get_num_threads() // workers, 1)

    def work(local_rank: int) -> None:
        _engine.forget_lone_process()
        AcceleratorState._reset_state(reset_partial_state=True)
        place = {"RANK": node_rank * workers + local_rank, "WORLD_SIZE": num_nodes * workers}
        place |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": workers, "FORK_LAUNCHED": 1}
        os.environ.update(variables | {name: str(number) for name, number in place.items()})
        torch.set_num_threads(threads)
        function(*args)
        if _engine.has_joined():
            # Rank 0 serves the store, and so must not be the first to end.
            _engine.join().barrier("the end of the launched function")
            _engine.leave()

    torch.multiprocessing.start_processes(work, nprocs=workers, start_method="fork")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
