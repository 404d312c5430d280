//! Sending small inputs to an accelerator behind its queued work. An ordinary copy waits until that work is done.

use std::sync::OnceLock;

use crate::note;
use crate::tensor::count_transfer;
use crate::{DType, Device, Result, Tensor, operator};

/// PyTorch never gives pinned memory back, so larger inputs go the ordinary way.
const MOST_BYTES: usize = 4 << 20;

static QUEUE: OnceLock<Queue> = OnceLock::new();

#[derive(Clone, Copy)]
pub(crate) struct Queue {
    /// PyTorch reuses a pinned block only when its copy has ended. A simulated device has none, and copies at once.
    is_pinned: bool,
}

impl Queue {
    /// For this process's accelerator, after a trial.
    pub(crate) fn open(device: Device, is_simulated: bool) {
        let queue = Self { is_pinned: !is_simulated };
        let trial = || {
            let staged = queue.room(&[2], DType::F32)?;
            staged.copy_(&Tensor::full(&[2], 3.0, DType::F32, Device::CPU)?)?;
            Self::send(&staged, device)?.to_vec::<f32>()
        };
        let problem = match trial() {
            Ok(values) if values == [3.0; 2] => {
                QUEUE.get_or_init(|| queue);
                return;
            }
            Ok(values) => format!("3 arrived as {values:?}"),
            Err(error) => error.to_string().lines().next().unwrap_or_default().to_owned(),
        };
        note(format_args!("Warning: each input will wait for the device, because a queued copy failed ({problem})"));
    }

    /// The one that takes so many bytes to that device, if any does.
    pub(crate) fn to(device: Device, bytes: usize) -> Option<Self> {
        if device == Device::CPU || device == Device::META || bytes > MOST_BYTES {
            return None;
        }
        QUEUE.get().copied()
    }

    /// A host tensor to fill, send and drop.
    pub(crate) fn room(self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        Ok(operator!("aten::empty.memory_format", shape, dtype, (), Device::CPU, self.is_pinned)?.remove(0))
    }

    pub(crate) fn send(staged: &Tensor, device: Device) -> Result<Tensor> {
        count_transfer();
        let non_blocking = true;
        Ok(operator!("aten::to.device", staged, device, staged.dtype(), non_blocking)?.remove(0))
    }
}
