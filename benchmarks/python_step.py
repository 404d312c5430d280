"""Times a step of small Python models on 2 ranks under hasten's Accelerator and accelerate's, in turn.

Run it with a Python that has the hasten package, accelerate and transformers. docs/python.md gives the method.
"""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from harness.arguments import make_parser, positive
from harness.figures import Figure, Target, speedup
from harness.processes import ONE_THREAD, run_in_terminal
from harness.runner import Part, Results, Runner

MODELS = ["mlp", "convnet", "bert"]
WORLD_SIZE = 2
BATCH_SIZE = 16

# Trains for an epoch, and returns a step's milliseconds and the last loss.
Epoch = Callable[[], tuple[float, float]]


def make_job(name: str, rows: int) -> tuple[Any, Any, Callable[[Any, Any], Any]]:
    """A model, its examples and its loss."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    if name == "bert":
        from transformers import BertConfig, BertForSequenceClassification

        sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
        model = BertForSequenceClassification(BertConfig(vocab_size=1000, **sizes))
        return model, torch.randint(1000, (rows, 32)), lambda model, it: model(it, labels=it[:, 0] % 2).loss
    if name == "convnet":
        convolutions = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32)]
        model = nn.Sequential(*convolutions, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
        inputs = torch.randn(rows, 3, 16, 16)
    else:
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
        inputs = torch.randn(rows, 64)
    return model, inputs, lambda model, it: model(it).square().mean()


def make_epoch(accelerator: Any, name: str, steps: int) -> Epoch:
    import torch

    model, examples, loss_of = make_job(name, steps * BATCH_SIZE * WORLD_SIZE)
    loader = torch.utils.data.DataLoader(examples, BATCH_SIZE, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4), loader)

    def epoch() -> tuple[float, float]:
        torch.manual_seed(1)
        accelerator.wait_for_everyone()
        start = time.perf_counter()
        for batch in loader:
            with accelerator.accumulate(model):
                loss = loss_of(model, batch)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        return 1000 * (time.perf_counter() - start) / steps, loss.item()

    return epoch


def compare_epochs(name: str, our_epoch: Epoch, peer_epoch: Epoch, _runner: Runner) -> Iterator[Figure]:
    our_ms, our_loss = our_epoch()
    peer_ms, peer_loss = peer_epoch()
    losses = f"last loss {our_loss:.5f}, and accelerate's {peer_loss:.5f}"
    yield Figure(f"{name}: hasten's step", our_ms, detail=losses, template="{:.2f} ms")
    yield Figure(f"{name}: accelerate's step", peer_ms, template="{:.2f} ms")
    yield speedup(f"{name}: steps per second, over accelerate's", our_ms, peer_ms, "ms a step", Target(least=1))


def run_rank(options: argparse.Namespace) -> None:
    # accelerate must come first, since it cannot use a store that is already on the job's port.
    peer = importlib.import_module("accelerate").Accelerator()
    ours = importlib.import_module("hasten").Accelerator()
    results = Results(shows_progress=False)
    for name in MODELS:
        our_epoch = make_epoch(ours, name, options.steps)
        peer_epoch = make_epoch(peer, name, options.steps)
        # Each side's first epoch is its warm-up.
        our_epoch()
        peer_epoch()
        results.measure(options, [Part(partial(compare_epochs, name, our_epoch, peer_epoch), repeats=True)])
    peer.end_training()
    if ours.is_main_process:
        results.report()


def main() -> None:
    parser = make_parser(__doc__, runs=9, takes_binary=False)
    parser.add_argument("--steps", type=positive, default=100)
    options = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(options)
        return
    launcher = [sys.executable, "-m", "hasten", "launch", "--cpu", f"--num_processes={WORLD_SIZE}"]
    sys.exit(run_in_terminal([*launcher, __file__, *sys.argv[1:]], ONE_THREAD))


if __name__ == "__main__":
    main()
