"""Prints what this machine can do at best, on PyTorch's threads, as one JSON object."""

import json
import time
from collections.abc import Callable
from typing import Any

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


def matmul_flops(dtype: Any) -> float:
    """The better of PyTorch's matmul and oneDNN's, which is given its weights already packed."""
    left = torch.randn(SIDE, SIDE).to(dtype)
    right = torch.randn(SIDE, SIDE).to(dtype)
    times = [best_seconds(lambda: left @ right)]
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(right, SIDE)
        times.append(best_seconds(lambda: torch.ops.mkldnn._linear_pointwise(left, packed, None, "none", [], "")))
    return 2 * SIDE**3 / min(times)


def has_bf16_instructions() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def main() -> None:
    flops = {"fp32": matmul_flops(torch.float32)}
    if has_bf16_instructions():
        flops["bf16"] = matmul_flops(torch.bfloat16)
    table = torch.ones(READ_SHAPE)
    row = torch.ones(READ_SHAPE[1])
    read = min(best_seconds(work) for work in [table.sum, table.amax, lambda: table @ row])
    print(json.dumps({"flops": flops, "read_bytes": table.nbytes / read}))


if __name__ == "__main__":
    main()
