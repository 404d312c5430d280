//! Attention by the CPU's kernel, which reads each example where it lies and keeps no scores for backward.

use hasten_kernels::{self as kernels, AttentionGradients, BiasLayout, Matrix, MatrixMut, Span, Threads, Window};
use hasten_torch::grad_enabled;
use hasten_torch::internal::with_memory;

use super::elementwise::dropout_kernel;
use super::operand::{Operand, empty_like, run, takes, torch_has_faster_instructions};
use crate::kernels::{Form, admit, admit_attention, is_forced};
use crate::model::dropout_mask::{MatrixMask, Site};
use crate::ops::graph::{SavedTensors, with_backward_saving_output};
use crate::ops::{AttentionOptions, MaskType, Packing};
use crate::{DType, Device, Pass, Result, Tensor};

/// All that the kernel needs but the tensors.
struct AttentionCall {
    spans: Vec<Span>,
    num_heads: usize,
    window: Window,
    scale: f32,
    softcap: Option<f32>,
    bias_layout: Option<BiasLayout>,
    dropout: Option<MatrixMask>,
}

impl AttentionCall {
    /// `None` if the kernel cannot take these arguments. Keys and values end in `[num_kv_heads, head_dim]`.
    fn new(
        [queries, keys, values]: [&Tensor; 3],
        spans: Vec<Span>,
        mask_type: MaskType,
        options: &AttentionOptions,
    ) -> Option<Self> {
        let [tokens, num_heads, head_dim] = queries.shape()[..] else { return None };
        let [.., num_kv_heads, key_head_dim] = keys.shape()[..] else { return None };
        let bias_layout = match options.bias.as_ref().map(Tensor::shape).as_deref() {
            None => None,
            Some(&[bias_heads, queries, keys]) if bias_heads == num_heads => Some(BiasLayout::Pairs([queries, keys])),
            Some(&[bias_heads, distances]) if bias_heads == num_heads && distances % 2 == 1 => {
                Some(BiasLayout::Distances(distances.div_ceil(2)))
            }
            Some(_) => return None,
        };
        let is_covered = |span: &Span| {
            bias_layout
                .map(BiasLayout::reach)
                .is_none_or(|[rows, keys]| span.queries.len() <= rows && span.keys.len() <= keys)
        };
        let fits = takes([queries, keys, values].into_iter().chain(&options.bias).chain(&options.sinks))
            && keys.shape() == values.shape()
            && key_head_dim == head_dim
            && num_heads.is_multiple_of(num_kv_heads)
            && spans.last().is_some_and(|last| last.queries.end == tokens)
            && spans.iter().all(|span| is_covered(span) && span.keys.end * num_kv_heads * head_dim <= keys.numel());
        let window = match mask_type {
            MaskType::Bidirectional => Window::All,
            MaskType::Causal => Window::Causal(usize::MAX),
            MaskType::SlidingWindow(window) => Window::Causal(window),
            MaskType::BidirectionalWindow(reach) => Window::Around(reach),
        };
        let scale = options.scale as f32;
        let softcap = options.softcap.map(|cap| cap as f32);
        fits.then_some(Self { spans, num_heads, window, scale, softcap, bias_layout, dropout: None })
    }

    /// An absent bias or absent sinks are empty.
    fn kernel<'a>(
        &'a self,
        [queries, keys, values]: [Matrix<'a>; 3],
        bias: &'a [f32],
        sinks: &'a [f32],
    ) -> kernels::Attention<'a> {
        let Self { ref spans, num_heads, window, scale, softcap, .. } = *self;
        let dropout = self.dropout.as_ref().map(dropout_kernel);
        let bias = self.bias_layout.map(|layout| (bias, layout));
        let sinks = if sinks.is_empty() { None } else { Some(sinks) };
        kernels::Attention { queries, keys, values, num_heads, spans, window, scale, softcap, sinks, bias, dropout }
    }

    fn forward(&self, inputs: [&Tensor; 3], options: &AttentionOptions) -> Result<(Tensor, Vec<f32>)> {
        self.with_kernel(inputs, options, |kernel, threads, output| kernel.forward(threads, output))
    }

    fn decode(&self, inputs: [&Tensor; 3], options: &AttentionOptions) -> Result<Tensor> {
        Ok(self.with_kernel(inputs, options, |kernel, threads, output| kernel.decode(threads, output))?.0)
    }

    /// The output that `write` fills, and what that returns.
    fn with_kernel<T>(
        &self,
        inputs: [&Tensor; 3],
        options: &AttentionOptions,
        write: fn(kernels::Attention, Threads, MatrixMut) -> T,
    ) -> Result<(Tensor, T)> {
        let queries = Operand::rows_of(inputs[0], 2)?;
        let keys = Operand::rows_of(inputs[1], 2)?;
        let values = Operand::rows_of(inputs[2], 2)?;
        let output = Tensor::empty(&queries.shape(), inputs[2].dtype(), Device::CPU)?;
        let bias = Operand::optional(options.bias.as_ref())?;
        let sinks = Operand::optional(options.sinks.as_ref())?;
        let inputs = [&queries, &keys, &values, &bias, &sinks];
        let returned = run(inputs, [&Operand::rows(&output)?], |threads, [inputs @ .., bias, sinks], [output]| {
            write(self.kernel(inputs, &bias.to_floats(), &sinks.to_floats()), threads, output)
        })?;
        Ok((output, returned))
    }

    /// The gradients of the queries, the keys, the values, and any bias and sinks.
    fn backward(
        &self,
        [queries, keys, values, output]: &[Tensor; 4],
        options: &AttentionOptions,
        grad_output: &Tensor,
        softmax_stats: &[f32],
    ) -> Result<Vec<Option<Tensor>>> {
        let bias = options.bias.as_ref();
        let [tokens, num_kv_heads, head_dim] = keys.dims()?;
        let group_size = self.num_heads / num_kv_heads;
        let by_token = |tensor| Operand::rows_of(tensor, 2);

        // The kernel gives the keys and values a gradient for each query head. Those of a group are summed in fp32.
        let kv_grad_dtype = if group_size > 1 { DType::F32 } else { keys.dtype() };
        let grad_queries = empty_like(queries)?;
        let grad_keys = Tensor::empty(&[tokens, self.num_heads, head_dim], kv_grad_dtype, Device::CPU)?;
        let grad_values = Tensor::empty(&[tokens, self.num_heads, head_dim], kv_grad_dtype, Device::CPU)?;
        let mut grad_bias = bias.filter(|bias| bias.requires_grad()).map(|bias| vec![0.0; bias.numel()]);
        let mut grad_sinks = vec![0.0; self.spans.len() * self.num_heads];
        let output = Operand::rows(output)?;
        let grad_output = Operand::rows(grad_output)?;
        run(
            [
                &by_token(queries)?,
                &by_token(keys)?,
                &by_token(values)?,
                &Operand::optional(bias)?,
                &Operand::optional(options.sinks.as_ref())?,
                &output,
                &grad_output,
            ],
            [&by_token(&grad_queries)?, &by_token(&grad_keys)?, &by_token(&grad_values)?],
            |threads, [inputs @ .., bias, sinks, output, grad_output], [queries, keys, values]| {
                let gradients = AttentionGradients {
                    queries,
                    keys,
                    values,
                    bias: grad_bias.as_deref_mut(),
                    sinks: &mut grad_sinks,
                };
                let bias = bias.to_floats();
                let sinks = sinks.to_floats();
                self.kernel(inputs, &bias, &sinks).backward(threads, output, grad_output, softmax_stats, gradients);
            },
        )?;
        let sum_groups = |per_query_head: &Tensor| {
            if group_size > 1 {
                per_query_head.unflatten(1, &[num_kv_heads, group_size])?.sum_over(&[2], false)
            } else {
                Ok(per_query_head.clone())
            }
        };
        let mut gradients =
            vec![Some(grad_queries.clone()), Some(sum_groups(&grad_keys)?), Some(sum_groups(&grad_values)?)];
        if let Some(bias) = bias {
            gradients.push(match grad_bias {
                Some(sums) => Some(Tensor::from_slice(&sums, &bias.shape(), Device::CPU)?),
                None => None,
            });
        }
        if options.sinks.is_some() {
            let per_example = Tensor::from_slice(&grad_sinks, &[self.spans.len(), self.num_heads], Device::CPU)?;
            gradients.push(Some(per_example.sum_over(&[0], false)?));
        }
        Ok(gradients)
    }
}

pub(super) fn attend_packed(
    pass: &Pass,
    packing: &Packing,
    inputs @ [queries, keys, values]: [&Tensor; 3],
    options: &AttentionOptions,
    site: Option<Site>,
) -> Result<Option<Tensor>> {
    let lengths = packing.lengths();
    let mask_type = packing.mask_type();
    let mut spans = Vec::new();
    let mut query_end = 0;
    let mut key_end = 0;
    for (num_queries, num_keys) in lengths {
        spans.push(Span { queries: query_end..query_end + num_queries, keys: key_end..key_end + num_keys });
        query_end += num_queries;
        key_end += num_keys;
    }
    let Some(mut call) = AttentionCall::new(inputs, spans, mask_type, options) else { return Ok(None) };
    if !matches!(keys.shape()[..], [tokens, _, _] if tokens == key_end) {
        return Ok(None);
    }
    let shape = packing.shape(pass, inputs, options)?;
    if shape.suits_host_sdpa() && torch_has_faster_instructions(values.dtype())? && !is_forced() {
        return Ok(None);
    }
    if !admit_attention(Form::VarlenAttention, Device::CPU, values.dtype(), shape)? {
        return Ok(None);
    }
    call.dropout = site.map(|site| site.packed_attention_mask(lengths, call.num_heads));
    let (output, softmax_stats) = call.forward(inputs, options)?;
    let inputs: Vec<_> = inputs.into_iter().chain(&options.bias).chain(&options.sinks).collect();
    let saved_terms = SavedTensors::new(options.bias.iter().chain(&options.sinks));
    let options = options.clone();
    with_backward_saving_output(&inputs, output.clone(), [queries, keys, values, &output], move |saved, grad_output| {
        saved_terms.check_unchanged()?;
        call.backward(&saved, &options, &grad_output, &softmax_stats)
    })
    .map(Some)
}

/// One query for each of a cache's first rows, which hold this many keys.
pub(super) fn decode_spans(lengths: &[usize], capacity: usize) -> Vec<Span> {
    let span = |(row, length)| Span { queries: row..row + 1, keys: row * capacity..row * capacity + length };
    lengths.iter().enumerate().map(span).collect()
}

pub(super) fn attend_cached(
    inputs @ [_, keys, _]: [&Tensor; 3],
    lengths: &[usize],
    mask_type: MaskType,
    options: &AttentionOptions,
) -> Result<Option<Tensor>> {
    let [_, capacity, _, _] = keys.dims()?;
    let spans = decode_spans(lengths, capacity);
    let Some(call) = AttentionCall::new(inputs, spans, mask_type, options) else { return Ok(None) };
    let has_usual_bias =
        call.bias_layout.is_none_or(|layout| matches!(layout, BiasLayout::Pairs([rows, _]) if rows == lengths.len()));
    if !has_usual_bias || grad_enabled()? || !admit(Form::CachedAttention, Device::CPU, keys.dtype())? {
        return Ok(None);
    }
    call.decode(inputs, options).map(Some)
}

pub(super) fn store_cached(cache: &Tensor, slots: &[usize], new_states: &Tensor) -> Result<bool> {
    let [batch_size, capacity, num_heads, head_dim] = cache.dims()?;
    let shape = new_states.dims()?;
    let fits = shape == [slots.len(), num_heads, head_dim] && slots.iter().all(|slot| *slot < batch_size * capacity);
    if !(fits && takes([cache, new_states]) && cache.dtype() == new_states.dtype() && new_states.is_contiguous())
        || grad_enabled()?
    {
        return Ok(false);
    }
    if !admit(Form::CachedAttention, Device::CPU, cache.dtype())? {
        return Ok(false);
    }
    with_memory([Some(new_states)], [Some(cache)], |[new_states], [cache]| {
        for (token, slot) in new_states.chunks_exact(new_states.len() / slots.len()).zip(slots) {
            cache[slot * token.len()..][..token.len()].copy_from_slice(token);
        }
        true
    })
}
