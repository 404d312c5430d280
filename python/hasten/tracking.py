"""Trackers: the engine's own, a base for the program's, and under `install` accelerate's."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from ._engine import join, native, refuse_given
from .options import ProjectConfiguration, is_kind, plain
from .state import PartialState
from .weight_files import replacing

BUILT_IN = ("tensorboard", "jsonl")
#: Under `install`, the module `accelerate.tracking`, whose trackers then come first.
accelerates_tracking: Any = None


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
    """The names of trackers, and the program's own."""
    asked = list(log_with) if isinstance(log_with, list | tuple) else [] if log_with is None else [log_with]
    chosen: list[Any] = []
    for tracker in map(plain, asked):
        chosen += _all_names() if tracker == "all" else [tracker]
    for tracker in chosen:
        if is_kind(tracker, GeneralTracker):
            continue
        lent = _lent_class(tracker)
        if lent is None and tracker not in BUILT_IN:
            raise NotImplementedError(f"hasten does not support `log_with={tracker!r}`. {_remedy(tracker)}")
        if logging_dir is None and (lent is None or lent.requires_logging_directory):
            raise ValueError(f"log_with={tracker!r} needs a folder. Pass project_dir as its logging_dir.")
    return list(dict.fromkeys(chosen))


def _all_names() -> list[str]:
    if accelerates_tracking is None:
        return list(BUILT_IN)
    return [plain(name) for name in accelerates_tracking.get_available_trackers()]


def _lent_class(name: Any) -> Any:
    """accelerate's tracker of this name, if its package is installed or the program has registered it."""
    if accelerates_tracking is None:
        return None
    is_missing = name in accelerates_tracking.LoggerType.list() and name not in _all_names()
    return None if is_missing else accelerates_tracking.LOGGER_TYPE_TO_CLASS.get(name)


def _remedy(name: Any) -> str:
    if accelerates_tracking is None:
        return "Use tensorboard, jsonl or a GeneralTracker, or call hasten.install() to have accelerate's trackers."
    if name in accelerates_tracking.LoggerType.list():
        return "Its package is not installed."
    return f"Use one of {', '.join(dict.fromkeys([*BUILT_IN, *_all_names()]))}, or a GeneralTracker."


class TrackingMethods(PartialState):
    """The part of `Accelerator` that logs."""

    log_with: list[Any]
    trackers: list[GeneralTracker]
    project_configuration: ProjectConfiguration

    @property
    def logging_dir(self) -> str | PathLike[str] | None:
        return self.project_configuration.logging_dir

    def init_trackers(
        self, project_name: str, config: Mapping[str, Any] | None = None, init_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Built-in trackers write to `logging_dir/project_name`."""
        self.trackers = []
        for tracker in self.log_with:
            if not isinstance(tracker, str):
                refuse_given("You make this tracker yourself.", init_kwargs=bool((init_kwargs or {}).get(tracker.name)))
                if self.is_main_process or not tracker.main_process_only:
                    self.trackers.append(tracker)
            elif self.is_main_process:
                self.trackers.append(self._make_tracker(tracker, project_name, (init_kwargs or {}).get(tracker, {})))
        for tracker in self.trackers:
            tracker.start()
            if config is not None:
                tracker.store_init_configuration(config)

    def _make_tracker(self, name: str, project_name: str, options: Mapping[str, Any]) -> GeneralTracker:
        lent = _lent_class(name)
        if lent is None:
            refuse_given("The built-in trackers have no options.", init_kwargs=bool(options))
            return EngineTracker(name, Path(self.logging_dir or "", project_name))
        if lent.requires_logging_directory:
            return lent(project_name, self.logging_dir, **options)
        return lent(project_name, **options)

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
