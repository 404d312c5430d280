"""What `prepare` keeps beside a model. The program goes on using its own module, which hooks tie to the engine."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import main_alone
from ._engine import join, models, native, start_meetings
from .blocks import ShardedBlocks, find_blocks, matmul_weights, sole_users
from .gradients import (
    Shard,
    move_gradients_to_parameters,
    move_gradients_to_shards,
    run_post_accumulate_hooks,
    run_tensor_hooks,
)
from .sharded_tensor import ShardedParameter, ShardedTensor
from .tied_heads import sum_tied_gradients_in_place

_prepared: "weakref.WeakKeyDictionary[nn.Module, PreparedModel]" = weakref.WeakKeyDictionary()


class PreparedModel:
    """It does not refer to the module, and so lives exactly as long as that does."""

    def __init__(
        self,
        module: nn.Module,
        places: bool,
        broadcasts_buffers: bool,
        precision: str | None = None,
        compression: str | None = None,
    ) -> None:
        """Blocks' weights are gathered in `precision`, and gradients travel in `compression`: `bf16` or `fp16`."""
        process = join()
        self.is_sharded = process.sharding != "none"
        self._always_reduces = process.sharding in ("gradients", "full")
        self.is_shared = self.is_sharded or process.size > 1
        self.shards: dict[torch.Tensor, Shard] = {}
        self.blocks: ShardedBlocks | None = None
        #: Whether a backward pass has ended since an optimizer last stepped.
        self.awaits_update = False
        #: False under `no_sync`.
        self.synchronizes = True
        #: True under Local SGD.
        self.is_local = False
        self._in_backward = self._in_accelerators_backward = False
        self._is_weighted: bool | None = None
        self._has_reduced = True
        self._may_be_uneven = False
        self._precision = precision
        self._compression = compression
        self._broadcasts_buffers = broadcasts_buffers and process.size > 1
        self._hooks: list[Any] = []
        self._accumulators: list[Any] = []
        self._shards_by_tensor: dict[torch.Tensor, Shard] = {}
        self._adopt(module, places)
        _prepared[module] = self
        if not hasattr(type(module), "no_sync"):
            # A scripted module takes no new attributes in the usual way.
            vars(module)["no_sync"] = _NoSync(self)

    def _adopt(self, module: nn.Module, places: bool) -> None:
        process = join()
        if self.is_sharded:
            start_meetings()
        main_alone.meet("preparing a model")
        blocks = find_blocks(module) if process.sharding == "full" else []
        users = sole_users(module, blocks) if blocks else {}
        if self.is_shared:
            _check_can_be_shared(module)
            _keep_backward_on_this_thread()
        if places:
            module._apply(lambda it: it if it in users else it.to(process.device))
        self.parameters: list[nn.Parameter] = list(module.parameters())
        for parameter in self.parameters if self.is_sharded else []:
            parameter.data = parameter.data.contiguous()
        self._positions = {parameter: position for position, parameter in enumerate(self.parameters)}
        narrowed = matmul_weights(module).intersection(users)
        given = [
            (name, parameter, users.get(parameter), self._precision if parameter in narrowed else None)
            for name, parameter in module.named_parameters()
        ]
        self.engine = native.Model(process, given, len(blocks), self._compression)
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
            self._watch_gradient(position)
        self._forms = self._present_forms()

    def _watch_gradient(self, position: int) -> None:
        """A frozen parameter is watched too, in case it is thawed."""
        parameter = self.parameters[position]
        tensor = parameter.unsharded if isinstance(parameter, ShardedParameter) else parameter
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return
        is_trained = tensor.requires_grad
        tensor.requires_grad_(True)
        self._hooks.append(tensor.register_post_accumulate_grad_hook(_weakly(self._finish_parameter, position)))
        if tensor is not parameter:
            self._hooks.append(tensor.register_hook(_weakly(self._run_tensor_hooks, position)))
        elif self.is_sharded:
            # Autograd cannot add to a sharded gradient, so that must leave first. The hook lives as long as the node.
            with torch.enable_grad():
                node = torch.autograd.graph.get_gradient_edge(tensor).node
            self._hooks.append(node.register_prehook(_weakly(self._join_backward)))
            self._accumulators.append(node)
        tensor.requires_grad_(is_trained)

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
                shard = Shard(*found, parameter.shape)
                self.shards[parameter] = self._shards_by_tensor[shard.tensor] = shard
                if parameter in users:
                    ShardedParameter.convert(parameter, shard.tensor, shard.start, self.engine.whole(position))
        if blocks:
            self.blocks = ShardedBlocks(self.engine, torch.device(join().device), _weakly(self._join_backward))
            for block in blocks:
                self.blocks.add(block, self._positions)
            sum_tied_gradients_in_place(module)
            # With it, transformers' `generate` goes on until every process has finished, as the shards need.
            # It asks the module that generates, which may be inside an adapter's wrapper.
            for each in module.modules():
                if each is module or hasattr(type(each), "generate"):
                    each._is_fsdp_managed_module = True
        module.register_load_state_dict_post_hook(_reread)
        module.zero_grad = functools.partial(_zero_grad, module)

    def find_shard(self, tensor: torch.Tensor) -> Shard | None:
        """By its parameter, or by its own flat tensor."""
        return self.shards.get(tensor) or self._shards_by_tensor.get(tensor)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in the block keep their gradients to this process, unless gradients are sharded."""
        before, self.synchronizes = self.synchronizes, False
        try:
            yield
        finally:
            self.synchronizes = before

    @contextlib.contextmanager
    def allowing_uneven_passes(self) -> Iterator[None]:
        """In the block, a process that has run out of batches may answer the others' passes with its own kind."""
        self._may_be_uneven = True
        try:
            yield
        finally:
            self._may_be_uneven = False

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
            self.awaits_update = True
        finally:
            self._in_accelerators_backward = False
            self._abandon_backward()

    def _has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def _begin_backward(self, weight: float | None) -> None:
        if self.is_shared and self._present_forms() != self._forms:
            raise RuntimeError(
                "a sharded parameter has been given other memory. Change it in place, as with `clamp_` or `copy_`."
                if self.is_sharded
                else "a parameter's type has changed since the model was prepared. Prepare it again."
            )
        if self._always_reduces or (self.is_sharded and self.synchronizes):
            main_alone.meet(main_alone.BACKWARD)
        move_gradients_to_shards(self.shards)
        try:
            synchronizes = self.synchronizes and not self.is_local
            self._has_reduced = self.engine.begin_backward(
                synchronizes, weight, self._in_accelerators_backward, self._may_be_uneven
            )
        except BaseException:
            move_gradients_to_parameters(self.shards)
            raise
        self._in_backward = True

    def _join_backward(self, *_: Any) -> None:
        if not self._in_backward:
            self._begin_backward(None)
            if not self._in_accelerators_backward:
                torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def _finish_parameter(self, position: int, _: torch.Tensor) -> None:
        self._join_backward()
        parameter = self.parameters[position]
        is_in_block = isinstance(parameter, ShardedParameter)
        has_own_hooks = len(parameter._post_accumulate_grad_hooks or ()) > (0 if is_in_block else 1)
        if not has_own_hooks:
            self.engine.finish_parameter(position)
            return
        # The program's hooks may yet read or change the gradient, so it does not leave now.
        if parameter in self.shards and self.shards[parameter].tensor.grad is not None:
            raise RuntimeError(
                "a post-accumulate-grad hook cannot see the gradients of earlier passes, which are sharded. Use "
                "register_hook, or work on `grad` after backward, or set gradients to None before each pass."
            )
        if is_in_block:
            run_post_accumulate_hooks(parameter)

    def _run_tensor_hooks(self, position: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return run_tensor_hooks(self.parameters[position], gradient)

    def _end_backward(self) -> None:
        if not self._in_backward:
            return
        self._in_backward = False
        if self.blocks:
            self.blocks.clear()
        try:
            self.engine.end_backward(self.synchronizes)
        finally:
            move_gradients_to_parameters(self.shards)
        self.awaits_update = True
        if self.synchronizes:
            self.broadcast_buffers()

    def _abandon_backward(self) -> None:
        if self._in_backward:
            self._in_backward = False
            if self.blocks:
                self.blocks.clear()
            self.engine.abandon_backward()
            move_gradients_to_parameters(self.shards)

    def begin_update(self) -> None:
        if not self.is_sharded:
            return
        if self._in_backward:
            raise RuntimeError("an optimizer cannot update a sharded model during backward. Step after it.")
        if not self._has_reduced and self._has_gradients():
            raise RuntimeError(
                "the last backward pass was under no_sync, so the shards have no gradients. Make an update's last pass "
                "outside it."
            )
        self.engine.begin_update()

    def finish_update(self) -> None:
        self._is_weighted = None
        self.awaits_update = False
        self.engine.all_gather_updates()
        if self.blocks:
            self.blocks.note_versions()

    def has_any(self, parameters: list[torch.Tensor]) -> bool:
        return any(parameter in self._positions for parameter in parameters)

    def pending_gradients(self) -> dict[str, Any] | None:
        """What this process has accumulated for the next update, for a state that is saved before it."""
        if not (self.awaits_update and self._has_gradients()):
            return None
        gradients = [parameter.grad for parameter in self.parameters]
        own_parts = [it.local if isinstance(it, ShardedTensor) else it for it in gradients]
        return {
            "is_shard": [isinstance(it, ShardedTensor) for it in gradients],
            "gradients": [None if it is None else it.cpu() for it in own_parts],
            "has_reduced": self._has_reduced,
            "is_weighted": self._is_weighted,
            "loss_weights": self.engine.loss_weights_json(),
        }

    def load_pending_gradients(self, saved: dict[str, Any]) -> None:
        """On the same processes, with the same sharding."""
        for parameter, is_shard, gradient in zip(self.parameters, saved["is_shard"], saved["gradients"], strict=True):
            if is_shard:
                shard = self.shards[parameter]
                parameter.grad = shard.show(gradient.to(shard.tensor.device), parameter.device)
            else:
                parameter.grad = None if gradient is None else gradient.to(parameter.device)
        self.awaits_update = True
        self._has_reduced = saved["has_reduced"]
        self._is_weighted = saved["is_weighted"]
        self.engine.load_loss_weights_json(saved["loss_weights"])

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


def _keep_backward_on_this_thread() -> None:
    """In older releases, a wait for a collective does nothing on another thread than the one that started it.

    The end of a plain `loss.backward()` waits on the device's autograd thread, and would read unfinished sums.
    """
    if join().device != "cpu" and torch.__version__ < "2.15":
        torch.autograd.set_multithreading_enabled(False)


class _NoSync:
    """A prepared module's `no_sync`, as DistributedDataParallel's."""

    def __init__(self, model: PreparedModel) -> None:
        self.model = model

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return self.model.no_sync()

    def __reduce__(self) -> Any:
        """A copy of the module is not prepared, so it has nothing to hold back, and loads without hasten."""
        return functools.partial, (contextlib.nullcontext,)


def _before_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Notes the steps of unprepared optimizers too. A prepared one holds a sharded model's shards as it steps."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for model in list(_prepared.values()):
        if model.is_sharded and any(parameter in model.shards for parameter in parameters):
            raise RuntimeError(
                f"the model is sharded, so only a prepared optimizer can update it. Pass this "
                f"{type(optimizer).__name__} to prepare, and step what that returns."
            )
        if not model.is_sharded and model.has_any(parameters):
            model.finish_update()


register_optimizer_step_pre_hook(_before_any_step)


def _weakly(method: Any, *first: Any) -> Any:
    """Python's collector cannot see a cycle that runs through the engine's tensors."""
    owner, function = weakref.ref(method.__self__), method.__func__

    def call(*rest: Any) -> Any:
        alive = owner()
        return None if alive is None else function(alive, *first, *rest)

    return call


def _reread(module: nn.Module, _: Any) -> None:
    if model := prepared(module):
        model.engine.reread()


def _zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
    """A backward pass that failed has left the gradients on the shards, where the module cannot see them."""
    if model := prepared(module):
        model.forget_gradients()
    type(module).zero_grad(module, set_to_none)
