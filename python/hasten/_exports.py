"""The package's names that need torch."""

from . import _engine  # noqa: F401  (It explains a missing torch.)
from .accelerator import Accelerator
from .big_modeling import cpu_offload, disk_offload, dispatch_model, init_empty_weights, load_checkpoint_and_dispatch
from .data_loader import skip_first_batches
from .device_maps import get_balanced_memory, infer_auto_device_map
from .launchers import debug_launcher, notebook_launcher
from .local_sgd import LocalSGD
from .memory import find_executable_batch_size
from .options import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    ProfileKwargs,
)
from .plugins import DeepSpeedPlugin, FullyShardedDataParallelPlugin, ParallelismConfig
from .randomness import set_seed
from .state import DistributedType, PartialState

__all__ = [
    "Accelerator",
    "AutocastKwargs",
    "DDPCommunicationHookType",
    "DataLoaderConfiguration",
    "DeepSpeedPlugin",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "FullyShardedDataParallelPlugin",
    "GradScalerKwargs",
    "InitProcessGroupKwargs",
    "LocalSGD",
    "ParallelismConfig",
    "PartialState",
    "ProfileKwargs",
    "cpu_offload",
    "debug_launcher",
    "disk_offload",
    "dispatch_model",
    "find_executable_batch_size",
    "get_balanced_memory",
    "infer_auto_device_map",
    "init_empty_weights",
    "load_checkpoint_and_dispatch",
    "notebook_launcher",
    "set_seed",
    "skip_first_batches",
]
