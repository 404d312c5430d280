//! Which failures deserve another attempt, and how long to wait before it.

use std::time::Duration;

use crate::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);

/// Why one attempt at a request failed.
pub(crate) enum Failure {
    /// Another attempt may succeed. `pause` is the wait that the server asked for.
    Transient { cause: String, pause: Option<Duration> },
    /// The connection or the answer is unusable, and would be again.
    Permanent(String),
    /// The Hub said that the model is unknown or closed to this user.
    Denied { status: u16, gated: bool },
    /// The fault is on this machine.
    Local(Error),
}

impl Failure {
    pub(crate) fn transient(cause: impl Into<String>) -> Self {
        Self::Transient { cause: cause.into(), pause: None }
    }
}

/// A budget of retries, with pauses that double.
pub(crate) struct Backoff {
    retries: u32,
    used: u32,
}

impl Backoff {
    pub(crate) fn new(retries: u32) -> Self {
        Self { retries, used: 0 }
    }

    pub(crate) fn reset(&mut self) {
        self.used = 0;
    }

    /// Announces and waits for the next attempt, or gives `failure` back if there is to be none.
    pub(crate) fn wait(&mut self, failure: Failure, label: &str, note: impl FnOnce(&str)) -> Result<(), Failure> {
        match failure {
            Failure::Transient { cause, pause } if self.used < self.retries => {
                let pause = pause.unwrap_or(FIRST_PAUSE * (1 << self.used)).min(LONGEST_PAUSE);
                self.used += 1;
                note(&format!("Could not fetch {label} ({cause}); trying again in {} s", pause.as_secs_f32()));
                std::thread::sleep(pause);
                Ok(())
            }
            failure => Err(failure),
        }
    }
}
