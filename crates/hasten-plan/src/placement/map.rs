//! Places, and the map from a model's names to them.

use std::fmt;
use std::str::FromStr;

/// Where weights are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    /// The accelerator of this number.
    Device(usize),
    /// Host memory.
    Cpu,
    /// The model's own files.
    Disk,
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(number) => number.fmt(formatter),
            Self::Cpu => formatter.write_str("cpu"),
            Self::Disk => formatter.write_str("disk"),
        }
    }
}

impl FromStr for Place {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "cpu" => Ok(Self::Cpu),
            "disk" => Ok(Self::Disk),
            number => number
                .parse()
                .map(Self::Device)
                .or(Err(format!("`{number}` is not a place; a place is a device's number, cpu or disk"))),
        }
    }
}

impl Place {
    pub(super) fn in_words(self) -> String {
        if let Self::Device(number) = self { format!("device {number}") } else { self.to_string() }
    }
}

/// Dotted names of modules or tensors, each with its place. The empty name is the whole model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceMap(pub Vec<(String, Place)>);

impl DeviceMap {
    /// The place of the longest name that covers this one.
    pub fn place_of(&self, name: &str) -> Option<Place> {
        self.0
            .iter()
            .filter(|(entry, _)| covers(entry, name))
            .max_by_key(|(entry, _)| entry.len())
            .map(|(_, place)| *place)
    }
}

pub(super) fn covers(entry: &str, name: &str) -> bool {
    entry.is_empty() || name.strip_prefix(entry).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// A JSON object, or `NAME=PLACE` with commas between.
impl FromStr for DeviceMap {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.trim_start().starts_with('{') {
            return Self::from_pairs(text);
        }
        Self::from_json(text)
    }
}

impl DeviceMap {
    fn from_pairs(text: &str) -> Result<Self, String> {
        let mut entries = Vec::new();
        for entry in text.split(',') {
            let Some((name, place)) = entry.split_once('=') else { return Err(format!("`{entry}` is not NAME=PLACE")) };
            entries.push((name.trim().to_owned(), place.parse()?));
        }
        Ok(Self(entries))
    }

    fn from_json(text: &str) -> Result<Self, String> {
        let object: serde_json::Map<_, _> =
            serde_json::from_str(text).map_err(|error| format!("it is not a JSON object: {error}"))?;
        let mut entries = Vec::new();
        for (name, value) in object {
            let place = match value.as_str() {
                Some(place) => place.parse()?,
                None => value.to_string().parse()?,
            };
            entries.push((name, place));
        }
        Ok(Self(entries))
    }
}
