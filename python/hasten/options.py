"""The groups of options that `Accelerator` takes, with accelerate's fields. `plugins.py` has those for sharding."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from enum import Enum
from typing import Any, TypeVar

from ._engine import refuse_given

Options = TypeVar("Options")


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
    project_dir: str | os.PathLike[str] | None = None
    logging_dir: str | os.PathLike[str] | None = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0
    save_on_each_node: bool = False


@dataclass
class GradientAccumulationPlugin:
    """A scheduler always follows the updates, which is what either value of `adjust_scheduler` comes to."""

    num_steps: int = 1
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False
    adjust_scheduler: bool = True


class DDPCommunicationHookType(str, Enum):
    NO = "no"
    FP16 = "fp16"
    BF16 = "bf16"
    POWER_SGD = "power_sgd"
    BATCHED_POWER_SGD = "batched_power_sgd"


@dataclass(kw_only=True)
class DistributedDataParallelKwargs:
    """Unused parameters are always found, gradients are always views of their messages, and any graph may be static."""

    dim: int = 0
    broadcast_buffers: bool = True
    bucket_cap_mb: int = 25
    find_unused_parameters: bool = False
    check_reduction: bool = False
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    comm_hook: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_wrapper: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_state_option: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        refuse_given("Each process has one device.", dim=self.dim != 0, check_reduction=self.check_reduction)
        refuse_given("The engine sizes its own messages.", bucket_cap_mb=self.bucket_cap_mb != 25)
        refuse_given("It is for PowerSGD.", comm_state_option=bool(self.comm_state_option))
        for name in ("comm_hook", "comm_wrapper"):
            hook = plain(getattr(self, name))
            if hook not in ("no", "fp16", "bf16"):
                raise NotImplementedError(f"hasten does not support `{name}={hook}`. Use fp16 or bf16.")

    @property
    def compression(self) -> str | None:
        """The type in which gradients travel. A wrapper acts only around a hook."""
        hook = plain(self.comm_hook)
        wrapper = plain(self.comm_wrapper)
        if hook == "no":
            return None
        return hook if wrapper == "no" else wrapper


@dataclass(kw_only=True)
class InitProcessGroupKwargs:
    backend: str | None = None
    init_method: str | None = None
    timeout: timedelta | None = None


@dataclass
class AutocastKwargs:
    enabled: bool = True
    cache_enabled: bool | None = None


@dataclass
class GradScalerKwargs:
    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@dataclass
class ProfileKwargs:
    activities: list[str] | None = None
    schedule_option: dict[str, int] | None = None
    on_trace_ready: Callable[..., Any] | None = None
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False
    output_trace_dir: str | None = None


@dataclass
class TorchDynamoPlugin:
    """The arguments of `torch.compile`. One that is None is the launch config's."""

    backend: str | None = None
    mode: str | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None
    options: dict[str, Any] | None = None
    disable: bool = False
    use_regional_compilation: bool | None = None

    def __post_init__(self) -> None:
        self.backend = plain(self.backend or os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no")).lower()
        self.mode = self.mode or os.environ.get("ACCELERATE_DYNAMO_MODE", "default")
        if self.fullgraph is None:
            self.fullgraph = _switch("ACCELERATE_DYNAMO_USE_FULLGRAPH")
        if self.dynamic is None:
            self.dynamic = _switch("ACCELERATE_DYNAMO_USE_DYNAMIC")
        if self.use_regional_compilation is None:
            self.use_regional_compilation = _switch("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION")

    def to_kwargs(self) -> dict[str, Any]:
        """Those that differ from `torch.compile`'s defaults."""
        given = {
            "backend": self.backend,
            "mode": None if self.mode == "default" else self.mode,
            "fullgraph": self.fullgraph or None,
            "dynamic": self.dynamic,
            "options": self.options,
            "disable": self.disable or None,
        }
        return {name: value for name, value in given.items() if value is not None}


def _switch(variable: str) -> bool | None:
    value = os.environ.get(variable)
    return None if value is None else value.lower() in ("1", "true", "yes", "on")


def plain(choice: Any) -> Any:
    """The value of a member of an enum, whichever library's it is."""
    return choice.value if isinstance(choice, Enum) else choice


def is_kind(given: object, kind: type) -> bool:
    """Whether it is of this class, or of accelerate's class of the same name."""
    return any(base.__name__ == kind.__name__ for base in type(given).__mro__)


def copy_as(kind: type[Options], given: Any, argument: str) -> Options:
    """A copy in hasten's class, so that its checks apply. None gives the defaults."""
    if given is None:
        return kind()
    if not is_kind(given, kind):
        raise TypeError(f"{argument} must be a {kind.__name__}, and not {type(given).__name__}")
    values = {each.name: getattr(given, each.name) for each in dataclasses.fields(given)}
    return kind(**values)


def take_handler(handlers: list[Any], kind: type[Options]) -> Options:
    """Removes the one of this kind from the list, or else makes one with the defaults."""
    found = [handler for handler in handlers if is_kind(handler, kind)]
    if len(found) > 1:
        raise ValueError(f"kwargs_handlers has {len(found)} of {kind.__name__}. Pass one.")
    handlers[:] = [handler for handler in handlers if not is_kind(handler, kind)]
    return copy_as(kind, found[0] if found else None, "kwargs_handlers")
