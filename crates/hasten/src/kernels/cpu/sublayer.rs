//! A decoder's [whole sublayers](crate::ops::sublayer), each in one call of the CPU's kernels.

use hasten_kernels::{DecodeAttention, DecodeMlp, Float, Linear, LowRank, Matrix, Residual, RmsNorm};
use hasten_torch::autocast_dtype;

use super::attention::decode_spans;
use super::elementwise::gate_kernel;
use super::frozen::stored_operand;
use super::operand::{Operand, empty_like, float_of, run, takes};
use super::projections::has_usual_shapes;
use crate::kernels::{Form, admit};
use crate::ops::norm::NormArgs;
use crate::ops::sublayer::{AttentionArgs, AttentionStep, FusedAttention, FusedMlp, MlpArgs, ResidualArgs};
use crate::ops::{Projection, Rotation};
use crate::{DType, Device, Result, Tensor};

/// A sublayer has its last linear layer, and up to three that read its input.
const MAX_LAYERS: usize = 4;
/// The weights of the norms before and after. Then each layer's weight, bias and two LoRA matrices, the last layer first.
const WEIGHTS: usize = 2 + 4 * MAX_LAYERS;

/// What both kinds of sublayer have.
struct Sublayer {
    weights: [Operand; WEIGHTS],
    constants: Constants,
    /// The type of the matmuls.
    dtype: DType,
    /// The outputs of all the first layers.
    first_outputs: usize,
    /// The inputs of the last layer.
    last_inputs: usize,
}

/// All of a sublayer that is no tensor, and so can go to the kernels.
struct Constants {
    pre_norm: NormConstants,
    post_norm: Option<NormConstants>,
    multiplier: f32,
    compute_type: Float,
    lora_scales: [f32; MAX_LAYERS],
}

#[derive(Clone, Copy)]
struct NormConstants {
    weight_offset: f32,
    epsilon: f32,
}

/// A sublayer as the kernels take it.
struct Views<'a> {
    residual: Residual<'a>,
    first_layers: Vec<Linear<'a>>,
    last_layer: Linear<'a>,
}

impl Sublayer {
    /// `None` if the kernels cannot take it.
    fn new(residual: &ResidualArgs, first_layers: &[Projection], last_layer: &Projection) -> Result<Option<Self>> {
        let ResidualArgs { pre_norm, post_norm, multiplier } = residual;
        let [hidden_size, last_inputs] = last_layer.shape();
        let dtype = autocast_dtype(Device::CPU)?.unwrap_or(pre_norm.weight.dtype());
        let Some(compute_type) = float_of(dtype) else { return Ok(None) };
        let fits = is_norm_of(pre_norm, hidden_size)
            && post_norm.as_ref().is_none_or(|norm| is_norm_of(norm, hidden_size))
            && first_layers.len() < MAX_LAYERS
            && first_layers.iter().all(|layer| has_usual_shapes(layer, hidden_size))
            && has_usual_shapes(last_layer, last_inputs);
        if !fits {
            return Ok(None);
        }

        let mut weights = [const { Operand::ABSENT }; WEIGHTS];
        let mut lora_scales = [0.0; MAX_LAYERS];
        let [pre_weight, post_weight, layer_weights @ ..] = &mut weights;
        *pre_weight = Operand::rows(&pre_norm.weight)?;
        *post_weight = Operand::optional(post_norm.as_ref().map(|norm| &norm.weight))?;
        for (index, layer) in std::iter::once(last_layer).chain(first_layers).enumerate() {
            let [weight, bias, lora_a, lora_b] = &mut layer_weights.as_chunks_mut().0[index];
            *weight = stored_operand(&layer.stored_weight())?;
            *bias = Operand::optional(layer.bias.as_ref())?;
            if let Some(low_rank) = &layer.low_rank {
                *lora_a = Operand::for_matmul(&low_rank.lora_a)?;
                *lora_b = Operand::for_matmul(&low_rank.lora_b)?;
                lora_scales[index] = low_rank.scale as f32;
            }
        }
        let constants = Constants {
            pre_norm: NormConstants::of(pre_norm),
            post_norm: post_norm.as_ref().map(NormConstants::of),
            multiplier: *multiplier as f32,
            compute_type,
            lora_scales,
        };
        let first_outputs = first_layers.iter().map(|layer| layer.shape()[0]).sum();
        Ok(Some(Self { weights, constants, dtype, first_outputs, last_inputs }))
    }

    /// The operands of one call: the weights, and then these.
    fn operands<'a, const N: usize>(&'a self, others: &[&'a Operand]) -> [&'a Operand; N] {
        std::array::from_fn(|index| self.weights.get(index).unwrap_or_else(|| others[index - WEIGHTS]))
    }
}

impl Constants {
    fn views<'a>(&self, weights: &[Matrix<'a>; WEIGHTS], input: Matrix<'a>) -> Views<'a> {
        let &[pre_weight, post_weight, ref layer_weights @ ..] = weights;
        let mut layers = Vec::new();
        for (&[weight, bias, lora_a, lora_b], scale) in layer_weights.as_chunks().0.iter().zip(self.lora_scales) {
            if is_present(&weight) {
                let low_rank = is_present(&lora_a).then_some(LowRank { lora_a, lora_b, scale });
                layers.push(Linear { weight, bias: is_present(&bias).then_some(bias), low_rank });
            }
        }
        let residual = Residual {
            input,
            pre_norm: self.pre_norm.with_weight(pre_weight),
            post_norm: self.post_norm.map(|norm| norm.with_weight(post_weight)),
            multiplier: self.multiplier,
            compute_type: self.compute_type,
        };
        let last_layer = layers.remove(0);
        Views { residual, first_layers: layers, last_layer }
    }
}

impl NormConstants {
    fn of(norm: &NormArgs) -> Self {
        Self { weight_offset: norm.weight_offset() as f32, epsilon: norm.epsilon as f32 }
    }

    fn with_weight(self, weight: Matrix) -> RmsNorm {
        RmsNorm { weight, weight_offset: self.weight_offset, epsilon: self.epsilon }
    }
}

fn is_present(operand: &Matrix) -> bool {
    operand.shape()[0] > 0
}

fn is_norm_of(norm: &NormArgs, features: usize) -> bool {
    takes([&norm.weight]) && norm.weight.shape() == [features]
}

pub(super) fn fuse_mlp(residual: &ResidualArgs, mlp: &MlpArgs) -> Result<Option<FusedMlp>> {
    let Some(sublayer) = Sublayer::new(residual, &mlp.gate_up_proj, &mlp.down_proj)? else { return Ok(None) };
    if sublayer.first_outputs != 2 * sublayer.last_inputs || !admit(Form::Sublayer, Device::CPU, sublayer.dtype)? {
        return Ok(None);
    }
    let gate = gate_kernel(mlp.activation);
    Ok(Some(Box::new(move |input| {
        let constants = &sublayer.constants;
        let output = empty_like(input)?;
        let input = Operand::rows(input)?;
        let operands: [_; WEIGHTS + 1] = sublayer.operands(&[&input]);
        run(operands, [&Operand::rows(&output)?], |threads, [weights @ .., input], [output]| {
            let Views { residual, first_layers, last_layer } = constants.views(&weights, input);
            DecodeMlp { gate_up_proj: &first_layers, gate, down_proj: last_layer }.forward(threads, &residual, output);
        })?;
        Ok(output)
    })))
}

struct AttentionSublayer {
    sublayer: Sublayer,
    head_dim: usize,
    qk_norms: Option<[NormConstants; 2]>,
    q_weight: Operand,
    k_weight: Operand,
    scale: f32,
    softcap: Option<f32>,
    sinks: Operand,
}

pub(super) fn fuse_attention(residual: &ResidualArgs, attention: &AttentionArgs) -> Result<Option<FusedAttention>> {
    let &AttentionArgs { ref qkv_proj, head_dim, ref qk_norms, ref options, ref o_proj } = attention;
    let Some(sublayer) = Sublayer::new(residual, qkv_proj, o_proj)? else { return Ok(None) };
    let num_heads = sublayer.last_inputs / head_dim;
    let fits = options.bias.is_none()
        && options.sinks.as_ref().is_none_or(|sinks| takes([sinks]) && sinks.shape() == [num_heads])
        && qk_norms.iter().flatten().all(|norm| is_norm_of(norm, head_dim));
    if !fits || !admit(Form::Sublayer, Device::CPU, sublayer.dtype)? {
        return Ok(None);
    }
    let fused = AttentionSublayer {
        sublayer,
        head_dim,
        qk_norms: qk_norms.as_ref().map(|norms| norms.each_ref().map(NormConstants::of)),
        q_weight: Operand::optional(qk_norms.as_ref().map(|[q_norm, _]| &q_norm.weight))?,
        k_weight: Operand::optional(qk_norms.as_ref().map(|[_, k_norm]| &k_norm.weight))?,
        scale: options.scale as f32,
        softcap: options.softcap.map(|cap| cap as f32),
        sinks: Operand::optional(options.sinks.as_ref())?,
    };
    Ok(Some(Box::new(move |input, step| fused.forward(input, step))))
}

impl AttentionSublayer {
    fn forward(&self, input: &Tensor, step: &AttentionStep) -> Result<Tensor> {
        let &Self { head_dim, qk_norms, scale, softcap, .. } = self;
        let &AttentionStep { rotation, kv_cache: [ref keys, ref values], slots, key_lens } = step;
        let constants = &self.sublayer.constants;
        let [_, capacity, _, _] = keys.dims()?;
        let spans = decode_spans(key_lens, capacity);
        let tables = rotation.map(Rotation::cos_and_sin);
        let cos = Operand::optional(tables.map(|[cos, _]| cos))?;
        let sin = Operand::optional(tables.map(|[_, sin]| sin))?;
        let output = empty_like(input)?;
        let input = Operand::rows(input)?;
        let operands: [_; WEIGHTS + 6] =
            self.sublayer.operands(&[&input, &self.q_weight, &self.k_weight, &self.sinks, &cos, &sin]);
        let outputs = [&Operand::rows_of(keys, 2)?, &Operand::rows_of(values, 2)?, &Operand::rows(&output)?];
        run(operands, outputs, |threads, operands, [keys, values, output]| {
            let [weights @ .., input, q_weight, k_weight, sinks, cos, sin] = operands;
            let Views { residual, first_layers, last_layer } = constants.views(&weights, input);
            let [sinks, cos, sin] = [sinks, cos, sin].map(|operand| operand.to_floats());
            let kernel = DecodeAttention {
                qkv_proj: &first_layers,
                o_proj: last_layer,
                head_dim,
                qk_norms: qk_norms.map(|[q_norm, k_norm]| [q_norm.with_weight(q_weight), k_norm.with_weight(k_weight)]),
                rotation: (!cos.is_empty()).then_some([&cos, &sin]),
                scale,
                softcap,
                sinks: (!sinks.is_empty()).then_some(&sinks),
                slots,
                spans: &spans,
            };
            kernel.forward(threads, &residual, [keys, values], output);
        })?;
        Ok(output)
    }
}
