"""A convolutional net with batch norm, shuffled data, a schedule and evaluation. Written for accelerate."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

rule, output = sys.argv[1:]
accelerator = Accelerator()
set_seed(1)
images = torch.randn(75, 3, 8, 8)
data = TensorDataset(images, images.mean((2, 3)).argmax(1))
model = nn.Sequential(
    *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
    *(nn.Conv2d(8, 8, 3, stride=2, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)),
)
if rule == "sgd":
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 45)
model, optimizer, training, held_out, scheduler = accelerator.prepare(
    model, optimizer, DataLoader(data, batch_size=6, shuffle=True), DataLoader(data, batch_size=8), scheduler
)

losses = []
for _ in range(3):
    model.train()
    for inputs, classes in training:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), classes)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        losses.append(accelerator.reduce(loss.detach(), "mean"))
    model.eval()
    with torch.no_grad():
        logits = torch.cat([accelerator.gather_for_metrics(model(inputs)) for inputs, _ in held_out])

result = {"weights": accelerator.get_state_dict(model), "losses": torch.stack(losses), "logits": logits}
accelerator.save(result, output)
