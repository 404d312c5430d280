"""Saving and loading one sharded model or optimizer, as Trainer does. Every process must call each function.

The files hold whole tensors in the usual formats, so they load on any number of processes, with or without sharding.
As in accelerate, `use_dcp` has no bearing on such files.
"""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ._engine import join
from .accelerate_states import find_misfit, read_pickle
from .operations import failing_together
from .optimizer import PreparedOptimizer
from .saving import PathLike
from .unwrapping import extract_model_from_parallel
from .weight_files import read_weights, save_file

_ADAPTER_CONFIG = "adapter_config.json"


def save_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    output_dir: PathLike,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    """With `adapter_only`, a PEFT model's frozen parameters are left out."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    state = model.state_dict()
    if adapter_only and hasattr(model, "peft_config"):
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                del state[name]
    _save_on_main(state, _numbered(output_dir, "pytorch_model_fsdp", model_index, ".bin"))


def load_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: Any,
    input_dir: PathLike,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> Any:
    """From `save_fsdp_model`'s file, or else from what `save_pretrained` or `save_model` wrote.

    Frozen parameters may be absent, whatever `adapter_only` says, and then keep their values.
    """
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    folder, file = Path(input_dir), _numbered(input_dir, "pytorch_model_fsdp", model_index, ".bin")
    if not file.exists() and (adapters := _saved_adapters(model, folder)):
        # `is_trainable` only keeps the model out of evaluation mode, since each adapter is already there.
        results = [model.load_adapter(str(place), name, is_trainable=True) for name, place in adapters.items()]
        return results[0]
    with failing_together("load_fsdp_model"):
        _refuse_pytorchs_shards(folder, f"pytorch_model_fsdp_{model_index}")
        saved = read_pickle(file) if file.exists() else read_weights(folder)
        left_out = _may_be_left_out(model)
        is_transformers_model = hasattr(type(model), "_keys_to_ignore_on_load_missing")
        if find_misfit(model, saved, True, left_out) and not file.exists() and is_transformers_model:
            saved = _read_as_pretrained(model, folder, saved)
        if problem := find_misfit(model, saved, True, left_out):
            raise ValueError(f"{folder} does not hold this model: {problem}")
    return model.load_state_dict(saved, strict=False)


def _saved_adapters(model: Any, folder: Path) -> dict[str, Path]:
    """PEFT gives an adapter a folder of its own, unless it is called `default`."""
    places = {name: folder if name == "default" else folder / name for name in getattr(model, "peft_config", ())}
    saved = {name: place for name, place in places.items() if (place / _ADAPTER_CONFIG).exists()}
    if not saved and len(places) == 1 and (folder / _ADAPTER_CONFIG).exists():
        return dict.fromkeys(places, folder)
    return saved


def _may_be_left_out(model: nn.Module) -> set[str]:
    """Frozen parameters, and those that transformers is told not to save. Absent ones keep their values."""
    frozen = {name for name, it in model.named_parameters(remove_duplicate=False) if not it.requires_grad}
    return frozen.union(getattr(model, "_keys_to_ignore_on_save", None) or ())


def _read_as_pretrained(model: Any, folder: Path, saved: dict[str, Any]) -> dict[str, Any]:
    """`save_pretrained` renames and splits some families' weights, which only `from_pretrained` undoes."""
    loaded, report = type(model).from_pretrained(
        folder, config=model.config, dtype=model.dtype, output_loading_info=True
    )
    # It draws what the files lack at random, and does not report all of that.
    unreported = loaded._keys_to_ignore_on_load_missing or ()

    def was_read(name: str) -> bool:
        is_missing = name in report["missing_keys"] or any(re.search(pattern, name) for pattern in unreported)
        return name in saved or not is_missing

    return {name: tensor for name, tensor in loaded.state_dict().items() if was_read(name)}


def save_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    output_dir: PathLike,
    optimizer_index: int = 0,
    use_dcp: bool = True,
) -> None:
    """Writes `optimizer.pt`, as Trainer does without sharding."""
    state = optimizer.state_dict_on_main() if isinstance(optimizer, PreparedOptimizer) else optimizer.state_dict()
    _save_on_main(state, _numbered(output_dir, "optimizer", optimizer_index, ".pt"))


def load_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: torch.optim.Optimizer,
    model: nn.Module,
    input_dir: PathLike,
    optimizer_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    file = _numbered(input_dir, "optimizer", optimizer_index, ".pt")
    with failing_together("load_fsdp_optimizer"):
        if not file.exists():
            raise ValueError(
                f"there is no {file}. hasten cannot read an optimizer that PyTorch's FSDP saved, so start a new run "
                "from the checkpoint's weights."
            )
        # Mapped, so that each process reads only its own shards.
        saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        optimizer.load_state_dict(saved)


def _numbered(folder: PathLike, stem: str, number: int, suffix: str) -> Path:
    return Path(folder, f"{stem}_{number}{suffix}" if number else stem + suffix)


def _save_on_main(content: Any, file: Path) -> None:
    with failing_together("saving a sharded model or optimizer"):
        if join().rank == 0:
            file.parent.mkdir(parents=True, exist_ok=True)
            save_file(content, file, is_safetensors=False)


def _refuse_pytorchs_shards(folder: Path, name: str) -> None:
    if (folder / name).is_dir():
        raise ValueError(
            f"{folder / name} holds the shards of PyTorch's FSDP, which hasten cannot read. Join them with "
            "`accelerate merge-weights`, and start a new run from those weights."
        )
