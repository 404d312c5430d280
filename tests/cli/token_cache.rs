//! A large file is tokenized once, and the cache never changes what is trained.

use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use serde_json::json;

use super::*;

/// Two full chunks and a part of another. One record has a column that is not used.
fn records(word: &str) -> String {
    let record = |number: usize| match number {
        7 => json!({ "prompt": "a", "completion": "b", "note": "c" }),
        1500 => json!({ "prompt": word, "completion": "b" }),
        _ => json!({ "prompt": format!("a {number}"), "completion": format!("b {}", number % 17) }),
    };
    (0..2100).map(|number| record(number).to_string() + "\n").collect()
}

impl Scratch {
    /// The summary of a dry run with a cache of its own, and stderr.
    fn dry_run_with_cache(&self, options: &str) -> (Value, String) {
        let mut command = self.command(&format!("--data large.jsonl --dry-run --json {options}"));
        let outcome = Outcome::of(command.env("HASTEN_CACHE", self.path("cache")));
        let stderr = outcome.stderr.clone();
        (outcome.json(), stderr)
    }

    fn cache_entries(&self) -> Vec<PathBuf> {
        let folder = self.path(format!("cache/tokens-{}", rustix::process::geteuid().as_raw()));
        std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
    }
}

#[test]
fn a_second_start_takes_its_tokens_from_the_cache_and_says_all_that_the_first_did() {
    let scratch = Scratch::new();
    scratch.write("large.jsonl", records("x"));
    let (expected, uncached) = scratch.dry_run_with_cache("--model smollm2 --cache-tokens=false");
    assert!(scratch.cache_entries().is_empty() && uncached.contains("`note` (1 record)"), "{uncached}");

    for words in ["Tokens: kept in", "Tokens: those of 2048 records of large.jsonl are from"] {
        let (summary, stderr) = scratch.dry_run_with_cache("--model smollm2");
        let other_lines: Vec<_> = stderr.lines().filter(|line| !line.starts_with(words)).collect();
        assert!(summary == expected && stderr.contains(words), "{stderr}");
        assert_eq!(other_lines, uncached.lines().collect::<Vec<_>>());
    }
    let entries = scratch.cache_entries();
    let mode = entries[0].parent().unwrap().metadata().unwrap().permissions().mode();
    assert_eq!((entries.len(), mode & 0o777), (2, 0o700));

    // A damaged entry is made again.
    let mut bytes = std::fs::read(&entries[0]).unwrap();
    *bytes.iter_mut().nth_back(40).unwrap() ^= 1;
    std::fs::write(&entries[0], bytes).unwrap();
    let (summary, stderr) = scratch.dry_run_with_cache("--model smollm2");
    assert!(summary == expected && stderr.contains("those of 1024 records"), "{stderr}");
}

#[test]
fn whatever_changes_the_tokens_misses_the_cache_and_old_entries_go() {
    let scratch = Scratch::new();
    scratch.write("large.jsonl", records("x"));
    scratch.dry_run_with_cache("--model smollm2");
    for options in ["--model qwen3", "--model smollm2 --max-length 500", "--model smollm2 --add-tokens 16"] {
        let (_, stderr) = scratch.dry_run_with_cache(options);
        assert!(!stderr.contains("Tokens: those of"), "{options}: {stderr}");
    }

    scratch.write("large.jsonl", records("a longer prompt"));
    let (summary, stderr) = scratch.dry_run_with_cache("--model smollm2");
    assert!(stderr.contains("those of 1024 records"), "{stderr}");
    assert_eq!(summary, scratch.dry_run_with_cache("--model smollm2 --cache-tokens=false").0);

    for entry in scratch.cache_entries() {
        std::fs::File::open(entry).unwrap().set_modified(SystemTime::now() - Duration::from_hours(8 * 24)).unwrap();
    }
    scratch.dry_run_with_cache("--model qwen3 --cache-tokens=false");
    assert!(scratch.cache_entries().is_empty());
}

#[test]
fn a_template_that_reads_the_clock_finds_its_tokens_for_as_long_as_it_reads_the_same() {
    let scratch = Scratch::new();
    scratch.write("large.jsonl", records("x"));
    let turns = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}";
    let entries_after_two_starts = |clock: &str| {
        scratch
            .write("dated.jinja", format!("{{% if strftime_now is defined %}}{{{{ {clock} }}}}{{% endif %}}{turns}"));
        let before = scratch.cache_entries().len();
        for _ in 0..2 {
            scratch.dry_run_with_cache("--model smollm2 --chat-template dated.jinja");
        }
        scratch.cache_entries().len() - before
    };
    // The century, nanoseconds, and a format that is computed.
    let clocks = ["strftime_now('%C')", "strftime_now('%s%N')", "strftime_now('%' ~ 'C')"];
    assert_eq!(clocks.map(entries_after_two_starts), [2, 4, 0]);
}
