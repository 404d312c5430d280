"""Training on while some processes have run out of batches, as PyTorch's `Join` does for DDP."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ._engine import join
from .model import prepared
from .nested import send_to_device
from .operations import broadcast, exchange, from_one

_OPERATION = "join_uneven_inputs"


@contextlib.contextmanager
def shadowing(modules: Sequence[nn.Module], followers: Sequence[Any]) -> Iterator[None]:
    """A process that has left the block adds zeros to the others' gradients, until they too have left it.

    All then take the weights of one that went on longest, and its state of each of `followers`.
    """
    passes = 0

    def announce(number: int) -> None:
        nonlocal passes
        model = prepared(modules[number])
        if model and model.synchronizes:
            passes += 1
            exchange(_OPERATION, number)

    with contextlib.ExitStack() as models, contextlib.ExitStack() as hooks:
        for number, module in enumerate(modules):
            model = prepared(module)
            if model is None or model.is_sharded:
                raise ValueError("join_uneven_inputs needs prepared models without sharding. Use even_batches.")
            models.enter_context(model.allowing_uneven_passes())
            # It runs once in a pass, before the first gradient is added and so before any is sent.
            hook = torch.autograd.graph.register_multi_grad_hook(
                _trained(module), lambda _, number=number: announce(number), mode="any"
            )
            hooks.callback(hook.remove)
        yield
        hooks.close()
        while running := [number for number in exchange(_OPERATION, None) if number is not None]:
            _add_zeros(modules[running[0]])
    counts = exchange(_OPERATION, passes)
    if min(counts) < max(counts):
        _follow(counts.index(max(counts)), modules, followers)


def _trained(module: nn.Module) -> list[torch.Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _add_zeros(module: nn.Module) -> None:
    parameters = _trained(module)
    module.zero_grad()
    torch.autograd.backward(parameters, [torch.zeros_like(parameter) for parameter in parameters])
    module.zero_grad()


def _follow(rank: int, modules: Sequence[nn.Module], followers: Sequence[Any]) -> None:
    for module in modules:
        broadcast([parameter.data for parameter in module.parameters()], rank)
    for follower in followers:
        state = send_to_device(follower.state_dict(), "cpu") if join().rank == rank else None
        state = from_one(_OPERATION, state, rank)
        if join().rank != rank:
            follower.load_state_dict(state)
