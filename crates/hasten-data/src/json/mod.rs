//! JSON in its usual shapes: lines, objects one after another, an array, or a list within an object.

mod parse;
mod scanner;
mod squad;
mod values;
mod wrapper;

use std::io;

use serde_json::Value;

use self::scanner::Scanner;
use crate::input::{BLOCK, Input, UTF8_MARK};
use crate::row::{Position, Reader, reader};
use crate::source::{Notices, Source, extension};
use crate::{encoding, format};

/// Prose may start with a bracket too, as in `[Chorus]`.
pub(crate) fn starts_like_json(head: &[u8], named_json: bool) -> bool {
    let mut signs = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    match (signs.next(), signs.next()) {
        (Some(b'{'), Some(b'"' | b'\'' | b'}')) | (Some(b'['), Some(b'{' | b'"')) => true,
        (Some(b'['), Some(b'[')) if matches!(signs.next(), Some(b'{' | b'"' | b'[' | b'0'..=b'9')) => true,
        (Some(b'{' | b'[') | None, _) => named_json,
        _ => false,
    }
}

/// Whether this is JSON Lines with a bad first line. Under a CSV header, cells of JSON are quoted.
pub(crate) fn has_object_lines(head: &[u8]) -> bool {
    let lines: Vec<_> = head.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).take(20).collect();
    2 * lines.iter().filter(|line| line.starts_with(b"{\"") && line.ends_with(b"}")).count() >= lines.len().max(1)
}

pub(crate) fn read(mut text: Input, source: &Source) -> io::Result<Reader> {
    if is_line_by_line(&mut text, source)? {
        source.refuse_split()?;
        return Ok(read_lines(text));
    }
    let mut scanner = Scanner::new(text);
    if scanner.peek_sign()? == Some(b'[') {
        source.refuse_split()?;
        return values::read_list(scanner, true);
    }
    // Only the whole object shows whether it holds splits, so it is read twice.
    let (first_pass, mut scanner) = twice(scanner, source)?;
    match wrapper::find_list(first_pass, source)? {
        Some(offset) => {
            scanner.skip_to(offset)?;
            values::read_list(scanner, false)
        }
        None => Ok(values::read_objects(scanner)),
    }
}

pub(crate) fn read_lines(mut text: Input) -> Reader {
    let mut line = 0;
    reader(move || {
        while let Some(bytes) = text.next_line()? {
            line += 1;
            if !bytes.as_ref().is_ok_and(|bytes| bytes.trim_ascii().is_empty()) {
                return Ok(Some((Position::Line(line), bytes.and_then(parse::value).and_then(parse::object))));
            }
        }
        Ok(None)
    })
}

fn is_named_lines(source: &Source) -> bool {
    matches!(&*extension(&source.path), "jsonl" | "ndjson")
}

fn is_line_by_line(text: &mut Input, source: &Source) -> io::Result<bool> {
    // An array may fill one endless line, so only a name that promises lines earns a long look.
    let ahead = if is_named_lines(source) { text.line_length(0)? } else { 0 };
    let lines = text.peek(ahead + 4 * BLOCK)?.split(|&byte| byte == b'\n');
    let lines = lines.map(|line| line.strip_prefix(UTF8_MARK).unwrap_or(line).trim_ascii());
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).take(3).map(String::from_utf8_lossy).collect();
    let [first, second, rest @ ..] = &lines[..] else { return Ok(false) };
    let is_whole = |line: &str| serde_json::from_str::<Value>(line).is_ok();
    let opens_a_list = first.starts_with('[')
        || first.ends_with(['[', ':'])
        || rest.first().is_some_and(|third| third.starts_with([']', ',']));
    Ok(is_whole(first) || (second.starts_with('{') && is_whole(second) && !opens_a_list))
}

/// Two scanners at the place of this one. A pipe is copied to a temporary file.
fn twice(scanner: Scanner, source: &Source) -> io::Result<(Scanner, Scanner)> {
    if source.path.is_file() {
        let silent = Source { notices: Notices::default(), ..source.clone() };
        let (bytes, _) = format::open_bytes(&silent)?;
        return Ok((Scanner::new(encoding::decode(bytes, &silent)?), scanner));
    }
    scanner.duplicate_on_disk()
}
