//! OmegaConf's `${other.key}`, which torchtune fills in after the overrides.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::overrides::pointer;

const MOST_DEPTH: usize = 64;
/// Keys that each refer twice to the next would otherwise grow without bound.
const MOST_BYTES: usize = 4 << 20;

struct Resolver<'a> {
    config: &'a Value,
    variables: BTreeSet<String>,
    bytes: usize,
}

/// Gives the config with every reference filled in, and the keys that were referred to.
pub(crate) fn resolve(config: &Value) -> Result<(Value, BTreeSet<String>), String> {
    let mut resolver = Resolver { config, variables: BTreeSet::new(), bytes: 0 };
    let filled = resolver.resolve(config, 0)?;
    Ok((filled, resolver.variables))
}

impl Resolver<'_> {
    fn resolve(&mut self, value: &Value, depth: usize) -> Result<Value, String> {
        self.bytes += size_of::<Value>() + value.as_str().map_or(0, str::len);
        if depth > MOST_DEPTH || self.bytes > MOST_BYTES {
            return Err("its `${...}` references go round in a circle, or grow too large.".to_owned());
        }
        match value {
            Value::String(text) => self.fill_in(text, depth),
            Value::Array(items) => items.iter().map(|item| self.resolve(item, depth + 1)).collect(),
            Value::Object(fields) => {
                let mut resolved = Map::new();
                for (name, field) in fields {
                    self.bytes += name.len();
                    resolved.insert(name.clone(), self.resolve(field, depth + 1)?);
                }
                Ok(resolved.into())
            }
            _ => Ok(value.clone()),
        }
    }

    fn fill_in(&mut self, text: &str, depth: usize) -> Result<Value, String> {
        let mut filled = String::new();
        let mut rest = text;
        while let Some((before, reference)) = rest.split_once("${")
            && let Some((key, after)) = reference.split_once('}')
        {
            // A missing key or a resolver, such as `${oc.env:HOME}`, is refused only where its value is needed.
            let Some(target) = self.config.pointer(&pointer(key.trim())) else { return Ok(text.into()) };
            self.variables.insert(key.trim().to_owned());
            let value = self.resolve(target, depth + 1)?;
            // A reference by itself keeps its value's type.
            if rest == text && before.is_empty() && after.is_empty() {
                return Ok(value);
            }
            filled.push_str(before);
            filled.push_str(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
            rest = after;
        }
        Ok((filled + rest).into())
    }
}
