"""An ordinary accelerate script. Each rank prints what it sees of the job."""

import json
import os
import sys

import torch
from accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(accelerator.process_index)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.arange(32.0).reshape(8, 4), batch_size=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1e-3), loader)
for batch in loader:
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()

ranks = accelerator.gather(torch.tensor([accelerator.process_index])).tolist()
weight = accelerator.unwrap_model(model).weight.sum().item()
sys.stdout.write(json.dumps({"ranks": ranks, "weight": weight, "type": accelerator.distributed_type.value}) + "\n")
accelerator.wait_for_everyone()
accelerator.end_training()
# The model keeps its group, whose thread may abort the process if it frees a tensor while Python shuts down.
sys.stdout.flush()
os._exit(0)
