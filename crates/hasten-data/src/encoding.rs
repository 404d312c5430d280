//! From bytes in any usual encoding to UTF-8 with LF line ends.
//!
//! Bytes that fit no encoding stay invalid, so that readers report the row that holds them.

use std::io::{self, Cursor, Read};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::bad_data;
use crate::input::{BLOCK, Input, UTF8_MARK};
use crate::row::LONGEST_RECORD;
use crate::source::Source;

const INVALID: u8 = 0xff;
/// On fewer non-ASCII bytes the detector takes Western text for other scripts.
const ENOUGH_TO_GUESS: usize = 32;

pub(crate) fn decode(mut bytes: Input, source: &Source) -> io::Result<Input> {
    let head = bytes.peek(BLOCK)?;
    let mut encoding = match head {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return Err(bad_data("is UTF-32. Save it as UTF-8.")),
        _ => Encoding::for_bom(head).map(|(encoding, _)| encoding),
    };
    if let (None, Some(utf16)) = (encoding, unmarked_utf16(head)) {
        source.notice(format!("has no byte-order mark, and is read as {}.", utf16.name()));
        encoding = Some(utf16);
    }
    if encoding == Some(UTF_8) {
        bytes.take_bytes(UTF8_MARK.len());
    } else if encoding.is_some() {
        bytes = Input::new(DecodeReaderBytesBuilder::new().encoding(encoding).strip_bom(true).build(bytes));
        encoding = Some(UTF_8);
    }
    Ok(Input::new(Decoder {
        bytes,
        encoding,
        after_cr: false,
        blanks_ahead: 0,
        ready: Cursor::default(),
        source: source.clone(),
    }))
}

/// Spaces, separators and line ends leave zeros in one half of each pair of bytes.
fn unmarked_utf16(head: &[u8]) -> Option<&'static Encoding> {
    let zeros = |half: usize| head.chunks_exact(2).filter(|pair| pair[half] == 0).count();
    let has_line_end = |half: usize| head.chunks_exact(2).any(|pair| pair[half] == 0 && pair[1 - half] == b'\n');
    let enough = |half: usize| 2 + head.len() / if has_line_end(half) { 64 } else { 4 };
    let evident = |half: usize| zeros(half) > enough(half) && zeros(half) > 8 * zeros(1 - half);
    [UTF_16BE, UTF_16LE].into_iter().enumerate().find(|&(half, _)| evident(half)).map(|(_, encoding)| encoding)
}

struct Decoder {
    bytes: Input,
    /// Unknown for as long as the file is ASCII.
    encoding: Option<&'static Encoding>,
    after_cr: bool,
    /// What is left of a run of white space that has been measured.
    blanks_ahead: usize,
    ready: Cursor<Vec<u8>>,
    source: Source,
}

impl Decoder {
    /// A small gzip file can hold gigabytes of white space, in which no limit on records would ever apply.
    fn refuse_endless_blanks(&mut self) -> io::Result<()> {
        let leading_blanks = |bytes: &[u8]| bytes.len() - bytes.trim_ascii_start().len();
        if self.blanks_ahead == 0 && leading_blanks(self.bytes.peek(BLOCK)?) >= BLOCK {
            self.blanks_ahead = leading_blanks(self.bytes.peek(LONGEST_RECORD + 1)?);
        }
        if self.blanks_ahead > LONGEST_RECORD {
            return Err(bad_data(format!(
                "has more than {} MiB of white space in a row. Check that it is the right file, or remove the blanks.",
                LONGEST_RECORD >> 20
            )));
        }
        Ok(())
    }

    fn next_block(&mut self) -> io::Result<Vec<u8>> {
        self.refuse_endless_blanks()?;
        if self.encoding.is_none() && !whole_characters(self.bytes.peek(BLOCK)?, BLOCK).is_ascii() {
            let encoding = guess(whole_characters(self.bytes.peek(4 * BLOCK)?, 4 * BLOCK));
            if encoding != UTF_8 {
                let name = encoding.name().replace("windows", "Windows");
                self.source.notice(format!("is read as {name}. If letters come out wrong, save it as UTF-8."));
            }
            self.encoding = Some(encoding);
        }
        let length = whole_characters(self.bytes.peek(BLOCK)?, BLOCK).len();
        self.blanks_ahead = self.blanks_ahead.saturating_sub(length);
        let block = self.bytes.take_bytes(length);
        let mut text = match self.encoding {
            Some(encoding) if encoding != UTF_8 => from_legacy(block, encoding),
            _ => block.to_vec(),
        };
        if self.after_cr || text.contains(&b'\r') {
            text.retain_mut(|byte| {
                let ends_crlf = std::mem::replace(&mut self.after_cr, *byte == b'\r') && *byte == b'\n';
                if *byte == b'\r' {
                    *byte = b'\n';
                }
                !ends_crlf
            });
        }
        Ok(text)
    }
}

impl Read for Decoder {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        while self.ready.position() == self.ready.get_ref().len() as u64 && !self.bytes.peek(1)?.is_empty() {
            self.ready = Cursor::new(self.next_block()?);
        }
        self.ready.read(target)
    }
}

/// At most `limit` bytes, cut after a space or a sign, which is never part of a longer character.
fn whole_characters(bytes: &[u8], limit: usize) -> &[u8] {
    let Some(bytes) = bytes.get(..limit) else { return bytes };
    bytes.iter().rposition(|&byte| byte < b'0').map_or(bytes, |last| &bytes[..=last])
}

fn runs(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.chunk_by(|left, right| left.is_ascii() == right.is_ascii())
}

fn is_utf8_beyond_ascii(run: &[u8]) -> bool {
    // In Windows-1252 the French `é »`, with its no-break space, is valid UTF-8 by chance.
    !run.is_ascii() && run != b"\xe9\xa0\xbb" && std::str::from_utf8(run).is_ok()
}

fn guess(sample: &[u8]) -> &'static Encoding {
    // The sample may end within a character.
    let is_cut = |error: std::str::Utf8Error| error.error_len().is_none() && sample.len() > BLOCK;
    if std::str::from_utf8(sample).err().is_none_or(is_cut) {
        return UTF_8;
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(sample, false);
    let enough = sample.iter().filter(|byte| !byte.is_ascii()).count() >= ENOUGH_TO_GUESS;
    let legacy = if enough { detector.guess(None, Utf8Detection::Deny) } else { WINDOWS_1252 };
    let valid = runs(sample).filter(|run| is_utf8_beyond_ascii(run)).count();
    // In the encodings of East Asia a few runs are valid UTF-8 by chance.
    let by_chance = if legacy.is_single_byte() { 0 } else { runs(sample).count() / 20 };
    if valid > by_chance { UTF_8 } else { legacy }
}

fn from_legacy(block: &[u8], encoding: &'static Encoding) -> Vec<u8> {
    let pieces = if encoding.is_single_byte() {
        runs(block).collect::<Vec<_>>()
    } else {
        block.split_inclusive(|&byte| byte == b'\n').collect()
    };
    let mut text = Vec::with_capacity(block.len());
    for piece in pieces {
        let (decoded, malformed) = encoding.decode_without_bom_handling(piece);
        if malformed || is_utf8_beyond_ascii(piece) {
            text.push(INVALID);
        }
        text.extend(decoded.as_bytes());
    }
    text
}
