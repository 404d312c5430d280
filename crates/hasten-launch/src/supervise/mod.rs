//! Running a job so that nothing of it is left, however it ends.
//!
//! The process that the user started only passes signals on. A keeper, which it forks, meets the other machines,
//! starts the workers and inherits every process that they abandon. Each of the two cleans up if the other is killed.

mod attempt;
mod descendants;
mod failure;
mod keeper;
mod meeting;
mod output;
mod team;
mod worker;

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use self::attempt::{Attempt, Ending};
use self::failure::Failure;
pub use self::keeper::ignores_hangup;
use self::meeting::Meeting;
use self::team::{Message, Team};
use self::worker::Process;
use crate::job::{Job, Seating};
use crate::port::{self, Reservation};
use crate::saving::SaveLock;
use crate::{Error, Result, note, note_error};

/// Everything that the keeper waits for.
enum Event {
    Signal(i32),
    /// The process that the user started is gone.
    Orphaned,
    Met(Result<Meeting>),
    /// The last output has been shown.
    Told,
    /// `None` is a connection that has ended.
    Peer(usize, Option<Message>),
}

pub(crate) fn run(job: &Job) -> Result<u8> {
    keeper::fork(|sender, events| {
        keep(job, &sender, &events).unwrap_or_else(|error| {
            note_error(&error);
            if matches!(error, Error::Refused(_)) { 2 } else { 1 }
        })
    })
}

fn keep(job: &Job, sender: &Sender<Event>, events: &Receiver<Event>) -> Result<u8> {
    let layout = &job.layout;
    let Meeting { seating, links, reservation: _reservation } = if layout.launchers > 1 && !job.is_handed_off() {
        meeting::start(job, sender.clone());
        loop {
            match events.recv() {
                Ok(Event::Met(meeting)) => break meeting?,
                Ok(Event::Signal(signal)) if keeper::STOPS.contains(&signal) => {
                    return Ok(failure::status_of_signal(signal));
                }
                Ok(Event::Orphaned) | Err(_) => return Ok(1),
                Ok(_) => {}
            }
        }
    } else {
        alone(job)?
    };
    let mut team = Team::new(seating.launcher, links, sender)?;
    let logs = log_folder(job, &seating)?;
    let save_lock = SaveLock::new()
        .inspect_err(|error| {
            note(format_args!("Warning: {error}. After a signal, no slow save is waited for. Set TMPDIR."));
        })
        .ok();
    // Under mpirun, the launchers that it starts do the restarting.
    let restarts = if job.is_handed_off() { 0 } else { job.options.count("max_restarts").unwrap_or(0) };

    for number in 0.. {
        let folder = logs.as_ref().map(|logs| logs.join(format!("attempt_{number}")));
        let attempt =
            Attempt::start(job, &job.workers(&seating, number)?, folder.as_deref(), save_lock.as_ref(), &mut team);
        let Ending { failure, processes, mut warnings } = attempt.run(events);
        let is_last = failure.as_ref().is_none_or(|failure| !failure.may_restart || number == restarts);
        // Under mpirun, the launcher of the rank that failed has spoken.
        let is_news = |failure: &&Failure| layout.neighbour == 0 && !(job.is_handed_off() && failure.may_restart);
        let mut report = None;
        if let Some(failure) = failure.as_ref().filter(is_news) {
            if is_last {
                report = Some(failure.report());
            } else {
                let restart = number + 1;
                warnings.push(format!(
                    "{}. Starting all workers again (restart {restart} of {restarts}).",
                    failure.summary
                ));
            }
        }
        let tell = move || {
            processes.into_iter().for_each(Process::finish_output);
            for warning in warnings {
                output::end_open_line();
                note(format_args!("Warning: {warning}"));
            }
            if let Some(report) = report {
                output::end_open_line();
                note_error(report);
            }
        };
        if is_last {
            unless_stopped(tell, failure.as_ref().is_some_and(|failure| !failure.may_restart), sender, events);
            return Ok(failure.map_or(0, |failure| failure.status));
        }
        tell();
    }
    Ok(0)
}

/// The last output waits for as long as its reader does, unless the job has been told to stop.
fn unless_stopped(
    tell: impl FnOnce() + Send + 'static,
    is_stopped: bool,
    sender: &Sender<Event>,
    events: &Receiver<Event>,
) {
    const PATIENCE: Duration = Duration::from_secs(2);
    let sender = sender.clone();
    std::thread::spawn(move || {
        tell();
        sender.send(Event::Told)
    });
    let mut patience = if is_stopped { PATIENCE } else { Duration::MAX };
    loop {
        match events.recv_timeout(patience) {
            Ok(Event::Told) | Err(_) => return,
            Ok(Event::Orphaned) => patience = PATIENCE,
            Ok(Event::Signal(signal)) if keeper::STOPS.contains(&signal) => patience = PATIENCE,
            Ok(_) => {}
        }
    }
}

fn alone(job: &Job) -> Result<Meeting> {
    // Under mpirun, the first launcher that it starts holds the port.
    let reservation = (!job.is_handed_off()).then(|| Reservation::new(job.layout.port)).transpose()?;
    let port = reservation.as_ref().map(|held| held.port).or(job.layout.port).map_or_else(port::free, Ok)?;
    let run_id = job.layout.job_id.clone().unwrap_or_else(meeting::new_run_id);
    let seating = Seating { launcher: 0, port, interface: Some(port::LOOPBACK_INTERFACE.to_owned()), run_id };
    Ok(Meeting { seating, links: Vec::new(), reservation })
}

/// A new folder for each run, so that no log is written over.
fn log_folder(job: &Job, seating: &Seating) -> Result<Option<PathBuf>> {
    if !job.workers(seating, 0)?.iter().flat_map(|worker| &worker.routes).any(|route| route.is_logged) {
        return Ok(None);
    }
    let parent = job.options.get("log_dir").map_or_else(std::env::temp_dir, PathBuf::from);
    let prefix = format!("{}_", seating.run_id.replace('/', "_"));
    let made =
        fs_err::create_dir_all(&parent).and_then(|()| tempfile::Builder::new().prefix(&prefix).tempdir_in(&parent));
    let folder =
        made.map_err(|error| Error::Refused(format!("cannot write logs: {error}. Choose another --log_dir.")))?.keep();
    note(format_args!("Logs: {}", folder.display()));
    Ok(Some(folder))
}
