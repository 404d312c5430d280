//! Reading safetensors and PyTorch files, and writing safetensors.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, UncheckedAdvice};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use super::stored::Stored;
use super::torch_file;
use crate::{DType, Device, Error, Result, Tensor, WeightSource, refuse};

const DTYPES: [(Dtype, DType); 8] = [
    (Dtype::F32, DType::F32),
    (Dtype::BF16, DType::BF16),
    (Dtype::F16, DType::F16),
    (Dtype::F64, DType::F64),
    (Dtype::I64, DType::I64),
    (Dtype::I32, DType::I32),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::BOOL),
];
const HEADER_LENGTH_BYTES: usize = size_of::<u64>();
const ELEMENTS_PER_WRITE: usize = 4 << 20;

struct File {
    path: PathBuf,
    bytes: Mmap,
}

/// The tensors of one safetensors or `pytorch_model.bin` file, or of a model's shards.
pub struct WeightFiles {
    files: Vec<File>,
    tensors: BTreeMap<String, (usize, Stored)>,
}

impl WeightFiles {
    /// Tells each file's format by its content, and checks its header. No tensor is read yet.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut opened = Self { files: Vec::new(), tensors: BTreeMap::new() };
        for path in paths {
            let path = path.as_ref();
            let bytes = map(path)?;
            let index = if torch_file::is_one(&bytes) { torch_file::index } else { safetensors_index };
            for (name, stored) in index(path, &bytes)? {
                if opened.tensors.insert(name.clone(), (opened.files.len(), stored)).is_some() {
                    refuse!("{} holds the tensor {name}, which another shard also holds", path.display());
                }
            }
            opened.files.push(File { path: path.to_owned(), bytes });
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
        let (Ok((one_file, one)), Ok((other_file, other))) = (self.find(first), self.find(second)) else {
            return false;
        };
        let are_tied = std::ptr::eq(one_file, other_file) && one == other;
        let are_alike = (one.dtype, &one.shape) == (other.dtype, &other.shape);
        let are_equal = are_tied || are_alike && one.bytes(&one_file.bytes) == other.bytes(&other_file.bytes);
        self.release(first);
        self.release(second);
        are_equal
    }

    /// The CRC-32 of a tensor's bytes, which tells one model from another.
    #[doc(hidden)]
    pub fn checksum(&self, name: &str) -> Result<u32> {
        let (file, info) = self.find(name)?;
        let checksum = crc32fast::hash(&info.bytes(&file.bytes));
        self.release(name);
        Ok(checksum)
    }

    /// A tensor as it is stored, on the host.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let (File { path, bytes }, info) = self.find(name)?;
        let Some((_, dtype)) = DTYPES.iter().find(|(stored, _)| *stored == info.dtype) else {
            refuse!("{name} in {} is stored as {}, which hasten cannot read", path.display(), info.dtype);
        };
        let tensor = Tensor::from_bytes(&info.bytes(bytes), &info.shape, *dtype, Device::CPU);
        self.release(name);
        tensor
    }

    /// Pages that were read would stay in this process's memory, until it held the whole file.
    #[expect(unsafe_code, reason = "dropping mapped pages is a system call with no safe form")]
    fn release(&self, name: &str) {
        let Some((index, info)) = self.tensors.get(name) else { return };
        let (file, span) = (&self.files[*index], &info.span);
        // SAFETY: the mapping is of a file and is never written, so a page that is dropped reads the same again.
        let _ = unsafe { file.bytes.unchecked_advise_range(UncheckedAdvice::DontNeed, span.start, span.len()) };
    }

    fn find(&self, name: &str) -> Result<(&File, &Stored)> {
        let Some((index, info)) = self.tensors.get(name) else {
            let place = self.files.first().map_or_else(|| "no file".into(), |file| file.path.display().to_string());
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
            refuse!("the tensor {name} in {path} is stored as {}. Use weights that are not quantised.", info.dtype);
        }
        self.get(name)
    }
}

fn safetensors_index(path: &Path, file: &[u8]) -> Result<BTreeMap<String, Stored>> {
    let (header_length, metadata) = SafeTensors::read_metadata(file).or_else(|error| {
        let remedy = if file.starts_with(b"version https://git-lfs") {
            "It is a Git LFS pointer: run `git lfs pull`."
        } else {
            "Download or save it again."
        };
        if path.extension().is_some_and(|extension| extension == "bin") {
            refuse!("{} is not a PyTorch file. {remedy}", path.display());
        }
        refuse!("{} is not a whole safetensors file ({error}). {remedy}", path.display())
    })?;
    let data = HEADER_LENGTH_BYTES + header_length;
    let stored = |TensorInfo { dtype, shape, data_offsets: (start, end) }| Stored {
        dtype,
        shape,
        span: data + start..data + end,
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

/// Writes a safetensors file, one tensor at a time. It appears whole or not at all.
pub fn save_tensors(file: impl AsRef<Path>, tensors: impl IntoIterator<Item = (String, Tensor)>) -> Result<()> {
    let tensors: BTreeMap<String, Tensor> = tensors.into_iter().collect();
    let entry =
        |(name, tensor): (&String, &Tensor)| Entry { name: name.clone(), dtype: tensor.dtype(), shape: tensor.shape() };
    write_tensors(file.as_ref(), &tensors.iter().map(entry).collect::<Vec<_>>(), &mut tensors.values().cloned().map(Ok))
}

/// What a file's header says of a tensor.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its name.
    pub name: String,
    /// Its type.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
}

/// As [`save_tensors`], for tensors that are made one at a time, in the order of their entries.
pub fn write_tensors(file: &Path, entries: &[Entry], tensors: &mut dyn Iterator<Item = Result<Tensor>>) -> Result<()> {
    write_file(file, entries, tensors).map_err(|error| match error {
        Error::Io(error) => {
            std::io::Error::new(error.kind(), format!("cannot write {}: {error}", file.display())).into()
        }
        other => other,
    })
}

fn write_file(file: &Path, entries: &[Entry], tensors: &mut dyn Iterator<Item = Result<Tensor>>) -> Result<()> {
    let header = header(entries)?;
    let usual_permissions = std::fs::Permissions::from_mode(0o666);
    let folder = file.parent().unwrap_or(Path::new("."));
    let partial = tempfile::Builder::new().permissions(usual_permissions).tempfile_in(folder)?;
    let mut writer = BufWriter::new(partial.as_file());
    writer.write_all(&(header.len() as u64).to_le_bytes())?;
    writer.write_all(&header)?;
    for tensor in tensors {
        let flat = tensor?.detach()?.flatten(0, -1)?;
        for start in (0..flat.numel()).step_by(ELEMENTS_PER_WRITE) {
            writer.write_all(&flat.narrow(0, start, ELEMENTS_PER_WRITE.min(flat.numel() - start))?.to_bytes()?)?;
        }
    }
    writer.into_inner().map_err(std::io::IntoInnerError::into_error)?.sync_all()?;
    partial.persist(file).map_err(|failure| failure.error)?;
    Ok(())
}

fn header(tensors: &[Entry]) -> Result<Vec<u8>> {
    let mut entries = Vec::new();
    let mut start = 0;
    for Entry { name, dtype, shape } in tensors {
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, known)| known == dtype) else {
            refuse!("cannot save {name}, whose type is {dtype:?}");
        };
        let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        entries.push((name.clone(), TensorInfo { dtype, shape: shape.clone(), data_offsets: (start, end) }));
        start = end;
    }
    // transformers checks this mark.
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let metadata = Metadata::new(Some(format), entries).map_err(|error| Error::Other(error.into()))?;
    let mut header = serde_json::to_vec(&metadata).map_err(std::io::Error::from)?;
    header.resize(header.len().next_multiple_of(HEADER_LENGTH_BYTES), b' ');
    Ok(header)
}
