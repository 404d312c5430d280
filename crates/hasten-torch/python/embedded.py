"""What hasten asks of the interpreter that it embeds. Each request and each answer is one JSON text."""

import atexit
import contextlib
import datetime
import importlib
import json
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

# The groups that were made here, each with the default group of its time.
OWN_GROUPS: "list[tuple[Any, Any]]" = []


class TorchRefusedError(ImportError):
    """Importing torch would harm the process."""


class TorchBlocker:
    def __init__(self, reason: str) -> None:
        self.reason = reason

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            raise TorchRefusedError(self.reason)


def start(paths: "list[str]", torch_refusal: "str | None") -> None:
    sys.path[:] = paths
    # Otherwise importing torch would import every vendor's package that is installed, working or not.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    # Otherwise it would put Python functions in place of some GPU operators, such as bmm, and so into every step.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    if torch_refusal:
        sys.meta_path.insert(0, TorchBlocker(torch_refusal))


def allow_torch(paths: "list[str]") -> None:
    """Call it once `paths` hold what torch needs."""
    sys.path[:0] = paths
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, TorchBlocker)]
    importlib.invalidate_caches()


def add_module(name: str, source: str) -> None:
    module = types.ModuleType(name)
    exec(compile(source, f"{name}.py", "exec"), vars(module))
    sys.modules[name] = module


def set_variables(variables: "dict[str, str]") -> None:
    os.environ.update(variables)


def import_module(module: str) -> None:
    importlib.import_module(module)


def has_backend(backend: str) -> bool:
    distributed = importlib.import_module("torch.distributed")
    # A name may be a list of `device:backend`.
    names = (part.split(":")[-1] for part in backend.split(","))
    return bool(distributed.is_available()) and all(map(distributed.is_backend_available, names))


def join_groups(
    backend: str, master: str, port: int, prefix: str, rank: int, size: int, timeout: float, teams: "list[list[int]]"
) -> "list[str]":
    """Gives the names by which operators find the teams that this rank is in. Every rank makes every team."""
    distributed = importlib.import_module("torch.distributed")
    patience = datetime.timedelta(seconds=timeout)
    if not distributed.is_initialized():
        store = distributed.PrefixStore(prefix, distributed.TCPStore(master, port, is_master=False, timeout=patience))
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
        OWN_GROUPS.append((distributed.group.WORLD, distributed.group.WORLD))
    whole = distributed.group.WORLD
    if (whole.rank(), whole.size()) != (rank, size):
        raise ValueError(f"this is rank {rank} of {size}, but {whole.rank()} of {whole.size()} in the default group")
    # A script's own default group may have any backend and any timeout.
    is_usable = (whole, whole) in OWN_GROUPS and distributed.get_backend() == backend
    names = []
    for index, team in enumerate(teams):
        # The first is the whole job. A later one of the same ranks is asked for because it needs a queue of its own.
        if index == 0 and is_usable:
            names.append(str(whole.group_name))
            continue
        group = distributed.new_group(team, timeout=patience, backend=backend)
        if rank in team:
            OWN_GROUPS.append((whole, group))
            names.append(str(group.group_name))
    return names


def leave_groups() -> None:
    """Destroys only what was made here, unless the script has done so by destroying the default group."""
    distributed = importlib.import_module("torch.distributed")
    groups = [group for whole, group in OWN_GROUPS if whole is distributed.group.WORLD]
    OWN_GROUPS.clear()
    if distributed.group.WORLD in groups:
        distributed.destroy_process_group()
        return
    for group in reversed(groups):
        distributed.destroy_process_group(group)


def run_exit_functions() -> None:
    atexit._run_exitfuncs()
    sys.stderr.flush()


@contextlib.contextmanager
def stdout_to_stderr() -> "Iterator[None]":
    """Keeps banners out of the program's results, also those that a package's native library prints."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


REQUESTS: "dict[str, Callable[..., Any]]" = {
    request.__name__: request
    for request in (
        start,
        allow_torch,
        add_module,
        set_variables,
        import_module,
        has_backend,
        join_groups,
        leave_groups,
        run_exit_functions,
    )
}


def answer(request: str) -> str:
    name, arguments = json.loads(request)
    try:
        # Standard output is for results, and vendors' packages print banners.
        with stdout_to_stderr():
            return json.dumps({"value": REQUESTS[name](**arguments)})
    # A package may call `exit` when it does not like what it finds.
    except BaseException as error:
        words = f"{type(error).__name__}: {error}"
        return json.dumps({"error": words, "needed_torch": isinstance(error, TorchRefusedError)})
