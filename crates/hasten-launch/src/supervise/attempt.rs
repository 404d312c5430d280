//! One start of a launcher's workers, until none of their processes is left.

use std::path::Path;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use signal_hook::consts::{SIGCONT, SIGINT, SIGTERM, SIGTSTP, SIGWINCH};

use super::failure::{Failure, signal_name, status_of_signal};
use super::keeper::{NOTICES, STOPS};
use super::team::Team;
use super::worker::Process;
use super::{Event, descendants};
use crate::job::{Job, Worker};
use crate::saving::SaveLock;

/// As in torchrun. A worker that holds the save lock has longer.
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(30);
const SAVE_POLL: Duration = Duration::from_secs(1);
/// With a rank gone there is little that the others can save.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// How long a rank that looks like a victim waits for the culprit to end.
const HESITATION: Duration = Duration::from_secs(3);
/// For what workers leave behind when they end.
const GRACE_OF_LEFTOVERS: Duration = Duration::from_secs(3);
/// Sooner than this, a signal is the same one again, by another route.
const SAME_SIGNAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Running,
    Hesitating(Instant),
    /// Workers have been told to stop, and are killed at this time.
    Stopping(Instant),
    /// Workers have ended, and what they left is killed at this time.
    Sweeping(Instant),
    Clean,
}

pub(super) struct Attempt<'a> {
    processes: Vec<Process>,
    team: &'a mut Team,
    phase: Phase,
    failure: Option<Failure>,
    grace: Option<Duration>,
    grace_after_signal: Duration,
    /// `None` if the user has set a limit, which then holds for a save too.
    save_lock: Option<&'a SaveLock>,
    waits_for_saves: bool,
    is_under_mpi: bool,
    signalled_at: Option<Instant>,
    stopped_at: Option<Instant>,
    warnings: Vec<String>,
}

/// An attempt that has no process left, and may have output still to show.
pub(super) struct Ending {
    /// The first on any machine.
    pub(super) failure: Option<Failure>,
    pub(super) processes: Vec<Process>,
    pub(super) warnings: Vec<String>,
}

impl<'a> Attempt<'a> {
    pub(super) fn start(
        job: &Job,
        workers: &[Worker],
        logs: Option<&Path>,
        save_lock: Option<&'a SaveLock>,
        team: &'a mut Team,
    ) -> Self {
        let grace = job.options.seconds("shutdown_timeout");
        let limit_after_signal = job.options.seconds("signal_timeout").or(grace);
        let mut attempt = Self {
            processes: Vec::new(),
            team,
            phase: Phase::Running,
            failure: None,
            grace,
            grace_after_signal: limit_after_signal.unwrap_or(GRACE_AFTER_SIGNAL),
            save_lock: if limit_after_signal.is_none() { save_lock } else { None },
            waits_for_saves: false,
            is_under_mpi: job.is_under_mpi(),
            signalled_at: None,
            stopped_at: None,
            warnings: Vec::new(),
        };
        let machine =
            (job.layout.machines() > 1).then(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
        for worker in workers {
            match Process::start(worker, logs, machine.as_deref(), save_lock) {
                Ok(process) => attempt.processes.push(process),
                Err(error) => {
                    attempt.fail(Failure::of_job(format!("cannot start {}: {error}", worker.command[0].display()), 1));
                    break;
                }
            }
        }
        attempt
    }

    pub(super) fn run(mut self, events: &Receiver<Event>) -> Ending {
        loop {
            self.reap();
            self.advance();
            if self.phase == Phase::Clean {
                // No other machine can change what a failure of the whole job means.
                let is_settled = self.failure.as_ref().is_some_and(|failure| !failure.may_restart);
                if let Some(verdict) =
                    if is_settled { Some(self.failure.take()) } else { self.team.verdict(self.failure.as_ref()) }
                {
                    return Ending { failure: verdict, processes: self.processes, warnings: self.warnings };
                }
            }
            let event = match self.phase {
                Phase::Hesitating(deadline) | Phase::Stopping(deadline) | Phase::Sweeping(deadline) => {
                    events.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
                }
                Phase::Running | Phase::Clean => events.recv().ok(),
            };
            match event {
                Some(Event::Signal(signal)) => self.on_signal(signal),
                Some(Event::Orphaned) => {
                    self.limit_saves(GRACE_AFTER_FAILURE);
                    self.fail(Failure::of_job("the launcher was killed".to_owned(), 1));
                }
                Some(Event::Peer(link, message)) => {
                    self.team.receive(link, message).into_iter().for_each(|failure| self.stop_for(failure));
                }
                Some(Event::Met(_) | Event::Told) | None => {}
            }
        }
    }

    fn reap(&mut self) {
        let mut ended = Vec::new();
        let changes = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Ok(Some((pid, status))) = rustix::process::wait(changes) {
            let Some(index) = self.processes.iter().position(|process| process.pid == pid && process.is_running) else {
                continue;
            };
            self.processes[index].suspended_by = status.stopping_signal();
            if status.exited() || status.signaled() {
                self.processes[index].is_running = false;
                ended.push((index, status));
            }
        }
        for (index, status) in ended {
            // One that was told to stop has not failed.
            if status.exit_status() != Some(0) && matches!(self.phase, Phase::Running | Phase::Hesitating(_)) {
                self.fail(self.failure_of(&self.processes[index], status));
            }
        }
    }

    /// A worker that times out on a suspended one is not the cause.
    fn failure_of(&self, process: &Process, ending: WaitStatus) -> Failure {
        let mut failure = process.failure(ending);
        let suspended = self.processes.iter().find_map(|other| Some((&other.name, other.suspended_by?)));
        if let Some((name, signal)) = suspended
            && let Some(code) = ending.exit_status()
        {
            let signal = signal_name(signal);
            failure.summary =
                format!("{name} was suspended by {signal}, and another worker then failed with exit status {code}");
        }
        failure
    }

    fn is_any_saving(&self) -> bool {
        self.waits_for_saves && self.save_lock.is_some_and(SaveLock::is_held)
    }

    /// Ends the wait for a save, which may be hung, after at most `grace`.
    fn limit_saves(&mut self, grace: Duration) {
        // mpirun kills what it started a second after a signal, and the signal then comes again from above it.
        if self.is_under_mpi || !self.is_any_saving() {
            return;
        }
        self.waits_for_saves = false;
        self.set_deadline(Instant::now() + grace);
    }

    fn set_deadline(&mut self, time: Instant) {
        if let Phase::Stopping(deadline) | Phase::Sweeping(deadline) = &mut self.phase {
            *deadline = time;
        }
    }

    fn advance(&mut self) {
        let (now, is_any_running) = (Instant::now(), self.processes.iter().any(|process| process.is_running));
        match self.phase {
            Phase::Running | Phase::Hesitating(_) | Phase::Stopping(_) if !is_any_running => {
                let limit = now + GRACE_OF_LEFTOVERS.min(self.grace.unwrap_or(GRACE_OF_LEFTOVERS));
                self.phase = Phase::Sweeping(match self.phase {
                    // A shell or mpirun ends at once, while what it started is still saving its work.
                    Phase::Stopping(deadline) if self.signalled_at.is_some() || self.waits_for_saves => deadline,
                    Phase::Stopping(deadline) => deadline.min(limit),
                    _ => limit,
                });
                self.signal_groups(Signal::TERM);
                descendants::signal(Signal::TERM, &[]);
                self.advance();
            }
            Phase::Hesitating(deadline) if now >= deadline => self.stop(Signal::TERM, false),
            Phase::Stopping(deadline) | Phase::Sweeping(deadline) if now >= deadline && self.is_any_saving() => {
                self.set_deadline(now + SAVE_POLL);
            }
            Phase::Stopping(deadline) | Phase::Sweeping(deadline) if now >= deadline || !descendants::exist() => {
                // Nothing is printed yet, because a reader that has stalled must not keep a worker alive.
                let late = "killed the workers that did not stop in time (--shutdown_timeout)";
                self.warnings.extend(is_any_running.then(|| late.to_owned()));
                self.signal_groups(Signal::KILL);
                let stuck = |pid: Pid| {
                    format!("process {} was killed and has not ended. It may be stuck in a driver.", pid.as_raw_pid())
                };
                self.warnings.extend(descendants::kill_all(&[]).into_iter().map(stuck));
                self.processes.iter_mut().for_each(|process| process.is_running = false);
                self.phase = Phase::Clean;
            }
            _ => {}
        }
    }

    fn on_signal(&mut self, number: i32) {
        let Some(signal) = Signal::from_named_raw(number) else { return };
        match (number, self.signalled_at) {
            (SIGINT, Some(earlier)) if earlier.elapsed() > SAME_SIGNAL => {
                self.waits_for_saves = false;
                self.set_deadline(Instant::now());
            }
            (SIGTERM, Some(earlier)) if earlier.elapsed() > SAME_SIGNAL => self.limit_saves(GRACE_AFTER_SIGNAL),
            (_, None) if STOPS.contains(&number) => {
                self.signalled_at = Some(Instant::now());
                // A scheduler signals every process, so a worker may have died of it before it arrived here.
                if let Phase::Stopping(deadline) | Phase::Sweeping(deadline) = &mut self.phase
                    && self.stopped_at.is_some_and(|stopped| stopped.elapsed() < SAME_SIGNAL)
                {
                    *deadline = Instant::now() + self.grace_after_signal;
                    self.waits_for_saves = true;
                    self.failure.take_if(|failure| failure.status == status_of_signal(number));
                }
                self.stop(signal, true);
                self.fail(Failure::of_job(
                    format!("the job was stopped by {}", signal_name(number)),
                    status_of_signal(number),
                ));
            }
            (SIGTSTP, _) => self.signal_groups(Signal::STOP),
            (SIGCONT, _) => self.signal_groups(signal),
            (SIGWINCH, _) => {
                self.processes.iter().for_each(Process::resize);
                self.signal_groups(signal);
            }
            // Not to their groups, where a data loader would die of it.
            _ if NOTICES.contains(&number) => {
                for process in self.processes.iter().filter(|process| process.is_running) {
                    let _ = rustix::process::kill_process(process.pid, signal);
                }
            }
            _ => {}
        }
    }

    /// For a failure on this machine.
    fn fail(&mut self, failure: Failure) {
        self.team.report(&failure);
        self.stop_for(failure);
    }

    fn stop_for(&mut self, failure: Failure) {
        if !failure.is_echo() {
            self.stop(Signal::TERM, failure.status > 128 && !failure.may_restart);
        } else if self.phase == Phase::Running {
            self.phase = Phase::Hesitating(Instant::now() + HESITATION);
        }
        self.failure = Some(Failure::first(self.failure.take(), failure));
    }

    fn stop(&mut self, signal: Signal, is_for_signal: bool) {
        if matches!(self.phase, Phase::Running | Phase::Hesitating(_)) {
            self.stopped_at = Some(Instant::now());
            let grace = if is_for_signal { self.grace_after_signal } else { self.grace.unwrap_or(GRACE_AFTER_FAILURE) };
            self.phase = Phase::Stopping(Instant::now() + grace);
            self.waits_for_saves = is_for_signal;
            self.signal_groups(signal);
            // One that is suspended would not see the signal.
            self.signal_groups(Signal::CONT);
        }
    }

    fn signal_groups(&self, signal: Signal) {
        self.processes.iter().for_each(|process| process.signal_group(signal));
    }
}
