"""What `prepare` puts around a module's `forward`. Both survive a copy of the module, and keep its signature."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from .nested import map_tensors


class MixedPrecision:
    """Runs under autocast, and gives 16-bit outputs back in 32 bits."""

    def __init__(self, forward: Callable[..., Any], device_type: str, dtype: torch.dtype, **options: Any) -> None:
        self.__wrapped__, self.options = forward, {"device_type": device_type, "dtype": dtype, **options}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(**self.options):
            output = self.__wrapped__(*args, **kwargs)
        return map_tensors(lambda it: it.float() if it.dtype in (torch.float16, torch.bfloat16) else it, output)


class Recomputed:
    """Keeps only the inputs, and runs again in backward."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(lambda *inputs: self.__wrapped__(*inputs, **kwargs), *args, use_reentrant=False)
