//! The device mesh: a process group for each axis of the job's [`MeshShape`].

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hasten_hardware::Host;
use hasten_plan::{Axis, MeshShape, Ranks};
use hasten_torch::internal::{ProcessGroup, Store};

use super::backend::Backend;
use super::communicator::{Communicator, JobState};
use super::group::Group;
use super::rendezvous::{find_rendezvous, wait_for_all};
use super::watchdog::Watchdog;
use crate::{DType, Device, DeviceHandle, Result, Tensor};

/// This rank's groups. An axis that is not in use has a group of one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mesh {
    pub(crate) shape: MeshShape,
    pub(crate) world: Group,
    /// The ranks that get different examples.
    pub(crate) data: Group,
    /// The ranks that get different tokens of the same examples.
    pub(crate) context: Group,
    /// The ranks that have the same weights, and so sum their gradients.
    pub(crate) reduce: Group,
    /// Of those, the ranks that share one set of shards.
    pub(crate) shard: Group,
    /// Of those, the ranks that have the same shards. There are several only under hybrid sharding.
    pub(crate) replicate: Group,
    /// The ranks that have the slices of the same layers.
    pub(crate) tp: Group,
    /// The stages that the same tokens go through.
    pub(crate) pipeline: Group,
    /// The same ranks, for gradients. A vendor's backend runs a pair's messages in order, so two stages that sent to each
    /// other in one group would both wait.
    pub(crate) pipeline_backward: Group,
    /// On the first and the last stage, those two. Both have a tied embedding table.
    pub(crate) pipeline_ends: Group,
}

/// The job that a process is to join.
pub(crate) struct JobRequest<'a> {
    pub(crate) ranks: &'a Ranks,
    pub(crate) shape: MeshShape,
    pub(crate) timeout: Duration,
    /// Whether to compare the ranks' shapes before each collective.
    pub(crate) compares_shapes: bool,
    /// What every rank must have been asked alike, as phrases such as `seed 42`.
    pub(crate) facts: Vec<String>,
}

/// One c10d group. Axes that have the same ranks share it, since each costs connections and a vendor's memory.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Team {
    is_for_backward: bool,
    ranks: Vec<usize>,
}

impl Team {
    fn of(ranks: Vec<usize>) -> Self {
        Self { is_for_backward: false, ranks }
    }

    fn backward_of(stages: &[usize]) -> Self {
        Self { is_for_backward: true, ranks: stages.to_vec() }
    }

    fn ends_of(stages: &[usize]) -> Self {
        let mut ends = vec![stages[0], stages[stages.len() - 1]];
        ends.dedup();
        Self::of(ends)
    }
}

impl Mesh {
    /// Waits for the other ranks, and forms the groups.
    pub(crate) fn join(device: &DeviceHandle, request: &JobRequest) -> Result<Self> {
        let shape = request.shape;
        if shape.processes() == 1 {
            return Ok(Self::default());
        }
        let rank = request.ranks.rank;
        let communicators = connect(device, request)?;
        let group = |team: Team| Group {
            rank: team.ranks.iter().position(|member| *member == rank).unwrap_or(0),
            communicator: communicators.get(&team).cloned(),
            ..Group::default()
        };
        let per_replica = |team: Team| Group { is_per_replica: true, ..group(team) };
        let along = |axis: Axis| Team::of(shape.group(rank, axis));
        let stages = shape.group(rank, Axis::Pipeline);
        Ok(Self {
            shape,
            world: group(Team::of((0..shape.processes()).collect())),
            data: group(along(Axis::Data)),
            context: per_replica(along(Axis::Context)),
            reduce: group(along(Axis::Reduce)),
            shard: group(along(Axis::Shard)),
            replicate: group(along(Axis::Replicate)),
            tp: per_replica(along(Axis::Tensor)),
            pipeline: per_replica(along(Axis::Pipeline)),
            pipeline_backward: per_replica(Team::backward_of(&stages)),
            pipeline_ends: group(Team::ends_of(&stages)),
        })
    }

    pub(crate) fn stage(&self) -> usize {
        self.pipeline.rank()
    }

    pub(crate) fn stages(&self) -> usize {
        self.pipeline.size()
    }

    pub(crate) fn is_last_stage(&self) -> bool {
        self.stage() + 1 == self.stages()
    }

    /// Uses each connection once. A vendor's backend takes its memory only then, and not from PyTorch's cache.
    pub(crate) fn warm_up(&self, device: Device) -> Result<()> {
        for group in
            [&self.reduce, &self.shard, &self.replicate, &self.context, &self.tp, &self.pipeline, &self.pipeline_ends]
        {
            group.warm_up()?;
        }
        if !self.pipeline.has_vendor_backend() {
            return Ok(());
        }
        // Each pair of stages has a connection of its own in each direction.
        let message = Tensor::full(&[256], 0.0, DType::F32, device)?;
        for (group, is_backward) in [(&self.pipeline, false), (&self.pipeline_backward, true)] {
            for earlier in 0..self.stages() - 1 {
                let (from, to) = if is_backward { (earlier + 1, earlier) } else { (earlier, earlier + 1) };
                if self.stage() == from {
                    group.send_async(&message, to, "the connection")?.wait()?;
                } else if self.stage() == to {
                    group.receive_into(&message, from, "the connection")?;
                }
            }
        }
        device.synchronize()
    }
}

/// Meets the other ranks, and makes the teams that this rank is in.
fn connect(device: &DeviceHandle, request: &JobRequest) -> Result<HashMap<Team, Arc<Communicator>>> {
    let rank = request.ranks.rank;
    let host = Host::current();
    let rendezvous = find_rendezvous(&host, request.ranks, request.timeout)?;
    let store = Store::open(&rendezvous)?;
    let prefix = new_key_prefix(&host);
    wait_for_all(store, &rendezvous, &prefix, &request.facts)?;

    let teams = all_teams(request.shape);
    let all_ranks: Vec<_> = teams.iter().map(|team| team.ranks.clone()).collect();
    let own_ids: Vec<usize> = (0..teams.len()).filter(|id| all_ranks[*id].contains(&rank)).collect();
    let backend = Backend::choose(&host, device, store, &rendezvous, &prefix, &all_ranks)?;
    let reports_stalls = !backend.device_groups.is_empty();
    let job = Arc::new(JobState {
        watchdog: Watchdog::start(store, &rendezvous, &prefix, &own_ids, reports_stalls)?,
        device: device.device(),
        backend: backend.name,
        is_simulated: backend.is_simulated,
        compares_shapes: request.compares_shapes,
        stage: request.shape.coordinate(rank, Axis::Pipeline),
        history: AtomicU64::new(0),
        fakes_collectives: AtomicBool::new(false),
        failure: OnceLock::new(),
    });

    let mut device_groups = backend.device_groups.into_iter();
    let mut communicators = HashMap::new();
    for id in own_ids {
        let ranks = all_ranks[id].clone();
        let communicator = Communicator {
            job: Arc::clone(&job),
            id,
            host_group: ProcessGroup::gloo(store, &rendezvous, &format!("{prefix}-{id}"), &ranks)?,
            device_group: device_groups.next(),
            ranks,
        };
        communicators.insert(teams[id].clone(), Arc::new(communicator));
    }
    Ok(communicators)
}

/// Every team of several ranks, once, with the world first. All ranks make theirs in this order.
fn all_teams(shape: MeshShape) -> Vec<Team> {
    let world = Team::of((0..shape.processes()).collect());
    let mut teams: Vec<_> = Axis::ALL.into_iter().flat_map(|axis| shape.groups(axis)).map(Team::of).collect();
    for stages in shape.groups(Axis::Pipeline) {
        teams.extend([Team::backward_of(&stages), Team::ends_of(&stages)]);
    }
    teams.retain(|team| team.ranks.len() > 1 && *team != world);
    teams.sort();
    teams.dedup();
    teams.insert(0, world);
    teams
}

/// A prefix for this mesh's keys in the store, which outlives both a restart under torchrun and an earlier mesh.
fn new_key_prefix(host: &Host) -> String {
    static MESHES: AtomicUsize = AtomicUsize::new(0);
    let attempt = host.variable("TORCHELASTIC_RESTART_COUNT").unwrap_or("0");
    format!("hasten-{attempt}-{}", MESHES.fetch_add(1, Ordering::Relaxed))
}
