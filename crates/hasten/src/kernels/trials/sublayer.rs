//! The trial of a decode step's whole sublayers, against their operations one by one.

use hasten_torch::with_grad;

use super::Trial;
use super::attention::reference_attention;
use crate::kernels::without_kernels;
use crate::ops::matmul::projections;
use crate::ops::norm::{NormArgs, add_rms_norm};
use crate::ops::sublayer::{AttentionArgs, AttentionStep, MlpArgs, ResidualArgs, fuse_attention, fuse_mlp};
use crate::ops::{Activation, AttentionOptions, LowRank, Packing, Projection, Rotation};
use crate::{DType, Result, Tensor, bug};

const HEAD_DIM: usize = 24;
const NUM_HEADS: usize = 4;
const NUM_KV_HEADS: usize = 2;
const CAPACITY: usize = 7;

impl Trial {
    pub(super) fn sublayers(&self) -> Result<f64> {
        let [tokens, hidden_size] = self.by_size([2, 72], [13, 600]);
        let input = self.random(&[tokens, hidden_size])?;
        let residual = ResidualArgs {
            pre_norm: self.norm(hidden_size, false)?,
            post_norm: Some(self.norm(hidden_size, true)?),
            multiplier: 1.5,
        };
        with_grad(false, || Ok(self.mlp_sublayer(&input, &residual)?.max(self.attention_sublayer(&input, &residual)?)))
    }

    fn norm(&self, features: usize, is_zero_centered: bool) -> Result<NormArgs> {
        Ok(NormArgs { weight: self.random(&[features])?, epsilon: 1e-6, is_zero_centered, output_dtype: self.dtype })
    }

    /// With a bias and LoRA, and outputs about as large as its inputs.
    fn layer(&self, out_features: usize, in_features: usize) -> Result<Projection> {
        let matrix = |rows| self.random(&[rows, in_features])?.scale((in_features as f64).sqrt().recip());
        Ok(Projection {
            weight: matrix(out_features)?,
            codebook: None,
            bias: Some(self.random(&[out_features])?),
            low_rank: Some(LowRank::new(matrix(4)?, self.random(&[out_features, 4])?, 0.25)),
        })
    }

    /// The gates and the values come from one layer.
    fn mlp_sublayer(&self, input: &Tensor, residual: &ResidualArgs) -> Result<f64> {
        let [_, hidden_size] = input.dims()?;
        let intermediate_size = hidden_size + 28;
        let mlp = MlpArgs {
            gate_up_proj: vec![self.layer(2 * intermediate_size, hidden_size)?],
            activation: Activation::Silu,
            down_proj: self.layer(hidden_size, intermediate_size)?,
        };
        let Some(fused) = self.with_form(|| fuse_mlp(residual, &mlp))? else { bug!("it declined the MLP") };
        let found = fused(input)?;
        let expected = plain_sublayer(input, residual, &mlp.gate_up_proj, &mlp.down_proj, |outputs| {
            let halves = outputs[0].split(&[intermediate_size; 2], 1)?;
            mlp.activation.gate(&halves[0], &halves[1])
        })?;
        self.check_close(&[found.to_vec()?], &[expected.to_vec()?])
    }

    /// Each sequence's new token fills the last place of its cache.
    fn attention_sublayer(&self, input: &Tensor, residual: &ResidualArgs) -> Result<f64> {
        let [tokens, hidden_size] = input.dims()?;
        let layer = |heads| self.layer(heads * HEAD_DIM, hidden_size);
        let angles = self.random_in(&[tokens, 1, HEAD_DIM / 3], DType::F32)?;
        let rotation = Rotation::new(&angles.cos()?, &angles.sin()?)?;
        let qk_norms = [self.norm(HEAD_DIM, false)?, self.norm(HEAD_DIM, true)?];
        let attention = AttentionArgs {
            qkv_proj: vec![layer(NUM_HEADS)?, layer(NUM_KV_HEADS)?, layer(NUM_KV_HEADS)?],
            qk_norms: Some(qk_norms.clone()),
            head_dim: HEAD_DIM,
            options: AttentionOptions::new(0.2, 0.0)
                .with_softcap(Some(2.0))
                .with_sinks(Some(self.random(&[NUM_HEADS])?)),
            o_proj: self.layer(hidden_size, NUM_HEADS * HEAD_DIM)?,
        };
        let cache_shape = [tokens, CAPACITY, NUM_KV_HEADS, HEAD_DIM];
        let [keys, values] = [self.random(&cache_shape)?, self.random(&cache_shape)?];
        let slots: Vec<_> = (1..=tokens).map(|row| row * CAPACITY - 1).collect();
        let key_lens = vec![CAPACITY; tokens];
        let kv_cache = [keys.copy()?, values.copy()?];
        let step = AttentionStep { rotation: Some(&rotation), kv_cache, slots: &slots, key_lens: &key_lens };
        let Some(fused) = self.with_form(|| fuse_attention(residual, &attention))? else {
            bug!("it declined attention")
        };
        let found = fused(input, &step)?;

        let expected = plain_sublayer(input, residual, &attention.qkv_proj, &attention.o_proj, |outputs| {
            let heads = |index: usize| outputs[index].unflatten(1, &[outputs[index].shape()[1] / HEAD_DIM, HEAD_DIM]);
            let rotated = |index: usize| rotation.apply(&add_rms_norm(&heads(index)?, None, &qk_norms[index])?.output);
            keys.narrow(1, CAPACITY - 1, 1)?.copy_(&rotated(1)?.unflatten(0, &[tokens, 1])?)?;
            values.narrow(1, CAPACITY - 1, 1)?.copy_(&heads(2)?.unflatten(0, &[tokens, 1])?)?;
            let packing = Packing::across(&vec![1; tokens], &key_lens, self.device)?;
            let inputs = [&rotated(0)?, &keys.flatten(0, 1)?, &values.flatten(0, 1)?];
            reference_attention(&packing, inputs, &attention.options)?.to_dtype(self.dtype)
        })?;
        let [found_keys, found_values] = &step.kv_cache;
        self.check_close(
            &[found.to_vec()?, found_keys.to_vec()?, found_values.to_vec()?],
            &[expected.to_vec()?, keys.to_vec()?, values.to_vec()?],
        )
    }
}

/// `between` makes the last layer's input from the first layers' outputs.
fn plain_sublayer(
    input: &Tensor,
    residual: &ResidualArgs,
    first_layers: &[Projection],
    last_layer: &Projection,
    between: impl FnOnce(Vec<Tensor>) -> Result<Tensor>,
) -> Result<Tensor> {
    without_kernels(|| {
        let normed = add_rms_norm(input, None, &residual.pre_norm)?.output;
        let features = between(projections(&normed, first_layers)?)?;
        let mut branch = projections(&features, std::slice::from_ref(last_layer))?.remove(0);
        if let Some(post_norm) = &residual.post_norm {
            branch = add_rms_norm(&branch, None, post_norm)?.output;
        }
        input.add(&branch.scale(residual.multiplier)?)
    })
}
