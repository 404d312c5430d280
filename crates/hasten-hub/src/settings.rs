//! The environment variables, read once.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ureq::Proxy;
use ureq::http::{HeaderValue, Uri};

use crate::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// People write huge timeouts to mean "never", and those overflow clocks and socket options.
const LONGEST_TIMEOUT_SECONDS: f64 = 86_400.0;

pub(crate) struct Settings {
    pub(crate) home: Option<PathBuf>,
    /// Absent when no variable says where it is, which only matters for a model on the Hub.
    pub(crate) cache: Option<PathBuf>,
    pub(crate) endpoint: Uri,
    pub(crate) authorization: Option<HeaderValue>,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) offline: bool,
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
        Ok(Self {
            home: variables.home(),
            cache: variables.path("HF_HUB_CACHE").or_else(|| Some(hf_home.as_ref()?.join("hub"))),
            authorization: variables.authorization(hf_home.as_deref())?,
            proxy: variables.proxy(&endpoint)?,
            endpoint,
            offline: variables.switch("HF_HUB_OFFLINE")?,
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

    fn authorization(&self, hf_home: Option<&Path>) -> Result<Option<HeaderValue>> {
        let (token, place) = if let Some(token) = self.text("HF_TOKEN") {
            (token, "HF_TOKEN".to_owned())
        } else if let Some(path) = self.path("HF_TOKEN_PATH").or_else(|| Some(hf_home?.join("token"))) {
            match fs_err::read(&path) {
                Ok(bytes) => (String::from_utf8_lossy(&bytes).trim().to_owned(), path.display().to_string()),
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                    return Ok(None);
                }
                Err(error) => return Err(Error::Disk(error)),
            }
        } else {
            return Ok(None);
        };
        if token.is_empty() {
            return Ok(None);
        }
        let mut header = HeaderValue::from_str(&format!("Bearer {token}"))
            .ok()
            .filter(|_| token.bytes().all(|byte| byte.is_ascii_graphic()))
            .ok_or_else(|| Error::Invalid(format!("the token in {place} has characters that no token has")))?;
        header.set_sensitive(true);
        Ok(Some(header))
    }

    /// `ureq` can read these itself, but it ignores the scheme and skips a malformed address without a word.
    fn proxy(&self, endpoint: &Uri) -> Result<Option<Proxy>> {
        let names = match endpoint.scheme_str() {
            Some("http") => ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"],
            _ => ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        };
        let Some((name, address)) = names.into_iter().find_map(|name| Some((name, self.text(name)?))) else {
            return Ok(None);
        };
        let invalid = |_| Error::Invalid(format!("{name} must be an address such as http://proxy.example:3128"));
        let parsed = Proxy::new(&address).map_err(invalid)?;
        let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
        if let Some(username) = parsed.username() {
            proxy = proxy.username(username);
        }
        if let Some(password) = parsed.password() {
            proxy = proxy.password(password);
        }
        let exempt = self.text("no_proxy").or_else(|| self.text("NO_PROXY")).unwrap_or_default();
        for host in exempt.split(',').map(str::trim).filter(|host| !host.is_empty()) {
            // As in curl, a name also exempts its subdomains.
            proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
        }
        proxy.build().map(Some).map_err(invalid)
    }
}
