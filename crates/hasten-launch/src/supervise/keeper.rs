//! The two processes of a launcher, and the signals that pass between them.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::sync::mpsc::{Receiver, Sender, channel};

use rustix::process::{Pid, WaitOptions};
use signal_hook::consts::{SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;

use super::{Event, descendants, failure};
use crate::{Result, note_error};

/// Each goes to the workers, and ends the job.
pub(super) const STOPS: [i32; 4] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT];
/// Each goes to the workers and ends nothing. Schedulers send them as a warning.
pub(super) const NOTICES: [i32; 2] = [SIGUSR1, SIGUSR2];

/// Runs `keep` in a new process, and gives its status.
pub(super) fn fork(keep: impl FnOnce(Sender<Event>, Receiver<Event>) -> u8) -> Result<u8> {
    // It carries signals' numbers, and its end tells the keeper that this process has died, by whatever cause.
    let (reader, writer) = std::io::pipe()?;
    let strangers = descendants::children();
    descendants::adopt_orphans();
    // If this signal came ignored from the parent, the keeper's status would be thrown away.
    signal_hook::flag::register(SIGCHLD, std::sync::Arc::default())?;
    #[expect(unsafe_code, reason = "fork has no safe form")]
    // SAFETY: the process has one thread, and the child leaves through `exit` without returning.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(std::io::Error::last_os_error().into());
    }
    if let Some(keeper) = Pid::from_raw(forked) {
        drop(reader);
        return pass_signals(keeper, writer, &strangers);
    }
    drop(writer);
    let status = listen(reader).map_or(1, |(sender, events)| keep(sender, events));
    std::process::exit(status.into())
}

/// Whether SIGHUP came ignored, as under `nohup`. It must then be given no handler.
pub fn ignores_hangup() -> bool {
    #[expect(unsafe_code, reason = "sigaction has no safe form")]
    // SAFETY: with no new action, this only fills in the struct, for which zeros are valid.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn stops() -> impl Iterator<Item = i32> {
    STOPS.into_iter().filter(|signal| *signal != SIGHUP || !ignores_hangup())
}

fn pass_signals(keeper: Pid, mut lifeline: PipeWriter, strangers: &[Pid]) -> Result<u8> {
    let mut signals = Signals::new(stops().chain(NOTICES).chain([SIGCHLD, SIGTSTP, SIGCONT, SIGWINCH]))?;
    let status = 'ended: loop {
        // As a container's first process, this one also inherits strangers.
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if pid == keeper {
                break 'ended status;
            }
        }
        for signal in signals.wait().filter(|signal| *signal != SIGCHLD) {
            let _ = lifeline.write_all(&[signal as u8]);
            if signal == SIGTSTP {
                let _ = signal_hook::low_level::emulate_default_handler(SIGTSTP);
            }
        }
    };
    descendants::kill_all(strangers);
    if let Some(signal) = status.terminating_signal() {
        note_error("the launcher's keeper process was killed, and the workers with it");
        return Ok(failure::status_of_signal(signal));
    }
    Ok(status.exit_status().map_or(1, |status| status as u8))
}

/// Makes this process the keeper, and turns what reaches it into events.
fn listen(mut lifeline: PipeReader) -> std::io::Result<(Sender<Event>, Receiver<Event>)> {
    // In a session of its own, it survives a kill of the user's process group, and workers may read the terminal.
    let _ = rustix::process::setsid();
    descendants::adopt_orphans();
    // So that `pkill -9 hasten` leaves someone to clean up.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_name(c"launch-keeper");

    let (sender, events) = channel();
    let mut signals = Signals::new(stops().chain(NOTICES).chain([SIGCHLD]))?;
    let direct = sender.clone();
    // A scheduler that sends a notice to every process has also sent it to the workers.
    std::thread::spawn(move || {
        signals
            .forever()
            .filter(|signal| !NOTICES.contains(signal))
            .try_for_each(|signal| direct.send(Event::Signal(signal)))
    });
    let passed = sender.clone();
    std::thread::spawn(move || {
        let mut number = [0];
        while lifeline.read_exact(&mut number).is_ok() {
            let _ = passed.send(Event::Signal(number[0].into()));
        }
        passed.send(Event::Orphaned)
    });
    Ok((sender, events))
}
