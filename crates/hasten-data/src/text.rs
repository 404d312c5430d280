//! From bytes to valid UTF-8 with LF line ends. The encoding is never guessed.

use std::fmt::{self, Display};
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::str::FromStr;

use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::{ErrorKind, Result};
use crate::row::LONGEST_RECORD;

pub(crate) const BLOCK: usize = 64 << 10;

pub(crate) type Stream = Box<dyn BufRead + Send>;

/// A text encoding, parsed from a [WHATWG label](https://encoding.spec.whatwg.org/#names-and-labels) such as
/// `windows-1252`. The default is UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding(&'static encoding_rs::Encoding);

/// A name that is no [`Encoding`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("no encoding has this name. Usual names are utf-8, windows-1252, utf-16le, shift_jis, gbk and euc-kr")]
pub struct UnknownEncoding;

impl Default for Encoding {
    fn default() -> Self {
        Self(UTF_8)
    }
}

impl FromStr for Encoding {
    type Err = UnknownEncoding;

    fn from_str(name: &str) -> Result<Self, UnknownEncoding> {
        // Python also writes `utf-8-sig`, `euc_kr` and `latin-1`.
        let name = name.trim_end_matches("-sig");
        let labels = [name.to_owned(), name.replace('_', "-"), name.replace(['_', '-'], "")];
        let found = labels.iter().find_map(|label| encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()));
        found.map(Self).ok_or(UnknownEncoding)
    }
}

impl Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0.name())
    }
}

/// The first `count` bytes or fewer, and the stream with those bytes still in it.
pub(crate) fn peek(mut stream: Stream, count: usize) -> Result<(Vec<u8>, Stream)> {
    let mut head = Vec::new();
    stream.by_ref().take(count as u64).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

/// A byte-order mark outranks the `named` encoding.
pub(crate) fn decode(bytes: Stream, named: Encoding) -> Result<Stream> {
    let (mark, bytes) = peek(bytes, 3)?;
    let encoding = encoding_rs::Encoding::for_bom(&mark).map_or(named.0, |(marked, _)| marked);
    // UTF-8 is passed through, so that a bad byte stays one and does not become U+FFFD.
    let transcoded = if encoding == UTF_8 { None } else { Some(encoding) };
    let decoder = DecodeReaderBytesBuilder::new().encoding(transcoded).utf8_passthru(true).strip_bom(true).build(bytes);
    Ok(Box::new(BufReader::new(CheckedText {
        decoder,
        encoding: Encoding(encoding),
        unchecked: Vec::new(),
        ready: Cursor::default(),
        line: 1,
        last_byte: b'\n',
    })))
}

/// Fails at the first byte that is not text, and names its line.
struct CheckedText<R> {
    decoder: R,
    encoding: Encoding,
    /// The start of a character that the last block cut in two.
    unchecked: Vec<u8>,
    ready: Cursor<String>,
    /// The line on which the next block starts.
    line: usize,
    last_byte: u8,
}

impl<R: Read> CheckedText<R> {
    /// `None` at the end of the text.
    fn next_block(&mut self) -> Result<Option<String>> {
        let mut bytes = std::mem::take(&mut self.unchecked);
        let is_last = self.decoder.by_ref().take(BLOCK as u64).read_to_end(&mut bytes)? < BLOCK;
        let Some(chunk) = bytes.utf8_chunks().next() else { return Ok(None) };
        let after = &bytes[chunk.valid().len()..];
        let block = self.with_unix_line_ends(chunk.valid());

        let encoding = self.encoding;
        let line_at = |offset: usize| self.line + block[..offset].matches('\n').count();
        if let Some(offset) = block.find('\0') {
            return Err(ErrorKind::NulByte { line: line_at(offset), encoding });
        }
        // The decoder writes U+FFFD for invalid bytes, and has no other way to report them.
        if encoding.0 != UTF_8
            && let Some(offset) = block.find(char::REPLACEMENT_CHARACTER)
        {
            return Err(ErrorKind::InvalidBytes { line: line_at(offset), encoding });
        }
        self.line = line_at(block.len());
        let may_be_cut = !is_last && after.len() < char::MAX_LEN_UTF8;
        if !after.is_empty() && !may_be_cut {
            return Err(ErrorKind::InvalidBytes { line: self.line, encoding });
        }
        self.unchecked = after.to_vec();
        Ok(Some(block))
    }

    /// Reads on to a block that is not blank, or to the end. A small gzip file can hold gigabytes of white space.
    fn next_text(&mut self) -> Result<String> {
        let mut text = String::new();
        while let Some(block) = self.next_block()? {
            text += &block;
            if !block.trim_ascii().is_empty() {
                break;
            }
            if text.len() > LONGEST_RECORD {
                return Err(ErrorKind::EndlessBlanks);
            }
        }
        Ok(text)
    }

    /// Also removes the byte-order marks that start later lines of files that were joined end to end.
    fn with_unix_line_ends(&mut self, block: &str) -> String {
        let rest = match self.last_byte {
            b'\r' => block.strip_prefix('\n').unwrap_or(block),
            _ => block,
        };
        let rest = match self.last_byte {
            b'\r' | b'\n' => rest.strip_prefix('\u{feff}').unwrap_or(rest),
            _ => rest,
        };
        self.last_byte = block.bytes().last().unwrap_or(self.last_byte);
        let mut text = rest.to_owned();
        for spelling in ["\r\n", "\r", "\n\u{feff}"] {
            if text.contains(spelling) {
                text = text.replace(spelling, "\n");
            }
        }
        text
    }
}

impl<R: Read> Read for CheckedText<R> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.ready.fill_buf()?.is_empty() {
            self.ready = Cursor::new(self.next_text()?);
        }
        self.ready.read(target)
    }
}
