"""Python's side of `src/python/object.rs`: tensors and errors as they cross, and the way to call Rust back."""

import json
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# Calls the Rust function that this thread's innermost `answering` was given. Rust sets it.
engine: Callable[..., Any]

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

from_json = json.loads
to_json = json.dumps
tensor_at = torch._C._wrap_tensor_impl


class RefusedError(Exception):
    """The user's input is at fault, and the message says what to do."""


class EngineError(BaseException):
    """A Rust function has failed. Rust keeps the error, and gives it once Python has unwound."""


def start(call_rust: Callable[..., Any]) -> None:
    global engine
    engine = call_rust
    # Standard output is for results.
    sys.stdout = sys.stderr
    # Python's handler would only note the signal, and most of a run is not in Python.
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def load_package(name: str, sources: list[tuple[str, str]], hidden: list[str]) -> types.ModuleType:
    """Makes a package of modules, each of which imports only those before it. `hidden` ones seem not to exist."""
    if name in sys.modules:
        return sys.modules[name]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    package = types.ModuleType(name)
    package.__path__ = []
    sys.modules[name] = package
    try:
        for module_name, source in sources:
            module = types.ModuleType(f"{name}.{module_name}")
            module.__package__ = name
            sys.modules[module.__name__] = module
            exec(compile(source, f"{name}/{module_name}.py", "exec"), vars(module))
            setattr(package, module_name, module)
    except BaseException:
        del sys.modules[name]
        raise
    return package


def with_address(tensor: Any) -> tuple[Any, int]:
    """A plain tensor, and the address of its implementation. A subclass may have no elements of its own."""
    if type(tensor) not in PLAIN_TYPES and isinstance(tensor, torch.Tensor):
        tensor = tensor.contiguous()
    if type(tensor) not in PLAIN_TYPES:
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    return tensor, tensor._cdata


def as_list(*items: Any) -> list[Any]:
    return list(items)


def describe_failure(error: BaseException, trace: types.TracebackType | None = None) -> str:
    if isinstance(error, RefusedError):
        return json.dumps({"kind": "refused", "words": str(error)})
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return json.dumps({"kind": "out_of_memory", "words": str(error)})
    words = f"{type(error).__name__}: {str(error).strip()}"
    frames = traceback.extract_tb(trace)
    if frames:
        words += f" (in {frames[-1].name}, at {Path(frames[-1].filename).name}:{frames[-1].lineno})"
    if os.environ.get("RUST_BACKTRACE", "0") != "0":
        words += "\n" + "".join(traceback.format_list(frames))
    return json.dumps({"kind": "other", "words": words})
