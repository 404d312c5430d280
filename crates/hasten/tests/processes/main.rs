//! The library in jobs of several processes. Each test runs again in a child for each rank.

mod checkpoints;
mod collectives;
mod hangs;
mod model;
#[path = "../../../../tests/ports/mod.rs"]
mod ports;
mod training;

use std::path::PathBuf;
use std::process::{Command, Stdio};

use hasten::{Accelerator, Ranks, Result, Settings};

/// Runs `body` in one job after another, each of which is its size and then variables. They share a scratch folder.
fn in_jobs(jobs: &[&str], body: impl FnOnce(Settings)) {
    if std::env::var_os("SCRATCH").is_some() {
        return body(Settings::from_env().unwrap());
    }
    let scratch = tempfile::tempdir().unwrap();
    for job in jobs {
        let (size, variables) = job.split_once(' ').unwrap_or((job, ""));
        let port = ports::free_port();
        let start = |rank: usize| {
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.args(["--exact", std::thread::current().name().unwrap()]).env("SCRATCH", scratch.path());
            child.envs([("WORLD_SIZE", size), ("RANK", &rank.to_string()), ("LOCAL_RANK", &rank.to_string())]);
            child.envs([("MASTER_PORT", port.as_str()), ("OMP_NUM_THREADS", "1"), ("HASTEN_TIMEOUT", "240")]);
            child.envs([("HASTEN_DEVICE", "cpu"), ("HASTEN_PRECISION", "fp32")]);
            child.envs(variables.split(' ').filter_map(|word| word.split_once('=')));
            child.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let children: Vec<_> = (0..size.parse().unwrap()).map(start).collect();
        let outputs: Vec<_> = children.into_iter().map(|child| child.wait_with_output().unwrap()).collect();
        let texts: Vec<_> = outputs
            .iter()
            .map(|it| String::from_utf8_lossy(&[&it.stdout[..], &it.stderr].concat()).into_owned())
            .collect();
        let has_passed =
            outputs.iter().zip(&texts).all(|(output, text)| output.status.success() && text.contains("ok. 1 passed"));
        assert!(has_passed, "in the job {job}:\n{}", texts.join("\n----\n"));
    }
}

fn scratch() -> PathBuf {
    std::env::var_os("SCRATCH").unwrap().into()
}

fn join(settings: &Settings, change: impl FnOnce(&mut Settings)) -> Accelerator {
    let mut settings = settings.clone();
    change(&mut settings);
    Accelerator::new(settings).unwrap()
}

/// One that trains by itself, to compare with.
fn alone(settings: &Settings) -> Accelerator {
    let local_rank = settings.ranks.local_rank;
    join(settings, |settings| {
        settings.ranks = Ranks::default();
        settings.ranks.local_rank = local_rank;
    })
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, words: &[&str]) {
    let message = outcome.err().expect("it should fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

#[test]
fn an_accelerator_may_be_shared_with_other_threads() {
    let accelerator = Accelerator::new(Settings::default()).unwrap();
    std::thread::scope(|scope| drop(scope.spawn(|| accelerator.group().set_trigger())));
    assert!(std::thread::spawn(move || accelerator.group().check_trigger().unwrap()).join().unwrap());
}
