"""The groups of options that `Accelerator` takes. A field of accelerate's that is not here is a `TypeError`."""

from dataclasses import dataclass
from datetime import timedelta
from os import PathLike


@dataclass
class DataLoaderConfiguration:
    split_batches: bool = False
    dispatch_batches: bool | None = None
    even_batches: bool = True
    use_seedable_sampler: bool = False
    data_seed: int | None = None
    non_blocking: bool = False
    use_stateful_dataloader: bool = False


@dataclass
class ProjectConfiguration:
    project_dir: str | PathLike[str] | None = None
    logging_dir: str | PathLike[str] | None = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0


@dataclass
class GradientAccumulationPlugin:
    num_steps: int = 1
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False


@dataclass(kw_only=True)
class DistributedDataParallelKwargs:
    """Unused parameters are always found, and gradients are always views of their messages."""

    broadcast_buffers: bool = True
    find_unused_parameters: bool = False
    gradient_as_bucket_view: bool = False


@dataclass(kw_only=True)
class InitProcessGroupKwargs:
    timeout: timedelta | None = None


@dataclass
class AutocastKwargs:
    enabled: bool = True
    cache_enabled: bool | None = None
