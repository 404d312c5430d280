//! Full sharding and offload: a unit's weights are whole on its device only while it runs, forward or backward.
//!
//! Each parameter keeps its tensor for life, and only the memory under it comes and goes. So the views that the graph
//! saved in the forward pass are good again in backward.

use std::cell::RefCell;

use super::messages::{Assembly, Gathering};
use crate::dispatch::offloaded::Arrival;
use crate::{Group, Result, Tensor, Unit};

pub(crate) struct Residence {
    group: Group,
    /// A unit is here once for each of its runs that is under way.
    residents: RefCell<Vec<Unit>>,
    prefetched: RefCell<Option<(Unit, Fetching)>>,
    /// The latest unit that backward will visit.
    latest: RefCell<Option<Unit>>,
}

type Fetching = (Gathering, Vec<Arrival>);

/// Frees the memory under a tensor, and keeps its shape.
pub(crate) fn hollow(tensor: &Tensor) -> Result<()> {
    tensor.swap_memory(&no_memory(tensor)?)
}

fn no_memory(like: &Tensor) -> Result<Tensor> {
    Tensor::empty(&[0], like.dtype(), like.device())
}

impl Residence {
    pub(crate) fn new(group: Group) -> Self {
        Self { group, residents: RefCell::default(), prefetched: RefCell::default(), latest: RefCell::default() }
    }

    /// Makes `unit` whole, and sends for the one that will probably run next.
    pub(crate) fn enter(&self, unit: &Unit, next: Option<Unit>) -> Result<()> {
        if !self.is_resident(unit) {
            let prefetched = self.prefetched.take().filter(|(prefetched, _)| prefetched.is(unit));
            let (gathering, arrivals) = prefetched.map_or_else(|| self.fetch(unit), |(_, fetching)| Ok(fetching))?;
            self.residents.borrow_mut().push(unit.clone());
            arrivals.into_iter().try_for_each(Arrival::finish)?;
            let swaps: Vec<_> =
                gathering.finish()?.into_iter().map(|each| (each.parameter.tensor(), each.whole)).collect();
            Tensor::swap_each(&swaps)?;
            if let Some(next) = next.filter(|next| !self.is_resident(next)) {
                let fetching = self.fetch(&next)?;
                self.prefetched.replace(Some((next, fetching)));
            }
            return Ok(());
        }
        self.residents.borrow_mut().push(unit.clone());
        Ok(())
    }

    pub(crate) fn leave(&self, unit: &Unit) -> Result<()> {
        let position = self.residents.borrow().iter().rposition(|resident| resident.is(unit));
        position.map(|position| self.residents.borrow_mut().remove(position));
        if self.is_resident(unit) {
            return Ok(());
        }
        let mut swaps = Vec::new();
        for parameter in unit.parameters() {
            if parameter.shard().is_some() || parameter.offloaded().is_some() {
                swaps.push((parameter.tensor(), no_memory(&parameter.tensor())?));
            }
        }
        Tensor::swap_each(&swaps)
    }

    /// Notes that backward will visit `unit`, and gives the one that it will visit after.
    pub(crate) fn follow(&self, unit: &Unit) -> Option<Unit> {
        self.latest.replace(Some(unit.clone()))
    }

    /// Ends a pass, also one that failed. What was fetched ahead would be out of date after an update.
    pub(crate) fn clear(&self) -> Result<()> {
        drop((self.prefetched.take(), self.latest.take()));
        self.residents.take().iter().try_for_each(|unit| self.leave(unit))
    }

    fn is_resident(&self, unit: &Unit) -> bool {
        self.residents.borrow().iter().any(|resident| resident.is(unit))
    }

    fn fetch(&self, unit: &Unit) -> Result<Fetching> {
        let (mut assemblies, mut arrivals) = (Vec::new(), Vec::new());
        for parameter in unit.parameters() {
            if let Some(own) = parameter.shard().cloned() {
                let tensor = parameter.tensor();
                let whole = Tensor::empty(&tensor.shape(), tensor.dtype(), tensor.device())?;
                assemblies.push(Assembly { parameter, own, whole });
            } else {
                arrivals.extend(Arrival::start(parameter)?);
            }
        }
        // Those of one type then share messages.
        assemblies.sort_by_key(|each| each.whole.dtype().size());
        Ok((Gathering::start_unit(&self.group, assemblies)?, arrivals))
    }
}
