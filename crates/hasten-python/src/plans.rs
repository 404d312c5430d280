//! Decisions about batches and sizes.

use hasten_plan::Tail;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

#[pyclass(frozen, module = "hasten._native")]
pub(crate) struct Turns {
    plan: hasten_plan::Turns,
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
        let tail = match (drops, even) {
            (true, _) => Tail::Dropped,
            (false, true) => Tail::Filled,
            (false, false) => Tail::Uneven,
        };
        let plan = hasten_plan::Turns { processes, batch_size, splits, tail };
        check_rank(rank, processes)?;
        plan.check().map(|()| Self { plan, rank }).map_err(PyValueError::new_err)
    }

    #[getter]
    fn batches_per_round(&self) -> usize {
        self.plan.batches_per_round()
    }

    fn share(&self, sizes: Vec<usize>, first_sizes: Option<Vec<usize>>) -> Option<Vec<usize>> {
        self.plan.share(self.rank, &sizes, first_sizes.as_deref())
    }

    fn share_of_stream(&self, sizes: Vec<usize>, first_sizes: Option<Vec<usize>>) -> Option<Vec<usize>> {
        self.plan.share_of_stream(self.rank, &sizes, first_sizes.as_deref())
    }

    fn length(&self, batches: usize, last_size: usize) -> usize {
        self.plan.length(self.rank, batches, last_size)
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
    let run = hasten_plan::even_run(length, rank, processes);
    Ok((run.start, run.end))
}

#[pyfunction]
pub(crate) fn parse_bytes(name: &str, text: &str) -> PyResult<u64> {
    hasten_plan::parse_bytes(text)
        .map_err(|problem| PyValueError::new_err(format!("{name} is `{text}`, and {problem}")))
}
