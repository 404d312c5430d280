"""The three ways in which a process gets its batches. The engine's `Turns` says which examples are whose."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.utils.data import BatchSampler, DataLoader

from ._engine import native
from .nested import like, tensors_in
from .operations import from_one
from .options import DataLoaderConfiguration

_KEPT_OPTIONS = (
    "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context generator prefetch_factor "
    "persistent_workers pin_memory_device in_order"
)
#: What scripts set on accelerate's sharded batch sampler. Trainer does, for a sampler that shards by itself.
_DEALERS_NAMES = {"num_processes": "processes", "process_index": "rank", "even_batches": "evens"}


class Source(Protocol):
    dealer: "Dealer"
    #: How many examples the last round had before it was filled, if it was.
    unfilled: int | None

    def batches(self, skipped: int) -> Iterator[Any]: ...
    def __len__(self) -> int: ...


class Dealer:
    """Gives one process its lists of items from a loader's lists."""

    def __init__(self, rank: int, processes: int, batches: Any, config: DataLoaderConfiguration) -> None:
        self.batch_size: int | None = getattr(batches, "batch_size", None)
        self.drops = bool(getattr(batches, "drop_last", False))
        self.rank, self.processes = rank, processes
        self.splits, self.evens = config.split_batches, config.even_batches
        self.unfilled: int | None = None
        # Bad sizes are refused now, and not at the first batch.
        _ = self.turns

    @property
    def turns(self) -> native.Turns:
        return native.Turns(self.rank, self.processes, self.batch_size, self.splits, self.evens, self.drops)

    def deal(self, batches: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
        self.unfilled = None
        if self.processes == 1:
            for batch in batches:
                self.note_last([len(batch)])
                yield batch
            return
        for current, first in rounds(batches, self.turns.batches_per_round):
            sizes = [len(batch) for batch in current]
            own = self.turns.share(sizes, first and [len(batch) for batch in first])
            if first:
                self.note_last(sizes)
            if own is not None:
                items = [item for batch in current + (first or []) for item in batch]
                yield [items[number] for number in own]

    def note_last(self, sizes: list[int]) -> None:
        is_short = len(sizes) < self.turns.batches_per_round or sizes[-1] < (self.batch_size or 0)
        self.unfilled = sum(sizes) if is_short and self.evens and not self.drops else None

    def length(self, batches: int, count_examples: Callable[[], int]) -> int:
        last_size = self.batch_size or 1
        if self.processes > 1 and self.batch_size and not self.drops and not self.evens:
            last_size = count_examples() % last_size or last_size
        return self.turns.length(batches, last_size)


def rounds(batches: Iterable[Any], size: int) -> Iterator[tuple[list[Any], list[Any] | None]]:
    """Groups of `size` batches. The last comes with the first, which may have to fill it."""
    stream = iter(batches)
    first = current = list(itertools.islice(stream, size))
    while current:
        following = list(itertools.islice(stream, size))
        yield current, None if following else first
        current = following


class _OwnIndices:
    """The sampler of a process's own loader. Any attribute that it lacks is the original sampler's."""

    def __init__(self, batch_sampler: Any, dataset: Any, dealer: Dealer, is_batched: bool) -> None:
        self.batch_sampler, self.dataset = batch_sampler, dataset
        self.dealer, self.is_batched = dealer, is_batched
        self.skipped = 0

    def __getattr__(self, name: str) -> Any:
        if name in _DEALERS_NAMES:
            return getattr(self.dealer, _DEALERS_NAMES[name])
        if name == "batch_sampler":
            raise AttributeError(name)
        return getattr(self.batch_sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _DEALERS_NAMES:
            setattr(self.dealer, _DEALERS_NAMES[name], value)
        else:
            super().__setattr__(name, value)

    def __iter__(self) -> Iterator[Any]:
        own = self.dealer.deal(self.batch_sampler if self.is_batched else ([key] for key in self.batch_sampler))
        for batch in itertools.islice(own, self.skipped, None):
            yield batch if self.is_batched else batch[0]

    def __len__(self) -> int:
        sampler = self.batch_sampler
        return self.dealer.length(len(sampler), lambda: len(getattr(sampler, "sampler", self.dataset)))


class Indexed:
    """Every process walks the same order of indices, and loads only its own."""

    def __init__(self, loader: DataLoader, rank: int, processes: int, config: DataLoaderConfiguration) -> None:
        collates = loader.batch_sampler is not None
        sampler = loader.batch_sampler if collates else loader.sampler
        self.dealer = Dealer(rank, processes, sampler, config)
        self.indices = _OwnIndices(sampler, loader.dataset, self.dealer, collates or isinstance(sampler, BatchSampler))
        sampling = {"batch_sampler": self.indices} if collates else {"sampler": self.indices, "batch_size": None}
        self.loader = _with(loader, **sampling)

    @property
    def unfilled(self) -> int | None:
        # Otherwise it counted items that may be whole batches, whose rows it cannot know.
        return self.dealer.unfilled if self.indices.is_batched else None

    def batches(self, skipped: int) -> Iterator[Any]:
        self.indices.skipped = skipped
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.indices)


class ReadByAll:
    """Every process reads the whole stream, and collates only its own examples."""

    def __init__(self, loader: DataLoader, rank: int, processes: int, config: DataLoaderConfiguration) -> None:
        self.dealer, self.original = Dealer(rank, processes, loader, config), loader
        self.loader = loader
        if processes > 1 and loader.batch_size:
            batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            self.loader = _with(loader, collate_fn=list, pin_memory=False, **batching)

    @property
    def unfilled(self) -> int | None:
        return self.dealer.unfilled

    def batches(self, skipped: int) -> Iterator[Any]:
        is_collated = self.loader is self.original
        own = self.dealer.deal(([batch] for batch in self.loader) if is_collated else self.loader)
        for items in itertools.islice(own, skipped, None):
            yield items[0] if is_collated else self.original.collate_fn(items)
        if is_collated:
            # It counted whole batches, whose rows it cannot know.
            self.dealer.unfilled = None

    def __len__(self) -> int:
        return self.dealer.length(len(self.original), lambda: len(self.original.dataset))


class ReadByMain:
    """Rank 0 alone reads the stream, and sends each round to the others."""

    def __init__(self, loader: DataLoader, rank: int, processes: int, config: DataLoaderConfiguration) -> None:
        self.dealer, self.loader, self.is_main = Dealer(rank, processes, loader, config), loader, rank == 0
        self.unfilled: int | None = None

    def batches(self, skipped: int) -> Iterator[Any]:
        return itertools.islice(self._own_batches(), skipped, None)

    def _own_batches(self) -> Iterator[Any]:
        turns = self.dealer.turns
        # Every process starts the loader, which draws a seed, so that their generators stay in step.
        stream = iter(self.loader)
        read = rounds(stream if self.is_main else (), turns.batches_per_round)
        while sent := from_one("the next batches of a data loader", next(read, None)):
            current, first = sent
            sizes = [_count_rows(batch) for batch in current]
            own = turns.share_of_stream(sizes, first and [_count_rows(batch) for batch in first])
            self.unfilled = sum(sizes) if first and own and len(own) * self.dealer.processes > sum(sizes) else None
            if own:
                yield _take_rows(current + (first or []), own)

    def __len__(self) -> int:
        return self.dealer.length(len(self.loader), lambda: len(self.loader.dataset))


def _with(loader: DataLoader, **changes: Any) -> DataLoader:
    return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in _KEPT_OPTIONS.split()} | changes)


def _count_rows(batch: Any) -> int:
    for tensor in tensors_in(batch):
        if tensor.dim() > 0:
            return len(tensor)
    raise TypeError("rank 0 can only share out batches that have a tensor of rows. Pass dispatch_batches=False.")


def _take_rows(batches: list[Any], numbers: list[int]) -> Any:
    """Rows of batches that are numbered end to end."""
    places = [(at, row) for at, batch in enumerate(batches) for row in range(_count_rows(batch))]
    wanted = [places[number] for number in numbers]
    at = wanted[0][0]
    if wanted == [place for place in places if place[0] == at]:
        return batches[at]

    def take(parts: list[Any]) -> Any:
        part = parts[at]
        if isinstance(part, Mapping):
            return like(part, {key: take([each[key] for each in parts]) for key in part})
        if isinstance(part, list | tuple) and (tensors_in(part) or len(part) != _count_rows(batches[at])):
            return like(part, [take(list(column)) for column in zip(*parts, strict=True)])
        if isinstance(part, list | tuple):
            return like(part, [parts[batch][row] for batch, row in wanted])
        if not isinstance(part, torch.Tensor) or part.dim() == 0:
            return part
        rows = [parts[batch][row] for batch, row in wanted]
        if any(row.shape != rows[0].shape for row in rows):
            raise ValueError(
                "the last batches of this loader differ in shape, so rank 0 cannot share them out evenly. Pad them "
                "alike, or pass dispatch_batches=False or drop_last=True."
            )
        return torch.stack(rows)

    return take(batches)
