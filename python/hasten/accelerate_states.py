"""Reading a folder that accelerate's `save_state` wrote. Its pickles are read without running anything in them."""

import pickle
import random
import warnings
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ._engine import join
from .checkpointing import LOADERS, REGISTERED, SCHEDULERS, STATE_FOLDER, OpenedState, TrainingState, unpack
from .operations import failing_together, from_one
from .randomness import numpy
from .weight_files import read_weights

_REMEDY = "Prepare and register the same things, in the same order, before load_state."


def open_state(folder: Path) -> "OpenedState | AcceleratesState":
    """Every process must call it. hasten's state may have been saved over accelerate's."""
    times = [_last_change(folder, pattern) for pattern in (f"{STATE_FOLDER}/step-*", "random_states_*.pkl")]
    ours, theirs = from_one("load_state", times)
    if ours is not None and theirs is not None and theirs > ours:
        raise ValueError(
            f"{folder} holds a state of hasten's and a newer one of accelerate's. Remove {STATE_FOLDER} to load "
            "accelerate's, or the random_states files to load hasten's."
        )
    return AcceleratesState(folder) if ours is None and theirs is not None else OpenedState(folder)


def _last_change(folder: Path, pattern: str) -> float | None:
    return max((path.stat().st_mtime for path in folder.glob(pattern)), default=None)


class AcceleratesState:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for sharded in [*folder.glob("pytorch_model_fsdp*"), *folder.glob("pytorch_model*/*_states.pt")]:
            raise ValueError(
                f"{sharded} is a state of PyTorch's FSDP or of DeepSpeed, which hasten cannot read. Merge its weights "
                "with that library's tool, and load those into the model before prepare."
            )

    def load_into(self, state: TrainingState) -> int:
        """Gives the place in the window of accumulation. Every file is read and checked before anything changes."""
        with failing_together("load_state"):
            models = [model for model in state.models if model not in state.loaded_by_hooks]
            weights = [self._weights(number, model, state.is_strict) for number, model in enumerate(models)]
            loads: list[tuple[Any, Any]] = []
            loads += zip(state.optimizers, self._numbered("optimizer", len(state.optimizers)), strict=True)
            schedulers = state.others[SCHEDULERS]
            loads += zip(schedulers, self._numbered("scheduler", len(schedulers)), strict=True)
            loads += zip(state.others[REGISTERED], self._registered(len(state.others[REGISTERED])), strict=True)
            if state.stepping.scaler and (self.folder / "scaler.pt").exists():
                loads.append((state.stepping.scaler, self._read("scaler.pt")))
            has_same_processes = len(list(self.folder.glob("random_states_*.pkl"))) == join().size
            own = self._read(f"random_states_{join().rank if has_same_processes else 0}.pkl")

            for model, saved in zip(models, weights, strict=True):
                model.load_state_dict(saved, strict=False)
            for thing, saved in loads:
                thing.load_state_dict(saved)
            if has_same_processes:
                _set_random_states(own)
        if state.others[LOADERS] and any(self.folder.glob("dl_state_dict*.bin")):
            problem = "accelerate's stateful loaders are not restored, so the epoch starts again"
            warnings.warn(f"{problem}. Use skip_first_batches.", stacklevel=3)
        return int(own.get("step", 0))

    def _read(self, name: str) -> Any:
        file = self.folder / name
        if not file.is_file():
            raise ValueError(f"accelerate's state in {self.folder} has no {name}. {_REMEDY}")
        return read_pickle(file)

    def _numbered(self, stem: str, count: int) -> list[Any]:
        return [self._read(f"{stem}{_suffix(number)}.bin") for number in range(count)]

    def _registered(self, count: int) -> list[Any]:
        saved = len(list(self.folder.glob("custom_checkpoint_*.pkl")))
        if saved != count:
            raise ValueError(f"the checkpoint has {saved} {REGISTERED}, and there are {count}. {_REMEDY}")
        return [self._read(f"custom_checkpoint_{number}.pkl") for number in range(count)]

    def _weights(self, number: int, model: nn.Module, is_strict: bool) -> dict[str, Any]:
        file = self.folder / f"model{_suffix(number)}.safetensors"
        pickled = self.folder / f"pytorch_model{_suffix(number)}.bin"
        if not file.is_file() and not pickled.is_file():
            raise ValueError(f"accelerate's state in {self.folder} has no {file.name} or {pickled.name}. {_REMEDY}")
        saved = read_weights(file) if file.is_file() else read_pickle(pickled)
        prefix = "_orig_mod." if "_orig_mod" in model._modules else ""
        saved = {prefix + key.removeprefix("_orig_mod."): value for key, value in saved.items()}
        if problem := find_misfit(model, saved, is_strict):
            raise ValueError(f"{problem}. {_REMEDY}")
        return saved


def read_pickle(file: Path) -> Any:
    try:
        return unpack(file, "cpu")
    except (FileNotFoundError, PermissionError):
        raise
    # An archive that is cut short can make torch seek before its start, which is an OSError.
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        cause = next((line for line in str(error).splitlines() if "WeightsUnpickler" in line), str(error))
        raise ValueError(
            f"{file} is damaged, or cannot be loaded without running code. If you trust a class in it, allow that with "
            f"torch.serialization.add_safe_globals. {cause.strip()}"
        ) from None


def find_misfit(
    model: nn.Module, saved: dict[str, Any], is_strict: bool, may_be_absent: Container[str] = ()
) -> str | None:
    """The first way in which the weights do not fit the model. A tied one may be there under any of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    present = parameters | dict(model.named_buffers(remove_duplicate=False))
    for name, tensor in saved.items():
        if name in present and tensor.shape != present[name].shape:
            return f"{name} is of shape {list(tensor.shape)} in the checkpoint, and {list(present[name].shape)} now"
        if is_strict and name not in present and torch.is_tensor(tensor) and not name.endswith("_extra_state"):
            return f"{name} is in the checkpoint, and absent in the model"
    found = {id(present[name]) for name in saved if name in present}
    for name, parameter in parameters.items() if is_strict else []:
        if id(parameter) not in found and name not in may_be_absent:
            return f"{name} is absent in the checkpoint"
    return None


def _suffix(number: int) -> str:
    return f"_{number}" if number else ""


def _set_random_states(own: dict[str, Any]) -> None:
    random.setstate(own["random_state"])
    if numpy:
        numpy.random.set_state(own["numpy_random_seed"])
    torch.set_rng_state(own["torch_manual_seed"])
    device = torch.device(join().device)
    of_device = own.get(f"torch_{device.type}_manual_seed")
    if of_device is not None:
        # It may have saved the state of every card.
        of_device = of_device[device.index or 0] if isinstance(of_device, list) else of_device
        torch.get_device_module(device).set_rng_state(of_device, device)
