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
    let (entries, tensors) = in_order_of_names(tensors);
    write_tensors(file.as_ref(), &entries, &mut tensors.into_iter().map(Ok))
}

/// The bytes that [`save_tensors`] would write. They are a copy, which another thread can write while the tensors change.
pub(crate) fn serialize_tensors(tensors: impl IntoIterator<Item = (String, Tensor)>) -> Result<Vec<u8>> {
    let (entries, tensors) = in_order_of_names(tensors);
    let header = header(&entries)?;
    let data_bytes: usize = tensors.iter().map(|tensor| tensor.numel() * tensor.dtype().size()).sum();
    let mut contents = Vec::new();
    contents.try_reserve_exact(HEADER_LENGTH_BYTES + header.len() + data_bytes).map_err(std::io::Error::from)?;
    for_each_piece(&header, &mut tensors.into_iter().map(Ok), &mut |piece| contents.write_all(piece))?;
    Ok(contents)
}

/// Writes what [`serialize_tensors`] gave. The file appears whole or not at all.
pub(crate) fn write_serialized(file: &Path, contents: &[u8]) -> Result<()> {
    write_whole(file, |sink| Ok(contents.chunks(BYTES_PER_FLUSH as usize).try_for_each(sink)?))
}

pub(crate) fn in_order_of_names(tensors: impl IntoIterator<Item = (String, Tensor)>) -> (Vec<Entry>, Vec<Tensor>) {
    let by_name: BTreeMap<String, Tensor> = tensors.into_iter().collect();
    by_name
        .into_iter()
        .map(|(name, tensor)| (Entry { name, dtype: tensor.dtype(), shape: tensor.shape() }, tensor))
        .unzip()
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
    let header = header(entries)?;
    write_whole(file, |sink| for_each_piece(&header, tensors, sink))
}

/// Takes a file's bytes in order.
type Sink<'a> = dyn FnMut(&[u8]) -> std::io::Result<()> + Send + 'a;

fn for_each_piece(header: &[u8], tensors: &mut dyn Iterator<Item = Result<Tensor>>, sink: &mut Sink) -> Result<()> {
    sink(&(header.len() as u64).to_le_bytes())?;
    sink(header)?;
    for tensor in tensors {
        let flat = tensor?.detach()?.flatten(0, -1)?;
        for start in (0..flat.numel()).step_by(ELEMENTS_PER_WRITE) {
            let part = flat.narrow(0, start, ELEMENTS_PER_WRITE.min(flat.numel() - start))?;
            let part = part.to(Device::CPU, part.dtype())?.contiguous()?;
            with_memory([Some(&part)], [], |[bytes], []| sink(bytes))??;
        }
    }
    Ok(())
}

fn write_whole(file: &Path, contents: impl FnOnce(&mut Sink) -> Result<()>) -> Result<()> {
    write_and_rename(file, contents).map_err(|error| match error {
        Error::Io(error) => {
            std::io::Error::new(error.kind(), format!("cannot write {}: {error}", file.display())).into()
        }
        other => other,
    })
}

fn write_and_rename(file: &Path, contents: impl FnOnce(&mut Sink) -> Result<()>) -> Result<()> {
    let usual_permissions = std::fs::Permissions::from_mode(0o666);
    let folder = file.parent().unwrap_or(Path::new("."));
    let partial = tempfile::Builder::new().permissions(usual_permissions).tempfile_in(folder)?;
    let mut writer = BufWriter::new(partial.as_file());
    let mut unflushed = 0..0;
    contents(&mut |piece| {
        writer.write_all(piece)?;
        unflushed.end += piece.len() as u64;
        if unflushed.end - unflushed.start >= BYTES_PER_FLUSH {
            start_flushing(partial.as_file(), &unflushed);
            unflushed.start = unflushed.end;
        }
        Ok(())
    })?;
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
