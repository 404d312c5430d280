//! `hasten launch` and `hasten config`. Nothing here loads PyTorch.
//!
//! Flags and a config file become options, the options and the machine become a job, and a keeper process starts that
//! job's workers and outlives them all.

mod config_command;
mod itself;
mod job;
mod options;
mod port;
mod saving;
mod supervise;

use hasten_terminal::{note, note_error};

use clap::{ArgMatches, Command};
use hasten_hardware::Host;

pub use self::config_command::{config, config_command};
pub use self::itself::{own_command, set_own_command};
use self::job::Job;
use self::options::Options;
pub use self::saving::hold_save_lock;
pub use self::supervise::ignores_hangup;

/// Why a job did not start, or a config was not written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option, a config or the machine was not accepted.
    #[error("{0}")]
    Refused(String),
    /// The system failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Error::Refused(format!($($message)*)))
    };
}
pub(crate) use refuse;

/// How a launch ended.
#[derive(Debug)]
pub enum Outcome {
    /// Nothing was started, and this is what would have been.
    Plan(String),
    /// The exit status to give: 0, the first failed worker's, or 128 plus a signal's number.
    Status(u8),
}

/// The arguments of [`launch`].
pub fn launch_command() -> Command {
    options::arguments::command()
}

/// Runs a job to its end. Call it before the process has started any thread, because it forks.
pub fn launch(matches: &ArgMatches) -> Result<Outcome> {
    let (host, mut warnings) = (Host::current(), Vec::new());
    let job =
        Options::gather(matches, &host, &mut warnings).and_then(|options| Job::new(options, &host, &mut warnings));
    // Where a scheduler starts a launcher for each process, one on each machine speaks.
    if !job.as_ref().is_ok_and(|job| job.layout.neighbour > 0) {
        for warning in &warnings {
            note(format_args!("Warning: {warning}"));
        }
    }
    let job = job?;
    if job.options.is_on("dry_run") {
        return job::describe(&job, &warnings).map(Outcome::Plan);
    }
    supervise::run(&job).map(Outcome::Status)
}
