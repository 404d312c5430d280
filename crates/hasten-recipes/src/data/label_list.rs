//! An example's several labels, in the forms in which programs write them.

use serde_json::Value;

use super::labels::canonical;

#[derive(Debug, Default, PartialEq)]
pub(super) struct LabelList {
    /// As they are written, in their canonical spelling. They may yet turn out to be a multi-hot vector.
    pub(super) entries: Vec<String>,
    /// The labels that the example is said not to have. They are classes all the same.
    pub(super) absent: Vec<String>,
}

/// What a 0 or a 1 says, in any of their spellings.
pub(super) fn is_present(written: &str) -> Option<bool> {
    match written.parse::<f64>() {
        Ok(1.0) => Some(true),
        Ok(0.0) => Some(false),
        _ => written.to_ascii_lowercase().parse().ok(),
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

impl LabelList {
    /// From JSON, or from what Python or NumPy prints of a list. `None` for a text that is one label, such as `[urgent]`.
    pub(super) fn parse(written: &str) -> Option<Self> {
        if !written.starts_with(['[', '{', '(']) {
            return None;
        }
        match serde_json::from_str(written) {
            Ok(value) => Self::of_json(&value),
            Err(_) => Some(Self::of_entries(&python_list(written)?)),
        }
    }

    /// From a list, or from an object with 0 or 1 for each name.
    pub(super) fn of_json(value: &Value) -> Option<Self> {
        if let Value::Array(items) = value {
            return Some(Self::of_entries(&items.iter().map(scalar).collect::<Option<Vec<_>>>()?));
        }
        let mut list = Self::default();
        for (name, value) in value.as_object()? {
            let names = if is_present(&scalar(value)?)? { &mut list.entries } else { &mut list.absent };
            names.push(canonical(name.trim()));
        }
        Some(list)
    }

    /// Python splits an empty cell into one empty entry.
    fn of_entries(entries: &[String]) -> Self {
        let entries = entries.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty());
        Self { entries: entries.map(canonical).collect(), absent: Vec::new() }
    }

    /// The entries as a multi-hot vector, if they can be one.
    pub(super) fn as_vector(&self) -> Option<Vec<bool>> {
        if !self.absent.is_empty() {
            return None;
        }
        self.entries.iter().map(|entry| is_present(entry)).collect()
    }
}

/// The entries of `['a', "b's"]`, `['a' 'b']`, `[ 3 12]`, `('a',)` or `{'a'}`.
fn python_list(written: &str) -> Option<Vec<String>> {
    let brackets = [('[', ']'), ('(', ')'), ('{', '}')];
    let mut rest = brackets.into_iter().find_map(|(open, close)| written.strip_prefix(open)?.strip_suffix(close))?;
    let is_gap = |character: char| character == ',' || character.is_whitespace();
    let mut entries = Vec::new();
    loop {
        rest = rest.trim_start_matches(is_gap);
        if rest.is_empty() {
            return Some(entries);
        }
        let (entry, after) = if rest.starts_with(['\'', '"']) {
            python_string(rest)?
        } else {
            let (word, after) = rest.split_at(rest.find(is_gap).unwrap_or(rest.len()));
            // Between other brackets, numbers are more often a class's name, such as `(1)`.
            if !written.starts_with('[') || (word.parse::<f64>().is_err() && is_present(word).is_none()) {
                return None;
            }
            (word.to_owned(), after)
        };
        entries.push(entry);
        rest = after;
    }
}

/// The string with which `text` begins, and what follows it. It knows the escapes that `repr` writes.
fn python_string(text: &str) -> Option<(String, &str)> {
    let mut characters = text.chars();
    let quote = characters.next()?;
    let mut string = String::new();
    loop {
        let character = characters.next()?;
        if character == quote {
            return Some((string, characters.as_str()));
        }
        if character != '\\' {
            string.push(character);
            continue;
        }
        let escape = characters.next()?;
        let mut code = |digits: usize| {
            let digits: String = characters.by_ref().take(digits).collect();
            char::from_u32(u32::from_str_radix(&digits, 16).ok()?)
        };
        string.push(match escape {
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'x' => code(2)?,
            'u' => code(4)?,
            'U' => code(8)?,
            other => other,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::LabelList;

    #[test]
    fn lists_are_read_as_json_python_and_numpy_write_them() {
        for (written, entries) in [
            (r#"["a", " b ", ""]"#, &["a", "b"][..]),
            (r#"['a, b', "it's", 'x\xa0\'y\\']"#, &["a, b", "it's", "x\u{a0}'y\\"]),
            ("['a' 'b'\n 'c']", &["a", "b", "c"]),
            ("[ 3 12]", &["3", "12"]),
            ("[0. 1.]", &["0", "1"]),
            ("[True, False]", &["True", "False"]),
            ("('a',)", &["a"]),
            ("{'a'}", &["a"]),
            (r#"{"a": 1.0, "b": false}"#, &["a"]),
            ("[]", &[]),
        ] {
            assert_eq!(LabelList::parse(written).unwrap().entries, entries, "{written}");
        }
        for one_label in ["a", "[urgent]", "(1)", "[0, 5)", "[1-5]", "['a", "['a]", "[a] [b]", r"['\x", "[", "[[1]]"] {
            assert_eq!(LabelList::parse(one_label), None, "{one_label}");
        }
    }
}
