//! `--num-processes`: the command starts itself that often, under the launcher.

use hasten::{Result, Settings, refuse};

use super::flags::Flags;
use crate::Options;

impl Flags {
    /// The size of the job: the one that this process is in, or the one that is asked for.
    pub(super) fn processes(&self) -> Result<usize> {
        let ranks = Settings::from_own_variables()?.ranks;
        match self.num_processes {
            Some(asked) if ranks.size > 1 && asked != ranks.size => refuse!(
                "num_processes is {asked}, but a launcher has started this job, and {} is {}. Leave the option out, or \
                 pass num_processes=null.",
                ranks.size_variable,
                ranks.size
            ),
            asked => Ok(asked.unwrap_or(ranks.size)),
        }
    }
}

impl Options {
    /// If these options ask for processes that nothing has started, the flags with which `hasten launch` would.
    #[doc(hidden)]
    pub fn launch_flags(&self) -> Result<Option<Vec<String>>> {
        let flags = self.resolve()?;
        let (settings, processes) = (flags.settings()?, flags.processes()?);
        if flags.dry_run || processes == Settings::from_own_variables()?.ranks.size {
            return Ok(None);
        }
        flags.check()?;
        let (_, data) = flags.required()?;
        if data.exists() && !data.is_file() && !data.is_dir() {
            refuse!("each process reads the data, so {} must be a file and not a pipe. Save it first.", data.display());
        }
        let mut launch =
            ["--standalone", "--no_python", &format!("--nproc_per_node={processes}")].map(str::to_owned).to_vec();
        // A step and then a checkpoint may take long.
        launch.push(format!("--signal_timeout={}", settings.timeout.as_secs_f64().max(600.0)));
        launch.extend(settings.device.map(|kind| format!("--device={kind}")));
        launch.extend(settings.simulation.map(|_| "--simulate".to_owned()));
        Ok(Some(launch))
    }
}
