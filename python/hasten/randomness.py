"""The global generators of Python, NumPy and PyTorch."""

import contextlib
import importlib
import importlib.util
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ._engine import join

numpy: Any = importlib.import_module("numpy") if importlib.util.find_spec("numpy") else None


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    """Seeds them all, on every device. With `device_specific`, each process adds its rank."""
    seed += join().rank if device_specific else 0
    random.seed(seed)
    if numpy:
        numpy.random.seed(seed)
    torch.manual_seed(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def random_states(device: torch.device | None = None) -> dict[str, Any]:
    states = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy:
        states["numpy"] = numpy.random.get_state(legacy=False)
    if device is not None and device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_random_states(states: Mapping[str, Any], device: torch.device | None = None) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if numpy and "numpy" in states:
        numpy.random.set_state(states["numpy"])
    if device is not None and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


@contextlib.contextmanager
def borrowed_random_states(states: Mapping[str, Any]) -> Iterator[None]:
    """The block draws from `states`, and the program then goes on from where it was."""
    own = random_states()
    set_random_states(states)
    try:
        yield
    finally:
        set_random_states(own)
