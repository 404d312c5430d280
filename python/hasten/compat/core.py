"""The parts of accelerate that hasten replaces. All else stays accelerate's, and then runs on hasten's state."""

import functools
import importlib
import os
from typing import Any

from .. import data_loader, launchers, main_alone, operations, sharded_files, state, strategy, tracking
from ..accelerator import Accelerator
from ..local_sgd import LocalSGD
from ..plugins import FullyShardedDataParallelPlugin
from ..unwrapping import extract_model_from_parallel
from .imports import replace_everywhere

#: By accelerate's module. Each takes the place of what has its name there.
_REPLACEMENTS: dict[str, list[Any]] = {
    "accelerator": [Accelerator],
    "state": [state.PartialState, state.AcceleratorState, state.GradientState],
    "launchers": [launchers.notebook_launcher, launchers.debug_launcher],
    "local_sgd": [LocalSGD],
    "utils.operations": [
        operations.gather,
        operations.gather_object,
        operations.broadcast,
        operations.broadcast_object_list,
        operations.reduce,
        operations.pad_across_processes,
    ],
    "utils.fsdp_utils": [
        sharded_files.save_fsdp_model,
        sharded_files.load_fsdp_model,
        sharded_files.save_fsdp_optimizer,
        sharded_files.load_fsdp_optimizer,
    ],
    # accelerate's refuses to be made on a CPU.
    "utils.dataclasses": [FullyShardedDataParallelPlugin],
}


def take_over() -> None:
    pairs = [(_original(module, own.__name__), own) for module, owns in _REPLACEMENTS.items() for own in owns]
    _check_is_in_time()
    skip_in_theirs = _original("data_loader", "skip_first_batches")
    unwrap_theirs = _original("utils.other", "extract_model_from_parallel")

    def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
        """Each library skips in the loaders that it has made."""
        is_own = isinstance(dataloader, data_loader.PreparedLoader)
        return (data_loader.skip_first_batches if is_own else skip_in_theirs)(dataloader, num_batches)

    def unwrap(
        model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True, recursive: bool = False
    ) -> Any:
        """Each library takes off its own wrappers."""
        model = extract_model_from_parallel(model, keep_fp32_wrapper)
        return unwrap_theirs(model, keep_fp32_wrapper, keep_torch_compile, recursive)

    replace_everywhere([*pairs, (skip_in_theirs, skip_first_batches), (unwrap_theirs, unwrap)])
    main_alone.is_allowed = True
    tracking.accelerates_tracking = importlib.import_module("accelerate.tracking")
    strategy.launched_deepspeed_plugin = _original("utils.dataclasses", "DeepSpeedPlugin")
    _clip_only_if_asked(strategy.launched_deepspeed_plugin)
    # accelerate offers these only if DeepSpeed is installed.
    for name in ("DummyOptim", "DummyScheduler"):
        setattr(importlib.import_module("accelerate.utils"), name, _original("utils.deepspeed", name))


def _clip_only_if_asked(plugin: Any) -> None:
    """Where the user has no config, accelerate writes one that clips. A ZeRO stage alone must not change a result."""
    post_init = plugin.__post_init__

    @functools.wraps(post_init)
    def __post_init__(self: Any) -> None:
        given = self.hf_ds_config or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        post_init(self)
        if given == "none" and self.gradient_clipping == "auto":
            self.deepspeed_config["gradient_clipping"] = None

    plugin.__post_init__ = __post_init__


def _original(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"accelerate.{module}"), name)


def _check_is_in_time() -> None:
    remedy = "Call it at the top of the script, or launch with `--engine hasten`."
    if _original("state", "PartialState")._shared_state:
        raise RuntimeError(f"hasten.install() comes too late: accelerate has already made its own state. {remedy}")
    for subclass in _original("accelerator", "Accelerator").__subclasses__():
        raise RuntimeError(f"hasten.install() comes too late: {subclass.__name__} extends accelerate's class. {remedy}")
