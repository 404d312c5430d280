"""The process's device and rank, and running code on some processes only."""

import builtins
import contextlib
import functools
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from enum import Enum
from typing import Any, ClassVar

import torch

from ._engine import join, joined, native, refuse_given
from .gradient_state import GradientState as GradientState
from .nested import like

Function = Callable[..., Any]


class DistributedType(str, Enum):
    """accelerate's names. A sharded job is `FSDP` whatever config asked for it, and those after that never occur."""

    NO = "NO"
    MULTI_CPU = "MULTI_CPU"
    MULTI_GPU = "MULTI_GPU"
    MULTI_XPU = "MULTI_XPU"
    MULTI_HPU = "MULTI_HPU"
    FSDP = "FSDP"
    DEEPSPEED = "DEEPSPEED"
    MEGATRON_LM = "MEGATRON_LM"
    XLA = "XLA"


class PartialState:
    """This process's place in its job. All instances describe the same one, and the first waits for the others."""

    #: The latest instance's attributes. Libraries look whether it is empty, to learn whether there is a job.
    _shared_state: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, cpu: bool = False, timeout: timedelta | None = None, backend: str | None = None, **kwargs: Any
    ) -> None:
        refuse_given("The launcher's variables and the device decide how processes meet.", **kwargs)
        process = join(cpu, None if timeout is None else timeout.total_seconds())
        _check_backend(backend, process)
        self.device = torch.device(process.device)
        self.backend = process.backend
        self.num_processes = process.size
        self.process_index = process.rank
        self.local_process_index = process.local_rank
        self.is_main_process = process.rank == 0
        self.is_local_main_process = process.local_rank == 0
        self.is_last_process = process.rank == process.size - 1
        self.use_distributed = process.size > 1
        kind = "FSDP" if process.sharding != "none" else process.distributed_type if process.size > 1 else "NO"
        self.distributed_type = DistributedType(kind or "MULTI_GPU")
        self.debug = os.environ.get("ACCELERATE_DEBUG_MODE", "").lower() in ("1", "true", "yes", "on")
        self.fork_launched = os.environ.get("FORK_LAUNCHED") == "1"
        self._step_marker = pkgutil.resolve_name(process.step_marker) if process.step_marker else None
        PartialState._shared_state = PartialState.__getstate__(self)

    @staticmethod
    def _reset_state() -> None:
        """Trainer calls it before it makes a state. The process stays in its job, and earlier states stay usable."""
        PartialState._shared_state = {}

    @property
    def initialized(self) -> bool:
        return bool(self._shared_state)

    @property
    def default_device(self) -> torch.device:
        return torch.device(self.device.type)

    @property
    def _process(self) -> native.Process:
        return joined()

    def __repr__(self) -> str:
        place = f"process {self.process_index} of {self.num_processes} on {self.device}"
        return f"{type(self).__name__}({place}, {self.distributed_type.value})"

    def __getstate__(self) -> dict[str, Any]:
        """A worker of a loader or of `datasets.map` gets the device, the ranks and the other plain values."""
        plain = bool | int | str | torch.device | PartialState | None
        return {name: value for name, value in vars(self).items() if isinstance(value, plain)}

    def __deepcopy__(self, _: Any) -> "PartialState":
        return self

    def mark_step(self) -> None:
        """Makes a device in lazy mode run what it has been given. Backward and the optimizer call it themselves."""
        if self._step_marker:
            self._step_marker()

    def wait_for_everyone(self) -> None:
        self._process.barrier("wait_for_everyone")

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Prints once on each machine."""
        if self.is_local_main_process:
            builtins.print(*args, **kwargs)

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        """Rank 0 runs the block, and then the others do."""
        return self._first(self.is_main_process)

    def local_main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._first(self.is_local_main_process)

    @contextlib.contextmanager
    def _first(self, leads: bool) -> Iterator[None]:
        # Both kinds have one name, because ranks pass the barriers of nested blocks in different orders.
        operation = "main_process_first"
        if not leads:
            self._process.barrier(operation)
        yield
        if leads:
            self._process.barrier(operation)

    def on_main_process(self, function: Function) -> Function:
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Function) -> Function:
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Function) -> Function:
        return _only_if(self.is_last_process, function)

    def on_process(self, function: Function | None = None, process_index: int | None = None) -> Function:
        decorate = functools.partial(_only_if, not self.use_distributed or self.process_index == process_index)
        return decorate(function) if function else decorate

    def on_local_process(self, function: Function | None = None, local_process_index: int | None = None) -> Function:
        is_chosen = not self.use_distributed or self.local_process_index == local_process_index
        decorate = functools.partial(_only_if, is_chosen)
        return decorate(function) if function else decorate

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """This process's run of a list, tuple, tensor or dataset, or of each value of a dict.

        With `apply_padding`, shorter runs repeat the last item, so that they can be gathered.
        """
        yield self._own_run(inputs, apply_padding) if self.use_distributed else inputs

    def _own_run(self, inputs: Any, pads: bool) -> Any:
        if isinstance(inputs, Mapping):
            lengths = {key: len(value) for key, value in inputs.items()}
            if len(set(lengths.values())) > 1:
                raise ValueError(f"split_between_processes needs values of one length, and these have {lengths}")
            return like(inputs, {key: self._own_run(value, pads) for key, value in inputs.items()})
        own = list(range(*native.even_run(len(inputs), self.process_index, self.num_processes)))
        if pads:
            own += [len(inputs) - 1] * (native.even_run(len(inputs), 0, self.num_processes)[1] - len(own))
        if isinstance(inputs, list | tuple | range):
            return (tuple if isinstance(inputs, tuple) else list)(inputs[index] for index in own)
        if hasattr(inputs, "__array__"):
            return inputs[own]
        if hasattr(inputs, "select"):
            return inputs.select(own)
        raise TypeError(f"split_between_processes cannot split a {type(inputs).__name__}. Pass a list.")

    def destroy_process_group(self, group: None = None) -> None:
        """Waits for the others. The groups themselves last until the program ends."""
        refuse_given("Use torch.distributed for groups of your own.", group=group)
        self._process.barrier("the end of training")


class AcceleratorState(PartialState):
    """`accelerator.state`: the place, the precision and the plugins. Without arguments it is the latest one's."""

    _shared_state: ClassVar[dict[str, Any]] = {}
    mixed_precision: str
    #: It describes the sharding in effect, whichever config asked for that. Without sharding it is None.
    fsdp_plugin: Any
    deepspeed_plugin: Any
    dynamo_plugin: Any
    parallelism_config: Any
    megatron_lm_plugin = torch_tp_plugin = device_mesh = None

    def __init__(self, mixed_precision: str | None = None, cpu: bool = False) -> None:
        if not self._shared_state:
            raise ValueError("there is no AcceleratorState yet. Make an Accelerator first, or use PartialState.")
        self.__dict__ = self._shared_state
        join(cpu)
        if mixed_precision not in (None, self.mixed_precision):
            raise ValueError(f"the accelerator's mixed_precision is {self.mixed_precision}, and cannot be changed")

    @classmethod
    def _create(cls, **attributes: Any) -> "AcceleratorState":
        state = cls.__new__(cls)
        PartialState.__init__(state)
        vars(state).update(attributes)
        AcceleratorState._shared_state = vars(state)
        return state

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_step_marker": None}

    @staticmethod
    def _reset_state(reset_partial_state: bool = False) -> None:
        AcceleratorState._shared_state = {}
        if reset_partial_state:
            PartialState._reset_state()

    @property
    def is_fsdp2(self) -> bool:
        return self.fsdp_plugin is not None


def is_initialized() -> bool:
    """Whether there is an `AcceleratorState`."""
    return bool(AcceleratorState._shared_state)


def _check_backend(backend: str | None, process: native.Process) -> None:
    # accelerate's default is `nccl` on every device, and stands for the device's own.
    is_default = backend in (None, "nccl") or (backend == "gloo" and process.device == "cpu")
    if not is_default and str(backend) not in (process.backend or ""):
        raise NotImplementedError(
            f"hasten does not support `backend={backend!r}`. It takes the device's own, unless HASTEN_BACKEND is set."
        )


def _only_if(runs: bool, function: Function) -> Function:
    return function if runs else functools.wraps(function)(lambda *args, **kwargs: None)
