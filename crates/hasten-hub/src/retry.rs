//! Which failures deserve another attempt, and how long to wait before it.

use std::time::Duration;

use crate::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_mins(1);
/// The Hub counts requests in windows of five minutes.
const LONGEST_RATE_LIMIT: Duration = Duration::from_mins(10);

/// Why one attempt at a request failed.
pub(crate) enum Failure {
    /// Another attempt may succeed. `pause` is the wait that the server asked for.
    Transient { cause: String, pause: Option<Duration> },
    /// HTTP 429. `reset` is the wait until requests are allowed again.
    RateLimited { reset: Option<Duration> },
    /// The connection or the answer is unusable, and would be again.
    Permanent(String),
    /// The Hub said that the repository is unknown or closed to this user.
    Denied { status: u16, gated: bool },
    /// The Hub knows the repository, but not the revision.
    NoRevision,
    /// A server would not take what was sent to it.
    Rejected { status: u16, reason: String },
    /// The fault is on this machine.
    Local(Error),
}

impl Failure {
    pub(crate) fn transient(cause: impl Into<String>) -> Self {
        Self::Transient { cause: cause.into(), pause: None }
    }

    /// What went wrong, without saying where.
    pub(crate) fn cause(&self) -> String {
        match self {
            Self::Transient { cause, .. } | Self::Permanent(cause) | Self::Rejected { reason: cause, .. } => {
                cause.clone()
            }
            Self::RateLimited { .. } => "HTTP 429, the rate limit is reached".into(),
            Self::Denied { status, .. } => format!("HTTP {status}, access is denied"),
            Self::NoRevision => "HTTP 404, there is no such revision".into(),
            Self::Local(error) => error.to_string(),
        }
    }
}

/// A budget of retries, with pauses that double.
#[derive(Clone)]
pub(crate) struct Backoff {
    /// What the notes say could not be done.
    verb: &'static str,
    longest_rate_limit: Duration,
    retries: u32,
    used: u32,
}

impl Backoff {
    pub(crate) fn new(retries: u32) -> Self {
        Self { verb: "fetch", longest_rate_limit: LONGEST_RATE_LIMIT, retries, used: 0 }
    }

    pub(crate) fn sending(retries: u32) -> Self {
        Self { verb: "send", ..Self::new(retries) }
    }

    /// For a request that the cache or another route can stand in for, where a prompt start is worth more than a long wait.
    pub(crate) fn impatient(self) -> Self {
        Self { longest_rate_limit: LONGEST_PAUSE, ..self }
    }

    pub(crate) fn reset(&mut self) {
        self.used = 0;
    }

    /// Makes attempts until one succeeds, or there is to be no other.
    pub(crate) fn run<T>(mut self, label: &str, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait(failure, label, |line| hasten_terminal::note(line))?,
            }
        }
    }

    /// Announces and waits for the next attempt, or gives `failure` back if there is to be none.
    pub(crate) fn wait(&mut self, failure: Failure, label: &str, note: impl FnOnce(&str)) -> Result<(), Failure> {
        if self.used == self.retries {
            return Err(failure);
        }
        let doubled = FIRST_PAUSE * (1 << self.used);
        let pause = match &failure {
            Failure::Transient { pause, .. } => pause.unwrap_or(doubled).min(LONGEST_PAUSE),
            Failure::RateLimited { reset } if reset.is_none_or(|reset| reset <= self.longest_rate_limit) => {
                reset.unwrap_or(doubled)
            }
            _ => return Err(failure),
        };
        self.used += 1;
        let cause = failure.cause();
        note(&format!("Could not {} {label} ({cause}); trying again in {} s", self.verb, pause.as_secs_f32()));
        std::thread::sleep(pause);
        Ok(())
    }
}
