"""hasten's dropout in place of PyTorch's, so that a mask depends on the example and not on its micro-batch."""

from typing import Any

import torch
from _hasten_boundary import engine

fused_attention = torch.nn.functional.scaled_dot_product_attention


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training or p == 0 or input.numel() == 0:
        return input
    return engine("dropout", input, float(p))


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch has no fused attention with dropout on the CPU, so there the plain definition costs nothing more."""
    if dropout_p == 0 or not query.is_cpu:
        return fused_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], dim=-3)
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    scores = scores.float()
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        # A padding token may see no key at all, which with -inf would give NaN.
        attn_mask = torch.where(attn_mask, 0.0, torch.finfo(torch.float32).min)
    if attn_mask is not None:
        scores = scores + attn_mask
    return dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value


def install() -> None:
    torch.nn.functional.dropout = dropout
    torch.nn.functional.scaled_dot_product_attention = attention
