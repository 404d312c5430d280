//! The entries of a zip file. PyTorch compresses nothing, so each entry can be used where it lies.

use std::collections::HashMap;
use std::io::Cursor;
use std::ops::Range;

use zip::{CompressionMethod, ZipArchive};

use super::{MAX_TENSORS, Parsed};

pub(super) const ENTRY: &[u8] = b"PK\x03\x04";
/// What PyTorch writes after `torch.serialization.set_crc32_options(False)`.
const NO_CHECKSUM: u32 = 0;

/// Where each entry's bytes are, by its name within the archive's one folder. Every checksum is verified.
pub(super) fn entries(file: &[u8]) -> Parsed<HashMap<String, Range<usize>>> {
    let mut archive = ZipArchive::new(Cursor::new(file))
        .map_err(|error| format!("it ends too early, or its archive is damaged ({error})"))?;
    if archive.len() > 2 * MAX_TENSORS {
        return Err(format!("its archive has {} entries, which is too many", archive.len()).into());
    }
    let mut entries = HashMap::new();
    let mut total_size = 0;
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(|error| format!("its archive is damaged ({error})"))?;
        if entry.compression() != CompressionMethod::Stored {
            return Err("its archive is compressed, which torch.save never does".into());
        }
        let path = String::from_utf8_lossy(entry.name_raw());
        let name = path.split_once('/').map_or(&*path, |(_folder, name)| name);
        let start = entry.data_start().ok_or("its archive is damaged")? as usize;
        let range = start..start.saturating_add(entry.size() as usize);
        let bytes = file.get(range.clone()).ok_or("it ends too early")?;
        total_size += bytes.len();
        if total_size > file.len() {
            return Err("the entries of its archive overlap".into());
        }
        if entry.crc32() != NO_CHECKSUM && entry.crc32() != crc32fast::hash(bytes) {
            return Err(format!("its entry {name:?} does not match its checksum").into());
        }
        entries.insert(name.to_owned(), range);
    }
    Ok(entries)
}
