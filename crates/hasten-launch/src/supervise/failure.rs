//! Why a job ended, in a few lines.

use std::path::PathBuf;

use rustix::process::WaitStatus;
use serde::{Deserialize, Serialize};

/// A rank whose peer has died says one of the first, in a line with one of the second. A failed download has only the first.
const ECHOES: [&[&str]; 2] = [
    &["closed by peer", "reset by peer", "broken pipe", "was likely closed", "remote process exited", "failed to recv"],
    &["gloo", "c10d", "torch.distributed", "ccl"],
];

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Failure {
    pub(super) summary: String,
    pub(super) status: u8,
    /// Whether a worker failed, and not the job as a whole.
    pub(super) may_restart: bool,
    last_lines: Vec<String>,
    log: Option<PathBuf>,
}

pub(super) fn status_of_signal(signal: i32) -> u8 {
    (128 + signal) as u8
}

pub(super) fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}

impl Failure {
    pub(super) fn of_job(summary: String, status: u8) -> Self {
        Self { summary, status, may_restart: false, last_lines: Vec::new(), log: None }
    }

    pub(super) fn of_worker(who: &str, ending: WaitStatus, last_lines: Vec<String>, log: Option<PathBuf>) -> Self {
        let code = ending.exit_status().unwrap_or(1);
        let (summary, status) = match ending.terminating_signal() {
            Some(signal) => {
                let hint = if signal == libc::SIGKILL { ", which the system sends when memory runs out" } else { "" };
                (
                    format!("{who} was killed by {} (signal {signal}){hint}", signal_name(signal)),
                    status_of_signal(signal),
                )
            }
            None => (format!("{who} failed with exit status {code}"), code as u8),
        };
        Self { summary, status, may_restart: true, last_lines, log }
    }

    /// Whether it looks like the result of another rank's failure. That rank may still be on its way out.
    pub(super) fn is_echo(&self) -> bool {
        let mut lines = self.last_lines.iter().map(|line| line.to_lowercase());
        lines.any(|line| ECHOES.iter().all(|words| words.iter().any(|word| line.contains(word))))
    }

    /// The earlier of two, unless only the later is a cause. One that rules out a restart does so for both.
    pub(super) fn first(earlier: Option<Self>, later: Self) -> Self {
        match earlier {
            Some(earlier) => {
                let may_restart = earlier.may_restart && later.may_restart;
                Self { may_restart, ..if earlier.is_echo() && !later.is_echo() { later } else { earlier } }
            }
            None => later,
        }
    }

    pub(super) fn report(&self) -> String {
        let mut lines = vec![format!("{}.", self.summary)];
        if !self.last_lines.is_empty() {
            lines[0].push_str(" The end of its stderr:");
        }
        lines.extend(self.last_lines.iter().map(|line| format!("  {line}")));
        lines.extend(self.log.iter().map(|log| format!("The whole of it is in {}", log.display())));
        lines.join("\n")
    }
}
