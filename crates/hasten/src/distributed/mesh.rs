//! The device mesh: the job's ranks as a grid of data-parallel and tensor-parallel groups.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hasten_hardware::Host;
use hasten_plan::Ranks;
use hasten_torch::internal::{ProcessGroup, Store};

use super::backend::Backend;
use super::communicator::{Communicator, JobState};
use super::group::Group;
use super::rendezvous::{find_rendezvous, wait_for_all};
use super::watchdog::Watchdog;
use crate::{DeviceHandle, Result};

/// The job as a grid. Neighbouring ranks, which are likeliest to share a machine, hold the parts of one replica.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mesh {
    pub(crate) world: Group,
    /// Data parallel: the ranks that hold the same part of the model, and train on different examples.
    pub(crate) dp: Group,
    /// Tensor parallel: the ranks that hold the parts of one replica, and train on the same examples.
    pub(crate) tp: Group,
}

/// The job that a process is to join.
pub(crate) struct JobRequest<'a> {
    pub(crate) ranks: &'a Ranks,
    pub(crate) tp_size: usize,
    pub(crate) timeout: Duration,
    /// Whether to compare the ranks' shapes before each collective.
    pub(crate) compares_shapes: bool,
    /// What every rank must have been asked alike, as phrases such as `seed 42`.
    pub(crate) facts: Vec<String>,
}

impl Mesh {
    /// Waits for the other ranks, and forms the groups.
    pub(crate) fn join(device: &DeviceHandle, request: &JobRequest) -> Result<Self> {
        let Ranks { rank, size: world_size, .. } = *request.ranks;
        if world_size == 1 {
            return Ok(Self::default());
        }
        let host = Host::current();
        let rendezvous = find_rendezvous(&host, request.ranks, request.timeout)?;
        let store = Store::open(&rendezvous)?;
        let prefix = new_key_prefix(&host);
        wait_for_all(store, &rendezvous, &prefix, &request.facts)?;

        let all_groups = ranks_of_groups(world_size, request.tp_size);
        let own_ids: Vec<usize> = (0..all_groups.len()).filter(|id| all_groups[*id].contains(&rank)).collect();
        let backend = Backend::choose(&host, device, store, &rendezvous, &prefix, &all_groups)?;
        let reports_stalls = !backend.device_groups.is_empty();
        let job = Arc::new(JobState {
            watchdog: Watchdog::start(store, &rendezvous, &prefix, &own_ids, reports_stalls)?,
            device: device.device(),
            backend: backend.name,
            is_simulated: backend.is_simulated,
            compares_shapes: request.compares_shapes,
            history: AtomicU64::new(0),
            fakes_collectives: AtomicBool::new(false),
            failure: OnceLock::new(),
        });

        let mut device_groups = backend.device_groups.into_iter();
        let mut groups = Vec::new();
        for id in own_ids {
            let ranks = all_groups[id].clone();
            let rank_in_group = ranks.iter().take_while(|member| **member != rank).count();
            let is_tp_group = id > request.tp_size;
            let communicator = Communicator {
                job: Arc::clone(&job),
                id,
                host_group: ProcessGroup::gloo(store, &rendezvous, &format!("{prefix}-{id}"), &ranks)?,
                device_group: device_groups.next(),
                ranks,
                is_per_replica: is_tp_group,
            };
            groups.push(Group { rank: rank_in_group, communicator: Some(Arc::new(communicator)), ..Group::default() });
        }

        let world = groups[0].clone();
        Ok(if request.tp_size == 1 {
            Self { dp: world.clone(), tp: Group::default(), world }
        } else if request.tp_size == world_size {
            Self { dp: Group::default(), tp: world.clone(), world }
        } else {
            Self { dp: groups[1].clone(), tp: groups[2].clone(), world }
        })
    }
}

/// The world's ranks. If the grid has two dimensions, each data-parallel group follows, and then each tensor-parallel one.
fn ranks_of_groups(world_size: usize, tp_size: usize) -> Vec<Vec<usize>> {
    let mut groups = vec![(0..world_size).collect()];
    if tp_size == 1 || tp_size == world_size {
        return groups;
    }
    for tp_rank in 0..tp_size {
        groups.push((tp_rank..world_size).step_by(tp_size).collect());
    }
    for first in (0..world_size).step_by(tp_size) {
        groups.push((first..first + tp_size).collect());
    }
    groups
}

/// A prefix for this mesh's keys in the store, which outlives both a restart under torchrun and an earlier mesh.
fn new_key_prefix(host: &Host) -> String {
    static MESHES: AtomicUsize = AtomicUsize::new(0);
    let attempt = host.variable("TORCHELASTIC_RESTART_COUNT").unwrap_or("0");
    format!("hasten-{attempt}-{}", MESHES.fetch_add(1, Ordering::Relaxed))
}
