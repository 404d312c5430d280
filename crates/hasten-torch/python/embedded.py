"""What hasten asks of the interpreter that it embeds. Each request and each answer is one JSON text."""

import contextlib
import datetime
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any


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
    if torch_refusal:
        sys.meta_path.insert(0, TorchBlocker(torch_refusal))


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
    whole = distributed.group.WORLD
    groups = [whole if len(team) == size else distributed.new_group(team, timeout=patience) for team in teams]
    return [str(groups[index].group_name) for index, team in enumerate(teams) if rank in team]


def leave_groups() -> None:
    importlib.import_module("torch.distributed").destroy_process_group()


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
    for request in (start, set_variables, import_module, has_backend, join_groups, leave_groups)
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
