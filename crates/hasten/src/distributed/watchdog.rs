//! The watchdog: a thread in each process that says, through the store, how far its process has come.
//!
//! When a collective fails, its rank calls the roll. A process that is stuck in the user's code still answers, and one
//! that is frozen or gone does not. Only this thread waits on the store, which may itself be frozen.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use hasten_torch::internal::{Rendezvous, Store};
use hasten_torch::note;

use super::blame::{Link, Position, blame, blame_frozen, blame_silent};
use crate::{Problem, Result};

/// How often a small job's ranks look for a roll call. A large job's look less often, to spare the store.
const POLL: Duration = Duration::from_millis(100);
/// Time for an answer on a busy machine, beyond two polls.
const PATIENCE: Duration = Duration::from_millis(1500);

enum Request {
    Explain(String, Sender<Option<Problem>>),
    Leave(Sender<()>),
}

/// A long time in which this process did not run, as after SIGSTOP.
#[derive(Clone, Copy)]
struct Freeze {
    rank: usize,
    length: Duration,
    ended: Instant,
}

#[derive(Default)]
struct Shared {
    /// This rank's position, with the time of its last change, until a stall there has been looked into.
    position: Mutex<(Position, Option<Instant>)>,
    /// The first verdict that any rank reached.
    verdict: OnceLock<Problem>,
    /// When the thread asked the store a question that has not been answered.
    asked: Mutex<Option<Instant>>,
    /// This process's last freeze, until the other ranks are known to have outlasted it.
    freeze: Mutex<Option<Freeze>>,
}

impl Shared {
    fn asked(&self) -> MutexGuard<'_, Option<Instant>> {
        self.asked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn freeze(&self) -> MutexGuard<'_, Option<Freeze>> {
        self.freeze.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Why other ranks have gone, if this one is the cause.
    fn blame_own_freeze(&self, operation: &str) -> Option<Problem> {
        self.freeze().map(|freeze| blame_frozen(freeze.rank, freeze.length, operation))
    }

    fn position(&self) -> MutexGuard<'_, (Position, Option<Instant>)> {
        self.position.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Watchdog {
    shared: Arc<Shared>,
    requests: Sender<Request>,
    patience: Duration,
}

struct WatchdogThread {
    shared: Arc<Shared>,
    store: &'static Store,
    prefix: String,
    rendezvous: Rendezvous,
    poll: Duration,
    answered: i64,
}

impl Watchdog {
    /// With `reports_stalls`, it also looks into a stall unasked: a vendor's backend kills the process and returns no error.
    pub(super) fn start(
        store: &'static Store,
        rendezvous: &Rendezvous,
        prefix: &str,
        group_ids: &[usize],
        reports_stalls: bool,
    ) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let (requests, received) = channel();
        shared.position().0.started = group_ids.iter().map(|group| (*group, 0)).collect();
        let poll = POLL.max(Duration::from_millis(2 * rendezvous.size as u64));
        let prefix = prefix.to_owned();
        let rendezvous = rendezvous.clone();
        let mut thread = WatchdogThread { shared: Arc::clone(&shared), store, prefix, rendezvous, poll, answered: 0 };
        std::thread::Builder::new()
            .name("hasten-watch".to_owned())
            .spawn(move || thread.run(&received, reports_stalls))?;
        Ok(Self { shared, requests, patience: 2 * (PATIENCE + poll) })
    }

    pub(super) fn record(&self, group: usize, operation: &str) {
        let (position, changed) = &mut *self.shared.position();
        *position.started.entry(group).or_default() += 1;
        position.has_left = false;
        operation.clone_into(&mut position.latest);
        *changed = Some(Instant::now());
    }

    /// As [`Self::record`], for a message to or from one rank of the job.
    pub(super) fn record_message(&self, peer: usize, operation: &str, count: impl FnOnce(&mut Link)) {
        let (position, changed) = &mut *self.shared.position();
        count(position.links.entry(peer).or_default());
        operation.clone_into(&mut position.latest);
        *changed = Some(Instant::now());
    }

    /// A group is about to close. If the process goes on in another, its next collective says so.
    pub(super) fn record_leaving(&self) {
        self.shared.position().0.has_left = true;
    }

    /// A collective that began after a freeze has ended well, so the other ranks are still there.
    pub(super) fn record_success(&self, began: Instant) {
        self.shared.freeze().take_if(|freeze| freeze.ended < began);
    }

    /// The collectives that this process has started, in all its groups.
    pub(super) fn collectives_started(&self) -> u64 {
        self.shared.position().0.started.values().sum()
    }

    /// A store that has long been silent is not waited for again.
    fn patience_left(&self) -> Duration {
        self.patience.saturating_sub(self.shared.asked().map(|asked| asked.elapsed()).unwrap_or_default())
    }

    /// Which rank made `operation` fail, if one did.
    pub(super) fn explain(&self, operation: &str) -> Option<Problem> {
        let (reply, replies) = channel();
        let _ = self.requests.send(Request::Explain(operation.to_owned(), reply));
        let own = replies.recv_timeout(self.patience_left());
        if let Some(verdict) = self.shared.verdict.get() {
            return Some(verdict.clone());
        }
        if let Ok(verdict) = own {
            return verdict;
        }
        // The store gives no answer. It is rank 0's, or on its machine.
        Some(self.shared.blame_own_freeze(operation).unwrap_or_else(|| blame_silent(&[0], operation)))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let (reply, replies) = channel();
        let _ = self.requests.send(Request::Leave(reply));
        let _ = replies.recv_timeout(self.patience_left() / 2);
    }
}

impl WatchdogThread {
    fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}/{name}", self.prefix)
    }

    /// It ends at the store's first failure, which the next collective will report.
    fn run(&mut self, requests: &Receiver<Request>, reports_stalls: bool) -> Result<()> {
        loop {
            let asleep_since = Instant::now();
            let request = requests.recv_timeout(self.poll);
            self.notice_freeze(asleep_since);
            let is_closing = self.answer()?;
            // Elsewhere a slow answer is the store's fault.
            if self.rendezvous.serves {
                self.notice_freeze(asleep_since);
            }
            if is_closing {
                // The store is about to go, and c10d would print a warning for each question after that.
                return self.leave();
            }
            match request {
                Ok(Request::Explain(operation, reply)) => drop(reply.send(self.call_roll(&operation)?)),
                Ok(Request::Leave(_reply)) => return self.leave(),
                Err(RecvTimeoutError::Timeout) if reports_stalls => self.look_into_stall()?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    /// Only a freeze that is long enough for the others to give up counts, and not a busy machine.
    fn notice_freeze(&self, since: Instant) {
        let length = since.elapsed();
        if length > (self.poll + PATIENCE).max(self.rendezvous.timeout / 2) {
            *self.shared.freeze() = Some(Freeze { rank: self.rendezvous.rank, length, ended: Instant::now() });
        }
    }

    fn look_into_stall(&mut self) -> Result<()> {
        let stalled = {
            let (position, changed) = &mut *self.shared.position();
            changed.take_if(|changed| changed.elapsed() > self.rendezvous.timeout).map(|_| position.latest.clone())
        };
        if let Some(operation) = stalled
            && let Some(verdict) = self.call_roll(&operation)?
        {
            // No front end will word this remedy, so it names neither a flag nor a variable.
            let advice = if verdict.remedy.is_some() { " To wait longer, raise the timeout." } else { "" };
            note(format_args!("Warning: {}{advice}", verdict.cause));
        }
        Ok(())
    }

    /// Answers any new call, and says whether the store's process is leaving.
    fn answer(&mut self) -> Result<bool> {
        *self.shared.asked() = Some(Instant::now());
        let calls = self.store.add(&self.key("calls"), 0)?;
        *self.shared.asked() = None;
        if calls == self.answered {
            return Ok(false);
        }
        self.answered = calls;
        self.publish(calls)?;
        if let Some(json) = self.store.get(&self.key("verdict"))?
            && let Ok(verdict) = serde_json::from_str(&json)
        {
            let _ = self.shared.verdict.set(verdict);
        }
        Ok(self.store.add(&self.key("closing"), 0)? > 0)
    }

    fn publish(&self, call: i64) -> Result<()> {
        let answer = serde_json::to_string(&(call, &self.shared.position().0)).map_err(std::io::Error::from)?;
        self.store.set(&self.key(self.rendezvous.rank), &answer)
    }

    /// A rank's position, if it has answered this roll call or a later one.
    fn read_answer(&self, rank: usize, call: i64) -> Result<Option<Position>> {
        let Some(json) = self.store.get(&self.key(rank))? else { return Ok(None) };
        match serde_json::from_str::<(i64, Position)>(&json) {
            Ok((answered, position)) if answered >= call => Ok(Some(position)),
            _ => Ok(None),
        }
    }

    fn call_roll(&mut self, operation: &str) -> Result<Option<Problem>> {
        let call = self.store.add(&self.key("calls"), 1)?;
        let started = Instant::now();
        let mut positions: Vec<Option<Position>> = vec![None; self.rendezvous.size];
        while positions.iter().any(Option::is_none) && started.elapsed() < PATIENCE + 2 * self.poll {
            std::thread::sleep(POLL / 5);
            self.answer()?;
            if let Some(verdict) = self.shared.verdict.get() {
                return Ok(Some(verdict.clone()));
            }
            for (rank, position) in positions.iter_mut().enumerate().filter(|(_, position)| position.is_none()) {
                *position = self.read_answer(rank, call)?;
            }
        }
        let is_any_gone = positions.iter().any(|position| position.as_ref().is_none_or(|it| it.has_left));
        let own_fault = if is_any_gone { self.shared.blame_own_freeze(operation) } else { None };
        let verdict = own_fault.or_else(|| blame(&positions, operation, self.rendezvous.timeout));
        if let Some(verdict) = &verdict {
            // Or a rank that fails later would blame this one, which will be gone by then.
            self.store.set(&self.key("verdict"), &serde_json::to_string(verdict).map_err(std::io::Error::from)?)?;
            self.store.add(&self.key("calls"), 1)?;
        }
        Ok(verdict)
    }

    fn leave(&self) -> Result<()> {
        self.shared.position().0.has_left = true;
        self.publish(i64::MAX)?;
        self.store.add(&self.key("left"), 1)?;
        if self.rendezvous.serves {
            self.store.add(&self.key("closing"), 1)?;
            self.store.add(&self.key("calls"), 1)?;
            let started = Instant::now();
            while self.store.add(&self.key("left"), 0)? < self.rendezvous.size as i64
                && started.elapsed() < 5 * self.poll
            {
                std::thread::sleep(POLL / 20);
            }
        }
        Ok(())
    }
}
