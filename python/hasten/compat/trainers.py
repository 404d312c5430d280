"""The few places where transformers and TRL go round accelerate, to DeepSpeed or to PyTorch's FSDP.

Under any sharding, Trainer takes its path for FSDP, which calls only accelerate. A DeepSpeed config's training settings
become Trainer's own.
"""

import functools
import importlib
import inspect
import os
import warnings
from types import ModuleType
from typing import Any

from .. import deepspeed_config, main_alone
from .._engine import join, native
from ..deepspeed_config import DummyOptim, DummyScheduler
from ..state import DistributedType
from .imports import replace_everywhere

#: Every rank's loop comes to these, whereas a script may log or push from one rank.
_EVENTS_OF_ALL_RANKS = {
    *("on_train_begin", "on_epoch_begin", "on_step_begin", "on_substep_end", "on_pre_optimizer_step"),
    *("on_optimizer_step", "on_step_end", "on_evaluate", "on_save", "on_epoch_end", "on_train_end"),
}


def adapt_deepspeed_integration(module: Any) -> None:
    """The config is only read, so DeepSpeed need not be installed, and must not partition a model as it is built."""
    # transformers' class extends this one if DeepSpeed is installed, and its constructor adds just those two things.
    reader = importlib.import_module("accelerate.utils.deepspeed").HfDeepSpeedConfig
    for name, method in inspect.getmembers(reader, inspect.isfunction):
        setattr(module.HfDeepSpeedConfig, name, method)
    module.unset_hf_deepspeed_config()


def adapt_arguments(module: Any) -> None:
    arguments = module.TrainingArguments
    post_init = arguments.__post_init__

    @functools.wraps(post_init)
    def __post_init__(self: Any) -> None:
        # Trainer's default would hide the launcher's `--timeout`.
        if self.ddp_timeout == arguments.ddp_timeout and os.environ.get("HASTEN_TIMEOUT"):
            self.ddp_timeout = float(os.environ["HASTEN_TIMEOUT"])
        post_init(self)
        # Other trainers call DeepSpeed if they see its plugin here.
        self._hasten_deepspeed_plugin, self.deepspeed_plugin = self.deepspeed_plugin, None
        if self.deepspeed:
            # Without DeepSpeed, the plugin has not recognised transformers' class, and has taken defaults.
            self._hasten_deepspeed_plugin = type(self._hasten_deepspeed_plugin)(self.hf_deepspeed_config.config)
        if self.distributed_state is not None and self.distributed_state.num_processes == 1:
            # One process is sharded if it offloads, and Trainer would then look for a group.
            self.distributed_state.distributed_type = DistributedType.NO
        # It would leave the weights of other ranks empty, even those of a model that is never prepared.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"

    arguments.__post_init__ = __post_init__


def adapt_trainer(module: Any) -> None:
    trainer = module.Trainer
    create_accelerator = trainer.create_accelerator_and_postprocess
    create_optimizer = trainer.create_optimizer
    create_scheduler = trainer.create_scheduler
    make_accelerator = module.Accelerator

    @functools.wraps(create_accelerator)
    def create_accelerator_and_postprocess(self: Any) -> None:
        def make_without_deepspeed(**options: Any) -> Any:
            plugin = options.get("deepspeed_plugin") or getattr(self.args, "_hasten_deepspeed_plugin", None)
            accelerator = make_accelerator(**options | {"deepspeed_plugin": plugin})
            accelerator.state.deepspeed_plugin = None
            return accelerator

        module.Accelerator = make_without_deepspeed
        try:
            create_accelerator(self)
        finally:
            module.Accelerator = make_accelerator
        _refuse_conversion(self.args)
        strategy = self.accelerator._strategy
        _take_settings(self.args, strategy.config)
        if strategy.max_grad_norm is not None:
            # For Trainer, a config's "auto" means its own setting.
            strategy.max_grad_norm = self.args.max_grad_norm
        if self.accelerator.num_processes == 1:
            # Trainer refuses it on one process, where there is nothing to divide.
            self.args.fsdp = False
        if len(inspect.signature(self._load_from_checkpoint).parameters) == 1:
            # Under FSDP, Trainer also passes the model, which some subclasses do not expect.
            load = self._load_from_checkpoint
            self._load_from_checkpoint = lambda checkpoint, model=None: load(checkpoint)

    @functools.wraps(create_optimizer)
    def create_configured_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = self.accelerator._strategy.config
        if self.optimizer is None and config.optimizer:
            self.optimizer = _configured_optimizer(self, config)
        return create_optimizer(self, *args, **kwargs)

    @functools.wraps(create_scheduler)
    def create_configured_scheduler(self: Any, num_training_steps: int, optimizer: Any = None) -> Any:
        config = self.accelerator._strategy.config
        if self.lr_scheduler is None and config.has_scheduler:
            warmup_steps = self.args.get_warmup_steps(num_training_steps)
            dummy = DummyScheduler(optimizer or self.optimizer, num_training_steps, warmup_steps)
            self.lr_scheduler = deepspeed_config.build_scheduler(config, dummy)
            self._created_lr_scheduler = True
        return create_scheduler(self, num_training_steps, optimizer)

    trainer.create_accelerator_and_postprocess = create_accelerator_and_postprocess
    trainer.create_optimizer = create_configured_optimizer
    trainer.create_scheduler = create_configured_scheduler
    module.save_fsdp_model = _wait_for_saved_model


def adapt_callbacks(module: Any) -> None:
    """A callback may save on rank 0 alone. The others must help before they wait in a collective of Trainer's own."""
    call_event = module.CallbackHandler.call_event

    @functools.wraps(call_event)
    def call_event_and_meet(self: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        control = call_event(self, event, *args, **kwargs)
        if event in _EVENTS_OF_ALL_RANKS:
            main_alone.meet(f"the end of the callbacks' {event}")
        return control

    module.CallbackHandler.call_event = call_event_and_meet


def _wait_for_saved_model(fsdp_plugin: Any, accelerator: Any, *_: Any, **__: Any) -> None:
    """Trainer has just saved the whole weights. With a second copy, it would refuse to resume without sharding."""
    accelerator.wait_for_everyone()


def _refuse_conversion(arguments: Any) -> None:
    """Or the run would fail only in the evaluation after it."""
    for precision in ("bf16", "fp16"):
        if getattr(arguments, f"{precision}_full_eval") and join().sharding == "full":
            raise ValueError(
                f"{precision}_full_eval converts the weights, and fully sharded ones keep their type. Leave it out: "
                f"with {precision}=True, evaluation computes in {precision} too."
            )


def _take_settings(arguments: Any, config: native.Config) -> None:
    stated = {"gradient_accumulation_steps": config.accumulation_steps, "max_grad_norm": config.max_grad_norm}
    for name, value in stated.items():
        if value is not None and value != getattr(arguments, name):
            warnings.warn(
                f"{name} is {value}, as the DeepSpeed config says, not {getattr(arguments, name)}", stacklevel=2
            )
            setattr(arguments, name, value)
    batch_size = arguments.per_device_train_batch_size
    deepspeed_config.check_batch_sizes(config, batch_size, arguments.gradient_accumulation_steps, arguments.world_size)


def _configured_optimizer(trainer: Any, config: native.Config) -> Any:
    arguments = trainer.args
    options = {"betas": (arguments.adam_beta1, arguments.adam_beta2), "eps": arguments.adam_epsilon}
    parameters = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    dummy = DummyOptim(parameters, arguments.learning_rate, arguments.weight_decay)
    dummy.kwargs = {} if config.optimizer == "SGD" else options
    return deepspeed_config.build_optimizer(config, dummy)


def adapt_trl(module: ModuleType) -> None:
    if hasattr(module, "prepare_fsdp"):
        replace_everywhere([(module.prepare_fsdp, _prepare_frozen)])


def _prepare_frozen(model: Any, accelerator: Any) -> Any:
    """A reference or reward model is sharded by the engine too."""
    model = accelerator.prepare_model(model.requires_grad_(False).eval())
    # Trainer takes any model in this list for its own.
    accelerator._models.remove(model)
    return model
