//! Telling a file's format: by its content first, and by its extension second.

use std::fs::File;
use std::io::{self, BufReader, Read};

use flate2::bufread::MultiGzDecoder;

use crate::error::{ErrorKind, Result, UnsupportedFormat};
use crate::lines::Lines;
use crate::notice::NoticeKind;
use crate::row::Reader;
use crate::source::{Source, extension, is_markdown};
use crate::table::{delimited, sheet};
use crate::text::{self, BLOCK, Stream, peek};
use crate::{json, parquet_file, plain_text};

const GZIP: &[u8] = b"\x1f\x8b";

pub(crate) fn open(source: &Source) -> Result<Reader> {
    let (bytes, is_compressed) = open_bytes(source)?;
    let (head, mut bytes) = peek(bytes, BLOCK)?;
    if let Some(format) = unsupported(&head) {
        return Err(ErrorKind::Unsupported(format));
    }
    if sheet::may_be_workbook(&head) {
        return sheet::read(bytes, source);
    }
    if matches!(head[..], [b'P', b'A', b'R', b'1', next, ..] if !next.is_ascii_graphic() && !next.is_ascii_whitespace())
    {
        source.refuse_split()?;
        // Parquet is read from its end.
        if is_compressed || !source.path.is_file() {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut bytes, &mut copy)?;
            return parquet_file::read(copy);
        }
        return parquet_file::read(File::open(&source.path)?);
    }
    open_text(text::decode(bytes, source.options.encoding)?, source)
}

/// The file's content, and whether it was compressed.
pub(crate) fn open_bytes(source: &Source) -> Result<(Stream, bool)> {
    let file = File::open(&source.path).map_err(ErrorKind::of_opening)?;
    let (head, bytes) = peek(Box::new(BufReader::new(file)), GZIP.len())?;
    if head == GZIP {
        return Ok((Box::new(BufReader::new(Gunzip(MultiGzDecoder::new(bytes)))), true));
    }
    Ok((bytes, false))
}

/// Tells a damaged gzip file from a failing disk.
struct Gunzip(MultiGzDecoder<Stream>);

impl Read for Gunzip {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.0.read(target).map_err(|error| match error.raw_os_error() {
            Some(_) => error,
            None => ErrorKind::DamagedGzip { reason: error.to_string() }.into(),
        })
    }
}

fn open_text(text: Stream, source: &Source) -> Result<Reader> {
    let extension = extension(&source.path);
    let is_named_json = matches!(&*extension, "json" | "jsonl" | "ndjson");
    let is_named_text = matches!(&*extension, "txt" | "text");
    let is_markdown = is_markdown(&source.path);
    let (head, text) = peek(text, 4 * BLOCK)?;
    if head.len() < BLOCK && head.trim_ascii().is_empty() {
        return Ok(Box::new(std::iter::empty()));
    }
    let has_object_lines = json::has_object_lines(&head);
    // A document may start with a link in brackets, or quote lines of JSON.
    if json::starts_like_json(&head, is_named_json) && (!is_markdown || has_object_lines) {
        return json::read(&head, text, source);
    }

    source.refuse_split()?;
    let mut lines = Lines::new(text);
    if has_object_lines && !is_markdown {
        return Ok(json::read_lines(lines));
    }
    let is_prose = is_markdown || (is_named_text && source.options.columns.is_empty());
    if !is_prose || source.is_table_asked_for() {
        match delimited::open(lines, source)? {
            delimited::Opened::Table(reader) => return Ok(reader),
            delimited::Opened::NoTable(unread) => lines = unread,
        }
    }
    if is_markdown {
        return plain_text::read_document(lines);
    }
    if is_named_json {
        return Ok(json::read_lines(lines));
    }
    if !is_named_text {
        source.notice(NoticeKind::PlainText);
    }
    Ok(plain_text::read_lines(lines))
}

fn unsupported(head: &[u8]) -> Option<UnsupportedFormat> {
    Some(match head {
        [0xff, 0xff, 0xff, 0xff, ..] => UnsupportedFormat::Arrow,
        _ if head.starts_with(b"ARROW1\0") => UnsupportedFormat::Arrow,
        [0x28, 0xb5, 0x2f, 0xfd, ..] => UnsupportedFormat::Compressed("zstd"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => UnsupportedFormat::Compressed("xz"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => UnsupportedFormat::Compressed("bzip2"),
        _ if head.starts_with(GZIP) => UnsupportedFormat::Compressed("gzip twice"),
        _ if head.get(257..262) == Some(b"ustar") && head.contains(&0) => UnsupportedFormat::Tar,
        _ if head.starts_with(b"%PDF-") => UnsupportedFormat::Pdf,
        _ if head.starts_with(b"version https://git-lfs") => UnsupportedFormat::GitLfsPointer,
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => UnsupportedFormat::Utf32,
        _ => return None,
    })
}
