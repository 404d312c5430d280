//! Weight files: reading safetensors and PyTorch's own format. `write.rs` writes safetensors, and `shards.rs`
//! a model's files.

mod mapped;
pub(crate) mod shards;
mod stored;
mod torch_file;
pub(crate) mod write;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

use self::mapped::Pages;
use self::stored::StoredTensor;
use crate::{DType, Device, Quantization, Result, Tensor, refuse};

pub(crate) const DTYPES: [(Dtype, DType); 13] = [
    (Dtype::F32, DType::F32),
    (Dtype::BF16, DType::BF16),
    (Dtype::F16, DType::F16),
    (Dtype::F64, DType::F64),
    (Dtype::I64, DType::I64),
    (Dtype::I32, DType::I32),
    (Dtype::I8, DType::I8),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::BOOL),
    (Dtype::F8_E4M3, DType::F8_E4M3),
    (Dtype::F8_E5M2, DType::F8_E5M2),
    (Dtype::F8_E4M3FNUZ, DType::F8_E4M3_FNUZ),
    (Dtype::F8_E5M2FNUZ, DType::F8_E5M2_FNUZ),
];
const HEADER_LENGTH_BYTES: usize = size_of::<u64>();
const BYTES_PER_READ: usize = 8 << 20;

/// Stored weights, such as [`WeightFiles`].
pub trait WeightSource {
    /// The tensor of that name. One that is missing or has another shape is an error.
    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor>;

    /// As [`Self::load`], for a tensor that is only read, and may be the source's own memory. `reads_ahead` says that
    /// the whole tensor will soon be read.
    fn lend(&self, name: &str, shape: &[usize], _reads_ahead: bool) -> Result<Tensor> {
        self.load(name, shape)
    }

    /// The type that [`Self::load`] would give, if that is known without reading.
    fn stored_type(&self, _name: &str, _shape: &[usize]) -> Result<Option<DType>> {
        Ok(None)
    }

    /// Whether a frozen matrix is to be quantised, when its model is.
    #[doc(hidden)]
    fn may_quantize(&self, _name: &str, _kind: Quantization) -> bool {
        true
    }

    /// A matrix in the bytes that hasten keeps it in, if the source already has its codes and scales.
    #[doc(hidden)]
    fn load_quantized(&self, _name: &str, _kind: Quantization) -> Result<Option<Tensor>> {
        Ok(None)
    }
}

struct MappedFile {
    path: PathBuf,
    bytes: Arc<Mmap>,
}

impl MappedFile {
    fn pages(&self, span: Range<usize>) -> Pages {
        Pages { file: Arc::clone(&self.bytes), span }
    }
}

/// The tensors of one safetensors or `pytorch_model.bin` file, or of a model's shards.
pub struct WeightFiles {
    files: Vec<MappedFile>,
    tensors: BTreeMap<String, (usize, StoredTensor)>,
}

impl WeightFiles {
    /// Tells each file's format by its content, and checks its header. No tensor is read yet.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut opened = Self { files: Vec::new(), tensors: BTreeMap::new() };
        for path in paths {
            let path = path.as_ref();
            let bytes = map(path)?;
            let index = if torch_file::is_torch_file(&bytes) {
                torch_file::index(path, &bytes)?
            } else {
                safetensors_index(path, &bytes)?
            };
            for (name, stored) in index {
                if opened.tensors.insert(name.clone(), (opened.files.len(), stored)).is_some() {
                    refuse!("{} holds the tensor {name}, which another shard also holds", path.display());
                }
            }
            opened.files.push(MappedFile { path: path.to_owned(), bytes: Arc::new(bytes) });
        }
        Ok(opened)
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The shape of a tensor, if there is one of that name.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(_, info)| &info.shape[..])
    }

    /// Whether both tensors exist and are the same to the bit.
    pub fn are_equal(&self, first: &str, second: &str) -> bool {
        let Ok((one_file, one)) = self.find(first) else { return false };
        let Ok((other_file, other)) = self.find(second) else { return false };
        let are_tied = std::ptr::eq(one_file, other_file) && one == other;
        if are_tied {
            return true;
        }
        if one.dtype != other.dtype || one.shape != other.shape {
            return false;
        }
        if one.strides.is_some() || other.strides.is_some() {
            let _pages = [one_file.pages(one.span.clone()), other_file.pages(other.span.clone())];
            return one.bytes(&one_file.bytes) == other.bytes(&other_file.bytes);
        }
        read_chunks(&one.span)
            .zip(read_chunks(&other.span))
            .all(|(one, other)| one_file.pages(one).as_ref() == other_file.pages(other).as_ref())
    }

    /// The CRC-32 of a tensor's bytes, which tells one model from another.
    #[doc(hidden)]
    pub fn checksum(&self, name: &str) -> Result<u32> {
        let (file, info) = self.find(name)?;
        if info.strides.is_some() {
            let _pages = file.pages(info.span.clone());
            return Ok(crc32fast::hash(&info.bytes(&file.bytes)));
        }
        let mut hasher = crc32fast::Hasher::new();
        for span in read_chunks(&info.span) {
            hasher.update(file.pages(span).as_ref());
        }
        Ok(hasher.finalize())
    }

    /// A tensor as it is stored, on the host.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let (file, info) = self.find(name)?;
        let dtype = self.dtype(name)?;
        if info.strides.is_some() {
            let _pages = file.pages(info.span.clone());
            return Tensor::from_bytes(&info.bytes(&file.bytes), &info.shape, dtype, Device::CPU);
        }
        // Pages that were read would stay in this process's memory, until it held the whole file.
        let tensor = Tensor::empty(&info.shape, dtype, Device::CPU)?;
        for span in read_chunks(&info.span) {
            let start = span.start - info.span.start;
            let length = span.len();
            let bytes = tensor.reshape(&[tensor.numel()])?.reinterpret(DType::U8)?;
            bytes.narrow(0, start, length)?.copy_(&file.pages(span).into_tensor(&[length], DType::U8, false)?)?;
        }
        Ok(tensor)
    }

    /// A small tensor's bytes. It needs no PyTorch.
    #[doc(hidden)]
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (file, info) = self.find(name)?;
        let _pages = file.pages(info.span.clone());
        Ok(info.bytes(&file.bytes).into_owned())
    }

    /// The type that a tensor is stored in.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        let (MappedFile { path, .. }, info) = self.find(name)?;
        match DTYPES.iter().find(|(stored, _)| *stored == info.dtype) {
            Some((_, dtype)) => Ok(*dtype),
            None => refuse!("{name} in {} is stored as {}, which hasten cannot read", path.display(), info.dtype),
        }
    }

    fn find(&self, name: &str) -> Result<(&MappedFile, &StoredTensor)> {
        let Some((index, info)) = self.tensors.get(name) else {
            let place = match self.files.first() {
                Some(file) => file.path.display().to_string(),
                None => "no file".to_owned(),
            };
            let others = if self.files.len() > 1 { " and the other shards" } else { "" };
            refuse!(
                "the tensor {name} is missing from {place}{others}. Check that the config belongs to these weights."
            );
        };
        Ok((&self.files[*index], info))
    }
}

impl WeightSource for WeightFiles {
    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.stored_type(name, shape)?;
        self.get(name)
    }

    fn lend(&self, name: &str, shape: &[usize], reads_ahead: bool) -> Result<Tensor> {
        let (file, info) = self.find(name)?;
        let dtype = self.stored_type(name, shape)?;
        if let Some(dtype) = dtype
            && info.strides.is_none()
            && info.span.start.is_multiple_of(dtype.size())
            && !info.span.is_empty()
        {
            return file.pages(info.span.clone()).into_tensor(shape, dtype, reads_ahead);
        }
        self.get(name)
    }

    fn stored_type(&self, name: &str, shape: &[usize]) -> Result<Option<DType>> {
        let (file, info) = self.find(name)?;
        let path = file.path.display();
        if info.shape != shape {
            refuse!(
                "the tensor {name} in {path} has shape {:?}, but the model needs {shape:?}. Check that the config \
                 belongs to these weights.",
                info.shape
            );
        }
        if ![Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F64].contains(&info.dtype) {
            refuse!(
                "the tensor {name} in {path} is stored as {}, and no quantization_config says how to read that. Use \
                 weights that are not quantised, or the config that came with these.",
                info.dtype
            );
        }
        self.dtype(name).map(Some)
    }
}

fn read_chunks(span: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    span.clone().step_by(BYTES_PER_READ).map(|start| start..span.end.min(start + BYTES_PER_READ))
}

fn safetensors_index(path: &Path, file: &[u8]) -> Result<BTreeMap<String, StoredTensor>> {
    let (header_length, metadata) = match SafeTensors::read_metadata(file) {
        Ok(header) => header,
        Err(error) => {
            let remedy = if file.starts_with(b"version https://git-lfs") {
                "It is a Git LFS pointer: run `git lfs pull`."
            } else {
                "Download or save it again."
            };
            if path.extension().is_some_and(|extension| extension == "bin") {
                refuse!("{} is not a PyTorch file. {remedy}", path.display());
            }
            refuse!("{} is not a whole safetensors file ({error}). {remedy}", path.display())
        }
    };
    let data_start = HEADER_LENGTH_BYTES + header_length;
    let stored = |TensorInfo { dtype, shape, data_offsets: (start, end) }| StoredTensor {
        dtype,
        shape,
        span: data_start + start..data_start + end,
        strides: None,
    };
    Ok(metadata.tensors().into_iter().map(|(name, info)| (name, stored(info.clone()))).collect())
}

#[expect(unsafe_code, reason = "mapping a file is a system call with no safe form")]
fn map(path: &Path) -> Result<Mmap> {
    let file = fs_err::File::open(path)?;
    // SAFETY: weight files are replaced by renaming, here and in Hugging Face's tools, and never changed in place.
    unsafe { Mmap::map(file.file()) }.or_else(|error| refuse!("cannot map {}: {error}", path.display()))
}
