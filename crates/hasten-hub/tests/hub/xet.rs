//! Downloading through Xet. `tests/hub_peers.rs` does so with what the real `hf_xet` has stored.

use std::thread;

use crate::downloads::assert_weights;
use crate::mock::{COMMIT, Fault, ID, Mock, WEIGHTS, sha256, weights};
use crate::{assert_failed, write};

/// No multiple of four, so that the groups of a grouped chunk differ in length.
const CHUNK_BYTES: usize = 1499;

fn with_xet(chunk_bytes: usize) -> Mock {
    let mock = Mock::start();
    mock.state().xet.add(&weights(), chunk_bytes);
    mock
}

/// The `Range` headers of the requests whose path has `route` in it.
fn ranges(mock: &Mock, route: &str) -> Vec<String> {
    let state = mock.state();
    let requests = state.requests.iter().filter(|request| request.is_get() && request.path.contains(route));
    requests.map(|request| request.headers.get("range").cloned().unwrap_or_default()).collect()
}

#[test]
fn a_file_is_put_together_from_its_xorbs_and_the_token_stays_with_the_hub() {
    let mock = with_xet(CHUNK_BYTES);
    mock.state().token = Some("secret");
    assert_weights(&mock.hub(&[("HF_TOKEN", "secret")]).open(ID).unwrap());
    assert_eq!(ranges(&mock, "/signed/").len(), 14);
    assert!(ranges(&mock, WEIGHTS).is_empty());
    assert!(mock.state().requests.iter().all(|request| request.bears("secret") != request.to_cdn));
}

#[test]
fn a_xorb_that_repeats_is_fetched_once_and_files_share_a_token() {
    // The weights repeat after 251 bytes.
    let mock = with_xet(251);
    mock.put(COMMIT, "other.bin", "other");
    mock.state().xet.add(b"other", CHUNK_BYTES);
    let files = mock.open();
    assert_weights(&files);
    assert_eq!(ranges(&mock, "/signed/").len(), 2);
    assert_eq!(fs_err::read(files.require("other.bin").unwrap()).unwrap(), b"other");
    assert_eq!(ranges(&mock, "/xet-read-token/").len(), 1);
}

#[test]
fn a_partial_download_goes_on_from_any_byte() {
    for count in [1, CHUNK_BYTES - 1, CHUNK_BYTES, 5 * CHUNK_BYTES, 54_321, 99_999] {
        let mock = with_xet(CHUNK_BYTES);
        write(&mock.cached(&format!("blobs/{}.other.incomplete", sha256(&weights()))), &weights()[..count]);
        assert_weights(&mock.open());
        assert_eq!(ranges(&mock, "/reconstructions/"), [format!("bytes={count}-99999")]);
        assert!(ranges(&mock, WEIGHTS).is_empty());
    }
}

#[test]
fn a_cut_in_a_xorb_keeps_the_chunks_before_it() {
    // One xorb, whose first chunk is not compressed and so ends at byte 20,008.
    thread::scope(|scope| {
        for (count, kept) in [(0, 0), (5, 0), (20_007, 0), (20_008, 20_000), (20_012, 20_000), (20_100, 20_000)] {
            scope.spawn(move || {
                let mock = with_xet(20_000);
                mock.state().xet.faults.push(Fault::CutAfter(count));
                assert_weights(&mock.open());
                assert_eq!(ranges(&mock, "/reconstructions/"), ["bytes=0-99999", &format!("bytes={kept}-99999")]);
                assert!(ranges(&mock, WEIGHTS).is_empty());
            });
        }
    });
}

#[test]
fn plain_http_takes_over_where_xet_fails() {
    let mock = with_xet(20_000);
    mock.state().xet.faults = vec![Fault::Status(403), Fault::CutAfter(20_008)];
    mock.state().faults.push_back(Fault::Status(403));
    assert_failed(mock.open().get(WEIGHTS), &["403"]);
    assert_eq!(ranges(&mock, &format!("resolve/{COMMIT}/{WEIGHTS}")), ["bytes=20000-"]);
    mock.state().xet.is_blocked = true;
    assert_weights(&mock.open());
    assert_eq!(ranges(&mock, &format!("resolve/{COMMIT}/{WEIGHTS}")), ["bytes=20000-"; 2]);

    let mock = with_xet(CHUNK_BYTES);
    mock.state().xet.faults.push(Fault::Corrupt);
    assert_weights(&mock.open());
}

#[test]
fn a_variable_turns_xet_off() {
    let mock = with_xet(CHUNK_BYTES);
    assert_weights(&mock.hub(&[("HF_HUB_DISABLE_XET", "1")]).open(ID).unwrap());
    assert!(ranges(&mock, "xet").is_empty() && ranges(&mock, "/cas/").is_empty());
}
