"""The plugins that choose sharding. Each becomes the variables of a launch config, which the engine reads."""

import json
import os
import warnings
from dataclasses import dataclass, fields
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from ._engine import refuse_given

#: These change how PyTorch's FSDP wraps, prefetches, loads and stores, and not what is learnt.
_FSDP_TUNING = (
    "backward_prefetch",
    "auto_wrap_policy",
    "state_dict_config",
    "optim_state_dict_config",
    "forward_prefetch",
    "cpu_ram_efficient_loading",
    "transformer_cls_names_to_wrap",
    "min_num_params",
)
_PRECISIONS = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16", "fp32": "no"}


@dataclass
class FullyShardedDataParallelPlugin:
    """A field that is None is the launch config's. Parameters keep their identity, and start with rank 0's values."""

    fsdp_version: int | None = None
    sharding_strategy: Any = None
    reshard_after_forward: Any = None
    backward_prefetch: Any = None
    mixed_precision_policy: Any = None
    auto_wrap_policy: Any = None
    cpu_offload: Any = None
    ignored_modules: Any = None
    state_dict_type: Any = None
    state_dict_config: Any = None
    optim_state_dict_config: Any = None
    limit_all_gathers: bool = True
    use_orig_params: bool | None = None
    param_init_fn: Any = None
    sync_module_states: bool | None = None
    forward_prefetch: bool | None = None
    activation_checkpointing: bool | None = None
    activation_checkpointing_offload: bool | None = None
    cpu_ram_efficient_loading: bool | None = None
    transformer_cls_names_to_wrap: Any = None
    min_num_params: int | None = None

    def __post_init__(self) -> None:
        refuse_given("Every parameter of a prepared model takes part.", ignored_modules=self.ignored_modules)
        refuse_given("Build the model with its weights.", param_init_fn=self.param_init_fn)
        refuse_given(
            "Use activation_checkpointing alone.",
            activation_checkpointing_offload=bool(self.activation_checkpointing_offload),
        )

    def set_state_dict_type(self, state_dict_type: Any = None) -> None:
        if not _is_full_state_dict(state_dict_type):
            warnings.warn("state_dict_type has no effect: hasten's state dicts have whole tensors", stacklevel=2)

    def variables(self) -> dict[str, str]:
        variables = {"ACCELERATE_USE_FSDP": "true"}
        strategy = self.reshard_after_forward if self.sharding_strategy is None else self.sharding_strategy
        if strategy is not None:
            name = strategy.name if isinstance(strategy, Enum) else str(strategy)
            is_switch = self.sharding_strategy is None and not isinstance(strategy, Enum) and strategy in (False, True)
            variables["FSDP_VERSION"] = "2"
            variables["FSDP_RESHARD_AFTER_FORWARD"] = str(bool(strategy)) if is_switch else name
            variables["FSDP_SHARDING_STRATEGY"] = "FULL_SHARD"
        if self.cpu_offload is not None:
            variables["FSDP_OFFLOAD_PARAMS"] = str(_offloads(self.cpu_offload))
        if self.activation_checkpointing is not None:
            variables["FSDP_ACTIVATION_CHECKPOINTING"] = str(self.activation_checkpointing)
        return variables

    def notices(self) -> list[str]:
        tuning = [name for name in _FSDP_TUNING if getattr(self, name) not in (None, False, "NO_PREFETCH")]
        if not _is_full_state_dict(self.state_dict_type):
            tuning.append("state_dict_type")
        reason = "no effect, because hasten shards and prefetches each block and has one kind of checkpoint"
        return [f"{reason}: {', '.join(tuning)}"] if tuning else []

    def precision(self) -> str | None:
        """The mixed precision that its policy asks for."""
        policy = self.mixed_precision_policy
        dtype = policy.get("param_dtype") if isinstance(policy, dict) else getattr(policy, "param_dtype", policy)
        return _PRECISIONS.get(dtype, dtype)


def _is_full_state_dict(state_dict_type: Any) -> bool:
    return state_dict_type is None or "FULL" in str(state_dict_type).upper()


def _offloads(policy: Any) -> bool:
    """From a switch, FSDP1's `CPUOffload`, or one of FSDP2's policies."""
    if isinstance(policy, int):
        return bool(policy)
    return bool(getattr(policy, "offload_params", type(policy).__name__ == "CPUOffloadPolicy"))


@dataclass
class DeepSpeedPlugin:
    """A DeepSpeed config for hasten's engine. The other fields, and then the launch config, fill in what it leaves.

    Whole weights can always be saved and each loader keeps its batch size, so either value of `zero3_save_16bit_model`
    and of `is_train_batch_min` comes to the same.
    """

    hf_ds_config: Any = None
    gradient_accumulation_steps: int | None = None
    gradient_clipping: float | None = None
    zero_stage: int | None = None
    is_train_batch_min: bool = True
    offload_optimizer_device: str | None = None
    offload_param_device: str | None = None
    offload_optimizer_nvme_path: str | None = None
    offload_param_nvme_path: str | None = None
    zero3_init_flag: bool | None = None
    zero3_save_16bit_model: bool | None = None
    transformer_moe_cls_names: str | None = None

    def __post_init__(self) -> None:
        refuse_given("Each process builds the whole model on the host.", zero3_init_flag=bool(self.zero3_init_flag))
        refuse_given(
            "It offloads to host memory.",
            offload_optimizer_nvme_path=self.offload_optimizer_nvme_path,
            offload_param_nvme_path=self.offload_param_nvme_path,
        )
        refuse_given("It shards each block whole.", transformer_moe_cls_names=self.transformer_moe_cls_names)
        given = self.hf_ds_config or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        self.deepspeed_config: dict[str, Any] = _read_json(getattr(given, "config", given))
        config = self.deepspeed_config
        zero = config.setdefault("zero_optimization", {})
        steps = _launched("GRADIENT_ACCUMULATION_STEPS", self.gradient_accumulation_steps)
        self.gradient_accumulation_steps = _fill(config, "gradient_accumulation_steps", steps)
        clipping = _launched("GRADIENT_CLIPPING", self.gradient_clipping, float)
        self.gradient_clipping = _fill(config, "gradient_clipping", clipping)
        stage = _launched("DEEPSPEED_ZERO_STAGE", self.zero_stage)
        self.zero_stage = _fill(zero, "stage", 2 if stage is None else stage)
        for name in ("offload_optimizer", "offload_param"):
            if device := getattr(self, f"{name}_device"):
                _fill(zero.setdefault(name, {}), "device", device)


def _read_json(given: Any) -> Any:
    """From a dict, a file, or the JSON itself."""
    if isinstance(given, dict):
        return json.loads(json.dumps(given))
    if given == "none":
        return {}
    is_json = str(given).lstrip().startswith("{")
    try:
        return json.loads(given if is_json else Path(given).read_bytes())
    except ValueError as error:
        raise ValueError(f"{'the DeepSpeed config' if is_json else given} is not JSON: {error}") from None


def _launched(name: str, given: Any, kind: type = int) -> Any:
    """What is given, or else the launcher's number."""
    text = os.environ.get(f"ACCELERATE_{name}", "auto")
    if given is not None or text in ("", "auto"):
        return given
    return kind(text)


def _fill(section: dict[str, Any], key: str, value: Any) -> Any:
    """Gives the key the value, unless it has one."""
    if section.get(key, "auto") == "auto" and value is not None:
        section[key] = value
    return section.get(key)


def deepspeed_variables(plugin: Any) -> dict[str, str]:
    """For hasten's plugin or accelerate's."""
    # accelerate sets it to infinity, which is not JSON.
    config = {key: value for key, value in plugin.deepspeed_config.items() if key != "steps_per_print"}
    return {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": json.dumps(config)}


@dataclass
class ParallelismConfig:
    """Replication and sharding. The other sizes must be 1."""

    dp_replicate_size: int = 1
    dp_shard_size: int = 1
    tp_size: int = 1
    cp_size: int = 1
    sp_size: int = 1


def parallelism_variables(config: Any, processes: int) -> dict[str, str]:
    """For hasten's config or accelerate's."""
    sizes = {each.name: getattr(config, each.name) for each in fields(ParallelismConfig)}
    others = {f"{name}={sizes[name]}": sizes[name] != 1 for name in ("tp_size", "cp_size", "sp_size")}
    refuse_given("A Python model can be replicated and sharded.", **others)
    product = config.dp_replicate_size * config.dp_shard_size
    if product not in (1, processes) or config.dp_shard_size < 1:
        raise ValueError(
            f"dp_replicate_size {config.dp_replicate_size} times dp_shard_size {config.dp_shard_size} must be the "
            f"number of processes, which is {processes}"
        )
    variables = {f"PARALLELISM_CONFIG_{name.upper()}": str(size) for name, size in sizes.items()}
    return variables | {"ACCELERATE_USE_PARALLELISM_CONFIG": "true"}
