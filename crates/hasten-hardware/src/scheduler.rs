//! What started this process: Slurm, an MPI, or an operator that sets ranks for each pod.

use std::hash::{DefaultHasher, Hasher};

use crate::Host;

/// A scheduler starts one task for each machine, or one for each worker.
#[derive(Clone, Debug)]
pub struct Scheduler {
    pub name: &'static str,
    pub task: usize,
    pub tasks: usize,
    /// This task's number among those on its machine, and their count.
    pub neighbour: usize,
    pub neighbours: usize,
    pub master: Option<String>,
    /// The same for all the tasks of a job, and another for the next job.
    pub job_id: Option<String>,
}

struct Variables<'a>(&'a Host);

impl Variables<'_> {
    /// The first of these that is set.
    fn text(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.0.variable(name).filter(|value| !value.is_empty()))
    }

    fn number(&self, names: &[&str]) -> Option<usize> {
        self.text(names)?.parse().ok()
    }
}

const SLURM_MACHINES: &[&str] = &["SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"];

impl Scheduler {
    /// The innermost one, if it started several tasks: mpirun may run inside an allocation of Slurm's.
    pub fn find(host: &Host) -> Option<Self> {
        let variables = Variables(host);
        let found = [open_mpi, hydra, slurm, pods].into_iter().find_map(|read| read(&variables));
        found.filter(|scheduler| scheduler.tasks > 1)
    }

    /// Whether it says that all tasks share a machine. A container may hide Slurm's count, and one is then only assumed.
    pub fn is_on_one_machine(&self, host: &Host) -> bool {
        self.neighbours == self.tasks && (self.name != "Slurm" || Variables(host).number(SLURM_MACHINES).is_some())
    }

    /// Jobs that share a machine must not share a port, and their tasks cannot yet talk to agree on one.
    pub fn port(&self) -> Option<u16> {
        let mut hasher = DefaultHasher::new();
        hasher.write(self.job_id.as_ref()?.as_bytes());
        Some(20_000 + (hasher.finish() % 9000) as u16)
    }
}

pub fn is_under_mpi(host: &Host) -> bool {
    [open_mpi, hydra].into_iter().any(|read| read(&Variables(host)).is_some())
}

fn open_mpi(variables: &Variables) -> Option<Scheduler> {
    // mpirun's own address, as in `1664483328.0;tcp://10.0.0.1,10.1.0.1:52609`. Rank 0 is usually on its machine.
    let uri = variables.text(&["OMPI_MCA_orte_hnp_uri"]).and_then(|uri| uri.split_once("tcp://"));
    let own = uri.and_then(|(_, addresses)| addresses.split([',', ':']).next()).map(str::to_owned);
    Some(Scheduler {
        name: "Open MPI",
        task: variables.number(&["OMPI_COMM_WORLD_RANK"])?,
        tasks: variables.number(&["OMPI_COMM_WORLD_SIZE"])?,
        neighbour: variables.number(&["OMPI_COMM_WORLD_LOCAL_RANK"]).unwrap_or(0),
        neighbours: variables.number(&["OMPI_COMM_WORLD_LOCAL_SIZE"]).unwrap_or(1),
        master: slurm_master(variables).or(own),
        job_id: variables.text(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]).map(str::to_owned),
    })
}

/// Intel MPI, MPICH and MVAPICH. srun may set their ranks too, but without the local ones.
fn hydra(variables: &Variables) -> Option<Scheduler> {
    let neighbour = variables.number(&["MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"]);
    if neighbour.is_none() && variables.text(&["SLURM_PROCID"]).is_some() {
        return None;
    }
    Some(Scheduler {
        name: "MPI",
        task: variables.number(&["PMI_RANK", "MV2_COMM_WORLD_RANK"])?,
        tasks: variables.number(&["PMI_SIZE", "MV2_COMM_WORLD_SIZE"])?,
        neighbour: neighbour.unwrap_or(0),
        neighbours: variables.number(&["MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"]).unwrap_or(1),
        master: slurm_master(variables),
        job_id: variables.text(&["PMI_JOBID", "SLURM_JOB_ID"]).map(str::to_owned),
    })
}

fn slurm(variables: &Variables) -> Option<Scheduler> {
    /// Slurm numbers its own steps, such as an interactive shell, from here up.
    const SPECIAL_STEPS: usize = 0xffff_fff0;
    let task = variables.number(&["SLURM_PROCID", "SLURM_NODEID"])?;
    let machines = variables.number(SLURM_MACHINES).unwrap_or(1).max(1);
    let step = variables.number(&["SLURM_STEP_ID", "SLURM_STEPID"]);
    // A shell or a batch script is alone, whatever its allocation's tasks are.
    let is_shell = step.is_some_and(|step| step >= SPECIAL_STEPS) || variables.text(&["SLURM_PTY_PORT"]).is_some();
    // A task in a container may have been given its ranks and no step.
    let is_batch = step.is_none() && task == 0 && (machines == 1 || variables.text(&["SLURM_SUBMIT_DIR"]).is_some());
    if is_shell || is_batch {
        return None;
    }
    let tasks = variables.number(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"]).unwrap_or(machines);
    Some(Scheduler {
        name: "Slurm",
        task,
        tasks,
        neighbour: variables.number(&["SLURM_LOCALID"]).unwrap_or(0),
        neighbours: tasks.div_ceil(machines),
        master: slurm_master(variables),
        job_id: variables.text(&["SLURM_JOB_ID", "SLURM_JOBID"]).map(|job| format!("{job}.{}", step.unwrap_or(0))),
    })
}

fn slurm_master(variables: &Variables) -> Option<String> {
    variables.text(&["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"]).map(first_host)
}

/// The first name in a list such as `rack[1-2]-gpu[03-05,07],other`.
fn first_host(mut list: &str) -> String {
    let mut name = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find([',', '[']).unwrap_or(list.len()));
        name.push_str(plain);
        let Some((ranges, rest)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) else { return name };
        name.extend(ranges.split([',', '-']).next());
        list = rest;
    }
}

/// A PyTorchJob numbers pods with these. Newer operators also set torchrun's `PET_` variables, which say more.
fn pods(variables: &Variables) -> Option<Scheduler> {
    // With a local rank, this is another launcher's worker.
    if variables.text(&["LOCAL_RANK", "PET_NNODES"]).is_some() {
        return None;
    }
    Some(Scheduler {
        name: "RANK and WORLD_SIZE",
        task: variables.number(&["RANK"])?,
        tasks: variables.number(&["WORLD_SIZE"])?,
        neighbour: 0,
        neighbours: 1,
        master: Some(variables.text(&["MASTER_ADDR"])?.to_owned()),
        job_id: None,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_host_of_a_compressed_list() {
        let lists = ["a", "a,b", "gpu[03-05,07],x", "r[1-2]-n[007,9].net", "b,gpu[1-2]", "open[1"];
        assert_eq!(lists.map(super::first_host), ["a", "a", "gpu03", "r1-n007.net", "b", "open"]);
    }
}
