//! The workbooks come from `tests/python/make_spreadsheets.py`.

use super::*;

pub(super) const UNTIDY: &[&str] = &["untidy.xlsx", "untidy.xls", "untidy.ods"];

pub(super) fn workbook(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/spreadsheets").join(name)).unwrap()
}

#[test]
fn every_kind_of_workbook_gives_the_clean_table() {
    let rows = json!([
        {"fr": "été", "en": "summer", "count": "3", "day": "2024-02-29"},
        {"fr": "oui", "en": "yes", "count": "0.3", "day": "2024-03-01T13:05:09"},
    ]);
    for name in UNTIDY {
        for asked in ["", "FR en"] {
            read(name, workbook(name), asked).gives(&rows).says("title of 1 row above row 4");
        }
        read("rows.gz", gzip(workbook(name)), "").gives(&rows);
        read(name, &workbook(name)[..600], "").refused("unsupported spreadsheet");
    }
}

#[test]
fn sheets_are_splits() {
    let file = workbook("splits.xlsx");
    read("a.xlsx", &file, "").refused("the sheets `Train`, `Test`");
    read("a.xlsx", &file, "split=dev").refused("no split `dev`");
    read("a.xlsx", &file, "split=train").gives(&pairs());
    read("a.xlsx", &file, "split=Test").gives(&json!([{"time": "09:30:00", "duration": "26:00:00", "flag": "TRUE"}]));
    assert_eq!(read("a.xlsx", &file, "split=train 1 2").rows[0], json!({"1": "fr", "2": "en"}));
}

#[test]
fn notes_and_hidden_sheets_are_read_only_by_name() {
    let file = workbook("notes.xlsx");
    read("a.xlsx", &file, "").gives(&pairs()).says("not from `Read me`");
    read("a.xlsx", &file, "split=old").gives(&json!([pairs()[0]]));
}
