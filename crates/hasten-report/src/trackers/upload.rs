//! Sending a run's metrics to MLflow and W&B without ever making the run wait.
//!
//! The run only writes `metrics.jsonl`. A thread for each service follows that file, so a backlog takes no memory.
//! Whenever it connects, it asks what the service has and sends the rest. That one rule covers an outage, a resume and
//! a request whose answer was lost.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::rows::{Row, RowReader};
use super::{Values, contain};

/// How often new rows are looked for.
const INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// Once the run has ended, a service gets this many more tries.
const LAST_TRIES: usize = 3;
const LAST_TRIES_APART: Duration = Duration::from_millis(200);
/// How long the end of a run waits for a service that answers nothing.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
/// The same where nothing else is to be done. It is longer than a request may take.
const LONGEST_SILENCE_IN_CATCHING_UP: Duration = Duration::from_secs(35);

/// A run, as MLflow and W&B are told of it.
#[derive(Clone, Debug)]
pub struct TrackedRun {
    /// Letters and digits that no other run has. A resume gives the same.
    pub id: String,
    /// The name that the user gave, which wins over the environment's.
    pub name: Option<String>,
    /// The name if none was given.
    pub default_name: String,
    /// MLflow's experiment or W&B's project, which wins over the environment's.
    pub project: Option<String>,
    /// When the run first began.
    pub started: SystemTime,
    /// The step that it resumes after, or 0.
    pub resumed_after: usize,
    /// Its settings.
    pub parameters: Values,
}

impl TrackedRun {
    /// In whole seconds since 1970, which is all that a checkpoint keeps.
    pub(super) fn start_time(&self) -> u64 {
        self.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
    }

    pub(super) fn timestamp(&self, row: &Row) -> f64 {
        self.start_time() as f64 + row.seconds
    }
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunStatus {
    /// It did all that it was asked.
    Finished,
    /// A signal stopped it.
    Killed,
    /// An error stopped it.
    Failed,
}

/// A place that takes a run's rows. Its calls may block.
pub(super) trait Service: Send + 'static {
    /// What a message calls it.
    const NAME: &'static str;

    /// Finds the run or makes it, and learns which rows it has. Gives a line that tells the user where the run is.
    fn connect(&mut self) -> io::Result<String>;

    /// Whether it had the row when it connected.
    fn has(&self, row: &Row) -> bool;

    /// Sends those of the rows that it lacks. It is also called with none.
    fn send(&mut self, rows: &[Row]) -> io::Result<()>;

    fn finish(&mut self, status: RunStatus) -> io::Result<()>;
}

/// The threads that follow one metrics file. Dropping it stops them, and tells the services nothing.
pub struct Uploads {
    metrics: Arc<File>,
    resumed_after: usize,
    ending: Arc<OnceLock<Ending>>,
    threads: Vec<UploadThread>,
}

#[derive(Clone, Copy)]
enum Ending {
    Run(RunStatus),
    Dropped,
}

struct UploadThread {
    name: &'static str,
    handle: JoinHandle<()>,
    state: SharedState,
}

/// What a thread has to tell the run. No thread holds the lock during a request.
#[derive(Clone, Default)]
struct SharedState(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    messages: Vec<String>,
    last_answer: Option<Instant>,
    has_warned: bool,
    /// Whether the service has every row and the status.
    is_complete: bool,
}

impl SharedState {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn warn_once(&self, warning: impl std::fmt::Display) {
        let mut state = self.lock();
        if !state.has_warned {
            state.has_warned = true;
            state.messages.push(format!("Warning: {warning}"));
        }
    }
}

impl Uploads {
    /// `metrics` is the run's `metrics.jsonl`, already cut back to the step that it resumes after.
    pub fn new(metrics: File, resumed_after: usize) -> Self {
        Self { metrics: Arc::new(metrics), resumed_after, ending: Arc::default(), threads: Vec::new() }
    }

    pub(super) fn add<S: Service>(&mut self, service: S) -> io::Result<()> {
        let state = SharedState::default();
        let follower = Follower {
            service,
            metrics: Arc::clone(&self.metrics),
            resumed_after: self.resumed_after,
            ending: Arc::clone(&self.ending),
            state: state.clone(),
            has_connected: false,
            backoff: INTERVAL,
        };
        let handle = thread::Builder::new().name("hasten-tracker".to_owned()).spawn(move || follower.run())?;
        self.threads.push(UploadThread { name: S::NAME, handle, state });
        Ok(())
    }

    /// The lines that the user has not yet been shown. The caller prints them, since it may have a progress bar to spare.
    pub fn take_messages(&self) -> Vec<String> {
        self.threads.iter().flat_map(|thread| std::mem::take(&mut thread.state.lock().messages)).collect()
    }

    /// Sends what is left and the status. It waits for at most `limit`, and for 5 seconds if no answer comes.
    ///
    /// Gives the names of the services that did not get it all.
    pub fn finish(&self, status: RunStatus, limit: Duration) -> Vec<&'static str> {
        self.wait(status, limit, LONGEST_SILENCE)
    }

    /// As [`Self::finish`] for a run that had ended earlier, with time for a slow service.
    pub fn catch_up(&self) -> Vec<&'static str> {
        self.wait(RunStatus::Finished, Duration::MAX, LONGEST_SILENCE_IN_CATCHING_UP)
    }

    fn wait(&self, status: RunStatus, limit: Duration, longest_silence: Duration) -> Vec<&'static str> {
        self.end(Ending::Run(status));
        let began = Instant::now();
        let is_worth_waiting_for = |thread: &UploadThread| {
            let silent_since = thread.state.lock().last_answer.map_or(began, |answer| answer.max(began));
            !thread.handle.is_finished() && silent_since.elapsed() < longest_silence
        };
        while began.elapsed() < limit && self.threads.iter().any(is_worth_waiting_for) {
            thread::sleep(Duration::from_millis(5));
        }

        let mut behind = Vec::new();
        for UploadThread { name, state, .. } in &self.threads {
            if !state.lock().is_complete {
                state.warn_once(format!("{name} is slow or does not answer, so hasten has stopped waiting for it"));
                behind.push(*name);
            }
        }
        behind
    }

    fn end(&self, ending: Ending) {
        self.ending.get_or_init(|| ending);
        for thread in &self.threads {
            thread.handle.thread().unpark();
        }
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        self.end(Ending::Dropped);
    }
}

struct Follower<S> {
    service: S,
    metrics: Arc<File>,
    resumed_after: usize,
    ending: Arc<OnceLock<Ending>>,
    state: SharedState,
    has_connected: bool,
    backoff: Duration,
}

impl<S: Service> Follower<S> {
    fn run(mut self) {
        let mut tries_left = LAST_TRIES;
        while let Err(error) = contain(|| self.connect_and_follow()) {
            self.report(&error);
            match self.ending.get() {
                None => thread::park_timeout(self.backoff),
                Some(Ending::Run(_)) if tries_left > 0 => {
                    tries_left -= 1;
                    thread::sleep(LAST_TRIES_APART);
                }
                Some(_) => return,
            }
            self.backoff = LONGEST_BACKOFF.min(2 * self.backoff);
        }
    }

    /// Returns when the run has ended, or at the first failure.
    fn connect_and_follow(&mut self) -> io::Result<()> {
        let location = self.service.connect()?;
        let is_first_connection = !std::mem::replace(&mut self.has_connected, true);
        if is_first_connection {
            self.tell(location);
        }
        // Later, the rows that it has are those that this thread sent.
        let mut looks_for_repeats = is_first_connection;

        let metrics = Arc::clone(&self.metrics);
        let mut reader = RowReader::new(&metrics);
        loop {
            self.state.lock().last_answer = Some(Instant::now());
            // This is read before the file is, so that the file is whole if the run has ended.
            let status = match self.ending.get() {
                None => None,
                Some(Ending::Run(status)) => Some(*status),
                Some(Ending::Dropped) => return Ok(()),
            };
            let rows = reader.next_rows(status.is_some())?;
            if looks_for_repeats && rows.iter().any(|row| row.step > self.resumed_after && self.service.has(row)) {
                looks_for_repeats = false;
                self.tell(format!(
                    "Notice: {} already has steps after step {} of this run, and keeps their first values",
                    S::NAME,
                    self.resumed_after
                ));
            }
            self.service.send(&rows)?;
            if reader.is_behind() {
                continue;
            }
            if let Some(status) = status {
                self.service.finish(status)?;
                self.state.lock().is_complete = true;
                return Ok(());
            }
            self.backoff = INTERVAL;
            thread::park_timeout(INTERVAL);
        }
    }

    fn report(&self, error: &io::Error) {
        let cause = error.to_string().replace(['\r', '\n'], " ");
        let cause = cause.trim_end_matches(['.', ' ']);
        self.state.warn_once(format!(
            "cannot log to {}: {cause}. Training goes on, and what was missed is sent once that works.",
            S::NAME
        ));
    }

    fn tell(&self, message: String) {
        self.state.lock().messages.push(message);
    }
}
