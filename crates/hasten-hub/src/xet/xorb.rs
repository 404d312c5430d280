//! The chunks of a xorb, each with a header and a compression of its own.

use std::io::Read;

use lz4_flex::frame::FrameDecoder;

use crate::response::transport_failure;
use crate::retry::Failure;

const VERSION: u8 = 0;
const UNCOMPRESSED: u8 = 0;
const LZ4: u8 = 1;
/// The bytes are first grouped by their place in four, which gathers the exponents of floats.
const GROUPED_LZ4: u8 = 2;

pub(super) fn read_chunk(xorb: &mut impl Read) -> Result<Vec<u8>, Failure> {
    let mut header = [0; 8];
    xorb.read_exact(&mut header).map_err(|error| transport_failure(error.into()))?;
    let three_bytes = |at: usize| u32::from_le_bytes([header[at], header[at + 1], header[at + 2], 0]) as usize;
    let mut stored = vec![0; three_bytes(1)];
    let length = three_bytes(5);
    xorb.read_exact(&mut stored).map_err(|error| transport_failure(error.into()))?;
    let chunk = match (header[0], header[4]) {
        (VERSION, UNCOMPRESSED) => stored,
        (VERSION, LZ4) => decompress(&stored, length)?,
        (VERSION, GROUPED_LZ4) => ungroup(&decompress(&stored, length)?),
        (version, scheme) => {
            return Err(Failure::Permanent(format!("a chunk has version {version} and compression {scheme}")));
        }
    };
    if length == 0 || chunk.len() != length {
        return Err(Failure::Permanent("a chunk has the wrong length".into()));
    }
    Ok(chunk)
}

fn decompress(stored: &[u8], length: usize) -> Result<Vec<u8>, Failure> {
    let mut chunk = Vec::with_capacity(length);
    match FrameDecoder::new(stored).take(length as u64 + 1).read_to_end(&mut chunk) {
        Ok(_) => Ok(chunk),
        Err(problem) => Err(Failure::Permanent(format!("a chunk is damaged: {problem}"))),
    }
}

fn ungroup(grouped: &[u8]) -> Vec<u8> {
    let mut chunk = vec![0; grouped.len()];
    let mut bytes = grouped.iter();
    for place in 0..4 {
        for (slot, byte) in chunk.iter_mut().skip(place).step_by(4).zip(&mut bytes) {
            *slot = *byte;
        }
    }
    chunk
}
