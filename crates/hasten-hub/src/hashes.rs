//! The hashes by which the Hub knows a file's contents.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use sha2::{Digest, Sha256};

use crate::names;

const BUFFER_BYTES: usize = 1 << 18;

/// The name of a large (LFS) file.
pub(crate) fn sha256(contents: &mut (impl Read + Seek)) -> io::Result<String> {
    contents.rewind()?;
    let mut hasher = Sha256::new();
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, contents), &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}

/// Whether `hash` is git's name for these contents. Its length tells the algorithm.
pub(crate) fn is_git_hash(hash: &str, contents: &mut (impl Read + Seek)) -> io::Result<bool> {
    let mut hasher = Context::new(if names::is_sha256(hash) { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY });
    hasher.update(format!("blob {}\0", contents.seek(SeekFrom::End(0))?).as_bytes());
    contents.rewind()?;
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, contents);
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    let digits: Vec<_> = hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(digits.concat().eq_ignore_ascii_case(hash))
}
