//! A frozen weight that is kept away from the device that uses it, and brought there for each use.

use std::rc::Rc;

use super::storage::StorageFormat;
use crate::{DType, Result, Tensor, WeightSource};

pub(crate) enum Offloaded {
    /// In host memory, or for a weight of the root unit also on another accelerator.
    InMemory(Tensor),
    /// Still in the file that it was to be loaded from.
    OnDisk { source: Rc<dyn WeightSource>, shape: Vec<usize>, format: StorageFormat },
}

impl Offloaded {
    /// The weight where it lies. One on disk has the file's type until [`Self::convert`].
    pub(crate) fn open(&self, name: &str, reads_ahead: bool) -> Result<Tensor> {
        match self {
            Self::InMemory(tensor) => Ok(tensor.clone()),
            Self::OnDisk { source, shape, format } => {
                if let StorageFormat::Quantized { kind, .. } = *format
                    && let Some(stored) = source.load_quantized(name, kind)?
                {
                    return Ok(stored);
                }
                source.lend(name, shape, reads_ahead)
            }
        }
    }

    /// From what [`Self::open`] gave to the parameter's own format.
    pub(crate) fn convert(&self, opened: Tensor) -> Result<Tensor> {
        match self {
            Self::InMemory(_) => Ok(opened),
            // Only a weight that its source had quantised is opened as bytes.
            Self::OnDisk { .. } if opened.dtype() == DType::U8 => Ok(opened),
            Self::OnDisk { format, .. } => format.convert(&opened),
        }
    }

    pub(crate) fn read(&self, name: &str, reads_ahead: bool) -> Result<Tensor> {
        self.convert(self.open(name, reads_ahead)?)
    }
}
