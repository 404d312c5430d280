"""Collectives on nested tensors and on objects. Every process must make the same calls in the same order."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._engine import join
from .nested import map_leaves


def gather(tensor: Any) -> Any:
    """Each process's tensors, end to end along the first dimension, in which they may differ."""
    process = join()
    return tensor if process.size == 1 else _on_tensors("gather", process.gather, tensor)


def gather_object(object: Any) -> Any:
    """Each process's list, end to end."""
    if join().size == 1:
        return object
    return [item for items in exchange("gather_object", object) for item in items]


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrites the tensors with those of one process."""

    def follow(own: torch.Tensor) -> torch.Tensor:
        own.detach().copy_(join().broadcast(own, from_process))
        return own

    return _on_tensors("broadcast", follow, tensor)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Overwrites the list's items with those of one process."""
    object_list[:] = from_one("broadcast_object_list", object_list, from_process)
    return object_list


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """Combines the processes' tensors element by element: their `sum`, `mean`, `min` or `max`, times `scale`."""
    process = join()
    # accelerate sums for `none`.
    reduction = "sum" if reduction == "none" else reduction

    def combine(own: torch.Tensor) -> torch.Tensor:
        is_alone = process.size == 1 and reduction in ("sum", "mean", "min", "max")
        combined = own.clone() if is_alone else process.reduce(own, reduction)
        return combined if scale == 1 else combined * scale

    return _on_tensors("reduce", combine, tensor)


def pad_across_processes(tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
    """Pads one dimension to the greatest length that any process has. A tensor without it stays as it is."""

    def pad(own: torch.Tensor) -> torch.Tensor:
        if not -own.dim() <= dim < own.dim():
            return own
        shape = list(own.shape)
        shape[dim] = max(exchange("pad_across_processes", shape[dim])) - shape[dim]
        padding = own.new_full(shape, pad_index)
        return torch.cat([padding, own] if pad_first else [own, padding], dim) if shape[dim] else own

    return _on_tensors("pad_across_processes", pad, tensor)


def exchange(operation: str, value: Any) -> list[Any]:
    """Each process's value, by rank."""
    return [pickle.loads(each) for each in join().exchange(operation, pickle.dumps(value))]


def from_one(operation: str, value: Any, rank: int = 0) -> Any:
    process = join()
    if not 0 <= rank < process.size:
        raise ValueError(f"there is no process {rank} among {process.size}")
    is_source = process.rank == rank
    sent = process.exchange(operation, pickle.dumps(value) if is_source and process.size > 1 else b"")
    return value if is_source else pickle.loads(sent[rank])


@contextlib.contextmanager
def failing_together(operation: str) -> Iterator[None]:
    """If the block raises on one process it raises on all, and none is left waiting."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(RuntimeError):
            join().agree(operation, str(error))
        raise
    join().agree(operation, None)


def _on_tensors(operation: str, change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    def checked(leaf: Any) -> torch.Tensor:
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"{operation} takes tensors, also in lists, tuples and dicts, and not {type(leaf).__name__}. "
                "Make it a tensor, or use gather_object."
            )
        return change(leaf)

    return map_leaves(checked, value)
