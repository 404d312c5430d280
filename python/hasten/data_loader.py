"""A prepared data loader: this process's batches on its device, in an order that a checkpoint can repeat."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

from .batch_sources import Indexed, ReadByAll, ReadByMain, Source
from .epochs import EpochWatcher, watch_epochs
from .gradient_state import reading_from
from .nested import send_to_device
from .operations import from_one
from .options import DataLoaderConfiguration
from .randomness import borrowed_random_states, random_states


@dataclass(eq=False)
class Reading:
    """One walk through a loader."""

    epoch: int
    #: The generators' states as it began, from which its order follows.
    start: dict[str, Any]
    given: int
    is_at_end: bool = False
    is_open: bool = True
    unfilled: int | None = None
    #: On one process nothing is filled in, but a script may repeat a loss to this batch size.
    lone_size: int | None = None

    def without_filling(self, rows: Any) -> Any:
        has_rows = isinstance(rows, list) or (torch.is_tensor(rows) and rows.dim() > 0)
        return rows[: self.unfilled] if has_rows and self.lone_size in (None, len(rows)) else rows


@dataclass
class _Epochs:
    """What a loader shares with the views of it that skip batches."""

    number: int = 0
    #: Whether `number` was ever set. Until then a sampler keeps the epoch that it came with.
    is_set: bool = False
    #: The latest, unless it ran to its end.
    reading: Reading | None = None
    #: One that a checkpoint has brought back.
    resumed: Reading | None = None


@dataclass(eq=False, repr=False)
class PreparedLoader(DataLoader):
    """Any attribute that it lacks is the original loader's."""

    base_dataloader: DataLoader
    source: Source
    config: DataLoaderConfiguration
    processes: int = 1
    device: torch.device | None = None
    skip_batches: int = 0
    epochs: _Epochs = field(default_factory=_Epochs)
    #: One for each sampler, and for the dataset, that has `set_epoch`.
    watchers: list[EpochWatcher] = field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader":
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)

    def __len__(self) -> int:
        return max(len(self.source) - self.skip_batches, 0)

    @property
    def batch_sampler(self) -> Any:
        """Among several processes, it has this one's batches."""
        is_dealt = self.processes > 1 and self.base_dataloader.batch_sampler is not None
        return (
            self.source.indices if is_dealt and isinstance(self.source, Indexed) else self.base_dataloader.batch_sampler
        )

    @property
    def total_batch_size(self) -> int | None:
        size = self.batch_size or getattr(_samplers(self.base_dataloader)[0], "batch_size", None)
        return size and size * (1 if self.config.split_batches else self.processes)

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        self.epochs.number, self.epochs.is_set = epoch, True
        for watcher in self.watchers:
            watcher.tell(epoch)

    def __iter__(self) -> Iterator[Any]:
        reading, batches = self._begin()
        self.epochs.reading = reading
        try:
            with reading_from(self, reading):
                for batch, is_last in _marking_last(batches):
                    reading.given, reading.is_at_end = reading.given + 1, is_last
                    reading.unfilled = self.source.unfilled if is_last else None
                    yield batch if self.device is None else send_to_device(batch, self.device, self.config.non_blocking)
            self.epochs.number, self.epochs.reading = reading.epoch + 1, None
        finally:
            reading.is_open = False

    def _begin(self) -> tuple[Reading, Iterator[Any]]:
        resumed, self.epochs.resumed = self.epochs.resumed, None
        skipped, borrowing = self.skip_batches, contextlib.ExitStack()
        told = [watcher.told for watcher in self.watchers if watcher.told is not None]
        # After an epoch's last batch or a `break`, only a script that skips means to go on with that epoch.
        if resumed and (skipped or (resumed.is_open and not resumed.is_at_end)):
            epoch, start = resumed.epoch, resumed.start
            skipped = skipped or (resumed.given if self.config.use_stateful_dataloader else 0)
            self._set_generators(start["own"])
            borrowing.enter_context(borrowed_random_states(start["global"]))
        else:
            epoch = self.epochs.number + bool(resumed and resumed.is_at_end and resumed.epoch == self.epochs.number)
            epoch = told[0] if told else epoch
            self._agree_on_order(epoch)
            start = {"own": self._generator_states(), "global": random_states()}
            if self._shuffles_globally() and (of_main := _states_of_main_if_other(start["global"])):
                start["global"] = of_main
                borrowing.enter_context(borrowed_random_states(of_main))
        with borrowing:
            for watcher in self.watchers:
                if watcher.told is None and (epoch or self.epochs.is_set):
                    watcher.tell(epoch)
            batches = self.source.batches(skipped)
            # A sampler draws its order only when the first batch is asked for.
            first = list(itertools.islice(batches, 1))
        # Also forgets an epoch that one sampler has just passed on to another.
        for watcher in self.watchers:
            watcher.told = None
        lone_size = self.total_batch_size if self.processes == 1 else None
        return Reading(epoch, start, skipped, lone_size=lone_size), itertools.chain(first, batches)

    def _agree_on_order(self, epoch: int) -> None:
        sampler = _samplers(self.base_dataloader)[-1]
        if self.config.use_seedable_sampler and isinstance(sampler, RandomSampler):
            sampler.generator.manual_seed((self.config.data_seed or 0) + epoch)
        if self.processes > 1 and self._generators():
            self._set_generators(from_one("the order of a data loader", self._generator_states()))

    def _shuffles_globally(self) -> bool:
        """As Trainer's sampler for `group_by_length` does, which accelerate gives no generator of its own."""
        sampler = _samplers(self.base_dataloader)[-1]
        return self.processes > 1 and isinstance(self.source, Indexed) and _lacks_generator(sampler)

    def _generators(self) -> dict[str, torch.Generator]:
        loader = self.base_dataloader
        owners = {"sampler": _samplers(loader)[-1], "loader": loader, "dataset": loader.dataset}
        found = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
        return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}

    def _generator_states(self) -> dict[str, torch.Tensor]:
        return {name: generator.get_state() for name, generator in self._generators().items()}

    def _set_generators(self, states: dict[str, torch.Tensor]) -> None:
        for name, generator in self._generators().items():
            if name in states:
                generator.set_state(states[name])

    def state_dict(self) -> dict[str, Any]:
        reading = self.epochs.resumed or self.epochs.reading
        return {
            "epoch": self.epochs.number,
            "own": self._generator_states(),
            "reading": reading and vars(reading).copy(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs.number, self.epochs.reading = state_dict["epoch"], None
        self.epochs.is_set = True
        for watcher in self.watchers:
            watcher.told = None
        self.epochs.resumed = state_dict["reading"] and Reading(**state_dict["reading"])
        self._set_generators(state_dict["own"])


def prepare_loader(loader: DataLoader, rank: int, processes: int, config: DataLoaderConfiguration) -> PreparedLoader:
    is_stream, sampler = isinstance(loader.dataset, IterableDataset), _samplers(loader)[-1]
    is_read_by_main = processes > 1 and (is_stream if config.dispatch_batches is None else config.dispatch_batches)
    if config.use_seedable_sampler and isinstance(sampler, RandomSampler):
        config = replace(config, data_seed=torch.initial_seed() if config.data_seed is None else config.data_seed)
        sampler.generator = sampler.generator or torch.Generator()
    elif processes > 1 and not is_read_by_main and _lacks_generator(sampler) and not config.use_seedable_sampler:
        # The processes' global generators may drift apart, and all must shuffle alike. This is accelerate's seed.
        sampler.generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    kind = ReadByMain if is_read_by_main else ReadByAll if is_stream else Indexed
    watchers = [watch_epochs(part) for part in [*_samplers(loader), loader.dataset] if hasattr(part, "set_epoch")]
    return PreparedLoader(loader, kind(loader, rank, processes, config), config, processes, watchers=watchers)


def skip_first_batches(dataloader: DataLoader, num_batches: int = 0) -> PreparedLoader:
    """A view of the loader that leaves out its first batches. Unless it is a stream, they are not loaded."""
    if num_batches < 0:
        raise ValueError(f"num_batches is {num_batches}, and must be 0 or more")
    if not isinstance(dataloader, PreparedLoader):
        dataloader = prepare_loader(dataloader, 0, 1, DataLoaderConfiguration())
    return replace(dataloader, skip_batches=dataloader.skip_batches + num_batches)


def _samplers(loader: DataLoader) -> list[Any]:
    """From the outermost to the one that draws the order."""
    samplers = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while hasattr(samplers[-1], "sampler"):
        samplers.append(samplers[-1].sampler)
    return samplers


def _lacks_generator(sampler: Any) -> bool:
    return hasattr(sampler, "generator") and sampler.generator is None


def _states_of_main_if_other(own: dict[str, Any]) -> dict[str, Any] | None:
    """The processes' global generators may have drifted apart, and all must shuffle alike."""
    of_main = from_one("the order of a data loader", own)
    return None if torch.equal(of_main["torch"], own["torch"]) else of_main


def _marking_last(items: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    for current in items:
        for following in items:
            yield current, False
            current = following
        yield current, True
