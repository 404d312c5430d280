"""The names that scripts import from `accelerate.utils`."""

from .device_maps import get_balanced_memory, get_max_memory, infer_auto_device_map
from .memory import find_executable_batch_size, release_memory
from .nested import send_to_device
from .operations import broadcast, broadcast_object_list, gather, gather_object, pad_across_processes, reduce
from .options import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    ProjectConfiguration,
)
from .randomness import set_seed
from .state import DistributedType

__all__ = [
    "AutocastKwargs",
    "DataLoaderConfiguration",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "GradientAccumulationPlugin",
    "InitProcessGroupKwargs",
    "ProjectConfiguration",
    "broadcast",
    "broadcast_object_list",
    "find_executable_batch_size",
    "gather",
    "gather_object",
    "get_balanced_memory",
    "get_max_memory",
    "infer_auto_device_map",
    "pad_across_processes",
    "reduce",
    "release_memory",
    "send_to_device",
    "set_seed",
]
