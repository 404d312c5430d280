//! Driving the reducer from a program's own backward pass, which reports parameter by parameter or block by block.

use std::collections::HashMap;

use super::model::wrap;
use crate::distributed::shards::BUCKET_ELEMENTS;
use crate::model::parameter::Location;
use crate::parallel::grad_sync::{GradSource, finish_grad_sync, is_used};
use crate::parallel::reducer::Reducer;
use crate::parallel_config::ParallelConfig;
use crate::{Device, Group, Parameter, Parameters, Result, Sharding, Tensor, Unit, refuse};

/// The program's losses are means, so each counts as one term.
const LOSS_TERMS: usize = 1;

pub(super) struct HostedReduction {
    pub(super) reducer: Reducer,
    /// For each of the reducer's trained parameters, its position among all the model's.
    positions: Vec<usize>,
    /// Without full sharding there are no blocks. Each parameter, by position, is then a unit of its own, which
    /// finishes when its gradient arrives.
    parameter_units: Vec<Unit>,
    /// The trained parameters, by index, that no rank used last time. Waiting for one would hold back every later bucket.
    unused: Vec<usize>,
    /// A last parameter, whose summed gradient is zero if no rank has anything to report. Only a small model on the host
    /// has one: its step would be much longer for a second collective, and reading the sum waits for no device.
    report_flag: Option<Tensor>,
    is_under_way: bool,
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
        let reducer = Reducer::new(parallel, &model);
        Ok(Some(Self { reducer, positions, parameter_units, unused: Vec::new(), report_flag, is_under_way: false }))
    }

    /// Begins a reduction if this backward pass is to make one.
    pub(super) fn begin(&mut self, synchronizes: bool) -> Result<()> {
        if !self.reducer.reduces_in_backward(synchronizes) {
            return Ok(());
        }
        for index in self.expected_indices() {
            if let Some(unit) = self.parameter_units.get(self.positions[index]) {
                self.reducer.expect_backward(unit);
            }
        }
        self.is_under_way = true;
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
        if !self.is_under_way {
            return Ok(None);
        }
        self.raise_flag_if_unusual(weight)?;
        self.reducer.end_reduction()?;
        let mean_weight = if self.needs_reports()? { self.finish_with_reports(dp, weight)? } else { None };

        let all_sums = self.reducer.wait_for_sums()?;
        let sums = self.expected_indices().map(|index| (self.positions[index], all_sums[index].clone())).collect();
        Ok(Some(Reduced { sums, mean_weight }))
    }

    pub(super) fn reset(&mut self) {
        self.is_under_way = false;
        self.reducer.reset();
    }

    /// The trained parameters, by index, that some rank used last time.
    fn expected_indices(&self) -> impl Iterator<Item = usize> {
        (0..self.positions.len()).filter(|index| self.unused.binary_search(index).is_err())
    }

    /// A rank has something to report if its loss has a weight, or if it used other parameters than expected.
    fn raise_flag_if_unusual(&self, weight: Option<f64>) -> Result<()> {
        let Some(flag) = &self.report_flag else { return Ok(()) };
        let used_the_expected = self.reducer.unsent_grads()?.into_iter().eq(self.expected_indices());
        let is_unusual = weight.is_some() || !used_the_expected;
        flag.set_grad(&Tensor::full(&[1], f64::from(is_unusual), flag.dtype(), flag.device())?)
    }

    /// Every rank reads the same sum, so all give the same answer.
    fn needs_reports(&self) -> Result<bool> {
        if self.report_flag.is_none() {
            return Ok(true);
        }
        let flag_sum = self.reducer.wait_for_sums()?[self.positions.len()].item()?;
        Ok(flag_sum != 0.0)
    }

    /// Learns which parameters no rank used, and gives the ranks' mean weight. The reports travel beside the last bucket.
    fn finish_with_reports(&mut self, dp: &Group, weight: Option<f64>) -> Result<Option<f64>> {
        let source = GradSource::Reducer { reducer: &self.reducer, count: LOSS_TERMS };
        let reports = finish_grad_sync(dp, "the end of backward", source, || Ok(weight))?;
        self.unused = (0..self.positions.len()).filter(|index| !is_used(&reports, *index)).collect();

        if reports.iter().any(|report| report.stats.is_some() != weight.is_some()) {
            refuse!("some processes gave backward a weight and some did not. Pass `weight` on all of them.");
        }
        let total_weight: Option<f64> = reports.iter().map(|report| report.stats).sum();
        Ok(total_weight.map(|total| total / reports.len() as f64))
    }
}

/// A tensor that fits in one bucket with all the gradients, if they are unsharded and on the host.
fn report_flag_for(parallel: &ParallelConfig, parameters: &Parameters) -> Result<Option<Tensor>> {
    let Some(dtype) = parameters.trainable().next().map(|first| first.dtype()) else { return Ok(None) };
    let numel: usize = parameters.trainable().map(|parameter| parameter.tensor().numel()).sum();
    let fits_one_bucket = numel < BUCKET_ELEMENTS && parameters.trainable().all(|parameter| parameter.dtype() == dtype);
    if !fits_one_bucket || parallel.sharding != Sharding::None || parallel.device != Device::CPU {
        return Ok(None);
    }
    let flag = Tensor::full(&[1], 0.0, dtype, Device::CPU)?;
    flag.set_requires_grad(true)?;
    Ok(Some(flag))
}
