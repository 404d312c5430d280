//! Checkpoints that are stored quantised, shown as if they were plain.
//!
//! Such a checkpoint has several tensors for one weight, such as codes and their scales. Here each group is one tensor,
//! under the weight's usual name and shape, and is dequantised when it is loaded.

mod bitsandbytes;
mod config;
mod fp8;
mod mxfp4;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use hasten::{DType, Error, Quantization, Result, Tensor, WeightFiles, WeightSource, refuse};
use hasten_hub::ModelFiles;

pub(crate) use self::config::{StoredQuantization, remove_quantization_config};
use crate::pretrained::read_json;
use crate::saved::CONFIG_FILE;

/// The stored tensors that stand for one weight. Their shapes and types have been checked against each other.
trait QuantizedTensor {
    /// The shape of the dequantised weight.
    fn shape(&self) -> &[usize];

    /// The names of the stored tensors.
    fn parts(&self) -> Vec<&str>;

    /// The smallest type that holds the dequantised weight without rounding.
    fn dtype(&self) -> DType {
        DType::F32
    }

    fn dequantize(&self, files: &WeightFiles) -> Result<Tensor>;

    /// Whether hasten's NF4 storage can hold the stored codes and scales.
    fn fits_nf4(&self) -> bool {
        false
    }

    /// The weight in hasten's NF4 storage, if it fits there.
    fn to_nf4(&self, _files: &WeightFiles) -> Result<Option<Tensor>> {
        Ok(None)
    }
}

/// Each quantised weight, by its plain name.
type QuantizedTensors = BTreeMap<String, Box<dyn QuantizedTensor>>;

/// [`WeightFiles`], with each quantised weight as one tensor.
pub(crate) struct LogicalFiles {
    files: WeightFiles,
    format: Option<StoredQuantization>,
    quantized: QuantizedTensors,
    names: BTreeSet<String>,
}

impl LogicalFiles {
    /// Files that hold nothing quantised, such as an adapter's.
    pub(crate) fn plain(files: WeightFiles) -> Self {
        let names = files.names().map(str::to_owned).collect();
        Self { files, format: None, quantized: BTreeMap::new(), names }
    }

    /// Opens a model's weight files, in the format that its config states. No weight is read yet.
    ///
    /// `fan_in_fan_out` says that the model's linear layers store `[in_features, out_features]`.
    pub(crate) fn open(
        model: &ModelFiles,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        fan_in_fan_out: bool,
    ) -> Result<Self> {
        let files = WeightFiles::open(paths)?;
        let config = read_json(model, CONFIG_FILE)?.unwrap_or_default();
        let Some(format) = StoredQuantization::of(&config)? else { return Ok(Self::plain(files)) };
        let quantized = match &format {
            StoredQuantization::Nf4 | StoredQuantization::Fp4 => bitsandbytes::find(&files, fan_in_fan_out)?,
            StoredQuantization::Fp8 { block_sizes } => fp8::find(&files, block_sizes)?,
            StoredQuantization::Mxfp4 => mxfp4::find(&files)?,
        };
        if quantized.is_empty() {
            return Err(config.error(format_args!(
                "quantization_config says that the weights are stored in {format}, but no tensor is. If they were saved \
                 dequantised, remove that key."
            )));
        }

        let mut names: BTreeSet<String> = files.names().map(str::to_owned).collect();
        for (name, tensor) in &quantized {
            for part in tensor.parts() {
                names.remove(part);
            }
            if !names.insert(name.clone()) {
                return Err(damaged(name, "the files also hold it unquantised"));
            }
        }
        if matches!(format, StoredQuantization::Fp8 { .. }) {
            names.retain(|name| !fp8::is_activation_scale(name));
        }
        Ok(Self { files, format: Some(format), quantized, names })
    }

    /// The tensors' names, sorted.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        match self.quantized.get(name) {
            Some(tensor) => Some(tensor.shape()),
            None => self.files.shape(name),
        }
    }

    /// The type that [`Self::get`] gives.
    pub(crate) fn dtype(&self, name: &str) -> Result<DType> {
        match self.quantized.get(name) {
            Some(tensor) => Ok(tensor.dtype()),
            None => self.files.dtype(name),
        }
    }

    /// A tensor of any shape and type.
    pub(crate) fn get(&self, name: &str) -> Result<Tensor> {
        match self.quantized.get(name) {
            Some(tensor) => tensor.dequantize(&self.files)?.to_dtype(tensor.dtype()),
            None => self.files.get(name),
        }
    }

    /// Whether both tensors exist and are stored alike, to the bit.
    pub(crate) fn are_equal(&self, first: &str, second: &str) -> bool {
        let first_parts = self.parts(first);
        let second_parts = self.parts(second);
        first_parts.len() == second_parts.len()
            && first_parts.iter().zip(second_parts).all(|(first, second)| self.files.are_equal(first, second))
    }

    /// A digest of what is stored for a tensor. Checkpoints' fingerprints are made of it, so it must never change.
    pub(crate) fn checksum(&self, name: &str) -> Result<u32> {
        let mut checksum = 0_u32;
        for part in self.parts(name) {
            checksum = checksum.rotate_left(1) ^ self.files.checksum(part)?;
        }
        Ok(checksum)
    }

    fn parts<'a>(&'a self, name: &'a str) -> Vec<&'a str> {
        match self.quantized.get(name) {
            Some(tensor) => tensor.parts(),
            None => vec![name],
        }
    }

    /// `None` if the tensor is stored plain.
    fn find_quantized(&self, name: &str, shape: &[usize]) -> Result<Option<&dyn QuantizedTensor>> {
        let Some(tensor) = self.quantized.get(name) else { return Ok(None) };
        if tensor.shape() != shape {
            refuse!(
                "the quantised tensor {name} stands for shape {:?}, but the model needs {shape:?}. Check that the \
                 config belongs to these weights.",
                tensor.shape()
            );
        }
        Ok(Some(&**tensor))
    }
}

impl WeightSource for LogicalFiles {
    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        match self.find_quantized(name, shape)? {
            Some(tensor) => tensor.dequantize(&self.files),
            None => self.files.load(name, shape),
        }
    }

    fn lend(&self, name: &str, shape: &[usize], reads_ahead: bool) -> Result<Tensor> {
        match self.find_quantized(name, shape)? {
            Some(tensor) => tensor.dequantize(&self.files),
            None => self.files.lend(name, shape, reads_ahead),
        }
    }

    fn stored_type(&self, name: &str, shape: &[usize]) -> Result<Option<DType>> {
        match self.find_quantized(name, shape)? {
            Some(tensor) => Ok(Some(tensor.dtype())),
            None => self.files.stored_type(name, shape),
        }
    }

    /// A checkpoint in NF4 is not rounded again. So the layers that its makers left out stay as they are.
    fn may_quantize(&self, name: &str, kind: Quantization) -> bool {
        if kind != Quantization::Nf4 || self.format != Some(StoredQuantization::Nf4) {
            return true;
        }
        self.quantized.get(name).is_some_and(|tensor| tensor.fits_nf4())
    }

    fn load_quantized(&self, name: &str, kind: Quantization) -> Result<Option<Tensor>> {
        match self.quantized.get(name) {
            Some(tensor) if kind == Quantization::Nf4 => tensor.to_nf4(&self.files),
            _ => Ok(None),
        }
    }
}

fn damaged(name: &str, problem: impl Display) -> Error {
    Error::refused(format!(
        "the quantised tensor {name} cannot be read: {problem}. Download or quantise the model again, and check that \
         its config belongs to these weights."
    ))
}

/// Checks that `part` of the weight `name` is there, with one of these types, and gives its shape.
fn part_shape<'a>(files: &'a WeightFiles, name: &str, part: &str, dtypes: &[DType]) -> Result<&'a [usize]> {
    let Some(shape) = files.shape(part) else { return Err(damaged(name, format_args!("{part} is missing"))) };
    let dtype = files.dtype(part)?;
    if !dtypes.contains(&dtype) {
        return Err(damaged(name, format_args!("{part} is of type {dtype:?}, and must be one of {dtypes:?}")));
    }
    Ok(shape)
}

/// A scale that is not finite would show only later, as a loss that is not.
fn check_scales_are_finite(name: &str, scales: &Tensor) -> Result<()> {
    if scales.numel() > 0 && !scales.abs()?.max()?.item()?.is_finite() {
        return Err(damaged(name, "one of its scales is not a finite number"));
    }
    Ok(())
}
