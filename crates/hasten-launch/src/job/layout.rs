//! How a job lies over machines, and where they meet.

use hasten_hardware::Host;
use hasten_hardware::internal::Scheduler;

use crate::options::Options;
use crate::{Result, refuse};

pub(crate) const LOOPBACK: &str = "127.0.0.1";
const USUAL_PORT: u16 = 29_500;
const MOST_WORKERS: usize = 4096;

/// A job has a launcher on each machine, or under a scheduler perhaps several. Each starts as many workers.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) launchers: usize,
    /// This one's number, unless the first to arrive gives out numbers.
    pub(crate) launcher: Option<usize>,
    /// This one's number among those on its machine, and their count.
    pub(crate) neighbour: usize,
    pub(crate) neighbours: usize,
    /// The workers of each launcher.
    pub(crate) workers: usize,
    pub(crate) master: String,
    /// `None` is any free one.
    pub(crate) port: Option<u16>,
    /// What all the launchers of this job agree on, and those of another may not.
    pub(crate) job_id: Option<String>,
    pub(crate) scheduler: Option<&'static str>,
}

/// A value under its torchrun name or its accelerate name.
fn either<'a>(lookup: impl Fn(&str) -> Option<&'a str>, names: [&str; 2]) -> Result<Option<&'a str>> {
    match names.map(lookup) {
        [Some(first), Some(second)] if first != second => {
            refuse!("--{} is {first} and --{} is {second}, but they mean the same. Leave one out.", names[0], names[1])
        }
        [first, second] => Ok(first.or(second)),
    }
}

impl Layout {
    /// `cards` is the number of workers that fill this machine.
    pub(crate) fn of(options: &Options, host: &Host, cards: usize, warnings: &mut Vec<String>) -> Result<Self> {
        // A flag that keeps the job to one machine sets aside all that the environment says of machines.
        let is_alone = options.flag("standalone").is_some()
            || [options.flag("nnodes"), options.flag("num_machines")].contains(&Some("1"));
        let asked = |names: [&str; 2]| -> Result<Option<&str>> {
            Ok(either(|name| options.flag(name), names)?.or(options.variable(names[0]).filter(|_| !is_alone)))
        };
        let is_standalone = options.is_on("standalone");
        let asked_machines = asked(["nnodes", "num_machines"])?.map(machine_count).transpose()?;
        if is_standalone && asked_machines.is_some_and(|machines| machines > 1) {
            refuse!("--standalone is for one machine. Leave it out, and pass --master_addr.");
        }
        let scheduler = Scheduler::find(host).filter(|scheduler| {
            let machines = scheduler.tasks.div_ceil(scheduler.neighbours.max(1));
            !is_standalone && asked_machines.is_none_or(|asked| asked == machines || asked == scheduler.tasks)
        });
        let in_config = options.in_config("num_machines").filter(|_| !is_standalone).map(machine_count).transpose()?;
        let launchers =
            scheduler.as_ref().map(|scheduler| scheduler.tasks).or(asked_machines).or(in_config).unwrap_or(1);
        let (neighbour, neighbours) =
            scheduler.as_ref().map_or((0, 1), |it| (it.neighbour, it.neighbours.max(it.neighbour + 1)));

        let asked_rank =
            asked(["node_rank", "machine_rank"])?.and_then(|rank| rank.parse().ok()).filter(|_| neighbours == 1);
        let launcher = asked_rank.or(scheduler.as_ref().map(|scheduler| scheduler.task));
        let launcher = match options.get("rdzv_backend").unwrap_or_default() {
            _ if launchers == 1 && asked_rank.is_none() => Some(0),
            "static" => Some(launcher.or(options.count("machine_rank")).unwrap_or(0)),
            // torchrun reads no rank here, so commands give 0 on every machine.
            "c10d" if scheduler.is_none() => launcher.or(options.count("machine_rank")).filter(|rank| *rank > 0),
            "c10d" => launcher,
            other => refuse!(
                "the rendezvous backend `{other}` is for elastic membership, which hasten does not have. Use static or c10d."
            ),
        };
        if let Some(launcher) = launcher.filter(|launcher| *launcher >= launchers) {
            refuse!(
                "this machine's rank is {launcher}, so --num_machines must be more than that, and it is {launchers}"
            );
        }

        let workers = worker_count(
            options,
            launchers,
            neighbours,
            scheduler.is_some() || options.variable("nnodes").is_some(),
            cards,
        )?;
        let (master, port) = meeting_point(
            options,
            asked(["master_addr", "main_process_ip"])?,
            asked(["master_port", "main_process_port"])?,
        )?;
        let job_id = options
            .get("rdzv_id")
            .map(str::to_owned)
            .or(scheduler.as_ref().and_then(|scheduler| scheduler.job_id.clone()));
        let mut layout = Self {
            launchers,
            launcher,
            neighbour,
            neighbours,
            workers,
            master: LOOPBACK.to_owned(),
            port: None,
            job_id,
            scheduler: None,
        };
        if launchers == 1 {
            let in_config = options.in_config("main_process_port").map(port_number).transpose()?;
            layout.port = port.or(in_config).filter(|port| *port != 0 && !is_standalone);
            if let Some(master) = master.filter(|master| ![LOOPBACK, "localhost"].contains(&master.as_str())) {
                warnings
                    .push(format!("the job is on one machine, so its workers meet on {LOOPBACK} and not on {master}"));
            }
            return Ok(layout);
        }
        layout.scheduler = scheduler.as_ref().map(|scheduler| scheduler.name);
        layout.meet_at(master, port, options, host, scheduler.as_ref())?;
        Ok(layout)
    }

    /// A flag wins over the environment, and that over the config, which was written for no job in particular.
    fn meet_at(
        &mut self,
        master: Option<String>,
        port: Option<u16>,
        options: &Options,
        host: &Host,
        scheduler: Option<&Scheduler>,
    ) -> Result<()> {
        let inherited = |name| host.variable(name).filter(|value| !value.is_empty());
        // Job scripts name the machine even when there is only one, and its name would open the ports to others.
        let is_on_one_machine = scheduler.is_some_and(|scheduler| scheduler.is_on_one_machine(host));
        let named = if is_on_one_machine { None } else { master.or(inherited("MASTER_ADDR").map(str::to_owned)) };
        let master = named
            .or((self.neighbours == self.launchers).then(|| LOOPBACK.to_owned()))
            .or(scheduler.and_then(|scheduler| scheduler.master.clone()))
            .or(options.in_config("main_process_ip").map(str::to_owned))
            .or(options.get("mpirun_hostfile").and_then(super::mpirun::first_host))
            .or(options.is_torchruns().then(|| LOOPBACK.to_owned()).filter(|_| scheduler.is_none()));
        let Some(master) = master else {
            refuse!(
                "the job is on {} machines, so it needs the address of machine 0. Pass --main_process_ip, or set MASTER_ADDR.",
                self.machines()
            );
        };
        let other_port =
            inherited("MASTER_PORT").or(options.in_config("main_process_port")).map(port_number).transpose()?;
        let of_job = scheduler.and_then(Scheduler::port);
        let port = match port.or(other_port) {
            Some(0) if of_job.is_none() => {
                refuse!("port 0 lets each machine pick its own, so they would never meet. Name a port.")
            }
            Some(0) | None => of_job.unwrap_or(USUAL_PORT),
            Some(port) => port,
        };
        (self.master, self.port) = (master, Some(port));
        Ok(())
    }

    pub(crate) fn machines(&self) -> usize {
        self.launchers.div_ceil(self.neighbours)
    }

    pub(crate) fn size(&self) -> usize {
        self.launchers.saturating_mul(self.workers)
    }

    pub(crate) fn local_size(&self) -> usize {
        self.neighbours.saturating_mul(self.workers)
    }
}

fn machine_count(text: &str) -> Result<usize> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match (least.parse::<usize>(), most.parse::<usize>()) {
        (Ok(least @ 1..=1_000_000), Ok(most)) if least == most => Ok(least),
        (Ok(least @ 1..), Ok(most)) if least < most => {
            refuse!(
                "--nnodes {text} asks for elastic membership, which hasten does not have. Give one number, and --max_restarts."
            )
        }
        _ => refuse!("the number of machines is `{text}`, and must be a whole number, 1 or more"),
    }
}

fn port_number(text: &str) -> Result<u16> {
    text.parse().or_else(|_| refuse!("`{text}` is not a port; a port is a number up to 65535"))
}

/// What the flags say, where an endpoint wins as in torchrun.
fn meeting_point(options: &Options, master: Option<&str>, port: Option<&str>) -> Result<(Option<String>, Option<u16>)> {
    let has_flag = ["master_addr", "main_process_ip"].iter().any(|name| options.flag(name).is_some());
    let endpoint = options.flag("rdzv_endpoint").or(options.variable("rdzv_endpoint").filter(|_| !has_flag));
    let (master, port) = match endpoint.filter(|endpoint| !endpoint.is_empty()) {
        Some(endpoint) => {
            match endpoint.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
                Some((host, port)) => (Some(host), Some(port)),
                None => (Some(endpoint), port),
            }
        }
        None => (master, port),
    };
    let master = master.filter(|master| !master.is_empty()).map(|master| master.trim_matches(['[', ']']).to_owned());
    Ok((master, port.map(port_number).transpose()?))
}

/// Flags win over variables, and those over the config, whichever of the two options each gives.
fn worker_count(
    options: &Options,
    launchers: usize,
    neighbours: usize,
    is_scheduled: bool,
    cards: usize,
) -> Result<usize> {
    let of_machine = |text: &str| match text.parse::<usize>() {
        Ok(count) => share(count, neighbours, "--nproc_per_node", "tasks on this machine"),
        Err(_) if ["auto", "gpu"].contains(&text) || text.parse::<hasten_hardware::DeviceKind>().is_ok() => {
            Ok((cards / neighbours).max(1))
        }
        Err(_) => refuse!("--nproc_per_node is `{text}`, and must be a number, auto, gpu or a kind of device"),
    };
    let of_job = |text: &str| {
        share(
            text.parse().unwrap_or(0),
            launchers,
            "--num_processes",
            if neighbours > 1 { "tasks" } else { "machines" },
        )
    };
    let workers = match (options.flag("nproc_per_node"), options.flag("num_processes")) {
        (Some(each), Some(all)) if of_machine(each)? != of_job(all)? => {
            refuse!("--nproc_per_node {each} and --num_processes {all} disagree. Leave one out.")
        }
        (Some(each), _) => of_machine(each)?,
        (None, Some(all)) => of_job(all)?,
        (None, None) => match (options.variable("nproc_per_node"), options.in_config("num_processes")) {
            (Some(each), _) => of_machine(each)?,
            (None, _) if neighbours > 1 => 1,
            // A scheduler may have given the job other machines than the config was written for.
            (None, Some(all)) => match options.in_config("num_machines").filter(|_| is_scheduled) {
                Some(machines) => {
                    share(all.parse().unwrap_or(0), machine_count(machines)?, "the config's num_processes", "machines")?
                }
                None => of_job(all)?,
            },
            (None, None) if options.is_torchruns() => 1,
            (None, None) if options.config.as_ref().is_some_and(|config| config.distributed_type == "NO") => 1,
            (None, None) => cards,
        },
    };
    if workers.saturating_mul(neighbours) > MOST_WORKERS {
        refuse!("that is {workers} workers on this machine, and hasten starts at most {MOST_WORKERS}");
    }
    Ok(workers)
}

fn share(count: usize, parts: usize, option: &str, what: &str) -> Result<usize> {
    if count == 0 {
        refuse!("{option} must be at least 1");
    }
    if !count.is_multiple_of(parts) {
        refuse!("{option} is {count}, which {parts} {what} cannot share evenly. Pass a multiple of {parts}.");
    }
    Ok(count / parts)
}
