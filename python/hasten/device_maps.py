"""Describing a module to the engine's planner, which says where each weight goes."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

from ._engine import join, native, refuse_given
from .weight_files import to_bytes

#: A device's number, "cpu" or "disk".
Place: TypeAlias = int | str
Budgets: TypeAlias = Mapping[Place, int | str]
DType: TypeAlias = str | torch.dtype
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def get_max_memory(max_memory: Budgets | None = None) -> dict[Place, int]:
    """The budgets in bytes. By default they are nine tenths of what each device has free, and of the host's memory."""
    if max_memory is None:
        return {_place(name): size for name, size in native.default_budgets(join())}
    return {_place(str(place)): to_bytes(f"max_memory[{place!r}]", size) for place, size in max_memory.items()}


def infer_auto_device_map(
    model: nn.Module,
    max_memory: Budgets | None = None,
    no_split_module_classes: Collection[str] | None = None,
    dtype: DType | None = None,
    special_dtypes: Mapping[str, DType] | None = None,
    verbose: bool = False,
    clean_result: bool = True,
    offload_buffers: bool = False,
    fallback_allocation: bool = False,
) -> dict[str, Place]:
    """Fills the devices in turn, then the CPU, then the disk.

    The plan is the same with and without `offload_buffers`, and always does what `fallback_allocation` asks.
    """
    refuse_given("The map is always the shortest one.", **{"clean_result=False": not clean_result})
    tree = describe(model, no_split_module_classes, dtype, special_dtypes)
    return plan(tree, get_max_memory(max_memory), "sequential", verbose)[0]


def get_balanced_memory(
    model: nn.Module,
    max_memory: Budgets | None = None,
    no_split_module_classes: Collection[str] | None = None,
    dtype: DType | None = None,
    special_dtypes: Mapping[str, DType] | None = None,
    low_zero: bool = False,
) -> dict[Place, int]:
    """Budgets under which `infer_auto_device_map` puts about as much on each device, or with `low_zero` least on 0."""
    budgets, tree = get_max_memory(max_memory), describe(model, no_split_module_classes, dtype, special_dtypes)
    device_map, loads = plan(tree, budgets, "balanced_low_0" if low_zero else "balanced")
    if not all(isinstance(place, int) for place in device_map.values()):
        return budgets
    devices = sorted(place for place in budgets if isinstance(place, int))
    return budgets | {device: loads.get(device, 0) for device in devices[:-1]}


def plan(
    tree: Any, budgets: Mapping[Place, int], strategy: str, verbose: bool = False
) -> tuple[dict[str, Place], dict[Place, int]]:
    """The map, and the bytes that it needs in each place."""
    device_map, loads, words = native.plan_places(tree, [(str(it), size) for it, size in budgets.items()], strategy)
    if verbose:
        print(words)
    return {name: _place(place) for name, place in device_map}, {_place(place): size for place, size in loads}


def describe(
    model: nn.Module,
    whole_classes: Collection[str] | None,
    dtype: DType | None,
    special_dtypes: Mapping[str, DType] | None = None,
) -> Any:
    wholes = {whole_classes} if isinstance(whole_classes, str) else set(whole_classes or ())

    def size(name: str, tensor: torch.Tensor) -> int:
        chosen = (special_dtypes or {}).get(name) or (dtype if tensor.is_floating_point() else None)
        return tensor.numel() * (to_dtype(chosen) or tensor.dtype).itemsize

    def tree(module: nn.Module, path: str) -> Any:
        own = {**module._parameters, **module._buffers}
        weights = [
            (joined(path, key), id(it), size(joined(path, key), it)) for key, it in own.items() if it is not None
        ]
        children = [tree(child, joined(path, key)) for key, child in module._modules.items() if child is not None]
        return path, weights, children, type(module).__name__ in wholes or reads_children(module)

    return tree(model, "")


def reads_children(module: nn.Module) -> bool:
    """Whether it is known to use its children's weights without calling them."""
    return isinstance(module, nn.MultiheadAttention) or nn.utils.parametrize.is_parametrized(module)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def to_dtype(dtype: DType | None) -> torch.dtype | None:
    found = getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype
    if found is not None and not isinstance(found, torch.dtype):
        raise ValueError(f"dtype is {dtype!r}, and must be one of torch's, such as float16")
    return found


def _place(name: str) -> Place:
    return int(name) if name.isdecimal() else name
