"""Where a sharded model's gradients are, and the program's hooks on them.

Between backward passes a parameter's `grad` is all there is: a `ShardedTensor`, which the program may change, replace
or clear. During a pass or an optimizer's step, the gradient is on the parameter's flat shard, where the engine and the
optimizer look for it.
"""

from typing import NamedTuple

import torch
from torch import nn

from .sharded_tensor import ShardedParameter, ShardedTensor


class Shard(NamedTuple):
    """The flat stretch of a parameter that this process updates."""

    tensor: torch.Tensor
    start: int
    whole_shape: torch.Size

    def cut(self, value: torch.Tensor) -> torch.Tensor:
        """This stretch of a tensor that has the parameter's shape, beside the shard."""
        if isinstance(value, ShardedTensor):
            return value.local.to(self.tensor.device)
        return value.detach().flatten().narrow(0, self.start, len(self.tensor)).to(self.tensor.device, copy=True)

    def show(self, local: torch.Tensor, device: torch.device) -> ShardedTensor:
        return ShardedTensor.of(local, self.start, self.whole_shape, device)


def local_gradient(parameter: torch.Tensor, shard: Shard | None) -> torch.Tensor | None:
    """The part of its gradient that this process's optimizer uses. A change to it shows in `grad`."""
    gradient = parameter.grad
    if gradient is None or shard is None:
        return gradient
    local = shard.cut(gradient)
    if not isinstance(gradient, ShardedTensor) or gradient.local is not local:
        parameter.grad = shard.show(local, parameter.device)
    return local


def move_gradients_to_shards(shards: dict[torch.Tensor, Shard]) -> None:
    """Before a backward pass. A plain gradient of a whole parameter stays, and autograd adds to it."""
    for parameter, shard in shards.items():
        gradient = parameter.grad
        if isinstance(gradient, ShardedTensor) or (gradient is not None and isinstance(parameter, ShardedParameter)):
            shard.tensor.grad = shard.cut(gradient)
            parameter.grad = None


def move_gradients_to_parameters(shards: dict[torch.Tensor, Shard]) -> None:
    """After a backward pass."""
    for parameter, shard in shards.items():
        if shard.tensor.grad is not None:
            parameter.grad = shard.show(shard.tensor.grad, parameter.device)
            shard.tensor.grad = None


def run_tensor_hooks(parameter: nn.Parameter, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Gives the hooks of a block's parameter the gradient that autograd has for the tensor in its place."""
    if gradient is None or not parameter._backward_hooks:
        return None
    hooked = gradient.to(parameter.dtype)
    for hook in list(parameter._backward_hooks.values()):
        changed = hook(hooked)
        if changed is not None:
            hooked = changed
    return hooked.to(gradient.dtype)


def run_post_accumulate_hooks(parameter: ShardedParameter) -> None:
    """They find this process's whole gradient in `grad`, as they do without sharding, and may change it."""
    unsharded = parameter.unsharded
    if unsharded.grad is None:
        return
    parameter.grad = unsharded.grad.to(parameter.dtype)
    try:
        for hook in list(parameter._post_accumulate_grad_hooks.values()):
            hook(parameter)
        unsharded.grad = None if parameter.grad is None else parameter.grad.to(unsharded.dtype)
    finally:
        parameter.grad = None
