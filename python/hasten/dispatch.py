"""Putting a module's tensors in their places, and the hooks that bring weights and inputs to where it runs."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn

from ._engine import join
from .device_maps import joined, reads_children
from .nested import send_to_device, tensors_in

DeviceMap: TypeAlias = Mapping[str, int | str | torch.device]
#: Gives a tensor's value, on any device.
Fetch: TypeAlias = Callable[[], torch.Tensor]


@dataclass(eq=False)
class Seat:
    """One name of a parameter or a buffer. Tied names have the same `tensor`."""

    name: str
    owner: nn.Module
    key: str
    tensor: torch.Tensor
    #: None is the disk.
    home: torch.device | None
    runs_on: torch.device
    is_offloaded: bool

    @property
    def table(self) -> dict[str, Any]:
        return self.owner._parameters if self.key in self.owner._parameters else self.owner._buffers


@dataclass
class Layout:
    """A device map, applied to one model."""

    model: nn.Module
    device_map: DeviceMap
    offload_buffers: bool = False
    main_device: Any = None
    #: Whether weights on the CPU are offloaded even if the model runs there.
    offloads_all: bool = False
    seats: list[Seat] = field(default_factory=list)

    def __post_init__(self) -> None:
        if hasattr(self.model, "hf_device_map") and any(each.is_meta for each in self.model.parameters()):
            raise ValueError("the model is already dispatched, and some of its weights are offloaded. Build it again.")
        self.places = {name: _device(place) for name, place in self.device_map.items()}
        accelerators = [place for place in self.places.values() if place and place.type != "cpu"]
        first = accelerators[0] if accelerators else "cpu"
        self.main = _device(first if self.main_device is None else self.main_device) or torch.device("cpu")
        self.modules = dict(self.model.named_modules(remove_duplicate=False))
        for path, module in self.modules.items():
            for key, tensor in {**module._parameters, **module._buffers}.items():
                self.seats += [] if tensor is None else [self._seat(joined(path, key), module, key, tensor)]
        for name in self.places.keys() - self.modules.keys() - {seat.name for seat in self.seats}:
            raise ValueError(f"the device map names `{name}`, which the model lacks")

    def _seat(self, name: str, owner: nn.Module, key: str, tensor: torch.Tensor) -> Seat:
        is_parameter = key in owner._parameters
        covering = [entry for entry in self.places if entry in ("", name) or name.startswith(f"{entry}.")]
        if is_parameter and not covering:
            raise ValueError(f'the device map leaves out `{name}`. Name it, or give a place for the rest under "".')
        home = self.places[max(covering, key=len)] if covering else self.main
        if self._runs_in(home):
            return Seat(name, owner, key, tensor, home, home, False)
        # A buffer that the model computes for itself is in no file.
        leaves = is_parameter or (self.offload_buffers and key not in owner._non_persistent_buffers_set)
        return Seat(name, owner, key, tensor, home if leaves else self.main, self.main, leaves)

    def _runs_in(self, place: torch.device | None) -> bool:
        return place is not None and not self.offloads_all and (place.type != "cpu" or self.main.type == "cpu")

    def apply(
        self,
        values: Mapping[torch.Tensor, Fetch],
        dtype: torch.dtype | None = None,
        skip_keys: str | Collection[str] | None = None,
        preloading_classes: Collection[str] | None = None,
        force_hooks: bool = False,
    ) -> None:
        """Takes each tensor from `values`, one at a time and straight to its place. Those on disk stay there."""
        placed: dict[Any, tuple[torch.Tensor, Fetch]] = {}
        visits: dict[nn.Module, _Visit] = {}
        runners = self._runners(preloading_classes or ())
        for seat in self.seats:
            tie = (seat.tensor, seat.home, seat.is_offloaded)
            if tie not in placed:
                placed[tie] = _place(seat, values[seat.tensor], dtype)
            seat.table[seat.key], fetch = placed[tie]
            visit = visits.setdefault(runners.get(seat.owner, seat.owner), _Visit(seat.runs_on, skip_keys))
            visit.guests += [(seat.table, seat.key, fetch)] if seat.is_offloaded else []

        is_plain = len({seat.runs_on for seat in self.seats}) < 2 and not any(seat.is_offloaded for seat in self.seats)
        if is_plain and not force_hooks:
            return
        # A block adds its input to what its layers compute, so the input must move as the block begins.
        for name, place in self.places.items():
            if name in self.modules:
                visits.setdefault(self.modules[name], _Visit(place if self._runs_in(place) else self.main, skip_keys))
        visits.setdefault(self.model, _Visit(self.main, skip_keys)).returns_outputs = True
        for module, visit in visits.items():
            module.register_forward_pre_hook(visit.begin, prepend=True, with_kwargs=True)
            module.register_forward_hook(visit.end, always_call=True)

    def _runners(self, preloading_classes: Collection[str]) -> dict[nn.Module, nn.Module]:
        """For a module whose weights must come with an outer one's run: the outermost such."""
        runners: dict[nn.Module, nn.Module] = {}
        for module in self.modules.values():
            if type(module).__name__ in preloading_classes or reads_children(module):
                runners = dict.fromkeys(module.modules(), module) | runners
            for child in module.children():
                if isinstance(child, nn.ParameterList | nn.ParameterDict):
                    runners.setdefault(child, runners.get(module, module))
        return runners


class _Visit:
    """Brings a module's inputs and offloaded weights to its device, for as long as it runs."""

    def __init__(self, device: torch.device, skip_keys: str | Collection[str] | None) -> None:
        self.device, self.skip_keys = device, skip_keys
        self.guests: list[tuple[dict[str, Any], str, Fetch]] = []
        self.returns_outputs = False
        #: For each run that is under way: what the guests have replaced, and where its inputs came from.
        self._runs: list[tuple[list[Any], torch.device | None]] = []

    def begin(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        inputs = tensors_in((args, kwargs)) if self.returns_outputs else []
        origin = next((tensor.device for tensor in inputs if not tensor.is_meta), None)
        self._runs.append(([table[key] for table, key, _ in self.guests], origin))
        for table, key, fetch in self.guests:
            table[key] = fetch().to(self.device, table[key].dtype)
        return send_to_device(args, self.device), send_to_device(kwargs, self.device, skip_keys=self.skip_keys)

    def end(self, _: nn.Module, __: Any, output: Any) -> Any:
        if not self._runs:
            return output
        placeholders, origin = self._runs.pop()
        for (table, key, _fetch), placeholder in zip(self.guests, placeholders, strict=True):
            table[key] = placeholder
        return output if origin is None else send_to_device(output, origin, skip_keys=self.skip_keys)


def with_value(old: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`value`, as a parameter like `old` if that is one."""
    if not isinstance(old, nn.Parameter):
        return value
    new = torch.Tensor._make_subclass(type(old), value, old.requires_grad)
    vars(new).update(vars(old))
    return new


def _place(seat: Seat, fetch: Fetch, dtype: torch.dtype | None) -> tuple[torch.Tensor, Fetch]:
    """What the module holds between runs, and how to get the value if that is only a placeholder."""
    old = seat.tensor
    is_computed = seat.key in seat.owner._non_persistent_buffers_set
    dtype = dtype if dtype and old.is_floating_point() and not is_computed else old.dtype
    value = None if seat.home is None else fetch().to(seat.home, dtype)
    if seat.is_offloaded:
        placeholder = with_value(old, torch.empty(old.shape, dtype=dtype, device="meta"))
        return placeholder, fetch if value is None else functools.partial(torch.Tensor.detach, value)
    return with_value(old, value), fetch


def _device(place: int | str | torch.device) -> torch.device | None:
    if place == "disk":
        return None
    if isinstance(place, int):
        kind = torch.device(join().device).type
        if kind == "cpu":
            raise ValueError(f'device {place} is named, and this process has no accelerator. Name "cpu" or "disk".')
        return torch.device(kind, place)
    try:
        return torch.device(place)
    except RuntimeError:
        raise ValueError(f'{place!r} is not a place. Name a device or its number, "cpu" or "disk".') from None
