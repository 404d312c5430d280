"""What `prepare` keeps beside a model. The program goes on using its own module, which hooks tie to the engine."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ._engine import join, models, native
from .blocks import ShardedBlocks, find_blocks, sole_users

_prepared: "weakref.WeakKeyDictionary[nn.Module, PreparedModel]" = weakref.WeakKeyDictionary()


class Shard(NamedTuple):
    """The flat stretch of a parameter that this process updates."""

    tensor: torch.Tensor
    start: int
    whole_shape: torch.Size


class PreparedModel:
    """It does not refer to the module, and so lives exactly as long as that does."""

    def __init__(self, module: nn.Module, places: bool, broadcasts_buffers: bool) -> None:
        process = join()
        self.is_sharded = process.sharding != "none"
        self.is_shared = self.is_sharded or process.size > 1
        self.shards: dict[torch.Tensor, Shard] = {}
        self.blocks: ShardedBlocks | None = None
        self.has_optimizer = False
        #: False under `no_sync`.
        self.synchronizes = True
        #: True under Local SGD.
        self.is_local = False
        self._in_backward = self._in_accelerators_backward = False
        self._is_weighted: bool | None = None
        self._broadcasts_buffers = broadcasts_buffers and process.size > 1
        self._hooks: list[Any] = []
        self._adopt(module, places)
        _prepared[module] = self

    def _adopt(self, module: nn.Module, places: bool) -> None:
        process = join()
        blocks = find_blocks(module) if process.sharding == "full" else []
        users = sole_users(module, blocks) if blocks else {}
        if self.is_shared:
            _check_can_be_shared(module)
        if places:
            module._apply(lambda it: it if it in users else it.to(process.device))
        self.parameters: list[nn.Parameter] = list(module.parameters())
        for parameter in self.parameters if self.is_sharded else []:
            parameter.data = parameter.data.contiguous()
        given = [(name, parameter, users.get(parameter)) for name, parameter in module.named_parameters()]
        self.engine = native.Model(process, given, len(blocks))
        models.add(self.engine)

        owners = list(module.modules()) if self._broadcasts_buffers else []
        if owners:
            self.engine.broadcast_buffers([buffer.data for buffer in module.buffers()])
        # The others are mostly caches, which may grow on one process alone.
        self._buffers = [
            (owner._buffers, name)
            for owner in owners
            for name in owner._buffers
            if name not in owner._non_persistent_buffers_set
        ]
        if self.is_sharded:
            self._shard(module, blocks, users)
        for position in range(len(self.parameters) if self.is_shared else 0):
            self._hooks += _on_gradient(self.engine.whole(position), _weakly(self._finish_parameter, position))
        self._forms = self._present_forms()

    def _present_forms(self) -> list[Any]:
        """What the engine relies on: a shard is a view of its parameter's memory, and a message has one type."""
        return [it.data_ptr() if self.is_sharded else it.dtype for it in self.parameters]

    def follow_changes(self, module: nn.Module, places: bool) -> None:
        """For a module that is prepared again, perhaps with a new head or an adapter."""
        if (
            list(map(id, module.parameters())) == list(map(id, self.parameters))
            and self._present_forms() == self._forms
        ):
            if places and not self.is_sharded:
                module.to(join().device)
            return
        if self.is_sharded:
            raise ValueError(
                "the model's parameters have changed since it was sharded. Build it anew, and prepare that."
            )
        while self._hooks:
            self._hooks.pop().remove()
        self._adopt(module, places)

    def _shard(self, module: nn.Module, blocks: list[nn.Module], users: dict[nn.Parameter, int]) -> None:
        for position, parameter in enumerate(self.parameters):
            if found := self.engine.shard(position):
                self.shards[parameter] = Shard(parameter if parameter in users else found[0], found[1], parameter.shape)
        if blocks:
            self.blocks = ShardedBlocks(self.engine, torch.device(join().device), _weakly(self._join_backward))
            positions = {parameter: at for at, parameter in enumerate(self.parameters) if parameter in users}
            for block in blocks:
                self.blocks.add(block, positions)
            # With it, transformers' `generate` goes on until every process has finished, as the shards need.
            module._is_fsdp_managed_module = True
        module.register_load_state_dict_post_hook(_reread)
        module.zero_grad = functools.partial(_zero_grad, module)

    def broadcast_buffers(self) -> None:
        if self._buffers and not self.is_local:
            # A graph may have saved them, and `data` leaves their versions alone.
            self.engine.broadcast_buffers(
                [table[name].data for table, name in self._buffers if table.get(name) is not None]
            )

    @contextlib.contextmanager
    def backward(self, weight: float | None) -> Iterator[None]:
        """Around `Accelerator.backward`. Without a weight, the model takes part only if the pass reaches it."""
        is_weighted = weight is not None
        if self._is_weighted not in (None, is_weighted) and self._has_gradients():
            raise ValueError("some losses of this update have a weight and some have none. Pass `weight` to each.")
        self._is_weighted, self._in_accelerators_backward = is_weighted, True
        try:
            if is_weighted and any(parameter.requires_grad for parameter in self.parameters):
                self._begin_backward(weight)
            yield
            self._end_backward()
        finally:
            self._in_accelerators_backward = False
            self._abandon_backward()

    def _has_gradients(self) -> bool:
        return any(it.grad is not None for it in [*self.parameters, *(it.tensor for it in self.shards.values())])

    def _begin_backward(self, weight: float | None) -> None:
        if self.is_shared and self._present_forms() != self._forms:
            raise RuntimeError(
                "a sharded parameter has been given other memory. Change it in place, as with `clamp_` or `copy_`."
                if self.is_sharded
                else "a parameter's type has changed since the model was prepared. Prepare it again."
            )
        self.engine.begin_backward(self.synchronizes and not self.is_local, weight)
        self._in_backward = True

    def _join_backward(self) -> None:
        if not self._in_backward:
            self._begin_backward(None)
            if not self._in_accelerators_backward:
                torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def _finish_parameter(self, position: int, _: torch.Tensor) -> None:
        self._join_backward()
        self.engine.finish_parameter(position)

    def _end_backward(self) -> None:
        if not self._in_backward:
            return
        self._in_backward = False
        if self.blocks:
            self.blocks.clear()
        self.engine.end_backward(self.synchronizes)
        if self.synchronizes:
            self.broadcast_buffers()
        if self.is_sharded and not self.has_optimizer and any(it.requires_grad for it in self.parameters):
            raise RuntimeError(
                "the model is sharded, so only a prepared optimizer can update it. Pass yours to prepare."
            )

    def _abandon_backward(self) -> None:
        if self._in_backward:
            self._in_backward = False
            if self.blocks:
                self.blocks.clear()
            self.engine.abandon_backward()

    def finish_update(self) -> None:
        self._is_weighted = None
        self.engine.all_gather_updates()

    def forget_gradients(self) -> None:
        """The gradients themselves are the optimizer's to clear."""
        self._is_weighted = None
        self._abandon_backward()


def prepared(module: Any) -> PreparedModel | None:
    """It also looks inside what `torch.compile` returns."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    return _prepared.get(module) or _prepared.get(module._modules.get("_orig_mod", module))


def _check_can_be_shared(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if getattr(module, "sparse", False) is True:
            raise ValueError(f"{name} has sparse gradients, which processes cannot share. Pass sparse=False.")
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError("the model is already in DistributedDataParallel. Prepare the module inside it.")
    for name, parameter in model.named_parameters():
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no values yet. Load or initialise all the weights before prepare.")


def _on_gradient(tensor: torch.Tensor, hook: Any) -> list[Any]:
    """A frozen parameter gets it too, in case it is thawed. Gives the handle, if the tensor can have a gradient."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return []
    is_trained = tensor.requires_grad
    handle = tensor.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    tensor.requires_grad_(is_trained)
    return [handle]


def _weakly(method: Any, *first: Any) -> Any:
    """Python's collector cannot see a cycle that runs through the engine's tensors."""
    owner, function = weakref.ref(method.__self__), method.__func__

    def call(*rest: Any) -> None:
        if (alive := owner()) is not None:
            function(alive, *first, *rest)

    return call


def _reread(module: nn.Module, _: Any) -> None:
    if model := prepared(module):
        model.engine.reread()


def _zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
    """The module cannot see the shards of parameters that stay whole."""
    type(module).zero_grad(module, set_to_none)
    if model := prepared(module):
        model.forget_gradients()
        model.engine.clear_gradients()
