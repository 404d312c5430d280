//! A dataset's repository: its listing, its revisions and its files.

use hasten_hub::DatasetRepo;

use crate::mock::{Fault, Mock, sha256, weights};
use crate::{assert_failed, assert_refused};

const ID: &str = "org/data";
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];
const PATHS: [&str; 5] = ["README.md", "a b/ü #1.csv", "data/deep/test.jsonl", "data/train.parquet", "z.txt"];

/// Each small file holds its own path.
fn with_dataset() -> (Mock, String) {
    let mock = Mock::start();
    let files = PATHS.map(|path| (path, if path == PATHS[3] { weights() } else { path.into() }));
    let commit = mock.put_dataset(ID, "main", &files);
    (mock, commit)
}

fn listed(repo: &DatasetRepo) -> Vec<String> {
    repo.list().unwrap().into_iter().map(|file| file.path).collect()
}

#[test]
fn every_page_is_listed_and_files_arrive_in_the_standard_layout() {
    let (mock, commit) = with_dataset();
    let repo = mock.hub(&[]).open_dataset_repo(ID, None).unwrap();
    assert_eq!(repo.commit(), commit);
    assert_eq!(listed(&repo), PATHS);
    assert_eq!(repo.list().unwrap()[3].size, 100_000);
    assert_eq!(mock.state().requests.iter().filter(|request| request.path.contains("/tree/")).count(), 3);

    mock.state().faults.push_back(Fault::CutAfter(1000));
    let paths = repo.download(&[PATHS[3].into(), PATHS[1].into()]).unwrap();
    let folder = mock.home.path().join("hub/datasets--org--data");
    assert_eq!(paths[0], folder.join("snapshots").join(&commit).join(PATHS[3]));
    assert!(fs_err::read(&paths[0]).unwrap() == weights());
    assert!(folder.join("blobs").join(sha256(&weights())).is_file());
    assert_eq!(fs_err::read_to_string(&paths[1]).unwrap(), PATHS[1]);
    assert_eq!(fs_err::read_to_string(folder.join("refs/main")).unwrap(), commit);
    assert_refused(repo.download(&["absent.csv".into()]), &[ID, "has no file", "absent.csv"]);
    assert_refused(repo.download(&["../z.txt".into()]), &["relative path"]);
}

#[test]
fn the_cache_lists_a_dataset_offline_and_when_the_hub_is_down() {
    let (mock, _) = with_dataset();
    assert_refused(mock.hub(OFFLINE).open_dataset_repo(ID, None), &[ID, "HF_HUB_OFFLINE"]);
    let wanted = [PATHS[0].to_owned()];
    let paths = mock.hub(&[]).open_dataset_repo(ID, None).unwrap().download(&wanted).unwrap();

    mock.state().requests.clear();
    let offline = mock.hub(OFFLINE).open_dataset_repo(ID, None).unwrap();
    assert_eq!(listed(&offline), PATHS);
    assert_eq!(offline.download(&wanted).unwrap(), paths);
    assert_refused(offline.download(&[PATHS[4].into()]), &["z.txt", "not in the cache", "HF_HUB_OFFLINE"]);
    assert!(mock.state().requests.is_empty());

    mock.state().outages.extend([503; 2]);
    let down = mock.hub(&[]).open_dataset_repo(ID, None).unwrap();
    assert_eq!(listed(&down), PATHS);
    assert_eq!(down.download(&wanted).unwrap(), paths);
    assert_failed(down.download(&[PATHS[4].into()]), &["not in the cache", "503"]);
}

#[test]
fn a_dataset_opens_at_any_revision() {
    let (mock, _) = with_dataset();
    let commit = mock.put_dataset(ID, "refs/convert/parquet", &[("other.csv", "a")]);
    for variables in [&[], OFFLINE] {
        for revision in ["refs/convert/parquet", &commit] {
            assert_eq!(listed(&mock.hub(variables).open_dataset_repo(ID, Some(revision)).unwrap()), ["other.csv"]);
        }
    }
    let hub = mock.hub(&[]);
    assert_refused(hub.open_dataset_repo(ID, Some("v9")), &["org/data has no revision v9"]);
    assert_refused(hub.open_dataset_repo(ID, Some("../x")), &["cannot be a revision"]);
    assert_refused(hub.open_dataset_repo("org/typo", None), &["nor a dataset", "401"]);
    assert_refused(hub.open_dataset_repo("../x", None), &["not the Hub id of a dataset"]);
}

#[test]
fn a_listing_with_an_unsafe_path_is_not_used() {
    let mock = Mock::start();
    for path in ["../escape.csv", "/absolute.csv", "a\\b.csv"] {
        mock.put_dataset(ID, "main", &[(path, "a")]);
        assert_failed(mock.hub(&[]).open_dataset_repo(ID, None).unwrap().list(), &["not a safe path"]);
    }
}

#[test]
fn a_page_on_another_host_gets_no_token() {
    let (mock, _) = with_dataset();
    let cdn = mock.state().cdn.clone();
    mock.state().pages_at = cdn;
    assert_eq!(listed(&mock.hub(&[("HF_TOKEN", "secret")]).open_dataset_repo(ID, None).unwrap()), PATHS);
    assert!(mock.state().requests.iter().any(|request| request.to_cdn));
    assert!(mock.state().requests.iter().all(|request| request.authorization.is_none() == request.to_cdn));
}

#[test]
fn nothing_is_downloaded_to_a_disk_that_cannot_hold_it_all() {
    let (mock, _) = with_dataset();
    mock.state().lfs_size = Some(1 << 60);
    let repo = mock.hub(&[]).open_dataset_repo(ID, None).unwrap();
    assert_refused(repo.download(&PATHS.map(String::from)), &["org/data needs 1.15 EB", "free", "HF_HUB_CACHE"]);
    assert!(mock.state().requests.iter().all(|request| !request.path.contains("/resolve/")));
}
