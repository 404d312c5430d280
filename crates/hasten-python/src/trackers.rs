//! The engine's trackers, for a program's own values.

use std::path::PathBuf;

use hasten::refuse;
use hasten_report::{JsonLines, TensorBoard, Values};
use pyo3::prelude::*;

use crate::boundary::Guarded;

#[pyclass(frozen, module = "hasten._native")]
pub(crate) struct Trackers(Guarded<hasten_report::Trackers>);

#[pymethods]
impl Trackers {
    #[new]
    fn new(py: Python<'_>, name: &str, folder: PathBuf, first_step: usize) -> PyResult<Self> {
        let open = || {
            let mut trackers = hasten_report::Trackers::default();
            match name {
                "tensorboard" => trackers.add(TensorBoard::open_beside(&folder, first_step)?.keeping_names()),
                // A program's steps need not rise, so no line of an earlier run can be known to be out of date.
                "jsonl" => trackers.add(JsonLines::open(&folder.join("metrics.jsonl"), usize::MAX)?),
                _ => refuse!("there is no tracker `{name}`"),
            }
            Ok(trackers)
        };
        Guarded::make(py, open).map(Self)
    }

    fn log(&self, py: Python<'_>, step: usize, json: &str) -> PyResult<()> {
        self.0.with(py, |trackers| {
            trackers.log(step, &serde_json::from_str::<Values>(json).map_err(std::io::Error::from)?);
            Ok(())
        })
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |trackers| {
            trackers.flush();
            Ok(())
        })
    }
}
