//! Which token is sent, and the older names of `huggingface_hub`'s variables.

use std::os::unix::fs::PermissionsExt;
use std::time::UNIX_EPOCH;

use crate::mock::{ID, Mock, WEIGHTS};
use crate::{assert_refused, text, write};

const OTHER_LOGIN: &str = "[work]\nhf_token = hf_other\nrefresh_token = kept\nexpires_at = 5\n\n";

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// As `hf auth login` leaves it after a login in the browser.
fn logged_in(expires_at: u64) -> Mock {
    let mock = Mock::start();
    let login = format!("[browser]\nhf_token = old\nrefresh_token = first\nexpires_at = {expires_at}\n\n");
    write(&mock.home.path().join("stored_tokens"), login + OTHER_LOGIN);
    write(&mock.home.path().join("token"), "old");
    mock
}

/// The `Authorization` headers of all requests, without repeats.
fn sent(mock: &Mock) -> Vec<String> {
    let mut headers: Vec<_> = mock.state().requests.iter().filter_map(|it| it.authorization.clone()).collect();
    headers.dedup();
    headers
}

fn refreshes(mock: &Mock) -> Vec<String> {
    mock.state()
        .requests
        .iter()
        .filter(|it| it.path == "/oauth/token")
        .map(|it| String::from_utf8(it.body.clone()).unwrap())
        .collect()
}

#[test]
fn no_token_is_sent_or_renewed_when_that_is_forbidden() {
    let mock = logged_in(1);
    for token in ["", "secret"] {
        let hub = mock.hub(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), ("HF_TOKEN", token)]);
        hub.open(ID).unwrap().require(WEIGHTS).unwrap();
        assert_refused(hub.open("org/private"), &["unset HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
    }
    assert!(sent(&mock).is_empty() && refreshes(&mock).is_empty());
}

#[test]
fn the_older_variables_apply_unless_the_newer_ones_are_set() {
    let mock = logged_in(1);
    mock.hub(&[("HUGGING_FACE_HUB_TOKEN", "older")]).open(ID).unwrap();
    mock.hub(&[("HUGGING_FACE_HUB_TOKEN", "older"), ("HF_TOKEN", "newer")]).open(ID).unwrap();
    assert_eq!(sent(&mock), ["Bearer older", "Bearer newer"]);

    let mock = Mock::start();
    assert_refused(mock.hub(&[("TRANSFORMERS_OFFLINE", "1")]).open(ID), &["unset TRANSFORMERS_OFFLINE"]);
    assert!(mock.state().requests.is_empty());
    mock.hub(&[("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_OFFLINE", "0")]).open(ID).unwrap();

    let [older, newer] = ["older", "newer"].map(|name| mock.home.path().join(name));
    let weights = |variables: &[_]| mock.hub(variables).open(ID).unwrap().require(WEIGHTS).unwrap();
    assert!(weights(&[("HUGGINGFACE_HUB_CACHE", text(&older))]).starts_with(&older));
    assert!(weights(&[("HUGGINGFACE_HUB_CACHE", text(&older)), ("HF_HUB_CACHE", text(&newer))]).starts_with(&newer));
}

#[test]
fn an_expired_login_is_renewed_once_and_stored() {
    let mock = logged_in(1);
    mock.state().token = Some("new");
    mock.state().grant = Some(r#"{"access_token": "new", "refresh_token": "second", "expires_in": 2592000}"#);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| mock.open());
        }
    });
    assert_eq!(sent(&mock), ["Bearer new"]);
    let [form] = &refreshes(&mock)[..] else { panic!("{:?}", refreshes(&mock)) };
    assert!(form.starts_with("grant_type=refresh_token&refresh_token=first&client_id="), "{form}");

    let [token, stored] = ["token", "stored_tokens"].map(|name| {
        let path = mock.home.path().join(name);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        fs_err::read_to_string(path).unwrap()
    });
    assert_eq!(token, "new");
    let rest = stored.strip_prefix("[browser]\nhf_token = new\nrefresh_token = second\nexpires_at = ").unwrap();
    let expires_at: u64 = rest.strip_suffix(OTHER_LOGIN).unwrap().trim().parse().unwrap();
    assert!(expires_at > now() + 2_500_000);
}

#[test]
fn a_login_that_is_not_renewed_is_used_until_it_expires() {
    let cases: [(u64, usize, &[&str]); 3] =
        [(now() + 200_000, 0, &["Bearer old"]), (now() + 3600, 1, &["Bearer old"]), (1, 1, &[])];
    for (expires_at, attempts, headers) in cases {
        let mock = logged_in(expires_at);
        mock.open().require(WEIGHTS).unwrap();
        assert_eq!(refreshes(&mock).len(), attempts);
        assert_eq!(sent(&mock), headers);
        assert_eq!(fs_err::read_to_string(mock.home.path().join("token")).unwrap(), "old");
    }
}
