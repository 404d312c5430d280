"""Giving a model that holds no weights hasten's: its tensors become hasten's, and its layers call hasten's."""

import copy
import functools
from typing import Any

import torch
from _hasten_boundary import engine

from .blocks import run_as_unit
from .layout import Layout, is_within


class CompactWeight(torch.Tensor):  # type: ignore[misc]
    """Stands for a frozen weight that is quantised, offloaded or in fewer bits. Models mostly ask only for its type."""

    parameter_name: str
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, name: str, shape: Any, dtype: Any, device: Any) -> Any:
        weight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.parameter_name = name
        return weight

    def __init__(self, name: str, shape: Any, dtype: Any, device: Any) -> None:
        super().__init__()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def as_floats(weight: CompactWeight) -> Any:
            return engine("weight", weight.parameter_name).to(weight.dtype)

        args, kwargs = torch.utils._pytree.tree_map_only(cls, as_floats, (args, kwargs or {}))
        return operator(*args, **kwargs)


class Lookup(torch.nn.Embedding):  # type: ignore[misc]
    def forward(self, input: Any) -> Any:
        return engine("embed", input)


def project(index: int, input: Any) -> Any:
    return engine("project", index, input)


def bind_tensors(layout: Layout, weights: dict[str, Any], constants: dict[str, Any], dtypes: list[Any], device: Any) -> None:
    """`weights` are hasten's parameters, and `constants` what else the files hold. `dtypes` are those of the
    hidden states and of the matmuls.
    """
    model = layout.model
    for first_name, names in layout.names.items():
        empty = layout.parameters[first_name]
        for name in names:
            # A head that the config ties may have a weight of its own.
            own_name = name if name in weights else first_name
            if own_name in weights:
                tensor = weights[own_name]
                is_usable = tensor.shape == empty.shape and tensor.dtype in dtypes
                if not is_usable:
                    tensor = CompactWeight(own_name, empty.shape, dtypes[0], device)
            elif is_within(name, layout.towers):
                tensor = torch.zeros((), dtype=empty.dtype, device=device).expand(empty.shape)
            else:
                stored = [constants[alias] for alias in names if alias in constants]
                tensor = (stored[0] if stored else initial_value(model, name)).to(device, empty.dtype)
            path, _, attribute = name.rpartition(".")
            model.get_submodule(path)._parameters[attribute] = tensor

    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        model.get_submodule(path)._buffers[attribute] = constants.get(name, buffer).to(device, buffer.dtype)


def initial_value(model: Any, name: str) -> Any:
    """For a frozen parameter that the files leave out because it can be computed, such as sinusoidal positions."""
    path, _, attribute = name.rpartition(".")
    module = copy.deepcopy(model.get_submodule(path)).to_empty(device="cpu", recurse=False)
    model._init_weights(module)
    return getattr(module, attribute).detach()


def bind_layers(layout: Layout) -> None:
    """Call it before `bind_tensors`, while tied tables are still one object."""
    table = layout.parameters[layout.table]
    for module in layout.modules.values():
        if isinstance(module, torch.nn.Embedding) and module.weight is table:
            # A subclass keeps its own forward, which may scale what it looks up.
            own_class = type(module)
            is_plain = own_class is torch.nn.Embedding
            module.__class__ = Lookup if is_plain else type(own_class.__name__, (own_class, Lookup), {})
    for index, path in enumerate(layout.projections):
        layout.modules[path].forward = functools.partial(project, index)
    for index, path in enumerate(layout.blocks):
        block = layout.modules[path]
        block.forward = functools.partial(run_as_unit, index, block.forward)
