//! Running the CPU's kernels on tensors.

use hasten_kernels::{Float, Format, Matrix, MatrixMut, Threads};
use hasten_torch::internal::{on_threads, with_memory};
use hasten_torch::thread_count;

use crate::precision::has_fast_bf16_dot;
use crate::{DType, Device, Result, Tensor, bug};

/// Whether this is a 16-bit type that the processor has matmul instructions for.
fn has_native_matmul(dtype: DType) -> Result<bool> {
    Ok(dtype != DType::F32 && !Device::CPU.upcasts_matmuls(dtype)?)
}

/// Whether PyTorch's matmuls in this type have instructions that the kernels lack: fp16's, Arm's, or a matrix unit.
pub(super) fn torch_has_faster_instructions(dtype: DType) -> Result<bool> {
    let kernels_have_the_best = dtype == DType::BF16 && has_fast_bf16_dot();
    Ok(has_native_matmul(dtype)? && !kernels_have_the_best)
}

/// The settings that hold PyTorch to older instructions hold the kernels too.
pub(super) fn allows_bf16_dot() -> Result<bool> {
    Ok(has_fast_bf16_dot() && has_native_matmul(DType::BF16)?)
}

pub(super) fn float_of(dtype: DType) -> Option<Float> {
    match dtype {
        DType::F32 => Some(Float::F32),
        DType::BF16 => Some(Float::Bf16),
        DType::F16 => Some(Float::F16),
        _ => None,
    }
}

/// Whether the kernels can take these tensors. What they cannot goes to the plain definition, errors included.
pub(super) fn takes<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    let suits = |tensor: &Tensor| {
        let shape = tensor.shape();
        tensor.device() == Device::CPU && float_of(tensor.dtype()).is_some() && !shape.is_empty() && !shape.contains(&0)
    };
    tensors.into_iter().all(suits)
}

/// A tensor, and how a kernel sees it.
#[derive(Clone)]
pub(super) struct Operand {
    /// `None` for an optional argument that is absent.
    tensor: Option<Tensor>,
    view: View,
}

#[derive(Clone, Copy)]
struct View {
    format: Format,
    stored_shape: [usize; 2],
    is_transposed: bool,
    rounding: Float,
    /// Whether the tensor holds a matmul's panels.
    is_packed: bool,
}

impl Operand {
    /// An optional argument that is not given. It has no rows.
    pub(super) const ABSENT: Self = Self::stored(None, Format::Float(Float::F32), [0, 0]);

    /// A contiguous tensor that holds a matrix of this shape.
    pub(super) const fn stored(tensor: Option<Tensor>, format: Format, stored_shape: [usize; 2]) -> Self {
        Self {
            tensor,
            view: View { format, stored_shape, is_transposed: false, rounding: Float::F32, is_packed: false },
        }
    }

    /// A matmul's right operand of this shape, as [`hasten_kernels::pack`] wrote it.
    pub(super) fn packed(panels: Tensor, shape: [usize; 2]) -> Self {
        let mut operand = Self::stored(Some(panels), Float::Bf16.into(), shape);
        operand.view.is_packed = true;
        operand
    }

    /// A matrix whose rows are the tensor's last `dimensions`.
    pub(super) fn rows_of(tensor: &Tensor, dimensions: usize) -> Result<Self> {
        let Some(float) = float_of(tensor.dtype()) else { bug!("a CPU kernel cannot take {tensor:?}") };
        let shape = tensor.shape();
        let (rows, columns) = shape.split_at(shape.len().saturating_sub(dimensions));
        let tensor = if tensor.is_contiguous() { tensor.clone() } else { tensor.contiguous()? };
        Ok(Self::stored(Some(tensor), float.into(), [rows.iter().product(), columns.iter().product()]))
    }

    /// A matrix whose rows are the tensor's last dimension.
    pub(super) fn rows(tensor: &Tensor) -> Result<Self> {
        Self::rows_of(tensor, 1)
    }

    /// As [`Self::rows`]. An absent tensor has no rows.
    pub(super) fn optional(tensor: Option<&Tensor>) -> Result<Self> {
        match tensor {
            Some(tensor) => Self::rows(tensor),
            None => Ok(Self::ABSENT),
        }
    }

    /// As [`Self::rows`], for a matmul, which can read a transposed matrix where it lies.
    pub(super) fn for_matmul(tensor: &Tensor) -> Result<Self> {
        if !tensor.is_contiguous() && tensor.shape().len() == 2 {
            let transposed = tensor.transpose(0, 1)?;
            if transposed.is_contiguous() {
                return Ok(Self::rows(&transposed)?.transposed());
            }
        }
        Self::rows(tensor)
    }

    pub(super) fn transposed(self) -> Self {
        Self { view: View { is_transposed: !self.view.is_transposed, ..self.view }, ..self }
    }

    /// An operand that reads as if the tensor had first been converted to `dtype`.
    pub(super) fn rounded(self, dtype: DType) -> Self {
        Self { view: View { rounding: float_of(dtype).unwrap_or(Float::F32), ..self.view }, ..self }
    }

    /// Its tensor, if that is in bf16 and is read as it is.
    pub(super) fn bf16_tensor(&self) -> Option<&Tensor> {
        let is_bf16 = self.view.format == Float::Bf16.into() && self.view.rounding != Float::F16;
        if is_bf16 { self.tensor.as_ref() } else { None }
    }

    pub(super) fn is_transposed(&self) -> bool {
        self.view.is_transposed
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        let [rows, columns] = self.view.stored_shape;
        if self.view.is_transposed { [columns, rows] } else { [rows, columns] }
    }
}

/// Calls a kernel. Outputs must be made from contiguous tensors, or it would write to a copy.
pub(super) fn run<const N: usize, const M: usize, T>(
    inputs: [&Operand; N],
    outputs: [&Operand; M],
    kernel: impl FnOnce(Threads, [Matrix; N], [MatrixMut; M]) -> T + Send,
) -> Result<T> {
    let threads = Threads { count: thread_count()?, run: on_threads };
    let allows_bf16_dot = allows_bf16_dot()?;
    let input_views = inputs.map(|input| input.view);
    let output_views = outputs.map(|output| output.view);
    with_memory(
        inputs.map(|input| input.tensor.as_ref()),
        outputs.map(|output| output.tensor.as_ref()),
        |read, mut written| {
            let inputs = std::array::from_fn(|index| {
                let View { format, stored_shape, is_transposed, rounding, is_packed } = input_views[index];
                if is_packed {
                    return Matrix::packed(read[index], stored_shape);
                }
                let matrix =
                    Matrix::new(read[index], format, stored_shape).rounded(rounding).allowing_bf16_dot(allows_bf16_dot);
                if is_transposed { matrix.transposed() } else { matrix }
            });
            let outputs = std::array::from_fn(|index| {
                let View { format, stored_shape, .. } = output_views[index];
                let Format::Float(float) = format else { unreachable!("no kernel writes a quantised matrix") };
                MatrixMut::new(std::mem::take(&mut written[index]), float, stored_shape)
            });
            kernel(threads, inputs, outputs)
        },
    )
}

pub(super) fn empty_like(tensor: &Tensor) -> Result<Tensor> {
    Tensor::empty(&tensor.shape(), tensor.dtype(), Device::CPU)
}
