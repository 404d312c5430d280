"""Noticing that a script calls `set_epoch` on its own sampler or dataset, so that the loader does not undo it."""

from typing import Any


class EpochWatcher:
    """It stands in for one object's `set_epoch`, and survives a copy of that."""

    def __init__(self, part: Any) -> None:
        self.part = part
        epoch = getattr(part, "epoch", 0)
        #: What the script has set since the loader last began.
        self.told: int | None = epoch if isinstance(epoch, int) and epoch else None

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        self.told = epoch
        return type(self.part).set_epoch(self.part, epoch, *args, **kwargs)

    def tell(self, epoch: int) -> None:
        """The loader's own call."""
        self.part.set_epoch(epoch)
        self.told = None


def watch_epochs(part: Any) -> EpochWatcher:
    if isinstance(part.set_epoch, EpochWatcher) and part.set_epoch.part is part:
        return part.set_epoch
    watcher = EpochWatcher(part)
    # Otherwise it only passes the call on to another object, or takes no attributes.
    if hasattr(type(part), "set_epoch") and hasattr(part, "__dict__"):
        vars(part)["set_epoch"] = watcher
    return watcher
