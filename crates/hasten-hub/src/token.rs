//! The user's token: where it comes from, and renewing the one of a browser login.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, UNIX_EPOCH};

use ureq::http::HeaderValue;

use crate::stored_tokens::{Grant, Login};
use crate::{Error, Result, atomic};
use hasten_terminal::note;

/// As in `huggingface_hub`, a token is renewed on its last day.
const RENEWAL_MARGIN_SECONDS: u64 = 24 * 3600;
const RECHECK_INTERVAL: Duration = Duration::from_mins(5);

#[derive(Clone)]
pub(crate) enum TokenSource {
    /// `HF_HUB_DISABLE_IMPLICIT_TOKEN` is on.
    Forbidden,
    /// A variable's token, or none.
    Fixed(Option<HeaderValue>),
    File(PathBuf),
}

pub(crate) struct Token {
    source: TokenSource,
    /// What the file last gave, and when.
    latest: Mutex<Option<(Option<HeaderValue>, Instant)>>,
}

impl Token {
    pub(crate) fn new(source: TokenSource) -> Self {
        Self { source, latest: Mutex::default() }
    }

    /// The `Authorization` header. `refresh` trades a refresh token for a new grant.
    pub(crate) fn header(&self, refresh: impl FnOnce(&str) -> Result<Grant>) -> Result<Option<HeaderValue>> {
        let path = match &self.source {
            TokenSource::Forbidden => return Ok(None),
            TokenSource::Fixed(header) => return Ok(header.clone()),
            TokenSource::File(path) => path,
        };
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((header, read_at)) = &*latest
            && read_at.elapsed() < RECHECK_INTERVAL
        {
            return Ok(header.clone());
        }
        let header = match read_renewed(path, refresh)? {
            Some(token) => Some(bearer(&token, path.display())?),
            None => None,
        };
        *latest = Some((header.clone(), Instant::now()));
        Ok(header)
    }

    /// What to do about a model that the Hub denies.
    pub(crate) fn remedy(&self) -> &'static str {
        let latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        match (&self.source, &*latest) {
            (TokenSource::Forbidden, _) => "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which forbids sending a token",
            (TokenSource::Fixed(Some(_)), _) | (_, Some((Some(_), _))) => {
                "check that your token (HF_TOKEN or the token file) is valid and may read it"
            }
            _ => "set HF_TOKEN to a token that may read it",
        }
    }
}

/// `place` says where the token was found.
pub(crate) fn bearer(token: &str, place: impl std::fmt::Display) -> Result<HeaderValue> {
    let invalid = || Error::Invalid(format!("the token in {place} has characters that no token has"));
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(invalid());
    }
    let mut header = HeaderValue::from_str(&format!("Bearer {token}")).map_err(|_| invalid())?;
    header.set_sensitive(true);
    Ok(header)
}

fn read_token(path: &Path) -> Result<Option<String>> {
    match fs_err::read(path) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|token| !token.is_empty())),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(Error::Disk(error)),
    }
}

/// The token file's token, renewed first if it is a browser login's and about to expire.
fn read_renewed(path: &Path, refresh: impl FnOnce(&str) -> Result<Grant>) -> Result<Option<String>> {
    let stored_tokens = path.with_file_name("stored_tokens");
    if !stored_tokens.is_file() {
        return read_token(path);
    }
    // A refresh token may serve only once, so processes take turns, under `huggingface_hub`'s own lock. Where the lock
    // cannot be made, a new token could not be stored either.
    let lock = atomic::lock(&path.with_file_name("stored_tokens.lock"), || {});
    let Some(token) = read_token(path)? else { return Ok(None) };
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let login = match Login::find(&stored_tokens, &token) {
        Ok(Some(login)) if login.expires_at <= now + RENEWAL_MARGIN_SECONDS => login,
        Ok(_) => return Ok(Some(token)),
        Err(error) => {
            note(format_args!("Warning: cannot tell whether your Hugging Face token needs renewing: {error}"));
            return Ok(Some(token));
        }
    };
    let renewed = lock.and_then(|_held| {
        let grant = refresh(&login.refresh_token)?;
        login.store(&grant, now)?;
        atomic::write_secret(path, grant.access_token.as_bytes())?;
        Ok(grant.access_token)
    });
    match renewed {
        Ok(token) => Ok(Some(token)),
        Err(error) if login.expires_at > now => {
            note(format_args!("Warning: your Hugging Face login expires within a day, and was not renewed: {error}"));
            Ok(Some(token))
        }
        Err(error) => {
            note(format_args!(
                "Warning: your Hugging Face login has expired, and was not renewed: {error}. No token is sent. \
                 For private and gated models, run `hf auth login`."
            ));
            Ok(None)
        }
    }
}
