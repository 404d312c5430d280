"""A block's call as a function from tensors to tensors, which is what hasten can shard around and run again."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from _hasten_boundary import engine
from transformers import Cache


@dataclass
class Slot:
    """The place of a tensor that has been taken out of a nest of containers."""

    index: int


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested tuples, lists and mappings, with `function` applied to all else in them."""
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    if isinstance(value, tuple | list):
        items = [map_leaves(function, item) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    return function(value)


def take_tensors(value: Any, tensors: list[Any]) -> Any:
    """`value` with slots in place of its tensors. Each is added to `tensors`, unless it is there already."""

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        for index, known in enumerate(tensors):
            if known is leaf:
                return Slot(index)
        tensors.append(leaf)
        return Slot(len(tensors) - 1)

    return map_leaves(take, value)


def put_tensors(value: Any, tensors: list[Any]) -> Any:
    return map_leaves(lambda leaf: tensors[leaf.index] if isinstance(leaf, Slot) else leaf, value)


def mutable_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A block may leave tensors in these for later blocks, as Gemma 3n does with the keys that they share."""
    return [value for value in (*args, *kwargs.values()) if isinstance(value, list | MutableMapping)]


class BlockCall:
    """One call of a block, without its tensors."""

    def __init__(self, forward: Callable[..., Any], arguments: Any) -> None:
        self.forward = forward
        self.arguments = arguments
        self.outcome: Any = None

    def run(self, inputs: list[Any]) -> list[Any]:
        """Gives the tensors that the block has made. With activation checkpointing, backward calls it again."""
        if self.outcome is not None:
            # Some models always make a cache, which now holds the first run's keys.
            self.arguments = map_leaves(lambda leaf: None if isinstance(leaf, Cache) else leaf, self.arguments)
        args, kwargs = put_tensors(self.arguments, inputs)
        result = self.forward(*args, **kwargs)
        tensors = list(inputs)
        self.outcome = take_tensors((result, mutable_arguments(args, kwargs)), tensors)
        return tensors[len(inputs) :]


def run_as_unit(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `forward` from within hasten's `Pass::around`."""
    inputs: list[Any] = []
    call = BlockCall(forward, take_tensors((args, kwargs), inputs))
    outputs = engine("block", index, call, inputs)
    result, changed_arguments = put_tensors(call.outcome, inputs + outputs)
    for original, changed in zip(mutable_arguments(args, kwargs), changed_arguments, strict=True):
        if isinstance(original, list):
            original[:] = changed
        else:
            for key, value in changed.items():
                original[key] = value
    return result
