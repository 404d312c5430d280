//! Flash attention on packed examples (`flash_attn_varlen_func`), in one call for each layer.
//!
//! Dao, 2023, "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning".

use hasten_torch::{Generator, operator, with_grad, without_autocast};

use super::has_kernels;
use crate::kernels::{Form, admit_attention};
use crate::ops::graph::with_backward_saving_output;
use crate::ops::sdpa::{Backend, backend_for};
use crate::ops::{AttentionOptions, AttentionShape, MaskType, Packing, compiles_shapes};
use crate::{DType, Device, Pass, Result, Tensor, bug};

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
        && values.shape() == keys.shape()
        && options.softcap.is_none();
    let shape = packing.shape(pass, inputs, options)?;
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
    let padded = [pad_heads(queries)?, pad_heads(keys)?, pad_heads(values)?];
    let call = FlashCall::new(packing, options.scale, if shape.has_dropout { options.dropout } else { 0.0 })?;
    let output = match &options.sinks {
        Some(sinks) => call.with_sinks(padded.each_ref(), sinks, pass.generator())?,
        None => call.forward(padded.each_ref(), pass.generator())?.output,
    };
    let output = if padding == 0 { output } else { output.narrow(2, 0, head_dim)? };
    output.flatten(1, 2).map(Some)
}

/// The arguments that flash attention's forward and backward operators share.
struct FlashCall {
    cu_seqlens: [Tensor; 2],
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    dropout: f64,
    is_causal: bool,
    scale: f64,
    window_left: Option<usize>,
    window_right: Option<usize>,
}

struct FlashResults {
    output: Tensor,
    /// `[num_heads, tokens]`: the logarithm of each softmax's denominator.
    logsumexp: Tensor,
    /// What backward needs to draw the same dropout.
    rng_state: [Tensor; 2],
}

impl FlashCall {
    fn new(packing: &Packing, scale: f64, dropout: f64) -> Result<Self> {
        let lengths = packing.lengths();
        // No window is `None`, because not every build reads -1 so.
        let (window_left, window_right) = match packing.mask_type() {
            MaskType::SlidingWindow(window) => (Some(window - 1), Some(0)),
            MaskType::BidirectionalWindow(reach) => (Some(reach), Some(reach)),
            MaskType::Bidirectional | MaskType::Causal => (None, None),
        };
        Ok(Self {
            cu_seqlens: packing.cu_seqlens()?.clone(),
            max_seqlen_q: lengths.iter().map(|(queries, _)| *queries).max().unwrap_or(0),
            max_seqlen_k: lengths.iter().map(|(_, keys)| *keys).max().unwrap_or(0),
            dropout,
            is_causal: matches!(packing.mask_type(), MaskType::Causal | MaskType::SlidingWindow(_)),
            scale,
            window_left,
            window_right,
        })
    }

    fn forward(&self, [queries, keys, values]: [&Tensor; 3], generator: &Generator) -> Result<FlashResults> {
        let return_debug_mask = false;
        let call = || {
            operator!(
                "aten::_flash_attention_forward",
                queries,
                keys,
                values,
                self.cu_seqlens[0],
                self.cu_seqlens[1],
                self.max_seqlen_q,
                self.max_seqlen_k,
                self.dropout,
                self.is_causal,
                return_debug_mask,
                self.scale,
                self.window_left,
                self.window_right
            )
        };
        let results = if self.dropout == 0.0 { call() } else { generator.lend(queries.device(), call) }?;
        let [output, logsumexp, seed, offset, ..] = &results[..] else {
            bug!("flash attention returned {} tensors", results.len());
        };
        Ok(FlashResults {
            output: output.clone(),
            logsumexp: logsumexp.clone(),
            rng_state: [seed.clone(), offset.clone()],
        })
    }

    /// The gradients of the queries, the keys and the values.
    fn backward(
        &self,
        [queries, keys, values]: [&Tensor; 3],
        results: &FlashResults,
        grad_output: &Tensor,
    ) -> Result<Vec<Tensor>> {
        operator!(
            "aten::_flash_attention_backward",
            grad_output.contiguous()?,
            queries,
            keys,
            values,
            results.output,
            results.logsumexp,
            self.cu_seqlens[0],
            self.cu_seqlens[1],
            self.max_seqlen_q,
            self.max_seqlen_k,
            self.dropout,
            self.is_causal,
            results.rng_state[0],
            results.rng_state[1],
            self.scale,
            self.window_left,
            self.window_right
        )
    }

    /// A sink only adds to a softmax's denominator, so it scales down the output of a kernel that knows nothing of it.
    ///
    /// The backward kernel takes the weights as `exp(score - logsumexp)`. Given the larger denominator and the smaller
    /// output, it computes the gradients of attention with sinks.
    fn with_sinks(self, inputs: [&Tensor; 3], sinks: &Tensor, generator: &Generator) -> Result<Tensor> {
        let [queries, keys, values] = inputs;
        let device = queries.device();
        let sink_logits = sinks.detach()?.to_dtype(DType::F32)?.unsqueeze(1)?;
        let forward = || {
            let results = self.forward(inputs, generator)?;
            let logsumexp = operator!("aten::logaddexp", results.logsumexp, sink_logits)?[0].contiguous()?;
            let share_of_keys = results.logsumexp.sub(&logsumexp)?.exp()?;
            results.output.mul_(&share_of_keys.transpose(0, 1)?.unsqueeze(2)?)?;
            Ok(FlashResults { logsumexp, ..results })
        };
        let results = with_grad(false, || without_autocast(device, forward))?;
        let output = results.output.clone();
        let trains_sinks = sinks.requires_grad();
        let saved = [queries, keys, values, &sink_logits];
        with_backward_saving_output(&[queries, keys, values, sinks], output, saved, move |saved, grad_output| {
            let [queries, keys, values, sink_logits] = &saved;
            let gradients = self.backward([queries, keys, values], &results, &grad_output)?;
            let grad_sinks =
                if trains_sinks { Some(sinks_gradient(sink_logits, &results, &grad_output)?) } else { None };
            Ok(gradients.into_iter().map(Some).chain([grad_sinks]).collect())
        })
    }
}

/// As a score's gradient, for a key whose value is zero. `sink_logits` is `[num_heads, 1]`.
fn sinks_gradient(sink_logits: &Tensor, results: &FlashResults, grad_output: &Tensor) -> Result<Tensor> {
    let sink_weights = sink_logits.sub(&results.logsumexp)?.exp()?;
    let deltas = grad_output.to_dtype(DType::F32)?.mul(&results.output)?.sum_over(&[2], false)?;
    sink_weights.mul(&deltas.transpose(0, 1)?)?.sum_over(&[1], false)?.scale(-1.0)
}
