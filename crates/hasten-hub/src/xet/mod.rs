//! Downloading through Xet: <https://huggingface.co/docs/xet/download-protocol>.
//!
//! Xet cuts files into chunks, and stores runs of compressed chunks as xorbs. Its content-addressed store (CAS) gives a
//! file's reconstruction: a list of terms, each a range of chunks in a xorb, and the signed addresses of those xorbs.

mod reconstruction;
mod xorb;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::UNIX_EPOCH;

use serde::Deserialize;
use ureq::Body;
use ureq::http::Response;

use self::reconstruction::Reconstruction;
use crate::client::{Client, Credential};
use crate::response::{link, read_json, text};
use crate::retry::Failure;
use crate::{names, token};

/// How much of a file is asked for at a time, and so about the most that is held in memory.
const WINDOW_BYTES: u64 = 256 << 20;
const RENEWAL_MARGIN_SECONDS: u64 = 60;

/// What a client remembers of Xet from file to file.
pub(crate) struct Xet {
    is_on: AtomicBool,
    /// The latest token, and the address that gave it. Asking for each file would soon reach the API's rate limit.
    access: Mutex<Option<(String, CasToken)>>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CasToken {
    cas_url: String,
    access_token: String,
    /// When it expires, in seconds since 1970.
    exp: u64,
}

impl Xet {
    pub(crate) fn new(is_on: bool) -> Self {
        Self { is_on: AtomicBool::new(is_on), access: Mutex::default() }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    /// Where a firewall blocks Xet's hosts, each file would otherwise wait for them again.
    pub(crate) fn turn_off(&self) {
        self.is_on.store(false, Ordering::Relaxed);
    }

    fn access(&self, client: &Client, token_url: &str) -> Result<CasToken, Failure> {
        let mut latest = self.access.lock().unwrap_or_else(PoisonError::into_inner);
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        if let Some((url, access)) = &*latest
            && url == token_url
            && access.exp > now + RENEWAL_MARGIN_SECONDS
        {
            return Ok(access.clone());
        }
        let access: CasToken = client.get_json(token_url)?.value;
        *latest = Some((token_url.to_owned(), access.clone()));
        Ok(access)
    }
}

#[derive(Clone)]
pub(crate) struct XetFile {
    hash: String,
    /// Where the Hub issues a token for the CAS.
    token_link: String,
}

impl XetFile {
    pub(crate) fn announced_by(response: &Response<Body>) -> Option<Self> {
        let hash = text(response, "x-xet-hash").filter(|hash| names::is_sha256(hash))?;
        let token_link = link(response, "xet-auth").or_else(|| text(response, "x-xet-refresh-route"))?;
        Some(Self { hash: hash.to_owned(), token_link: token_link.to_owned() })
    }

    /// Passes the bytes in `range`, which ends with the file, to `write` in order. `url` is the file's on the Hub.
    pub(crate) fn read(
        &self,
        client: &Client,
        url: &str,
        range: Range<u64>,
        mut write: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let token_url = client.resolve(url, &self.token_link)?;
        let mut done = range.start;
        while done < range.end {
            let start = done;
            let window = start..range.end.min(start.saturating_add(WINDOW_BYTES));
            // A window's last chunk may reach past its end. Those bytes are the file's too, so they are kept.
            self.reconstruction(client, &token_url, window)?.read(client, |bytes| {
                done += bytes.len() as u64;
                if done > range.end {
                    return Err(Failure::Permanent("it sent more than the file holds".into()));
                }
                write(bytes)
            })?;
            if done == start {
                return Err(Failure::Permanent(format!("it ended after {done} of {} bytes", range.end)));
            }
        }
        Ok(())
    }

    fn reconstruction(&self, client: &Client, token_url: &str, window: Range<u64>) -> Result<Reconstruction, Failure> {
        let access = client.xet.access(client, token_url)?;
        let token = token::bearer(&access.access_token, "the Hub's answer")
            .map_err(|error| Failure::Permanent(error.to_string()))?;
        let url = format!("{}/v2/reconstructions/{}", access.cas_url.trim_end_matches('/'), self.hash);
        let url = client.resolve(token_url, &url)?;
        read_json(&mut client.get_range(&url, window.start, window.end - 1, Credential::Service(&token))?)
    }
}
