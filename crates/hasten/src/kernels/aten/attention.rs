//! Flash attention on packed examples (`flash_attn_varlen_func`), in one call for each layer.
//!
//! Dao, 2023, "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning".

use hasten_torch::operator;

use super::has_kernels;
use crate::kernels::{Form, admit_attention};
use crate::ops::sdpa::{Backend, backend_for};
use crate::ops::{AttentionOptions, AttentionShape, MaskType, Packing, compiles_shapes};
use crate::{DType, Device, Pass, Result, Tensor};

/// The kernel takes heads of a multiple of this size.
const HEAD_ALIGNMENT: usize = 8;

pub(super) fn varlen_obstacle(shape: AttentionShape, dtype: DType, device: Device) -> Result<Option<&'static str>> {
    if !has_kernels(&["aten::_flash_attention_forward", "aten::_flash_attention_backward"], device)? {
        return Ok(Some("this device has no variable-length flash attention"));
    }
    if compiles_shapes(device) {
        return Ok(Some("this device's tokens are padded, which variable-length flash attention does not take"));
    }
    if ![DType::BF16, DType::F16].contains(&dtype) {
        return Ok(Some("flash attention takes 16-bit types only"));
    }
    if shape.has_bias {
        return Ok(Some("flash attention takes no position bias"));
    }
    if shape.has_softcap {
        return Ok(Some("PyTorch's flash attention takes no soft cap"));
    }
    if shape.has_sinks {
        return Ok(Some("PyTorch's flash attention takes no sinks"));
    }
    // PyTorch knows which cards, and which sizes of head, its flash kernels were built for.
    let unmasked = AttentionShape::new(shape.head_dim, MaskType::Causal).with_dropout(shape.has_dropout);
    if backend_for(unmasked, dtype, device)? != Backend::Flash {
        return Ok(Some("flash attention does not run on this card, or not with heads of this size"));
    }
    Ok(None)
}

pub(super) fn dropout_obstacle(shape: AttentionShape, dtype: DType, device: Device) -> Result<Option<&'static str>> {
    if !shape.has_dropout {
        return Ok(Some("it is for attention with dropout"));
    }
    if shape.is_beyond_sdpa() {
        return Ok(Some("PyTorch's fused attention takes no soft cap and no sinks"));
    }
    let is_math = backend_for(shape, dtype, device)? == Backend::Math;
    Ok(is_math.then_some("PyTorch has no fused kernel here that can train this attention"))
}

pub(super) fn varlen_attention(
    pass: &Pass,
    packing: &Packing,
    inputs @ [queries, keys, values]: [&Tensor; 3],
    options: &AttentionOptions,
) -> Result<Option<Tensor>> {
    let lengths = packing.lengths();
    let [query_tokens, num_heads, head_dim] = queries.dims()?;
    let [key_tokens, num_kv_heads, key_head_dim] = keys.dims()?;
    // The operator checks little, and would leave any padded rows as it found them.
    let fits = query_tokens == lengths.iter().map(|(queries, _)| queries).sum::<usize>()
        && key_tokens == lengths.iter().map(|(_, keys)| keys).sum::<usize>()
        && key_head_dim == head_dim
        && num_heads.is_multiple_of(num_kv_heads)
        && values.shape() == keys.shape();
    let shape = packing.shape(pass, inputs, options)?;
    let fits = fits && !shape.is_beyond_sdpa();
    if !fits || !admit_attention(Form::VarlenAttention, queries.device(), values.dtype(), shape)? {
        return Ok(None);
    }

    // Zeros add nothing to a score, and their part of the output is cut off.
    let padding = head_dim.next_multiple_of(HEAD_ALIGNMENT) - head_dim;
    let pad_heads = |heads: &Tensor| {
        if padding == 0 {
            return heads.contiguous();
        }
        operator!("aten::constant_pad_nd", heads, [0, padding])?[0].contiguous()
    };
    let queries = pad_heads(queries)?;
    let keys = pad_heads(keys)?;
    let values = pad_heads(values)?;
    let [cu_seqlens_q, cu_seqlens_k] = packing.cu_seqlens()?;
    let max_seqlen_q = lengths.iter().map(|(queries, _)| *queries).max().unwrap_or(0);
    let max_seqlen_k = lengths.iter().map(|(_, keys)| *keys).max().unwrap_or(0);
    let is_causal = matches!(packing.mask_type(), MaskType::Causal | MaskType::SlidingWindow(_));
    // No window is `None`, because not every build reads -1 so.
    let (window_left, window_right) = match packing.mask_type() {
        MaskType::SlidingWindow(window) => (Some(window - 1), Some(0_usize)),
        MaskType::BidirectionalWindow(reach) => (Some(reach), Some(reach)),
        MaskType::Bidirectional | MaskType::Causal => (None, None),
    };
    let dropout = if shape.has_dropout { options.dropout } else { 0.0 };
    let return_debug_mask = false;
    let call = || {
        operator!(
            "aten::_flash_attention_forward",
            queries,
            keys,
            values,
            cu_seqlens_q,
            cu_seqlens_k,
            max_seqlen_q,
            max_seqlen_k,
            dropout,
            is_causal,
            return_debug_mask,
            options.scale,
            window_left,
            window_right
        )
    };
    let results = if shape.has_dropout { pass.generator().lend(queries.device(), call) } else { call() }?;
    let output = if padding == 0 { results[0].clone() } else { results[0].narrow(2, 0, head_dim)? };
    output.flatten(1, 2).map(Some)
}
