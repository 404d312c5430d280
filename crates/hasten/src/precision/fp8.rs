//! Matrices and matmuls in 8-bit floats, with a scale for each tensor taken from its largest element.
//!
//! The formats and their uses are from Micikevicius et al., 2022, "FP8 Formats for Deep Learning".

use hasten_hardware::internal::Support;
use hasten_torch::operator;

use crate::{DType, Device, DeviceHandle, Result, Tensor, bug, refuse};

/// The kernels take only sizes that are multiples of this.
pub(crate) const ALIGNMENT: usize = 16;
/// The formats for values and for gradients. A device has one pair or the other.
const FORMATS: [(Fp8Format, Fp8Format); 2] = [
    (Fp8Format::E4M3, Fp8Format::E5M2),
    (
        Fp8Format { dtype: DType::F8_E4M3_FNUZ, largest: 240.0 },
        Fp8Format { dtype: DType::F8_E5M2_FNUZ, ..Fp8Format::E5M2 },
    ),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fp8Format {
    pub(crate) dtype: DType,
    /// The largest number that the device takes in this type.
    pub(crate) largest: f64,
}

impl Fp8Format {
    pub(crate) const E4M3: Self = Self { dtype: DType::F8_E4M3, largest: 448.0 };
    pub(crate) const E5M2: Self = Self { dtype: DType::F8_E5M2, largest: 57_344.0 };
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fp8 {
    /// E4M3, which has more digits, for inputs and weights.
    pub(crate) values: Fp8Format,
    /// E5M2, which has more range.
    pub(crate) gradients: Fp8Format,
    has_kernel: bool,
}

/// A matrix that stands for `data * scale`, padded with zeros to the alignment.
#[derive(Clone)]
pub(crate) struct Fp8Matrix {
    pub(crate) data: Tensor,
    pub(crate) scale: Tensor,
}

impl Fp8 {
    /// Finds formats that the device's kernel takes. Only a device that would emulate the kernel may do without it.
    pub(crate) fn new(device: &DeviceHandle) -> Result<Self> {
        hasten_torch::installation()?;
        let card = device.card();
        let [usual, fnuz] = FORMATS.map(|(values, gradients)| Self {
            values: Fp8Format { largest: card.fp8_limit.unwrap_or(values.largest), ..values },
            gradients,
            has_kernel: true,
        });
        let Err(error) = usual.run_trial(device.device()) else { return Ok(usual) };
        if fnuz.run_trial(device.device()).is_ok() {
            return Ok(fnuz);
        }
        let emulated = Self { has_kernel: false, ..usual };
        if card.fp8 == Support::Emulated && emulated.run_trial(device.device()).is_ok() {
            return Ok(emulated);
        }
        let message = error.to_string();
        let cause = message.lines().next().unwrap_or_default();
        refuse!("this PyTorch cannot compute in fp8 on the {} ({cause}). Use bf16.", device.name())
    }

    /// Runs each of a layer's three matmuls on known numbers.
    fn run_trial(self, device: Device) -> Result<()> {
        let twos = Tensor::full(&[ALIGNMENT, ALIGNMENT], 2.0, DType::F32, device)?;
        for (format, dtype) in [(self.values, DType::BF16), (self.gradients, DType::BF16), (self.gradients, DType::F32)]
        {
            let left = Fp8Matrix::new(&twos, format)?;
            let right = Fp8Matrix::new(&twos, self.values)?;
            let product = self.scaled_mm(&left, &right, dtype, [1, 1])?.item()?;
            if !(63.0..65.0).contains(&product) {
                bug!("a product that should be 64 was {product}");
            }
        }
        Ok(())
    }

    pub(crate) fn has_kernel(self) -> bool {
        self.has_kernel
    }

    /// `left @ rightᵀ`, cut to `shape`.
    pub(crate) fn scaled_mm(
        self,
        left: &Fp8Matrix,
        right: &Fp8Matrix,
        dtype: DType,
        shape: [usize; 2],
    ) -> Result<Tensor> {
        let product = if self.has_kernel {
            let columns = right.data.transpose(0, 1)?;
            operator!("aten::_scaled_mm", left.data, columns, left.scale, right.scale, (), (), dtype)?.remove(0)
        } else {
            left.dequantize()?.linear(&right.dequantize()?, None)?.to_dtype(dtype)?
        };
        product.narrow(0, 0, shape[0])?.narrow(1, 0, shape[1])?.contiguous()
    }
}

impl Fp8Matrix {
    pub(crate) fn new(matrix: &Tensor, Fp8Format { dtype, largest }: Fp8Format) -> Result<Self> {
        let [row_padding, column_padding] = matrix.dims()?.map(|size| size.max(1).next_multiple_of(ALIGNMENT) - size);
        let mut upcast = matrix.to_dtype(DType::F32)?;
        if row_padding + column_padding > 0 {
            upcast = operator!("aten::constant_pad_nd", upcast, [0, column_padding, 0, row_padding])?.remove(0);
        }
        let scale = upcast.abs()?.max()?.scale(largest.recip())?;
        operator!("aten::clamp_min_", scale, 1e-30)?;
        let scaled = upcast.div(&scale)?;
        // Rounding can carry the largest element past the format's end, where it would become NaN.
        operator!("aten::clamp_", scaled, -largest, largest)?;
        Ok(Self { data: scaled.to_dtype(dtype)?.contiguous()?, scale })
    }

    pub(crate) fn transposed(&self) -> Result<Self> {
        Ok(Self { data: self.data.transpose(0, 1)?.contiguous()?, scale: self.scale.clone() })
    }

    pub(crate) fn dequantize(&self) -> Result<Tensor> {
        self.data.to_dtype(DType::F32)?.mul(&self.scale)
    }
}
