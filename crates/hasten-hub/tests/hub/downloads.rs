//! Talking to the Hub: access, redirects and faults.

use std::thread;
use std::time::Duration;

use hasten_hub::ModelFiles;

use crate::mock::{COMMIT, Fault, ID, Mock, WEIGHTS, sha256, weights};
use crate::{assert_failed, assert_refused, write};

#[track_caller]
pub(crate) fn assert_weights(files: &ModelFiles) {
    assert!(fs_err::read(files.require(WEIGHTS).unwrap()).unwrap() == weights());
}

fn with_faults(faults: &[Fault]) -> Mock {
    let mock = Mock::start();
    mock.state().faults.extend(faults);
    mock
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_the_cdn() {
    let mock = Mock::start();
    mock.state().token = Some("secret");
    let files = mock.hub(&[("HF_TOKEN", "secret")]).open(ID).unwrap();
    assert_weights(&files);
    files.require("config.json").unwrap();
    assert_eq!(mock.offsets(), [0]);
    assert!(mock.state().requests.iter().all(|request| request.authorization.is_none() == request.to_cdn));
}

#[test]
fn a_gated_model_needs_the_right_token() {
    let mock = Mock::start();
    mock.state().token = Some("secret");
    assert_refused(mock.hub(&[]).open(ID), &["gated", "set HF_TOKEN"]);
    write(&mock.home.path().join("token"), "secret\n");
    let message = assert_refused(mock.hub(&[("HF_TOKEN", "hf_wrong")]).open(ID), &["gated", "is valid"]);
    assert!(!message.contains("hf_wrong"));
    assert_weights(&mock.open());
}

#[test]
fn unknown_models_and_files_are_refused_on_the_hub_and_on_a_mirror() {
    for (mirror, status) in [(false, "401"), (true, "403")] {
        let mock = Mock::start();
        mock.state().mirror = mirror;
        assert_refused(mock.hub(&[]).open("org/typo"), &["org/typo", &mock.endpoint, status]);
        let files = mock.open();
        assert_eq!(files.get("absent.json").unwrap(), None);
        assert_refused(files.require("absent.json"), &["org/model has no file absent.json"]);
        assert_eq!(mock.cached(&format!(".no_exist/{COMMIT}/absent.json")).is_file(), !mirror);
        assert_weights(&files);
    }
}

#[test]
fn an_adapter_without_a_config_opens() {
    for mirror in [false, true] {
        let mock = Mock::start();
        mock.state().mirror = mirror;
        mock.state().repo(ID).commits.clear();
        mock.put(COMMIT, "adapter_config.json", r#"{"r": 8}"#);
        assert_eq!(mock.open().json("adapter_config.json").unwrap().unwrap()["r"], 8);
    }
}

#[test]
fn a_renamed_model_is_followed() {
    let mock = Mock::start();
    assert_weights(&mock.hub(&[]).open("old-name").unwrap());
}

#[test]
fn a_proxy_is_used_unless_the_host_is_exempt() {
    let hub = Mock::start();
    let proxy = Mock::start();
    hub.hub(&[("HTTP_PROXY", &proxy.endpoint)]).open(ID).unwrap();
    assert!(hub.state().requests.is_empty() && !proxy.state().requests.is_empty());
    proxy.state().requests.clear();
    hub.hub(&[("HTTP_PROXY", &proxy.endpoint), ("NO_PROXY", "localhost, 127.0.0.1")]).open(ID).unwrap();
    assert!(!hub.state().requests.is_empty() && proxy.state().requests.is_empty());
}

#[test]
fn contains_downloads_nothing() {
    let mock = Mock::start();
    let files = mock.open();
    assert!(files.contains(WEIGHTS).unwrap());
    assert!(!files.contains("absent.json").unwrap());
    assert!(mock.state().requests.iter().all(|request| !request.is_get()));
}

#[test]
fn server_errors_are_retried() {
    let mock = with_faults(&[Fault::Status(500), Fault::Status(429)]);
    mock.state().outages.extend([503, 429]);
    assert_weights(&mock.open());
    assert_eq!(mock.offsets(), [0, 0, 0]);
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_its_header_says() {
    let mock = Mock::start();
    mock.state().rate_limits.push_back(r#""resolvers";r=0;t=0"#);
    assert_weights(&mock.open());

    let mock = Mock::start();
    mock.state().rate_limits.push_back(r#""api";r=9;t=90000, "resolvers"; r=0; t=3599"#);
    let message = assert_failed(mock.hub(&[]).open(ID), &["rate limit", "in 3600 s"]);
    assert!(!message.contains("network"), "{message}");
}

#[test]
fn a_cached_model_does_not_wait_for_a_rate_limit() {
    let mock = Mock::start();
    assert_weights(&mock.open());
    mock.state().requests.clear();
    mock.state().rate_limits.push_back(r#""resolvers";r=0;t=61"#);
    assert_weights(&mock.open());
    assert_eq!(mock.state().requests.len(), 1);
}

#[test]
fn faults_of_the_cdn_are_not_blamed_on_the_user() {
    assert_failed(with_faults(&[Fault::Status(500); 6]).open().get(WEIGHTS), &[WEIGHTS, "500"]);
    assert_failed(with_faults(&[Fault::Status(403)]).open().get(WEIGHTS), &[WEIGHTS, "403"]);
}

#[test]
fn a_cut_download_resumes_for_as_long_as_it_advances() {
    let mock = with_faults(&[Fault::CutAfter(1000); 7]);
    assert_weights(&mock.open());
    assert_eq!(mock.offsets(), [0, 1000, 2000, 3000, 4000, 5000, 6000, 7000]);
}

#[test]
fn a_server_that_cannot_resume_starts_again() {
    for fault in [Fault::IgnoreRange, Fault::Status(416)] {
        assert_weights(&with_faults(&[Fault::CutAfter(1000), fault]).open());
    }
}

#[test]
fn the_timeout_is_for_a_stall_and_not_for_a_slow_download() {
    let mock = with_faults(&[Fault::StallAfter(1000), Fault::Trickle(Duration::from_millis(200))]);
    assert_weights(&mock.hub(&[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]).open(ID).unwrap());
    assert_eq!(mock.offsets(), [0, 1000]);
}

#[test]
fn huge_timeouts_do_not_overflow() {
    let mock = Mock::start();
    let hub = mock.hub(&[("HF_HUB_ETAG_TIMEOUT", "99999999999999999999999"), ("HF_HUB_DOWNLOAD_TIMEOUT", "inf")]);
    assert_weights(&hub.open(ID).unwrap());
}

#[test]
fn a_wrong_checksum_leaves_nothing_behind() {
    let mock = with_faults(&[Fault::Corrupt]);
    let files = mock.open();
    assert_failed(files.get(WEIGHTS), &["SHA-256", WEIGHTS]);
    assert_eq!(fs_err::read_dir(mock.cached("blobs")).unwrap().count(), 0);
    assert_weights(&files);
}

#[test]
fn what_a_killed_process_left_is_resumed_if_sound_and_replaced_if_not() {
    let cases: [(_, &[usize]); 4] =
        [(weights()[..500].to_vec(), &[500]), (weights(), &[]), (vec![9; 500], &[500, 0]), (vec![9; 200_000], &[0])];
    for (partial, offsets) in cases {
        let mock = Mock::start();
        write(&mock.cached(&format!("blobs/{}.other.incomplete", sha256(&weights()))), partial);
        assert_weights(&mock.open());
        assert_eq!(mock.offsets(), offsets);
        assert_eq!(fs_err::read_dir(mock.cached("blobs")).unwrap().count(), 1);
    }
}

#[test]
fn a_download_that_failed_is_resumed_by_the_next() {
    let mock = with_faults(&[Fault::CutAfter(1000), Fault::Status(403)]);
    assert_failed(mock.open().get(WEIGHTS), &["403"]);
    assert_weights(&mock.open());
    assert_eq!(mock.offsets(), [0, 1000, 1000]);
}

#[test]
fn a_download_that_is_cut_anywhere_goes_on_from_there_at_the_next_try() {
    thread::scope(|scope| {
        for count in [0, 1, 4096, 50_000, 99_999] {
            scope.spawn(move || {
                let mock = with_faults(&[Fault::CutAfter(count), Fault::Status(403)]);
                assert_failed(mock.open().get(WEIGHTS), &["403"]);
                assert!(!mock.cached(&format!("snapshots/{COMMIT}/{WEIGHTS}")).exists());
                assert_weights(&mock.open());
                assert_eq!(mock.offsets(), [0, count, count]);
            });
        }
    });
}

#[test]
fn no_shard_is_downloaded_unless_the_disk_can_hold_them_all() {
    let mock = Mock::start();
    let shards = ["a.safetensors", "b.safetensors", "c.safetensors"].map(String::from);
    for shard in &shards {
        mock.put(COMMIT, shard, shard.as_str());
    }
    let disk = rustix::fs::statvfs(mock.home.path()).unwrap();
    mock.state().lfs_size = Some(disk.f_bavail * disk.f_frsize / 2);
    assert_refused(mock.open().require_all(&shards), &["downloading org/model needs", "free", "HF_HUB_CACHE"]);
    assert!(mock.offsets().is_empty());
    mock.state().lfs_size = None;
    assert_eq!(mock.open().require_all(&shards).unwrap().len(), 3);
}

#[test]
fn a_repository_that_hashes_with_sha256_opens() {
    let mock = Mock::start();
    let commit = "3".repeat(64);
    mock.put(&commit, "config.json", "{}");
    mock.point(ID, "main", &commit);
    mock.state().etag = Some(sha256(b"blob 2\0{}").leak());
    assert!(mock.open().json("config.json").unwrap().is_some());
}

#[test]
fn clients_whose_locks_do_not_hold_each_get_the_whole_file() {
    let mock = with_faults(&[Fault::Trickle(Duration::from_millis(100))]);
    thread::scope(|scope| {
        let slow = scope.spawn(|| assert_weights(&mock.open()));
        while mock.offsets().is_empty() && !slow.is_finished() {
            thread::sleep(Duration::from_millis(1));
        }
        // The second client then gets a lock of its own, as on Lustre.
        fs_err::remove_dir_all(mock.home.path().join("hub/.locks")).unwrap();
        assert_weights(&mock.open());
    });
    assert_eq!(fs_err::read_dir(mock.cached("blobs")).unwrap().count(), 1);
}

/// Each thread opens the lock file for itself, so they exclude each other exactly as processes do.
#[test]
fn concurrent_clients_share_one_download() {
    let mock = with_faults(&[Fault::Trickle(Duration::from_millis(30))]);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_weights(&mock.open()));
        }
    });
    assert_eq!(mock.offsets(), [0]);
}

#[test]
fn a_server_cannot_name_a_path_outside_the_cache() {
    let mock = Mock::start();
    let files = mock.open();
    mock.state().etag = Some("../../escape");
    assert_failed(files.get("config.json"), &["etag"]);
    mock.put("../../escape", "config.json", "{}");
    mock.point(ID, "main", "../../escape");
    assert_failed(mock.hub(&[]).open(ID), &["x-repo-commit"]);
    assert_eq!(fs_err::read_dir(mock.home.path()).unwrap().count(), 0);
}
