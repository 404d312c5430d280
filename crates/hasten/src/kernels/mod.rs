//! The fast forms of the operations in [`ops`](crate::ops).
//!
//! An operation asks its device's [`Kernels`] first, and runs its plain definition if they decline. A form declines
//! arguments that it cannot take, and then asks [`admit`], which tries it against the plain definition once.

mod admission;
mod aten;
mod cpu;
mod cuda;
mod memory;
mod norm_node;
mod projections_node;
mod trials;

use std::fmt;

use hasten_plan::Bucket;

pub use self::admission::{Verdict, kernel_runs, with_only, without_kernels};
pub(crate) use self::admission::{
    admit, admit_attention, are_on, check_switch, has_fused_optimizers, is_forced, obstacle, verdict,
};
pub use self::cpu::PrepackedWeights;
pub use self::cuda::CUDA_SOURCE;
pub use self::memory::KernelMemory;
pub use self::trials::{KernelCheck, check_kernels};
use crate::model::dropout_mask::{Mask, Site};
use crate::ops::fp8::{Layouts, Quantized};
use crate::ops::frozen::FrozenWeight;
use crate::ops::grouped_matmul::{ExpertWeights, GroupedProduct};
use crate::ops::head_loss::{HeadLoss, LossAndGradients};
use crate::ops::norm::{NormArgs, Normed};
use crate::ops::stochastic_rounding::Noise;
use crate::ops::sublayer::{AttentionArgs, FusedAttention, FusedMlp, MlpArgs, ResidualArgs};
use crate::ops::update_8bit::{CodedParam, NoiseTable};
use crate::ops::{
    Activation, AttentionOptions, AttentionShape, GatedDelta, GatedInput, LowRank, MaskType, Packing, Projection,
    Routing,
};
use crate::optim::rule::{ParamTensors, UpdateArgs};
use crate::precision::fp8::Fp8Format;
use crate::{AdamW8bit, DType, Device, Optimizer, Pass, Result, Tensor};

/// A fast form, which passes or fails its trial as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "most are named for their operations")]
pub enum Form {
    RmsNorm,
    Gate,
    Rotary,
    Dropout,
    /// Dropout on an accelerator that keeps no mask.
    KeyedDropout,
    Matmul,
    FrozenMatmul,
    Dequantize,
    Fp8Scaling,
    /// A matmul of bf16 matrices whose result stays in fp32.
    MatmulToFp32,
    LowRank,
    /// The linear layers of one input, with their LoRA, as one node of the graph.
    Projections,
    /// A gate and the linear layer after it, as one node that keeps nothing in between.
    GatedProjection,
    /// All experts' matmuls in one call.
    GroupedMatmul,
    HeadLoss,
    /// The head's loss on an accelerator, with the logits' gradient in their place.
    CrossEntropy,
    /// One call on the packed examples.
    VarlenAttention,
    /// PyTorch's fused attention on buckets, drawing its own dropout.
    AttentionDropout,
    CachedAttention,
    /// A decoder's attention or MLP in a decode step, from its first norm to its residual connection.
    Sublayer,
    CausalConv,
    GatedDelta,
    ForeachNorm,
    ForeachUpdate,
    FusedUpdate,
    /// AdamW on fp32 weights, in one launch that leaves the gradients alone.
    AdamWUpdate,
    /// The update of bf16 weights, with its stochastic rounding.
    RoundedUpdate,
    /// The update of 8-bit AdamW, from its codes to its codes.
    CodedUpdate,
    /// Work that is captured once, and then launched as one.
    Graph,
}

impl fmt::Display for Form {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::RmsNorm => "RMS norm",
            Self::Gate => "gate",
            Self::Rotary => "rotary positions",
            Self::Dropout => "dropout",
            Self::KeyedDropout => "keyed dropout",
            Self::Dequantize => "dequantising",
            Self::Fp8Scaling => "fp8 scaling",
            Self::CrossEntropy => "cross-entropy",
            Self::RoundedUpdate => "rounded update",
            Self::CodedUpdate => "8-bit update",
            Self::Graph => "graph replay",
            Self::Matmul => "matmul",
            Self::FrozenMatmul => "frozen matmul",
            Self::MatmulToFp32 => "matmul into fp32",
            Self::LowRank => "LoRA",
            Self::Projections => "joined projections",
            Self::GatedProjection => "gated projection",
            Self::GroupedMatmul => "grouped matmul",
            Self::HeadLoss => "head loss",
            Self::VarlenAttention => "variable-length attention",
            Self::AttentionDropout => "attention with dropout",
            Self::CachedAttention => "attention over a cache",
            Self::Sublayer => "decoding's sublayers",
            Self::CausalConv => "causal convolution",
            Self::GatedDelta => "gated delta rule",
            Self::ForeachNorm => "foreach norm",
            Self::ForeachUpdate => "foreach update",
            Self::FusedUpdate => "fused update",
            Self::AdamWUpdate => "AdamW update",
        })
    }
}

/// What a form is tried on. A vendor's library has another kernel for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Case {
    pub(crate) form: Form,
    pub(crate) dtype: DType,
    /// The shape of attention, for the forms of packed attention.
    pub(crate) attention: Option<AttentionShape>,
}

/// Launches captured work again, and gives its result, which is in the same memory each time.
pub(crate) type Replay = Box<dyn Fn() -> Result<Tensor>>;

/// The fast forms of one kind of device. Each takes the arguments of its operation, and declines with `None` or `false`.
#[expect(unused_variables, reason = "the defaults name their arguments for the reader")]
pub(crate) trait Kernels {
    fn forms(&self) -> Vec<Form>;

    /// Why the device cannot run a form at all. That is no fault, so nobody is told unless they ask.
    fn obstacle(&self, case: Case, device: Device) -> Result<Option<&'static str>>;

    /// Whether a lookup in a table should give a gradient of only the rows that it read.
    fn has_sparse_gradients(&self) -> bool {
        false
    }

    /// Whether attention is best given a position bias by distance, and not by pairs.
    fn takes_bias_by_distance(&self) -> bool {
        false
    }

    /// The rectangles for attention that no form takes, where the plain definition's would be too many.
    fn buckets(&self, lengths: &[(usize, usize)]) -> Option<Vec<Bucket>> {
        None
    }

    fn rms_norm(&self, input: &Tensor, branch: Option<&Tensor>, args: &NormArgs) -> Result<Option<Normed>> {
        Ok(None)
    }

    fn gate(&self, activation: Activation, gate: &Tensor, value: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn rotate(&self, heads: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn dropout(&self, input: &Tensor, mask: &Mask) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn linear(&self, input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// `input Wᵀ`, outside the graph.
    fn frozen_matmul(&self, input: &Tensor, weight: &FrozenWeight) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// `grad_output W`, outside the graph.
    fn frozen_matmul_backward(&self, grad_output: &Tensor, weight: &FrozenWeight) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn dequantize(&self, weight: &FrozenWeight, dtype: DType) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn quantize_fp8(&self, matrix: &Tensor, format: Fp8Format, layouts: Layouts) -> Result<Option<Quantized>> {
        Ok(None)
    }

    fn add_matmul(&self, sum: Option<&Tensor>, left: &Tensor, right: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn add_low_rank(&self, output: &Tensor, input: &Tensor, low_rank: &LowRank) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn projections(&self, input: &Tensor, projections: &[Projection]) -> Result<Option<Vec<Tensor>>> {
        Ok(None)
    }

    fn gated_projection(&self, input: GatedInput, projection: &Projection) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// One of the three products of a grouped matmul, outside the graph.
    fn grouped_matmul(
        &self,
        weights: &ExpertWeights,
        product: GroupedProduct,
        routing: &Routing,
    ) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn head_loss(&self, head: &HeadLoss) -> Result<Option<LossAndGradients>> {
        Ok(None)
    }

    fn varlen_attention(
        &self,
        pass: &Pass,
        packing: &Packing,
        inputs: [&Tensor; 3],
        options: &AttentionOptions,
        site: Option<Site>,
    ) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn cached_attention(
        &self,
        inputs: [&Tensor; 3],
        lengths: &[usize],
        mask_type: MaskType,
        options: &AttentionOptions,
    ) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn store_cached(&self, cache: &Tensor, slots: &[usize], new_states: &Tensor) -> Result<bool> {
        Ok(false)
    }

    /// The most tokens that a fused sublayer is the faster for.
    fn max_fused_tokens(&self) -> usize {
        0
    }

    fn fuse_mlp(&self, residual: &ResidualArgs, mlp: &MlpArgs) -> Result<Option<FusedMlp>> {
        Ok(None)
    }

    fn fuse_attention(&self, residual: &ResidualArgs, attention: &AttentionArgs) -> Result<Option<FusedAttention>> {
        Ok(None)
    }

    fn causal_conv1d(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        seq_lens: &[usize],
        activation: Option<Activation>,
    ) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn gated_delta_rule(
        &self,
        inputs: &GatedDelta,
        seq_lens: &[usize],
        initial_state: Option<&Tensor>,
        wants_final_state: bool,
    ) -> Result<Option<(Tensor, Option<Tensor>)>> {
        Ok(None)
    }

    fn partial_norms(&self, tensors: &[Tensor]) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn copy_each(&self, destinations: &[Tensor], sources: &[Tensor]) -> Result<bool> {
        Ok(false)
    }

    fn update(&self, optimizer: &Optimizer, tensors: &[ParamTensors], args: &UpdateArgs) -> Result<bool> {
        Ok(false)
    }

    fn update_bf16(
        &self,
        optimizer: &Optimizer,
        tensors: &[ParamTensors],
        args: &UpdateArgs,
        noise: &Noise,
    ) -> Result<bool> {
        Ok(false)
    }

    fn update_8bit(
        &self,
        rule: &AdamW8bit,
        params: &[CodedParam],
        args: &UpdateArgs,
        noise: &NoiseTable,
    ) -> Result<bool> {
        Ok(false)
    }

    /// Records the work of `body`, and does none of it.
    fn capture(&self, device: Device, body: &dyn Fn() -> Result<Tensor>) -> Result<Option<Replay>> {
        Ok(None)
    }
}

/// A device's fast forms: hasten's own kernels where it has them, and elsewhere compositions of PyTorch's operators.
pub(crate) fn of(device: Device) -> &'static dyn Kernels {
    if device == Device::CPU {
        &cpu::Cpu
    } else if hasten_torch::cuda::is_available(device) {
        &cuda::Cuda
    } else {
        &aten::Aten
    }
}
