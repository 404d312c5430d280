"""Taking wrappers off a model. `prepare` adds none, but a script may."""

from typing import Any

from torch import nn

from .forwards import MixedPrecision

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def extract_model_from_parallel(
    model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True, recursive: bool = False
) -> Any:
    """Takes off `DataParallel`, with `recursive` also the children's, and if asked mixed precision and compilation."""
    compiled = model if "_orig_mod" in model._modules else None
    layers = [model] if compiled is None else [compiled, compiled._orig_mod]
    while isinstance(layers[-1], _PARALLEL):
        layers.append(layers[-1].module)
    inner = layers[-1]
    for name, child in inner.named_children() if recursive else []:
        setattr(inner, name, extract_model_from_parallel(child, recursive=True))
    for layer in [] if keep_fp32_wrapper else layers:
        if isinstance(layer.forward, MixedPrecision):
            layer.forward = layer.forward.__wrapped__
    if compiled is None or not keep_torch_compile:
        return inner
    compiled._orig_mod = inner
    return compiled
