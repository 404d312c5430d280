//! Checkpoints and weight files.

use std::borrow::Cow;
use std::path::PathBuf;

use hasten::hosted::{self, Piece};
use hasten::{Group, Result};
use pyo3::prelude::*;

use crate::boundary::{Guarded, Shared, released};
use crate::process::Process;

/// The process's job, or without one this process alone.
fn group(together: Option<&Process>) -> Result<Group> {
    together.map_or_else(|| Ok(Group::default()), |process| Ok(process.engine()?.accelerator().group().clone()))
}

#[pyfunction]
pub(crate) fn save_state(
    py: Python<'_>,
    together: Option<&Process>,
    folder: PathBuf,
    pieces: Vec<(String, String, Vec<usize>, Shared)>,
    own: &[u8],
    diverged: bool,
) -> PyResult<()> {
    released(py, || {
        // A script may be saving because of a signal. Without the lock it still has the launcher's usual grace.
        let _held = hasten_launch::hold_save_lock();
        let pieces = pieces.into_iter().map(|(kind, name, shape, Shared(tensor))| Piece { kind, name, shape, tensor });
        hosted::SavedState::save(&group(together)?, &folder, &pieces.collect::<Vec<_>>(), own, diverged)
    })
}

#[pyclass(frozen, module = "hasten._native")]
pub(crate) struct SavedState(Guarded<hosted::SavedState>);

#[pymethods]
impl SavedState {
    #[new]
    fn new(py: Python<'_>, together: Option<&Process>, folder: PathBuf) -> PyResult<Self> {
        Guarded::make(py, || hosted::SavedState::open(&group(together)?, &folder)).map(Self)
    }

    fn has_same_processes(&self, py: Python<'_>) -> PyResult<bool> {
        self.0.with(py, |saved| Ok(saved.has_same_processes()))
    }

    fn weights(&self, py: Python<'_>) -> PyResult<Vec<(String, Vec<usize>)>> {
        self.0.with(py, |saved| Ok(saved.weights().map(|(name, shape)| (name.to_owned(), shape.to_vec())).collect()))
    }

    fn own(&self, py: Python<'_>) -> PyResult<Cow<'static, [u8]>> {
        self.0.with(py, |saved| saved.own().map(Cow::Owned))
    }

    fn read(&self, py: Python<'_>, kind: &str, name: &str, is_sharded: bool) -> PyResult<Shared> {
        self.0.with(py, |saved| saved.read(kind, name, is_sharded).map(Shared))
    }
}

#[pyfunction]
pub(crate) fn save_tensors(py: Python<'_>, file: PathBuf, tensors: Vec<(String, Shared)>) -> PyResult<()> {
    released(py, || hasten::save_tensors(file, tensors.into_iter().map(|(name, Shared(tensor))| (name, tensor))))
}

#[pyclass(frozen, module = "hasten._native")]
pub(crate) struct WeightFiles(Guarded<hasten::WeightFiles>);

#[pymethods]
impl WeightFiles {
    #[new]
    fn new(py: Python<'_>, files: Vec<PathBuf>) -> PyResult<Self> {
        Guarded::make(py, || hasten::WeightFiles::open(files)).map(Self)
    }

    fn shapes(&self, py: Python<'_>) -> PyResult<Vec<(String, Vec<usize>)>> {
        self.0.with(py, |files| {
            Ok(files.names().filter_map(|name| Some((name.to_owned(), files.shape(name)?.to_vec()))).collect())
        })
    }

    fn get(&self, py: Python<'_>, name: &str) -> PyResult<Shared> {
        self.0.with(py, |files| files.get(name).map(Shared))
    }
}
