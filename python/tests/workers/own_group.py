"""Makes the default group before hasten joins, and says at exit which groups hasten has destroyed."""

import atexit
import sys

import torch
import torch.distributed as distributed
from hasten import Accelerator

distributed.init_process_group("gloo")
destroy = distributed.destroy_process_group
destroyed = []


def record(group: distributed.ProcessGroup | None = None) -> None:
    destroyed.append(distributed.get_backend(group))
    destroy(group)


def report() -> None:
    sys.stdout.write(f"destroyed {destroyed}, and kept {distributed.get_backend()}\n")
    sys.stdout.flush()
    # Or the launcher would stop the slower rank before it has reported.
    distributed.barrier()
    destroy()


distributed.destroy_process_group = record
atexit.register(report)
assert Accelerator().reduce(torch.ones(1), "sum").item() == 2
if sys.argv[1] == "fail":
    raise RuntimeError("the script's own error")
