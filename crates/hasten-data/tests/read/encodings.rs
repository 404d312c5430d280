use hasten_data::Encoding;

use super::*;

const CSV: &str = "fr,en\r\nété,summer\r\noui,yes\r\n";

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

fn texts() -> [String; 3] {
    [CSV.to_owned(), format!("{}\n{}\n", pairs()[1], pairs()[0]), format!("\n{}", json!({"data": pairs()}))]
}

#[test]
fn a_mark_tells_the_encoding_and_outranks_the_option() {
    for text in texts() {
        let rows = read("rows", &text, "").rows;
        let marked = format!("\u{feff}{text}");
        for asked in ["", "encoding=windows-1252"] {
            read("rows", &marked, asked).gives(&rows);
            read("rows", utf16(&marked, u16::to_le_bytes), asked).gives(&rows);
            read("rows", utf16(&marked, u16::to_be_bytes), asked).gives(&rows);
        }
    }
}

#[test]
fn another_encoding_is_refused_until_it_is_named() {
    for text in texts() {
        let rows = read("rows", &text, "").rows;
        let legacy = encoding_rs::WINDOWS_1252.encode(&text).0;
        let refusal = read("rows", &legacy, "").refusal.unwrap();
        assert!(matches!(refusal.kind, ErrorKind::InvalidBytes { line: 2, .. }), "{refusal}");
        read("rows", &legacy, "encoding=windows-1252").gives(&rows);
        read("rows", utf16(&text, u16::to_le_bytes), "").refused("has a NUL byte");
        read("rows", utf16(&text, u16::to_le_bytes), "encoding=latin1").refused("has a NUL byte");
        read("rows", utf16(&text, u16::to_le_bytes), "encoding=utf-16le").gives(&rows);
    }
    read("rows.txt", b"\xff\xfe\0\0a\0\0\0", "").refused("UTF-32");
}

#[test]
fn a_bad_byte_refuses_the_file_however_late_it_comes() {
    for name in ["rows.txt", "rows.csv", "rows.jsonl"] {
        let content = ["{\"a\": \"été\"}\r\n".repeat(20_000).as_bytes(), b"s\x9cur\n"].concat();
        read(name, content, "").refused("is not UTF-8 text: line 20001 has");
    }
    read("rows.txt", b"a\nb\xc3", "").refused("line 2 has");
    read("rows.txt", b"\xef\xbb\xbfa\n\xe9\n", "").refused("line 2 has");
}

#[test]
fn no_bad_byte_becomes_a_replacement_character() {
    let japanese = encoding_rs::SHIFT_JIS.encode("これは表です。\n").0;
    read("rows.txt", &japanese, "encoding=shift_jis").gives(&json!([{"text": "これは表です。"}]));
    read("rows.txt", [&japanese[..], b"\x82\n"].concat(), "encoding=shift_jis").refused("not Shift_JIS text: line 2");
    read("rows.txt", b"\xff\xfea\0\n\0\0\xd8a\0", "").refused("not UTF-16LE text: line 2");
    read("rows.txt", "\u{fffd}", "").gives(&json!([{"text": "\u{fffd}"}]));
}

#[test]
fn characters_and_line_ends_may_cross_the_readers_blocks() {
    // Each line has 7 bytes, so the blocks end at each place within one.
    let rows = read("rows.txt", "😀a\r\n".repeat(70_000), "").rows;
    assert_eq!(rows, json!(vec![json!({"text": "😀a"}); 70_000]));
}

#[test]
fn pythons_names_are_known() {
    let name = |label: &str| label.parse::<Encoding>().ok().map(|encoding| encoding.to_string());
    for (label, known) in
        [("cp1252", "windows-1252"), ("latin-1", "windows-1252"), ("utf-8-sig", "UTF-8"), ("euc_kr", "EUC-KR")]
    {
        assert_eq!(name(label).as_deref(), Some(known));
    }
    assert_eq!([name("ansi"), name("replacement"), name("")], [None, None, None]);
}
