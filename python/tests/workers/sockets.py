"""Prints the addresses on which this process listens, once it has joined its job and made a further group."""

from pathlib import Path

import torch.distributed as distributed
from hasten import Accelerator

LISTENING = "0A"

accelerator = Accelerator()
distributed.barrier(distributed.new_group())
own = {str(file.readlink()) for file in Path("/proc/self/fd").iterdir() if file.exists()}
for table in Path("/proc/self/net").glob("tcp*"):
    for fields in map(str.split, table.read_text().splitlines()[1:]):
        if fields[3] == LISTENING and f"socket:[{fields[9]}]" in own:
            print(fields[1].split(":")[0])
accelerator.wait_for_everyone()
