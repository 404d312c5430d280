//! The library in jobs of several processes. Each test runs again in a child for each rank.

mod checkpoints;
mod collectives;
mod hangs;
#[path = "../../../../tests/jobs/mod.rs"]
mod jobs;
mod model;
#[path = "../../../../tests/ports/mod.rs"]
mod ports;
mod replicas;
mod training;

use std::path::PathBuf;

use hasten::{Accelerator, Ranks, Result, Settings};

use self::jobs::in_jobs;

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
