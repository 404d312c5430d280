//! Writing safetensors files, one tensor at a time.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use hasten_torch::internal::with_memory;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{DTYPES, HEADER_LENGTH_BYTES};
use crate::{DType, Device, Error, Result, Tensor, refuse};

const ELEMENTS_PER_WRITE: usize = 4 << 20;
const BYTES_PER_FLUSH: u64 = 8 << 20;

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
    /// The tensor's name.
    pub name: String,
    /// The tensor's type.
    pub dtype: DType,
    /// The tensor's shape.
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
    let mut unflushed = 0..(HEADER_LENGTH_BYTES + header.len()) as u64;
    for tensor in tensors {
        let flat = tensor?.detach()?.flatten(0, -1)?;
        for start in (0..flat.numel()).step_by(ELEMENTS_PER_WRITE) {
            let part = flat.narrow(0, start, ELEMENTS_PER_WRITE.min(flat.numel() - start))?;
            let part = part.to(Device::CPU, part.dtype())?.contiguous()?;
            with_memory([Some(&part)], [], |[bytes], []| writer.write_all(bytes))??;
            unflushed.end += (part.numel() * part.dtype().size()) as u64;
            if unflushed.end - unflushed.start >= BYTES_PER_FLUSH {
                start_flushing(partial.as_file(), &unflushed);
                unflushed.start = unflushed.end;
            }
        }
    }
    writer.into_inner().map_err(std::io::IntoInnerError::into_error)?.sync_all()?;
    partial.persist(file).map_err(|failure| failure.error)?;
    Ok(())
}

/// Starts writeback, so that the disk works while the rest is written and the final sync is short. Pages that the disk
/// has yet to write stay cached.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn start_flushing(file: &std::fs::File, span: &Range<u64>) {
    #[cfg(target_os = "linux")]
    let _ =
        rustix::fs::fadvise(file, span.start, (span.end - span.start).try_into().ok(), rustix::fs::Advice::DontNeed);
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
