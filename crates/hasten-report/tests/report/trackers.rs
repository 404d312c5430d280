use std::cell::RefCell;
use std::process::Command;
use std::rc::Rc;
use std::{fs, io};

use hasten_report::{JsonLines, Tracker, Trackers, Values};
use serde_json::json;

fn loss(value: f64) -> Values {
    Values::from_iter([("loss".into(), json!(value))])
}

#[test]
fn a_resumed_file_keeps_whole_lines_up_to_the_step() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("metrics.jsonl");
    let kept = "{\"step\":1,\"loss\":2.5}\n{\"step\":2,\"loss\":null}\n{\"step\":2,\"eval_loss\":3}\n";
    for tail in ["", "{\"step\":3,\"loss\":9}\n", "{\"step\":2,\"loss\":9}", "{\"ste", "\0\0\n"] {
        fs::write(&path, format!("{kept}{tail}")).unwrap();
        let mut metrics = JsonLines::open(&path, 2).unwrap();
        assert_eq!(["loss", "eval_loss", "lr"].map(|key| metrics.last(key)), [Some(2.5), Some(3.0), None]);
        metrics.log(3, &loss(1.5)).unwrap();
        assert_eq!(metrics.last("loss"), Some(1.5));
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("{kept}{{\"step\":3,\"loss\":1.5}}\n"));
    }
}

#[test]
fn a_new_run_starts_empty() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("metrics.jsonl");
    JsonLines::open(&path, 0).unwrap().log(0, &loss(1.0)).unwrap();
    assert_eq!(JsonLines::open(&path, 0).unwrap().last("loss"), None);
    assert_eq!(fs::read(&path).unwrap(), b"");
}

#[test]
#[cfg(target_os = "linux")]
fn a_device_is_neither_read_nor_synced() {
    let mut metrics = JsonLines::open("/dev/full".as_ref(), 5).unwrap();
    metrics.flush().unwrap();
    assert_eq!(metrics.log(6, &loss(1.0)).unwrap_err().kind(), io::ErrorKind::StorageFull);
}

/// Notes its calls, and from the second step on does what it is named for.
struct Mock(&'static str, Rc<RefCell<Vec<String>>>);

impl Tracker for Mock {
    fn name(&self) -> &str {
        self.0
    }

    fn log(&mut self, step: usize, _: &Values) -> io::Result<()> {
        self.1.borrow_mut().push(format!("{} {step}", self.0));
        match (self.0, step) {
            ("failing", 2..) => Err(io::Error::other("no\nroom.")),
            ("panicking", 2..) => panic!("a bug"),
            _ => Ok(()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.0 == "unflushable" { Err(io::Error::other("no disk")) } else { Ok(()) }
    }
}

#[test]
fn broken_trackers_are_dropped_and_the_others_go_on() {
    let (mut trackers, calls) = (Trackers::default(), Rc::default());
    for name in ["failing", "panicking", "unflushable", "sound"] {
        trackers.add(Mock(name, Rc::clone(&calls)));
    }
    for step in 1..=3 {
        trackers.log(step, &loss(1.0));
        trackers.flush();
    }
    let expected = "failing 1, panicking 1, unflushable 1, sound 1, failing 2, panicking 2, sound 2, sound 3";
    assert_eq!(calls.borrow().join(", "), expected);
}

#[test]
fn each_broken_tracker_gets_one_warning() {
    let test = "trackers::broken_trackers_are_dropped_and_the_others_go_on";
    let output = Command::new(std::env::current_exe().unwrap()).args(["--exact", test]).output().unwrap();
    let expected = [
        "Warning: no disk. Training goes on without unflushable.",
        "Warning: no room. Training goes on without failing.",
        "Warning: a bug. Training goes on without panicking.",
    ];
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(stderr.lines().filter(|line| line.starts_with("Warning")).collect::<Vec<_>>(), expected);
}
