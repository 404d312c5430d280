"""Tensors inside lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import torch


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif _is_record(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def map_leaves(change: Callable[[Any], Any], value: Any, whole: Any = torch.Tensor) -> Any:
    """The same structure, of the same types. It visits leaves in the order of `leaves`, and opens no `whole` type."""
    if isinstance(value, whole):
        return change(value)
    if isinstance(value, list | tuple):
        return like(value, [map_leaves(change, item, whole) for item in value])
    if isinstance(value, Mapping):
        return like(value, {key: map_leaves(change, item, whole) for key, item in value.items()})
    if not _is_record(value):
        return change(value)
    changed = copy.copy(value)
    for field in dataclasses.fields(value):
        object.__setattr__(changed, field.name, map_leaves(change, getattr(value, field.name), whole))
    return changed


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def like(model: Any, content: Any) -> Any:
    """A container of `model`'s type that holds `content`."""
    if type(model) is type(content):
        return content
    if isinstance(model, MutableMapping):
        result = copy.copy(model)
        for key, item in content.items():
            result[key] = item
        return result
    return type(model)(*content) if hasattr(model, "_fields") else type(model)(content)


def send_to_device(
    tensor: Any, device: Any, non_blocking: bool = False, skip_keys: str | Collection[str] | None = None
) -> Any:
    """Moves the tensors in a structure, and anything else in it that has a `to` method."""

    def send(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if hasattr(leaf, "to") and not isinstance(leaf, type) else leaf

    # Its lengths must stay on the host.
    whole = (torch.Tensor, torch.nn.utils.rnn.PackedSequence)
    if skip_keys and isinstance(tensor, Mapping):
        skipped = [skip_keys] if isinstance(skip_keys, str) else skip_keys
        return like(tensor, {key: it if key in skipped else map_leaves(send, it, whole) for key, it in tensor.items()})
    return map_leaves(send, tensor, whole)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
