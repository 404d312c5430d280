"""`Accelerator`: accelerate's interface, each call of which goes to the file that has that job."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from . import numbered_checkpoints, operations
from ._engine import native, refuse_given
from .blocks import find_blocks
from .checkpointing import LOADERS, SCHEDULERS, OpenedState, TrainingState
from .clipping import Parameters, clip_each_value, clip_norm
from .data_loader import PreparedLoader, Reading, prepare_loader, skip_first_batches
from .forwards import MixedPrecision, Recomputed
from .memory import release_memory
from .model import PreparedModel, prepared
from .nested import leaves, map_tensors
from .optimizer import PreparedOptimizer, PreparedScheduler, Stepping
from .options import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    ProjectConfiguration,
)
from .state import PartialState
from .tracking import EngineTracker, GeneralTracker, check_trackers
from .weight_files import save_file, save_weights, to_bytes

PathLike = str | os.PathLike[str]
Handler = TypeVar("Handler")
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Accelerator(PartialState):
    """Makes a training loop run on any device and any number of processes. docs/python.md lists the differences."""

    #: Scripts ask `accelerator.state` for these, to learn that they need no special case.
    deepspeed_plugin = fsdp_plugin = None

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool = False,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: None = None,
        fsdp_plugin: None = None,
        torch_tp_plugin: None = None,
        megatron_lm_plugin: None = None,
        rng_types: Sequence[str] | None = None,
        log_with: str | GeneralTracker | Sequence[str | GeneralTracker] | None = None,
        project_dir: PathLike | None = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[Any] | None = None,
        dynamo_backend: str | None = None,
        dynamo_plugin: None = None,
        deepspeed_plugins: None = None,
        parallelism_config: None = None,
    ) -> None:
        refuse_given(
            "Choose sharding in the launch config, as with `hasten launch --use_fsdp`.",
            deepspeed_plugin=deepspeed_plugin,
            deepspeed_plugins=deepspeed_plugins,
            fsdp_plugin=fsdp_plugin,
            torch_tp_plugin=torch_tp_plugin,
            megatron_lm_plugin=megatron_lm_plugin,
            parallelism_config=parallelism_config,
        )
        compiles = str(dynamo_backend).lower() not in ("no", "none")
        refuse_given("Call torch.compile yourself.", dynamo_backend=compiles, dynamo_plugin=dynamo_plugin)
        shares_more = any(kind != "generator" for kind in rng_types or [])
        refuse_given("Processes share only their samplers' generators. Use set_seed.", rng_types=shares_more)
        handlers = list(kwargs_handlers or [])
        meeting = _take(handlers, InitProcessGroupKwargs)
        self._replication = _take(handlers, DistributedDataParallelKwargs)
        self._autocast = _take(handlers, AutocastKwargs)
        if handlers:
            raise NotImplementedError(f"hasten does not support this one of `kwargs_handlers`: {handlers[0]!r}")

        self._accumulation = _accumulation(gradient_accumulation_steps, gradient_accumulation_plugin)
        self.dataloader_config = replace(dataloader_config or DataLoaderConfiguration())
        self.dataloader_config.split_batches |= split_batches
        self.project_configuration = project = project_config or ProjectConfiguration()
        project.project_dir = project.project_dir or project_dir
        project.logging_dir = project.logging_dir or project.project_dir
        self.log_with = check_trackers(log_with, project.logging_dir)
        self.trackers: list[GeneralTracker] = []
        self.device_placement = device_placement
        self.step_scheduler_with_optimizer = step_scheduler_with_optimizer

        super().__init__(cpu, meeting.timeout)
        precision = self._process.choose_precision(mixed_precision)
        self.mixed_precision = precision if precision in _HALVES else "no"
        self.scaler = native.Scaler() if precision == "fp16" else None
        self.step = 0
        self._stepping = Stepping(self.mark_step, self.scaler)
        self._readings: list[Reading] = []
        self._models: list[nn.Module] = []
        self._optimizers: list[PreparedOptimizer] = []
        self._schedulers: list[PreparedScheduler] = []
        self._loaders: list[PreparedLoader] = []
        self._registered: list[Any] = []

    @property
    def state(self) -> PartialState:
        return self

    @property
    def project_dir(self) -> PathLike | None:
        return self.project_configuration.project_dir

    @property
    def logging_dir(self) -> PathLike | None:
        return self.project_configuration.logging_dir

    @property
    def save_iteration(self) -> int:
        return self.project_configuration.iteration

    @property
    def split_batches(self) -> bool:
        return self.dataloader_config.split_batches

    @property
    def even_batches(self) -> bool:
        return self.dataloader_config.even_batches

    @even_batches.setter
    def even_batches(self, value: bool) -> None:
        self.dataloader_config.even_batches = value

    @property
    def sync_gradients(self) -> bool:
        """Whether this micro-batch ends an update."""
        return self._stepping.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self._stepping.sync_gradients = value

    @property
    def gradient_accumulation_steps(self) -> int:
        return self._accumulation.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, value: int) -> None:
        self._accumulation = replace(self._accumulation, num_steps=_check_steps(value))

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return any(optimizer.step_was_skipped for optimizer in self._optimizers)

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Gives each model, optimizer, data loader and scheduler back ready for this job, and the rest as it is."""
        placements = [None] * len(args) if device_placement is None else device_placement
        if len(placements) != len(args):
            raise ValueError(f"device_placement has {len(placements)} entries, and needs one for each of {len(args)}")
        results = tuple(map(self._prepare_one, args, placements))
        return results[0] if len(results) == 1 else results

    def _prepare_one(self, thing: Any, places: bool | None) -> Any:
        if isinstance(thing, nn.Module):
            return self.prepare_model(thing, places)
        if isinstance(thing, DataLoader):
            return self.prepare_data_loader(thing, places)
        if isinstance(thing, torch.optim.Optimizer):
            return self.prepare_optimizer(thing, places)
        return self.prepare_scheduler(thing) if isinstance(thing, torch.optim.lr_scheduler.LRScheduler) else thing

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Gives the same module back. With `evaluation_mode` it is only placed and given the precision."""
        places = self._places(device_placement) and not hasattr(model, "hf_device_map")
        if evaluation_mode and places:
            model.to(self.device)
        elif not evaluation_mode:
            self._hand_to_engine(model, places)
        if self.mixed_precision in _HALVES and not isinstance(model.forward, MixedPrecision):
            dtype = _HALVES[self.mixed_precision]
            model.forward = MixedPrecision(model.forward, self.device.type, dtype, **vars(self._autocast))
        if model not in self._models:
            self._models.append(model)
        return model

    def _hand_to_engine(self, module: nn.Module, places: bool) -> None:
        model = prepared(module)
        if model is None:
            model = PreparedModel(module, places, self._replication.broadcast_buffers)
        else:
            model.follow_changes(module, places)
        for block in find_blocks(module) if self._process.activation_checkpointing else []:
            if not isinstance(block.forward, Recomputed):
                block.forward = Recomputed(block.forward)
        if model not in self._stepping.models:
            self._stepping.models.append(model)
        for optimizer in self._optimizers:
            optimizer.attach(model)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        """Its state always goes where its parameters are."""
        if not isinstance(optimizer, PreparedOptimizer):
            optimizer = PreparedOptimizer(optimizer, self._stepping)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if not isinstance(scheduler, PreparedScheduler):
            steps = 1 if self.split_batches else self.num_processes
            follows = self.step_scheduler_with_optimizer
            scheduler = PreparedScheduler(scheduler, self._stepping, self._optimizers, steps if follows else None)
            self._schedulers.append(scheduler)
        return scheduler

    def prepare_data_loader(
        self, data_loader: DataLoader, device_placement: bool | None = None, slice_fn_for_dispatch: None = None
    ) -> PreparedLoader:
        refuse_given("Put rows first in each tensor.", slice_fn_for_dispatch=slice_fn_for_dispatch)
        if not isinstance(data_loader, PreparedLoader):
            config = replace(self.dataloader_config)
            data_loader = prepare_loader(data_loader, self.process_index, self.num_processes, config)
            data_loader.device = self.device if self._places(device_placement) else None
            data_loader.readings = self._readings
            self._loaders.append(data_loader)
        return data_loader

    def _places(self, asked: bool | None) -> bool:
        return self.device_placement if asked is None else asked

    def skip_first_batches(self, dataloader: DataLoader, num_batches: int = 0) -> PreparedLoader:
        return skip_first_batches(dataloader, num_batches)

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        """`prepare` wraps no module, so this can only take off mixed precision or `torch.compile`."""
        inner = model._modules.get("_orig_mod", model)
        for module in [] if keep_fp32_wrapper else [model, inner]:
            if isinstance(module.forward, MixedPrecision):
                module.forward = module.forward.__wrapped__
        return model if keep_torch_compile else inner

    def free_memory(self, *objects: Any) -> list[None]:
        """Forgets all that was prepared."""
        for things in (self._models, self._stepping.models, self._optimizers, self._schedulers, self._loaders):
            things.clear()
        self.step = 0
        return release_memory(*objects)

    clear = free_memory

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Around a micro-batch. Optimizers and schedulers act on every Kth, and on a loader's last."""
        is_last = self._accumulation.sync_with_dataloader and bool(self._readings) and self._readings[-1].is_at_end
        self.step = 0 if is_last else self.step + 1
        self.sync_gradients = self.step % self.gradient_accumulation_steps == 0
        with contextlib.ExitStack() as contexts:
            for model in [] if self.sync_gradients or self._accumulation.sync_each_batch else models:
                contexts.enter_context(self.no_sync(model))
            yield

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Backward passes in the block keep their gradients to this process, unless gradients are sharded."""
        found = prepared(model)
        if found is None:
            yield
            return
        before, found.synchronizes = found.synchronizes, False
        try:
            yield
        finally:
            found.synchronizes = before

    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> contextlib.AbstractContextManager[Any]:
        """A prepared model's forward pass is already under it."""
        if self.mixed_precision not in _HALVES:
            return contextlib.nullcontext()
        options = vars(autocast_handler or self._autocast)
        context: contextlib.AbstractContextManager[Any]
        context = torch.autocast(self.device.type, _HALVES[self.mixed_precision], **options)
        return context

    def backward(self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None, **kwargs: Any) -> None:
        """Adds the gradient of `loss` over the accumulation count. Other keywords are `Tensor.backward`'s.

        With `weight`, the number of tokens or examples that `loss` is the mean of, the update's gradient is instead
        that of the mean over all of them, in every micro-batch and on every process.
        """
        count = None if weight is None else self._stepping.weigh(float(weight), self._optimizers)
        factor = 1 / self.gradient_accumulation_steps if count is None else count
        if self.scaler:
            for optimizer in self._optimizers:
                optimizer.expect_scaled_gradients()
            factor *= self.scaler.begin_backward()
            self._stepping.has_scaled = True
        with contextlib.ExitStack() as contexts:
            for model in self._stepping.models:
                contexts.enter_context(model.backward(count))
            try:
                (loss if factor == 1 else loss * factor).backward(**kwargs)
            except BaseException:
                # A failed pass stays in autograd's queue until the next. It holds memory, and can crash the exit.
                torch.zeros((), device="cpu", requires_grad=True).backward()
                raise
        self.mark_step()

    def unscale_gradients(self, optimizer: Any = None) -> None:
        chosen = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        for each in self._optimizers:
            if optimizer is None or each in chosen or each.optimizer in chosen:
                each.unscale()

    def clip_grad_norm_(self, parameters: Parameters, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Gives the norm of the whole gradient before clipping, however it is sharded or scaled."""
        return clip_norm(self._stepping.models, self._unscaled(parameters), max_norm, float(norm_type))

    def clip_grad_value_(self, parameters: Parameters, clip_value: float) -> None:
        clip_each_value(self._stepping.models, self._unscaled(parameters), clip_value)

    def _unscaled(self, parameters: Parameters) -> list[torch.Tensor]:
        """Other optimizers may still have a backward pass to come."""
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        for optimizer in self._optimizers if self.scaler else []:
            if optimizer.updates_any(listed):
                optimizer.unscale()
        return listed

    def gather(self, tensor: Any) -> Any:
        return operations.gather(tensor)

    def gather_object(self, object: Any) -> Any:
        return operations.gather_object(object)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Inside the loop over a prepared loader, gathers without the examples that only filled its last round."""
        trim = self._readings[-1].without_filling if self._readings else lambda rows: rows
        found = list(leaves(input_data))
        if use_gather_object or not found or not all(map(torch.is_tensor, found)):
            return trim(operations.gather_object(input_data))
        return map_tensors(trim, operations.gather(input_data))

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return operations.reduce(tensor, reduction, scale)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
        return operations.pad_across_processes(tensor, dim, pad_index, pad_first)

    def set_trigger(self) -> None:
        self._process.set_trigger()

    def check_trigger(self) -> bool:
        """Whether any process has set the trigger since the last check."""
        return self._process.check_trigger()

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Whole tensors. With full sharding every process must call it, and the blocks' are on the CPU."""
        return self.unwrap_model(model, keep_torch_compile=not unwrap).state_dict()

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
        for name, tensor in state.items():
            if not torch.is_tensor(tensor) or tensor.is_meta:
                raise ValueError(f"save_model cannot write {name}, which is offloaded, empty or no tensor")
        if self.is_main_process:
            save_weights(state, Path(save_directory), largest, safe_serialization)

    def register_for_checkpointing(self, *objects: Any) -> None:
        for each in objects:
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise ValueError(f"a {type(each).__name__} cannot be saved: it needs state_dict and load_state_dict")
        self._registered += objects

    def save_state(self, output_dir: PathLike | None = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        """Saves all that was prepared and registered, whole or not at all. With sharding every process must call it."""
        refuse_given("There is one format.", **{"safe_serialization=False": not safe_serialization}, **kwargs)
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            output_dir = numbered_checkpoints.next_folder(project)
        if output_dir is None:
            raise ValueError("save_state needs an output_dir, or automatic_checkpoint_naming in the project_config")
        if self.step % self.gradient_accumulation_steps:
            problem = "a state holds no gradients, so one saved within an update resumes without its micro-batches"
            warnings.warn(f"{problem}. Save when sync_gradients is true.", stacklevel=2)
        self._training_state().save(Path(output_dir), self.step)
        if project.automatic_checkpoint_naming:
            numbered_checkpoints.remove_old(project)
        project.iteration += 1
        return Path(output_dir)

    def load_state(self, input_dir: PathLike | None = None, load_kwargs: None = None, **kwargs: Any) -> None:
        """Checks a saved state and restores it, on any number of processes and with any sharding."""
        refuse_given("A state is loaded whole, onto this process's device.", load_kwargs=load_kwargs, **kwargs)
        if input_dir is not None:
            saved = OpenedState(Path(input_dir))
        elif self.project_configuration.automatic_checkpoint_naming:
            saved = numbered_checkpoints.open_newest(self.project_configuration)
        else:
            raise ValueError("load_state needs an input_dir, or automatic_checkpoint_naming in the project_config")
        self.step = self._training_state().load(saved)
        numbered_checkpoints.follow_all(self.project_configuration)

    def _training_state(self) -> TrainingState:
        others: dict[str, list[Any]]
        others = {SCHEDULERS: self._schedulers, LOADERS: self._loaders, "registered objects": self._registered}
        return TrainingState(self._models, self._optimizers, others, self._stepping)

    def init_trackers(
        self, project_name: str, config: Mapping[str, Any] | None = None, init_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Built-in trackers write to `logging_dir/project_name`."""
        folder = Path(self.logging_dir or "", project_name)
        trackers = [EngineTracker(each, folder) if isinstance(each, str) else each for each in self.log_with]
        is_asked = any((init_kwargs or {}).get(tracker.name) for tracker in trackers)
        refuse_given("The built-in trackers have no options, and you make your own.", init_kwargs=is_asked)
        self.trackers = [tracker for tracker in trackers if self.is_main_process or not tracker.main_process_only]
        for tracker in self.trackers:
            tracker.start()
            if config is not None:
                tracker.store_init_configuration(config)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """On other processes than the main one, it is one that does nothing."""
        for tracker in self.trackers:
            if tracker.name == name:
                refuse_given("This tracker wraps nothing.", unwrap=unwrap and not hasattr(tracker, "tracker"))
                return tracker.tracker if unwrap and hasattr(tracker, "tracker") else tracker
        if self.is_main_process and self.trackers:
            raise ValueError(f"there is no tracker `{name}`, only {', '.join(it.name for it in self.trackers)}")
        return GeneralTracker()

    def log(
        self, values: Mapping[str, Any], step: int | None = None, log_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        for tracker in self.trackers:
            tracker.log(values, step=step, **(log_kwargs or {}).get(tracker.name, {}))

    def end_training(self) -> None:
        """Finishes the trackers."""
        for tracker in self.trackers:
            tracker.finish()


def _take(handlers: list[Any], kind: type[Handler]) -> Handler:
    """Removes the first of this kind, or else makes one with the defaults."""
    for at, handler in enumerate(handlers):
        if isinstance(handler, kind):
            del handlers[at]
            return handler
    return kind()


def _accumulation(steps: int, plugin: GradientAccumulationPlugin | None) -> GradientAccumulationPlugin:
    if plugin and steps != 1:
        raise ValueError("pass gradient_accumulation_steps or gradient_accumulation_plugin, and not both")
    launched = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
    if launched not in ("", "auto"):
        steps = _check_steps(int(launched) if launched.isdecimal() else launched)
    plugin = plugin or GradientAccumulationPlugin(steps)
    return replace(plugin, num_steps=_check_steps(plugin.num_steps))


def _check_steps(steps: object) -> int:
    if not isinstance(steps, int) or steps < 1:
        raise ValueError(f"gradient_accumulation_steps is {steps!r}, and must be a whole number above 0")
    return steps
