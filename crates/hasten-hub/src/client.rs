//! Single requests to the Hub, and who sees the token.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use ureq::http::{HeaderValue, Method, Request, Response, Uri, header, request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, AsSendBody, Body};

use crate::repo_id::RepoId;
use crate::response::{accepted, link, number, read_json, status_failure, text, transport_failure};
use crate::retry::Failure;
use crate::settings::Settings;
use crate::stored_tokens::Grant;
use crate::token::Token;
use crate::xet::{Xet, XetFile};
use crate::{Error, names};

const MAX_REDIRECTS: usize = 10;
/// However patient the user is with a slow server, an unreachable one should not keep them from the cache.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The answer to an upload comes only once the send buffer has drained and the server has stored it all.
const SHORTEST_UPLOAD_TIMEOUT: Duration = Duration::from_mins(2);
const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

/// What the Hub says about a file name.
pub(crate) struct Lookup {
    /// The commit that the revision resolved to. Mirrors leave it out for a missing file.
    pub(crate) commit: Option<String>,
    /// `None` if there is no such file.
    pub(crate) blob: Option<Blob>,
}

#[derive(Clone)]
pub(crate) struct Blob {
    pub(crate) etag: String,
    pub(crate) size: Option<u64>,
    /// Where Xet has it, if it is stored there.
    pub(crate) xet: Option<XetFile>,
}

/// Which token a request may carry.
#[derive(Clone, Copy)]
pub(crate) enum Credential<'a> {
    /// The user's, which goes only to the endpoint.
    User,
    /// One that the Hub has issued for another service. It does not follow a redirect away from there.
    Service(&'a HeaderValue),
    /// None, because the address is signed.
    Signed,
}

/// An answer of the API.
pub(crate) struct Page<T> {
    pub(crate) value: T,
    /// The address of the next page, if there is one.
    pub(crate) next: Option<String>,
}

/// A file's contents from byte `start` on.
pub(crate) struct Stream {
    pub(crate) start: u64,
    pub(crate) body: Body,
}

pub(crate) struct Client {
    agent: Agent,
    endpoint: Uri,
    token: Token,
    oauth_client_id: String,
    metadata_timeout: Duration,
    download_timeout: Duration,
    pub(crate) xet: Xet,
}

impl Client {
    pub(crate) fn new(settings: &Settings) -> Self {
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider)
            .build();
        let connect_timeout = Some(settings.metadata_timeout.min(CONNECT_TIMEOUT));
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(settings.proxy.clone())
            .user_agent(concat!("hasten/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Redirects carry metadata and decide who sees the token, so `send` follows them itself.
            .max_redirects(0)
            .timeout_resolve(connect_timeout)
            .timeout_connect(connect_timeout)
            .build();
        Self {
            agent: config.new_agent(),
            endpoint: settings.endpoint.clone(),
            token: Token::new(settings.token.clone()),
            oauth_client_id: settings.oauth_client_id.clone(),
            metadata_timeout: settings.metadata_timeout,
            download_timeout: settings.download_timeout,
            xet: Xet::new(settings.uses_xet),
        }
    }

    /// `path` is below the endpoint, and already escaped.
    pub(crate) fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.endpoint.to_string().trim_end_matches('/'))
    }

    pub(crate) fn file_url(&self, repo: &RepoId, revision: &str, file: &str) -> String {
        let file = utf8_percent_encode(file, ESCAPED_IN_PATH);
        self.url(&format!("{}/resolve/{}/{file}", repo.page(), escape_segment(revision)))
    }

    pub(crate) fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<Page<T>, Failure> {
        let (mut response, from_hub) = self.send(&Method::GET, url, None, Credential::User, |_| false)?;
        if response.status() != 200 {
            return Err(status_failure(&response, from_hub));
        }
        let next = match link(&response, "next") {
            Some(next) => Some(self.resolve(url, next)?),
            None => None,
        };
        Ok(Page { value: read_json(&mut response)?, next })
    }

    /// For a route whose status is its whole answer.
    pub(crate) fn check(&self, url: &str) -> Result<(), Failure> {
        let (response, from_hub) = self.send(&Method::GET, url, None, Credential::User, |_| false)?;
        if response.status().is_success() { Ok(()) } else { Err(status_failure(&response, from_hub)) }
    }

    /// The address that a link in the answer to `url` stands for.
    pub(crate) fn resolve(&self, url: &str, link: &str) -> Result<String, Failure> {
        // A mirror passes on the Hub's own addresses, which may be out of the user's reach.
        if let Some(path) = link.strip_prefix("https://huggingface.co/") {
            return Ok(self.url(path));
        }
        Ok(follow(&url.parse().map_err(|_| bad_address())?, link)?.to_string())
    }

    pub(crate) fn look_up(&self, url: &str) -> Result<Lookup, Failure> {
        let mut commit = None;
        let mut etag = None;
        let mut size = None;
        let mut xet = None;
        let (response, from_hub) = self.send(&Method::HEAD, url, None, Credential::User, |response| {
            let owned = |name| text(response, name).map(str::to_owned);
            commit = commit.take().or_else(|| owned("x-repo-commit"));
            etag = etag.take().or_else(|| owned("x-linked-etag"));
            size = size.or_else(|| number(response, "x-linked-size"));
            xet = xet.take().or_else(|| XetFile::announced_by(response));
            // The redirect for a large file says all there is to know, which saves asking the CDN.
            commit.is_some() && etag.is_some() && size.is_some()
        })?;
        if commit.as_deref().is_some_and(|commit| !names::is_commit(commit)) {
            return Err(Failure::Permanent("its x-repo-commit header is not a commit".into()));
        }
        match (response.status().as_u16(), text(&response, "x-error-code")) {
            (200, _) => size = size.or_else(|| number(&response, "content-length")),
            (300..400, _) => {}
            // A 404 from a CDN, for a file that the Hub has just described, is a fault and not an answer.
            (404, None | Some("EntryNotFound")) if etag.is_none() => return Ok(Lookup { commit, blob: None }),
            _ => return Err(status_failure(&response, from_hub)),
        }
        let etag = etag.as_deref().or_else(|| text(&response, "etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        if !names::is_etag(etag) {
            return Err(Failure::Permanent("it sent no usable etag header".into()));
        }
        Ok(Lookup { commit, blob: Some(Blob { etag: etag.to_owned(), size, xet }) })
    }

    /// Asks for a file from `offset` on. The server may start at zero instead.
    pub(crate) fn stream(&self, url: &str, offset: u64) -> Result<Stream, Failure> {
        let range = (offset > 0).then(|| format!("bytes={offset}-"));
        let (response, from_hub) = self.send(&Method::GET, url, range.as_deref(), Credential::User, |_| false)?;
        let continues =
            text(&response, "content-range").is_some_and(|range| range.starts_with(&format!("bytes {offset}-")));
        match response.status().as_u16() {
            200 => Ok(Stream { start: 0, body: response.into_body() }),
            206 if continues => Ok(Stream { start: offset, body: response.into_body() }),
            206 | 416 if offset > 0 => self.stream(url, 0),
            _ => Err(status_failure(&response, from_hub)),
        }
    }

    /// Asks for the bytes from `first` to `last`, inclusive, of a server other than the Hub.
    pub(crate) fn get_range(
        &self,
        url: &str,
        first: u64,
        last: u64,
        credential: Credential<'_>,
    ) -> Result<Response<Body>, Failure> {
        let range = format!("bytes={first}-{last}");
        let (response, _) = self.send(&Method::GET, url, Some(&range), credential, |_| false)?;
        if response.status().is_success() { Ok(response) } else { Err(status_failure(&response, false)) }
    }

    /// Sends a request that has a body. It follows no redirect.
    pub(crate) fn write(
        &self,
        request: request::Builder,
        credential: Credential<'_>,
        body: impl AsSendBody,
    ) -> Result<Response<Body>, Failure> {
        let uri = request.uri_ref().ok_or_else(bad_address)?.clone();
        let request = self.authorize(request, credential, &uri)?;
        accepted(self.run(request, body, self.download_timeout.max(SHORTEST_UPLOAD_TIMEOUT))?)
    }

    /// Follows redirects until `is_enough` accepts a response. Also tells whether the endpoint itself sent it.
    fn send(
        &self,
        method: &Method,
        url: &str,
        range: Option<&str>,
        credential: Credential<'_>,
        mut is_enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<(Response<Body>, bool), Failure> {
        let timeout = if method == Method::HEAD { self.metadata_timeout } else { self.download_timeout };
        let first_uri: Uri = url.parse().map_err(|_| bad_address())?;
        let mut uri = first_uri.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::builder().method(method).uri(&uri).header(header::ACCEPT_ENCODING, "identity");
            if let Some(range) = range {
                request = request.header(header::RANGE, range);
            }
            let response = self.run(self.authorize(request, credential, &first_uri)?, (), timeout)?;
            if is_enough(&response) || !response.status().is_redirection() {
                return Ok((response, origin(&uri) == origin(&self.endpoint)));
            }
            uri = follow(&uri, text(&response, "location").ok_or_else(bad_address)?)?;
        }
        Err(Failure::Permanent(format!("it redirected more than {MAX_REDIRECTS} times")))
    }

    /// The one place where a token joins a request. `first_uri` is where the request went before any redirect.
    fn authorize(
        &self,
        request: request::Builder,
        credential: Credential<'_>,
        first_uri: &Uri,
    ) -> Result<request::Builder, Failure> {
        let destination = origin(request.uri_ref().ok_or_else(bad_address)?);
        let authorization = match credential {
            Credential::User if destination == origin(&self.endpoint) => self.user_token().map_err(Failure::Local)?,
            Credential::Service(token) if destination == origin(first_uri) => Some(token.clone()),
            _ => None,
        };
        Ok(match authorization {
            Some(authorization) => request.header(header::AUTHORIZATION, authorization),
            None => request,
        })
    }

    /// `timeout` is for a stall, and not for the whole request.
    fn run(
        &self,
        request: request::Builder,
        body: impl AsSendBody,
        timeout: Duration,
    ) -> Result<Response<Body>, Failure> {
        let request = self.agent.configure_request(request.body(body).map_err(|_| bad_address())?);
        let request = request.timeout_per_read(Some(timeout)).timeout_per_write(Some(timeout)).build();
        self.agent.run(request).map_err(transport_failure)
    }

    pub(crate) fn user_token(&self) -> crate::Result<Option<HeaderValue>> {
        self.token.header(|refresh_token| self.refresh(refresh_token))
    }

    /// The endpoint as messages name it.
    pub(crate) fn origin(&self) -> String {
        origin(&self.endpoint)
    }

    /// A repository's page, without any password that the endpoint's address holds.
    pub(crate) fn page(&self, repo: &RepoId) -> String {
        format!("{}{}/{}", self.origin(), self.endpoint.path().trim_end_matches('/'), repo.page())
    }

    /// Trades a refresh token for a new access token (RFC 6749, section 6). It follows no redirect.
    fn refresh(&self, refresh_token: &str) -> crate::Result<Grant> {
        let failed = |cause: String| Error::Network(format!("{} {cause}", origin(&self.endpoint)));
        let url = self.url("oauth/token");
        let request = self.agent.post(url).config().timeout_global(Some(self.download_timeout)).build();
        let form =
            [("grant_type", "refresh_token"), ("refresh_token", refresh_token), ("client_id", &self.oauth_client_id)];
        let mut response = request.send_form(form).map_err(|error| failed(format!("is unavailable: {error}")))?;
        if !response.status().is_success() {
            return Err(failed(format!("answered HTTP {}", response.status())));
        }
        let body = response.body_mut().read_to_vec().map_err(|error| failed(format!("is unavailable: {error}")))?;
        let is_token = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
        match serde_json::from_slice::<Grant>(&body) {
            Ok(grant) if is_token(&grant.access_token) && grant.refresh_token.as_deref().is_none_or(is_token) => {
                Ok(grant)
            }
            _ => Err(failed("answered with no token".into())),
        }
    }

    /// Words a failure that the cache makes up for, so without a remedy.
    pub(crate) fn summarize(&self, failure: &Failure) -> String {
        let endpoint = origin(&self.endpoint);
        match failure {
            Failure::Transient { cause, .. } | Failure::Permanent(cause) | Failure::Rejected { reason: cause, .. } => {
                format!("{endpoint} is unavailable: {cause}")
            }
            Failure::RateLimited { .. } => format!("the rate limit of {endpoint} is reached (HTTP 429)"),
            Failure::Denied { status, .. } => format!("{endpoint} denies access to it (HTTP {status})"),
            Failure::NoRevision => format!("{endpoint} no longer has that revision"),
            Failure::Local(error) => error.to_string(),
        }
    }

    /// Words the last failure to fetch `label`, which is `repo` or one of its files.
    pub(crate) fn explain(&self, failure: Failure, repo: &RepoId, label: &str) -> Error {
        let id = &repo.id;
        let noun = repo.repo_type.noun();
        let local_form = repo.repo_type.local_form();
        let endpoint = origin(&self.endpoint);
        let token = self.token.remedy();
        match failure {
            Failure::Transient { cause, .. } | Failure::Permanent(cause) | Failure::Rejected { reason: cause, .. } => {
                Error::Network(format!(
                    "could not fetch {label} from {endpoint}: {cause}. Check the network, HF_ENDPOINT and any proxy, \
                 or give the path of {local_form} that holds the {noun}"
                ))
            }
            Failure::RateLimited { reset } => Error::Network(format!(
                "could not fetch {label}: the rate limit of {endpoint} is reached (HTTP 429). Try again {}. \
                 The limit is higher with a token (HF_TOKEN)",
                reset.map_or_else(|| "later".to_owned(), |reset| format!("in {} s", reset.as_secs()))
            )),
            Failure::Denied { gated: true, .. } => {
                Error::NotFound(format!("{id} is gated. Ask for access at {endpoint}/{}, and {token}", repo.page()))
            }
            Failure::Denied { status, .. } => Error::NotFound(format!(
                "{id} is neither {local_form} nor a {noun} that {endpoint} offers (HTTP {status}). Check the name; \
                 if the {noun} is private or gated, {token}"
            )),
            Failure::NoRevision => Error::NotFound(format!(
                "{id} has no revision {}. Give one of its branches, tags or commits, which {endpoint}/{} shows",
                repo.revision,
                repo.page()
            )),
            Failure::Local(error) => error,
        }
    }
}

/// The scheme, host and port: what must match for the token to be sent. It never holds a password.
fn origin(uri: &Uri) -> String {
    let port = uri.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", uri.scheme_str().unwrap_or_default(), uri.host().unwrap_or_default())
}

/// Resolves a `Location` or `Link` header against the address that sent it.
fn follow(base: &Uri, location: &str) -> Result<Uri, Failure> {
    let scheme = base.scheme_str().ok_or_else(bad_address)?;
    let authority = base.authority().ok_or_else(bad_address)?;
    let address = if location.starts_with("https://") || location.starts_with("http://") {
        location.to_owned()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/').ok_or_else(bad_address)?.0)
    };
    let next: Uri = address.parse().map_err(|_| bad_address())?;
    if scheme == "https" && next.scheme_str() != Some("https") {
        return Err(Failure::Permanent("it led to an address that is not encrypted".into()));
    }
    Ok(next)
}

fn bad_address() -> Failure {
    Failure::Permanent("it led to an address that is not valid".into())
}

/// A revision such as `refs/pr/1` is one segment of a path.
pub(crate) fn escape_segment(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED_IN_SEGMENT).to_string()
}
