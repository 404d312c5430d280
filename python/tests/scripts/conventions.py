"""What each process sees of loaders, collectives, precisions and Local SGD. Written for accelerate."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
from accelerate.local_sgd import LocalSGD
from accelerate.utils import broadcast, broadcast_object_list, gather_object, set_seed
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __init__(self, length: int) -> None:
        self.length = length

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.length))


def walk(loader: DataLoader, gathers: bool = False, **config: Any) -> list[Any]:
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(**config))
    loader = accelerator.prepare(loader)
    return [(accelerator.gather_for_metrics(it) if gathers else it).tolist() for _ in range(2) for it in loader]


def loaders() -> Iterator[tuple[str, Any]]:
    for length, size, drops in itertools.product((1, 6, 7, 10, 12, 13, 25), (1, 3, 6), (False, True)):
        name, rows = f"{length} by {size}, drop_last {drops}", range(length)
        for splits, evens in itertools.product((False, True) if size == 6 else (False,), (False, True)):
            loader = DataLoader(rows, size, shuffle=True, drop_last=drops)
            yield f"{name}, split {splits}, even {evens}", walk(loader, split_batches=splits, even_batches=evens)
        yield f"{name}, gathered", walk(DataLoader(rows, size, drop_last=drops), gathers=True)
        yield (
            f"{name}, stream read by all",
            walk(DataLoader(Stream(length), size, drop_last=drops), dispatch_batches=False),
        )
        if length >= 25:
            for gathers in False, True:
                yield (
                    f"{name}, stream, gathered {gathers}",
                    walk(DataLoader(Stream(length), size, drop_last=drops), gathers),
                )
    yield "seedable", walk(DataLoader(range(20), 3, shuffle=True), use_seedable_sampler=True, data_seed=5)
    yield "own generator", walk(DataLoader(range(20), 3, shuffle=True, generator=torch.Generator().manual_seed(1)))
    yield "ragged", walk(DataLoader(range(20), batch_sampler=[[0, 1], [2], [3, 4, 5], [6], [7, 8]]))
    # Each epoch forks just after a collective. A race there shows only now and then, so hasten goes through it often.
    for _ in range(15 if Accelerator.__module__.startswith("hasten") else 1):
        batches = walk(DataLoader(range(20), 3, shuffle=True, num_workers=1, generator=torch.Generator()), gathers=True)
    yield "workers", batches


def collectives(accelerator: Accelerator) -> Iterator[tuple[str, Any]]:
    rank = accelerator.process_index
    own = torch.arange(3.0) + rank
    yield "gather", accelerator.gather({"rows": (own, own > 1), "scalar": own[0]})
    yield "gather_object", gather_object([{"rank": rank}] * (rank + 1))
    yield "reduce", [accelerator.reduce(own, reduction) for reduction in ("sum", "mean", "max")]
    yield "broadcast", broadcast(own.clone(), accelerator.num_processes - 1)
    yield "broadcast_object_list", broadcast_object_list([f"from {rank}"])
    yield "pad", [accelerator.pad_across_processes(torch.ones(2, rank + 1), 1, -1, first) for first in (False, True)]
    for name, inputs in {"list": [1, 2, 3, 4, 5], "dict": {"a": (1, 2, 3), "b": [4, 5, 6]}, "few": [1]}.items():
        for pads in False, True:
            with accelerator.split_between_processes(inputs.copy(), pads) as part:
                yield f"split {name}, padded {pads}", part
    before = accelerator.check_trigger()
    if accelerator.is_last_process:
        accelerator.set_trigger()
    yield "trigger", [before, accelerator.check_trigger(), accelerator.check_trigger()]


class Branches(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, inputs: torch.Tensor, branch: int) -> torch.Tensor:
        return self.branches[branch](self.branches[0](inputs).tanh())


def train(style: str) -> dict[str, torch.Tensor]:
    accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])
    set_seed(7, device_specific=True)
    model = Branches()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1))
    with LocalSGD(accelerator, model, 3, enabled=style == "local") as local:
        for step in range(8):
            with accelerator.no_sync(model) if style == "no_sync" and step % 2 == 0 else contextlib.nullcontext():
                loss = model(torch.randn(5, 4), 1 + (step + accelerator.process_index) % 2).square().mean()
                loss.backward() if style == "own backward" else accelerator.backward(loss)
            if style not in ("no_sync", "twice") or step % 2:
                accelerator.clip_grad_value_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
            local.step()
    return dict(accelerator.get_state_dict(model))


accelerator = Accelerator()
set_seed(0)
seen = dict([*loaders(), *collectives(accelerator)])
seen |= {style: train(style) for style in ("plain", "no_sync", "twice", "own backward", "local")}
torch.save(seen, f"{sys.argv[2]}.{accelerator.process_index}")
