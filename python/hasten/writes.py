"""Noticing a program's writes to a fully sharded model that would reach only a part of it, or only a copy."""

import torch

#: How often the program itself has written to a sharded parameter.
_count = 0


def note() -> None:
    global _count
    _count += 1


def count() -> int:
    return _count


def check_alike(counts: list[int]) -> None:
    """Takes every rank's count."""
    global _count
    if len(set(counts)) > 1:
        _count = 0
        raise RuntimeError(
            f"rank {counts.index(max(counts))} has changed a fully sharded parameter that other ranks have not, so "
            "only its own shard has the new values. Make the change on every process, or shard only the gradients."
        )


class GatheredCopies:
    """The copies that a state dict has in place of sharded parameters. It holds their versions alone."""

    def __init__(self) -> None:
        self.watched: dict[str, tuple[torch.Tensor, int]] = {}

    def watch(self, name: str, copy: torch.Tensor) -> None:
        self.check(name)
        if not copy.is_inference():
            watcher = copy.detach()
            watcher.data = copy.new_empty(0)
            self.watched[name] = watcher, watcher._version

    def check(self, name: str) -> None:
        watcher, version = self.watched.pop(name, (None, None))
        if watcher is not None and watcher._version != version:
            raise RuntimeError(
                f"{name} was changed in a state dict, which under full sharding holds a copy. Pass the dict to "
                "load_state_dict, or clone the tensor if the model is to stay as it is."
            )

    def check_all(self) -> None:
        for name in list(self.watched):
            self.check(name)

    def forget(self) -> None:
        self.watched.clear()
