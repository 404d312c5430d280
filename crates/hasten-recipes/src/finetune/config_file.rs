//! Reading the YAML of `--config`. A problem is worded to follow the file's name.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use hasten_configs::Tool;
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, Error, UserMessageFormatter};

const LARGEST_CONFIG: u64 = 1 << 20;

/// The keys and values of a config, and the tool that it was written for, unless that is hasten.
pub(super) struct Content {
    pub(super) tool: Option<Tool>,
    pub(super) entries: Map<String, Value>,
}

pub(super) fn read_text(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(LARGEST_CONFIG + 1).read_to_string(&mut text));
    let length = read.map_err(|error| format!("cannot read the config: {error}"))?;
    if length as u64 > LARGEST_CONFIG {
        return Err("a config may hold at most 1 MiB. Is this the data file?".to_owned());
    }
    Ok(text)
}

pub(super) fn parse(text: &str) -> Result<Content, String> {
    let content = parse_mapping(text, DuplicateKeyPolicy::Error).or_else(|problem| {
        // Axolotl takes a repeated key's last value, and some of its own examples count on that.
        let lenient = parse_mapping(text, DuplicateKeyPolicy::LastWins);
        lenient.ok().filter(|content| content.tool == Some(Tool::Axolotl)).ok_or(problem)
    })?;
    let mut spellings = HashMap::new();
    for key in content.entries.keys() {
        if let Some(earlier) = spellings.insert(key.replace('-', "_"), key) {
            return Err(format!("the key `{earlier}` is given twice, once as `{key}`. Remove one of them."));
        }
    }
    Ok(content)
}

fn parse_mapping(text: &str, duplicate_keys: DuplicateKeyPolicy) -> Result<Content, String> {
    // Without `strict_booleans`, a column named `no` would be read as false.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false, duplicate_keys: duplicate_keys };
    match serde_saphyr::from_str_with_options(text, options).map_err(|error| describe(&error))? {
        Value::Object(entries) => Ok(Content { tool: Tool::detect(&entries), entries }),
        _ => Err("a config is a mapping, with lines such as `batch_size: 16`".to_owned()),
    }
}

/// The parser's own messages are for programmers, and name its options.
fn describe(error: &Error) -> String {
    match error {
        Error::DuplicateMappingKey { key, location } => format!(
            "the key `{}` is given twice, the second time on line {}. Remove one of them.",
            key.as_deref().unwrap_or_default().escape_debug(),
            location.line()
        ),
        _ => format!(
            "this is not valid YAML: {}. Check the indentation, and put quotes around a text that has `: ` or `#` in it.",
            error.render_with_formatter(&UserMessageFormatter)
        ),
    }
}
