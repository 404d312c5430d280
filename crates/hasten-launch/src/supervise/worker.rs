//! One worker's process.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal, WaitStatus};

use super::failure::Failure;
use super::output::{Carrier, Stream};
use crate::job::Worker;
use crate::job::streams::Route;
use crate::saving::{SAVE_LOCK_VARIABLE, SaveLock};

pub(super) struct Process {
    pub(super) pid: Pid,
    pub(super) is_running: bool,
    /// The signal that has suspended it.
    pub(super) suspended_by: Option<i32>,
    pub(super) name: String,
    errors: Carrier,
    output: Option<Carrier>,
    error_log: Option<PathBuf>,
}

impl Process {
    /// `machine` names this one, where the job has several.
    pub(super) fn start(
        worker: &Worker,
        logs: Option<&Path>,
        machine: Option<&str>,
        save_lock: Option<&SaveLock>,
    ) -> std::io::Result<Self> {
        let logs = logs.map(|folder| folder.join(worker.rank.unwrap_or(0).to_string()));
        let log_path = |route: &Route, name| logs.as_ref().filter(|_| route.is_logged).map(|folder| folder.join(name));
        let carry = |stream, route: &Route, name| {
            logs.iter().try_for_each(fs_err::create_dir_all)?;
            Carrier::start(stream, route.clone(), log_path(route, name).map(fs_err::File::create).transpose()?)
        };
        let mut command = Command::new(&worker.command[0]);
        // torchrun's agent would serve the store. Here rank 0 does.
        command.args(&worker.command[1..]).env_remove("TORCHELASTIC_USE_AGENT_STORE").envs(&worker.variables);
        command.envs(logs.iter().map(|folder| ("TORCHELASTIC_ERROR_FILE", folder.join("error.json"))));
        match save_lock {
            Some(lock) => command.env(SAVE_LOCK_VARIABLE, &lock.path),
            None => command.env_remove(SAVE_LOCK_VARIABLE),
        };
        let [of_output, of_errors] = &worker.routes;
        let (errors, sink) = carry(Stream::Err, of_errors, "stderr.log")?;
        command.stderr(sink);
        let mut output = None;
        if *of_output != Route::AS_IT_IS {
            let (carrier, sink) = carry(Stream::Out, of_output, "stdout.log")?;
            command.stdout(sink);
            output = Some(carrier);
        }
        #[cfg(target_os = "linux")]
        tie_down(&mut command, &worker.processors);

        let pid = Pid::from_child(&command.process_group(0).spawn()?);
        let who = worker.rank.map_or_else(|| "mpirun".to_owned(), |rank| format!("rank {rank}"));
        let name = format!(
            "{who} (process {}{})",
            pid.as_raw_pid(),
            machine.map_or_else(String::new, |name| format!(" on {name}"))
        );
        Ok(Self {
            pid,
            is_running: true,
            suspended_by: None,
            name,
            errors,
            output,
            error_log: log_path(of_errors, "stderr.log"),
        })
    }

    /// To its whole process group, as a terminal would.
    pub(super) fn signal_group(&self, signal: Signal) {
        // Once it has ended, its number may be another's; but only Linux has another way to reach what it left.
        if self.is_running || cfg!(not(target_os = "linux")) {
            let _ = rustix::process::kill_process_group(self.pid, signal);
        }
    }

    pub(super) fn failure(&self, ending: WaitStatus) -> Failure {
        Failure::of_worker(&self.name, ending, self.errors.last_lines(), self.error_log.clone())
    }

    pub(super) fn resize(&self) {
        self.output.iter().chain([&self.errors]).for_each(Carrier::resize);
    }

    pub(super) fn finish_output(self) {
        self.output.into_iter().chain([self.errors]).for_each(Carrier::finish);
    }
}

/// Binds it to its processors, and has the system kill it if the keeper dies.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "code between fork and exec has no safe form")]
fn tie_down(command: &mut Command, processors: &[usize]) {
    use rustix::thread::CpuSet;
    let mut set = CpuSet::new();
    processors.iter().filter(|number| **number < CpuSet::MAX_CPU).for_each(|number| set.set(*number));
    let set = (!processors.is_empty()).then_some(set);
    let tie = move || {
        // Binding only affects speed, and a sandbox may forbid it.
        let _ = set.iter().try_for_each(|set| rustix::thread::sched_setaffinity(None, set));
        Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(tie) };
}
