//! The process's device and ranks, and collectives.

use std::borrow::Cow;
use std::sync::{Arc, PoisonError, RwLock};

use hasten::hosted::{self, Request};
use hasten::internal::parse_seconds;
use hasten::torch::internal::{self, Store};
use hasten::{DeviceKind, Group, Reduction, Result, refuse};
use pyo3::prelude::*;

use crate::boundary::{Shared, released};
use crate::config::Config;

#[pyclass(frozen, subclass, module = "hasten._native")]
pub(crate) struct Process {
    engine: RwLock<Option<Arc<hosted::Process>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    local_rank: usize,
    #[pyo3(get)]
    device: String,
    #[pyo3(get)]
    distributed_type: Option<&'static str>,
    #[pyo3(get)]
    backend: Option<String>,
    #[pyo3(get)]
    step_marker: Option<&'static str>,
    #[pyo3(get)]
    store_address: Option<(String, u16)>,
    #[pyo3(get)]
    loopback_variables: Vec<(&'static str, String)>,
}

impl Process {
    pub(crate) fn engine(&self) -> Result<Arc<hosted::Process>> {
        let engine = self.engine.read().unwrap_or_else(PoisonError::into_inner).clone();
        engine.map_or_else(|| refuse!("this process has left its job, because the program is ending"), Ok)
    }

    fn in_group<T: Send>(&self, py: Python<'_>, work: impl FnOnce(&Group) -> Result<T> + Send) -> PyResult<T> {
        released(py, || work(self.engine()?.accelerator().group()))
    }
}

#[pymethods]
impl Process {
    #[new]
    fn new(py: Python<'_>, cpu: bool, timeout: Option<f64>) -> PyResult<Self> {
        let engine = released(py, || {
            let parse = |seconds: f64| parse_seconds(&seconds.to_string()).or_else(|it| refuse!("the timeout: {it}"));
            hosted::Process::join(Request { cpu, timeout: timeout.map(parse).transpose()? })
        })?;
        let accelerator = engine.accelerator();
        let (group, device, settings) = (accelerator.group(), accelerator.device(), accelerator.settings());
        Ok(Self {
            rank: group.rank(),
            size: group.size(),
            local_rank: settings.ranks.local_rank,
            device: format!("{:?}", device.device()),
            distributed_type: device.kind().vendor().distributed_type,
            backend: group.backend().map(str::to_owned),
            step_marker: engine.step_marker(),
            store_address: Store::current().map(Store::address).map(|it| (it.ip().to_string(), it.port())),
            loopback_variables: Store::current().map(Store::loopback_variables).unwrap_or_default(),
            engine: RwLock::new(Some(Arc::new(engine))),
        })
    }

    fn configure(&self, py: Python<'_>, variables: Vec<(String, String)>) -> PyResult<Config> {
        released(py, || {
            let (configured, imported) = self.engine()?.configure(&variables)?;
            *self.engine.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(configured));
            Ok(Config::from(imported))
        })
    }

    #[getter]
    fn sharding(&self, py: Python<'_>) -> PyResult<String> {
        released(py, || Ok(self.engine()?.accelerator().sharding().to_string()))
    }

    #[getter]
    fn activation_checkpointing(&self, py: Python<'_>) -> PyResult<bool> {
        released(py, || Ok(self.engine()?.accelerator().settings().activation_checkpointing))
    }

    fn choose_precision(&self, py: Python<'_>, named: Option<&str>) -> PyResult<String> {
        released(py, || Ok(self.engine()?.choose_precision(named)?.to_string()))
    }

    fn barrier(&self, py: Python<'_>, operation: &str) -> PyResult<()> {
        self.in_group(py, |group| group.all_gather_object(operation, &()).map(drop))
    }

    fn agree(&self, py: Python<'_>, operation: &str, failure: Option<String>) -> PyResult<()> {
        self.in_group(py, |group| {
            group.agree(operation, failure.map_or(Ok(()), |it| Err(hasten::Error::Other(it.into()))))
        })
    }

    fn exchange(&self, py: Python<'_>, operation: &str, bytes: &[u8]) -> PyResult<Vec<Cow<'static, [u8]>>> {
        self.in_group(py, |group| {
            Ok(group.all_gather_bytes(operation, bytes.to_vec())?.into_iter().map(Cow::Owned).collect())
        })
    }

    fn gather(&self, py: Python<'_>, tensor: Shared) -> PyResult<Shared> {
        self.in_group(py, |group| group.gather(&{ tensor }.0).map(Shared))
    }

    fn broadcast(&self, py: Python<'_>, tensor: Shared, from: usize) -> PyResult<Shared> {
        self.in_group(py, |group| group.broadcast(&{ tensor }.0, from).map(Shared))
    }

    fn reduce(&self, py: Python<'_>, tensor: Shared, reduction: &str) -> PyResult<Shared> {
        self.in_group(py, |group| {
            let reduction = match reduction {
                "sum" => Reduction::Sum,
                "mean" => Reduction::Mean,
                "min" => Reduction::Min,
                "max" => Reduction::Max,
                _ => refuse!("reduction is `{reduction}`, and must be sum, mean, min or max"),
            };
            group.reduce(&{ tensor }.0, reduction).map(Shared)
        })
    }

    fn set_trigger(&self, py: Python<'_>) -> PyResult<()> {
        released(py, || self.engine().map(|engine| engine.accelerator().group().set_trigger()))
    }

    fn check_trigger(&self, py: Python<'_>) -> PyResult<bool> {
        self.in_group(py, Group::check_trigger)
    }

    fn close(&self, py: Python<'_>, has_failed: bool) {
        let engine = self.engine.write().unwrap_or_else(PoisonError::into_inner).take();
        py.detach(|| {
            drop(engine);
            if !has_failed {
                hasten::torch::internal::destroy_dropped_groups();
            }
        });
    }
}

#[pyfunction]
pub(crate) fn means_out_of_memory(message: &str) -> bool {
    DeviceKind::ALL.iter().flat_map(|kind| kind.vendor().quirks.out_of_memory_texts).any(|text| message.contains(text))
}

#[pyfunction]
pub(crate) fn spawning_batch_threads<'py>(body: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    internal::spawning_batch_threads(|| body.call0())
}
