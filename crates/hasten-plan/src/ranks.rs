//! A process's place in a job, as launchers state it in the environment.

/// The variables for the rank, the size, the local rank and the local size: torchrun's, Open MPI's and Intel MPI's.
const LAUNCHERS: [[&str; 4]; 3] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
];

/// A process's place in a job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ranks {
    /// The process's number among all processes, from 0.
    pub rank: usize,
    /// How many processes there are.
    pub size: usize,
    /// The process's number among those on its machine, which picks its device.
    pub local_rank: usize,
    /// How many processes are on its machine.
    pub local_size: usize,
    /// The variable that gave the size.
    pub size_variable: &'static str,
}

impl Default for Ranks {
    /// The only process.
    fn default() -> Self {
        Self { rank: 0, size: 1, local_rank: 0, local_size: 1, size_variable: LAUNCHERS[0][1] }
    }
}

impl Ranks {
    /// Reads the variables of the first launcher that has set any.
    pub fn read<'a>(variable: impl Fn(&str) -> Option<&'a str>) -> Result<Self, String> {
        let number = |name: &str| match variable(name) {
            // transformers' scripts say "not distributed" with -1.
            None | Some("" | "-1") => Ok(None),
            Some(text) => text.parse::<usize>().map(Some).map_err(|error| format!("{name}={text}: {error}")),
        };
        // A single process still takes its device from the first launcher that gives a local rank.
        let mut single_process = None;
        for [rank_variable, size_variable, local_rank_variable, local_size_variable] in LAUNCHERS {
            let rank = number(rank_variable)?.unwrap_or(0);
            let size = number(size_variable)?.unwrap_or(1).max(1);
            let stated_local_rank = number(local_rank_variable)?;
            let local_rank = stated_local_rank.unwrap_or(0);
            let local_size = number(local_size_variable)?.unwrap_or(size).max(local_rank.saturating_add(1));
            let ranks = Self { rank, size, local_rank, local_size, size_variable };
            if size > 1 {
                if rank >= size {
                    return Err(format!(
                        "{rank_variable} is {rank}, and must be below {size_variable}, which is {size}"
                    ));
                }
                return Ok(ranks);
            }
            if single_process.is_none() && stated_local_rank.is_some() {
                single_process = Some(Self { rank: 0, ..ranks });
            }
        }
        Ok(single_process.unwrap_or_default())
    }
}
