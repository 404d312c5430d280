//! A prepared model's tensors, and fp16's loss scale.

use hasten::hosted::{self, BackwardPass, HostedModel, HostedParameter};
use hasten::{DType, Group, Result, Sharding, refuse};
use pyo3::prelude::*;

use crate::boundary::{Guarded, Shared, released, tensors};
use crate::process::Process;

#[pyclass(frozen, weakref, module = "hasten._native")]
pub(crate) struct Model(Guarded<HostedModel>);

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python<'_>,
        process: &Process,
        given: Vec<(String, Shared, Option<usize>, Option<String>)>,
        blocks: usize,
        compression: Option<&str>,
    ) -> PyResult<Self> {
        let make = || {
            let mut parameters = Vec::new();
            for (name, Shared(tensor), block, precision) in given {
                let gather_dtype = precision.as_deref().map(half_dtype).transpose()?;
                parameters.push(HostedParameter { name, tensor, block, gather_dtype });
            }
            let compression = compression.map(str::parse).transpose().or_else(|it| refuse!("the compression: {it}"))?;
            HostedModel::new(&*process.engine()?, &parameters, blocks, compression)
        };
        Guarded::make(py, make).map(Self)
    }

    /// torch makes no Python object for a tensor that has no memory.
    fn whole<'py>(&self, py: Python<'py>, parameter: usize) -> PyResult<Bound<'py, PyAny>> {
        let whole = self.0.with(py, |model| model.lend_memory(parameter, true).and(model.whole(parameter)).map(Shared));
        let object = whole?.into_pyobject(py);
        self.0.with(py, |model| model.lend_memory(parameter, false)).and(object)
    }

    fn shard(&self, py: Python<'_>, parameter: usize) -> PyResult<Option<(Shared, usize)>> {
        self.0.with(py, |model| Ok(model.shard(parameter)?.map(|(shard, range)| (Shared(shard), range.start))))
    }

    fn gather(&self, py: Python<'_>, parameters: Vec<usize>) -> PyResult<Vec<Shared>> {
        self.0.with(py, |model| Ok(model.gather(&parameters)?.into_iter().map(Shared).collect()))
    }

    fn unshard(&self, py: Python<'_>, block: usize, next: Option<usize>) -> PyResult<()> {
        self.0.with(py, |model| model.unshard(block, next))
    }

    fn reshard(&self, py: Python<'_>, block: usize) -> PyResult<()> {
        self.0.with(py, |model| model.reshard(block))
    }

    fn begin_backward(
        &self,
        py: Python<'_>,
        synchronizes: bool,
        weight: Option<f64>,
        is_accelerators: bool,
        may_be_uneven: bool,
    ) -> PyResult<bool> {
        self.0.with(py, |model| {
            model.begin_backward(BackwardPass { synchronizes, weight, is_accelerators, may_be_uneven })
        })
    }

    fn finish_parameter(&self, py: Python<'_>, parameter: usize) -> PyResult<()> {
        self.0.with(py, |model| model.finish_parameter(parameter))
    }

    fn expect_block(&self, py: Python<'_>, block: usize) -> PyResult<()> {
        self.0.with(py, |model| model.expect_block(block))
    }

    fn finish_block(&self, py: Python<'_>, block: usize) -> PyResult<()> {
        self.0.with(py, |model| model.finish_block(block))
    }

    fn end_backward(&self, py: Python<'_>, is_last: bool) -> PyResult<()> {
        self.0.with(py, |model| model.end_backward(is_last))
    }

    fn abandon_backward(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, HostedModel::abandon_backward)
    }

    fn loss_weights_json(&self, py: Python<'_>) -> PyResult<String> {
        self.0.with(py, |model| model.loss_weights_json())
    }

    fn load_loss_weights_json(&self, py: Python<'_>, text: &str) -> PyResult<()> {
        self.0.with(py, |model| model.load_loss_weights_json(text))
    }

    fn begin_update(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |model| model.begin_update())
    }

    fn all_gather_updates(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, HostedModel::all_gather_updates)
    }

    fn reread(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |model| model.reread())
    }

    fn average(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |model| model.average())
    }

    fn broadcast_buffers(&self, py: Python<'_>, buffers: Vec<Shared>) -> PyResult<()> {
        self.0.with(py, |model| model.broadcast_buffers(&tensors(buffers)))
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}

#[pyfunction]
pub(crate) fn forbid_reading(py: Python<'_>, tensor: Shared, error: &str) -> PyResult<()> {
    released(py, || { tensor }.0.forbid_reading(error))
}

fn half_dtype(precision: &str) -> Result<DType> {
    match precision {
        "bf16" => Ok(DType::BF16),
        "fp16" => Ok(DType::F16),
        _ => refuse!("weights are gathered in bf16 or fp16, and not in `{precision}`"),
    }
}

#[pyclass(frozen, subclass, module = "hasten._native")]
pub(crate) struct Scaler(Guarded<hosted::Scaler>);

#[pymethods]
impl Scaler {
    #[new]
    fn new(
        py: Python<'_>,
        init_scale: f64,
        growth_factor: f64,
        backoff_factor: f64,
        growth_interval: usize,
    ) -> PyResult<Self> {
        let rule = hosted::ScaleRule { growth_factor, backoff_factor, growth_interval };
        Guarded::make(py, || hosted::Scaler::new(init_scale, rule)).map(Self)
    }

    fn get_scale(&self, py: Python<'_>) -> PyResult<f64> {
        self.0.with(py, |scaler| Ok(scaler.factor()))
    }

    fn begin_backward(&self, py: Python<'_>) -> PyResult<f64> {
        self.0.with(py, |scaler| Ok(scaler.begin_backward()))
    }

    fn unscale(&self, py: Python<'_>, process: &Process, gradients: Vec<Shared>) -> PyResult<bool> {
        self.0.with(py, |scaler| {
            let (process, alone) = (process.engine()?, Group::default());
            let is_sharded = process.accelerator().sharding() != Sharding::None;
            scaler.unscale(&tensors(gradients), if is_sharded { process.accelerator().group() } else { &alone })
        })
    }

    fn record(&self, py: Python<'_>, overflowed: bool) -> PyResult<()> {
        self.0.with(py, |scaler| {
            scaler.record(overflowed);
            Ok(())
        })
    }

    fn to_json(&self, py: Python<'_>) -> PyResult<String> {
        self.0.with(py, |scaler| scaler.to_json())
    }

    fn load_json(&self, py: Python<'_>, text: &str) -> PyResult<()> {
        self.0.with(py, |scaler| scaler.load_json(text))
    }
}
