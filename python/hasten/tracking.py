"""Trackers: the engine's own, and a base for the program's."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ._engine import join, native, refuse_given
from .weight_files import replacing

BUILT_IN = ("tensorboard", "jsonl")


class GeneralTracker:
    """Subclass it, set `name`, and pass an instance in `log_with`."""

    name = ""
    main_process_only = True

    def start(self) -> None:
        """Called by `init_trackers`."""

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        """Called by `init_trackers`, if it has a config."""

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Called by `Accelerator.log`."""

    def finish(self) -> None:
        """Called by `end_training`."""


def on_main_process(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a tracker's method, which then does nothing on other processes if the tracker is `main_process_only`."""

    @functools.wraps(method)
    def call(tracker: GeneralTracker, *args: Any, **kwargs: Any) -> Any:
        return None if tracker.main_process_only and join().rank > 0 else method(tracker, *args, **kwargs)

    return call


class EngineTracker(GeneralTracker):
    """TensorBoard's event files, or `metrics.jsonl`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self._engine: native.Trackers | None = None
        self._step = -1

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def store_init_configuration(self, values: Mapping[str, Any]) -> None:
        with replacing(self.folder / "hparams.json") as partial:
            partial.write_text(json.dumps(dict(values), indent=2, default=str) + "\n")

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        refuse_given(f"The {self.name} tracker takes no log_kwargs.", **kwargs)
        if step is not None and step < 0:
            raise ValueError(f"step is {step}, and must be 0 or more")
        self._step = self._step + 1 if step is None else int(step)
        # Only the first step tells a resumed run from a new one.
        self._engine = self._engine or native.Trackers(self.name, self.folder, self._step)
        self._engine.log(self._step, json.dumps(dict(_flattened(values, ""))))

    def finish(self) -> None:
        if self._engine:
            self._engine.flush()


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{name}/")
            continue
        if math.prod(getattr(value, "shape", [0])) == 1:
            value = value.item()
        if not isinstance(value, int | float | str | None):
            raise TypeError(f"cannot log {name}, which is a {type(value).__name__}. Log numbers and strings.")
        yield name, None if isinstance(value, float) and not math.isfinite(value) else value


def check_trackers(log_with: Any, logging_dir: Any) -> list[Any]:
    """Names of built-in trackers, and the program's own."""
    asked = list(log_with) if isinstance(log_with, list | tuple) else [] if log_with is None else [log_with]
    chosen = [each for tracker in asked for each in (BUILT_IN if tracker == "all" else [tracker])]
    for tracker in chosen:
        if not isinstance(tracker, GeneralTracker) and tracker not in BUILT_IN:
            raise NotImplementedError(
                f"hasten does not support `log_with={tracker!r}`. Use {' or '.join(BUILT_IN)}, or a GeneralTracker."
            )
        if tracker in BUILT_IN and logging_dir is None:
            raise ValueError(f"log_with={tracker!r} needs a folder. Pass project_dir.")
    return list(dict.fromkeys(chosen))
