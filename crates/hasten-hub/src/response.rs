//! Reading an answer: its headers, its JSON, and the failure that it stands for.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Body;
use ureq::http::{Response, header};

use crate::retry::Failure;

const LONGEST_ANSWER_BYTES: u64 = 100_000_000;
const LONGEST_REASON_CHARACTERS: usize = 500;

pub(crate) fn transport_failure(error: ureq::Error) -> Failure {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
    match error {
        Timeout(_) => Failure::transient("timed out waiting for the server"),
        Io(error) if is_certificate_error(&error) => {
            Failure::Permanent(format!("{error} (SSL_CERT_FILE names the certificates to trust)"))
        }
        Io(error) => Failure::transient(error.to_string()),
        HostNotFound | ConnectionFailed | ConnectProxyFailed(_) | Protocol(_) => Failure::transient(error.to_string()),
        _ => Failure::Permanent(error.to_string()),
    }
}

fn is_certificate_error(error: &io::Error) -> bool {
    matches!(error.get_ref().and_then(|inner| inner.downcast_ref()), Some(rustls::Error::InvalidCertificate(_)))
}

pub(crate) fn status_failure(response: &Response<Body>, from_hub: bool) -> Failure {
    let status = response.status().as_u16();
    let cause = format!("HTTP {}", response.status());
    let retry_after = number(response, "retry-after").map(Duration::from_secs);
    match status {
        404 if from_hub && text(response, "x-error-code") == Some("RevisionNotFound") => Failure::NoRevision,
        401 | 403 | 404 if from_hub => {
            Failure::Denied { status, gated: text(response, "x-error-code") == Some("GatedRepo") }
        }
        429 => Failure::RateLimited { reset: rate_limit_reset(response).or(retry_after) },
        408 | 500.. => Failure::Transient { cause, pause: retry_after },
        _ if from_hub => Failure::Permanent(cause),
        _ => Failure::Permanent(format!("{cause} from the server that it led to")),
    }
}

/// When the quotas that are used up come back, from a header such as `RateLimit: "resolvers";r=0;t=55`.
fn rate_limit_reset(response: &Response<Body>) -> Option<Duration> {
    let parameter = |quota: &str, name: &str| -> Option<u64> {
        let mut pairs = quota.split(';').filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse().ok()
    };
    let used_up = text(response, "ratelimit")?.split(',').filter(|quota| parameter(quota, "r") == Some(0));
    let seconds = used_up.filter_map(|quota| parameter(quota, "t")).max()?;
    // The header's seconds are rounded.
    Some(Duration::from_secs(seconds.saturating_add(1)))
}

/// The target of one relation in headers such as `Link: <https://a/b?cursor=c>; rel="next"`.
pub(crate) fn link<'a>(response: &'a Response<Body>, relation: &str) -> Option<&'a str> {
    let headers = response.headers().get_all(header::LINK).iter().filter_map(|value| value.to_str().ok());
    for link in headers.flat_map(|value| value.split('<')) {
        let Some((target, parameters)) = link.split_once('>') else { continue };
        let mut relations = parameters.split([';', ',']).filter_map(|parameter| parameter.trim().strip_prefix("rel="));
        if relations.any(|name| name.trim_matches('"') == relation) {
            return Some(target);
        }
    }
    None
}

pub(crate) fn read_json<T: DeserializeOwned>(response: &mut Response<Body>) -> Result<T, Failure> {
    let body =
        response.body_mut().with_config().limit(LONGEST_ANSWER_BYTES).read_to_vec().map_err(transport_failure)?;
    serde_json::from_slice(&body)
        .map_err(|problem| Failure::Permanent(format!("its answer is not what the Hub sends ({problem})")))
}

pub(crate) fn text<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(crate) fn number(response: &Response<Body>, name: &str) -> Option<u64> {
    text(response, name)?.parse().ok()
}

/// Gives back a success. The Hub's reason for refusing a write is worth quoting, as it may be a quota or a bad model card.
pub(crate) fn accepted(mut response: Response<Body>) -> Result<Response<Body>, Failure> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    if matches!(status.as_u16(), 408 | 429 | 500..) {
        return Err(status_failure(&response, true));
    }
    let body: Value = read_json(&mut response).unwrap_or_default();
    let reason = body["error"].as_str().or(body["message"].as_str()).or(text(&response, "x-error-message"));
    let reason = match reason {
        Some(reason) => {
            format!("HTTP {status}: {}", reason.chars().take(LONGEST_REASON_CHARACTERS).collect::<String>())
        }
        None => format!("HTTP {status}"),
    };
    Err(Failure::Rejected { status: status.as_u16(), reason })
}
