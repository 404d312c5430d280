"""Prints what this machine can do at best, on PyTorch's threads, as one JSON object."""

import json
import time
from collections.abc import Callable

import torch

SIDE = 2048
# Far more than any cache holds.
READ_SHAPE = (1 << 16, 1 << 12)


def best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    left = torch.randn(SIDE, SIDE)
    right = torch.randn(SIDE, SIDE)
    matmuls = [best_seconds(lambda: left @ right)]
    if torch.backends.mkldnn.is_available():
        matmuls.append(best_seconds(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")))
    table = torch.ones(READ_SHAPE)
    row = torch.ones(READ_SHAPE[1])
    read = min(best_seconds(work) for work in [table.sum, table.amax, lambda: table @ row])
    flops = 2 * SIDE**3
    limits = {"flops": flops / matmuls[0], "best_flops": flops / min(matmuls), "read_bytes": table.nbytes / read}
    print(json.dumps(limits))


if __name__ == "__main__":
    main()
