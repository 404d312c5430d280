"""A tensor of which each process holds a flat shard, and which the program uses as if it were whole.

Sharded parameters, gradients and optimizer state are such tensors. An operation that treats each element by itself runs
on the shard. A norm adds up the shards' norms. Any other operation gathers the tensor, so all processes must make it.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.utils import _foreach_utils

from . import main_alone, writes
from ._engine import join, native
from .nested import map_tensors, tensors_in

#: The collective's name, in the error that a process gets if the others are elsewhere.
_READING = "reading a sharded parameter, gradient or optimizer state"
#: A sharded tensor's own memory holds no values. What goes round `__torch_function__` gets this error, and no crash.
_NO_VALUES = (
    "a sharded tensor has no memory of its own to share, as `other.data = tensor` or compiled code needs. Use "
    "`other.copy_(tensor)`, or its full_tensor()."
)

#: Each also stands for its in-place and `_foreach` forms.
_ELEMENT_WISE = {
    *("abs", "add", "addcdiv", "addcmul", "clamp", "clamp_max", "clamp_min", "clip", "clone", "copy", "div", "fill"),
    *("ipow", "isfinite", "isinf", "isnan", "lerp", "masked_fill", "maximum", "minimum", "mul", "nan_to_num", "neg"),
    *("pow", "rdiv", "reciprocal", "rsub", "sign", "sqrt", "square", "sub", "true_divide", "zero"),
}
#: Methods that need no values, and that torch answers from the tensor's own fields.
_OF_METADATA = {
    *("__delete__", "__dir__", "__len__", "_is_view", "dim", "element_size", "get_device", "is_complex", "is_conj"),
    *("is_floating_point", "is_inference", "is_neg", "is_same_size", "is_signed", "ndimension", "nelement", "numel"),
    *("register_hook", "register_post_accumulate_grad_hook", "requires_grad_", "result_type", "retain_grad", "size"),
}
#: Functions that take only a shape, a type and a device from the tensor.
_FACTORIES = {
    *("empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like"),
    *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
}
_CONVERSIONS = {"bfloat16", "cpu", "double", "float", "half", "to", "type_as"}
_VIEW_PROPERTIES = {"H", "T", "imag", "mH", "mT", "real"}
_NORMS = {"linalg_vector_norm", "norm"}


class ShardedTensor(torch.Tensor):
    """It has the whole tensor's shape. `local` holds the flattened elements from `start` on."""

    local: torch.Tensor
    start: int
    #: The tensor whose shard this one shares, if it came from `data` or `detach`.
    owner: "ShardedTensor | None" = None
    #: Those that share this one's shard, by their ids.
    aliases: "weakref.WeakValueDictionary[int, ShardedTensor] | None" = None

    @staticmethod
    def of(local: torch.Tensor, start: int, shape: torch.Size, device: torch.device) -> "ShardedTensor":
        """With offload, `local` is on the host and `device` is the model's."""
        tensor = torch.Tensor._make_wrapper_subclass(ShardedTensor, shape, dtype=local.dtype, device=device)
        native.forbid_reading(tensor, _NO_VALUES)
        tensor.local = local
        tensor.start = start
        return tensor

    def full_tensor(self) -> torch.Tensor:
        """A plain copy of the whole, with no gradient. Every process must call it."""
        return self._all_gather()

    def _all_gather(self) -> torch.Tensor:
        process = join()
        writes.check_alike([int(count) for count in process.exchange(_READING, b"%d" % writes.count())])
        # Its version must be readable, to tell whether an operation has written to it.
        with torch.inference_mode(False), torch.no_grad():
            return process.gather(self.local.to(self.device)).reshape(self.shape).detach()

    def shard_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The elements of a plain tensor that lie where this one's shard does."""
        return whole.expand(self.shape).flatten().narrow(0, self.start, len(self.local))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self.shape)}, start={self.start}, local={self.local!r})"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "a sharded tensor cannot be pickled. Call its full_tensor(), or the state_dict() of its model or "
            "optimizer, on every process, and save that."
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _run(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{function} cannot take a sharded tensor. Give it the tensor's full_tensor().")


class ShardedParameter(ShardedTensor, nn.Parameter):
    """What a block's parameter becomes under full sharding. It stays the same object."""

    #: The engine's tensor that the block reads while it runs, and in which gradients gather until they are reduced.
    unsharded: torch.Tensor
    _helper: int

    @staticmethod
    def convert(parameter: nn.Parameter, local: torch.Tensor, start: int, unsharded: torch.Tensor) -> None:
        parameter.grad = None
        # One element is enough to keep the shape.
        parameter.data = torch.empty((), dtype=parameter.dtype, device=unsharded.device).expand(parameter.shape)
        native.forbid_reading(parameter, _NO_VALUES)
        parameter.__class__ = ShardedParameter
        parameter.local = local
        parameter.start = start
        parameter.unsharded = unsharded
        parameter._helper = main_alone.register(parameter)

    def full_tensor(self) -> torch.Tensor:
        main_alone.ask(_READING, self._helper, "_all_gather")
        return self._all_gather()

    def track(self, whole: torch.Tensor) -> torch.Tensor:
        """Makes the gradient of a gathered copy reach this parameter."""
        if torch.is_grad_enabled() and self.requires_grad:
            return _InPlaceOf.apply(self.unsharded, whole)
        return whole


# With this, `torch.nn.utils` clips all the gradients with one collective.
_foreach_utils._foreach_supported_types.append(ShardedTensor)


class _InPlaceOf(torch.autograd.Function):
    """Gives its second input's values, and its first the gradient."""

    @staticmethod
    def forward(context: Any, unsharded: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        return whole.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _GatheredView(torch.Tensor):
    """A view of a gathered copy. It refuses writes, which would never reach the shards."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ShardedTensor) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            views = [it for it in tensors_in([args, kwargs]) if isinstance(it, _GatheredView)]
            versions = [_version(it) for it in views]
            result = function(*args, **(kwargs or {}))
            if versions != [_version(it) for it in views]:
                raise RuntimeError(
                    "a view of a sharded tensor cannot be changed in place. Assign to the tensor itself, as in "
                    "`p.grad[0] = 0`, or clone the view."
                )
            return _mark_views(result, views)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def _run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return _use_property(function, *args)
    if name in _OF_METADATA:
        return function(*args, **kwargs)
    if name in ("grad", "backward"):
        raise NotImplementedError(
            "autograd cannot be asked for a fully sharded parameter by name. Call backward() and read its `grad`, or "
            "shard only the gradients."
        )
    if name == "_has_compatible_shallow_copy_type":
        # `Module.to` then assigns to `data`, where it would otherwise replace the parameter.
        return True
    if name in _FACTORIES:
        return function(*map_tensors(_stand_in, args), **map_tensors(_stand_in, kwargs))

    first = args[0] if args else None
    if name in _CONVERSIONS:
        others = map_tensors(_stand_in, args[1:])
        if not isinstance(first, ShardedTensor):
            return function(first, *others, **kwargs)
        return _convert(first, function(torch.empty(0, dtype=first.dtype, device=first.device), *others, **kwargs))
    if isinstance(first, ShardedTensor):
        if name == "detach":
            return _alias(first)
        if name == "contiguous":
            return first
        if name in ("is_contiguous", "storage_offset", "stride"):
            return function(torch.empty(first.shape, device="meta"), *args[1:], **kwargs)
        if name in ("data_ptr", "untyped_storage"):
            return function(first.local)

    tensors = tensors_in([args, kwargs])
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _run_on_gathered(function, args, kwargs)
    if name.startswith("_foreach_") and isinstance(first, list | tuple):
        if _are_lists_of_shards(args, kwargs):
            if name == "_foreach_norm":
                return _norms(first, _order(args, kwargs), kwargs.get("dtype"))
            if name.removeprefix("_foreach_").strip("_") in _ELEMENT_WISE:
                return _run_on_lists(function, args, kwargs)
        elif len(first) > 1:
            return _run_item_by_item(function, args, kwargs)
    if name in _NORMS and isinstance(first, ShardedTensor) and _is_of_all_elements(args, kwargs):
        return _norms([first], _order(args, kwargs), kwargs.get("dtype"))[0]
    if name.strip("_") in _ELEMENT_WISE and kwargs.get("out") is None and _can_run_on_shard(name, first, tensors):
        return _run_on_shard(function, args, kwargs, tensors)
    return _run_on_gathered(function, args, kwargs)


def _use_property(function: Any, tensor: torch.Tensor, *value: Any) -> Any:
    name = getattr(function.__self__, "__name__", "")
    if name in _VIEW_PROPERTIES:
        return _run_on_gathered(function, (tensor, *value), {})
    if name != "data":
        return function(tensor, *value)
    if not value:
        return _alias(tensor)
    (new,) = value
    if (new.shape, new.dtype, new.device) != (tensor.shape, tensor.dtype, tensor.device):
        raise RuntimeError(
            "a sharded tensor cannot change its shape, type or device. Convert the model before prepare."
        )
    values = new.local if isinstance(new, ShardedTensor) else tensor.shard_of(new.detach())
    if values is not tensor.local:
        _stop_sharing(tensor)
        tensor.local.copy_(values)
        _note_write(tensor)
    return None


def _alias(tensor: ShardedTensor) -> ShardedTensor:
    owner = tensor if tensor.owner is None else tensor.owner
    if owner.aliases is None:
        owner.aliases = weakref.WeakValueDictionary()
    alias = _like(tensor, tensor.local)
    alias.owner = owner
    owner.aliases[id(alias)] = alias
    return alias


def _stop_sharing(tensor: ShardedTensor) -> None:
    """Assigning to `data` changes one tensor alone. The engine holds an owner's shard, so its aliases leave."""
    owner = tensor if tensor.owner is None else tensor.owner
    if owner.aliases is None:
        return
    for alias in list(owner.aliases.values()) if tensor is owner else [tensor]:
        del owner.aliases[id(alias)]
        alias.local = alias.local.clone()
        alias.owner = None


def _note_write(tensor: ShardedTensor) -> None:
    if isinstance(tensor, ShardedParameter) or isinstance(tensor.owner, ShardedParameter):
        writes.note()


def _like(model: ShardedTensor, local: torch.Tensor) -> ShardedTensor:
    return ShardedTensor.of(local, model.start, model.shape, model.device)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, ShardedTensor):
        return tensor
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _convert(tensor: ShardedTensor, example: torch.Tensor) -> torch.Tensor:
    if example.dtype == tensor.dtype and example.device == tensor.device:
        return tensor
    if torch.is_grad_enabled() and tensor.requires_grad:
        return _gather(tensor).to(example)
    return ShardedTensor.of(tensor.local.to(example, copy=True), tensor.start, tensor.shape, example.device)


def _order(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p", 2))
    return 2 if order in ("fro", None) else order


def _is_of_all_elements(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    has_dims = len(args) > 2 or kwargs.get("dim") is not None or kwargs.get("keepdim")
    return not has_dims and kwargs.get("out") is None and _order(args, kwargs) != "nuc"


def _norms(tensors: Any, order: float, dtype: torch.dtype | None) -> list[torch.Tensor]:
    """The norm of each whole tensor, from one collective."""
    if order <= 0:
        return [torch.linalg.vector_norm(tensor.full_tensor(), order, dtype=dtype) for tensor in tensors]
    # An empty shard has no largest element.
    shards = [tensor.local if len(tensor.local) else tensor.local.new_zeros(1) for tensor in tensors]
    wide = functools.reduce(torch.promote_types, {shard.dtype for shard in shards}, torch.float32)
    own = torch.stack(torch._foreach_norm(shards, order, dtype=wide)).to(tensors[0].device)
    process = join()
    process.barrier(_READING)
    norms = torch.linalg.vector_norm(process.gather(own[None]), order, dim=0)
    return [norm.to(dtype or tensor.dtype.to_real()) for norm, tensor in zip(norms, tensors, strict=True)]


def _can_run_on_shard(name: str, first: Any, tensors: list[torch.Tensor]) -> bool:
    """A plain operand may differ among the processes, as an activation does. Then so must the result."""
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    if any(tensor.shape != sharded[0].shape for tensor in sharded):
        return False
    if name == "__ipow__" or (name.endswith("_") and not name.endswith("__")):
        return isinstance(first, ShardedTensor)
    plain = [tensor for tensor in tensors if not isinstance(tensor, ShardedTensor)]
    return sharded[0].ndim > 0 and all(tensor.ndim == 0 for tensor in plain)


def _run_on_shard(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    model = next(tensor for tensor in tensors if isinstance(tensor, ShardedTensor))

    def local_part(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, ShardedTensor):
            return tensor.local.to(model.local.device)
        return (model.shard_of(tensor) if tensor.ndim else tensor).to(model.local.device)

    result = function(*map_tensors(local_part, args), **map_tensors(local_part, kwargs))
    if result is not model.local:
        return _like(model, result)
    _note_write(model)
    return model


def _are_lists_of_shards(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether every list holds sharded tensors of the same shapes, and every other tensor is a scalar."""
    shapes = []
    for argument in *args, *kwargs.values():
        tensors = tensors_in(argument)
        if isinstance(argument, torch.Tensor):
            if argument.ndim or isinstance(argument, ShardedTensor):
                return False
        elif not all(isinstance(tensor, ShardedTensor) for tensor in tensors):
            return False
        elif tensors:
            shapes.append([tensor.shape for tensor in tensors])
    return all(each == shapes[0] for each in shapes)


def _run_on_lists(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    models = args[0]
    device = models[0].local.device

    def local_part(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.local if isinstance(tensor, ShardedTensor) else tensor.to(device)

    results = function(*map_tensors(local_part, args), **map_tensors(local_part, kwargs))
    if function.__name__.endswith("_"):
        for model in models:
            _note_write(model)
        return args[0]
    return tuple(_like(model, result) for model, result in zip(models, results, strict=True))


def _run_item_by_item(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For lists that mix sharded and plain tensors, so that no more than one item is gathered at a time."""
    results: list[torch.Tensor] = []
    for index in range(len(args[0])):
        items = tuple([it[index]] if isinstance(it, list | tuple) else it for it in args)
        is_sharded = any(isinstance(it, ShardedTensor) for it in tensors_in([items, kwargs]))
        results += (_run(function, items, kwargs) if is_sharded else function(*items, **kwargs)) or []
    return args[0] if function.__name__.endswith("_") else tuple(results)


def _gather(tensor: ShardedTensor) -> torch.Tensor:
    if isinstance(tensor, ShardedParameter):
        return tensor.track(tensor.full_tensor())
    if torch.is_grad_enabled() and tensor.requires_grad:
        raise NotImplementedError("a copy of a sharded tensor cannot have a gradient. Copy its full_tensor().")
    return tensor.full_tensor()


def _run_on_gathered(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the operation writes into a gathered tensor goes back into the shard."""
    sharded = {id(it): it for it in tensors_in([args, kwargs]) if isinstance(it, ShardedTensor)}
    wholes = {key: _gather(tensor) for key, tensor in sharded.items()}
    versions = {key: _version(whole) for key, whole in wholes.items()}
    whole_args, whole_kwargs = map_tensors(lambda it: wholes.get(id(it), it), (args, kwargs))
    result = function(*whole_args, **whole_kwargs)

    # torch.distributed writes into a tensor without changing its version.
    is_collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
    for key, tensor in sharded.items():
        whole = wholes[key]
        if _version(whole) == versions[key] and not is_collective:
            continue
        if (tensor.requires_grad and whole.grad_fn) or whole.shape != tensor.shape or kwargs.get("async_op"):
            raise RuntimeError(
                f"{function.__name__} cannot change this sharded tensor in place. Keep its shape, wait for the result, "
                "and change a parameter only under torch.no_grad()."
            )
        tensor.local.copy_(tensor.shard_of(whole.detach()))
        _note_write(tensor)
        if result is whole and not whole.grad_fn:
            result = tensor
    if getattr(function, "__name__", "") in ("numpy", "__array__"):
        # A write would never reach the shards.
        result.setflags(write=False)
    return _mark_views(result, list(wholes.values()))


def _mark_views(result: Any, bases: list[torch.Tensor]) -> Any:
    storages = {base.untyped_storage()._cdata for base in bases}

    def mark(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        is_view = is_plain and tensor.untyped_storage()._cdata in storages
        return tensor.as_subclass(_GatheredView) if is_view else tensor

    return map_tensors(mark, result) if tensors_in(result) else result


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
