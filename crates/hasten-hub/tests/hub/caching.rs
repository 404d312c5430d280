//! The cache's layout, and working from it without the Hub.

use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::mock::{COMMIT, ID, Mock, WEIGHTS, sha256, weights};
use crate::{assert_failed, assert_refused, text, try_hub, write};

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

#[test]
fn the_layout_is_that_of_huggingface_hub() {
    let mock = Mock::start();
    mock.put(COMMIT, "sub folder/notes.txt", "notes");
    let files = mock.open();
    assert_eq!((files.name(), files.folder()), (ID, None));
    let path = files.require(WEIGHTS).unwrap();
    let etag = sha256(&weights());
    assert_eq!(path, mock.cached(&format!("snapshots/{COMMIT}/{WEIGHTS}")));
    assert_eq!(fs_err::read_link(path).unwrap(), Path::new("../../blobs").join(&etag));
    assert_eq!(fs_err::read_to_string(mock.cached("refs/main")).unwrap(), COMMIT);
    assert!(mock.home.path().join(format!("hub/.locks/models--org--model/{etag}.lock")).is_file());
    assert_eq!(fs_err::read(files.require("sub folder/notes.txt").unwrap()).unwrap(), b"notes");
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let mock = Mock::start();
    let mut variables = vec![("HF_ENDPOINT", mock.endpoint.as_str())];
    assert_refused(try_hub(&variables).unwrap().open(ID), &["HF_HOME"]);
    for (name, value, cache) in [
        ("HOME", text(mock.home.path()), ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "~/xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "~/hf", "hf/hub"),
        ("HF_HUB_CACHE", "~/direct", "direct"),
    ] {
        variables.push((name, value));
        let path = try_hub(&variables).unwrap().open(ID).unwrap().require("config.json").unwrap();
        assert!(path.starts_with(mock.home.path().join(cache).join("models--org--model")), "{name}");
    }
}

#[test]
fn a_warm_start_asks_only_for_the_commit() {
    let mock = Mock::start();
    let start = || {
        let files = mock.open();
        ["config.json", WEIGHTS, "absent.json"].map(|file| files.get(file).unwrap())
    };
    let cold = start();
    mock.state().requests.clear();
    assert_eq!(start(), cold);
    let paths: Vec<_> = mock.state().requests.iter().map(|request| request.path.clone()).collect();
    assert_eq!(
        paths,
        [format!("/{ID}/resolve/main/config.json"), format!("/api/resolve-cache/models/{ID}/{COMMIT}/config.json")]
    );
}

#[test]
fn an_open_model_keeps_its_commit_and_a_new_one_reuses_blobs() {
    let mock = Mock::start();
    let newer = "2".repeat(40);
    let old = mock.open();
    mock.put(&newer, "config.json", r#"{"new": true}"#);
    mock.put(&newer, WEIGHTS, weights());
    mock.point(ID, "main", &newer);
    assert!(old.json("config.json").unwrap().unwrap().is_empty());
    old.require(WEIGHTS).unwrap();

    let new = mock.open();
    assert_eq!(fs_err::read_to_string(mock.cached("refs/main")).unwrap(), COMMIT);
    assert_eq!(new.json("config.json").unwrap().unwrap()["new"], true);
    new.require(WEIGHTS).unwrap();
    assert_eq!(fs_err::read_to_string(mock.cached("refs/main")).unwrap(), newer);
    assert_eq!(mock.offsets(), [0]);
}

#[test]
fn offline_mode_reads_a_partial_snapshot_and_sends_nothing() {
    let mock = Mock::start();
    assert_refused(mock.hub(OFFLINE).open(ID), &[ID, "HF_HUB_OFFLINE"]);
    write(&mock.cached("refs/main"), COMMIT);
    write(&mock.cached(&format!("snapshots/{COMMIT}/config.json")), "{}");
    write(&mock.cached(&format!(".no_exist/{COMMIT}/absent.json")), "");
    let files = mock.hub(OFFLINE).open(ID).unwrap();
    assert!(files.contains("config.json").unwrap() && !files.contains(WEIGHTS).unwrap());
    assert_refused(files.require(WEIGHTS), &["not in the cache", "HF_HUB_OFFLINE"]);
    assert_refused(files.require("absent.json"), &["has no file"]);
    assert!(mock.state().requests.is_empty());
    assert!(mock.open().get(WEIGHTS).unwrap().is_some());
}

#[test]
fn the_cache_stands_in_for_an_unreachable_hub() {
    let mock = Mock::start();
    // The client's end of a connection holds a port on which nobody listens.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let endpoint = format!("http://{}", connection.local_addr().unwrap());
    let unreachable = mock.hub(&[("HF_ENDPOINT", &endpoint)]);

    let start = Instant::now();
    assert_failed(unreachable.open(ID), &[&endpoint, "refused", "HF_ENDPOINT"]);
    assert!(start.elapsed() < Duration::from_secs(10));

    let config = mock.open().require("config.json").unwrap();
    let files = unreachable.open(ID).unwrap();
    assert_eq!(files.require("config.json").unwrap(), config);
    assert_failed(files.require(WEIGHTS), &["not in the cache", &endpoint]);
}

#[test]
fn a_deleted_blob_is_fetched_again() {
    let mock = Mock::start();
    let path = mock.open().require(WEIGHTS).unwrap();
    fs_err::remove_file(fs_err::canonicalize(&path).unwrap()).unwrap();
    assert!(mock.open().require(WEIGHTS).unwrap().is_file());
    assert_eq!(mock.offsets(), [0, 0]);
}

#[test]
fn a_cache_that_cannot_be_written_is_a_failure_that_names_the_path() {
    let mock = Mock::start();
    write(&mock.cached("blobs"), "a file in the way");
    assert_failed(mock.open().get(WEIGHTS), &[text(&mock.cached("blobs"))]);
}
