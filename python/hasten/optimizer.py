"""Prepared optimizers and schedulers, which act only when an update is due."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import optim

from . import main_alone
from ._engine import join, native
from .gradients import Shard, local_gradient
from .model import PreparedModel
from .operations import exchange
from .sharded_tensor import ShardedTensor

#: A shard is a flat stretch of a parameter, so its rule must treat each element by itself.
_ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adadelta, optim.Adagrad),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop),
)
#: The state of those optimizers that is one number for a whole parameter.
_SCALAR_STATE = ("step", "mu_product")


@dataclass
class Stepping:
    """What an accelerator shares with its optimizers and schedulers."""

    mark_step: Callable[[], None]
    scaler: native.Scaler | None
    sync_gradients: bool = True
    has_scaled: bool = False
    updates: int = 0
    models: list[PreparedModel] = field(default_factory=list)
    #: Under fp16, the weight that counts as 1. A sum over thousands of tokens would overflow the first loss scales.
    unit_weight: float | None = None
    newest: ClassVar[Callable[[], "Stepping | None"]] = staticmethod(lambda: None)

    def __post_init__(self) -> None:
        Stepping.newest = weakref.ref(self)

    def weigh(self, weight: float, optimizers: "list[PreparedOptimizer]") -> float:
        """What to multiply a loss of this weight by."""
        if not self.models:
            raise ValueError("backward's `weight` needs a prepared model")
        known = {it for model in self.models for it in model.parameters}
        if any(it.requires_grad and it not in known for optimizer in optimizers for it in optimizer.parameters()):
            raise ValueError(
                "backward's `weight` cannot average a parameter that is in an optimizer and in no prepared model. Put "
                "it in a module, and prepare that."
            )
        if self.scaler and self.unit_weight is None:
            self.unit_weight = max(1.0, *exchange("backward's first weight", weight))
        return weight / (self.unit_weight or 1)


class PreparedOptimizer(optim.Optimizer):
    """Any attribute that it lacks, such as `param_groups`, is the original optimizer's.

    Under sharding the program sees parameters and sharded state there. The original holds flat shards only as it steps.
    """

    def __init__(self, optimizer: optim.Optimizer, stepping: Stepping) -> None:
        self.optimizer, self._stepping = optimizer, stepping
        self._models: list[PreparedModel] = []
        self._shards: dict[torch.Tensor, Shard] = {}
        self._shows_shards = False
        self._helper = -1
        #: Whether the gradients are finite, once they have been unscaled.
        self._is_finite: bool | None = None
        self.step_was_skipped = False
        #: A DeepSpeed config's `gradient_clipping`.
        self.max_grad_norm: float | None = None
        for model in stepping.models:
            self.attach(model)

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("state", "param_groups", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Prepared{self.optimizer!r}"

    def __reduce__(self) -> Any:
        """The copy holds copies of the parameters, which are in no prepared model."""
        if self._shards:
            raise TypeError("a sharded optimizer cannot be copied or pickled. Use its state_dict, or save_state.")
        return _copied_optimizer, (self.optimizer,)

    def attach(self, model: PreparedModel) -> None:
        """If it trains some of this model, puts its state beside the parameters, and shards it as they are."""
        own = set(model.parameters).intersection(self.parameters())
        if not own:
            return
        if model.is_sharded and not isinstance(self.optimizer, _ELEMENT_WISE):
            raise NotImplementedError(
                f"hasten cannot shard {type(self.optimizer).__name__}, which may need a parameter whole. Use SGD, Adam "
                "or AdamW, or launch without sharding."
            )
        if model not in self._models:
            self._models.append(model)
            self._helper = main_alone.register(self) if model.is_sharded else self._helper
        self._shards |= {parameter: model.shards[parameter] for parameter in own.intersection(model.shards)}
        for parameter in own.intersection(self.state):
            shard, state = model.shards.get(parameter), self.state[parameter]
            for key, value in state.items():
                if shard and _is_for_each_element(key, value, shard):
                    state[key] = shard.show(shard.cut(value), parameter.device)
                elif isinstance(value, torch.Tensor) and key != "step":
                    state[key] = value.to((shard.tensor if shard else parameter).device)

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def tensors(self) -> list[torch.Tensor]:
        """What a step writes into: for each parameter its flat shard, if it has one."""
        return [self._shards[it].tensor if it in self._shards else it for it in self.parameters()]

    def updates_any(self, parameters: list[torch.Tensor]) -> bool:
        return not set(self.parameters()).isdisjoint(parameters)

    @contextlib.contextmanager
    def showing_shards(self) -> Iterator[None]:
        """The groups, the state and state dicts hold plain flat shards."""
        if not self._shards or self._shows_shards:
            yield
            return
        self._replace_parameters({parameter: shard.tensor for parameter, shard in self._shards.items()})
        for shard in self._shards.values():
            state = self.state.get(shard.tensor, {})
            state |= {key: shard.cut(it) for key, it in state.items() if _is_for_each_element(key, it, shard)}
        self._shows_shards = True
        try:
            yield
        finally:
            self._shows_shards = False
            self._replace_parameters({shard.tensor: parameter for parameter, shard in self._shards.items()})
            for parameter, shard in self._shards.items():
                state = self.state.get(parameter, {})
                for key, value in state.items():
                    if isinstance(value, torch.Tensor) and value.shape == shard.tensor.shape:
                        state[key] = shard.show(value, parameter.device)

    def _replace_parameters(self, replacements: dict[torch.Tensor, torch.Tensor]) -> None:
        for group in self.param_groups:
            group["params"] = [replacements.get(it, it) for it in group["params"]]
        for old in [it for it in self.state if it in replacements]:
            self.state[replacements[old]] = self.state.pop(old)

    def train(self) -> None:
        """Only schedule-free optimizers have modes."""
        getattr(self.optimizer, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.optimizer, "eval", lambda: None)()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        for model in self._stepping.models:
            self.attach(model)

    def state_dict(self) -> Any:
        """Under sharding it gathers whole tensors on the host, so every process must call it."""
        whole = self.optimizer.state_dict()
        if self._shards:
            main_alone.ask("the optimizer's state_dict", self._helper, "_lend_state")
            whole["state"] = {number: _whole_state(state) for number, state in sorted(whole["state"].items())}
        return whole

    def state_dict_on_main(self) -> Any:
        """Every process must call it. The others keep nothing, and get None."""
        if join().rank == 0:
            return self.state_dict()
        if self._shards:
            main_alone.ask("the optimizer's state_dict", self._helper, "_lend_state")
            self._lend_state()
        return None

    def _lend_state(self) -> None:
        for _, state in sorted(self.optimizer.state_dict()["state"].items()):
            _whole_state(state)

    def load_state_dict(self, state_dict: Any) -> None:
        """It takes whole tensors, or this process's own flat shards."""
        if not self._shards:
            self.optimizer.load_state_dict(state_dict)
            return
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        # If their lengths differ, the original says so.
        shards = dict(zip(numbers, map(self._shards.get, self.parameters()), strict=False))
        states = {number: _own_state(state, shards.get(number)) for number, state in state_dict["state"].items()}
        with self.showing_shards():
            self.optimizer.load_state_dict({**state_dict, "state": states})

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self._stepping.sync_gradients:
            return
        for model in self._models:
            model.forget_gradients()
        self.optimizer.zero_grad(*(() if set_to_none is None else (set_to_none,)))
        self._is_finite = None

    def expect_scaled_gradients(self) -> None:
        if self._is_finite is not None and any(it.grad is not None for it in self.parameters()):
            raise RuntimeError(
                "fp16's gradients were unscaled before their last backward. Clip only if sync_gradients."
            )
        self._is_finite = None

    def unscale(self) -> bool:
        """Takes fp16's loss scale out of the gradients, once for each update, and says whether they are finite."""
        if self._stepping.scaler is None:
            return True
        if self._is_finite is None:
            gradients = [local_gradient(it, self._shards.get(it)) for it in self.parameters() if it.grad is not None]
            if gradients and not self._stepping.has_scaled:
                raise RuntimeError("fp16 scales the loss, so call accelerator.backward(loss) and not loss.backward()")
            self._is_finite = self._stepping.scaler.unscale(join(), gradients)
        return self._is_finite

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self._stepping.sync_gradients:
            return None
        if scaler := self._stepping.scaler:
            if closure:
                raise NotImplementedError("hasten does not support `closure` with fp16's loss scale. Use bf16.")
            self.step_was_skipped, self._is_finite = not self.unscale(), None
            scaler.record(self.step_was_skipped)
        result = None if self.step_was_skipped else self._update(closure)
        for model in self._models:
            model.finish_update()
        self._stepping.updates += 1
        self._stepping.mark_step()
        return result

    def _update(self, closure: Callable[[], Any] | None) -> Any:
        if self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.max_grad_norm)
        if not self._shards:
            return self.optimizer.step(closure) if closure else self.optimizer.step()
        # The closure is the program's, so it must run while the groups hold parameters.
        with torch.enable_grad():
            loss = closure() if closure else None
        for model in self._models:
            model.begin_update()
        try:
            for parameter, shard in self._shards.items():
                shard.tensor.grad = local_gradient(parameter, shard)
            with self.showing_shards():
                self.optimizer.step()
        finally:
            for shard in self._shards.values():
                shard.tensor.grad = None
        return loss


def _is_for_each_element(key: str, value: Any, shard: Shard) -> bool:
    return isinstance(value, torch.Tensor) and key not in _SCALAR_STATE and value.shape == shard.whole_shape


def _whole_state(state: dict[str, Any]) -> dict[str, Any]:
    return {key: it.full_tensor().cpu() if isinstance(it, ShardedTensor) else it for key, it in state.items()}


def _own_state(state: dict[str, Any], shard: Shard | None) -> dict[str, Any]:
    if shard is None:
        return state
    return {key: shard.cut(it) if _is_for_each_element(key, it, shard) else it for key, it in state.items()}


def _copied_optimizer(optimizer: optim.Optimizer) -> PreparedOptimizer:
    """It follows the newest accelerator's accumulation and loss scale."""
    return PreparedOptimizer(optimizer, Stepping.newest() or Stepping(lambda: None, None))


class PreparedScheduler:
    """Any attribute that it lacks is the original scheduler's."""

    def __init__(
        self, scheduler: Any, stepping: Stepping, optimizers: list[PreparedOptimizer], steps_per_update: int | None
    ) -> None:
        """With `steps_per_update` None it steps whenever it is told to."""
        self.scheduler, self._stepping = scheduler, stepping
        self._optimizers, self._steps_per_update = optimizers, steps_per_update

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def step(self, *args: Any, **kwargs: Any) -> None:
        if self._steps_per_update is None:
            self.scheduler.step(*args, **kwargs)
            return
        followed = getattr(self.scheduler, "optimizer", None)
        is_skipped = any(it.step_was_skipped for it in self._optimizers if followed in (it, it.optimizer))
        for _ in range(self._steps_per_update if self._stepping.sync_gradients and not is_skipped else 0):
            # Filling the last round adds steps, and a one-cycle schedule raises beyond its end.
            if not hasattr(self.scheduler, "total_steps") or self.scheduler.last_epoch < self.scheduler.total_steps:
                self.scheduler.step(*args, **kwargs)
