"""The engine, bound to the torch that this program imports, and the process's one place in its job."""

import atexit
import contextlib
import functools
import os
import sys
import warnings
import weakref
from pathlib import Path
from typing import Any

from . import _native, main_alone
from .forking import guard_forks

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError("hasten's Python interface needs PyTorch 2.7 or later. Run `pip install torch`.") from error

_native.announce_python(sys.executable, [path for path in sys.path if path], Path(torch.__file__).parent)

native = _native
models: "weakref.WeakSet[_native.Model]" = weakref.WeakSet()
_process: _native.Process | None = None
_timeout: float | None = None


class _Process(_native.Process):
    """Each collective is a point at which a rank may first have to help the main process."""

    def barrier(self, operation: str) -> None:
        main_alone.meet(operation)
        super().barrier(operation)

    def agree(self, operation: str, failure: str | None) -> None:
        main_alone.meet(operation)
        super().agree(operation, failure)

    def exchange(self, operation: str, bytes: bytes) -> list[bytes]:
        main_alone.meet(operation)
        return super().exchange(operation, bytes)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        main_alone.meet("gather")
        return super().gather(tensor)

    def broadcast(self, tensor: torch.Tensor, source: int, /) -> torch.Tensor:
        main_alone.meet("broadcast")
        return super().broadcast(tensor, source)

    def reduce(self, tensor: torch.Tensor, reduction: str) -> torch.Tensor:
        main_alone.meet("reduce")
        return super().reduce(tensor, reduction)

    def check_trigger(self) -> bool:
        main_alone.meet("check_trigger")
        return super().check_trigger()


def join(cpu: bool = False, timeout: float | None = None) -> _native.Process:
    """The first call chooses the device and waits for the other processes."""
    global _process, _timeout
    if _process is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # The job's port already has a store, which rank 0 must then use and not serve.
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        _process, _timeout = _Process(cpu, timeout), timeout
        atexit.register(_leave, _process)
        _start_torch_distributed(_process)
        if _process.size > 1:
            guard_forks()
    elif cpu and _process.device != "cpu":
        raise ValueError(f"cpu=True comes too late: this process uses {_process.device}. Pass it to the first state.")
    elif timeout not in (None, _timeout) and _process.size > 1:
        # Trainer always passes one, so this cannot be an error.
        warnings.warn("timeout has no effect once the processes have met. Pass it to launch.", stacklevel=3)
    return _process


def _start_torch_distributed(process: _native.Process) -> None:
    """Scripts and libraries use its default group. The engine has made it only if a vendor's backend needs it."""
    distributed = torch.distributed
    # They stay set, for the groups that the script makes later.
    os.environ.update(process.loopback_variables)
    # With it, transformers leaves the weights of other ranks empty, even those of a model that is never prepared.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    if process.store_address and not distributed.is_initialized():
        store = distributed.TCPStore(*process.store_address, is_master=False)
        store = distributed.PrefixStore(f"python-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        native.spawning_batch_threads(
            lambda: distributed.init_process_group("gloo", store=store, rank=process.rank, world_size=process.size)
        )
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def start_meetings() -> None:
    """For a job that is about to shard a model. See `main_alone.py`."""
    process = join()
    if not main_alone.is_allowed or main_alone.is_on() or process.size == 1:
        return
    main_alone.start(functools.partial(_native.Process.exchange, process), process.rank)
    barrier = torch.distributed.barrier

    @functools.wraps(barrier)
    def meet_at_barrier(group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> Any:
        if group is None and not async_op:
            main_alone.meet("torch.distributed.barrier")
        return barrier(group, async_op, *args, **kwargs)

    torch.distributed.barrier = meet_at_barrier
    atexit.register(_meet_at_exit)


def _meet_at_exit() -> None:
    """The main process may still be saving. If it outlasts the timeout or has failed, that is its own to report."""
    if not hasattr(sys, "last_value"):
        with contextlib.suppress(RuntimeError):
            main_alone.meet("the end of the program")


def has_joined() -> bool:
    return _process is not None


def joined() -> _native.Process:
    """For a state that may be a copy in a loader's worker, which must not try to join."""
    if _process is None:
        raise RuntimeError("this process is not one of the job's ranks, so it cannot take part in collectives")
    return _process


def forget_lone_process() -> None:
    """In a forked child, which is to join a job of its own."""
    global _process
    if _process is not None:
        atexit.unregister(_leave)
        _process = None


def leave() -> None:
    """For a forked child, which ends without running `atexit`."""
    if _process is not None:
        _leave(_process)


def _leave(process: _native.Process) -> None:
    """The groups' threads free tensors, which they cannot do once the interpreter has begun to end."""
    for model in list(models):
        model.close()
    # Python sets this when it prints an uncaught exception. The other ranks are then not waited for.
    process.close(has_failed=hasattr(sys, "last_value"))


def refuse_given(remedy: str, **arguments: Any) -> None:
    """Raises for the first of these arguments that is not None or False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"hasten does not support `{name}`. {remedy}")
