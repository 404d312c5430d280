//! `owner/name@revision`.

use hasten_hub::is_local_path;

use crate::mock::{COMMIT, ID, Mock};
use crate::{assert_refused, text};

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

#[test]
fn a_branch_a_tag_a_pull_request_and_a_commit_open_online_and_then_offline() {
    let mock = Mock::start();
    assert_eq!(mock.open().pinned_commit(), None);
    mock.open().require("config.json").unwrap();
    for revision in ["v1.0", "feature/a@b", "refs/pr/1"] {
        let commit = mock.put_model(ID, revision, &[("config.json", format!(r#"{{"at": "{revision}"}}"#))]);
        assert_refused(mock.hub(OFFLINE).open(&format!("{ID}@{revision}")), &[revision, "HF_HUB_OFFLINE"]);
        for (variables, name) in [(&[][..], revision), (&[], &commit), (OFFLINE, revision), (OFFLINE, &commit)] {
            let files = mock.hub(variables).open(&format!("{ID}@{name}")).unwrap();
            assert_eq!(files.json("config.json").unwrap().unwrap()["at"], revision);
            assert_eq!((files.name(), files.pinned_commit()), (ID, Some(&*commit)));
        }
        assert_eq!(fs_err::read_to_string(mock.cached(&format!("refs/{revision}"))).unwrap(), commit);
    }
    assert_eq!(fs_err::read_to_string(mock.cached("refs/main")).unwrap(), COMMIT);
}

#[test]
fn a_revision_that_is_unknown_or_malformed_is_refused() {
    let mock = Mock::start();
    assert_refused(mock.hub(&[]).open("org/model@v9"), &["org/model has no revision v9"]);
    mock.state().requests.clear();
    for revision in ["", "../../x", "a b", "/a", "a\n"] {
        assert_refused(mock.hub(&[]).open(&format!("{ID}@{revision}")), &["cannot be a revision"]);
    }
    assert!(mock.state().requests.is_empty());
}

#[test]
fn a_folder_may_have_an_at_sign_in_its_name() {
    let mock = Mock::start();
    let folder = mock.home.path().join("model@v1");
    assert_refused(mock.hub(&[]).open(text(&folder)), &["there is no folder"]);
    fs_err::create_dir(&folder).unwrap();
    assert!(mock.hub(&[]).open(text(&folder)).unwrap().folder().is_some());
    assert!(is_local_path(text(&folder)) && !is_local_path("org/model@refs/pr/1"));
}
