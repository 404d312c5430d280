"""Turning a program's training state into the engine's checkpoint, and back.

Weights and the optimizer's state for each element are pieces, which load on any number of processes. The rest is each
process's own, in `torch.save`'s format, and is read without running anything in it.
"""

import contextlib
import io
import pickle
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ._engine import join, native
from .gradients import Shard
from .model import prepared
from .operations import exchange, failing_together, from_one
from .optimizer import PreparedOptimizer, Stepping
from .pending_gradients import load_pending_gradients, pending_gradients
from .randomness import numpy, random_states, set_random_states

#: A save replaces only this, and so nothing else in the folder that the program names.
STATE_FOLDER = "hasten-state"
LOADERS, SCHEDULERS, REGISTERED = "data loaders", "schedulers", "registered objects"
_WEIGHT = "weight"


@dataclass
class _Weight:
    name: str
    tensor: torch.Tensor
    shard: Shard | None

    @property
    def shape(self) -> list[int]:
        return list(self.shard.whole_shape if self.shard else self.tensor.shape)

    @property
    def updated(self) -> torch.Tensor:
        return self.shard.tensor if self.shard else self.tensor


class OpenedState:
    """A checkpoint whose files are whole. Every process must open it, and a fault is a `ValueError` on all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        process, folder = join(), folder / STATE_FOLDER
        sees_one = exchange("load_state", any(folder.glob("step-*")))
        if sees_one[0] and not all(sees_one):
            raise ValueError(
                f"rank {sees_one.index(False)} does not find the state that rank 0 finds. Every process must save to "
                "and load from the same folder, on a disk that all machines share."
            )
        self.saved = native.SavedState(process, folder)
        self.own = unpack(self.saved.own())
        self.is_this_processes = self.own["moment"][0] == process.size
        fault = None
        if self.is_this_processes and process.rank > 0 and not self.saved.has_same_processes():
            try:
                self._take_own_part(_folder_of(process.rank, folder))
            except ValueError as error:
                fault = str(error)
        for cause in filter(None, exchange("load_state", fault)):
            raise ValueError(cause)

    def _take_own_part(self, folder: Path) -> None:
        own = unpack(native.SavedState(None, folder).own()) if any(folder.glob("step-*")) else None
        self.is_this_processes = own is not None and own["moment"] == self.own["moment"]
        if self.is_this_processes:
            self.own |= own
        else:
            warnings.warn(f"{folder} was not saved with the rest, so this process keeps its random state", stacklevel=4)


def _folder_of(rank: int, folder: Path) -> Path:
    return folder / f"rank-{rank}" if rank else folder


@dataclass
class TrainingState:
    models: list[nn.Module]
    optimizers: list[PreparedOptimizer]
    #: Lists of things that have a state dict, by what they are.
    others: dict[str, list[Any]]
    stepping: Stepping
    #: For each model, the keys that a hook has taken to save by itself.
    omitted: list[set[str]] = field(default_factory=list)
    loaded_by_hooks: list[nn.Module] = field(default_factory=list)
    #: Whether it is an error that the state lacks a weight.
    is_strict: bool = True
    #: Whether the others only help the main process to save, and so have drawn and read on since that moment.
    is_mains_alone: bool = False

    @property
    def is_joint(self) -> bool:
        """Many scripts save on the main process alone, so where that one has everything, nobody waits for anybody."""
        return join().size > 1 and any(model.is_local or model.is_sharded for model in self.stepping.models)

    def save(self, folder: Path, step: int, is_within_update: bool = False) -> None:
        process, folder = join(), folder / STATE_FOLDER
        diverged = any(model.is_local for model in self.stepping.models)
        is_joint = self.is_joint
        with failing_together("save_state") if is_joint else contextlib.nullcontext():
            others = {kind: [each.state_dict() for each in things] for kind, things in self.others.items()}
        if self.is_mains_alone:
            others = unpack(from_one("save_state", _pack(others)))
        with failing_together("save_state") if is_joint else contextlib.nullcontext():
            scaler = self.stepping.scaler
            own: dict[str, Any] = others | {
                "scaler": scaler and scaler.to_json(),
                "random": None if self.is_mains_alone and process.rank else random_states(torch.device(process.device)),
                "unit_weight": self.stepping.unit_weight,
                "step": step,
                "gradients": pending_gradients(self.stepping.models, is_within_update),
                "moment": (process.size, self.stepping.updates),
            }
            pieces = self._pieces(own) if is_joint or process.rank == 0 else []
            packed = _pack(own)
        if is_joint:
            native.save_state(process, folder, pieces, packed, diverged)
        else:
            native.save_state(None, _folder_of(process.rank, folder), pieces, packed, False)

    def _pieces(self, own: dict[str, Any]) -> list[Any]:
        """It adds what is left of the models and optimizers to `own`."""
        states, weights = self._weights()
        kept = [
            weights[tensor]
            for state, omitted in zip(states, self.omitted or [set()] * len(states), strict=True)
            for key, tensor in state.items()
            if torch.is_tensor(tensor) and key not in omitted
        ]
        # An optimizer's state is filed under its weight, which must therefore be there.
        kept += [it for optimizer in self.optimizers for it in _trained(optimizer, weights) if it]
        names = {weight.name for weight in kept}
        pieces = [(_WEIGHT, it.name, it.shape, it.tensor) for it in weights.values() if it.name in names]
        own["models"] = [{key: it for key, it in state.items() if not torch.is_tensor(it)} for state in states]
        own["optimizers"] = [
            _without_pieces(it, f"optimizer{at}", weights, pieces) for at, it in enumerate(self.optimizers)
        ]
        return pieces

    def load(self, opened: OpenedState) -> int:
        """Gives the place in the window of accumulation. Nothing changes unless the state fits."""
        is_each_own = all(exchange("load_state", opened.is_this_processes))
        with failing_together("load_state"):
            saved, own, (states, weights) = opened.saved, opened.own, self._weights()
            shapes = dict(saved.weights())
            self._check_fits(own, shapes, states, weights)
            if self.optimizers:
                load_pending_gradients(self.stepping.models, own.get("gradients"), is_each_own)
            for module, state, extras in zip(self.models, states, own["models"], strict=True):
                if module in self.loaded_by_hooks:
                    continue
                for key, tensor in state.items():
                    if torch.is_tensor(tensor) and weights[tensor].name in shapes:
                        weight = weights[tensor]
                        is_shard = weight.shard is not None and weight.updated is tensor
                        state[key] = saved.read(_WEIGHT, weight.name, is_shard).reshape(tensor.shape)
                state.update(extras)
                with _showing_shards(module):
                    module.load_state_dict(state)
                state.clear()
            for optimizer, state in zip(self.optimizers, own["optimizers"], strict=False):
                _load_optimizer(optimizer, state, saved, weights)
            for kind, things in self.others.items():
                if kind == LOADERS and 0 < len(things) < len(own[kind]):
                    warnings.warn(f"the checkpoint has more {kind}, so none of these resumes its order", stacklevel=3)
                    continue
                for each, state in zip(things, own[kind], strict=False):
                    each.load_state_dict(state)
            if self.stepping.scaler and own["scaler"]:
                self.stepping.scaler.load_json(own["scaler"])
                self.stepping.unit_weight = own["unit_weight"]
            # Other processes than before have no earlier draws to go on from, and must not all draw alike.
            if own["random"] is None:
                warnings.warn("the main process saved alone, so this one keeps its random state", stacklevel=3)
            elif opened.is_this_processes:
                set_random_states(own["random"], torch.device(join().device))
        self.stepping.updates = own["moment"][1]
        return int(own["step"])

    def _weights(self) -> tuple[list[dict[str, Any]], dict[torch.Tensor, _Weight]]:
        """Each model's state dict, and each tensor in them once."""
        states, weights = [], dict[torch.Tensor, _Weight]()
        for number, module in enumerate(self.models):
            model, prefix = prepared(module), f"model{number}." if number else ""
            with _showing_shards(module):
                states.append(module.state_dict(keep_vars=True))
            for key, tensor in states[-1].items():
                if torch.is_tensor(tensor) and tensor not in weights:
                    name = prefix + key.removeprefix("_orig_mod.")
                    weights[tensor] = _Weight(name, tensor, model.find_shard(tensor) if model else None)
        return states, weights

    def _check_fits(
        self, own: Any, shapes: dict[str, list[int]], states: list[Any], weights: dict[torch.Tensor, _Weight]
    ) -> None:
        remedy = "Prepare and register the same things, in the same order, before load_state."
        for kind, things in {"models": self.models, "optimizers": self.optimizers, **self.others}.items():
            # A script that only evaluates prepares less, and one that ends with a test prepares a further loader.
            may_differ = kind == LOADERS or (kind in ("optimizers", SCHEDULERS) and len(things) < len(own[kind]))
            if len(own[kind]) != len(things) and not may_differ:
                raise ValueError(f"the checkpoint has {len(own[kind])} {kind}, and there are {len(things)}. {remedy}")
        now = {weight.name: weight.shape for weight in weights.values()}
        to_load = [
            state for module, state in zip(self.models, states, strict=True) if module not in self.loaded_by_hooks
        ]
        needed = {weights[it].name for state in to_load for it in state.values() if torch.is_tensor(it)}
        for name in now | shapes:
            may_lack = name not in shapes and not (self.is_strict and name in needed)
            if now.get(name) != shapes.get(name) and not may_lack:
                was, present = (f"of shape {it[name]}" if name in it else "absent" for it in (shapes, now))
                raise ValueError(f"{name} is {was} in the checkpoint, and {present} in the model. {remedy}")
        for optimizer, state in zip(self.optimizers, own["optimizers"], strict=False):
            then, outline = state["outline"], _outline(optimizer, weights)
            if then != outline:
                raise ValueError(f"the saved {then[0]} is not this {outline[0]}, or had other parameters. {remedy}")


@contextlib.contextmanager
def _showing_shards(module: nn.Module) -> Iterator[None]:
    model = prepared(module)
    with model.blocks.showing_shards() if model and model.blocks else contextlib.nullcontext():
        yield


def _trained(optimizer: PreparedOptimizer, weights: dict[torch.Tensor, _Weight]) -> list[_Weight | None]:
    """By the numbers in its state dict. A tensor of no prepared model has None."""
    by_holder = {weight.updated: weight for weight in weights.values()}
    return [by_holder.get(tensor) for tensor in optimizer.tensors()]


def _outline(optimizer: PreparedOptimizer, weights: dict[torch.Tensor, _Weight]) -> list[Any]:
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    return [type(optimizer.optimizer).__name__, sizes, [it and it.name for it in _trained(optimizer, weights)]]


def _without_pieces(
    optimizer: PreparedOptimizer, label: str, weights: dict[torch.Tensor, _Weight], pieces: list[Any]
) -> dict[str, Any]:
    """Its state dict, less what it adds to `pieces`."""
    trained = _trained(optimizer, weights)
    with optimizer.showing_shards():
        whole = optimizer.state_dict()
    rest, moved = {number: dict(state) for number, state in whole["state"].items()}, []
    for number, state in whole["state"].items():
        weight = trained[number]
        for key, value in state.items():
            if weight and key != "step" and torch.is_tensor(value) and value.shape == weight.updated.shape:
                pieces.append((f"{label}.{key}", weight.name, weight.shape, rest[number].pop(key)))
                moved.append((number, key, f"{label}.{key}"))
    return {"rest": {**whole, "state": rest}, "moved": moved, "outline": _outline(optimizer, weights)}


def _load_optimizer(
    optimizer: PreparedOptimizer, state: Any, saved: native.SavedState, weights: dict[torch.Tensor, _Weight]
) -> None:
    trained = _trained(optimizer, weights)
    for number, key, kind in state["moved"]:
        if weight := trained[number]:
            flat = saved.read(kind, weight.name, weight.shard is not None)
            # Fused optimizers need it to have its parameter's strides.
            state["rest"]["state"][number][key] = torch.empty_like(weight.updated, dtype=flat.dtype).copy_(
                flat.reshape(weight.updated.shape)
            )
    optimizer.load_state_dict(state["rest"])


def _pack(own: dict[str, Any]) -> bytes:
    """What could not be loaded again is refused now, and not at the resume."""
    try:
        torch.save(own, buffer := io.BytesIO())
        unpack(buffer.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        cause = next((line for line in str(error).splitlines() if "WeightsUnpickler" in line), str(error))
        raise TypeError(
            "a state_dict holds something that cannot be loaded without running code. Keep to tensors, arrays, "
            f"numbers, strings, lists and dicts, or allow its class with torch.serialization.add_safe_globals. {cause}"
        ) from None
    return buffer.getvalue()


def unpack(packed: bytes | Path, map_location: Any = None) -> Any:
    """Reads what `torch.save` wrote, and runs nothing in it."""
    allowed = []
    if numpy:
        makers = [numpy.zeros(1).__reduce__()[0], numpy.float32(0).__reduce__()[0]]
        allowed = [*makers, numpy.ndarray, numpy.dtype, *(type(numpy.dtype(code)) for code in "?bBhHiIlLefd")]
    # Leaving the block would take away what the program has allowed itself.
    allowed = [each for each in allowed if each not in torch.serialization.get_safe_globals()]
    with torch.serialization.safe_globals(allowed):
        source = packed if isinstance(packed, Path) else io.BytesIO(packed)
        return torch.load(source, map_location=map_location or _on_this_device, weights_only=True)


def _on_this_device(storage: Any, location: str) -> Any:
    return storage if location == "cpu" else torch.serialization.default_restore_location(storage, join().device)
