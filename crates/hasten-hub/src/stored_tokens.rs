//! `stored_tokens`, the INI file in which `hf auth login` keeps a section for each login.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::{Error, Result, atomic};

/// The Hub's answer to a refresh token.
#[derive(Deserialize)]
pub(crate) struct Grant {
    pub(crate) access_token: String,
    /// Present if the old one is used up.
    pub(crate) refresh_token: Option<String>,
    expires_in: Option<u64>,
}

/// A browser login, whose token expires.
pub(crate) struct Login {
    pub(crate) refresh_token: String,
    /// In Unix time.
    pub(crate) expires_at: u64,
    path: PathBuf,
    /// The whole file, so that the other logins are written back as they were.
    sections: Vec<Vec<String>>,
    index: usize,
}

impl Login {
    /// The browser login that `token` belongs to, if any.
    pub(crate) fn find(path: &Path, token: &str) -> Result<Option<Self>> {
        let text = fs_err::read_to_string(path).map_err(Error::Disk)?;
        let lines: Vec<String> = text.lines().map(str::to_owned).collect();
        let sections: Vec<Vec<String>> = lines.chunk_by(|_, next| !next.starts_with('[')).map(Vec::from).collect();
        let Some(index) = sections.iter().position(|section| value(section, "hf_token") == Some(token)) else {
            return Ok(None);
        };
        let refresh_token = value(&sections[index], "refresh_token").map(str::to_owned);
        let expires_at = value(&sections[index], "expires_at").and_then(|seconds| seconds.parse().ok());
        let (Some(refresh_token), Some(expires_at)) = (refresh_token, expires_at) else { return Ok(None) };
        Ok(Some(Self { refresh_token, expires_at, path: path.to_owned(), sections, index }))
    }

    /// Replaces this login's tokens in the file. `now` is in Unix time.
    pub(crate) fn store(&self, grant: &Grant, now: u64) -> Result<()> {
        let mut text = String::new();
        for (index, section) in self.sections.iter().enumerate() {
            for line in section {
                let key = if index == self.index { key_and_value(line).map(|(key, _)| key) } else { None };
                let new_line = match (key, &grant.refresh_token, grant.expires_in) {
                    (Some("hf_token"), ..) => format!("hf_token = {}\n", grant.access_token),
                    (Some("refresh_token"), Some(token), _) => format!("refresh_token = {token}\n"),
                    (Some("expires_at"), _, Some(seconds)) => format!("expires_at = {}\n", now.saturating_add(seconds)),
                    (Some("expires_at"), _, None) => String::new(),
                    _ => format!("{line}\n"),
                };
                text.push_str(&new_line);
            }
        }
        atomic::write_secret(&self.path, text.as_bytes())
    }
}

fn key_and_value(line: &str) -> Option<(&str, &str)> {
    line.split_once('=').map(|(key, value)| (key.trim(), value.trim()))
}

fn value<'a>(section: &'a [String], wanted: &str) -> Option<&'a str> {
    section.iter().filter_map(|line| key_and_value(line)).find(|(key, _)| *key == wanted).map(|(_, value)| value)
}
