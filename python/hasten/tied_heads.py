"""Keeping a table that is also the head to two gradients at once, where autograd would hold three.

Autograd keeps the head's gradient until the embedding's comes, and adds in place only to a tensor that nothing else
refers to. The head's is a transposed view, to which its base counts as such a reference.
"""

from collections import Counter
from typing import Any

import torch
from torch import nn

#: From a linear layer's output to its transposed weight: a reshape, the matmul, and the transposition.
_MOST_NODES = 3


def sum_tied_gradients_in_place(model: nn.Module) -> None:
    holders = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    for module in model.modules():
        if isinstance(module, nn.Linear) and holders[module._parameters.get("weight")] > 1:
            module.register_forward_hook(torch.compiler.disable(_watch_transposition), prepend=True)


def _watch_transposition(_module: nn.Module, _inputs: Any, output: Any) -> None:
    """Under autocast the gradient is then converted, and so is no view anyway."""
    node = getattr(output, "grad_fn", None)
    for _ in range(_MOST_NODES):
        if node is None or not node.next_functions:
            return
        if node.name() == "TBackward0":
            node.register_hook(_without_base)
            return
        node, _ = node.next_functions[-1]


def _without_base(gradients: tuple[torch.Tensor | None, ...], _: Any) -> tuple[torch.Tensor] | None:
    (gradient,) = gradients
    # With `create_graph` the gradient has a history of its own.
    return None if gradient is None or gradient.requires_grad else (gradient.data,)
