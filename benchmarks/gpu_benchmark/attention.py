"""Attention without padding for transformers, through PyTorch's own variable-length flash operator."""

from typing import Any

import torch


def varlen_attention(
    module: Any, query: Any, key: Any, value: Any, _mask: Any, *, dropout: float, scaling: float, **batch: Any
) -> tuple[Any, None]:
    """transformers' attention function. The operands are [1, heads, tokens, head_dim], with examples end to end."""
    # Autocast has no rule for the operator, and a rotation by fp32 tables leaves queries and keys in fp32.
    query, key, value = (operand[0].transpose(0, 1).to(torch.bfloat16) for operand in (query, key, value))
    starts = batch["cu_seq_lens_q"]
    longest = batch["max_length_q"]
    outputs = torch.ops.aten._flash_attention_forward(
        query, key, value, starts, starts, longest, longest, dropout, module.is_causal, False, scale=scaling
    )
    return outputs[0].unsqueeze(0), None


def register_cpu_kernels() -> Any:
    """Gives the operator plain CPU kernels, so that the small mode runs the function above unchanged.

    They leave dropout out, and stay registered for as long as the result lives.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", cpu_forward, "CPU")
    library.impl("_flash_attention_backward", cpu_backward, "CPU")
    return library


def cpu_forward(query: Any, key: Any, value: Any, starts: Any, *options: Any, scale: float) -> tuple[Any, ...]:
    _, longest, _, _, is_causal, _ = options
    # What the real kernel demands.
    assert all(it.dtype == torch.bfloat16 and it.dim() == 3 and it.stride(-1) == 1 for it in (query, key, value))
    assert starts.dtype == torch.int32 and starts[-1] == len(query) and starts.diff().max() <= longest

    heads = query.size(1)
    scores = masked_scores(by_head(query, heads), by_head(key, heads), starts, is_causal, scale)
    output = by_token(scores.softmax(-1) @ by_head(value, heads), query)
    rng_state = torch.zeros(2, dtype=torch.uint64)
    unused = torch.zeros((), dtype=torch.uint64)
    return output, scores.logsumexp(-1), rng_state, unused, query.new_empty(0)


def cpu_backward(grad_output: Any, query: Any, key: Any, value: Any, *saved: Any, scale: float) -> tuple[Any, ...]:
    _, _, starts, _, _, _, _, is_causal, _, _ = saved
    grad, queries, keys, values = (by_head(it, query.size(1)) for it in (grad_output, query, key, value))
    weights = masked_scores(queries, keys, starts, is_causal, scale).softmax(-1)
    grad_weights = grad @ values.mT
    grad_scores = scale * weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
    return (
        by_token(grad_scores @ keys, query),
        by_token(grad_scores.mT @ queries, key),
        by_token(weights.mT @ grad, value),
    )


def masked_scores(queries: Any, keys: Any, starts: Any, is_causal: bool, scale: float) -> Any:
    example = torch.repeat_interleave(starts.diff())
    visible = example[:, None] == example[None, :]
    return (scale * queries @ keys.mT).masked_fill(~(visible.tril() if is_causal else visible), -torch.inf)


def by_head(operand: Any, heads: int) -> Any:
    """[heads, tokens, head_dim] in fp32, with grouped heads repeated."""
    return operand.float().repeat_interleave(heads // operand.size(1), 1).transpose(0, 1)


def by_token(tensor: Any, like: Any) -> Any:
    """Undoes `by_head`, adding up the heads of each group."""
    return tensor.unflatten(0, (like.size(1), -1)).sum(1).transpose(0, 1).to(like.dtype).contiguous()
