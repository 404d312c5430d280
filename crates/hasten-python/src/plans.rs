//! Decisions about batches and sizes.

use hasten_plan::{BatchSharding, LastRound};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// One rank's view of a [`BatchSharding`].
#[pyclass(frozen, module = "hasten._native")]
pub(crate) struct Turns {
    sharding: BatchSharding,
    rank: usize,
}

#[pymethods]
impl Turns {
    #[new]
    fn new(
        rank: usize,
        processes: usize,
        batch_size: Option<usize>,
        splits: bool,
        even: bool,
        drops: bool,
    ) -> PyResult<Self> {
        let last_round = match (drops, even) {
            (true, _) => LastRound::Dropped,
            (false, true) => LastRound::Filled,
            (false, false) => LastRound::Uneven,
        };
        let sharding = BatchSharding { num_processes: processes, batch_size, split_batches: splits, last_round };
        check_rank(rank, processes)?;
        sharding.check().map_err(PyValueError::new_err)?;
        Ok(Self { sharding, rank })
    }

    #[getter]
    fn batches_per_round(&self) -> usize {
        self.sharding.batches_per_round()
    }

    fn share(&self, sizes: Vec<usize>, first_sizes: Option<Vec<usize>>) -> Option<Vec<usize>> {
        self.sharding.shard(self.rank, &sizes, first_sizes.as_deref())
    }

    fn share_of_stream(&self, sizes: Vec<usize>, first_sizes: Option<Vec<usize>>) -> Option<Vec<usize>> {
        self.sharding.shard_dispatched(self.rank, &sizes, first_sizes.as_deref())
    }

    fn length(&self, batches: usize, last_size: usize) -> usize {
        self.sharding.num_batches(self.rank, batches, last_size)
    }
}

fn check_rank(rank: usize, processes: usize) -> PyResult<()> {
    if rank >= processes {
        return Err(PyValueError::new_err(format!("there is no rank {rank} among {processes} processes")));
    }
    Ok(())
}

#[pyfunction]
pub(crate) fn even_run(length: usize, rank: usize, processes: usize) -> PyResult<(usize, usize)> {
    check_rank(rank, processes)?;
    let range = hasten_plan::even_range(length, rank, processes);
    Ok((range.start, range.end))
}

#[pyfunction]
pub(crate) fn parse_bytes(name: &str, text: &str) -> PyResult<u64> {
    hasten_plan::parse_bytes(text)
        .map_err(|problem| PyValueError::new_err(format!("{name} is `{text}`, and {problem}")))
}
