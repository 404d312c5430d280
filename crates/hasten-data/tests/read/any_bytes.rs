//! `read` fails on a panic, and on any error that is not a refusal.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

const NAMES: &[&str] = &["a.json", "a.jsonl", "a.csv", "a.tsv", "a.txt", "a"];
const ASKED: &[&str] =
    &["", "text", "1 2", "header=false", "header=true", "split=train", "encoding=sjis", "delimiter=;"];
const STARTS: &[&[u8]] = &[b"", b"\xff\xfe", b"\xef\xbb\xbf", b"\x1f\x8b\x08\0", b"PAR1\x15", b"[{", b"{\""];
const JSON_PIECES: &[&str] =
    &["{", "}", "[", "]", ",", ":", "\n", "\"", "\\", "1", "é", "{}", "\"train\":", "{\"data\":[", "\"paragraphs\":"];
const TABLE_PIECES: &[&str] = &[",", ";", "\t", "|", "\"", "\n", "\n", "\r", " ", "text", "1", "é", "sep=", "\u{feff}"];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_bytes_cause_a_panic(start in select(STARTS), noise: Vec<u8>, name in select(NAMES), asked in select(ASKED)) {
        read(name, [start, &noise].concat(), asked);
    }

    #[test]
    fn no_json_causes_a_panic(pieces in vec(select(JSON_PIECES), 0..30), start in 0..3_usize, asked in select(ASKED)) {
        read("a.json", ["[", "{\"data\":", "{"][start].to_owned() + &pieces.concat(), asked);
    }

    #[test]
    fn no_table_causes_a_panic(pieces in vec(select(TABLE_PIECES), 0..30), name in select(NAMES), asked in select(ASKED)) {
        read(name, pieces.concat(), asked);
    }

    #[test]
    fn no_damage_to_parquet_causes_a_panic(changes in vec(any::<(Index, u8)>(), 1..4)) {
        let mut file = parquet_files::example();
        for (index, byte) in changes {
            *index.get_mut(&mut file) = byte;
        }
        read("a.parquet", file, "");
    }

    #[test]
    fn no_damage_to_a_workbook_causes_a_panic(
        name in select(spreadsheets::UNTIDY),
        changes in vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut file = spreadsheets::workbook(name);
        for (index, byte) in changes {
            *index.get_mut(&mut file) = byte;
        }
        read(name, file, "");
    }

    #[test]
    fn any_text_on_one_line_leaves_the_next_line_readable(noise in "[^\0]*") {
        let rows = read("a.jsonl", [b"{}\n", noise.as_bytes(), b"\n{\"text\": \"kept\"}"].concat(), "").rows;
        prop_assert_eq!(&rows.as_array().unwrap().last().unwrap()["text"], "kept");
    }

    #[test]
    fn any_strings_in_an_array_come_back(texts in vec(any::<String>(), 1..5)) {
        let rows: Value = texts.iter().map(|text| json!({"text": text})).collect();
        read("a.json", format!("{:#}", json!({"data": rows})), "").gives(&rows);
    }

    #[test]
    fn any_quoted_cells_come_back(cells in vec("[a,;\t|\"\n ]{0,6}b", 2), separator in "[,;]") {
        let line: Vec<_> = cells.iter().map(|cell| format!("\"{}\"", cell.replace('"', "\"\""))).collect();
        let file = format!("fr{separator}en\n{}\n", line.join(&separator));
        read("a.csv", file, "fr en").gives(&json!([{"fr": cells[0], "en": cells[1]}]));
    }
}
