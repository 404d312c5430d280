//! Reading the YAML of `--config`. A problem is worded to follow the file's name.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};
use serde_saphyr::{Error, UserMessageFormatter};

const LARGEST_CONFIG: u64 = 1 << 20;

/// The config's keys and values.
pub(super) fn read(path: &Path) -> Result<Map<String, Value>, String> {
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(LARGEST_CONFIG + 1).read_to_string(&mut text));
    let length = read.map_err(|error| format!("cannot read the config: {error}"))?;
    if length as u64 > LARGEST_CONFIG {
        return Err("a config may hold at most 1 MiB. Is this the data file?".to_owned());
    }
    if text.lines().any(|line| line.trim_start().starts_with("_component_:")) {
        return Err(
            "this is a torchtune config, which names Python classes. hasten's keys are its flags' names: start \
                    from a file in recipes/."
                .to_owned(),
        );
    }
    // Without `strict_booleans`, a column named `no` would be read as false.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let content = serde_saphyr::from_str_with_options(&text, options).map_err(|error| describe(&error))?;
    let Value::Object(entries) = content else {
        return Err("a config is a mapping, with lines such as `batch_size: 16`".to_owned());
    };
    let mut spellings = HashMap::new();
    for key in entries.keys() {
        if let Some(earlier) = spellings.insert(key.replace('-', "_"), key) {
            return Err(format!("the key `{earlier}` is given twice, once as `{key}`. Remove one of them."));
        }
    }
    Ok(entries)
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
