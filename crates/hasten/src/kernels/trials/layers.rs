//! The trials of the forms that layers use, apart from attention.

use super::Trial;
use crate::ops::head_log_probs::chunked_log_probs;
use crate::ops::head_loss::chunked_cross_entropy;
use crate::ops::matmul::add_matmul;
use crate::ops::norm::{NormArgs, Normed, add_rms_norm};
use crate::ops::{
    self, Activation, ExpertInput, GatedInput, HeadOptions, IGNORED, LowRank, Projection, Repeated, Rotation, Routing,
};
use crate::precision::loss_scale::{LossScale, with_current};
use crate::{DType, Device, Result, Tensor};

const HIDDEN_SIZE: usize = 24;

impl Trial {
    pub(super) fn rows(&self) -> usize {
        self.by_size(19, 300)
    }

    /// A row of several warps and a partial vector, so that a GPU's threads have to wait for each other.
    fn width(&self) -> usize {
        self.by_size(268, 2500)
    }

    /// In the type alone, and in each mixture of it with fp32 that autocast brings.
    pub(super) fn rms_norm(&self) -> Result<f64> {
        let shape = [self.rows(), self.width()];
        let narrow = self.dtype;
        let wide = DType::F32;
        let mixtures = [[narrow; 3], [wide, wide, narrow], [narrow, wide, narrow], [narrow, wide, wide]];
        let mut max_distance = 0.0_f64;
        for (index, [input_dtype, weight_dtype, output_dtype]) in mixtures.into_iter().enumerate() {
            let input = self.leaf_in(&shape, input_dtype)?;
            let weight = self.leaf_in(&shape[1..], weight_dtype)?;
            let branch = if index < 2 { Some(self.leaf(&shape)?) } else { None };
            let leaves: Vec<_> = [&input, &weight].into_iter().chain(&branch).collect();
            let args =
                NormArgs { weight: weight.clone(), epsilon: 1e-6, is_zero_centered: index % 2 == 1, output_dtype };
            let distance = self.compare(&leaves, || {
                let Normed { residual, output } = add_rms_norm(&input, branch.as_ref(), &args)?;
                Ok(vec![residual.scale(0.5)?, output])
            })?;
            max_distance = max_distance.max(distance);
        }
        Ok(max_distance)
    }

    /// The value is half of a wider matrix, as from a fused projection.
    pub(super) fn gate(&self) -> Result<f64> {
        let gate = self.leaf(&[self.rows(), HIDDEN_SIZE])?;
        let fused = self.leaf(&[self.rows(), 2 * HIDDEN_SIZE])?;
        let activations = [Activation::Relu, Activation::Silu, Activation::Gelu, Activation::GeluTanh];
        self.compare(&[&gate, &fused], || {
            let value = fused.narrow(1, HIDDEN_SIZE, HIDDEN_SIZE)?;
            activations.iter().map(|activation| activation.gate(&gate, &value)).collect()
        })
    }

    /// The layer is trained, and has a bias and LoRA.
    pub(super) fn gated_projection(&self) -> Result<f64> {
        let fused = self.leaf(&[self.rows(), 2 * HIDDEN_SIZE])?;
        let weight = self.leaf(&[16, HIDDEN_SIZE])?;
        let bias = self.leaf(&[16])?;
        let low_rank = LowRank::new(self.leaf(&[8, HIDDEN_SIZE])?, self.leaf(&[16, 8])?, 0.5);
        let projection = Projection {
            weight: weight.clone(),
            codebook: None,
            bias: Some(bias.clone()),
            low_rank: Some(low_rank.clone()),
        };
        self.compare(&[&fused, &weight, &bias, &low_rank.lora_a, &low_rank.lora_b], || {
            let halves = fused.split(&[HIDDEN_SIZE; 2], 1)?;
            let input = GatedInput { activation: Activation::Silu, gate: &halves[0], value: &halves[1] };
            Ok(vec![ops::matmul::gated_projection(input, &projection)?])
        })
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
            let projection = |weight, bias, low_rank| Projection { weight, codebook: None, bias, low_rank };
            let projections = [
                projection(weight.clone(), Some(bias.clone()), Some(first.clone())),
                projection(transposed.transpose(0, 1)?, None, None),
                projection(frozen.clone(), None, Some(second.clone())),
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

    pub(super) fn matmul_to_fp32(&self) -> Result<f64> {
        let left = self.random(&[self.rows(), HIDDEN_SIZE])?.transpose(0, 1)?;
        let right = self.random(&[self.rows(), 16])?;
        self.compare(&[], || {
            let first = add_matmul(None, &left, &right)?;
            Ok(vec![first.copy()?, add_matmul(Some(first), &left, &right)?])
        })
    }

    /// The last two turns are replays, on new inputs. They add to a tensor in place, which a capture must leave alone.
    pub(super) fn graph(&self) -> Result<f64> {
        const TURNS: usize = 3;
        let shape = [self.rows(), HIDDEN_SIZE];
        let inputs = self.random(&[TURNS, shape[0], shape[1]])?;
        let weight = self.random(&[HIDDEN_SIZE, HIDDEN_SIZE])?;
        let pass = self.pass(0)?;
        self.compare(&[], || {
            let input = Tensor::empty(&shape, self.dtype, self.device)?;
            let total = Tensor::full(&shape, 0.0, self.dtype, self.device)?;
            let work = || {
                total.add_(&input.linear(&weight, None)?)?;
                total.tanh()
            };
            let mut repeated = Repeated::default();
            let mut outputs = Vec::new();
            for turn in 0..TURNS {
                input.copy_(&inputs.narrow(0, turn, 1)?.flatten(0, 1)?)?;
                outputs.push(repeated.run_or_fail(&pass, &work)?.copy()?);
            }
            Ok(outputs)
        })
    }

    pub(super) fn head_loss(&self) -> Result<f64> {
        let vocab_size = self.by_size(300, 5003);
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
        // The trial weighs each output at random, which here gives each token a weight of its own.
        let log_probs = || {
            let options = HeadOptions { bias: Some(&bias), ..HeadOptions::default() };
            chunked_log_probs(&hidden_states.scale(0.25)?, &weight, &targets, &options, Some(self.rows() / 2))
        };
        let by_token = self.compare(&leaves, || Ok(vec![with_current(loss_scale, log_probs)?]))?;
        Ok(distance(None)?.max(distance(Some(2.0))?).max(by_token))
    }
}
