//! Handing a job to mpirun, which starts a launcher for each worker on the machines of a host file.

use std::ffi::OsString;
use std::path::Path;

use hasten_hardware::{DeviceKind, Host};

use super::layout::Layout;
use super::program::find_on_path;
use crate::options::setting::Kind;
use crate::options::{Options, table};
use crate::{Result, refuse};

/// Open MPI gives other machines only the variables that it is told to. These are the starts of their names.
const FORWARDED: &[&str] = &[
    "PATH",
    "LD_LIBRARY_PATH",
    "PYTHON",
    "VIRTUAL_ENV",
    "OMP_NUM_THREADS",
    "HASTEN_",
    "HF_",
    "ACCELERATE_",
    "TORCH_",
    "GLOO_",
];

fn is_forwarded(name: &str) -> bool {
    let is_of_vendor = DeviceKind::ALL.iter().map(|kind| kind.vendor()).any(|vendor| {
        let mut prefixes = vendor.backends.iter().map(|backend| format!("{}_", backend.name.to_uppercase()));
        vendor.variables.contains(&name) || prefixes.any(|prefix| name.starts_with(&prefix))
    });
    is_of_vendor || FORWARDED.iter().any(|start| name.starts_with(start))
}

/// A line is a host, and then `slots=N` or `:N`.
pub(super) fn first_host(hostfile: &str) -> Option<String> {
    let text = std::fs::read_to_string(hostfile).ok()?;
    let line = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'))?;
    Some(line.split([' ', '\t', ':']).next()?.rsplit('@').next()?.to_owned())
}

pub(super) struct HandOff {
    /// Up to the launcher's own flags.
    start: Vec<OsString>,
    flags: Vec<OsString>,
}

impl HandOff {
    /// Also gives what would keep it from starting.
    pub(super) fn new(
        hostfile: &str,
        options: &Options,
        host: &Host,
        layout: &Layout,
    ) -> Result<(Self, Option<String>)> {
        if layout.launcher.is_some_and(|launcher| launcher > 0) {
            refuse!("with mpirun_hostfile, mpirun reaches the other machines. Run the command once, on machine 0.");
        }
        let mpirun = ["mpirun", "mpiexec"].into_iter().find_map(|name| find_on_path(host, Path::new(name)));
        let problem = match &mpirun {
            None => Some("mpirun_hostfile is set, and there is no mpirun on PATH. Install one (apt install openmpi-bin), or leave the host file out.".to_owned()),
            Some(_) if first_host(hostfile).is_none() => Some(format!("the host file {hostfile} cannot be read, or names no host")),
            Some(_) => None,
        };
        // Asking it would mean starting it, which a dry run must not.
        let is_hydra = mpirun.as_ref().and_then(|path| path.canonicalize().ok()).is_some_and(|real| {
            let name = real.file_name().unwrap_or_default().to_string_lossy().into_owned();
            !["orte", "prte"].iter().any(|open_mpi| name.starts_with(open_mpi))
                && real.with_file_name("mpiexec.hydra").exists()
        });
        let (size, each) = (layout.size().to_string(), layout.workers.to_string());
        let mut start: Vec<OsString> = vec![mpirun.map_or_else(|| "mpirun".into(), OsString::from)];
        if is_hydra {
            start.extend(["-f", hostfile, "-ppn", &each, "-n", &size].map(OsString::from));
        } else {
            // Each launcher binds its own worker.
            start.extend(
                ["--hostfile", hostfile, "--npernode", &each, "-n", &size, "--bind-to", "none"].map(OsString::from),
            );
            let names = host.variable_names().filter(|name| is_forwarded(name));
            start.extend(names.flat_map(|name| ["-x", name]).map(OsString::from));
        }
        start.extend(crate::own_command()?.into_iter().chain(["launch".into()]));

        let settled = [
            "config_file",
            "dry_run",
            "json",
            "master_addr",
            "main_process_ip",
            "master_port",
            "main_process_port",
            "rdzv_endpoint",
            "machine_rank",
            "node_rank",
        ];
        let typed = table::all().filter(|(_, setting)| !settled.contains(&setting.name)).filter_map(|(_, setting)| {
            let value = options.flag(setting.name)?;
            Some(if setting.kind == Kind::Switch {
                format!("--{}", setting.name)
            } else {
                format!("--{}={value}", setting.name)
            })
        });
        let mut flags: Vec<OsString> =
            typed.chain([format!("--main_process_ip={}", layout.master)]).map(OsString::from).collect();
        if let Some(config) = &options.config {
            flags.extend(["--config_file".into(), std::path::absolute(&config.path)?.into()]);
        }
        Ok((Self { start, flags }, problem))
    }

    pub(super) fn command(&self, port: u16, program: &[OsString]) -> Vec<OsString> {
        [&self.start, &self.flags, &[format!("--main_process_port={port}").into(), "--".into()][..], program].concat()
    }
}
