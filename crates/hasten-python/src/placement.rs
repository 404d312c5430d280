//! The planner of device maps. Places go by their names, in which a device is its number.

use hasten_plan::placement::{Budgets, Module, Place, Plan, Strategy, Weight};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::boundary::released;
use crate::process::Process;

type Named<T> = Vec<(String, T)>;

/// A module's name, its own weights with their storages and sizes, its children, and whether it must stay whole.
#[derive(FromPyObject)]
pub(crate) struct Tree(String, Vec<(String, usize, u64)>, Vec<Tree>, bool);

impl From<Tree> for Module {
    fn from(Tree(name, weights, children, is_whole): Tree) -> Self {
        let mut module = Self::new(name);
        module.weights = weights.into_iter().map(|(name, storage, bytes)| Weight { name, storage, bytes }).collect();
        (module.children, module.is_whole) = (children.into_iter().map(Self::from).collect(), is_whole);
        module
    }
}

/// Gives the map, the bytes that it needs in each place, and the plan in words.
#[pyfunction]
pub(crate) fn plan_places(
    tree: Tree,
    budgets: Named<u64>,
    strategy: &str,
) -> PyResult<(Named<String>, Named<u64>, String)> {
    let plan = || {
        let stated = budgets.iter().map(|(place, bytes)| Ok((place.parse()?, *bytes)));
        let mut budgets = stated.collect::<Result<Budgets, String>>()?;
        budgets.entry(Place::Disk).or_insert(u64::MAX);
        Plan::new(&tree.into(), &budgets, 0, &strategy.parse::<Strategy>()?)
    };
    let plan = plan().map_err(PyValueError::new_err)?;
    let map = plan.map.0.iter().map(|(name, place)| (name.clone(), place.to_string()));
    let loads = plan.loads.iter().map(|(place, load)| (place.to_string(), load.total()));
    Ok((map.collect(), loads.collect(), plan.to_string()))
}

/// The budgets of this process's devices and of the host, if none is stated.
#[pyfunction]
pub(crate) fn default_budgets(py: Python<'_>, process: &Process) -> PyResult<Named<u64>> {
    let budgets = released(py, || process.engine()?.accelerator().budgets(&Budgets::new()))?;
    Ok(budgets
        .into_iter()
        .filter(|(place, _)| *place != Place::Disk)
        .map(|(place, bytes)| (place.to_string(), bytes))
        .collect())
}
