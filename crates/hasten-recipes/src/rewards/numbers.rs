//! Finding the last number in a text.

/// The last number, in a form that is the same for equal numbers: "-1,234.50" gives "-1234.5".
///
/// It stays text, because as floats two long integers could be equal.
pub(super) fn last_number(text: &str) -> Option<String> {
    // LaTeX's ways to write a thousands separator.
    let text = text.replace("{,}", ",").replace(",\\!", ",");
    let mut last = None;
    let mut position = 0;
    while let Some(offset) = text[position..].find(|character: char| character.is_ascii_digit()) {
        let (before, rest) = text.split_at(position + offset);
        let number = Number::read(before, rest);
        position = before.len() + number.length;
        last = Some(number);
    }
    last.map(|number| number.canonical())
}

struct Number<'a> {
    is_negative: bool,
    /// With its separators.
    whole: &'a str,
    fraction: &'a str,
    /// The bytes from its first digit to its last.
    length: usize,
}

impl<'a> Number<'a> {
    /// Reads the number whose first digit starts `text`.
    fn read(before: &str, text: &'a str) -> Self {
        let first = leading_digits(text);
        // ".5" is a half, but not in "Done.5" or "...5".
        if let Some(before) = before.strip_suffix('.')
            && !ends_with_operand(before)
            && !before.ends_with('.')
        {
            return Self { is_negative: ends_with_minus(before), whole: "", fraction: first, length: first.len() };
        }
        let mut length = first.len();
        if first.len() <= 3 && !first.starts_with('0') {
            while text[length..].strip_prefix(',').is_some_and(|rest| leading_digits(rest).len() == 3) {
                length += ",000".len();
            }
        }
        let whole = &text[..length];
        let fraction = text[length..].strip_prefix('.').map_or("", leading_digits);
        if !fraction.is_empty() {
            length += ".".len() + fraction.len();
        }
        Self { is_negative: ends_with_minus(before), whole, fraction, length }
    }

    fn canonical(&self) -> String {
        let whole = self.whole.trim_start_matches('0').replace(',', "");
        let fraction = self.fraction.trim_end_matches('0');
        let is_zero = whole.is_empty() && fraction.is_empty();
        let sign = if self.is_negative && !is_zero { "-" } else { "" };
        let whole = if whole.is_empty() { "0" } else { &whole };
        let point = if fraction.is_empty() { "" } else { "." };
        format!("{sign}{whole}{point}{fraction}")
    }
}

fn leading_digits(text: &str) -> &str {
    &text[..text.bytes().take_while(u8::is_ascii_digit).count()]
}

/// Whether a sign ends the text, as in "-" and "-$", and not a hyphen or a subtraction, as in "3-" and "(a+b)-".
fn ends_with_minus(text: &str) -> bool {
    let text = text.strip_suffix("\\$").or_else(|| text.strip_suffix(['$', '€', '£', '¥'])).unwrap_or(text);
    text.strip_suffix(['-', '\u{2212}']).is_some_and(|before| !ends_with_operand(before) && !before.ends_with('-'))
}

/// Only letters that have a case count, because Chinese and Japanese put no space between a word and a number.
fn ends_with_operand(text: &str) -> bool {
    text.ends_with(|last: char| {
        last.is_ascii_digit() || last.is_lowercase() || last.is_uppercase() || matches!(last, ')' | ']' | '%')
    })
}

#[cfg(test)]
mod tests {
    use super::last_number;

    #[test]
    fn reads_numbers_as_people_write_them() {
        for (text, expected) in [
            ("3 + 4 = 7\n#### 1,234", "1234"),
            ("It is 18.", "18"),
            ("18.0", "18"),
            ("$1,234,567.50.", "1234567.5"),
            ("\\boxed{12{,}000}", "12000"),
            ("1,2,3", "3"),
            ("12,3456", "3456"),
            ("1234,567", "567"),
            ("100", "100"),
            ("007", "7"),
            ("3-5", "5"),
            ("10 - 5", "5"),
            ("COVID-19", "19"),
            ("x=-5", "-5"),
            ("\u{2212}2.50", "-2.5"),
            ("a loss of -$40", "-40"),
            ("答案是-5。", "-5"),
            ("-0.0", "0"),
            ("about -.5", "-0.5"),
            ("so...5", "5"),
            ("9007199254740993", "9007199254740993"),
        ] {
            assert_eq!(last_number(text).as_deref(), Some(expected), "{text}");
        }
        assert_eq!(last_number("none - at all."), None);
    }
}
