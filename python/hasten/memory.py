"""Freeing memory, and finding a batch size that fits."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from ._engine import has_joined, join, native

_HOST_TEXTS = (" out of memory.", "can't allocate memory")


def release_memory(*objects: Any) -> list[None]:
    """Gives a None for each object, to assign over it, and empties the device's cache."""
    clear_device_cache(garbage_collection=True)
    return [None] * len(objects)


def clear_device_cache(garbage_collection: bool = False) -> None:
    if garbage_collection:
        gc.collect()
    if has_joined() and join().device != "cpu":
        empty_cache = getattr(torch.get_device_module(join().device), "empty_cache", None)
        if empty_cache:
            empty_cache()


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """Passes a batch size as the function's first argument, and 0.9 of it each time that memory runs out."""
    if function is None:
        return functools.partial(
            find_executable_batch_size,
            starting_batch_size=starting_batch_size,
            reduce_batch_size_fn=reduce_batch_size_fn,
        )
    size = starting_batch_size

    @functools.wraps(function)
    def search(*args: Any, **kwargs: Any) -> Any:
        nonlocal size
        cause = "none was tried"
        while size > 0:
            release_memory()
            try:
                return function(size, *args, **kwargs)
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                cause = f"at {size}: {error}"
            size = reduce_batch_size_fn() if reduce_batch_size_fn else size * 9 // 10
        raise RuntimeError(f"No executable batch size found ({cause}). Use a smaller model or shorter examples.")

    return search


def _is_out_of_memory(error: RuntimeError) -> bool:
    words = str(error)
    is_known = any(text in words for text in _HOST_TEXTS) or native.means_out_of_memory(words)
    return is_known or isinstance(error, torch.OutOfMemoryError)
