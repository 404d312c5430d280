//! A child process that exchanges lines of JSON, is never waited for without a limit, and does not outlive this one.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// How often a wait looks at the clock, and at whether the process is alive.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The time that a process gets to flush its files and exit.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// Kills its process group when its stdin closes, which the kernel sees to however hasten ends.
///
/// A parent-death signal would miss the worker's children, and a thread in the worker cannot run while C code holds
/// Python's lock.
const WATCHDOG: &str = "trap '' INT TERM HUP USR1 USR2; read -r line; kill -s KILL 0";

pub(super) enum Failure {
    TimedOut,
    Ended(ExitStatus),
    Io(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Dropping it kills the process and its children.
pub(super) struct Worker {
    process: Child,
    socket: BufReader<UnixStream>,
    _group: ProcessGroup,
}

impl Worker {
    /// The process gets a socket for stdin, and both of its outputs go to stderr.
    pub(super) fn spawn(mut command: Command) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(POLL_INTERVAL))?;
        socket.set_write_timeout(Some(POLL_INTERVAL))?;
        let group = ProcessGroup::new()?;
        command.stdin(OwnedFd::from(theirs)).stdout(io::stderr());
        command.process_group(group.id().as_raw_pid());
        Ok(Self { process: command.spawn()?, socket: BufReader::new(socket), _group: group })
    }

    pub(super) fn send(&mut self, message: &Value, timeout: Duration) -> Result<(), Failure> {
        let line = format!("{message}\n");
        let mut unsent = line.as_bytes();
        let start = Instant::now();
        while !unsent.is_empty() {
            match self.socket.get_mut().write(unsent) {
                Ok(count) => unsent = &unsent[count..],
                Err(error) => self.check_retry(error, start, timeout)?,
            }
        }
        Ok(())
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<T, Failure> {
        let mut line = Vec::new();
        let start = Instant::now();
        loop {
            match self.socket.read_until(b'\n', &mut line) {
                Ok(_) if line.ends_with(b"\n") => return Ok(serde_json::from_slice(&line).map_err(io::Error::from)?),
                Ok(_) => return Err(self.explain(ErrorKind::UnexpectedEof.into())),
                Err(error) => self.check_retry(error, start, timeout)?,
            }
        }
    }

    /// Lets the process end by itself, so that its files are flushed and its `atexit` functions run.
    pub(super) fn finish(mut self) {
        let _ = self.socket.get_ref().shutdown(Shutdown::Write);
        self.wait_for_exit();
    }

    /// Succeeds if the read or write that gave `error` should be tried again.
    fn check_retry(&mut self, error: io::Error, start: Instant, timeout: Duration) -> Result<(), Failure> {
        match error.kind() {
            ErrorKind::Interrupted => Ok(()),
            // A child of the process may keep the socket open after its death.
            ErrorKind::WouldBlock => match self.process.try_wait()? {
                Some(status) => Err(Failure::Ended(status)),
                None if start.elapsed() > timeout => Err(Failure::TimedOut),
                None => Ok(()),
            },
            _ => Err(self.explain(error)),
        }
    }

    /// A broken socket nearly always means that the process is ending, and its status says more.
    fn explain(&mut self, error: io::Error) -> Failure {
        self.wait_for_exit().map_or(Failure::Io(error), Failure::Ended)
    }

    fn wait_for_exit(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        while start.elapsed() < EXIT_GRACE {
            if let Some(status) = self.process.try_wait().ok()? {
                return Some(status);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        None
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        // The wait has a limit, because even SIGKILL does not end a process that is stuck in a driver.
        self.wait_for_exit();
    }
}

/// A process group apart from hasten's, so that Ctrl-C does not reach it. Dropping it kills its processes.
struct ProcessGroup {
    /// The group's leader. Until it is waited for, no other group can have its id.
    watchdog: Child,
}

impl ProcessGroup {
    fn new() -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", WATCHDOG]).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { watchdog: command.spawn()? })
    }

    fn id(&self) -> Pid {
        Pid::from_child(&self.watchdog)
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let _ = kill_process_group(self.id(), Signal::KILL);
        let _ = self.watchdog.wait();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn the_group_dies_when_the_watchdogs_pipe_closes() {
        let mut group = ProcessGroup::new().unwrap();
        let mut member = Command::new("sleep").arg("60").process_group(group.id().as_raw_pid()).spawn().unwrap();
        drop(group.watchdog.stdin.take());
        assert_eq!(member.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
    }
}
