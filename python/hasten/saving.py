"""The part of `Accelerator` that saves and loads."""

import os
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import main_alone, numbered_checkpoints
from ._engine import refuse_given
from .accelerate_states import AcceleratesState, open_state
from .checkpointing import LOADERS, REGISTERED, SCHEDULERS, TrainingState
from .data_loader import PreparedLoader
from .operations import failing_together, from_one
from .optimizer import PreparedOptimizer, PreparedScheduler, Stepping
from .options import ProjectConfiguration
from .state import PartialState
from .unwrapping import extract_model_from_parallel
from .weight_files import save_file, save_weights, to_bytes

PathLike = str | os.PathLike[str]


class SavingMethods(PartialState):
    project_configuration: ProjectConfiguration
    gradient_accumulation_steps: Any
    step: int
    _stepping: Stepping
    #: Its number in `main_alone`, once it has sharded a model.
    _helper = -1
    _models: list[nn.Module]
    _optimizers: list[PreparedOptimizer]
    _schedulers: list[PreparedScheduler]
    _dataloaders: list[PreparedLoader]
    _custom_objects: list[Any]

    def _init_hooks(self) -> None:
        # A handle needs a dict that it can refer to weakly.
        self._save_hooks: OrderedDict[int, Callable[..., None]] = OrderedDict()
        self._load_hooks: OrderedDict[int, Callable[..., None]] = OrderedDict()

    @property
    def project_dir(self) -> PathLike | None:
        return self.project_configuration.project_dir

    @property
    def save_iteration(self) -> int:
        return self.project_configuration.iteration

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Whole tensors. With full sharding every process must call it, and the blocks' are on the CPU."""
        return (extract_model_from_parallel(model, keep_torch_compile=False) if unwrap else model).state_dict()

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Writes it on the main process only."""
        if self.is_main_process and hasattr(f, "write") and not safe_serialization:
            torch.save(obj, f)
        elif self.is_main_process:
            save_file(obj, Path(f), safe_serialization)

    def save_model(
        self,
        model: nn.Module,
        save_directory: PathLike,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Writes `model.safetensors`, or several files and an index. With full sharding all must call it."""
        largest, state = to_bytes("max_shard_size", max_shard_size), self.get_state_dict(model)
        _fetch_offloaded(model, state)
        for name, tensor in state.items():
            if not torch.is_tensor(tensor) or tensor.is_meta:
                raise ValueError(f"save_model cannot write {name}, which is offloaded, empty or no tensor")
        if self.is_main_process:
            save_weights(state, Path(save_directory), largest, safe_serialization)

    def register_for_checkpointing(self, *objects: Any) -> None:
        for each in objects:
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise ValueError(f"a {type(each).__name__} cannot be saved: it needs state_dict and load_state_dict")
        self._custom_objects += objects

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`save_state` first calls `hook(models, weights, output_dir)`, and omits what it takes from `weights`."""
        handle = RemovableHandle(self._save_hooks)
        self._save_hooks[handle.id] = hook
        return handle

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`load_state` first calls `hook(models, input_dir)`, and skips the models that it takes from the list."""
        handle = RemovableHandle(self._load_hooks)
        self._load_hooks[handle.id] = hook
        return handle

    def save_state(self, output_dir: PathLike | None = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        """Saves all that was prepared and registered, whole or not at all. With sharding every process must call it.

        Without `safe_serialization`, each model also goes to a `pytorch_model.bin`.
        """
        refuse_given("There is one format.", **kwargs)
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            output_dir = numbered_checkpoints.next_folder(project)
        if output_dir is None:
            raise ValueError("save_state needs an output_dir, or automatic_checkpoint_naming in the project_config")
        folder, state = Path(output_dir), self._training_state()
        if state.is_joint:
            state.is_mains_alone = main_alone.ask("save_state", self._helper, "_help_to_save", folder)
        if self._save_hooks or not safe_serialization:
            state.omitted = self._offer_weights(folder, writes_pickles=not safe_serialization)
        self._write_state(folder, state)
        return folder

    def _help_to_save(self, folder: Path) -> None:
        """On a process that has not called `save_state`. It runs no hook, since those expect a caller."""
        state = self._training_state()
        state.is_mains_alone = True
        self._write_state(folder, state)

    def _write_state(self, folder: Path, state: TrainingState) -> None:
        # Hooks often run on the main process only, and a process that only helps may be a micro-batch ahead.
        step = self.step
        if state.is_joint:
            state.omitted, step = from_one("save_state", (state.omitted, step))
        state.save(folder, step, is_within_update=step % self.gradient_accumulation_steps != 0)
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            numbered_checkpoints.remove_old(project)
        project.iteration += 1

    def _offer_weights(self, folder: Path, writes_pickles: bool) -> list[set[str]]:
        """Runs the hooks, and gives for each model the keys that they have taken."""
        folder.mkdir(parents=True, exist_ok=True)
        offered = [model.state_dict() for model in self._models]
        weights = [state.copy() for state in offered]
        for hook in self._save_hooks.values():
            hook(list(self._models), weights, str(folder))
        for number, state in enumerate(weights if writes_pickles and self.is_main_process else []):
            save_file(state, folder / f"pytorch_model{f'_{number}' if number else ''}.bin", is_safetensors=False)
        return _find_omitted(offered, weights)

    def load_state(
        self, input_dir: PathLike | None = None, load_kwargs: None = None, strict: bool = True, **kwargs: Any
    ) -> None:
        """Checks a state of hasten's or accelerate's and restores it, on any number of processes and with any sharding.

        Without `strict`, weights that a hook left out of it keep their values.
        """
        # It only says where an optimizer's state waits until that goes to its parameters.
        if kwargs.pop("map_location", None) not in (None, "cpu", "on_device"):
            raise TypeError("map_location must be None, 'cpu' or 'on_device'")
        refuse_given("A state is loaded whole, and runs no code.", load_kwargs=load_kwargs or None, **kwargs)
        if input_dir is not None:
            saved = open_state(Path(input_dir).expanduser())
        elif self.project_configuration.automatic_checkpoint_naming:
            saved = numbered_checkpoints.open_newest(self.project_configuration)
        else:
            raise ValueError("load_state needs an input_dir, or automatic_checkpoint_naming in the project_config")
        state, models = self._training_state(), list(self._models)
        with failing_together("load_state"):
            for hook in self._load_hooks.values():
                hook(models, str(saved.folder))
        state.loaded_by_hooks = [model for model in self._models if model not in models]
        state.is_strict = strict
        self.step = saved.load_into(state) if isinstance(saved, AcceleratesState) else state.load(saved)
        numbered_checkpoints.follow_all(self.project_configuration)

    def _training_state(self) -> TrainingState:
        others: dict[str, list[Any]]
        others = {SCHEDULERS: self._schedulers, LOADERS: self._dataloaders, REGISTERED: self._custom_objects}
        return TrainingState(self._models, self._optimizers, others, self._stepping)


def _find_omitted(offered: list[dict[str, Any]], kept: list[dict[str, Any]]) -> list[set[str]]:
    known = {id(value) for state in offered for value in state.values()}
    for state in kept:
        for key, value in state.items():
            if id(value) not in known:
                raise NotImplementedError(
                    f"a hook has replaced or added the weight {key}, and save_state saves only the models' own. Take "
                    "it out of `weights`, and write it to a file of your own."
                )
    remaining = {id(value) for state in kept for value in state.values()}
    return [{key for key, value in state.items() if id(value) not in remaining} for state in offered]


def _fetch_offloaded(model: nn.Module, state: dict[str, Any]) -> None:
    """Fills in the weights that accelerate's hooks keep on disk or on the host."""
    for prefix, module in model.named_modules():
        stored: Any = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        start = f"{prefix}." if prefix else ""
        for name, tensor in state.items() if stored is not None else []:
            if name.startswith(start) and torch.is_tensor(tensor) and tensor.is_meta:
                state[name] = stored[name.removeprefix(start)]
