//! Pushing: the right to write, the one commit, and cuts.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::thread;

use hasten_hub::{Commit, Contents, Destination, Result, Visibility};

use crate::mock::{Cut, Files, ID, Mock, READ_TOKEN, WRITE_TOKEN, weights};
use crate::{assert_refused, write};

const NEW: &str = "user/new";

/// A small file, a large one that is sent whole, and a large one that is sent in three parts.
fn model() -> Files {
    let files = [("a.safetensors", vec![7; 1000]), ("b.safetensors", weights()), ("config.json", b"[1]".to_vec())];
    files.map(|(path, bytes)| (path.to_owned(), bytes)).into()
}

fn open(mock: &Mock, name: &str, token: &str) -> Result<Destination> {
    mock.hub(&[("HF_TOKEN", token)]).open_destination(name, Visibility::Private)
}

fn push(mock: &Mock, name: &str) -> Result<String> {
    let mut files = BTreeMap::new();
    for (name, bytes) in model() {
        let path = mock.home.path().join(&name);
        write(&path, bytes);
        files.insert(name, Contents::File(path));
    }
    let commit = Commit { summary: "Test", files: &files, is_stale: |path| path.contains("safetensors") };
    open(mock, name, WRITE_TOKEN)?.push(&commit)
}

fn pushed(mock: &Mock, name: &str) -> Files {
    let mut files = mock.files(name);
    files.remove(".gitattributes");
    files
}

/// How many files and parts the storage has taken.
fn uploads(mock: &Mock) -> usize {
    mock.state().puts
}

#[test]
fn a_push_makes_one_commit_in_a_private_repository_and_a_second_makes_none() {
    let mock = Mock::start();
    let commit = push(&mock, "new").unwrap();
    assert!(pushed(&mock, NEW) == model());
    assert!(mock.state().repo(NEW).is_private);
    assert_eq!(uploads(&mock), 4);
    assert!(mock.state().requests.iter().all(|request| !request.to_cdn || request.authorization.is_none()));

    assert_eq!(push(&mock, NEW).unwrap(), commit);
    assert_eq!(uploads(&mock), 4);
    assert_eq!(mock.state().repo(NEW).commits.len(), 2);
}

#[test]
fn stale_files_go_in_the_same_commit_and_others_stay() {
    let mock = Mock::start();
    let old = ["LICENSE", "config.json", "x.safetensors", "y.safetensors", "z.safetensors"].map(|path| (path, "old"));
    mock.put_model(NEW, "main", &old);
    push(&mock, NEW).unwrap();
    let mut expected = model();
    expected.insert("LICENSE".into(), "old".into());
    assert!(pushed(&mock, NEW) == expected);
    assert_eq!(mock.state().repo(NEW).commits.len(), 2);
}

#[test]
fn the_right_to_write_is_checked_when_a_repository_is_opened() {
    let mock = Mock::start();
    assert_refused(mock.hub(&[]).open_destination(NEW, Visibility::Private), &["needs a token", "HF_TOKEN"]);
    let offline = mock.hub(&[("HF_TOKEN", WRITE_TOKEN), ("HF_HUB_OFFLINE", "1")]);
    assert_refused(offline.open_destination(NEW, Visibility::Private), &["HF_HUB_OFFLINE"]);
    assert_refused(open(&mock, "a/b/c", WRITE_TOKEN), &["cannot name a repository"]);
    assert!(mock.state().requests.is_empty());

    for (name, token, reason) in [
        ("new", "hf_wrong", "401"),
        (NEW, "hf_wrong", "Invalid credentials"),
        (NEW, READ_TOKEN, "rights"),
        (ID, READ_TOKEN, "403"),
        ("stranger/new", WRITE_TOKEN, "namespace stranger"),
    ] {
        let message = assert_refused(open(&mock, name, token), &["does not let the token write", reason]);
        assert!(!message.contains(token));
    }
    assert_eq!(mock.state().repos.len(), 1);
    assert_eq!(open(&mock, ID, WRITE_TOKEN).unwrap().visibility(), Visibility::Public);
}

#[test]
fn nothing_is_committed_to_a_repository_that_has_become_public() {
    let mock = Mock::start();
    let destination = open(&mock, NEW, WRITE_TOKEN).unwrap();
    mock.state().repo(NEW).is_private = false;
    let files = [("config.json".to_owned(), Contents::Bytes(b"{}".into()))].into();
    assert_refused(destination.push(&Commit { summary: "Test", files: &files, is_stale: |_| false }), &["public"]);
    assert!(pushed(&mock, NEW).is_empty());
}

#[test]
fn the_hubs_reasons_are_passed_on() {
    let mock = Mock::start();
    mock.state().quota = Some(5000);
    assert_refused(push(&mock, NEW), &["b.safetensors: The storage limit is reached"]);
    mock.put_model(NEW, "main", &[(".gitignore", "config.json")]);
    assert_refused(push(&mock, NEW), &[".gitignore", "excludes config.json"]);
}

/// Runs `check` on a mock that is set to cut a push, for each of its requests and each way to cut one.
fn at_every_cut(check: impl Fn(&Mock) + Sync) {
    let whole = Mock::start();
    push(&whole, "new").unwrap();
    let requests = whole.state().requests.len();
    assert!(requests > 15);
    thread::scope(|scope| {
        for index in 0..requests {
            for cut in [Cut::InRequest, Cut::BeforeAnswer] {
                let check = &check;
                let run = move || {
                    let mock = Mock::start();
                    mock.state().cut = Some((index, cut));
                    check(&mock);
                    assert!(mock.state().cut.is_none());
                    assert!(pushed(&mock, NEW) == model());
                    assert_eq!(mock.state().repo(NEW).commits.len(), 2);
                };
                thread::Builder::new().name(format!("{cut:?} at {index}")).spawn_scoped(scope, run).unwrap();
            }
        }
    });
}

#[test]
fn a_push_outlasts_a_cut_in_any_request_and_repeats_at_most_one_part() {
    at_every_cut(|mock| {
        push(mock, "new").unwrap();
        assert!(uploads(mock) <= 5);
    });
}

#[test]
fn a_push_that_fails_at_any_request_changes_all_or_nothing_and_the_next_skips_what_has_arrived() {
    at_every_cut(|mock| {
        mock.state().stays_down = true;
        assert!(!push(mock, "new").unwrap_err().is_refusal());
        let is_created = mock.state().repos.contains_key(NEW);
        assert!(!is_created || pushed(mock, NEW).is_empty() || pushed(mock, NEW) == model());

        mock.state().outages.clear();
        push(mock, "new").unwrap();
        assert!(uploads(mock) <= 5);
    });
}

#[test]
fn an_upload_that_has_expired_starts_again() {
    let whole = Mock::start();
    push(&whole, NEW).unwrap();
    let last_part = whole.state().requests.iter().rposition(|request| request.method == "PUT").unwrap();

    let mock = Mock::start();
    mock.state().cut = Some((last_part, Cut::InRequest));
    mock.state().stays_down = true;
    assert!(push(&mock, NEW).is_err());
    let records = || fs_err::read_dir(mock.home.path().join("hasten-uploads")).unwrap().flatten().collect::<Vec<_>>();
    assert_eq!(records()[0].metadata().unwrap().mode() & 0o777, 0o600);
    mock.state().outages.clear();
    mock.state().uploads.clear();
    push(&mock, NEW).unwrap();
    assert!(pushed(&mock, NEW) == model());
    assert!(records().is_empty());
}
