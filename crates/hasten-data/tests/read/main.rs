//! From files to records, through the public interface.

mod any_bytes;
mod encodings;
mod folders;
mod json;
mod parquet_files;
mod spreadsheets;
mod tables;
mod wild;

use std::io::Write;
use std::path::Path;

use hasten_data::{Error, ErrorKind, NoticeKind, ReadOptions, Records};
use serde_json::{Value, json};

/// Each row is its record, or its place and problem as a string.
struct Outcome {
    rows: Value,
    notices: String,
    refusal: Option<Error>,
}

impl Outcome {
    #[track_caller]
    fn gives(self, rows: &Value) -> Self {
        assert!(self.refusal.is_none(), "{:?}", self.refusal);
        assert_eq!(&self.rows, rows);
        self
    }

    #[track_caller]
    fn says(self, words: &str) {
        assert!(self.notices.contains(words), "{}", self.notices);
    }

    #[track_caller]
    fn refused(self, words: &str) {
        assert!(
            self.refusal.as_ref().is_some_and(|error| error.to_string().contains(words)),
            "{:?} {:.500}",
            self.refusal,
            self.rows.to_string()
        );
    }

    #[track_caller]
    fn has_problem(self, index: usize, words: &str) -> Self {
        assert!(self.rows[index].as_str().is_some_and(|text| text.contains(words)), "{}", self.rows[index]);
        self
    }
}

/// `asked` holds column names, and options such as `split=NAME`.
fn read_path(path: &Path, asked: &str) -> Outcome {
    let mut options = ReadOptions::default();
    for word in asked.split_whitespace() {
        match word.split_once('=') {
            Some(("split", name)) => options.split = Some(name.to_owned()),
            Some(("encoding", name)) => options.encoding = name.parse().unwrap(),
            Some(("delimiter", sign)) => options.delimiter = sign.parse().ok(),
            Some((_, header)) => options.header = header.parse().ok(),
            None => options.columns.push(word.to_owned()),
        }
    }
    let mut rows = Vec::new();
    let mut notices = Vec::new();
    let ending = Records::open(path, &options).and_then(|mut records| {
        while let Some(row) = records.next() {
            let row = row.inspect_err(|_| assert!(records.next().is_none()))?;
            let described = |problem| json!(format!("{} {problem}", row.place.position()));
            rows.push(row.record.map_or_else(described, Value::Object));
        }
        notices = records.take_notices();
        Ok(())
    });
    let refusal = ending.inspect_err(|error| assert!(error.is_refusal(), "{error}")).err();
    // Nearly every table has this notice, so it would hide the lack of others.
    notices.retain(|notice| !matches!(notice.kind, NoticeKind::AssumedHeader { .. }));
    let notices = notices.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
    Outcome { rows: rows.into(), notices, refusal }
}

fn read(name: &str, content: impl AsRef<[u8]>, asked: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), content).unwrap();
    read_path(&folder.path().join(name), asked)
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn pairs() -> Value {
    json!([{"fr": "été", "en": "summer"}, {"fr": "oui", "en": "yes"}])
}

#[test]
fn plain_text_gives_each_line() {
    let lines = json!([{"text": "[Chorus]"}, {"text": ""}, {"text": "a, b"}]);
    for name in ["song.txt", "song"] {
        read(name, "[Chorus]\r\n\r\na, b\r\n", "").gives(&lines);
    }
    read("prose.txt", "a, b\nc, d\n", "text").gives(&json!([{"text": "a, b"}, {"text": "c, d"}]));
}

#[test]
fn a_markdown_file_is_one_document() {
    for text in [
        "# Title\n\nA line that is\nwrapped.\n",
        "| text | label |\n|---|---|\n| a | b |\n",
        "[\"Quoted\"](link)\nand more\n",
        "Rows:\n{\"a\": 1}\n{\"a\": 2}\n",
    ] {
        for asked in ["", "text"] {
            read("page.md", text, asked).gives(&json!([{"text": text}]));
        }
        read("page.markdown.gz", gzip(text.replace('\n', "\r\n")), "").gives(&json!([{"text": text}]));
    }
    read("page.md", "a\n".repeat(9 << 20), "").has_problem(0, "is longer than 16 MiB");
    read("rows.md", "fr|en\nété|summer\noui|yes\n", "fr en").gives(&pairs());
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn endless_blanks_are_refused_before_their_end() {
    for blank in [" ", "\n"] {
        // A reader that got to the end would find the file cut short.
        let blanks = [gzip(blank.repeat(1 << 20)).repeat(4096), b"\x1f\x8b".to_vec()].concat();
        for (name, start) in [
            ("a.jsonl.gz", ""),
            ("a.jsonl.gz", "{}\n{}\n"),
            ("a.json.gz", "["),
            ("a.csv.gz", "fr,en\n"),
            ("a.txt.gz", "a"),
        ] {
            read(name, [gzip(start), blanks.clone()].concat(), "").refused("16 MiB of white space");
        }
    }
    let padded = format!("{}{}\n{}\n", pairs()[0], " ".repeat(1 << 20), pairs()[1]);
    read("rows.jsonl", padded, "").gives(&pairs());
}

#[test]
fn gzip_is_read_to_its_last_member() {
    let file = [gzip("fr,en\nété,summer\n"), gzip("oui,yes\n")].concat();
    read("rows.csv.gz", &file, "").gives(&pairs());
    read("rows.csv.gz", &file[..file.len() - 9], "").refused("incomplete gzip");
}

#[test]
fn what_cannot_be_read_is_refused_by_name() {
    read("rows.xlsx", b"PK\x03\x04", "").refused("unsupported spreadsheet");
    read("rows.zip", b"PK\x03\x04", "").refused("zip");
    read("rows.arrow", b"ARROW1\0\0", "").refused("Arrow");
    read("rows.zst", b"\x28\xb5\x2f\xfd", "").refused("zstd");
    read("rows.jsonl", "", "").refused("rows.jsonl holds no records");
    read("rows.csv", "fr,en\n", "").refused("holds no records");
    read("rows.csv", "fr,en\na,b\n", "split=train").refused("has no splits");
    read_path(Path::new("nothing.csv"), "").refused("does not exist");
}

#[cfg(target_os = "linux")]
#[test]
fn a_failure_of_the_system_is_no_refusal() {
    // Nothing is mapped at the start of a process's memory, so reading it fails.
    let error = Records::open(Path::new("/proc/self/mem"), &ReadOptions::default()).err().unwrap();
    assert!(!error.is_refusal(), "{error}");
}

#[cfg(unix)]
#[test]
fn a_pipe_is_read_like_a_file() {
    use std::os::fd::AsRawFd;
    let lines = format!("{}\n{}\n", pairs()[0], pairs()[1]);
    for content in [lines, "fr,en\nété,summer\noui,yes\n".to_owned(), format!(" \n{}", json!({"data": pairs()}))] {
        let (output, mut input) = std::io::pipe().unwrap();
        input.write_all(content.as_bytes()).unwrap();
        drop(input);
        read_path(Path::new(&format!("/dev/fd/{}", output.as_raw_fd())), "").gives(&pairs());
    }
}
