"""What a DeepSpeed config asks of the training: its optimizer, scheduler, clipping and batch sizes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._engine import native


class DummyOptim:
    """`prepare` turns it into the config's optimizer. Its arguments stand in for the config's `"auto"`."""

    def __init__(self, params: Iterable[Any], lr: float = 0.001, weight_decay: float = 0, **kwargs: Any) -> None:
        self.params = params
        self.lr = lr
        self.weight_decay = weight_decay
        self.kwargs = kwargs


class DummyScheduler:
    """`prepare` turns it into the config's scheduler, or else into what `lr_scheduler_callable` makes."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int | None = None,
        warmup_num_steps: int = 0,
        lr_scheduler_callable: Callable[[Any], Any] | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.total_num_steps = total_num_steps
        self.warmup_num_steps = warmup_num_steps
        self.lr_scheduler_callable = lr_scheduler_callable


def build_optimizer(config: native.Config, dummy: Any) -> torch.optim.Optimizer:
    if config.optimizer is None:
        raise ValueError("DummyOptim needs a DeepSpeed config that has an `optimizer`. Add one, or pass a real one.")
    stated = {name: getattr(config, name) for name in ("lr", "weight_decay", "betas", "eps", "momentum")}
    options = {"lr": dummy.lr, "weight_decay": dummy.weight_decay, **dummy.kwargs}
    options |= {name: value for name, value in stated.items() if value is not None}
    return getattr(torch.optim, config.optimizer)(dummy.params, **options)


def build_scheduler(config: native.Config, dummy: Any) -> Any:
    optimizer = getattr(dummy.optimizer, "built", dummy.optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ValueError("a DummyScheduler's DummyOptim must be prepared first. Pass it earlier to prepare.")
    if not config.has_scheduler:
        if dummy.lr_scheduler_callable is None:
            raise ValueError("DummyScheduler needs a DeepSpeed config that has a `scheduler`, or lr_scheduler_callable")
        return dummy.lr_scheduler_callable(optimizer)
    factors = []
    for group in optimizer.param_groups:
        if config.lr is not None:
            group["lr"] = config.lr
        factor = functools.partial(config.lr_factor, group["lr"], dummy.warmup_num_steps, dummy.total_num_steps)
        factors.append(factor)
    return torch.optim.lr_scheduler.LambdaLR(optimizer, factors)


def check_batch_sizes(config: native.Config, micro_batch_size: int, accumulation_steps: int, processes: int) -> None:
    whole = micro_batch_size * accumulation_steps * processes
    if config.micro_batch_size not in (None, micro_batch_size) or config.batch_size not in (None, whole):
        raise ValueError(
            f"the program has batches of {micro_batch_size} x {accumulation_steps} steps x {processes} processes = "
            f"{whole}, and the DeepSpeed config has train_micro_batch_size_per_gpu {config.micro_batch_size or 'auto'} "
            f'and train_batch_size {config.batch_size or "auto"}. Set them to "auto".'
        )
