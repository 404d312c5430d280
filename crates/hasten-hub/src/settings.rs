//! The environment variables, read once.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ureq::Proxy;
use ureq::http::Uri;

use crate::token::{TokenSource, bearer};
use crate::{Error, Result, proxy_from};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// People write huge timeouts to mean "never", and those overflow clocks and socket options.
const LONGEST_TIMEOUT_SECONDS: f64 = 86_400.0;
/// The public id of `hf auth login`. A refresh token is valid only with the id that it was issued to.
const OAUTH_CLIENT_ID: &str = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";

pub(crate) struct Settings {
    pub(crate) home: Option<PathBuf>,
    /// Absent when no variable says where it is, which only matters for a model on the Hub.
    pub(crate) cache: Option<PathBuf>,
    /// Where unfinished uploads are recorded.
    pub(crate) uploads: Option<PathBuf>,
    pub(crate) endpoint: Uri,
    pub(crate) token: TokenSource,
    pub(crate) oauth_client_id: String,
    pub(crate) proxy: Option<Proxy>,
    /// The variable that forbids requests, if one does.
    pub(crate) offline_by: Option<&'static str>,
    pub(crate) uses_xet: bool,
    pub(crate) metadata_timeout: Duration,
    pub(crate) download_timeout: Duration,
}

impl Settings {
    pub(crate) fn read(lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variables = Variables(lookup);
        let hf_home = variables.path("HF_HOME").or_else(|| {
            let caches = variables.path("XDG_CACHE_HOME").or_else(|| Some(variables.home()?.join(".cache")))?;
            Some(caches.join("huggingface"))
        });
        let endpoint = variables.endpoint()?;
        let cache = variables.path("HF_HUB_CACHE").or_else(|| variables.path("HUGGINGFACE_HUB_CACHE"));
        Ok(Self {
            home: variables.home(),
            cache: cache.or_else(|| Some(hf_home.as_ref()?.join("hub"))),
            uploads: hf_home.as_ref().map(|home| home.join("hasten-uploads")),
            token: variables.token(hf_home.as_deref())?,
            oauth_client_id: variables.text("HF_DEVICE_CODE_OAUTH_CLIENT_ID").unwrap_or_else(|| OAUTH_CLIENT_ID.into()),
            proxy: variables.proxy(&endpoint)?,
            endpoint,
            offline_by: variables.offline_by()?,
            uses_xet: !variables.switch("HF_HUB_DISABLE_XET")?,
            metadata_timeout: variables.timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: variables.timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

/// Expands a leading `~`, which no shell has done for a path in a config file.
pub(crate) fn expand_home(path: &Path, home: Option<&Path>) -> PathBuf {
    match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}

/// An environment in which an empty variable counts as unset.
struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn raw(&self, name: &str) -> Option<OsString> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn text(&self, name: &str) -> Option<String> {
        self.raw(name).map(|value| value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn home(&self) -> Option<PathBuf> {
        self.raw("HOME").map(PathBuf::from)
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        Some(expand_home(Path::new(&self.raw(name)?), self.home().as_deref()))
    }

    fn switch(&self, name: &str) -> Result<bool> {
        let Some(value) = self.text(name) else { return Ok(false) };
        match value.to_ascii_lowercase().as_str() {
            "1" | "on" | "true" | "yes" => Ok(true),
            "0" | "off" | "false" | "no" => Ok(false),
            _ => Err(Error::Invalid(format!("{name} must be 1 or 0, not {value:?}"))),
        }
    }

    fn timeout(&self, name: &str) -> Result<Duration> {
        let Some(value) = self.text(name) else { return Ok(DEFAULT_TIMEOUT) };
        match value.parse::<f64>() {
            Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT_SECONDS))),
            _ => Err(Error::Invalid(format!("{name} must be a positive number of seconds, not {value:?}"))),
        }
    }

    fn endpoint(&self) -> Result<Uri> {
        let Some(value) = self.text("HF_ENDPOINT") else { return Ok(Uri::from_static("https://huggingface.co")) };
        value
            .parse::<Uri>()
            .ok()
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none())
            // The value is not repeated because an address may hold a password.
            .ok_or_else(|| Error::Invalid("HF_ENDPOINT must be an address such as https://huggingface.co".into()))
    }

    fn token(&self, hf_home: Option<&Path>) -> Result<TokenSource> {
        if self.switch("HF_HUB_DISABLE_IMPLICIT_TOKEN")? {
            return Ok(TokenSource::Forbidden);
        }
        for name in ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"] {
            if let Some(token) = self.text(name) {
                return Ok(TokenSource::Fixed(Some(bearer(&token, name)?)));
            }
        }
        let file = self.path("HF_TOKEN_PATH").or_else(|| Some(hf_home?.join("token")));
        Ok(file.map_or(TokenSource::Fixed(None), TokenSource::File))
    }

    /// The first of the two variables that is set decides, as in `huggingface_hub`.
    fn offline_by(&self) -> Result<Option<&'static str>> {
        match ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| self.text(name).is_some()) {
            Some(name) => Ok(self.switch(name)?.then_some(name)),
            None => Ok(None),
        }
    }

    fn proxy(&self, endpoint: &Uri) -> Result<Option<Proxy>> {
        proxy_from(|name| self.text(name), endpoint.scheme_str() != Some("http"), &[]).map_err(Error::Invalid)
    }
}
