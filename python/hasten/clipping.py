"""Clipping gradients that may be spread over the processes."""

import math
from collections.abc import Iterable
from typing import TypeAlias

import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

from .model import PreparedModel
from .operations import reduce

Parameters: TypeAlias = torch.Tensor | Iterable[torch.Tensor]


def clip_norm(models: list[PreparedModel], parameters: Parameters, limit: float, order: float) -> torch.Tensor:
    if not any(model.is_sharded for model in models):
        return clip_grad_norm_(parameters, limit, order)
    shards, wholes = _holders(models, parameters)

    def norm(holders: list[torch.Tensor]) -> torch.Tensor:
        return get_total_norm([holder.grad for holder in holders], order).float().cpu()

    if math.isinf(order):
        total = torch.maximum(reduce(norm(shards), "max"), norm(wholes))
    else:
        total = (reduce(norm(shards) ** order, "sum") + norm(wholes) ** order) ** (1 / order)
    clip_grads_with_norm_(shards + wholes, limit, total)
    return total


def clip_each_value(models: list[PreparedModel], parameters: Parameters, limit: float) -> None:
    shards, wholes = _holders(models, parameters)
    if shards or wholes:
        clip_grad_value_(shards + wholes, limit)


def _holders(models: list[PreparedModel], parameters: Parameters) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The tensors that have these parameters' gradients: the shards, and those that are whole."""
    shard_of = {key: it.tensor for model in models for own, it in model.shards.items() for key in (own, it.tensor)}
    shards, wholes = list[torch.Tensor](), list[torch.Tensor]()
    for parameter in [parameters] if isinstance(parameters, torch.Tensor) else parameters:
        holder = shard_of.get(parameter, parameter)
        if holder.grad is not None and holder.numel():
            (shards if parameter in shard_of else wholes).append(holder)
    return shards, wholes
