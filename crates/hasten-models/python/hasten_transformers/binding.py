"""Giving a model that holds no weights hasten's: its tensors become hasten's, and its layers call hasten's."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from _hasten_boundary import RefusedError, engine

from .blocks import map_leaves, run_as_unit
from .layout import Layout, is_within

# The methods and properties of a tensor that read none of its elements.
METADATA = {"device", "dim", "dtype", "is_cuda", "is_floating_point", "is_meta", "ndim", "numel", "shape", "size"}
SMALL_WEIGHT = 1 << 12


class StandIn(torch.Tensor):  # type: ignore[misc]
    """For a weight that is quantised, in fewer bits, sharded or offloaded. Models mostly ask only for its type."""

    parameter_name: str
    # Whether its elements cannot be had, because its block is not running.
    is_absent = False

    @classmethod
    def of(cls, name: str, shape: Any, dtype: Any, device: Any) -> "StandIn":
        stand_in: StandIn = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        stand_in.parameter_name = name
        return stand_in

    def as_floats(self) -> Any:
        if self.is_absent:
            raise RefusedError(
                f"the model reads {self.parameter_name} outside its block, so its weights can be neither sharded nor "
                "offloaded. Shard only the gradients, or keep the weights on the device."
            )
        return engine("weight", self.parameter_name).to(self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(
            lambda leaf: leaf.as_floats() if isinstance(leaf, cls) else leaf, (args, kwargs or {})
        )
        return function(*args, **kwargs)


class Lookup(torch.nn.Embedding):  # type: ignore[misc]
    def forward(self, input: Any) -> Any:
        return engine("embed", input)


def project(index: int, input: Any) -> Any:
    return engine("project", index, input)


def run_experts(index: int, module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    return engine("experts", index, module, [hidden_states, top_k_index, top_k_weights]).to(hidden_states.dtype)


class Binding:
    """Puts hasten's parameters in the places of the model's, and its layers in the places of the model's."""

    def __init__(self, layout: Layout, is_resident: dict[str, bool], dtypes: list[Any], device: Any) -> None:
        """`is_resident` has each of hasten's parameters. `dtypes` are those of parameters and of matmuls."""
        self.layout = layout
        self.is_resident = is_resident
        self.dtypes = dtypes
        self.device = device
        # For each block, the parameters that have memory only while it runs, each with its place in the model.
        self.transient: list[list[tuple[dict[str, Any], str, StandIn]]] = [[] for _ in layout.blocks]

    def bind_layers(self) -> None:
        """Call it first, while tied tables are still one object."""
        layout = self.layout
        table = layout.parameters[layout.table]
        for module in layout.modules.values():
            if isinstance(module, torch.nn.Embedding) and module.weight is table:
                # A subclass keeps its own forward, which may scale what it looks up.
                own_class = type(module)
                is_plain = own_class is torch.nn.Embedding
                module.__class__ = Lookup if is_plain else type(own_class.__name__, (own_class, Lookup), {})
        for index, path in enumerate(layout.projections):
            layout.modules[path].forward = functools.partial(project, index)
        for index, path in enumerate(layout.experts):
            layout.modules[path].forward = functools.partial(run_experts, index, layout.modules[path])
        for index, path in enumerate(layout.blocks):
            block = layout.modules[path]
            block.forward = functools.partial(
                run_as_unit, index, functools.partial(self.run_block, index, block.forward)
            )

    def bind_tensors(self, constants: dict[str, Any]) -> None:
        """`constants` are what the files hold besides hasten's parameters."""
        layout = self.layout
        for first_name, names in layout.names.items():
            empty = layout.parameters[first_name]
            block = layout.block_of(first_name)
            for name in names:
                path, _, attribute = name.rpartition(".")
                parameters = layout.model.get_submodule(path)._parameters
                # A head that the config ties may have a weight of its own.
                own_name = name if name in self.is_resident else first_name
                if is_within(name, layout.towers):
                    tensor = torch.zeros((), dtype=empty.dtype, device=self.device).expand(empty.shape)
                elif own_name not in self.is_resident:
                    stored = [constants[alias] for alias in names if alias in constants]
                    tensor = (stored[0] if stored else initial_value(layout.model, name)).to(self.device, empty.dtype)
                else:
                    tensor = StandIn.of(own_name, empty.shape, self.dtypes[0], self.device)
                    if self.is_resident[own_name]:
                        tensor = self.usable_weight(tensor)
                    elif block is not None:
                        tensor.is_absent = True
                        self.transient[block].append((parameters, attribute, tensor))
                parameters[attribute] = tensor

        for name, buffer in list(layout.model.named_buffers(remove_duplicate=False)):
            path, _, attribute = name.rpartition(".")
            stored = constants.get(name, buffer)
            layout.model.get_submodule(path)._buffers[attribute] = stored.to(self.device, buffer.dtype)

    def usable_weight(self, stand_in: StandIn) -> Any:
        tensor = engine("parameter", stand_in.parameter_name)
        return tensor if tensor.shape == stand_in.shape and tensor.dtype in self.dtypes else stand_in

    def run_block(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for parameters, attribute, stand_in in self.transient[index]:
            stand_in.is_absent = False
            weight = self.usable_weight(stand_in)
            # One that stays on disk is the file's own memory, which cannot be written, and Gemma 3n clamps some.
            is_copied = weight is not stand_in and weight.numel() <= SMALL_WEIGHT and not weight.requires_grad
            parameters[attribute] = weight.clone() if is_copied and weight.is_cpu else weight
        try:
            return forward(*args, **kwargs)
        finally:
            # An operator on a tensor whose memory is gone would crash the process.
            for parameters, attribute, stand_in in self.transient[index]:
                stand_in.is_absent = True
                parameters[attribute] = stand_in


def initial_value(model: Any, name: str) -> Any:
    """For a frozen parameter that the files leave out because it can be computed, such as sinusoidal positions."""
    path, _, attribute = name.rpartition(".")
    module = copy.deepcopy(model.get_submodule(path)).to_empty(device="cpu", recurse=False)
    model._init_weights(module)
    return getattr(module, attribute).detach()
