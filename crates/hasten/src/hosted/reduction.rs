//! Driving the reducer from a program's own backward pass, which reports parameter by parameter or block by block.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::model::wrap;
use crate::distributed::shards::BUCKET_ELEMENTS;
use crate::model::parameter::Location;
use crate::parallel::grad_sync::{GradSource, finish_grad_sync, is_used};
use crate::parallel::reducer::Reducer;
use crate::parallel_config::ParallelConfig;
use crate::{DType, Device, Error, Group, Parameter, Parameters, Result, Sharding, Tensor, Unit, refuse};

/// The program's losses are means, so each counts as one term.
const LOSS_TERMS: usize = 1;

/// The report flag's length: an element for anything unusual, and one for each [`PassKind`].
const FLAG_LENGTH: usize = 5;

/// What the passes that meet in one reduction must have in common. If they differ, a rank has made a pass too many.
#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq, Serialize)]
pub(super) struct PassKind {
    /// Whether an optimizer has stepped since the last reduction.
    pub(super) follows_update: bool,
    pub(super) is_accelerators: bool,
}

impl PassKind {
    fn flag_index(self) -> usize {
        1 + usize::from(self.follows_update) + 2 * usize::from(self.is_accelerators)
    }

    fn describe(self) -> String {
        let call = if self.is_accelerators { "accelerator.backward" } else { "Tensor.backward" };
        let since = if self.follows_update { "an" } else { "no" };
        format!("{call} with {since} optimizer step since its last pass")
    }
}

pub(super) struct HostedReduction {
    pub(super) reducer: Reducer,
    /// For each of the reducer's trained parameters, its position among all the model's.
    positions: Vec<usize>,
    /// Without full sharding there are no blocks. Each parameter, by position, is then a unit of its own, which
    /// finishes when its gradient arrives.
    parameter_units: Vec<Unit>,
    /// The trained parameters, by index, that no rank used last time. Waiting for one would hold back every later bucket.
    unused: Vec<usize>,
    /// A last parameter, whose summed gradient shows whether any rank has anything to report. Only a small model on the host
    /// has one: its step would be much longer for a second collective, and reading the sum waits for no device.
    report_flag: Option<Tensor>,
    /// The pass whose gradients are being reduced.
    under_way: Option<PassKind>,
}

/// What a finished reduction gives.
pub(super) struct Reduced {
    /// The flat sum for each parameter that some rank used, with the parameter's position.
    pub(super) sums: Vec<(usize, Tensor)>,
    /// The mean of the ranks' loss weights, if their losses have weights.
    pub(super) mean_weight: Option<f64>,
}

impl HostedReduction {
    pub(super) fn is_needed(parallel: &ParallelConfig) -> bool {
        parallel.reduces_gradients() || parallel.sharding.shards_optimizer()
    }

    pub(super) fn new(parallel: &ParallelConfig, parameters: &[Parameter], units: &[Unit]) -> Result<Option<Self>> {
        if !Self::is_needed(parallel) {
            return Ok(None);
        }
        let mut parameter_units: Vec<Unit> = Vec::new();
        if !parallel.sharding.shards_parameters() {
            for parameter in parameters {
                let unit = parameter_units.last().unwrap_or(&units[0]).followed_by(parameter.name().to_owned());
                unit.add(parameter.clone());
                parameter_units.push(unit);
            }
        }
        let mut model =
            Parameters { units: if parameter_units.is_empty() { units.to_vec() } else { parameter_units.clone() } };
        let position_of: HashMap<_, _> = parameters.iter().map(Parameter::name).zip(0..).collect();
        let positions = model.trainable().map(|parameter| position_of[parameter.name()]).collect();

        let report_flag = report_flag_for(parallel, &model)?;
        if let Some(flag) = &report_flag {
            // In a root unit, it holds the one bucket back until the pass has ended.
            let unit = Unit::root();
            unit.add(wrap(parallel, "the model", flag.clone(), Location::Resident));
            model.units.push(unit);
        }
        let reducer = Reducer::new(parallel, &model)?;
        Ok(Some(Self { reducer, positions, parameter_units, unused: Vec::new(), report_flag, under_way: None }))
    }

    pub(super) fn begin(&mut self, kind: PassKind) -> Result<()> {
        for index in self.expected_indices() {
            if let Some(unit) = self.parameter_units.get(self.positions[index]) {
                self.reducer.expect_backward(unit);
            }
        }
        self.under_way = Some(kind);
        self.reducer.begin_reduction(LOSS_TERMS, false)
    }

    pub(super) fn finish_parameter(&self, position: usize) -> Result<()> {
        match self.parameter_units.get(position) {
            Some(unit) => self.reducer.finish_backward(unit),
            None => Ok(()),
        }
    }

    /// Ends the reduction under way, if there is one. `weight` is that of this rank's losses.
    pub(super) fn finish(&mut self, dp: &Group, weight: Option<f64>) -> Result<Option<Reduced>> {
        let Some(kind) = self.under_way else { return Ok(None) };
        self.set_report_flag(kind, weight)?;
        self.reducer.end_reduction()?;
        let mean_weight = if self.needs_reports()? { self.finish_with_reports(dp, kind, weight)? } else { None };

        let all_sums = self.reducer.wait_for_sums()?;
        let sums = self.expected_indices().map(|index| (self.positions[index], all_sums[index].clone())).collect();
        Ok(Some(Reduced { sums, mean_weight }))
    }

    pub(super) fn reset(&mut self) {
        self.under_way = None;
        self.reducer.reset();
    }

    /// The trained parameters, by index, that some rank used last time.
    fn expected_indices(&self) -> impl Iterator<Item = usize> {
        (0..self.positions.len()).filter(|index| self.unused.binary_search(index).is_err())
    }

    /// A rank has something to report if its loss has a weight, or if it used other parameters than expected.
    fn set_report_flag(&self, kind: PassKind, weight: Option<f64>) -> Result<()> {
        let Some(flag) = &self.report_flag else { return Ok(()) };
        let used_the_expected = self.reducer.unsent_grads()?.into_iter().eq(self.expected_indices());
        let is_unusual = weight.is_some() || !used_the_expected;
        let mut values = [0.0_f32; FLAG_LENGTH];
        values[0] = f32::from(is_unusual);
        values[kind.flag_index()] = 1.0;
        flag.set_grad(&Tensor::from_slice(&values, &[FLAG_LENGTH], flag.device())?.to_dtype(flag.dtype())?)
    }

    /// Every rank reads the same sum, so all give the same answer.
    fn needs_reports(&self) -> Result<bool> {
        if self.report_flag.is_none() {
            return Ok(true);
        }
        let sums: Vec<f32> = self.reducer.wait_for_sums()?[self.positions.len()].to_dtype(DType::F32)?.to_vec()?;
        // When all is as usual, only the ranks' one kind of pass is marked.
        Ok(sums.iter().filter(|sum| **sum != 0.0).count() > 1)
    }

    /// Learns which parameters no rank used, and gives the ranks' mean weight. The reports travel beside the last bucket.
    fn finish_with_reports(&mut self, dp: &Group, kind: PassKind, weight: Option<f64>) -> Result<Option<f64>> {
        let source = GradSource::Reducer { reducer: &self.reducer, count: LOSS_TERMS };
        let reports = finish_grad_sync(dp, "the end of backward", source, || Ok((kind, weight)))?;
        self.unused = (0..self.positions.len()).filter(|index| !is_used(&reports, *index)).collect();

        let (kinds, weights): (Vec<_>, Vec<_>) = reports.iter().map(|report| report.stats).unzip();
        check_same_kind(&kinds)?;
        if weights.iter().any(|other| other.is_some() != weight.is_some()) {
            refuse!("some processes gave backward a weight and some did not. Pass `weight` on all of them.");
        }
        let total_weight: Option<f64> = weights.into_iter().sum();
        Ok(total_weight.map(|total| total / reports.len() as f64))
    }
}

fn check_same_kind(by_rank: &[PassKind]) -> Result<()> {
    let Some(rank) = by_rank.iter().position(|kind| *kind != by_rank[0]) else { return Ok(()) };
    let cause = format!(
        "the processes are in different backward passes: rank 0 is in {}, and rank {rank} is in {}. Every process must \
         make the same passes and steps. For a gradient that one process needs, use torch.autograd.grad, or no_sync if \
         gradients are not sharded.",
        by_rank[0].describe(),
        by_rank[rank].describe()
    );
    Err(Error::Collective(cause.into()))
}

/// A tensor that fits in one bucket with all the gradients, if they are unsharded and on the host.
fn report_flag_for(parallel: &ParallelConfig, parameters: &Parameters) -> Result<Option<Tensor>> {
    let Some(dtype) = parameters.trainable().next().map(|first| first.dtype()) else { return Ok(None) };
    let numel: usize = parameters.trainable().map(|parameter| parameter.tensor().numel()).sum();
    let fits_one_bucket =
        numel + FLAG_LENGTH <= BUCKET_ELEMENTS && parameters.trainable().all(|parameter| parameter.dtype() == dtype);
    if !fits_one_bucket || parallel.sharding != Sharding::None || parallel.device != Device::CPU {
        return Ok(None);
    }
    let flag = Tensor::full(&[FLAG_LENGTH], 0.0, dtype, Device::CPU)?;
    flag.set_requires_grad(true)?;
    Ok(Some(flag))
}
