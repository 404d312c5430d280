"""`Accelerator`: accelerate's interface, each call of which goes to the file that has that job."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.utils.data import DataLoader

from . import compat, deepspeed_config, main_alone, operations
from ._engine import join, refuse_given
from .blocks import find_blocks
from .data_loader import PreparedLoader, prepare_loader, skip_first_batches
from .deepspeed_config import DummyOptim, DummyScheduler
from .forwards import MixedPrecision, Recomputed
from .gradient_state import GradientState
from .memory import release_memory
from .model import PreparedModel, prepared
from .nested import leaves, map_tensors
from .optimizer import PreparedOptimizer, PreparedScheduler, Stepping
from .options import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    ProfileKwargs,
    ProjectConfiguration,
    TorchDynamoPlugin,
    copy_as,
    is_kind,
    plain,
    take_handler,
)
from .profiling import profiling
from .saving import PathLike, SavingMethods
from .scaler import GradScaler
from .state import AcceleratorState
from .strategy import Strategy
from .tracking import GeneralTracker, TrackingMethods, check_trackers
from .uneven_inputs import shadowing
from .unwrapping import extract_model_from_parallel

Parameters: TypeAlias = torch.Tensor | Iterable[torch.Tensor]
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Accelerator(SavingMethods, TrackingMethods):
    """Makes a training loop run on any device and any number of processes. docs/python.md lists the differences."""

    #: Libraries ask for these, to learn that they need no special case.
    torch_device_mesh = fp8_backend = None

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool = False,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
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
        dynamo_plugin: TorchDynamoPlugin | None = None,
        deepspeed_plugins: None = None,
        parallelism_config: Any = None,
    ) -> None:
        refuse_given("Pass one deepspeed_plugin.", deepspeed_plugins=deepspeed_plugins)
        refuse_given("Shard with fsdp_plugin.", torch_tp_plugin=torch_tp_plugin, megatron_lm_plugin=megatron_lm_plugin)
        shares_more = any(kind != "generator" for kind in rng_types or [])
        refuse_given("Processes share only their samplers' generators. Use set_seed.", rng_types=shares_more)
        if dynamo_backend is not None and dynamo_plugin is not None:
            raise ValueError("pass dynamo_backend or dynamo_plugin, and not both")
        dynamo_plugin = copy_as(TorchDynamoPlugin, dynamo_plugin or TorchDynamoPlugin(dynamo_backend), "dynamo_plugin")
        handlers = list(kwargs_handlers or [])
        self.init_handler = take_handler(handlers, InitProcessGroupKwargs)
        self.ddp_handler = take_handler(handlers, DistributedDataParallelKwargs)
        self.autocast_handler = take_handler(handlers, AutocastKwargs)
        self.scaler_handler = take_handler(handlers, GradScalerKwargs)
        self.profile_handler = take_handler(handlers, ProfileKwargs)
        if handlers:
            raise NotImplementedError(f"hasten does not support this one of `kwargs_handlers`: {handlers[0]!r}")
        init_method = self.init_handler.init_method
        refuse_given("Processes meet as the launcher says.", init_method=init_method not in (None, "env://"))

        self.dataloader_config = copy_as(DataLoaderConfiguration, dataloader_config, "dataloader_config")
        self.dataloader_config.split_batches |= split_batches
        self.project_configuration = project = project_config or ProjectConfiguration()
        refuse_given("All machines must see one folder.", save_on_each_node=project.save_on_each_node)
        project.project_dir = project.project_dir or project_dir
        project.logging_dir = project.logging_dir or project.project_dir
        self.log_with = check_trackers(log_with, project.logging_dir)
        self.trackers = []
        self.device_placement = device_placement
        self.step_scheduler_with_optimizer = step_scheduler_with_optimizer

        timeout = self.init_handler.timeout
        join(cpu, None if timeout is None else timeout.total_seconds())
        self._strategy = Strategy(fsdp_plugin, deepspeed_plugin, parallelism_config)
        super().__init__(backend=self.init_handler.backend)
        if mixed_precision is None and compat.is_installed():
            # accelerate's accelerators have one state between them.
            mixed_precision = AcceleratorState._shared_state.get("mixed_precision")
        self.mixed_precision = self._strategy.choose_precision(plain(mixed_precision))
        self.state = AcceleratorState._create(
            mixed_precision=self.mixed_precision,
            fsdp_plugin=self._strategy.fsdp_plugin,
            deepspeed_plugin=self._strategy.deepspeed_plugin,
            dynamo_plugin=dynamo_plugin,
            parallelism_config=parallelism_config,
        )
        #: A script may turn it off before `prepare`, and then runs without autocast.
        self.native_amp = self.mixed_precision in _HALVES
        scaling = vars(self.scaler_handler).copy()
        is_scaled = scaling.pop("enabled") and self.mixed_precision == "fp16"
        self.scaler = GradScaler(**scaling) if is_scaled else None
        self.step = 0
        self._stepping = Stepping(self.state.mark_step, self.scaler)
        of_config = self._strategy.config.accumulation_steps
        accumulation = _accumulation(gradient_accumulation_steps, gradient_accumulation_plugin, of_config)
        self.gradient_state = GradientState(accumulation, self._stepping)
        self._models = []
        self._optimizers = []
        self._schedulers = []
        self._dataloaders = []
        self._custom_objects = []
        self._init_hooks()

    @property
    def fsdp_plugin(self) -> Any:
        return self.state.fsdp_plugin

    @property
    def deepspeed_plugin(self) -> Any:
        return self.state.deepspeed_plugin

    @property
    def parallelism_config(self) -> Any:
        return self.state.parallelism_config

    @property
    def is_fsdp2(self) -> bool:
        return self.state.is_fsdp2

    @property
    def multi_device(self) -> bool:
        return self.use_distributed and self.device.type != "cpu"

    @property
    def dispatch_batches(self) -> bool | None:
        return self.dataloader_config.dispatch_batches

    @property
    def use_seedable_sampler(self) -> bool:
        return self.dataloader_config.use_seedable_sampler

    @property
    def use_stateful_dataloader(self) -> bool:
        return self.dataloader_config.use_stateful_dataloader

    @property
    def non_blocking(self) -> bool:
        return self.dataloader_config.non_blocking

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
        return self.gradient_state.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, value: int) -> None:
        self.gradient_state.plugin.num_steps = _check_steps(value)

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
        if isinstance(thing, torch.optim.Optimizer) or is_kind(thing, DummyOptim):
            return self.prepare_optimizer(thing, places)
        if isinstance(thing, torch.optim.lr_scheduler.LRScheduler) or is_kind(thing, DummyScheduler):
            return self.prepare_scheduler(thing)
        return thing

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Gives the same module back. With `evaluation_mode` it is only placed and given the precision."""
        places = self._places(device_placement) and not hasattr(model, "hf_device_map")
        if evaluation_mode and places:
            model.to(self.device)
        elif not evaluation_mode:
            self._hand_to_engine(model, places)
        if self.native_amp and not isinstance(model.forward, MixedPrecision):
            dtype = _HALVES[self.mixed_precision]
            model.forward = MixedPrecision(model.forward, self.device.type, dtype, **vars(self.autocast_handler))
        _compile(model, self.state.dynamo_plugin)
        if model not in self._models:
            self._models.append(model)
        return model

    def _hand_to_engine(self, module: nn.Module, places: bool) -> None:
        self._strategy.apply()
        model = prepared(module)
        if model is None:
            precision = self.mixed_precision if self.native_amp and self.autocast_handler.enabled else None
            handler = self.ddp_handler
            model = PreparedModel(module, places, handler.broadcast_buffers, precision, handler.compression)
        else:
            model.follow_changes(module, places)
        for block in find_blocks(module) if self._process.activation_checkpointing else []:
            if not isinstance(block.forward, Recomputed):
                block.forward = Recomputed(block.forward)
        if model not in self._stepping.models:
            self._stepping.models.append(model)
            self._helper = main_alone.register(self) if model.is_sharded else self._helper
        for optimizer in self._optimizers:
            optimizer.attach(model)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Its state always goes where its parameters are."""
        config = self._strategy.config
        if is_kind(optimizer, DummyOptim):
            # Its scheduler finds it there.
            optimizer.built = deepspeed_config.build_optimizer(config, optimizer)
            optimizer = optimizer.built
        elif config.optimizer and optimizer not in self._optimizers:
            warnings.warn("the script's optimizer replaces the DeepSpeed config's. Pass a DummyOptim.", stacklevel=2)
        if not isinstance(optimizer, PreparedOptimizer):
            optimizer = PreparedOptimizer(optimizer, self._stepping)
        optimizer.max_grad_norm = self._strategy.max_grad_norm
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if isinstance(scheduler, PreparedScheduler):
            return scheduler
        steps = 1 if self.split_batches else self.num_processes
        if is_kind(scheduler, DummyScheduler):
            scheduler = deepspeed_config.build_scheduler(self._strategy.config, scheduler)
            steps = 1
        elif self._strategy.config.has_scheduler:
            warnings.warn(
                "the script's scheduler replaces the DeepSpeed config's. Pass a DummyScheduler.", stacklevel=2
            )
        follows = self.step_scheduler_with_optimizer
        scheduler = PreparedScheduler(scheduler, self._stepping, self._optimizers, steps if follows else None)
        self._schedulers.append(scheduler)
        return scheduler

    def prepare_data_loader(
        self, data_loader: DataLoader, device_placement: bool | None = None, slice_fn_for_dispatch: None = None
    ) -> PreparedLoader:
        refuse_given("Put rows first in each tensor.", slice_fn_for_dispatch=slice_fn_for_dispatch)
        if not isinstance(data_loader, PreparedLoader):
            config = copy_as(DataLoaderConfiguration, self.dataloader_config, "dataloader_config")
            data_loader = prepare_loader(data_loader, self.process_index, self.num_processes, config)
            data_loader.device = self.device if self._places(device_placement) else None
            self._dataloaders.append(data_loader)
        return data_loader

    def _places(self, asked: bool | None) -> bool:
        return self.device_placement if asked is None else asked

    def skip_first_batches(self, dataloader: DataLoader, num_batches: int = 0) -> PreparedLoader:
        return skip_first_batches(dataloader, num_batches)

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        """`prepare` wraps no module, so this can only take off mixed precision, or the script's own wrappers."""
        return extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    def free_memory(self, *objects: Any) -> list[None]:
        """Forgets all that was prepared."""
        for things in (self._models, self._stepping.models, self._optimizers, self._schedulers, self._dataloaders):
            things.clear()
        self.step = 0
        return release_memory(*objects)

    clear = free_memory

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Around a micro-batch. Optimizers and schedulers act on every Kth, and on a loader's last."""
        is_last = self.gradient_state.sync_with_dataloader and self.gradient_state.end_of_dataloader
        self.step = 0 if is_last else self.step + 1
        self.sync_gradients = self.step % self.gradient_accumulation_steps == 0
        with contextlib.ExitStack() as contexts:
            for model in [] if self.sync_gradients or self.gradient_state.plugin.sync_each_batch else models:
                contexts.enter_context(self.no_sync(model))
            yield

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Backward passes in the block keep their gradients to this process, unless gradients are sharded."""
        found = prepared(model)
        with found.no_sync() if found else contextlib.nullcontext():
            yield

    @staticmethod
    @contextlib.contextmanager
    def trigger_sync_in_backward(model: nn.Module) -> Iterator[None]:
        """Backward passes in the block send their gradients, even inside `no_sync`."""
        found = prepared(model)
        if found is None:
            yield
            return
        before, found.synchronizes = found.synchronizes, True
        try:
            yield
        finally:
            found.synchronizes = before

    @contextlib.contextmanager
    def join_uneven_inputs(self, joinables: Sequence[Any], even_batches: bool | None = None) -> Iterator[None]:
        """In the block, processes may make different numbers of updates. `even_batches` holds for prepared loaders."""
        dealers = {loader.source.dealer: loader.source.dealer.evens for loader in self._dataloaders}
        for dealer in [] if even_batches is None else dealers:
            dealer.evens = bool(even_batches)
        try:
            followers = [*self._optimizers, *self._schedulers]
            with shadowing(joinables, followers) if self.use_distributed else contextlib.nullcontext():
                yield
        finally:
            for dealer, evens in dealers.items():
                dealer.evens = evens

    def profile(self, profile_handler: ProfileKwargs | None = None) -> contextlib.AbstractContextManager[Any]:
        return profiling(copy_as(ProfileKwargs, profile_handler or self.profile_handler, "profile_handler"))

    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> contextlib.AbstractContextManager[Any]:
        """A prepared model's forward pass is already under it."""
        if not self.native_amp:
            return contextlib.nullcontext()
        options = vars(autocast_handler or self.autocast_handler)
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
        self.state.mark_step()

    def unscale_gradients(self, optimizer: Any = None) -> None:
        chosen = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        for each in self._optimizers:
            if optimizer is None or each in chosen or each.optimizer in chosen:
                each.unscale()

    def clip_grad_norm_(self, parameters: Parameters, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Gives the norm of the whole gradient before clipping, however it is sharded or scaled."""
        return nn.utils.clip_grad_norm_(self._unscaled(parameters), max_norm, norm_type)

    def clip_grad_value_(self, parameters: Parameters, clip_value: float) -> None:
        if with_gradients := [it for it in self._unscaled(parameters) if it.grad is not None]:
            nn.utils.clip_grad_value_(with_gradients, clip_value)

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
        progress = self.gradient_state.progress
        trim = progress.without_filling if progress else lambda rows: rows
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


def _compile(model: nn.Module, plugin: TorchDynamoPlugin) -> None:
    """In place, so that `prepare` still gives the same module back."""
    if plugin.backend == "no" or "_orig_mod" in model._modules:
        return
    blocks = find_blocks(model) if plugin.use_regional_compilation else []
    for module in blocks or [model]:
        if module._compiled_call_impl is None:
            module.compile(**plugin.to_kwargs())


def _accumulation(steps: int, plugin: Any, of_config: int | None) -> GradientAccumulationPlugin:
    """The launcher's count, or a DeepSpeed config's, comes before the argument and after the plugin."""
    if plugin and steps != 1:
        raise ValueError("pass gradient_accumulation_steps or gradient_accumulation_plugin, and not both")
    launched = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
    if of_config is None and launched not in ("", "auto"):
        of_config = _check_steps(int(launched) if launched.isdecimal() else launched)
    if of_config is not None and steps not in (1, of_config):
        warnings.warn(f"gradient_accumulation_steps is {of_config}, as the config says, and not {steps}", stacklevel=3)
    plugin = plugin or GradientAccumulationPlugin(of_config or steps)
    plugin = copy_as(GradientAccumulationPlugin, plugin, "gradient_accumulation_plugin")
    return replace(plugin, num_steps=_check_steps(1 if plugin.num_steps is None else plugin.num_steps))


def _check_steps(steps: object) -> int:
    if not isinstance(steps, int) or steps < 1:
        raise ValueError(f"gradient_accumulation_steps is {steps!r}, and must be a whole number above 0")
    return steps
