//! Reading JSON Lines: one object on each line, in UTF-8.

use std::io::{BufRead, Read};

use serde_json::{Map, Value};

const LONGEST_LINE: usize = 16 << 20;
const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

pub(super) type Record = Map<String, Value>;

/// A line that is not blank. A problem is worded to follow "line N".
pub(super) struct Row {
    pub(super) line: usize,
    pub(super) record: Result<Record, String>,
}

pub(super) struct JsonLines<R> {
    /// Gone once a line was too long to find its end.
    reader: Option<R>,
    line: usize,
}

impl<R: BufRead> JsonLines<R> {
    pub(super) fn new(reader: R) -> Self {
        Self { reader: Some(reader), line: 0 }
    }
}

impl<R: BufRead> Iterator for JsonLines<R> {
    type Item = std::io::Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let mut bytes = Vec::new();
            match self.reader.as_mut()?.take(LONGEST_LINE as u64 + 1).read_until(b'\n', &mut bytes) {
                Ok(0) => return None,
                Ok(_) => self.line += 1,
                Err(error) => return Some(Err(error)),
            }
            if bytes.len() > LONGEST_LINE {
                self.reader = None;
                let problem =
                    format!("is longer than {} MiB. Put each record on a line of its own.", LONGEST_LINE >> 20);
                return Some(Ok(Row { line: self.line, record: Err(problem) }));
            }
            // Files that were joined end to end have a mark on later lines too.
            let content = bytes.strip_prefix(UTF8_MARK).unwrap_or(&bytes).trim_ascii_end();
            if !content.is_empty() {
                return Some(Ok(Row { line: self.line, record: parse(content) }));
            }
        }
    }
}

fn parse(bytes: &[u8]) -> Result<Record, String> {
    const FORMAT: &str =
        r#"hasten reads JSON Lines: one whole object on each line, such as {"prompt": "...", "completion": "..."}"#;
    let text = decode(bytes)?;
    match serde_json::from_str(text) {
        Ok(Value::Object(record)) => Ok(record),
        Ok(other) => Err(format!("is {}, not an object. {FORMAT}", kind_of(&other))),
        Err(error) => {
            let message = error.to_string();
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            let hint = match text.trim().as_bytes() {
                line if line.contains(&b'\r') => " Lines end in CR alone; save the file with LF or CRLF.".to_owned(),
                [b'[', ..] => format!(" It starts a JSON array, but {FORMAT}"),
                [b'{', _, ..] => String::new(),
                _ => format!(" {FORMAT}"),
            };
            Err(format!("is not valid JSON: {cause} at column {}.{hint}", error.column()))
        }
    }
}

fn decode(bytes: &[u8]) -> Result<&str, String> {
    let other_format = match bytes {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..] => {
            "is UTF-16 or UTF-32. Save the file as UTF-8."
        }
        [0x1f, 0x8b, ..] => "starts a gzip file. Decompress it first.",
        [b'P', b'A', b'R', b'1', ..] => "starts a Parquet file. Convert it to JSON Lines.",
        _ => {
            let problem = |error: std::str::Utf8Error| {
                format!("is not UTF-8 at byte {}. Save the file as UTF-8.", error.valid_up_to() + 1)
            };
            return std::str::from_utf8(bytes).map_err(problem);
        }
    };
    Err(other_format.to_owned())
}

pub(super) fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_on_one_line_leave_the_next_line_readable(noise: Vec<u8>) {
            let file = [&noise[..], b"\n{\"text\": \"kept\"}"].concat();
            let last = JsonLines::new(&file[..]).last().unwrap().unwrap();
            prop_assert_eq!(last.line, file.split(|&byte| byte == b'\n').count());
            prop_assert_eq!(&last.record.unwrap()["text"], "kept");
        }
    }

    #[test]
    fn a_line_without_end_is_refused_and_ends_the_file() {
        let mut rows = JsonLines::new(std::io::BufReader::new(std::io::repeat(b'a')));
        assert!(rows.next().unwrap().unwrap().record.unwrap_err().contains("longer than 16 MiB"));
        assert!(rows.next().is_none());
    }
}
