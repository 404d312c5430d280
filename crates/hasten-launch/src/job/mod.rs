//! A job: the options, resolved once against this machine into each worker's command and environment.

mod cores;
pub(crate) mod devices;
mod framework;
pub(crate) mod layout;
pub(crate) mod mode;
mod mpirun;
mod plan;
mod program;
pub(crate) mod streams;

use std::collections::BTreeMap;
use std::ffi::OsString;

use hasten_hardware::Host;
use hasten_hardware::internal::is_under_mpi;

use self::cores::Cores;
use self::devices::Devices;
use self::framework::Framework;
use self::layout::Layout;
use self::mode::{Mode, Strategy};
use self::mpirun::HandOff;
pub(crate) use self::plan::describe;
use self::streams::Route;
use crate::options::Options;
use crate::{Error, Result};

pub(crate) type Variables = BTreeMap<String, String>;

pub(crate) struct Job {
    pub(crate) options: Options,
    pub(crate) layout: Layout,
    host: Host,
    devices: Devices,
    cores: Cores,
    command: Vec<OsString>,
    hand_off: Option<HandOff>,
    /// Those that all workers get.
    variables: Variables,
    has_local_rank: bool,
    strategy: Strategy,
}

/// What is known only once the launchers have met.
#[derive(Clone, Debug)]
pub(crate) struct Seating {
    pub(crate) launcher: usize,
    pub(crate) port: u16,
    /// The network interface that reaches the other machines.
    pub(crate) interface: Option<String>,
    pub(crate) run_id: String,
}

/// One process to start.
pub(crate) struct Worker {
    /// `None` for mpirun.
    pub(crate) rank: Option<usize>,
    pub(crate) command: Vec<OsString>,
    /// Besides the launcher's own.
    pub(crate) variables: Variables,
    pub(crate) processors: Vec<usize>,
    pub(crate) routes: [Route; 2],
}

impl Job {
    pub(crate) fn new(options: Options, host: &Host, warnings: &mut Vec<String>) -> Result<Self> {
        let mode = Mode::of(&options, warnings)?;
        let hostfile = options.get("mpirun_hostfile").filter(|_| !is_under_mpi(host));
        let devices = Devices::find(&options, &mode, host, options.is_on("dry_run") || hostfile.is_some(), warnings)?;
        let cores = Cores::of(host);
        let fills_cores = devices.is_cpu() && options.get("nproc_per_node").is_some();
        let layout = Layout::of(&options, host, if fills_cores { cores.count() } else { devices.count() }, warnings)?;
        devices.check_count(&options, &mode, &layout, warnings)?;
        let variables = Framework { options: &options, mode: &mode, host }.variables(&devices, &layout, warnings)?;

        let (command, problem) = program::command(&options, host);
        let (hand_off, mpi_problem) =
            hostfile.map(|hostfile| HandOff::new(hostfile, &options, host, &layout)).transpose()?.unzip();
        for problem in problem.into_iter().chain(mpi_problem.flatten()) {
            if !options.is_on("dry_run") {
                return Err(Error::Refused(problem));
            }
            warnings.push(problem);
        }
        // A local rank makes accelerate wrap the model for a group, which a lone worker of its own launcher is not in.
        let is_distributed = layout.size() > 1 || mode.strategy != Strategy::Plain || options.is_on("multi_gpu");
        let has_local_rank = is_distributed || devices.is_cpu() || options.is_torchruns();
        let job = Self {
            options,
            layout,
            host: host.clone(),
            devices,
            cores,
            command,
            hand_off,
            variables,
            has_local_rank,
            strategy: mode.strategy,
        };
        // The options for output are checked here, before anything starts.
        streams::routes(&job.options, 0, 0)?;
        Ok(job)
    }

    /// What all the launchers of a job must agree on, in words.
    pub(crate) fn terms(&self) -> String {
        let Layout { launchers, workers, .. } = self.layout;
        let [restarts, precision] =
            ["max_restarts", "mixed_precision"].map(|name| self.options.get(name).unwrap_or_default());
        format!(
            "{launchers} launchers of {workers} workers each ({:?}, mixed precision {precision}, {restarts} restarts)",
            self.strategy
        )
    }

    pub(crate) fn is_under_mpi(&self) -> bool {
        is_under_mpi(&self.host)
    }

    pub(crate) fn is_handed_off(&self) -> bool {
        self.hand_off.is_some()
    }

    /// This launcher's workers. `attempt` counts restarts.
    pub(crate) fn workers(&self, seating: &Seating, attempt: usize) -> Result<Vec<Worker>> {
        if let Some(hand_off) = &self.hand_off {
            let command = hand_off.command(seating.port, &self.options.program);
            return Ok(vec![Worker {
                rank: None,
                command,
                variables: Variables::new(),
                processors: Vec::new(),
                routes: [Route::AS_IT_IS; 2],
            }]);
        }
        (0..self.layout.workers).map(|index| self.worker(seating, attempt, index)).collect()
    }

    fn worker(&self, seating: &Seating, attempt: usize, index: usize) -> Result<Worker> {
        let Self { options, layout, host, devices, .. } = self;
        let (rank, local_rank) = (seating.launcher * layout.workers + index, layout.neighbour * layout.workers + index);
        let share = self.cores.share(options, host, layout, devices.is_cpu(), index);
        let is_virtual = options.is_on("virtual_local_rank");
        // A scheduler that shows each task only its own cards has made them the first.
        let has_own_cards = layout.neighbours > 1 && (1..layout.local_size()).contains(&devices.cards.len());
        let card = if has_own_cards { index } else { local_rank };

        let numbers = [
            ("RANK", Some(rank)),
            ("WORLD_SIZE", Some(layout.size())),
            ("LOCAL_RANK", self.has_local_rank.then_some(if is_virtual { 0 } else { card })),
            ("LOCAL_WORLD_SIZE", Some(layout.local_size())),
            ("GROUP_RANK", Some(seating.launcher / layout.neighbours)),
            ("GROUP_WORLD_SIZE", Some(layout.machines())),
            ("ROLE_RANK", Some(rank)),
            ("ROLE_WORLD_SIZE", Some(layout.size())),
            ("MASTER_PORT", Some(seating.port.into())),
            ("TORCHELASTIC_RESTART_COUNT", Some(attempt)),
            ("TORCHELASTIC_MAX_RESTARTS", options.count("max_restarts")),
            ("OMP_NUM_THREADS", share.threads),
        ];
        let texts = [
            ("MASTER_ADDR", Some(layout.master.as_str())),
            ("ROLE_NAME", options.get("role")),
            ("TORCHELASTIC_RUN_ID", Some(seating.run_id.as_str())),
            // Gloo would go by the host's name, which often resolves to the wrong interface.
            (
                "GLOO_SOCKET_IFNAME",
                seating.interface.as_deref().filter(|_| host.variable("GLOO_SOCKET_IFNAME").is_none()),
            ),
        ];
        let mut variables = self.variables.clone();
        variables.extend(devices.variables(card, layout.local_size(), is_virtual));
        variables.extend(numbers.into_iter().filter_map(|(name, number)| Some((name.to_owned(), number?.to_string()))));
        variables.extend(texts.into_iter().filter_map(|(name, text)| Some((name.to_owned(), text?.to_owned()))));
        Ok(Worker {
            rank: Some(rank),
            command: self.command.iter().map(|argument| program::with_local_rank(argument, local_rank)).collect(),
            variables,
            processors: share.processors,
            routes: streams::routes(options, rank, local_rank)?,
        })
    }
}
