//! Makes users' text mean nothing but text in each language that we write.

/// For an element's content or a quoted attribute.
pub(super) fn html(text: &str) -> String {
    rewrite(text, |character| match character {
        '&' => Some("&amp;".into()),
        '<' => Some("&lt;".into()),
        '>' => Some("&gt;".into()),
        '"' | '\'' => Some(format!("&#{};", u32::from(character))),
        _ => (character.is_control() && !character.is_ascii_whitespace()).then(|| "\u{fffd}".into()),
    })
}

/// For the middle of a line or a table's cell.
pub(super) fn markdown(text: &str) -> String {
    rewrite(text, |character| match character {
        '&' | '<' | '>' => Some(html(&character.to_string())),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' => Some(format!("\\{character}")),
        _ => is_unprintable(character).then(|| " ".into()),
    })
}

/// A string on one line, which YAML and Python read alike.
pub(super) fn quoted(text: &str) -> String {
    let content = rewrite(text, |character| match character {
        '"' | '\\' | '\n' | '\t' => Some(character.escape_default().to_string()),
        _ => is_unprintable(character).then(|| format!("\\u{:04x}", u32::from(character))),
    });
    format!("\"{content}\"")
}

/// What YAML refuses, or some reader takes for the end of a line.
fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn rewrite(text: &str, replacement: impl Fn(char) -> Option<String>) -> String {
    let mut rewritten = String::with_capacity(text.len());
    for character in text.chars() {
        match replacement(character) {
            Some(replacement) => rewritten.push_str(&replacement),
            None => rewritten.push(character),
        }
    }
    rewritten
}
