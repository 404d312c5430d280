//! The format that a parameter is stored in, and freeing the memory under a tensor.

use hasten_torch::{operator, without_autocast};

use crate::{DType, Device, Quantization, Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub(crate) enum StorageFormat {
    Floats(DType),
    /// A matrix that the file has as `[inputs, outputs]` is transposed first. Experts are a stack of matrices.
    Quantized {
        kind: Quantization,
        is_transposed: bool,
    },
}

impl StorageFormat {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Floats(dtype) => dtype,
            Self::Quantized { .. } => DType::U8,
        }
    }

    /// The shape of the tensor that stores a value of this shape.
    pub(crate) fn stored_shape(self, shape: &[usize]) -> Vec<usize> {
        match (self, shape) {
            (Self::Quantized { kind, is_transposed: true }, &[ref experts @ .., inputs, outputs])
            | (Self::Quantized { kind, is_transposed: false }, &[ref experts @ .., outputs, inputs]) => {
                [experts, &kind.stored_shape([outputs, inputs])].concat()
            }
            _ => shape.to_vec(),
        }
    }

    /// The bytes that store a value of this shape.
    pub(crate) fn bytes(self, shape: &[usize]) -> u64 {
        let sizes = self.stored_shape(shape);
        sizes.iter().fold(self.dtype().size() as u64, |bytes, size| bytes.saturating_mul(*size as u64))
    }

    /// Converts a value on the host, because the device may lack the value's type.
    pub(crate) fn convert(self, value: &Tensor) -> Result<Tensor> {
        without_autocast(value.device(), || match self {
            // The fused optimizers would update the wrong elements of a strided view.
            Self::Floats(dtype) => value.to_dtype(dtype)?.contiguous(),
            Self::Quantized { .. } if value.shape().len() == 3 => {
                let experts = operator!("aten::unbind.int", value)?;
                Tensor::stack(&experts.iter().map(|expert| self.convert(expert)).collect::<Result<Vec<_>>>()?, 0)
            }
            Self::Quantized { kind, is_transposed: true } => kind.encode(&value.transpose(0, 1)?),
            Self::Quantized { kind, is_transposed: false } => kind.encode(value),
        })
    }
}

/// Frees the memory under a tensor and keeps its shape, as FSDP's `free_storage` does.
pub(crate) fn free_storage(tensor: &Tensor) -> Result<()> {
    tensor.swap_memory(&empty_storage(tensor)?)
}

/// What to swap under `tensor` to free it.
pub(crate) fn empty_storage(tensor: &Tensor) -> Result<Tensor> {
    Tensor::empty(&[0], tensor.dtype(), tensor.device())
}

/// A tensor with a shape and no memory, which stands for a weight that is brought in when it is used.
pub(crate) fn placeholder(shape: &[usize], dtype: DType, device: Device) -> Result<Tensor> {
    let tensor = Tensor::empty(shape, dtype, device)?;
    free_storage(&tensor)?;
    Ok(tensor)
}
