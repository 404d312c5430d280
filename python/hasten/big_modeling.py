"""Running models that are larger than a device, or than memory."""

import contextlib
import functools
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ._engine import native, refuse_given
from .device_maps import STRATEGIES, Budgets, DType, describe, get_max_memory, plan, to_dtype
from .dispatch import DeviceMap, Fetch, Layout, with_value
from .weight_files import open_weights

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def init_empty_weights(include_buffers: bool | None = None) -> Iterator[None]:
    """Modules that are made in the block get parameters with no memory. Ties between them hold."""
    emptied = WeakIdKeyDictionary()

    def empty(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter:
        if not parameter.is_meta and parameter not in emptied:
            emptied[parameter] = with_value(parameter, torch.empty_like(parameter, device="meta"))
        return emptied.get(parameter, parameter)

    with (
        nn.modules.module.register_module_parameter_registration_hook(empty),
        torch.device("meta") if include_buffers else contextlib.nullcontext(),
    ):
        yield


def load_checkpoint_and_dispatch(
    model: nn.Module,
    checkpoint: PathLike,
    device_map: str | DeviceMap | None = None,
    max_memory: Budgets | None = None,
    no_split_module_classes: Collection[str] | None = None,
    offload_folder: PathLike | None = None,
    offload_buffers: bool = False,
    dtype: DType | None = None,
    offload_state_dict: bool | None = None,
    skip_keys: str | Collection[str] | None = None,
    preload_module_classes: Collection[str] | None = None,
    force_hooks: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> nn.Module:
    """Loads each tensor straight to its place. Those on disk are read from the checkpoint itself as the model runs.

    So `offload_folder` and `offload_state_dict` are not needed, and the checkpoint must not be changed in place.
    """
    arguments = {"full_state_dict=False": not full_state_dict, "broadcast_from_rank0": broadcast_from_rank0}
    refuse_given("Each process reads the whole checkpoint.", **arguments)
    if isinstance(device_map, str):
        if device_map not in STRATEGIES:
            raise ValueError(f"device_map is {device_map!r}, and must be a dict or one of {', '.join(STRATEGIES)}")
        tree = describe(model, no_split_module_classes, dtype)
        device_map = plan(tree, get_max_memory(max_memory), device_map)[0]
    elif max_memory is not None:
        raise ValueError('max_memory is only for making a map. Pass device_map="auto", or leave it out.')
    layout = Layout(model, {"": "cpu"} if device_map is None else device_map, offload_buffers)
    values = _stored_values(layout, Path(checkpoint), strict)
    layout.apply(values, to_dtype(dtype), skip_keys, preload_module_classes, force_hooks)
    if device_map is not None:
        model.hf_device_map = dict(device_map)
    return model


def dispatch_model(
    model: nn.Module,
    device_map: DeviceMap,
    main_device: torch.device | None = None,
    state_dict: Mapping[str, torch.Tensor] | None = None,
    offload_dir: PathLike | None = None,
    offload_index: None = None,
    offload_buffers: bool = False,
    skip_keys: str | Collection[str] | None = None,
    preload_module_classes: Collection[str] | None = None,
    force_hooks: bool = False,
) -> nn.Module:
    """Spreads a model that has its weights. Those for the disk are written to a file in `offload_dir`."""
    refuse_given("To run from files that exist, use load_checkpoint_and_dispatch.", offload_index=offload_index)
    layout = Layout(model, device_map, offload_buffers, main_device)
    layout.apply(_own_values(layout, state_dict, offload_dir), None, skip_keys, preload_module_classes, force_hooks)
    model.hf_device_map = dict(device_map)
    return model


def cpu_offload(
    model: nn.Module,
    execution_device: torch.device | None = None,
    offload_buffers: bool = False,
    state_dict: Mapping[str, torch.Tensor] | None = None,
    preload_module_classes: Collection[str] | None = None,
) -> nn.Module:
    """Keeps every weight in host memory, and brings it to the device only while its module runs."""
    layout = Layout(model, {"": "cpu"}, offload_buffers, _or_own(execution_device, model), offloads_all=True)
    layout.apply(_own_values(layout, state_dict, None), preloading_classes=preload_module_classes)
    return model


def disk_offload(
    model: nn.Module,
    offload_dir: PathLike,
    execution_device: torch.device | None = None,
    offload_buffers: bool = False,
    preload_module_classes: Collection[str] | None = None,
) -> nn.Module:
    """As `cpu_offload`, with the weights in a file in `offload_dir`."""
    layout = Layout(model, {"": "disk"}, offload_buffers, _or_own(execution_device, model))
    layout.apply(_own_values(layout, None, offload_dir), preloading_classes=preload_module_classes)
    return model


def _or_own(device: Any, model: nn.Module) -> Any:
    own = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
    return next(own, "cpu") if device is None else device


def _own_values(
    layout: Layout, state_dict: Mapping[str, torch.Tensor] | None, offload_dir: PathLike | None
) -> dict[torch.Tensor, Fetch]:
    given = {seat.tensor: state_dict[seat.name] for seat in layout.seats if state_dict and seat.name in state_dict}
    values, for_disk = dict[torch.Tensor, Fetch](), dict[torch.Tensor, str]()
    for seat in layout.seats:
        value = given.setdefault(seat.tensor, seat.tensor)
        if value.is_meta:
            raise ValueError(f"{seat.name} has no value. Use load_checkpoint_and_dispatch, or load the weights first.")
        values[seat.tensor] = functools.partial(torch.Tensor.detach, value)
        if seat.home is None:
            for_disk.setdefault(seat.tensor, seat.name)
    if not for_disk:
        return values
    if offload_dir is None:
        raise ValueError(f"the device map puts `{next(iter(for_disk.values()))}` on disk. Pass offload_dir.")
    file = Path(offload_dir, "offloaded.safetensors")
    file.parent.mkdir(parents=True, exist_ok=True)
    native.save_tensors(file, [(name, given[tensor]) for tensor, name in for_disk.items()])
    files = native.WeightFiles([file])
    return values | {tensor: functools.partial(files.get, name) for tensor, name in for_disk.items()}


def _stored_values(layout: Layout, checkpoint: Path, is_strict: bool) -> dict[torch.Tensor, Fetch]:
    files, values = open_weights(checkpoint), dict[torch.Tensor, Fetch]()
    shapes = dict(files.shapes())
    for seat in (seat for seat in layout.seats if seat.name in shapes):
        if shapes[seat.name] != list(seat.tensor.shape):
            raise ValueError(
                f"{seat.name} has shape {shapes[seat.name]} in {checkpoint}, and {list(seat.tensor.shape)} in the "
                "model. Check that the model's config belongs to these weights."
            )
        values.setdefault(seat.tensor, functools.partial(files.get, seat.name))
    problems = []
    for seat in (seat for seat in layout.seats if seat.tensor not in values):
        if seat.tensor.is_meta:
            raise ValueError(f"{checkpoint} has no {seat.name}. Check the names, and tie the model's weights first.")
        problems += [] if seat.key in seat.owner._non_persistent_buffers_set else [f"it lacks {seat.name}"]
        values[seat.tensor] = functools.partial(torch.Tensor.detach, seat.tensor)
    problems += [f"the model has no {name}" for name in sorted(shapes.keys() - {seat.name for seat in layout.seats})]
    if problems:
        message = f"{checkpoint} differs from the model in {len(problems)} tensors: {', '.join(problems[:3])}"
        if is_strict:
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
    return values
