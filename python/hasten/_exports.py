"""The package's names that need torch."""

from . import _engine  # noqa: F401  (It explains a missing torch.)
from .accelerator import Accelerator
from .data_loader import skip_first_batches
from .local_sgd import LocalSGD
from .memory import find_executable_batch_size
from .options import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    InitProcessGroupKwargs,
)
from .randomness import set_seed
from .state import DistributedType, PartialState

__all__ = [
    "Accelerator",
    "AutocastKwargs",
    "DataLoaderConfiguration",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "InitProcessGroupKwargs",
    "LocalSGD",
    "PartialState",
    "find_executable_batch_size",
    "set_seed",
    "skip_first_batches",
]
