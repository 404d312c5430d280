//! Linear layers whose three matmuls run in 8-bit floats, with a scale for each tensor taken from its largest element.
//!
//! The formats and their uses are from Micikevicius et al., 2022, "FP8 Formats for Deep Learning".

use hasten_hardware::internal::Support;
use hasten_torch::{attach_backward, operator, with_grad};

use crate::{DType, Device, DeviceHandle, Result, Tensor, bug, refuse};

/// The kernels take only sizes that are multiples of this.
const ALIGNMENT: usize = 16;
const LARGEST_GRADIENT: f64 = 57_344.0;
/// The formats for values and for gradients, and the first one's largest number. A device has one pair or the other.
const FORMATS: [(DType, DType, f64); 2] =
    [(DType::F8_E4M3, DType::F8_E5M2, 448.0), (DType::F8_E4M3_FNUZ, DType::F8_E5M2_FNUZ, 240.0)];

#[derive(Clone, Copy, Debug)]
struct Fp8Format {
    dtype: DType,
    /// The largest number that the device takes in this type.
    largest: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fp8 {
    /// E4M3, which has more digits, for inputs and weights.
    values: Fp8Format,
    /// E5M2, which has more range.
    gradients: Fp8Format,
    has_kernel: bool,
}

/// A matrix that stands for `data * scale`, padded with zeros to the alignment.
struct Fp8Matrix {
    data: Tensor,
    scale: Tensor,
}

impl Fp8 {
    /// Finds formats that the device's kernel takes. Only a device that would emulate the kernel may do without it.
    pub(crate) fn new(device: &DeviceHandle) -> Result<Self> {
        hasten_torch::installation()?;
        let card = device.card();
        let [usual, fnuz] = FORMATS.map(|(values, gradients, largest)| Self {
            values: Fp8Format { dtype: values, largest: card.fp8_limit.unwrap_or(largest) },
            gradients: Fp8Format { dtype: gradients, largest: LARGEST_GRADIENT },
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

    /// `input @ weightᵀ + bias`, in bf16. Autocast must be off.
    pub(crate) fn linear(self, input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let [out_features, in_features] = weight.dims()?;
        let mut shape = input.shape();
        if shape.pop() != Some(in_features) {
            bug!("a linear layer of {in_features} inputs got a tensor of shape {:?}", input.shape());
        }
        let rows = shape.iter().product();
        let input = input.reshape(&[rows, in_features])?;
        let (saved_input, output) = with_grad(false, || {
            let input = Fp8Matrix::new(&input, self.values)?;
            let output =
                self.scaled_mm(&input, &Fp8Matrix::new(weight, self.values)?, DType::BF16, [rows, out_features])?;
            Ok((weight.requires_grad().then_some(input), output))
        })?;

        // The weight is quantised again in backward, so that no second copy of the model is kept.
        let saved_weight = weight.detach()?;
        let needs_input_gradient = input.requires_grad();
        let mut attached = attach_backward(&[input, weight.clone()], &[output], move |grad_outputs| {
            let Some(Some(grad_output)) = grad_outputs.first() else { return Ok(vec![None, None]) };
            let grad_output = Fp8Matrix::new(grad_output, self.gradients)?;
            let grad_input = if needs_input_gradient {
                let weight = Fp8Matrix::new(&saved_weight, self.values)?.transposed()?;
                Some(self.scaled_mm(&grad_output, &weight, DType::BF16, [rows, in_features])?)
            } else {
                None
            };
            let grad_weight = match saved_input {
                Some(input) => Some(self.scaled_mm(
                    &grad_output.transposed()?,
                    &input.transposed()?,
                    DType::F32,
                    [out_features, in_features],
                )?),
                None => None,
            };
            Ok(vec![grad_input, grad_weight])
        })?;
        let mut output = attached.remove(0);
        if let Some(bias) = bias {
            output = output.add(&bias.to_dtype(DType::BF16)?)?;
        }
        if shape.len() == 1 {
            return Ok(output);
        }
        shape.push(out_features);
        output.reshape(&shape)
    }

    /// `left @ rightᵀ`, cut to `shape`.
    fn scaled_mm(self, left: &Fp8Matrix, right: &Fp8Matrix, dtype: DType, shape: [usize; 2]) -> Result<Tensor> {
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
    fn new(matrix: &Tensor, Fp8Format { dtype, largest }: Fp8Format) -> Result<Self> {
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

    fn transposed(&self) -> Result<Self> {
        Ok(Self { data: self.data.transpose(0, 1)?.contiguous()?, scale: self.scale.clone() })
    }

    fn dequantize(&self) -> Result<Tensor> {
        self.data.to_dtype(DType::F32)?.mul(&self.scale)
    }
}
