//! JSON in its usual shapes: lines, objects one after another, an array, or a list within an object.

mod parse;
mod squad;
mod stream;
mod values;
mod wrapper;

use std::io::{self, BufReader};

use serde::de::IgnoredAny;

use self::stream::JsonStream;
use self::wrapper::Content;
use crate::error::Result;
use crate::format;
use crate::lines::Lines;
use crate::row::{Position, Reader, reader};
use crate::source::Source;
use crate::text::{self, Stream};

/// Prose may start with a bracket too, as in `[Chorus]`.
pub(crate) fn starts_like_json(head: &[u8], is_named_json: bool) -> bool {
    let mut signs = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    match (signs.next(), signs.next()) {
        (Some(b'{'), Some(b'"' | b'\'' | b'}')) | (Some(b'['), Some(b'{' | b'"')) => true,
        (Some(b'['), Some(b'[')) if matches!(signs.next(), Some(b'{' | b'"' | b'[' | b'0'..=b'9')) => true,
        (Some(b'{' | b'[') | None, _) => is_named_json,
        _ => false,
    }
}

/// Whether the text is JSON Lines, even if its first line is bad. Under a CSV header, cells of JSON are quoted.
pub(crate) fn has_object_lines(head: &[u8]) -> bool {
    let lines: Vec<_> = filled_lines(head).take(20).collect();
    let objects = lines.iter().filter(|line| line.starts_with(b"{\"") && line.ends_with(b"}")).count();
    objects > 0 && 2 * objects >= lines.len()
}

fn filled_lines(head: &[u8]) -> impl Iterator<Item = &[u8]> {
    head.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty())
}

/// `head` is a copy of the start of `text`.
pub(crate) fn read(head: &[u8], text: Stream, source: &Source) -> Result<Reader> {
    if is_line_by_line(head) {
        source.refuse_split()?;
        return Ok(read_lines(Lines::new(text)));
    }
    if head.trim_ascii_start().starts_with(b"[") {
        source.refuse_split()?;
        return Ok(values::read_arrays(JsonStream::new(text)));
    }
    // Only the whole object shows whether it holds splits, so it is read twice.
    let (first_pass, text) = twice(text, source)?;
    match wrapper::survey(JsonStream::new(first_pass), source)? {
        Content::Lines => Ok(read_lines(Lines::new(text))),
        Content::Objects => Ok(values::read_objects(JsonStream::new(text))),
        Content::List { offset } => values::read_wrapped_list(JsonStream::new(text), offset),
    }
}

pub(crate) fn read_lines(mut lines: Lines) -> Reader {
    reader(move || {
        while let Some((number, line)) = lines.take_line()? {
            if !line.trim_ascii().is_empty() {
                return Ok(Some((Position::Line(number), parse::line(line).and_then(parse::object))));
            }
        }
        Ok(None)
    })
}

/// Whether the first of several lines is a whole value, or is only a bad line above whole ones.
fn is_line_by_line(head: &[u8]) -> bool {
    let lines: Vec<_> = filled_lines(head).map(<[u8]>::trim_ascii).take(3).collect();
    let [first, second, rest @ ..] = &lines[..] else { return false };
    let is_whole = |line: &[u8]| serde_json::from_slice::<IgnoredAny>(line).is_ok();
    let opens_a_list =
        first.starts_with(b"[") || matches!(first.last(), Some(b'[' | b':')) || matches!(rest, [[b']' | b',', ..]]);
    let has_records_below = (second.starts_with(b"{") && is_whole(second)) || has_object_lines(head);
    is_whole(first) || (has_records_below && !opens_a_list)
}

/// The same text as two streams. A pipe is copied to a temporary file.
fn twice(mut text: Stream, source: &Source) -> Result<(Stream, Stream)> {
    if source.path.is_file() {
        let (bytes, _) = format::open_bytes(source)?;
        return Ok((text::decode(bytes, source.options.encoding)?, text));
    }
    let mut copy = tempfile::NamedTempFile::new()?;
    io::copy(&mut text, &mut copy)?;
    Ok((Box::new(BufReader::new(copy.reopen()?)), Box::new(BufReader::new(copy.reopen()?))))
}
