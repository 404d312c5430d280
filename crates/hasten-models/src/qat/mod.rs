//! Quantisation-aware training: linear layers see their weights and inputs as a quantised model will, and the weights
//! that are updated stay in floats.
//!
//! Jacob et al., 2018, "Quantization and Training of Neural Networks for Efficient Integer-Arithmetic-Only Inference".

mod rounding;

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use hasten::layers::Linear;
use hasten::torch::{autocast_dtype, without_autocast};
use hasten::{Accelerator, Precision, Remedy, Result, Tensor, refuse};

use crate::architectures::{ModelSpec, ProjectionKind, ProjectionShape};
use crate::{Lora, Task};

const MX_GROUP_SIZE: usize = 32;

/// What inputs and weights are rounded to. Every scale is within one token or one row, so no result depends on the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QatScheme {
    /// Inputs in int8 for each token, and weights in symmetric int4: torchao's `Int8DynActInt4WeightQATQuantizer`.
    Int8Int4,
    /// Such inputs, with the weights of [`Self::Int4`].
    Int8Int4Asymmetric,
    /// Only weights, in asymmetric int4: torchao's `QATConfig(Int4WeightOnlyConfig())`.
    Int4,
    /// Inputs and weights in MXFP4: torchao's `MXFakeQuantizeConfig`.
    Mxfp4,
}

impl QatScheme {
    /// Every scheme.
    pub const ALL: [Self; 4] = [Self::Int8Int4, Self::Int8Int4Asymmetric, Self::Int4, Self::Mxfp4];

    /// Its name in options.
    pub fn name(self) -> &'static str {
        match self {
            Self::Int8Int4 => "int8-int4",
            Self::Int8Int4Asymmetric => "int8-int4-asym",
            Self::Int4 => "int4",
            Self::Mxfp4 => "mxfp4",
        }
    }
}

/// How to train a causal model for quantisation. With LoRA, only the adapted layers are rounded, as in torchtune.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Qat {
    /// The formats.
    pub scheme: QatScheme,
    /// How many neighbours in a weight's row share a scale.
    pub group_size: usize,
    /// Whether the head is rounded. By default it is, unless it is the embedding table or an adapter is trained.
    pub head: Option<bool>,
}

impl Qat {
    /// With groups of 32.
    pub fn new(scheme: QatScheme) -> Self {
        Self { scheme, group_size: MX_GROUP_SIZE, head: None }
    }

    /// Rounds `[tokens, in_features]`.
    #[doc(hidden)]
    pub fn round_input(self, input: &Tensor) -> Result<Tensor> {
        match self.scheme {
            QatScheme::Int8Int4 => rounding::int8_asymmetric(input, f32::EPSILON.into()),
            QatScheme::Int8Int4Asymmetric => rounding::int8_asymmetric(input, rounding::smallest_normal(input.dtype())),
            QatScheme::Int4 => Ok(input.clone()),
            QatScheme::Mxfp4 => self.in_groups(input, rounding::mxfp4),
        }
    }

    /// Rounds `[out_features, in_features]`.
    #[doc(hidden)]
    pub fn round_weight(self, weight: &Tensor) -> Result<Tensor> {
        match self.scheme {
            QatScheme::Int8Int4 => self.in_groups(weight, rounding::int4_symmetric),
            QatScheme::Int8Int4Asymmetric | QatScheme::Int4 => self.in_groups(weight, rounding::int4_asymmetric),
            QatScheme::Mxfp4 => self.in_groups(weight, rounding::mxfp4),
        }
    }

    fn in_groups(self, matrix: &Tensor, round: fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let [rows, columns] = matrix.dims()?;
        round(&matrix.reshape(&[rows, columns / self.group_size, self.group_size])?)?.reshape(&[rows, columns])
    }

    /// Refuses a way of running that would change the rounding.
    pub fn check_accelerator(accelerator: &Accelerator) -> Result<()> {
        if accelerator.settings().tensor_parallel > 1 {
            refuse!(
                remedy: Remedy::ShardInstead { axis: "tensor".to_owned() },
                "quantisation-aware training takes its scales from whole rows, which tensor parallelism would split."
            );
        }
        if accelerator.precision() == Precision::Fp8 {
            refuse!(remedy: Remedy::UseBf16, "fp8 would round what quantisation-aware training has rounded again.");
        }
        Ok(())
    }

    pub(crate) fn check(self, spec: &ModelSpec, lora: Option<&Lora>, is_quantized: bool) -> Result<()> {
        let has_only_linear_layers =
            !spec.fan_in_fan_out && spec.projections.iter().all(|shape| shape.kind == ProjectionKind::Linear);
        if spec.transformers.is_some() || spec.task() != Task::Causal || !has_only_linear_layers {
            refuse!(
                "quantisation-aware training is for dense decoders such as Llama, Qwen and Gemma, which hasten runs \
                 itself. Choose such a model, or train without it."
            );
        }
        if is_quantized {
            refuse!("quantisation-aware training rounds weights that are in floats. Load the model unquantised.");
        }
        if lora.is_some_and(|lora| lora.dora) {
            refuse!("quantisation-aware training cannot go with DoRA. Train a plain adapter.");
        }
        if lora.is_some() && self.head == Some(true) {
            refuse!("with LoRA only the adapted layers are rounded, and the head is none of them. Leave it unrounded.");
        }
        self.check_group_size(spec, lora)
    }

    fn check_group_size(self, spec: &ModelSpec, lora: Option<&Lora>) -> Result<()> {
        let size = self.group_size;
        if self.scheme == QatScheme::Mxfp4 && size != MX_GROUP_SIZE {
            refuse!("MXFP4 has groups of {MX_GROUP_SIZE}, and not of {size}. Leave the group size out.");
        }
        if size < 2 {
            refuse!("a group needs at least 2 weights, not {size}");
        }
        // The head has as many inputs as a block's first layer.
        let layers = rounded_layers(spec, lora);
        let divides_all = |size: &usize| layers.iter().all(|shape| shape.in_features.is_multiple_of(*size));
        let Some(misfit) = layers.iter().find(|shape| !shape.in_features.is_multiple_of(size)) else { return Ok(()) };
        let remedy = match [256, 128, 64, 32, 16, 8, 4, 2].into_iter().find(divides_all) {
            Some(size) if self.scheme != QatScheme::Mxfp4 => format!("A group size of {size} suits this model"),
            _ => "Choose another scheme or model".to_owned(),
        };
        refuse!("groups of {size} do not divide the {} inputs of {}. {remedy}.", misfit.in_features, misfit.path)
    }

    pub(crate) fn rounds_head(self, is_tied: bool, has_adapter: bool) -> bool {
        self.head.unwrap_or(!is_tied && !has_adapter)
    }

    /// The floats that backward keeps for each rounded weight, with the rounded copy itself.
    pub(crate) fn floats_per_weight(self, is_trained: bool) -> u64 {
        match self.scheme {
            QatScheme::Int8Int4 if is_trained => 2,
            QatScheme::Int8Int4Asymmetric | QatScheme::Int4 if is_trained => 5,
            _ => 1,
        }
    }
}

impl fmt::Display for Qat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} in groups of {}", self.scheme.name(), self.group_size)?;
        match self.head {
            Some(true) => formatter.write_str(", with the head"),
            Some(false) => formatter.write_str(", without the head"),
            None => Ok(()),
        }
    }
}

/// The layers of the blocks that are rounded.
pub(crate) fn rounded_layers<'a>(spec: &'a ModelSpec, lora: Option<&'a Lora>) -> Vec<&'a ProjectionShape> {
    match lora {
        Some(lora) => lora.adapted(spec).collect(),
        None => spec.projections.iter().collect(),
    }
}

/// What a model's rounded layers share.
#[derive(Clone)]
pub(crate) struct FakeQuantizer {
    qat: Qat,
    pub(crate) is_enabled: Rc<Cell<bool>>,
}

impl FakeQuantizer {
    pub(crate) fn new(qat: Qat) -> Self {
        Self { qat, is_enabled: Rc::new(Cell::new(true)) }
    }

    /// The two operands of a matmul, rounded.
    pub(crate) fn operands(&self, input: &Tensor, weight: &Tensor) -> Result<[Tensor; 2]> {
        // Sharding gathers a weight in the type of the matmuls, so every run rounds it from that type.
        let dtype = autocast_dtype(input.device())?.unwrap_or(input.dtype());
        let input = input.to_dtype(dtype)?;
        let weight = weight.to_dtype(dtype)?;
        if !self.is_enabled.get() {
            return Ok([input, weight]);
        }
        without_autocast(input.device(), || Ok([self.qat.round_input(&input)?, self.qat.round_weight(&weight)?]))
    }

    /// `layer`'s output, in ordinary operators.
    pub(crate) fn linear(&self, layer: &Linear, input: &Tensor) -> Result<Tensor> {
        let [input, weight] = self.operands(input, &layer.weight_as_floats()?)?;
        let bias = layer.added_bias()?.map(|bias| bias.to_dtype(input.dtype())).transpose()?;
        input.linear(&weight, bias.as_ref())
    }
}
