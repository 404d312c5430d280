//! Values as the cells of a CSV file that a spreadsheet shows, and never runs.

use serde_json::Value;

/// What begins a formula, by OWASP's list. Spreadsheets for East Asia take the full-width forms too.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

/// A list or an object is its JSON, and null is empty.
pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text_cell(text),
        other => other.to_string(),
    }
}

/// The text, after an apostrophe if it would be taken for a formula. A reader may trim the spaces before one.
pub(super) fn text_cell(text: &str) -> String {
    let trimmed = text.trim_start_matches(|character: char| character.is_whitespace() || character.is_control());
    let is_formula = trimmed.starts_with(FORMULA_STARTS) && !is_signed_number(trimmed.trim_end());
    if is_formula || text.starts_with(['\t', '\r']) { format!("'{text}") } else { text.to_owned() }
}

/// Such as -3.5, +1e-3, -1,5 or -12%.
fn is_signed_number(text: &str) -> bool {
    let Some(unsigned) = text.strip_prefix(['-', '+']) else { return false };
    let plain = unsigned.strip_suffix('%').unwrap_or(unsigned).replace([',', '.'], "");
    plain.starts_with(|character: char| character.is_ascii_digit()) && plain.parse::<f64>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::text_cell;

    #[test]
    fn formulas_are_marked_as_text_and_nothing_else_is_changed() {
        for formula in
            ["=1+1", "+A1", "-1+2", "-inf", "@SUM(A1)", " =A1", "\n=A1", "\tx", "\rx", "＝1", "-", "- a", "-1e"]
        {
            assert_eq!(text_cell(formula), format!("'{formula}"));
        }
        for plain in ["-3.5", "+7", "-1e-3", "-.5", "-1,234.50", "-12%", " -2 ", "007", "a=b", "'=1", "é", ""] {
            assert_eq!(text_cell(plain), plain);
        }
    }
}
