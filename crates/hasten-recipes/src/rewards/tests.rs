//! Each kind of reward, from its `--reward` to its scores.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Completion, Group, Progress, Reward, Scored, open};

const TIMEOUT: Duration = Duration::from_mins(1);

fn opened(spec: &str) -> Box<dyn Reward> {
    open(spec, None, TIMEOUT).unwrap()
}

fn refusal(spec: &str) -> String {
    match open(spec, None, TIMEOUT) {
        Err(error @ hasten::Error::Refused(_)) => error.to_string(),
        _ => panic!("{spec} was not refused"),
    }
}

/// A folder with `source` in a file, and the file's path.
fn python_file(source: &str) -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rewards.py");
    fs_err::write(&path, source).unwrap();
    (folder, path.display().to_string())
}

/// Scores the same texts for each record. A text has a token for each byte.
fn score_at(step: usize, reward: &dyn Reward, records: &[Value], texts: &[&str]) -> Result<Scored, String> {
    let completion = |text: &&str| Completion { text: (*text).to_owned(), ids: text.bytes().map(u32::from).collect() };
    let completions: Vec<_> = texts.iter().map(completion).collect();
    let places: Vec<_> = (1..=records.len()).map(|line| format!("line {line} of train.jsonl")).collect();
    let mut groups = Vec::new();
    let numeric_columns = &BTreeSet::new();
    for (record, place) in records.iter().zip(&places) {
        let columns = record.as_object().unwrap();
        groups.push(Group { place, prompt: &record["prompt"], columns, numeric_columns, completions: &completions });
    }
    reward.score(&groups, Progress { step, total_steps: 10, epoch: 0.5 })
}

fn rewards(reward: &dyn Reward, record: Value, texts: &[&str]) -> Value {
    json!(score_at(3, reward, &[record], texts).unwrap().rewards[0])
}

fn problem(reward: &dyn Reward, record: &Value) -> String {
    reward.check(record.as_object().unwrap()).unwrap_err()
}

#[track_caller]
fn assert_has(message: &str, part: &str) {
    assert!(message.contains(part), "{part:?} is not in: {message}");
}

#[test]
fn names_are_read_in_any_spelling() {
    for (spec, name) in [("Last-Number", "last_number"), ("EXACT:gold", "exact_answer"), ("regex:a.py:b", "pattern")] {
        assert_eq!(opened(spec).name(), name);
    }
    for spec in ["", "model", "accuracy", "last_numbr:answer", "a/b.txt:f"] {
        assert_has(&refusal(spec), "A reward is one of");
    }
    assert_has(&refusal("pattern:("), "not a regular expression");
    assert_has(&refusal("pattern"), "needs a regular expression");
    assert_has(&refusal("length:0"), "above 0");
    assert_has(&refusal("json:x"), "no argument");
    assert_has(&refusal("\x1b[2J"), "\\u001b[2J");
}

#[test]
fn exact_answer_compares_trimmed_texts() {
    let exact = &*opened("exact_answer");
    assert_eq!(rewards(exact, json!({"label": "x", "Solution": " Paris"}), &["Paris\n", "paris"]), json!([1.0, 0.0]));
    assert_eq!(rewards(exact, json!({"answer": [4, "four"]}), &["4", "four", "5"]), json!([1.0, 1.0, 0.0]));
    assert_eq!(rewards(exact, json!({"answer": "[]"}), &["[]"]), json!([1.0]));
    for blank in [json!(null), json!(" "), json!([])] {
        assert_eq!(rewards(exact, json!({"answer": blank}), &[""]), json!([null]));
    }
    assert_eq!(rewards(&*opened("exact:gold.text"), json!({"gold": {"text": "a"}}), &["a"]), json!([1.0]));
    assert_has(&problem(exact, &json!({"gold": 1})), "has no `answer`; it has the columns `gold`.");
    assert_has(&problem(exact, &json!({"answer": {"a": 1}})), "has an object in `answer`");
}

#[test]
fn last_number_compares_values() {
    let last = &*opened("last_number");
    let record = json!({"answer": "2 * 617\n#### 1,234"});
    assert_eq!(rewards(last, record, &["So 1234.0.", "1234 or 5", "no idea"]), json!([1.0, 0.0, 0.0]));
    assert_eq!(rewards(last, json!({"answer": 1e-7}), &["0.0000001", "-7"]), json!([1.0, 0.0]));
    assert_has(&problem(last, &json!({"answer": "many"})), "has no number in `answer`");
    assert_has(&score_at(0, last, &[json!({})], &["1"]).unwrap_err(), "line 1 of train.jsonl has no `answer`");
}

#[test]
fn form_is_scored_without_columns() {
    assert_eq!(rewards(&*opened("pattern:(?<=A: )\\d"), json!({}), &["so A: 4", "4"]), json!([1.0, 0.0]));
    assert_eq!(rewards(&*opened("length:4"), json!({}), &["", "a", "abcd", "abcdefgh"]), json!([0.0, 0.25, 1.0, 0.5]));
    assert_eq!(rewards(&*opened("length"), json!({}), &["", &"a".repeat(100)]), json!([1.0, 0.5]));
    let texts = [" {\"a\": [1]}\n", "[]", "3", "{} x", "[1,]", "```json\n{}\n```"];
    assert_eq!(rewards(&*opened("valid_json"), json!({}), &texts), json!([1.0, 1.0, 0.0, 0.0, 0.0, 0.0]));
}

#[test]
fn python_gets_the_keywords_of_trl() {
    let (folder, file) = python_file(
        r#"
import os, signal, sys
from beside import ONE

def reward(prompts, completions, completion_ids, gold, trainer_state, log_metric, log_extra, **kwargs):
    os.write(1, b"\n")
    assert sys.stdin.read() == ""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if prompts == ["Hi", "Hi"]:
        assert completions == ["a", "é"]
    else:
        assert prompts[0] == [{"role": "user", "content": "Hi"}] and prompts[0] is not prompts[1]
        assert completions[1] == [{"role": "assistant", "content": "é"}]
    assert completion_ids == [[97], [195, 169]]
    assert (trainer_state.global_step, trainer_state.max_steps, trainer_state.epoch) == (3, 10, 0.5)
    log_metric("gold", gold[0])
    log_metric("empty", float("nan"))
    log_extra("note", ["x", "y"])
    return (gold[1] == ONE, None)
"#,
    );
    fs_err::write(folder.path().join("beside.py"), "ONE = 1").unwrap();
    let reward = &*opened(&format!("{file}:reward"));
    assert_eq!(reward.name(), "reward");
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let records = [json!({"prompt": "Hi", "gold": 1}), json!({"prompt": messages, "gold": 2})];
    let scored = score_at(3, reward, &records, &["a", "é"]).unwrap();
    assert_eq!(json!(scored.rewards), json!([[1.0, null], [0.0, null]]));
    assert_eq!(json!(scored.metrics), json!([["gold", 1.5]]));
    assert_has(&problem(reward, &json!({"answer": 1})), "has no `gold`, which the reward `reward` takes");
    assert_has(&score_at(3, reward, &[json!({})], &["a"]).unwrap_err(), "the record has no `gold`");
}

#[test]
fn python_takes_any_callable() {
    let (_folder, file) = python_file(
        r#"
import asyncio, functools, multiprocessing, os, signal, time

class Scaled:
    def __call__(self, completions, by=1):
        return (by * len(text) for text in completions)

scaled = Scaled()
partial = functools.partial(scaled, by=1)
arrived = []
both = asyncio.Event()

async def together(completions):
    arrived.append(asyncio.get_running_loop())
    if len(arrived) == 2:
        both.set()
    await both.wait()
    assert arrived[0] is arrived[-1]
    return [len(text) for text in completions]

def size(text):
    return len(text)

def pooled(completions):
    os.kill(os.getpid(), signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGINT)
    sleeper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    sleeper.start()
    sleeper.terminate()
    sleeper.join()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(size, completions)
"#,
    );
    for function in ["scaled", "partial", "together", "pooled"] {
        let reward = &*opened(&format!("{file}:{function}"));
        let scored = score_at(0, reward, &[json!({}), json!({})], &["ab"]).unwrap();
        assert_eq!(json!(scored.rewards), json!([[2.0], [2.0]]), "{function}");
        assert_eq!(rewards(reward, json!({}), &["abc"]), json!([3.0]), "{function}");
    }
}

#[test]
fn random_numbers_depend_on_the_step_and_the_prompt() {
    let (_folder, file) = python_file("import random\ndef noise(): return [random.random()]");
    let reward = &*opened(&format!("{file}:noise"));
    let records = [json!({"prompt": "a"}), json!({"prompt": "b"})];
    let both = score_at(1, reward, &records, &[""]).unwrap().rewards;
    assert_ne!(both[0], both[1]);
    assert_eq!(score_at(1, reward, &records[1..], &[""]).unwrap().rewards[0], both[1]);
    assert_ne!(score_at(2, reward, &records[1..], &[""]).unwrap().rewards[0], both[1]);
}

#[test]
fn what_cannot_be_imported_is_refused() {
    assert_has(&refusal("absent.py:f"), "there is no file absent.py");
    for (source, function, expected) in [
        ("from os import getcwd\ndef brief(): pass", "", "rewards.py:brief`. It has brief, getcwd."),
        ("def brief(): pass\nlimit = 3", ":limit", "has no function `limit`. It has brief."),
        ("def f(:", ":f", "SyntaxError"),
        ("import absent_package", ":f", "No module named 'absent_package'"),
        ("import os\nos._exit(3)", ":f", "exit status: 3"),
    ] {
        let (_folder, file) = python_file(source);
        assert_has(&refusal(&format!("{file}{function}")), expected);
    }
    assert_eq!(opened("os.path:join").name(), "join");
}

#[test]
fn a_failure_names_its_record_and_the_next_call_works() {
    let (_folder, file) = python_file(
        "import os, sys\ndef fail(text): raise ValueError(text)\ndef reward(prompts): return eval(prompts[0])",
    );
    let reward = &*opened(&format!("{file}:reward"));
    for (code, expected) in [
        ("fail('\\x1b[2J\\ud800')", "line 2, in fail"),
        ("sys.exit(4)", "SystemExit: 4"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("[1, 2]", "a list of 2 for a group of 1"),
        ("None", "None, which is not a list"),
        ("['1']", "'1' for completion 1, which is not a number"),
        ("[float('nan')]", "nan for completion 1, which is not finite"),
        ("[10 ** 400]", "is not finite"),
    ] {
        let error = score_at(0, reward, &[json!({"prompt": "[1]"}), json!({"prompt": code})], &["a"]).unwrap_err();
        assert_has(&error, "the reward `reward` failed on line 2 of train.jsonl: ");
        assert_has(&error, expected);
        assert!(!error.contains('\x1b'));
    }
}

#[test]
fn a_timeout_kills_the_children_too() {
    let (folder, file) = python_file(
        r#"
import fcntl, pathlib, subprocess

lock = open(pathlib.Path(__file__).with_name("lock"), "w")
fcntl.flock(lock, fcntl.LOCK_EX)
child = subprocess.Popen(["sleep", "600"], stdin=lock)

def hang():
    child.wait()
"#,
    );
    let reward = open(&format!("{file}:hang"), None, Duration::from_millis(200)).unwrap();
    let error = score_at(0, &*reward, &[json!({})], &["a"]).unwrap_err();
    assert_has(&error, "longer than 0.2 s, and was stopped. If it needs longer, raise --reward-timeout");
    // The lock is free once both processes are gone.
    let lock = std::fs::File::open(folder.path().join("lock")).unwrap();
    let start = Instant::now();
    while lock.try_lock().is_err() {
        assert!(start.elapsed() < TIMEOUT, "a process is left");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_blocked_write_times_out() {
    let (_folder, file) = python_file("import os\ndef pid(): return [os.getpid()]");
    let reward = &*open(&format!("{file}:pid"), None, Duration::from_secs(2)).unwrap();
    let pid = rewards(reward, json!({}), &[""])[0].as_f64().unwrap();
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::STOP).unwrap();
    let error = score_at(0, reward, &[json!({"long": "x".repeat(4 << 20)})], &[""]).unwrap_err();
    assert_has(&error, "--reward-timeout");
}
