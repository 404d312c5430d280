//! Attention by the CPU's kernel, which reads each example where it lies and keeps no scores for backward.

use hasten_kernels::{self as kernels, BiasLayout, Gradients, Matrix, Span};
use hasten_torch::grad_enabled;
use hasten_torch::internal::with_memory;

use super::elementwise::dropout_kernel;
use super::operand::{Operand, empty_like, has_native_matmul, run, takes};
use crate::kernels::{Form, admit, admit_attention, is_forced};
use crate::model::dropout_mask::{MatrixMask, Site};
use crate::ops::graph::node_keeping_output;
use crate::ops::{AttentionOptions, MaskType, Packing};
use crate::{DType, Device, Pass, Result, Tensor};

/// All that the kernel needs but the tensors.
struct Call {
    spans: Vec<Span>,
    heads: usize,
    window: Option<usize>,
    scale: f32,
    bias_layout: Option<BiasLayout>,
    dropout: Option<MatrixMask>,
}

impl Call {
    /// `None` if the kernel cannot take these. Keys and values end in `[heads, width]`.
    fn new(
        [queries, keys, values]: [&Tensor; 3],
        spans: Vec<Span>,
        mask_type: MaskType,
        terms: &AttentionOptions,
    ) -> Option<Self> {
        let (&[tokens, heads, width], &[.., key_heads, key_width]) = (&queries.shape()[..], &keys.shape()[..]) else {
            return None;
        };
        let bias_layout = match terms.bias.as_ref().map(Tensor::shape).as_deref() {
            None => None,
            Some(&[own_heads, queries, keys]) if own_heads == heads => Some(BiasLayout::Pairs([queries, keys])),
            Some(&[own_heads, distances]) if own_heads == heads && distances % 2 == 1 => {
                Some(BiasLayout::Distances(distances.div_ceil(2)))
            }
            Some(_) => return None,
        };
        let is_covered = |span: &Span| {
            bias_layout
                .map(BiasLayout::reach)
                .is_none_or(|[rows, keys]| span.queries.len() <= rows && span.keys.len() <= keys)
        };
        let fits = takes([queries, keys, values].into_iter().chain(&terms.bias))
            && keys.shape() == values.shape()
            && key_width == width
            && heads.is_multiple_of(key_heads)
            && spans.last().is_some_and(|last| last.queries.end == tokens)
            && spans.iter().all(|span| is_covered(span) && span.keys.end * key_heads * width <= keys.numel());
        let window = match mask_type {
            MaskType::Bidirectional => None,
            MaskType::Causal => Some(usize::MAX),
            MaskType::SlidingWindow(window) => Some(window),
        };
        fits.then_some(Self { spans, heads, window, scale: terms.scale as f32, bias_layout, dropout: None })
    }

    fn kernel<'a>(&'a self, [queries, keys, values]: [Matrix<'a>; 3], bias: &'a [f32]) -> kernels::Attention<'a> {
        let Self { ref spans, heads, window, scale, .. } = *self;
        let dropout = self.dropout.as_ref().map(dropout_kernel);
        let bias = self.bias_layout.map(|layout| (bias, layout));
        kernels::Attention { queries, keys, values, heads, spans, window, scale, bias, dropout }
    }

    fn forward(&self, inputs: [&Tensor; 3], bias: Option<&Tensor>) -> Result<(Tensor, Vec<f32>)> {
        let [queries, keys, values] = inputs.map(|input| Operand::rows_of(input, 2));
        let queries = queries?;
        let output = Tensor::empty(&queries.shape(), inputs[2].dtype(), Device::CPU)?;
        let inputs = [&queries, &keys?, &values?, &Operand::optional(bias)?];
        let softmaxes = run(inputs, [&Operand::rows(&output)?], |threads, [queries, keys, values, bias], [output]| {
            self.kernel([queries, keys, values], &bias.to_floats()).forward(threads, output)
        })?;
        Ok((output, softmaxes))
    }

    /// `kept` is the queries, the keys, the values, the output, and the bias if there is one.
    fn backward(&self, kept: &[Tensor; 5], upstream: &Tensor, softmaxes: &[f32]) -> Result<Vec<Option<Tensor>>> {
        let ([queries, keys, values, output, bias], whole) = (kept, |tensor| Operand::rows_of(tensor, 2));
        let ([tokens, key_heads, width], bias) = (keys.dims()?, self.bias_layout.map(|_| bias));
        let group = self.heads / key_heads;
        let for_each_head = || {
            Tensor::empty(&[tokens, self.heads, width], if group > 1 { DType::F32 } else { keys.dtype() }, Device::CPU)
        };
        let (of_queries, of_keys, of_values) = (empty_like(queries)?, for_each_head()?, for_each_head()?);
        let mut of_bias = bias.filter(|bias| bias.requires_grad()).map(|bias| vec![0.0; bias.numel()]);
        let (output, upstream) = (Operand::rows(output)?, Operand::rows(upstream)?);
        run(
            [&whole(queries)?, &whole(keys)?, &whole(values)?, &Operand::optional(bias)?, &output, &upstream],
            [&whole(&of_queries)?, &whole(&of_keys)?, &whole(&of_values)?],
            |threads, [inputs @ .., bias, output, upstream], [queries, keys, values]| {
                let gradients = Gradients { queries, keys, values, bias: of_bias.as_deref_mut() };
                self.kernel(inputs, &bias.to_floats()).backward(threads, [output, upstream], softmaxes, gradients);
            },
        )?;
        let shared = |all: &Tensor| {
            if group > 1 { all.unflatten(1, &[key_heads, group])?.sum_over(&[2], false) } else { Ok(all.clone()) }
        };
        let mut gradients = vec![Some(of_queries.clone()), Some(shared(&of_keys)?), Some(shared(&of_values)?)];
        if let Some(bias) = bias {
            gradients.push(of_bias.map(|sums| Tensor::from_slice(&sums, &bias.shape(), Device::CPU)).transpose()?);
        }
        Ok(gradients)
    }
}

pub(super) fn attend_packed(
    pass: &Pass,
    packing: &Packing,
    inputs @ [queries, keys, values]: [&Tensor; 3],
    terms: &AttentionOptions,
    site: Option<Site>,
) -> Result<Option<Tensor>> {
    let (lengths, mask_type) = (packing.lengths(), packing.mask_type());
    let mut ends = (0, 0);
    let spans = lengths.iter().map(|(queries, keys)| {
        ends = (ends.0 + queries, ends.1 + keys);
        Span { queries: ends.0 - queries..ends.0, keys: ends.1 - keys..ends.1 }
    });
    let call = Call::new(inputs, spans.collect(), mask_type, terms);
    let Some(mut call) = call.filter(|_| matches!(keys.shape()[..], [tokens, _, _] if tokens == ends.1)) else {
        return Ok(None);
    };
    let bias = terms.bias.as_ref();
    // PyTorch's own fused attention then applies, and has the faster products. For a window it needs a square mask.
    let slides = call.window.is_some_and(|window| lengths.iter().any(|(_, keys)| *keys > window));
    if site.is_none() && bias.is_none() && !slides && has_native_matmul(values.dtype())? && !is_forced() {
        return Ok(None);
    }
    if !admit_attention(Form::VarlenAttention, Device::CPU, values.dtype(), packing.shape(pass, inputs, terms)?)? {
        return Ok(None);
    }
    call.dropout = site.map(|site| site.packed_attention_mask(lengths, call.heads));
    let (output, softmaxes) = call.forward(inputs, bias)?;
    let kept = [queries, keys, values, &output, bias.unwrap_or(queries)];
    let inputs: Vec<_> = inputs.into_iter().chain(bias).collect();
    node_keeping_output(&inputs, output.clone(), kept, move |kept, upstream| {
        call.backward(&kept, &upstream, &softmaxes)
    })
    .map(Some)
}

pub(super) fn attend_cached(
    inputs @ [_, keys, _]: [&Tensor; 3],
    lengths: &[usize],
    mask_type: MaskType,
    terms: &AttentionOptions,
) -> Result<Option<Tensor>> {
    let [_, capacity, _, _] = keys.dims()?;
    let span = |(text, length)| Span { queries: text..text + 1, keys: text * capacity..text * capacity + length };
    match Call::new(inputs, lengths.iter().enumerate().map(span).collect(), mask_type, terms) {
        Some(call) if !grad_enabled()? && admit(Form::CachedAttention, Device::CPU, keys.dtype())? => {
            Ok(Some(call.forward(inputs, terms.bias.as_ref())?.0))
        }
        _ => Ok(None),
    }
}

pub(super) fn store_cached(cache: &Tensor, places: &[usize], fresh: &Tensor) -> Result<bool> {
    let ([texts, capacity, heads, width], shape) = (cache.dims()?, fresh.dims()?);
    let fits = shape == [places.len(), heads, width] && places.iter().all(|place| *place < texts * capacity);
    if !(fits && takes([cache, fresh]) && cache.dtype() == fresh.dtype() && fresh.is_contiguous()) || grad_enabled()? {
        return Ok(false);
    }
    if !admit(Form::CachedAttention, Device::CPU, cache.dtype())? {
        return Ok(false);
    }
    with_memory([Some(fresh)], [Some(cache)], |[fresh], [cache]| {
        for (token, place) in fresh.chunks_exact(fresh.len() / places.len()).zip(places) {
            cache[place * token.len()..][..token.len()].copy_from_slice(token);
        }
        true
    })
}
