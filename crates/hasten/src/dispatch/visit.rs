//! Running a unit whose weights are on another accelerator than the rest of the model.

use crate::model::pass::{Body, Wrapper};
use crate::{Pass, Result, Tensor, Unit, refuse};

pub(crate) struct Visit;

impl Wrapper for Visit {
    fn around(&self, pass: &Pass, unit: &Unit, inputs: &[Tensor], body: Body) -> Result<Vec<Tensor>> {
        let Some(device) = unit.device().filter(|device| *device != pass.device()) else { return body(inputs) };
        if pass.is_training() {
            refuse!(
                "{} is on {device:?}, and a model that is trained may use only one device. Shard it instead.",
                unit.name()
            );
        }
        let moved = |tensors: &[Tensor], device| {
            tensors.iter().map(|tensor| tensor.to(device, tensor.dtype())).collect::<Result<Vec<_>>>()
        };
        // What runs between units is on the first device.
        moved(&device.visit(|| body(&moved(inputs, device)?))?, pass.device())
    }
}
