"""Times a step of small Python models on 2 ranks under hasten's Accelerator and accelerate's, in turn.

Run it with a Python that has the hasten package, accelerate and transformers. docs/python.md gives the method.
"""

import argparse
import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

LIBRARIES = ("hasten", "accelerate")
BATCH_SIZE = 16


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


def make_epoch(accelerator: Any, name: str, steps: int) -> Callable[[], tuple[float, float]]:
    """A function that trains for an epoch, and gives a step's seconds and the last loss."""
    import torch

    model, examples, loss_of = make_job(name, steps * BATCH_SIZE * 2)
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
        return (time.perf_counter() - start) / steps, loss.item()

    return epoch


def work(options: argparse.Namespace) -> None:
    # accelerate must come first, since it cannot use a store that is already on the job's port.
    peer, ours = (importlib.import_module(library).Accelerator() for library in reversed(LIBRARIES))
    is_missed = False
    for name in "mlp", "convnet", "bert":
        epochs = [make_epoch(accelerator, name, options.steps) for accelerator in (ours, peer)]
        runs = [[epoch() for epoch in epochs] for _ in range(options.runs + 1)][1:]
        ratios = [theirs[0] / own[0] for own, theirs in runs]
        times = [
            f"{library} {median(run[at][0] for run in runs) * 1000:.2f} ms" for at, library in enumerate(LIBRARIES)
        ]
        losses = " and ".join(f"{loss:.5f}" for _, loss in runs[-1])
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        ours.print(f"{name}: {', '.join(times)}, {median(ratios):.2f}x the speed ({spread}); last losses {losses}")
        is_missed |= median(ratios) < 1
    peer.end_training()
    if is_missed and ours.is_main_process:
        sys.exit("The target was missed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if "RANK" in os.environ:
        return work(options)
    launch = [sys.executable, "-m", "hasten", "launch", "--cpu", "--num_processes=2", __file__, *sys.argv[1:]]
    sys.exit(subprocess.run(launch, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=False).returncode)


if __name__ == "__main__":
    main()
