//! Local folders, and input that is refused before any request.

use crate::mock::Mock;
use crate::{assert_refused, folder_with, text, try_hub};

#[test]
fn a_folder_serves_its_files_under_its_canonical_name() {
    let (folder, _) = folder_with(&[("model/config.json", r#"{"layers": 2}"#)]);
    let path = fs_err::canonicalize(folder.path().join("model")).unwrap();
    let hub = try_hub(&[("HOME", text(folder.path()))]).unwrap();
    let files = hub.open("~/model/../model").unwrap();
    assert_eq!((files.name(), files.folder()), (text(&path), Some(&*path)));
    assert_eq!(files.json("config.json").unwrap().unwrap()["layers"], 2);
    assert_eq!(files.json("absent.json").unwrap(), None);
    assert_refused(files.require("absent.json"), &[text(&path), "absent.json"]);
    assert_refused(hub.open("~/model/config.json"), &["is a file"]);
}

#[test]
fn pythons_bare_infinity_is_read_in_transformers_form() {
    let (_folder, files) =
        folder_with(&[("config.json", r#"{"limit": [-Infinity, Infinity], "note": "\"Infinity\\"}"#)]);
    let config = files.json("config.json").unwrap().unwrap();
    assert_eq!(config["limit"].to_string(), r#"[{"__float__":"-Infinity"},{"__float__":"Infinity"}]"#);
    assert_eq!(config["note"], "\"Infinity\\");
}

#[test]
fn malformed_json_is_located() {
    let (_folder, files) = folder_with(&[("config.json", "{\n  \"a\": ,\n}"), ("list.json", "[]")]);
    assert_refused(files.json("config.json"), &[files.name(), "config.json", "line 2 column 8"]);
    assert_refused(files.json("list.json"), &["list.json", "expected a map"]);
}

#[test]
fn bad_model_names_never_reach_the_network() {
    let mock = Mock::start();
    for name in ["./absent", "../absent", "/absent", "~/absent", "a/b/c", "absent/"] {
        assert_refused(mock.hub(&[]).open(name), &["there is no folder", name]);
    }
    for name in ["", "a b", "a--b", "a/..", "a?b", "é"] {
        assert_refused(mock.hub(&[]).open(name), &["neither a folder nor a Hub id"]);
    }
    assert!(mock.state().requests.is_empty());
}

#[test]
fn file_names_cannot_leave_the_model() {
    let ((_folder, local), mock) = (folder_with(&[]), Mock::start());
    for files in [local, mock.open()] {
        for name in ["", "..", "../x", "a/../../x", "/x", "a\\b", "a\0b"] {
            assert_refused(files.get(name), &["relative path"]);
            assert_refused(files.contains(name), &["relative path"]);
        }
    }
}

#[test]
fn bad_variables_are_named_and_secrets_are_not_repeated() {
    for (name, value) in [
        ("HF_ENDPOINT", "ftp://user:secret@mirror"),
        ("HF_HUB_OFFLINE", "maybe"),
        ("HF_HUB_ETAG_TIMEOUT", "-1"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "nan"),
        ("HF_TOKEN", "secret\nsecret"),
        ("HTTPS_PROXY", "gopher://user:secret@proxy"),
    ] {
        assert!(!assert_refused(try_hub(&[(name, value)]), &[name]).contains("secret"));
    }
}
