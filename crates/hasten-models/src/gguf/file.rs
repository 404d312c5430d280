//! The GGUF file format, version 3: typed keys, a table of tensors, and then their data. All of it is little-endian.
//!
//! <https://github.com/ggml-org/ggml/blob/master/docs/gguf.md>

use std::fmt;
use std::io::Write;

use half::f16;
use hasten::{DType, Result, Tensor, refuse};

const VERSION: u32 = 3;
const ALIGNMENT: usize = 32;
/// In Q8_0, this many weights of a row share a scale.
pub(super) const Q8_BLOCK: usize = 32;
/// Tensors are converted in pieces of this many elements, which is a whole number of blocks.
const CHUNK: usize = 1 << 20;

/// How a GGUF file stores a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GgufDType {
    /// 32-bit floats.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// Signed bytes, with a 16-bit scale for each 32.
    Q8_0,
}

impl GgufDType {
    /// The `ggml_type` of a tensor.
    fn tensor_code(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q8_0 => 8,
            Self::Bf16 => 30,
        }
    }

    /// The `general.file_type` of a file whose matrices are mostly of this type.
    pub(super) fn file_code(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q8_0 => 7,
            Self::Bf16 => 32,
        }
    }

    /// The largest magnitude that it holds.
    fn largest(self) -> f64 {
        match self {
            Self::F32 | Self::Bf16 => f32::MAX.into(),
            Self::F16 => f16::MAX.into(),
            Self::Q8_0 => 127.0 * f64::from(f16::MAX),
        }
    }
}

impl fmt::Display for GgufDType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8_0 => "q8_0",
        })
    }
}

/// What a key may hold.
pub(super) trait MetadataValue {
    const TYPE_CODE: u32;

    fn encode(&self, bytes: &mut Vec<u8>);
}

macro_rules! number_value {
    ($($type:ty = $code:literal),*) => {$(
        impl MetadataValue for $type {
            const TYPE_CODE: u32 = $code;

            fn encode(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}
number_value!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

impl MetadataValue for bool {
    const TYPE_CODE: u32 = 7;

    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl MetadataValue for str {
    const TYPE_CODE: u32 = 8;

    fn encode(&self, bytes: &mut Vec<u8>) {
        (self.len() as u64).encode(bytes);
        bytes.extend(self.as_bytes());
    }
}

impl MetadataValue for String {
    const TYPE_CODE: u32 = str::TYPE_CODE;

    fn encode(&self, bytes: &mut Vec<u8>) {
        self.as_str().encode(bytes);
    }
}

impl<T: MetadataValue> MetadataValue for Vec<T> {
    const TYPE_CODE: u32 = 9;

    fn encode(&self, bytes: &mut Vec<u8>) {
        T::TYPE_CODE.encode(bytes);
        (self.len() as u64).encode(bytes);
        for item in self {
            item.encode(bytes);
        }
    }
}

/// Keys with their encoded values, in order.
#[derive(Clone, Default)]
pub(super) struct Metadata(Vec<(String, Vec<u8>)>);

impl Metadata {
    pub(super) fn set<T: MetadataValue + ?Sized>(&mut self, key: &str, value: &T) {
        let mut bytes = Vec::new();
        T::TYPE_CODE.encode(&mut bytes);
        value.encode(&mut bytes);
        self.0.push((key.to_owned(), bytes));
    }

    /// llama.cpp reads every size as 32 bits.
    pub(super) fn set_size(&mut self, key: &str, size: usize) {
        self.set(key, &u32::try_from(size).unwrap_or(u32::MAX));
    }

    pub(super) fn set_float(&mut self, key: &str, value: f64) {
        self.set(key, &(value as f32));
    }

    /// Adds each of the other's keys as `section.key`.
    pub(super) fn add_section(&mut self, section: &str, other: &Self) {
        self.0.extend(other.0.iter().map(|(key, bytes)| (format!("{section}.{key}"), bytes.clone())));
    }
}

/// A row of the table of tensors.
pub(super) struct TensorInfo {
    pub(super) name: String,
    /// In PyTorch's order.
    pub(super) shape: Vec<usize>,
    pub(super) dtype: GgufDType,
}

impl TensorInfo {
    fn data_size(&self) -> usize {
        let numel: usize = self.shape.iter().product();
        match self.dtype {
            GgufDType::F32 => 4 * numel,
            GgufDType::F16 | GgufDType::Bf16 => 2 * numel,
            GgufDType::Q8_0 => numel / Q8_BLOCK * (2 + Q8_BLOCK),
        }
    }

    pub(super) fn padded_size(&self) -> u64 {
        self.data_size().next_multiple_of(ALIGNMENT) as u64
    }

    /// Writes the tensor's data in this row's type, and the padding after it.
    pub(super) fn write_data(&self, tensor: &Tensor, file: &mut dyn Write) -> Result<()> {
        let numel = tensor.numel();
        let elements = tensor.reshape(&[numel])?;
        for start in (0..numel).step_by(CHUNK) {
            let chunk = elements.narrow(0, start, CHUNK.min(numel - start))?.to_dtype(DType::F32)?;
            self.check_range(&chunk)?;
            file.write_all(&match self.dtype {
                GgufDType::F32 => chunk.to_bytes()?,
                GgufDType::F16 => chunk.to_dtype(DType::F16)?.to_bytes()?,
                GgufDType::Bf16 => chunk.to_dtype(DType::BF16)?.to_bytes()?,
                GgufDType::Q8_0 => quantize_q8_0(&chunk.to_vec()?),
            })?;
        }
        Ok(file.write_all(&vec![0; self.padded_size() as usize - self.data_size()])?)
    }

    fn check_range(&self, values: &Tensor) -> Result<()> {
        let Self { name, dtype, .. } = self;
        let largest = values.abs()?.max()?.item()?;
        if !largest.is_finite() {
            refuse!("{name} holds values that are not finite, as after a run that diverged. Export an earlier step.");
        }
        if largest > dtype.largest() {
            refuse!("{name} holds {largest}, which is too large for {dtype}. Export it as bf16 or f32.");
        }
        Ok(())
    }
}

/// Everything before the first tensor's data.
pub(super) fn header(metadata: &Metadata, tensors: &[TensorInfo]) -> Vec<u8> {
    let mut bytes = b"GGUF".to_vec();
    VERSION.encode(&mut bytes);
    (tensors.len() as u64).encode(&mut bytes);
    (metadata.0.len() as u64).encode(&mut bytes);
    for (key, value) in &metadata.0 {
        key.encode(&mut bytes);
        bytes.extend(value);
    }
    let mut offset = 0_u64;
    for tensor in tensors {
        tensor.name.encode(&mut bytes);
        (tensor.shape.len() as u32).encode(&mut bytes);
        // ggml lists the contiguous dimension first.
        for size in tensor.shape.iter().rev() {
            (*size as u64).encode(&mut bytes);
        }
        tensor.dtype.tensor_code().encode(&mut bytes);
        offset.encode(&mut bytes);
        offset += tensor.padded_size();
    }
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    bytes
}

/// Each block is its scale, and then its weights as multiples of that. The largest becomes ±127.
fn quantize_q8_0(values: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(values.len() / Q8_BLOCK * (2 + Q8_BLOCK));
    for block in values.chunks_exact(Q8_BLOCK) {
        let scale = block.iter().map(|value| value.abs()).fold(0.0, f32::max) / 127.0;
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        bytes.extend(f16::from_f32(scale).to_le_bytes());
        bytes.extend(block.iter().map(|value| (value * inverse).round() as i8 as u8));
    }
    bytes
}
