//! The trials of attention.

use hasten_torch::with_grad;

use super::{Trial, norm};
use crate::kernels::Form;
use crate::ops::{AttentionOptions, AttentionShape, MaskType, Packing, attend_cached, store_cached};
use crate::{DType, Pass, Result, Tensor, bug};

const DROPOUT_RATE: f64 = 0.25;
/// Low enough to bend scores of a usual size.
const SOFTCAP: f64 = 1.5;

/// The shapes of Llama, Mistral, BERT, GPT-2, T5, Gemma 2, gpt-oss and ModernBERT.
pub(super) fn usual_shapes() -> [AttentionShape; 8] {
    [
        AttentionShape::new(64, MaskType::Causal).grouped(true),
        AttentionShape::new(128, MaskType::SlidingWindow(4096)).grouped(true),
        AttentionShape::new(64, MaskType::Bidirectional).with_dropout(true),
        AttentionShape::new(64, MaskType::Causal).with_dropout(true),
        AttentionShape::new(64, MaskType::Bidirectional).with_dropout(true).with_bias(true),
        AttentionShape::new(256, MaskType::Causal).grouped(true).with_softcap(true),
        AttentionShape::new(64, MaskType::SlidingWindow(128)).grouped(true).with_sinks(true),
        AttentionShape::new(64, MaskType::BidirectionalWindow(64)),
    ]
}

/// Attention on one example at a time, in 32 bits. The buckets would be no judge: they may run the same fused kernel.
pub(super) fn reference_attention(
    packing: &Packing,
    inputs: [&Tensor; 3],
    options: &AttentionOptions,
) -> Result<Tensor> {
    let [_, num_heads, _] = inputs[0].dims()?;
    let split = |packed: &Tensor, lengths: &[usize]| {
        let by_head = packed.to_dtype(DType::F32)?.transpose(0, 1)?;
        by_head.repeat_interleave(num_heads / by_head.shape()[0], 0)?.split(lengths, 1)
    };
    let (query_lengths, key_lengths): (Vec<_>, Vec<_>) = packing.lengths().iter().copied().unzip();
    let queries = split(inputs[0], &query_lengths)?;
    let keys = split(inputs[1], &key_lengths)?;
    let values = split(inputs[2], &key_lengths)?;

    let mut outputs = Vec::new();
    for (example, &(rows, columns)) in packing.lengths().iter().enumerate() {
        let mut mask = Vec::new();
        for query in 0..rows {
            let is_seen = |key: usize| match packing.mask_type() {
                MaskType::Bidirectional => true,
                MaskType::Causal => key <= query,
                MaskType::SlidingWindow(window) => key <= query && query - key < window,
                MaskType::BidirectionalWindow(reach) => query.abs_diff(key) <= reach,
            };
            mask.extend((0..columns).map(|key| if is_seen(key) { 0.0 } else { f32::NEG_INFINITY }));
        }
        let mut scores = queries[example].matmul(&keys[example].transpose(1, 2)?)?.scale(options.scale)?;
        if let Some(cap) = options.softcap {
            scores = scores.scale(cap.recip())?.tanh()?.scale(cap)?;
        }
        scores = scores.add(&Tensor::from_slice(&mask, &[rows, columns], scores.device())?)?;
        if let Some(bias) = &options.bias {
            scores = scores.add(&bias.narrow(1, 0, rows)?.narrow(2, 0, columns)?)?;
        }
        if let Some(sinks) = &options.sinks {
            let sink_column = scores.narrow(2, 0, 1)?.zeros_like()?.add(&sinks.reshape(&[num_heads, 1, 1])?)?;
            scores = Tensor::cat(&[scores, sink_column], 2)?;
        }
        outputs.push(scores.softmax(-1)?.narrow(2, 0, columns)?.matmul(&values[example])?);
    }
    Tensor::cat(&outputs, 1)?.transpose(0, 1)?.flatten(1, 2)?.to_dtype(inputs[2].dtype())
}

impl Trial {
    pub(super) fn attention(&self, shape: AttentionShape) -> Result<f64> {
        let query_lengths: &[usize] = self.by_size(&[9, 1, 4], &[200, 1, 67, 130]);
        // Only attention across to an encoder has other keys than queries, and it is the harder case.
        let key_lengths = if shape.mask_type == MaskType::Bidirectional && !shape.has_bias {
            query_lengths.iter().rev().map(|length| length + 1).collect()
        } else {
            query_lengths.to_vec()
        };
        let packing = match shape.mask_type {
            MaskType::Bidirectional => Packing::across(query_lengths, &key_lengths, self.device)?,
            MaskType::Causal => Packing::new(query_lengths, MaskType::Causal, self.device)?,
            MaskType::SlidingWindow(_) => {
                Packing::new(query_lengths, MaskType::SlidingWindow(self.by_size(3, 70)), self.device)?
            }
            MaskType::BidirectionalWindow(_) => {
                Packing::new(query_lengths, MaskType::BidirectionalWindow(self.by_size(2, 64)), self.device)?
            }
        };
        let (num_heads, num_kv_heads) = if shape.is_grouped { (4, 2) } else { (2, 2) };
        let queries = self.leaf(&[query_lengths.iter().sum(), num_heads, shape.head_dim])?;
        let keys = self.leaf(&[key_lengths.iter().sum(), num_kv_heads, shape.head_dim])?;
        let values = self.leaf(&keys.shape())?;
        let bias =
            if shape.has_bias { Some(self.leaf(&[num_heads, query_lengths[0], query_lengths[0]])?) } else { None };
        let sinks = if shape.has_sinks { Some(self.leaf(&[num_heads])?) } else { None };
        let leaves: Vec<_> = [&queries, &keys, &values].into_iter().chain(&bias).chain(&sinks).collect();

        let options = |rate: f64| {
            AttentionOptions::new((shape.head_dim as f64).sqrt().recip(), rate)
                .with_bias(bias.clone())
                .with_softcap(shape.has_softcap.then_some(SOFTCAP))
                .with_sinks(sinks.clone())
        };
        let attend =
            |values: &Tensor, rate: f64, pass: &Pass| packing.attend(pass, [&queries, &keys, values], &options(rate));
        let pass = self.pass(1)?;
        // This form runs only with dropout, and a rate so low drops nothing here.
        let negligible_rate = if self.form == Form::AttentionDropout { 1e-9 } else { 0.0 };
        let found =
            self.with_form(|| self.outputs_and_gradients(&leaves, &[attend(&values, negligible_rate, &pass)?]))?;
        let expected = self.outputs_and_gradients(
            &leaves,
            &[reference_attention(&packing, [&queries, &keys, &values], &options(0.0))?],
        )?;
        let distance = self.check_close(&found, &expected)?;
        if shape.has_dropout {
            self.with_form(|| self.check_attention_dropout(&values, attend))?;
        }
        Ok(distance)
    }

    /// A vendor's kernel draws its own masks, so they are held to what must be true of any.
    fn check_attention_dropout(
        &self,
        values: &Tensor,
        attend: impl Fn(&Tensor, f64, &Pass) -> Result<Tensor>,
    ) -> Result<()> {
        let pass = self.pass(1)?;
        let output = attend(values, DROPOUT_RATE, &pass)?;
        let on_host = output.to_vec::<f32>()?;
        if attend(values, DROPOUT_RATE, &pass)?.to_vec::<f32>()? == on_host {
            bug!("it draws the same mask twice");
        }
        // Activation checkpointing runs a layer without gradients first, and then with them.
        let again = with_grad(false, || attend(values, DROPOUT_RATE, &self.pass(1)?))?;
        self.check_close(&[again.to_vec()?], std::slice::from_ref(&on_host))?;

        // With ones for values, each output is the sum of the weights that were kept, scaled up.
        // Without dropout that sum is one, less any sink's share.
        let total_weight = |rate| attend(&values.ones_like()?, rate, &pass)?.to_dtype(DType::F32)?.sum()?.item();
        let mean = total_weight(DROPOUT_RATE)? / total_weight(0.0)?;
        if !(0.6..1.4).contains(&mean) {
            bug!("its dropout scales the weights by {mean:.2}");
        }

        // The output is linear in the values. So if backward has forward's mask,
        // <grad_output, output> = <gradient, values>.
        let grad_output = self.random(&output.shape())?;
        hasten_torch::backward(&[output], std::slice::from_ref(&grad_output))?;
        let Some(gradient) = values.grad()? else { bug!("the values got no gradient") };
        let multiply =
            |left: Vec<f32>, right: Vec<f32>| -> Vec<f32> { left.iter().zip(right).map(|(a, b)| a * b).collect() };
        let forward_terms = multiply(grad_output.to_vec()?, on_host);
        let backward_terms = multiply(gradient.to_vec()?, values.to_vec()?);
        let total = |products: &[f32]| products.iter().copied().map(f64::from).sum::<f64>();
        let gap = (total(&forward_terms) - total(&backward_terms)).abs() / norm(forward_terms.into_iter());
        if gap.is_nan() || gap > self.tolerance() {
            bug!("its backward pass has another mask than its forward pass");
        }
        Ok(())
    }

    pub(super) fn cached_attention(&self) -> Result<f64> {
        let options = AttentionOptions::new(0.2, 0.0);
        let with_terms = options.clone().with_softcap(Some(SOFTCAP)).with_sinks(Some(self.random(&[4])?));
        Ok(self.cached_attention_with(&options)?.max(self.cached_attention_with(&with_terms)?))
    }

    fn cached_attention_with(&self, options: &AttentionOptions) -> Result<f64> {
        const HEAD_DIM: usize = 24;
        let length = self.by_size(9, 200);
        let queries = self.random(&[1, 4, HEAD_DIM])?;
        let new_states = [self.random(&[length, 2, HEAD_DIM])?, self.random(&[length, 2, HEAD_DIM])?];
        let cached = || {
            let empty_cache = || Tensor::full(&[1, length + 3, 2, HEAD_DIM], 0.0, self.dtype, self.device);
            let kv_cache = [empty_cache()?, empty_cache()?];
            let slots: Vec<_> = (0..length).collect();
            store_cached(&kv_cache[0], &slots, &new_states[0])?;
            store_cached(&kv_cache[1], &slots, &new_states[1])?;
            let output = attend_cached([&queries, &kv_cache[0], &kv_cache[1]], (&[length], MaskType::Causal), options)?;
            match output {
                Some(output) => output.to_vec(),
                None => Ok(Vec::new()),
            }
        };
        let found = self.with_form(|| with_grad(false, cached))?;
        let packing = Packing::across(&[1], &[length], self.device)?;
        let expected = reference_attention(&packing, [&queries, &new_states[0], &new_states[1]], options)?;
        self.check_close(&[found], &[expected.to_vec()?])
    }
}
