"""Saves a state with accelerate, and what training on from it gives. Usage: accelerates_state.py FOLDER"""

import sys
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn


def make_training(accelerator: Accelerator) -> Any:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    counter = torch.optim.swa_utils.AveragedModel(nn.Linear(1, 1))
    accelerator.register_for_checkpointing(counter)
    return *accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)), counter


def train(accelerator: Accelerator, model: nn.Module, optimizer: Any, scheduler: Any, counter: Any) -> Any:
    for _ in range(3):
        accelerator.backward(model(torch.randn(5, 4)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        counter.n_averaged += 1
    return {**accelerator.get_state_dict(model), "count": counter.n_averaged}


if __name__ == "__main__":
    accelerator, folder = Accelerator(), Path(sys.argv[1])
    assert type(accelerator).__module__ == "accelerate.accelerator"
    training = make_training(accelerator)
    torch.manual_seed(accelerator.process_index)
    train(accelerator, *training)
    accelerator.save_state(folder)
    accelerator.save(train(accelerator, *training), folder / "continued.pt")
