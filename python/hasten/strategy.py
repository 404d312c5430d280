"""How one accelerator trains: the launch config with its plugins laid over it, as the engine has resolved them."""

import os
import sys
from typing import Any

from ._engine import join, native
from .options import copy_as
from .plugins import DeepSpeedPlugin, FullyShardedDataParallelPlugin, deepspeed_variables, parallelism_variables

#: Under `install`, accelerate's class takes this one's place, because libraries call its further methods.
launched_deepspeed_plugin: Any = DeepSpeedPlugin
#: What accelerate takes for a DeepSpeed config's `"gradient_clipping": "auto"`.
_AUTOMATIC_MAX_GRAD_NORM = 1.0
_printed_notices: set[str] = set()


class Strategy:
    def __init__(self, fsdp_plugin: Any, deepspeed_plugin: Any, parallelism_config: Any) -> None:
        process = join()
        if fsdp_plugin is not None and deepspeed_plugin is not None:
            raise ValueError("pass fsdp_plugin or deepspeed_plugin, and not both")
        self._variables: dict[str, str] = {}
        self._precision: str | None = None
        notices = []
        if fsdp_plugin is not None:
            fsdp_plugin = copy_as(FullyShardedDataParallelPlugin, fsdp_plugin, "fsdp_plugin")
            self._variables |= fsdp_plugin.variables() | {"ACCELERATE_USE_DEEPSPEED": "false"}
            self._precision = fsdp_plugin.precision()
            notices += fsdp_plugin.notices()
        elif deepspeed_plugin is None and os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            deepspeed_plugin = launched_deepspeed_plugin()
        if deepspeed_plugin is not None:
            if not hasattr(deepspeed_plugin, "deepspeed_config"):
                raise TypeError(f"deepspeed_plugin must be one DeepSpeedPlugin, not {type(deepspeed_plugin).__name__}")
            self._variables |= deepspeed_variables(deepspeed_plugin) | {"ACCELERATE_USE_FSDP": "false"}
        if parallelism_config is not None:
            self._variables |= parallelism_variables(parallelism_config, process.size)
        self.deepspeed_plugin = deepspeed_plugin
        self.config = self.apply()
        #: Each prepared optimizer clips to it.
        self.max_grad_norm = self.config.max_grad_norm
        is_automatic = deepspeed_plugin and deepspeed_plugin.deepspeed_config.get("gradient_clipping") == "auto"
        if self.max_grad_norm is None and is_automatic:
            self.max_grad_norm = _AUTOMATIC_MAX_GRAD_NORM
        self.is_sharded = process.sharding != "none"
        self.fsdp_plugin = _describe_sharding(process) if self.is_sharded else None
        if self.config.batch_size or self.config.micro_batch_size:
            notices.append("DeepSpeed's batch sizes have no effect: the data loader chooses its own")
        _print_once([*notices, *self.config.notices])

    def apply(self) -> native.Config:
        """Models that are prepared from now on follow it. Another accelerator may have applied its own since."""
        return join().configure(list(self._variables.items()))

    def choose_precision(self, named: str | None) -> str:
        """`no`, `bf16` or `fp16`. Trainer names `no` when it has no wish, so that gives way to a plugin."""
        of_plugin = self._precision or self.config.precision
        if of_plugin not in (None, "no"):
            if named not in (None, "no", of_plugin):
                raise ValueError(f"mixed_precision is {named}, and the plugin or DeepSpeed config has {of_plugin}")
            named = of_plugin
        precision = join().choose_precision(named)
        return "no" if precision == "fp32" else precision


def _describe_sharding(process: native.Process) -> FullyShardedDataParallelPlugin:
    """For libraries, which look at a plugin to learn what to do. The engine is like FSDP2 with whole state dicts."""
    return FullyShardedDataParallelPlugin(
        fsdp_version=2,
        reshard_after_forward=process.sharding == "full",
        state_dict_type="FULL_STATE_DICT",
        activation_checkpointing=process.activation_checkpointing,
    )


def _print_once(notices: list[str]) -> None:
    for notice in notices:
        if join().rank == 0 and notice not in _printed_notices:
            _printed_notices.add(notice)
            print(f"Notice: {notice}", file=sys.stderr)
