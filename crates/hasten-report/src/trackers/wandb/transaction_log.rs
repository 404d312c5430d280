//! The framing of a `.wandb` file, which is [LevelDB's log format] after a header of W&B's own.
//!
//! The file is a row of blocks. A record is cut into chunks so that none crosses a block's end.
//!
//! [LevelDB's log format]: https://github.com/google/leveldb/blob/main/doc/log_format.md

use std::io::{self, Read, Write};
use std::path::Path;

/// `:W&B`, a magic number and the version. It counts as part of the first block.
const FILE_HEADER: &[u8] = b":W&B\xe1\xbe\x00";
const BLOCK_BYTES: usize = 32 * 1024;
/// A checksum, a length and the chunk's type.
const CHUNK_HEADER_BYTES: usize = 7;

const FULL: u8 = 1;
const FIRST: u8 = 2;
const MIDDLE: u8 = 3;
const LAST: u8 = 4;

pub(super) struct Writer {
    file: fs_err::File,
    length: usize,
}

impl Writer {
    /// Replaces any file at `path`, and leaves whoever has that open their own.
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let temporary = path.with_added_extension("new");
        let mut file = fs_err::File::create(&temporary)?;
        file.write_all(FILE_HEADER)?;
        fs_err::rename(temporary, path)?;
        Ok(Self { file, length: FILE_HEADER.len() })
    }

    /// One write, so that a kill leaves whole records.
    pub(super) fn append(&mut self, record: &[u8]) -> io::Result<()> {
        let mut bytes = Vec::new();
        let mut rest = record;
        let mut is_first = true;
        while is_first || !rest.is_empty() {
            let room = BLOCK_BYTES - (self.length + bytes.len()) % BLOCK_BYTES;
            if room < CHUNK_HEADER_BYTES {
                bytes.resize(bytes.len() + room, 0);
                continue;
            }
            let (payload, later) = rest.split_at(rest.len().min(room - CHUNK_HEADER_BYTES));
            let chunk_type = match (is_first, later.is_empty()) {
                (true, true) => FULL,
                (true, false) => FIRST,
                (false, false) => MIDDLE,
                (false, true) => LAST,
            };
            let checked = [&[chunk_type], payload].concat();
            bytes.extend(crc32fast::hash(&checked).to_le_bytes());
            bytes.extend((payload.len() as u16).to_le_bytes());
            bytes.extend(checked);
            rest = later;
            is_first = false;
        }
        self.length += bytes.len();
        self.file.write_all(&bytes)
    }
}

/// Calls `visit` with each whole record.
pub(super) fn read(path: &Path, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    let mut file = fs_err::File::open(path)?;
    let mut record = Vec::new();
    let mut skipped = FILE_HEADER.len();
    loop {
        let mut block = Vec::new();
        if Read::by_ref(&mut file).take(BLOCK_BYTES as u64).read_to_end(&mut block)? == 0 {
            return Ok(());
        }
        let mut rest = block.get(skipped..).unwrap_or_default();
        skipped = 0;
        while let Some((&[.., low, high, chunk_type], after_header)) = rest.split_first_chunk::<CHUNK_HEADER_BYTES>()
            && let Some((payload, later)) = after_header.split_at_checked(u16::from_le_bytes([low, high]).into())
        {
            record.extend_from_slice(payload);
            if matches!(chunk_type, FULL | LAST) {
                visit(&std::mem::take(&mut record));
            }
            rest = later;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_back_whole_wherever_a_block_ends() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.wandb");
        for room_left in 0..=CHUNK_HEADER_BYTES + 1 {
            let first = BLOCK_BYTES - FILE_HEADER.len() - CHUNK_HEADER_BYTES - room_left;
            let records = [vec![1; first], vec![2; 3 * BLOCK_BYTES], vec![3; 5]];
            let mut writer = Writer::create(&path).unwrap();
            for record in &records {
                writer.append(record).unwrap();
            }
            let mut found = Vec::new();
            read(&path, |record| found.push(record.to_vec())).unwrap();
            assert!(found == records, "with {room_left} bytes left");
        }
    }
}
