use super::*;

#[test]
fn usual_encodings_give_the_clean_result() {
    for text in ["fr,en\r\nété,summer\r\noui,yes\r\n".to_owned(), json!({"data": pairs()}).to_string()] {
        for text in [format!("\u{feff}{text}"), text.clone()] {
            read("rows", &text, "").gives(&pairs());
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                read("rows", text.encode_utf16().flat_map(order).collect::<Vec<_>>(), "").gives(&pairs());
            }
        }
        read("rows", encoding_rs::WINDOWS_1252.encode(&text).0, "").gives(&pairs()).says("Windows-1252");
    }
}

#[test]
fn the_first_accent_may_come_late() {
    let outcome = read("rows.txt", [&b"plain\r\n".repeat(100_000)[..], b"s\x9cur \xe0 c\xf4t\xe9"].concat(), "");
    assert_eq!(outcome.rows[100_000]["text"], "sœur à côté");
    outcome.says("Windows-1252");
}

#[test]
fn other_scripts_are_recognised() {
    for (encoding, line) in
        [(encoding_rs::WINDOWS_1251, "Где ближайшая булочная?"), (encoding_rs::SHIFT_JIS, "これは表です。")]
    {
        let content = format!("{line}\n").repeat(9);
        assert_eq!(read("rows.txt", encoding.encode(&content).0, "").rows[8]["text"], line);
    }
}

#[test]
fn mixed_encodings_are_a_problem_of_a_row() {
    let (utf8, legacy) = ("été\n".as_bytes(), &b"\xe9t\xe9\n"[..]);
    for gap in [0, 50_000] {
        let plain = b"plain text\n".repeat(gap);
        read("rows.txt", [utf8, &plain, legacy].concat(), "").has_problem(gap + 1, "not UTF-8");
        read("rows.txt", [legacy, &plain, utf8].concat(), "").has_problem(gap + usize::from(gap > 0), "not UTF-8");
    }
}
