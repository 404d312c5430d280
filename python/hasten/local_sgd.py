"""Local SGD: each process trains by itself, and now and then all take the mean of their weights."""

from typing import Any

from torch import nn

from .accelerator import Accelerator
from .model import prepared


class LocalSGD:
    """Use it as a context manager around the loop, and call `step` after each of the optimizer's."""

    def __init__(self, accelerator: Accelerator, model: nn.Module, local_sgd_steps: int, enabled: bool = True) -> None:
        self.enabled = enabled and accelerator.use_distributed
        self.local_sgd_steps, self.num_steps = local_sgd_steps, 0
        self._model = prepared(model) if self.enabled else None
        if self.enabled and local_sgd_steps < 1:
            raise ValueError(f"local_sgd_steps is {local_sgd_steps}, and must be 1 or more")
        if self.enabled and (self._model is None or self._model.is_sharded):
            raise ValueError(
                "LocalSGD needs a whole copy on each process. Prepare the model, and launch without sharding."
            )

    def __enter__(self) -> "LocalSGD":
        if self._model:
            self._model.is_local = True
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        if self._model:
            self._model.is_local = False
            if failure is None:
                self._model.engine.average()
                self._model.broadcast_buffers()

    def step(self) -> None:
        self.num_steps += 1
        if self._model and self.num_steps % self.local_sgd_steps == 0:
            self._model.engine.average()
