//! DoRA: each row of `W + scale B A` is given a trained length, so that LoRA need only learn its direction.
//!
//! Liu et al., 2024, "DoRA: Weight-Decomposed Low-Rank Adaptation". As there and in PEFT, the rows' norms get no gradient.

use std::rc::Rc;

use hasten::layers::Linear;
use hasten::torch::{operator, with_grad, without_autocast};
use hasten::{Builder, DType, Init, Parameter, Pass, Result, Tensor, WeightSource};

use super::{InitialValue, LoraLayer};

/// PEFT's name for the trained lengths, after the adapted layer's path.
pub(crate) const MAGNITUDE: &str = "lora_magnitude_vector";

/// DoRA's part of the adapter on one linear layer.
pub(super) struct Dora {
    magnitude: Parameter,
    /// The norm of each row of the frozen `W`.
    base_norms: Parameter,
}

impl Dora {
    /// `builder` is the one that made `base_layer`. Without `saved` weights, the adapter changes nothing at first.
    pub(super) fn new(
        builder: &Builder,
        base_layer: &Linear,
        out_features: usize,
        saved: Option<Rc<dyn WeightSource>>,
    ) -> Result<Self> {
        let norms = base_layer.row_norms(builder)?.map(|norms| Rc::new(InitialValue(norms)) as Rc<dyn WeightSource>);
        let init = Init::Constant(1.0);
        let trained = builder.with_source(saved.or(norms.clone())).trainable(true);
        Ok(Self {
            magnitude: trained.parameter(MAGNITUDE, &[out_features], init)?,
            base_norms: builder.with_source(norms).buffer("base_row_norms", &[out_features], init)?,
        })
    }

    /// Turns LoRA's `output` into DoRA's. `adapted` is `x (W + scale B A)ᵀ`, for the `x` that the adapter saw.
    pub(super) fn rescale(
        &self,
        pass: &Pass,
        lora: &LoraLayer,
        base_layer: &Linear,
        output: &Tensor,
        adapted: &Tensor,
    ) -> Result<Tensor> {
        let norms = with_grad(false, || self.row_norms(pass, lora, base_layer))?;
        without_autocast(output.device(), || {
            // The factor is near 1, so in 16 bits only its difference from 1 keeps what was learnt.
            let excess = self.magnitude.tensor().to_dtype(DType::F32)?.div(&norms)?.add_scalar(-1.0)?;
            output.addcmul(adapted, &excess.to_dtype(output.dtype())?, 1.0)
        })
    }

    /// The norm of each row of `W + s B A`, from `|w + s b A|² = |w|² + b · (2 s A w + s² A Aᵀ b)`.
    ///
    /// That needs only thin matrices, where PEFT makes three of the size of `W`, and it works for a quantised `W`.
    fn row_norms(&self, pass: &Pass, lora: &LoraLayer, base_layer: &Linear) -> Result<Tensor> {
        let scale = lora.scaling;
        let lora_a = lora.lora_a.tensor().detach()?;
        let a_times_weight = base_layer.without_bias().forward(&lora_a)?;
        without_autocast(lora_a.device(), || {
            let lora_a = lora_a.to_dtype(DType::F32)?;
            let lora_b = lora.lora_b.tensor().detach()?.to_dtype(DType::F32)?;
            let cross_term = a_times_weight.to_dtype(DType::F32)?.transpose(0, 1)?.scale(2.0 * scale)?;
            let square_term = lora_b.matmul(&lora_a.linear(&lora_a, None)?)?.scale(scale * scale)?;
            let mut change = cross_term.add(&square_term)?.mul(&lora_b)?.sum_over(&[1], false)?;
            if lora.is_input_split {
                change = pass.sum_over_tensor_ranks(&change)?;
            }
            sqrt_above_zero(&self.base_norms.fetch()?.square()?.add(&change)?)
        })
    }
}

/// Gives each row of a merged `[out_features, in_features]` matrix its trained length, in place.
pub(crate) fn set_row_norms(matrix: &Tensor, magnitude: &Tensor) -> Result<()> {
    let norms = sqrt_above_zero(&matrix.square()?.sum_over(&[1], false)?)?;
    matrix.mul_(&magnitude.div(&norms)?.unsqueeze(1)?)
}

/// A row of zeros, as a pruned model has, must not be divided by its norm.
fn sqrt_above_zero(squared_norms: &Tensor) -> Result<Tensor> {
    const MIN_SQUARED_NORM: f64 = 1e-12;
    operator!("aten::clamp_min", squared_norms, MIN_SQUARED_NORM)?[0].sqrt()
}
