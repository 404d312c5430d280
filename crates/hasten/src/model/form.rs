//! The form that a parameter is kept in.

use crate::{DType, Quantization, Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Form {
    Floats(DType),
    /// A matrix that is stored as `[inputs, outputs]` is turned first.
    Quantized {
        kind: Quantization,
        is_transposed: bool,
    },
}

impl Form {
    pub(crate) fn dtype(self) -> DType {
        if let Self::Floats(dtype) = self { dtype } else { DType::U8 }
    }

    pub(crate) fn shape(self, own: &[usize]) -> Vec<usize> {
        match (self, own) {
            (Self::Quantized { kind, is_transposed: true }, &[inputs, outputs])
            | (Self::Quantized { kind, is_transposed: false }, &[outputs, inputs]) => {
                kind.stored_shape([outputs, inputs])
            }
            _ => own.to_vec(),
        }
    }

    /// It is done on the host, because the device may lack the value's type. And the fused optimizers would update
    /// the wrong elements of a strided view.
    pub(crate) fn convert(self, value: &Tensor) -> Result<Tensor> {
        hasten_torch::without_autocast(value.device(), || match self {
            Self::Floats(dtype) => value.to_dtype(dtype)?.contiguous(),
            Self::Quantized { kind, is_transposed: true } => kind.encode(&value.transpose(0, 1)?),
            Self::Quantized { kind, .. } => kind.encode(value),
        })
    }
}
