//! Telling a file's format: by its content first, and by its extension second.

use std::fs::File;
use std::io;

use flate2::read::MultiGzDecoder;

use crate::error::bad_data;
use crate::input::{BLOCK, Input};
use crate::row::Reader;
use crate::source::{Source, extension, is_markdown};
use crate::{encoding, json, parquet_file, plain_text, table};

const GZIP: &[u8] = b"\x1f\x8b";

pub(crate) fn open(source: &Source) -> io::Result<Reader> {
    let (mut bytes, compressed) = open_bytes(source)?;
    let head = bytes.peek(BLOCK)?;
    if let Some(problem) = unsupported(head, &extension(&source.path)) {
        return Err(bad_data(problem));
    }
    if matches!(head, [b'P', b'A', b'R', b'1', next, ..] if !next.is_ascii_graphic() && !next.is_ascii_whitespace()) {
        source.refuse_split()?;
        // Parquet is read from its end.
        if compressed || !source.path.is_file() {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut bytes, &mut copy)?;
            return parquet_file::read(copy);
        }
        return parquet_file::read(File::open(&source.path)?);
    }
    open_text(encoding::decode(bytes, source)?, source)
}

/// The content, and whether it was compressed.
pub(crate) fn open_bytes(source: &Source) -> io::Result<(Input, bool)> {
    let mut bytes = Input::new(File::open(&source.path)?);
    let compressed = bytes.peek(GZIP.len())?.starts_with(GZIP);
    Ok((if compressed { Input::new(MultiGzDecoder::new(bytes)) } else { bytes }, compressed))
}

fn open_text(mut text: Input, source: &Source) -> io::Result<Reader> {
    let extension = extension(&source.path);
    let named_json = matches!(&*extension, "json" | "jsonl" | "ndjson");
    let head = text.peek(BLOCK)?;
    if head.len() < BLOCK && head.trim_ascii().is_empty() {
        return Ok(Box::new(std::iter::empty()));
    }
    let is_markdown = is_markdown(&source.path);
    let has_object_lines = json::has_object_lines(head);
    // A document may start with a link in brackets, or quote lines of JSON.
    if json::starts_like_json(head, named_json) && (!is_markdown || has_object_lines) {
        return json::read(text, source);
    }
    source.refuse_split()?;
    if has_object_lines && !is_markdown {
        return Ok(json::read_lines(text));
    }
    let controls = head.iter().filter(|&&byte| byte < b'\t').count();
    if controls > 2 + head.len() / 100 {
        return Err(bad_data("is not text or Parquet. Save the data as JSON Lines, CSV or Parquet."));
    }
    if (!is_markdown || source.is_table_asked_for())
        && let Some(layout) = table::Layout::find(&mut text, source)?
    {
        return Ok(table::read(text, layout, source.clone()));
    }
    if is_markdown {
        return plain_text::read_document(text);
    }
    if named_json {
        return Ok(json::read_lines(text));
    }
    if !matches!(&*extension, "txt" | "text") {
        source.notice("is neither JSON nor a regular table, so each line is read as a record of plain text.");
    }
    Ok(plain_text::read_lines(text))
}

fn unsupported(head: &[u8], extension: &str) -> Option<String> {
    const SPREADSHEET: (&str, &str) = ("a spreadsheet", "Save the sheet as CSV.");
    const ARROW: (&str, &str) = ("an Arrow file", "Save the data as Parquet or JSON Lines.");
    let starts = |magic: &[u8]| head.starts_with(magic);
    let (kind, remedy) = match head {
        [b'P', b'K', 3, 4, ..] if matches!(extension, "xlsx" | "xlsm" | "ods" | "numbers") => SPREADSHEET,
        [b'P', b'K', 3, 4, ..] => ("a zip archive or a spreadsheet", "Unpack it, or save the sheet as CSV."),
        [0xd0, 0xcf, 0x11, 0xe0, ..] => SPREADSHEET,
        [0xff, 0xff, 0xff, 0xff, ..] => ARROW,
        _ if starts(b"ARROW1\0") => ARROW,
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ("a zstd file", "Decompress it first."),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => ("an xz file", "Decompress it first."),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => ("a bzip2 file", "Decompress it first."),
        _ if starts(GZIP) => ("a gzip file within a gzip file", "Decompress it first."),
        _ if head.get(257..262) == Some(b"ustar") && head.contains(&0) => ("a tar archive", "Unpack it first."),
        _ if starts(b"%PDF-") => ("a PDF file", "Save its text as a text file."),
        _ if starts(b"version https://git-lfs") => ("a Git LFS pointer", "Fetch the data with `git lfs pull`."),
        _ => return None,
    };
    Some(format!("is {kind}, which hasten does not read. {remedy}"))
}
