//! Running a unit that a device map has put on another accelerator, as accelerate's `AlignDevicesHook` does.

use crate::model::pass::{Body, Wrapper};
use crate::{Device, Pass, Result, Tensor, Unit, refuse};

pub(crate) struct DeviceHook;

impl Wrapper for DeviceHook {
    fn around(&self, pass: &Pass, unit: &Unit, inputs: &[Tensor], body: Body) -> Result<Vec<Tensor>> {
        let device = unit.device().unwrap_or(pass.device());
        if device == pass.device() {
            return body(inputs);
        }
        if pass.is_training() {
            refuse!(
                "{} is on {device:?}, and a model that is trained may use only one device. Shard it instead.",
                unit.name()
            );
        }
        let outputs = device.visit(|| body(&move_to(inputs, device)?))?;
        // What runs between units is on the first device.
        move_to(&outputs, pass.device())
    }
}

fn move_to(tensors: &[Tensor], device: Device) -> Result<Vec<Tensor>> {
    tensors.iter().map(|tensor| tensor.to(device, tensor.dtype())).collect()
}
