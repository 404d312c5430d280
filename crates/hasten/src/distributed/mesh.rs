//! Meeting the other processes of the job, and forming its groups.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hasten_hardware::internal::Scheduler;
use hasten_hardware::{DeviceKind, Host};
use hasten_torch::internal::{ProcessGroup, Rendezvous, Store};
use hasten_torch::note;

use super::blame::list;
use super::group::Group;
use super::link::{Job, Link};
use super::watch::Watch;
use crate::{Device, DeviceHandle, Error, Result, Settings, refuse};

const HOST_BACKEND: &str = "gloo";
/// A vendor's backend waits this much longer than the timeout, so that the late rank is named before it gives up.
const TIME_TO_BLAME: Duration = Duration::from_secs(5);

/// The job as a grid. Neighbouring ranks, which are likeliest to share a machine, hold the parts of one replica.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mesh {
    pub(crate) world: Group,
    /// The processes that hold the same part of the model, and train on different examples.
    pub(crate) data: Group,
    /// The processes that hold the parts of one replica, and train on the same examples.
    pub(crate) tensor: Group,
}

impl Mesh {
    /// `request` says what every process must have been asked alike.
    pub(crate) fn join(device: &DeviceHandle, settings: &Settings, request: &str) -> Result<Self> {
        static JOINED: AtomicUsize = AtomicUsize::new(0);
        let (rank, size, parts) = (settings.ranks.rank, settings.ranks.size, settings.tensor_parallel);
        if size == 1 {
            return Ok(Self::default());
        }
        let host = Host::current();
        let rendezvous = rendezvous(&host, settings)?;
        let store = Store::open(&rendezvous)?;
        // torchrun's store outlives a restart.
        let attempt = host.variable("TORCHELASTIC_RESTART_COUNT").unwrap_or("0");
        let prefix = format!("hasten-{attempt}-{}", JOINED.fetch_add(1, Ordering::Relaxed));
        wait_for_all(store, &rendezvous, &prefix, request)?;

        let mut teams = vec![(0..size).collect::<Vec<_>>()];
        if (2..size).contains(&parts) {
            teams.extend((0..parts).map(|part| (part..size).step_by(parts).collect()));
            teams.extend((0..size).step_by(parts).map(|first| (first..first + parts).collect()));
        }
        let own: Vec<usize> = (0..teams.len()).filter(|id| teams[*id].contains(&rank)).collect();
        let backend = Backend::choose(&host, device, store, &rendezvous, (&prefix, &teams))?;
        let job = Arc::new(Job {
            watch: Watch::start(store, &rendezvous, (&prefix, &own), !backend.adopted.is_empty())?,
            device: device.device(),
            backend: backend.name,
            is_simulated: backend.is_simulated,
            compares_shapes: settings.debug,
            history: AtomicU64::new(0),
            is_muted: AtomicBool::new(false),
            failure: OnceLock::new(),
        });
        let mut adopted = backend.adopted.into_iter();
        let form = |id: usize| {
            let link = Link {
                job: Arc::clone(&job),
                id,
                host: ProcessGroup::gloo(store, &rendezvous, &format!("{prefix}-{id}"), &teams[id])?,
                adopted: adopted.next(),
                ranks: teams[id].clone(),
                is_private: id > parts,
            };
            let rank = link.ranks.iter().take_while(|member| **member != rank).count();
            Ok(Group { rank, link: Some(Arc::new(link)), ..Group::default() })
        };
        let groups = own.into_iter().map(form).collect::<Result<Vec<_>>>()?;
        let (data, tensor) = match &groups[..] {
            [_, data, tensor] => (data.clone(), tensor.clone()),
            _ if parts == 1 => (groups[0].clone(), Group::default()),
            _ => (Group::default(), groups[0].clone()),
        };
        Ok(Self { world: groups[0].clone(), data, tensor })
    }
}

/// What carries the device's tensors.
struct Backend {
    name: String,
    adopted: Vec<ProcessGroup>,
    is_simulated: bool,
}

impl Backend {
    /// `HASTEN_BACKEND` replaces the vendor's backends with others of `torch.distributed`, with spaces between.
    fn choose(
        host: &Host,
        device: &DeviceHandle,
        store: &Store,
        rendezvous: &Rendezvous,
        teams: (&str, &[Vec<usize>]),
    ) -> Result<Self> {
        let asked: Vec<&str> = host.variable("HASTEN_BACKEND").unwrap_or_default().split_whitespace().collect();
        let vendors = device.kind().vendor().backends.iter().map(|backend| backend.name);
        let names = if asked.is_empty() { vendors.collect() } else { asked.clone() };
        if let Some(name) = names.first().filter(|name| **name != HOST_BACKEND) {
            if device.is_simulated() {
                return Ok(Self { name: format!("simulated {name}"), adopted: Vec::new(), is_simulated: true });
            }
            let facts =
                |name| DeviceKind::ALL.iter().flat_map(|kind| kind.vendor().backends).find(|known| known.name == name);
            let backends: Vec<_> = names.iter().map(|&name| (name, facts(name))).collect();
            let patient = Rendezvous { timeout: rendezvous.timeout + TIME_TO_BLAME, ..rendezvous.clone() };
            device.select()?;
            if let Some((name, adopted)) = ProcessGroup::adopt(store, &patient, teams, &backends, device.variables())? {
                return Ok(Self { name, adopted, is_simulated: false });
            }
            if !asked.is_empty() {
                refuse!("HASTEN_BACKEND names {}, which this PyTorch does not have. Unset it.", asked.join(" and "));
            }
        }
        if device.device() != Device::CPU && rendezvous.rank == 0 {
            let why =
                if asked.is_empty() { "PyTorch has no backend for this device" } else { "HASTEN_BACKEND says so" };
            note(format_args!("Warning: collectives go through host memory, which is slow, because {why}"));
        }
        Ok(Self { name: HOST_BACKEND.to_owned(), adopted: Vec::new(), is_simulated: false })
    }
}

fn wait_for_all(store: &Store, rendezvous: &Rendezvous, prefix: &str, terms: &str) -> Result<()> {
    let Rendezvous { rank, size, timeout, .. } = *rendezvous;
    let (counter, key) = (format!("{prefix}/joined"), |rank: usize| format!("{prefix}/terms/{rank}"));
    if store.add(&format!("{prefix}/seat/{rank}"), 1)? > 1 {
        refuse!("two processes are rank {rank}. Give each its own RANK, and each job its own MASTER_PORT.");
    }
    store.set(&key(rank), terms)?;
    store.add(&counter, 1)?;
    let started = Instant::now();
    while store.add(&counter, 0)? < size as i64 {
        if started.elapsed() > timeout {
            let absent: Vec<_> = (0..size).filter(|rank| matches!(store.get(&key(*rank)), Ok(None))).collect();
            return Err(Error::Collective(format!(
                "{} did not join the job within {} s. Check that all {size} processes have started, or raise the \
                 timeout (--timeout).",
                list(&absent),
                timeout.as_secs_f64()
            )));
        }
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(500)));
    }
    // Rank 0 looks at all the others, so that it too knows why the job cannot begin.
    for other in if rank == 0 { 1..size } else { 0..1 } {
        if let Some(others) = store.get(&key(other))?.filter(|others| others != terms) {
            refuse!("rank {rank} was asked for {terms}, and rank {other} for {others}. Give all the same options.");
        }
    }
    Ok(())
}

fn rendezvous(host: &Host, settings: &Settings) -> Result<Rendezvous> {
    let (ranks, scheduler) = (&settings.ranks, Scheduler::find(host));
    let variable = |name| host.variable(name).filter(|value| !value.is_empty());
    // `ranks.local_size` cannot tell, since it is the whole size where nothing states it.
    let is_on_one_machine = match variable("LOCAL_WORLD_SIZE") {
        Some(local_size) => local_size.parse() == Ok(ranks.size),
        None => scheduler.as_ref().is_some_and(|it| it.tasks == ranks.size && it.is_on_one_machine(host)),
    };
    let has_agent_store = variable("TORCHELASTIC_USE_AGENT_STORE") == Some("True");
    let master = match variable("MASTER_ADDR") {
        Some(named) if has_agent_store || !is_on_one_machine => Some(named),
        _ if is_on_one_machine || ranks.local_size == ranks.size => Some("127.0.0.1"),
        _ => scheduler.as_ref().and_then(|scheduler| scheduler.master.as_deref()),
    };
    let port = match variable("MASTER_PORT") {
        Some(port) => port.parse().ok().filter(|port| *port != 0),
        None => scheduler.as_ref().and_then(Scheduler::port),
    };
    let Some((master, port)) = master.zip(port) else {
        refuse!(
            "{} is {}, so MASTER_ADDR and MASTER_PORT must name rank 0's machine and a free port on it",
            ranks.size_variable,
            ranks.size
        );
    };
    Ok(Rendezvous {
        rank: ranks.rank,
        size: ranks.size,
        master: master.to_owned(),
        port,
        serves: ranks.rank == 0 && !has_agent_store,
        is_on_one_machine,
        interface: variable("GLOO_SOCKET_IFNAME").and_then(|names| names.split(',').next()).map(str::to_owned),
        timeout: settings.timeout,
    })
}
