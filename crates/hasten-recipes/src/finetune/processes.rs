//! `--num-processes`: the command starts itself that often, under the launcher. Some work is rank 0's alone.

use std::path::PathBuf;

use hasten::{Group, Result, Settings, refuse};

use crate::Options;
use crate::data::is_pipe;

/// The size of the job: the one that this process is in, or the one that is asked for.
pub(crate) fn job_size(asked: Option<usize>) -> Result<usize> {
    let ranks = Settings::from_own_variables()?.ranks;
    match asked {
        Some(asked) if ranks.size > 1 && asked != ranks.size => refuse!(
            "num_processes is {asked}, but a launcher has started this job, and {} is {}. Leave the option out, or \
             pass num_processes=null.",
            ranks.size_variable,
            ranks.size
        ),
        asked => Ok(asked.unwrap_or(ranks.size)),
    }
}

/// Does `work` on rank 0 alone, which gets its value. A failure is every rank's. `operation` names the collective.
pub(super) fn run_on_main<T>(group: &Group, operation: &str, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    let outcome = if group.is_main() { work().map(Some) } else { Ok(None) };
    group.agree(operation, outcome)
}

/// The flags with which `hasten launch` starts a job of this size, unless this process is already in one.
pub(crate) fn launch_flags<'a>(
    settings: &Settings,
    size: usize,
    data: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<Option<Vec<String>>> {
    if size == settings.ranks.size {
        return Ok(None);
    }
    if let Some(pipe) = data.into_iter().find(|path| is_pipe(path)) {
        refuse!("each process reads the data, so {} must be a file and not a pipe. Save it first.", pipe.display());
    }
    let mut flags = vec!["--standalone".to_owned(), "--no_python".to_owned(), format!("--nproc_per_node={size}")];
    if let Some(kind) = settings.device {
        flags.push(format!("--device={kind}"));
    }
    if settings.simulation.is_some() {
        flags.push("--simulate".to_owned());
    }
    Ok(Some(flags))
}

impl Options {
    /// If these options ask for processes that nothing has started, the flags with which `hasten launch` would.
    #[doc(hidden)]
    pub fn launch_flags(&self) -> Result<Option<Vec<String>>> {
        let flags = self.resolve()?;
        flags.check()?;
        if flags.dry_run {
            return Ok(None);
        }
        launch_flags(
            &flags.engine.settings()?,
            job_size(flags.engine.num_processes)?,
            flags.local_paths()?.iter().map(|(_, path)| path),
        )
    }
}
