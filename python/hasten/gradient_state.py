"""Where training is within an update, and within the loader that is being read."""

import contextlib
import weakref
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from .options import GradientAccumulationPlugin


class Progress(Protocol):
    """How far one walk through a loader has come."""

    @property
    def is_at_end(self) -> bool: ...
    @property
    def unfilled(self) -> int | None: ...
    def without_filling(self, rows: Any) -> Any: ...


class _OpenLoader(NamedTuple):
    loader: "weakref.ref[Any]"
    progress: Progress


class _AcceleratesProgress(NamedTuple):
    """That of a loader from accelerate's own `prepare_data_loader`."""

    loader: "weakref.ref[Any]"

    @property
    def is_at_end(self) -> bool:
        return bool(getattr(self.loader(), "end_of_dataloader", False))

    @property
    def unfilled(self) -> int | None:
        remainder = getattr(self.loader(), "remainder", -1)
        return remainder if self.is_at_end and remainder > 0 else None

    def without_filling(self, rows: Any) -> Any:
        return rows[: self.unfilled]


#: Loops may be nested, and the innermost is last.
_open_loaders: list[_OpenLoader] = []


@contextlib.contextmanager
def reading_from(loader: Any, progress: Progress) -> Iterator[None]:
    entry = _OpenLoader(weakref.ref(loader), progress)
    _open_loaders.append(entry)
    try:
        yield
    finally:
        _open_loaders[:] = [other for other in _open_loaders if other is not entry]


class GradientState:
    """`accelerator.gradient_state`. Without arguments it gives the latest accelerator's."""

    _latest: "weakref.ref[GradientState] | None" = None
    plugin: GradientAccumulationPlugin
    _stepping: Any

    def __new__(cls, gradient_accumulation_plugin: Any = None, stepping: Any = None) -> "GradientState":
        state = None if stepping or cls._latest is None else cls._latest()
        if state is None:
            state = super().__new__(cls)
            state.plugin = GradientAccumulationPlugin()
            state._stepping = stepping or SimpleNamespace(sync_gradients=True)
            cls._latest = weakref.ref(state)
        state.plugin = gradient_accumulation_plugin or state.plugin
        return state

    def __reduce__(self) -> Any:
        return GradientState, ()

    def __repr__(self) -> str:
        return f"GradientState(sync_gradients={self.sync_gradients}, {self.plugin})"

    @classmethod
    def _reset_state(cls) -> None:
        cls._latest = None

    @property
    def sync_gradients(self) -> bool:
        """Whether this micro-batch ends an update."""
        return self._stepping.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self._stepping.sync_gradients = value

    def _set_sync_gradients(self, sync_gradients: bool) -> None:
        """Trainer counts micro-batches itself, and calls this."""
        self.sync_gradients = sync_gradients

    @property
    def plugin_kwargs(self) -> dict[str, Any]:
        """The plugin's own attributes, so that a change to the dict takes effect."""
        return vars(self.plugin)

    @property
    def num_steps(self) -> int:
        return self.plugin.num_steps

    @property
    def adjust_scheduler(self) -> bool:
        return self.plugin.adjust_scheduler

    @property
    def sync_with_dataloader(self) -> bool:
        return self.plugin.sync_with_dataloader

    @property
    def progress(self) -> Progress | None:
        return _open_loaders[-1].progress if _open_loaders else None

    @property
    def active_dataloader(self) -> Any:
        return _open_loaders[-1].loader() if _open_loaders else None

    @property
    def in_dataloader(self) -> bool:
        return self.active_dataloader is not None

    @property
    def end_of_dataloader(self) -> bool:
        return self.progress is not None and self.progress.is_at_end

    @property
    def remainder(self) -> int:
        """In a last round that was filled, the number of its real examples. Otherwise -1."""
        return (self.progress and self.progress.unfilled) or -1

    def _add_dataloader(self, dataloader: Any) -> None:
        """accelerate's own loaders call this and the next. After a `break` they do not say that they have ended."""
        loader = weakref.ref(dataloader, lambda _: self._remove_dataloader(None))
        _open_loaders.append(_OpenLoader(loader, _AcceleratesProgress(loader)))

    def _remove_dataloader(self, dataloader: Any) -> None:
        _open_loaders[:] = [entry for entry in _open_loaders if entry.loader() is not dataloader]
