//! An object of a JSON config, from which keys are taken so that none is passed over unseen.

use serde_json::{Map, Value};

pub(super) struct Section {
    /// The object's dotted path with a final dot, or empty at the top.
    path: String,
    keys: Map<String, Value>,
}

impl Section {
    pub(super) fn top(keys: Map<String, Value>) -> Self {
        Self { path: String::new(), keys }
    }

    pub(super) fn name(&self, key: &str) -> String {
        format!("{}{key}", self.path)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.keys.get(key).is_some_and(|value| !value.is_null())
    }

    /// A key that is absent, null or `"auto"` has no value.
    pub(super) fn take<T>(
        &mut self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let Some(value) = self.keys.shift_remove(key).filter(|value| !value.is_null() && value != "auto") else {
            return Ok(None);
        };
        if let Some(parsed) = read(&value) {
            return Ok(Some(parsed));
        }
        let shown: String = value.to_string().chars().take(60).collect();
        Err(format!("{} is {shown}, and must be {expected}", self.name(key)))
    }

    pub(super) fn section(&mut self, key: &str) -> Result<Self, String> {
        let keys = self.take(key, "an object", |value| value.as_object().cloned())?;
        Ok(Self { path: format!("{}.", self.name(key)), keys: keys.unwrap_or_default() })
    }

    pub(super) fn text(&mut self, key: &str) -> Result<Option<String>, String> {
        self.take(key, "a string", |value| value.as_str().map(str::to_lowercase))
    }

    pub(super) fn flag(&mut self, key: &str) -> Result<Option<bool>, String> {
        self.take(key, "true or false", Value::as_bool)
    }

    pub(super) fn number(&mut self, key: &str) -> Result<Option<f64>, String> {
        self.take(key, "a number, 0 or more", |value| value.as_f64().filter(|number| *number >= 0.0))
    }

    /// People write counts as `1e3`.
    pub(super) fn count(&mut self, key: &str, minimum: u8) -> Result<Option<usize>, String> {
        let whole = |value: &Value| {
            value.as_f64().filter(|number| number.fract() == 0.0 && (minimum.into()..1e15).contains(number))
        };
        Ok(self.take(key, &format!("a whole number, {minimum} or more"), whole)?.map(|number| number as usize))
    }

    /// Takes those of `keys` that are there, and gives the names of the ones that ask for something.
    pub(super) fn take_all(&mut self, keys: &[&str]) -> Vec<String> {
        let mut names = Vec::new();
        for key in keys {
            if self.keys.shift_remove(*key).is_some_and(|value| is_active(&value)) {
                names.push(self.name(key));
            }
        }
        names
    }

    /// The names of the keys that are left and ask for something, but for comments.
    pub(super) fn rest(self) -> Vec<String> {
        let active = self.keys.iter().filter(|(key, value)| !key.starts_with(['_', '#']) && is_active(value));
        active.map(|(key, _)| self.name(key)).collect()
    }
}

/// Whether a value asks for something: it is not off, `"auto"`, disabled or empty.
fn is_active(value: &Value) -> bool {
    let is_off = |value: &Value| value.is_null() || *value == false || value == "auto";
    !is_off(value) && !value.get("enabled").is_some_and(is_off) && value.as_object().is_none_or(|keys| !keys.is_empty())
}
