"""Prepared optimizers and schedulers, which act only when an update is due."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import optim

from ._engine import join, native
from .clipping import clip_norm
from .model import PreparedModel
from .operations import exchange

#: A shard is a flat stretch of a parameter, so its rule must treat each element by itself.
_ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adadelta, optim.Adagrad),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop),
)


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

    def weigh(self, weight: float, optimizers: "list[PreparedOptimizer]") -> float:
        """What to multiply a loss of this weight by."""
        if not self.models:
            raise ValueError("backward's `weight` needs a prepared model")
        known = {it for model in self.models for it in model.parameters + [at.tensor for at in model.shards.values()]}
        if any(it.requires_grad and it not in known for optimizer in optimizers for it in optimizer.tensors()):
            raise ValueError(
                "backward's `weight` cannot average a parameter that is in an optimizer and in no prepared model. Put "
                "it in a module, and prepare that."
            )
        if self.scaler and self.unit_weight is None:
            self.unit_weight = max(1.0, *exchange("backward's first weight", weight))
        return weight / (self.unit_weight or 1)


class PreparedOptimizer(optim.Optimizer):
    """Any attribute that it lacks, such as `param_groups`, is the original optimizer's."""

    def __init__(self, optimizer: optim.Optimizer, stepping: Stepping) -> None:
        self.optimizer, self._stepping = optimizer, stepping
        self._models: list[PreparedModel] = []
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
        raise TypeError("a prepared optimizer cannot be copied or pickled. Use its state_dict, or save_state.")

    def attach(self, model: PreparedModel) -> None:
        """If it trains some of this model, puts shards in the place of parameters, and its state beside them."""
        own = set(model.parameters).intersection(self.tensors())
        if not own:
            return
        if model.is_sharded and not isinstance(self.optimizer, _ELEMENT_WISE):
            raise NotImplementedError(
                f"hasten cannot shard {type(self.optimizer).__name__}, which may need a parameter whole. Use SGD, Adam "
                "or AdamW, or launch without sharding."
            )
        if model not in self._models:
            self._models.append(model)
        model.has_optimizer = True
        for parameter in own.intersection(self.state):
            shard, state = model.shards.get(parameter), self.state.pop(parameter)
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and key != "step":
                    if shard and value.shape == shard.whole_shape:
                        value = value.flatten().narrow(0, shard.start, len(shard.tensor)).clone()
                    state[key] = value.to((shard.tensor if shard else parameter).device)
            self.state[shard.tensor if shard else parameter] = state
        for group in self.param_groups if model.shards else []:
            group["params"] = [model.shards[it].tensor if it in model.shards else it for it in group["params"]]

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]

    def updates_any(self, parameters: list[torch.Tensor]) -> bool:
        shards = [model.shards[it].tensor for model in self._models for it in parameters if it in model.shards]
        return not set(self.tensors()).isdisjoint(parameters + shards)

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
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.optimizer.load_state_dict(state_dict)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if not self._stepping.sync_gradients:
            return
        self.optimizer.zero_grad(*(() if set_to_none is None else (set_to_none,)))
        self._is_finite = None
        for model in self._models:
            model.forget_gradients()
            # Until they are sent, gradients wait on the whole parameter.
            own = set(self.tensors()) if model.shards else set()
            for parameter, shard in model.shards.items():
                if shard.tensor in own:
                    parameter.grad = None

    def expect_scaled_gradients(self) -> None:
        if self._is_finite is not None and any(tensor.grad is not None for tensor in self.tensors()):
            raise RuntimeError(
                "fp16's gradients were unscaled before their last backward. Clip only if sync_gradients."
            )
        self._is_finite = None

    def unscale(self) -> bool:
        """Takes fp16's loss scale out of the gradients, once for each update, and says whether they are finite."""
        if self._stepping.scaler is None:
            return True
        if self._is_finite is None:
            gradients = [tensor.grad for tensor in self.tensors() if tensor.grad is not None]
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
        if self.max_grad_norm and not self.step_was_skipped:
            clip_norm(self._models, self.tensors(), self.max_grad_norm, 2.0)
        result = None if self.step_was_skipped else self.optimizer.step(*((closure,) if closure else ()))
        for model in self._models:
            model.finish_update()
        self._stepping.updates += 1
        self._stepping.mark_step()
        return result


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
