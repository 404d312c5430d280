"""Saves in the middle of an epoch, and goes on from there with new objects. Written for accelerate."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class History:
    def __init__(self) -> None:
        self.losses: list[float] = []

    def state_dict(self) -> dict[str, list[float]]:
        return {"losses": self.losses}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.losses = state["losses"]


def train(resumes: bool) -> None:
    accelerator, history = Accelerator(), History()
    set_seed(3)
    points = torch.randn(50, 5)
    loader = DataLoader(TensorDataset(points, points.sum(1, keepdim=True).sin()), batch_size=4)
    set_seed(4 + resumes)
    model = nn.Sequential(nn.Linear(5, 11), nn.Tanh(), nn.Linear(11, 1))
    if rule == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [10, 25], 0.5)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    accelerator.register_for_checkpointing(history)
    if resumes:
        accelerator.load_state(f"{output}.state")

    first_epoch, done = divmod(len(history.losses), len(loader))
    for epoch in range(first_epoch, 3):
        for inputs, targets in accelerator.skip_first_batches(loader, done) if epoch == first_epoch else loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            history.losses.append(accelerator.reduce(loss.detach(), "mean").item())
            if not resumes and len(history.losses) == len(loader) + 2:
                accelerator.save_state(f"{output}.state")
                accelerator.wait_for_everyone()
                return
    accelerator.save({"weights": accelerator.get_state_dict(model), "losses": torch.tensor(history.losses)}, output)


rule, output = sys.argv[1:]
train(resumes=False)
train(resumes=True)
