//! JSON requests to one server, which is the only one that sees the credentials.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::Value;
use ureq::http::{HeaderMap, HeaderValue, Method, Request, Uri, header};
use ureq::tls::{RootCerts, TlsConfig, TlsConfigBuilder};
use ureq::{Agent, Proxy};

const TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_EXPLANATION: usize = 300;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A server's address, without any name and password that were in it.
#[derive(Clone)]
pub(super) struct Address {
    /// It has no slash at its end.
    pub(super) url: String,
    /// The host, with any port.
    pub(super) authority: String,
    /// From `user:password@`.
    pub(super) authorization: Option<String>,
    is_https: bool,
}

#[derive(Clone)]
pub(super) struct Client {
    agent: Agent,
    url: String,
    headers: HeaderMap,
}

pub(super) struct Reply {
    pub(super) status: u16,
    /// Null if it is not JSON.
    pub(super) body: Value,
}

/// An empty variable counts as none.
pub(super) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    if value.is_empty() { None } else { Some(value) }
}

pub(super) fn basic_authorization(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// For a part of a path, or a value in a query.
pub(super) fn escaped(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// Trusts what the system trusts.
pub(super) fn default_tls() -> TlsConfigBuilder {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider)
}

impl Address {
    /// `None` unless it is an HTTP or HTTPS address with no query.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let scheme = uri.scheme_str()?;
        // An `@` in the path is from a password with a slash in it, which must not be taken for a host and shown.
        if !matches!(scheme, "http" | "https") || text.contains(['?', '#']) || uri.path().contains('@') {
            return None;
        }
        let mut authority = uri.authority()?.as_str();
        let mut authorization = None;
        if let Some((login, host)) = authority.rsplit_once('@') {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
            authorization = Some(basic_authorization(&decoded(user), &decoded(password)));
            authority = host;
        }
        let after_host = authority.strip_prefix(uri.host()?)?;
        if after_host == authority || (!after_host.is_empty() && uri.port_u16().is_none()) {
            return None;
        }
        Some(Self {
            url: format!("{scheme}://{authority}{}", uri.path().trim_end_matches('/')),
            authority: authority.to_owned(),
            authorization,
            is_https: scheme == "https",
        })
    }

    fn proxy(&self) -> Result<Option<Proxy>, String> {
        let loopback = ["localhost", "127.0.0.1", "[::1]"];
        hasten_hub::proxy_from(variable, self.is_https, &loopback).map_err(|problem| problem + ".")
    }
}

impl Client {
    pub(super) fn new(address: &Address, tls: TlsConfig) -> Result<Self, String> {
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(address.proxy()?)
            .user_agent(concat!("hasten/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // A redirect could take the credentials and the metrics to another host.
            .max_redirects(0)
            .timeout_global(Some(TIMEOUT))
            .build();
        Ok(Self { agent: config.new_agent(), url: address.url.clone(), headers: HeaderMap::new() })
    }

    /// Sends this with every request. `origin` says where the value is from, since an error must not show it.
    pub(super) fn set_header(&mut self, name: &'static str, value: &str, origin: &str) -> Result<(), String> {
        let mut value = HeaderValue::from_str(value)
            .map_err(|_| format!("{origin} has a character that HTTP does not allow. Set it again."))?;
        value.set_sensitive(true);
        self.headers.insert(name, value);
        Ok(())
    }

    pub(super) fn url(&self) -> &str {
        &self.url
    }

    pub(super) fn get(&self, path: &str) -> io::Result<Reply> {
        self.request(Method::GET, path, "")
    }

    pub(super) fn post(&self, path: &str, body: &Value) -> io::Result<Reply> {
        self.request(Method::POST, path, &body.to_string())
    }

    fn request(&self, method: Method, path: &str, body: &str) -> io::Result<Reply> {
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        let response = if body.is_empty() {
            self.agent.run(request.body(()).map_err(io::Error::other)?)
        } else {
            let request = request.header(header::CONTENT_TYPE, "application/json");
            self.agent.run(request.body(body).map_err(io::Error::other)?)
        };
        let no_answer = |error| io::Error::other(format!("{} does not answer ({error})", self.url));
        let mut response = response.map_err(no_answer)?;
        let body = response.body_mut().read_to_vec().map_err(no_answer)?;
        Ok(Reply { status: response.status().as_u16(), body: serde_json::from_slice(&body).unwrap_or_default() })
    }

    /// The body of a reply that says that all went well. `credentials` names what the user can mend.
    pub(super) fn accepted(&self, reply: Reply, credentials: &str) -> io::Result<Value> {
        let Reply { status, body } = reply;
        // MLflow explains itself in the first place, and GraphQL in the second, even with a status of 200.
        let graphql_error = body["errors"][0]["message"].as_str();
        let explanation = body["message"].as_str().or(graphql_error);
        let problem = match (status, explanation) {
            (200..=299, _) if graphql_error.is_none() => return Ok(body),
            (300..=399, _) => format!("redirects ({status}), which hasten does not follow. Give its final address"),
            // Its own words could quote the credentials.
            (401 | 403, _) => format!("denies access ({status}). Check {credentials}"),
            (_, Some(text)) => format!("says: {}", text.chars().take(LONGEST_EXPLANATION).collect::<String>()),
            (_, None) => format!("answers with the status {status}"),
        };
        Err(io::Error::other(format!("{} {problem}", self.url)))
    }

    /// The text at a JSON pointer in a reply's body.
    pub(super) fn text_in(&self, body: &Value, pointer: &str) -> io::Result<String> {
        match body.pointer(pointer).and_then(Value::as_str) {
            Some(text) => Ok(text.to_owned()),
            None => Err(io::Error::other(format!("{} gave an answer without {pointer}. Check the address", self.url))),
        }
    }
}
