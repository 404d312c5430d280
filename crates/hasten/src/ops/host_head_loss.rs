//! The head's loss and gradients with the CPU's kernels, which turn a chunk's logits into their gradient in place.

use hasten_kernels::cross_entropy;

use super::IGNORED;
use super::host::{Operand, run};
use super::product::{Base, multiply};
use crate::{DType, Device, Result, Tensor, refuse};

pub(super) struct Head<'a> {
    /// As it is stored, and read in the type of the products.
    pub(super) weight: Operand,
    pub(super) bias: Option<&'a Tensor>,
    pub(super) product_type: DType,
    pub(super) loss_scale: f64,
}

impl Head<'_> {
    /// The summed loss. It fills the gradients of `hidden` and of the weight that it is given room for.
    pub(super) fn loss(
        &self,
        [hidden, targets]: [&Tensor; 2],
        rows_per_chunk: usize,
        [of_hidden, of_weight]: [Option<&Tensor>; 2],
    ) -> Result<Tensor> {
        let [vocabulary, _] = self.weight.shape();
        let classes = classes_of(targets, vocabulary)?;
        let (bias, mut loss) = (Operand::optional(self.bias)?, 0.0);
        let scale = of_hidden.or(of_weight).map(|_| self.loss_scale as f32);
        for (index, classes) in classes.chunks(rows_per_chunk).enumerate() {
            let chunk = |tensor: &Tensor| tensor.narrow(0, index * rows_per_chunk, classes.len());
            let hidden = Operand::rows(&chunk(hidden)?.to_dtype(self.product_type)?)?;
            let logits = Tensor::empty(&[classes.len(), vocabulary], self.product_type, Device::CPU)?;
            multiply(&logits, [&hidden, &self.weight.clone().transposed()], 1.0, Base::Bias(None))?;
            let logits = Operand::rows(&logits)?;
            loss += run([&bias], [&logits], |threads, [bias], [logits]| {
                let bias = bias.to_floats();
                cross_entropy(threads, logits, (Some(&*bias).filter(|bias| !bias.is_empty()), classes), scale)
            })?;
            if let Some(gradient) = of_hidden {
                multiply(&chunk(gradient)?, [&logits, &self.weight], 1.0, Base::Bias(None))?;
            }
            if let Some(gradient) = of_weight {
                let base = if index == 0 { Base::Bias(None) } else { Base::Output };
                multiply(gradient, [&logits.transposed(), &hidden], 1.0, base)?;
            }
        }
        Tensor::full(&[], loss, DType::F32, Device::CPU)
    }
}

/// Each target's class, or `None` if it is ignored.
pub(super) fn classes_of(targets: &Tensor, vocabulary: usize) -> Result<Vec<Option<usize>>> {
    let class = |target: i64| match usize::try_from(target) {
        Ok(class) if class < vocabulary => Ok(Some(class)),
        _ if target == IGNORED => Ok(None),
        _ => refuse!("the target {target} is out of bounds for a vocabulary of {vocabulary}"),
    };
    targets.to_vec::<i64>()?.into_iter().map(class).collect()
}
