//! Typed reading of a JSON config, with errors that name the file and the key.

use hasten::{Error, Problem, Remedy, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::saved::CONFIG_FILE;

/// Far above any real dimension, and small enough that products of a few cannot overflow.
const MAX_SIZE: u64 = 1 << 24;
const MAX_LAYERS: usize = 4096;

/// A JSON object. A key that is null counts as absent.
#[derive(Clone, Default)]
pub(crate) struct JsonConfig {
    /// Where the object is from, for messages.
    origin: String,
    pub(crate) map: Map<String, Value>,
}

impl JsonConfig {
    pub(crate) fn new(origin: String, map: Map<String, Value>) -> Self {
        Self { origin, map }
    }

    /// With the keys of `defaults` that it lacks. A key that is null stays so, as in transformers.
    pub(crate) fn with_defaults(&self, defaults: &Value) -> Self {
        let mut config = self.clone();
        for (key, value) in defaults.as_object().into_iter().flatten() {
            config.map.entry(key).or_insert_with(|| value.clone());
        }
        config
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        self.map.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::refused(format!("{}: {problem}", self.origin))
    }

    /// For a key whose value is valid elsewhere, and would be wrong to ignore.
    pub(crate) fn unsupported(&self, key: &str, supported: &str) -> Error {
        let value = self.get(key).unwrap_or(&Value::Null);
        let cause =
            format!("{}: {key} is {value}, which hasten does not implement. It supports {supported}.", self.origin);
        // transformers can take the place of an architecture, and of nothing else that has a config.
        if self.origin.starts_with(CONFIG_FILE) {
            return Error::Refused(Problem::new(cause, Remedy::UseTransformers));
        }
        Error::refused(cause)
    }

    /// Refuses any of these options that is switched on.
    pub(crate) fn forbid(&self, keys: &[&str]) -> Result<()> {
        let is_on = |value: &Value| match value {
            Value::Bool(flag) => *flag,
            Value::Array(list) => !list.is_empty(),
            Value::Object(map) => !map.is_empty(),
            _ => true,
        };
        match keys.iter().find(|key| self.get(key).is_some_and(is_on)) {
            Some(key) => Err(self.unsupported(key, "models without that option")),
            None => Ok(()),
        }
    }

    fn read<'a, T>(&'a self, key: &str, kind: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match convert(value) {
            Some(converted) => Ok(Some(converted)),
            None => Err(self.error(format_args!("{key} must be {kind}, not {value}"))),
        }
    }

    /// Any type that serde reads, with serde's words for a value of another.
    pub(crate) fn parse<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match serde_json::from_value(value.clone()) {
            Ok(parsed) => Ok(Some(parsed)),
            Err(error) => Err(self.error(format_args!("{key}: {error}"))),
        }
    }

    pub(crate) fn required<T>(&self, key: &str, read: impl Fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.error(format_args!("{key} is missing")))
    }

    pub(crate) fn size(&self, key: &str) -> Result<Option<usize>> {
        let in_range = |value: &Value| Some(value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size))? as usize);
        self.read(key, &format!("a whole number from 1 to {MAX_SIZE}"), in_range)
    }

    /// As [`Self::size`], where 0 also means none.
    pub(crate) fn size_unless_zero(&self, key: &str) -> Result<Option<usize>> {
        if self.get(key).is_some_and(|value| value == 0) { Ok(None) } else { self.size(key) }
    }

    pub(crate) fn layer_count(&self, key: &str) -> Result<Option<usize>> {
        let in_range = |value: &Value| Some(value.as_u64()? as usize).filter(|count| (1..=MAX_LAYERS).contains(count));
        self.read(key, &format!("a whole number from 1 to {MAX_LAYERS}"), in_range)
    }

    pub(crate) fn integer(&self, key: &str) -> Result<Option<i64>> {
        self.read(key, "a whole number", Value::as_i64)
    }

    pub(crate) fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number above 0", |value| value.as_f64().filter(|number| *number > 0.0))
    }

    pub(crate) fn rate(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "at least 0 and below 1", |value| value.as_f64().filter(|rate| (0.0..1.0).contains(rate)))
    }

    pub(crate) fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", Value::as_bool)
    }

    pub(crate) fn string(&self, key: &str) -> Result<Option<String>> {
        self.read(key, "a string", |value| value.as_str().map(str::to_owned))
    }

    pub(crate) fn strings(&self, key: &str) -> Result<Option<Vec<String>>> {
        let strings = |value: &Value| value.as_array()?.iter().map(|item| item.as_str().map(str::to_owned)).collect();
        self.read(key, "a list of strings", strings)
    }

    pub(crate) fn object(&self, key: &str) -> Result<Option<Self>> {
        self.read(key, "an object", |value| {
            Some(Self::new(format!("{}, in {key}", self.origin), value.as_object()?.clone()))
        })
    }
}
