//! A backward pass that the program runs. After it, each holder's gradient is the mean over the processes.

use hasten_torch::operator;
use serde::{Deserialize, Serialize};

use super::HostedModel;
use super::model::unsharded;
use crate::parallel::layout::Layout;
use crate::parallel::messages::MESSAGE_ELEMENTS;
use crate::parallel::reducer::Reducer;
use crate::{Device, Parameter, Parameters, Result, Sharding, Tensor, Unit, refuse};

pub(super) struct Gradients {
    reducer: Option<Reducer>,
    /// Which parameters were trainable when the reducer was made.
    trainable: Vec<bool>,
    /// The reducer's parameters, by position, in its order.
    members: Vec<usize>,
    /// Without full sharding each parameter is a unit of its own, which finishes when its gradient arrives.
    gates: Vec<Unit>,
    /// The members that no process used last time. Waiting for one would hold back all the messages after it.
    idle: Vec<usize>,
    /// A last member, whose gradient says whether a process has anything to report. Only a small model on the host has
    /// one: its step would be much longer for a second collective, and reading the sum waits for no device.
    flag: Option<Tensor>,
    is_sending: bool,
    /// The weights of this process's losses since the last update, if they have weights.
    weight: Option<f64>,
    /// What the gradients have been divided by, if they are the weighted mean and not the sum.
    divisor: Option<f64>,
}

/// What a process tells the others after it has sent its gradients.
#[derive(Deserialize, Serialize)]
struct Report {
    unused: Vec<usize>,
    has_unsent: bool,
    weight: Option<f64>,
}

impl Gradients {
    pub(super) fn new(layout: &Layout, parameters: &[Parameter], units: &[Unit]) -> Result<Self> {
        let mut gates = Vec::new();
        if layout.sharding != Sharding::Full {
            for parameter in parameters {
                let gate = Unit::new(parameter.name().to_owned(), gates.last().or(units.first()));
                gate.add(parameter.clone());
                gates.push(gate);
            }
        }
        let mut all = Parameters { units: if gates.is_empty() { units.to_vec() } else { gates.clone() } };
        let positions: std::collections::HashMap<_, _> = parameters.iter().map(Parameter::name).zip(0..).collect();
        let members = all.trainable().map(|each| positions[each.name()]).collect();
        let flag = flag_for(layout, &all)?;
        if let Some(flag) = &flag {
            // As a root it holds the one message back until the pass has ended.
            let unit = Unit::new(String::new(), None);
            unit.add(unsharded(layout, "the model", flag));
            all.units.push(unit);
        }
        Ok(Self {
            reducer: (layout.reduces() || layout.sharding != Sharding::None).then(|| Reducer::new(layout, &all)),
            trainable: parameters.iter().map(Parameter::is_trainable).collect(),
            members,
            gates,
            idle: Vec::new(),
            flag,
            is_sending: false,
            weight: None,
            divisor: None,
        })
    }

    pub(super) fn forget_weights(&mut self) {
        (self.weight, self.divisor) = (None, None);
    }
}

impl HostedModel {
    /// Call it before a pass adds to any gradient. The loss has been multiplied by `weight`, if it has one.
    ///
    /// Gradients travel if `synchronizes`, and always if they are sharded.
    pub fn begin_backward(&mut self, synchronizes: bool, weight: Option<f64>) -> Result<()> {
        self.follow_freezing()?;
        match weight {
            Some(weight) => self.add_weight(weight)?,
            None => self.gradients.forget_weights(),
        }
        let Gradients { reducer, members, gates, idle, is_sending, .. } = &mut self.gradients;
        let Some(reducer) = reducer.as_ref().filter(|reducer| reducer.wants_round(synchronizes)) else { return Ok(()) };
        let awaited = members.iter().enumerate().filter(|(member, _)| idle.binary_search(member).is_err());
        awaited.filter_map(|(_, position)| gates.get(*position)).for_each(|gate| reducer.expect_run(gate));
        *is_sending = true;
        reducer.begin_round(1, false)
    }

    /// Says that a parameter has its gradient.
    pub fn finish_parameter(&self, parameter: usize) -> Result<()> {
        let Gradients { reducer, gates, .. } = &self.gradients;
        reducer.iter().zip(gates.get(parameter)).try_for_each(|(reducer, gate)| reducer.finish_run(gate))
    }

    /// Says that a backward pass will visit a block that has just run.
    pub fn expect_block(&self, block: usize) -> Result<()> {
        self.block(block).map(|unit| self.gradients.reducer.iter().for_each(|reducer| reducer.expect_run(unit)))
    }

    /// Says that backward is through with one run of a block.
    pub fn finish_block(&self, block: usize) -> Result<()> {
        let unit = self.block(block)?;
        self.residence.leave(unit)?;
        self.gradients.reducer.iter().try_for_each(|reducer| reducer.finish_run(unit))
    }

    /// Ends a pass. If it `concludes`, gradients of weighted losses become those of their mean.
    pub fn end_backward(&mut self, concludes: bool) -> Result<()> {
        let weight = if self.gradients.is_sending { self.receive() } else { Ok(self.gradients.weight) };
        self.abandon_backward()?;
        if let Some(weight) = weight?.filter(|weight| concludes && *weight > 0.0) {
            self.scale_gradients(weight.recip())?;
            self.gradients.divisor = Some(weight);
        }
        Ok(())
    }

    /// Ends a pass that failed. Gradients that had left are lost.
    pub fn abandon_backward(&mut self) -> Result<()> {
        self.gradients.is_sending = false;
        self.gradients.reducer.iter().for_each(Reducer::reset);
        self.residence.clear()
    }

    /// Frees the gradients of the parameters and of their holders.
    pub fn clear_gradients(&self) -> Result<()> {
        self.holders.iter().try_for_each(Tensor::clear_grad)?;
        self.parameters.iter().try_for_each(|each| each.tensor().clear_grad())
    }

    /// Gives the processes' mean weight.
    fn receive(&mut self) -> Result<Option<f64>> {
        let weight = if self.send_with_flag()? { None } else { self.send_with_reports()? };
        let Gradients { reducer: Some(reducer), members, idle, .. } = &self.gradients else { return Ok(None) };
        let sums = members.iter().zip(reducer.sums()?).enumerate();
        let used = sums.filter(|(member, _)| idle.binary_search(member).is_err());
        let (holders, sums): (Vec<_>, Vec<_>) = used.map(|(_, (at, (sum, _)))| (&self.holders[*at], sum)).unzip();
        scale_all(&sums, (self.layout.mesh.data.size() as f64).recip())?;
        for (holder, mean) in holders.into_iter().zip(sums) {
            let mean = mean.reshape(&holder.shape())?;
            holder.grad()?.map_or_else(|| holder.set_grad(&mean), |earlier| earlier.add_(&mean))?;
        }
        Ok(weight)
    }

    /// Ends the round, and says whether every process is known to have had no weight and the same idle members.
    fn send_with_flag(&self) -> Result<bool> {
        let Gradients { reducer: Some(reducer), members, idle, flag, weight, .. } = &self.gradients else {
            return Ok(true);
        };
        let Some(flag) = flag else { return reducer.end_round().map(|()| false) };
        let is_usual =
            reducer.unsent()?.into_iter().eq((0..members.len()).filter(|it| idle.binary_search(it).is_err()));
        flag.set_grad(&Tensor::full(&[1], f64::from(!is_usual || weight.is_some()), flag.dtype(), flag.device())?)?;
        reducer.end_round()?;
        Ok(reducer.sums()?.pop().map(|(sum, _)| sum.item()).transpose()? == Some(0.0))
    }

    /// The reports travel beside the last message. Gives the processes' mean weight.
    fn send_with_reports(&mut self) -> Result<Option<f64>> {
        let Gradients { reducer: Some(reducer), members, idle, weight, .. } = &mut self.gradients else {
            return Ok(None);
        };
        let is_filled = |member: &usize| self.parameters[members[*member]].tensor().numel() > 0;
        let reports = loop {
            let own = Report {
                unused: reducer.unused(),
                has_unsent: reducer.unsent()?.iter().any(is_filled),
                weight: *weight,
            };
            let reports = self.layout.mesh.data.exchange("the end of backward", &own)?;
            if !reports.iter().any(|report| report.has_unsent) {
                break reports;
            }
            reducer.round(1, false, || Ok(()))?;
        };
        let is_idle = |member: &usize| reports.iter().all(|report| report.unused.binary_search(member).is_ok());
        *idle = (0..members.len()).filter(is_idle).collect();
        if reports.iter().any(|report| report.weight.is_some() != weight.is_some()) {
            refuse!("some processes gave backward a weight and some did not. Pass `weight` on all of them.");
        }
        Ok(reports.iter().map(|report| report.weight).sum::<Option<f64>>().map(|sum| sum / reports.len() as f64))
    }

    fn add_weight(&mut self, weight: f64) -> Result<()> {
        if !(weight.is_finite() && weight >= 0.0) {
            refuse!("backward's weight is {weight}, and must be a count of 0 or more");
        }
        if self.gradients.weight.is_some() && !self.has_gradients()? {
            self.gradients.forget_weights();
        }
        if let Some(divisor) = self.gradients.divisor.take() {
            self.scale_gradients(divisor)?;
            self.gradients.weight = Some(divisor);
        }
        *self.gradients.weight.get_or_insert(0.0) += weight;
        Ok(())
    }

    fn has_gradients(&self) -> Result<bool> {
        let mut tensors = self.holders.iter().cloned().chain(self.parameters.iter().map(Parameter::tensor));
        tensors.try_fold(false, |found, tensor| Ok(found || tensor.grad()?.is_some()))
    }

    fn scale_gradients(&self, factor: f64) -> Result<()> {
        let gradients = self.holders.iter().filter_map(|holder| holder.grad().transpose());
        scale_all(&gradients.collect::<Result<Vec<_>>>()?, factor)
    }

    /// A program may freeze and thaw parameters as it goes.
    fn follow_freezing(&mut self) -> Result<()> {
        let now = self.parameters.iter().zip(&self.holders);
        let is_trainable =
            |(it, holder): (&Parameter, &Tensor)| it.shard().map_or(it.is_trainable(), |_| holder.requires_grad());
        let changed = now.map(is_trainable).zip(&self.gradients.trainable).position(|(now, before)| now != *before);
        match changed {
            None => {}
            Some(_) if self.layout.sharding == Sharding::None => {
                let Gradients { weight, divisor, .. } = self.gradients;
                self.gradients =
                    Gradients { weight, divisor, ..Gradients::new(&self.layout, &self.parameters, &self.units)? };
            }
            Some(at) => refuse!(
                "requires_grad of {} has changed since the model was sharded. Set it before prepare.",
                self.parameters[at].name()
            ),
        }
        Ok(())
    }
}

/// A tensor that fits in one message with all the gradients, if they are whole and on the host.
fn flag_for(layout: &Layout, all: &Parameters) -> Result<Option<Tensor>> {
    let Some(dtype) = all.trainable().next().map(|first| first.dtype()) else { return Ok(None) };
    let is_one_message = all.trainable().all(|each| each.dtype() == dtype)
        && all.trainable().map(|each| each.tensor().numel()).sum::<usize>() < MESSAGE_ELEMENTS;
    if !(is_one_message && layout.reduces() && layout.sharding == Sharding::None && layout.device == Device::CPU) {
        return Ok(None);
    }
    let flag = Tensor::full(&[1], 0.0, dtype, Device::CPU)?;
    flag.set_requires_grad(true).map(|()| Some(flag))
}

fn scale_all(tensors: &[Tensor], factor: f64) -> Result<()> {
    if tensors.is_empty() { Ok(()) } else { operator!("aten::_foreach_mul_.Scalar", tensors, factor).map(drop) }
}
