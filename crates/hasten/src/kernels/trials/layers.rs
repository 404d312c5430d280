//! The trials of the forms that layers use, apart from attention.

use super::Trial;
use crate::ops::frozen::FrozenWeight;
use crate::ops::head_loss::chunked_cross_entropy;
use crate::ops::matmul::add_matmul;
use crate::ops::{self, Activation, ExpertInput, HeadOptions, IGNORED, LowRank, Projection, Rotation, Routing};
use crate::precision::loss_scale::{LossScale, with_current};
use crate::precision::quantization::Codebook;
use crate::{DType, Device, Quantization, Result, Tensor};

const HIDDEN_SIZE: usize = 24;

impl Trial {
    fn rows(&self) -> usize {
        self.by_size(19, 300)
    }

    pub(super) fn rms_norm(&self) -> Result<f64> {
        let input = self.leaf(&[self.rows(), HIDDEN_SIZE])?;
        let weight = self.leaf(&[HIDDEN_SIZE])?;
        self.compare(&[&input, &weight], || Ok(vec![ops::rms_norm(&input, &weight, 1e-6)?]))
    }

    pub(super) fn gate(&self) -> Result<f64> {
        let gate = self.leaf(&[self.rows(), HIDDEN_SIZE])?;
        let value = self.leaf(&[self.rows(), HIDDEN_SIZE])?;
        let activations = [Activation::Relu, Activation::Silu, Activation::Gelu, Activation::GeluTanh];
        self.compare(&[&gate, &value], || activations.iter().map(|activation| activation.gate(&gate, &value)).collect())
    }

    pub(super) fn rotary(&self) -> Result<f64> {
        let heads = self.leaf(&[self.rows(), 2, HIDDEN_SIZE])?;
        let angles = self.random_in(&[self.rows(), 1, HIDDEN_SIZE / 2], DType::F32)?;
        let rotation = Rotation::new(&angles.cos()?, &angles.sin()?)?;
        let wider_heads = self.leaf(&[self.rows(), 2, 2 * HIDDEN_SIZE])?;
        let leaves = [&heads, &wider_heads];
        self.compare(&leaves, || leaves.iter().map(|heads| rotation.apply(heads)?.to_dtype(self.dtype)).collect())
    }

    pub(super) fn dropout(&self) -> Result<f64> {
        let input = self.leaf(&[self.rows(), HIDDEN_SIZE])?;
        self.compare(&[&input], || Ok(vec![self.pass(1)?.dropout(&input, 0.25)?]))
    }

    /// One layer has a bias and LoRA, one is stored transposed, and one is frozen beside its LoRA.
    pub(super) fn projections(&self) -> Result<f64> {
        let input = self.leaf(&[self.rows(), HIDDEN_SIZE])?;
        let weight = self.leaf(&[16, HIDDEN_SIZE])?;
        let bias = self.leaf(&[16])?;
        let transposed = self.leaf(&[HIDDEN_SIZE, 8])?;
        let frozen = self.random(&[8, HIDDEN_SIZE])?;
        let low_rank = |out_features| {
            Ok::<_, crate::Error>(LowRank::new(self.leaf(&[8, HIDDEN_SIZE])?, self.leaf(&[out_features, 8])?, 0.5))
        };
        let first = low_rank(16)?;
        let second = low_rank(8)?;
        let leaves =
            [&input, &weight, &bias, &transposed, &first.lora_a, &first.lora_b, &second.lora_a, &second.lora_b];
        self.compare(&leaves, || {
            let projections = [
                Projection { weight: weight.clone(), bias: Some(bias.clone()), low_rank: Some(first.clone()) },
                Projection { weight: transposed.transpose(0, 1)?, bias: None, low_rank: None },
                Projection { weight: frozen.clone(), bias: None, low_rank: Some(second.clone()) },
            ];
            ops::matmul::projections(&input, &projections)
        })
    }

    /// The experts get uneven numbers of tokens, and the second none. One weight is stored transposed.
    pub(super) fn grouped_matmul(&self) -> Result<f64> {
        const NUM_EXPERTS: usize = 4;
        let choices: Vec<i64> = (0..self.rows()).flat_map(|token| [0, 2 + i64::from(token % 3 == 0)]).collect();
        let routing = Routing::new(&Tensor::from_slice(&choices, &[self.rows(), 2], self.device)?, NUM_EXPERTS)?;
        let input = self.leaf(&[self.rows(), HIDDEN_SIZE])?;
        let first = self.leaf(&[NUM_EXPERTS, 16, HIDDEN_SIZE])?;
        let transposed = self.leaf(&[NUM_EXPERTS, 16, 8])?;
        self.compare(&[&input, &first, &transposed], || {
            let slots = ops::grouped_linear(ExpertInput::Tokens(&input), &first, &routing)?;
            Ok(vec![ops::grouped_linear(ExpertInput::Slots(&slots), &transposed.transpose(1, 2)?, &routing)?])
        })
    }

    pub(super) fn frozen_matmul(&self) -> Result<f64> {
        const IN_FEATURES: usize = 72;
        let input = self.leaf(&[self.rows(), IN_FEATURES])?;
        let matrix = self.random_in(&[HIDDEN_SIZE, IN_FEATURES], DType::F32)?;
        let other_dtype = if self.dtype == DType::BF16 { DType::F16 } else { DType::BF16 };
        let mut weights = vec![FrozenWeight { stored: matrix.to_dtype(other_dtype)?, codebook: None }];
        for kind in [Quantization::Int8, Quantization::Nf4] {
            let stored = kind.encode(&matrix.to(Device::CPU, DType::F32)?)?.to(self.device, DType::U8)?;
            weights.push(FrozenWeight { stored, codebook: Some(Codebook::new(kind, IN_FEATURES, self.device)?) });
        }
        let matmul_distance =
            self.compare(&[&input], || weights.iter().map(|weight| weight.clone().linear(&input)).collect())?;
        let upcast_distance = self.compare(&[], || weights.iter().map(|weight| weight.upcast(self.dtype)).collect())?;
        Ok(matmul_distance.max(upcast_distance))
    }

    pub(super) fn matmul_to_fp32(&self) -> Result<f64> {
        let left = self.random(&[self.rows(), HIDDEN_SIZE])?.transpose(0, 1)?;
        let right = self.random(&[self.rows(), 16])?;
        self.compare(&[], || {
            let first = add_matmul(None, &left, &right)?;
            Ok(vec![first.copy()?, add_matmul(Some(first), &left, &right)?])
        })
    }

    pub(super) fn head_loss(&self) -> Result<f64> {
        let vocab_size = self.by_size(40, 1000);
        let hidden_states = self.leaf(&[self.rows(), HIDDEN_SIZE])?;
        let weight = self.leaf(&[vocab_size, HIDDEN_SIZE])?;
        let mut leaves = vec![&hidden_states, &weight];
        // The CPU's kernel takes an fp16 table only if it is frozen.
        if self.device == Device::CPU && self.dtype == DType::F16 {
            weight.set_requires_grad(false)?;
            leaves.pop();
        }
        let bias = self.random_in(&[vocab_size], DType::F32)?;
        let class = |row: usize| if row % 5 == 2 { IGNORED } else { (row * 7 % vocab_size) as i64 };
        let targets =
            Tensor::from_slice(&(0..self.rows()).map(class).collect::<Vec<_>>(), &[self.rows()], self.device)?;
        // Logits of a usual size, and several chunks.
        let loss = |softcap: Option<f64>| {
            let options = HeadOptions { bias: Some(&bias), offsets: None, softcap };
            chunked_cross_entropy(&hidden_states.scale(0.25)?, &weight, &targets, &options, Some(self.rows() / 2))
        };
        let loss_scale = (self.dtype == DType::F16).then(|| LossScale::starting_at(64.0));
        let distance = |softcap| self.compare(&leaves, || Ok(vec![with_current(loss_scale, || loss(softcap))?]));
        Ok(distance(None)?.max(distance(Some(2.0))?))
    }
}
