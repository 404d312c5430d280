//! Units: the groups of parameters that the engine shards, reduces and recomputes together, as FSDP's wrapped modules.

use std::cell::RefCell;
use std::path::Path;
use std::rc::{Rc, Weak};

use super::parameter::{Parameter, save_parameters};
use crate::{Device, Result};

/// Parameters that are used together, usually one block's. See [`Pass::around`](crate::Pass::around).
#[derive(Clone, Debug)]
pub struct Unit(Rc<UnitData>);

#[derive(Debug)]
struct UnitData {
    name: String,
    is_root: bool,
    parameters: RefCell<Vec<Parameter>>,
    next: RefCell<Weak<Self>>,
}

/// Tells one unit from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UnitId(usize);

impl Unit {
    /// The unit for the parameters that belong to no other. It is in use throughout a pass.
    pub(crate) fn root() -> Self {
        Self::new(String::new(), true)
    }

    /// A new unit, which is expected to run after this one.
    pub(crate) fn followed_by(&self, name: String) -> Self {
        let next = Self::new(name, false);
        self.0.next.replace(Rc::downgrade(&next.0));
        next
    }

    fn new(name: String, is_root: bool) -> Self {
        Self(Rc::new(UnitData { name, is_root, parameters: RefCell::default(), next: RefCell::default() }))
    }

    /// The path of the builder that started it, which is empty for the root unit.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its parameters, in the order that they were made.
    pub fn parameters(&self) -> Vec<Parameter> {
        self.0.parameters.borrow().clone()
    }

    pub(crate) fn add(&self, parameter: Parameter) {
        self.0.parameters.borrow_mut().push(parameter);
    }

    pub(crate) fn id(&self) -> UnitId {
        UnitId(Rc::as_ptr(&self.0).addr())
    }

    pub(crate) fn is_root(&self) -> bool {
        self.0.is_root
    }

    /// Where it runs, if it has parameters.
    pub(crate) fn device(&self) -> Option<Device> {
        self.0.parameters.borrow().first().map(|first| first.tensor().device())
    }

    /// Whether any of its parameters is sharded or offloaded, and so must be brought in before it runs.
    pub(crate) fn needs_unsharding(&self) -> bool {
        !self.0.parameters.borrow().iter().all(Parameter::is_resident)
    }

    /// The unit that was started after it, and so probably runs after it.
    pub(crate) fn next(&self) -> Option<Self> {
        self.0.next.borrow().upgrade().map(Self)
    }
}

/// All of a model's parameters, each once.
#[derive(Clone, Debug)]
pub struct Parameters {
    pub(crate) units: Vec<Unit>,
}

impl Parameters {
    /// The units. The first is the root, which holds what no other does, such as weights that units share.
    pub fn units(&self) -> &[Unit] {
        &self.units
    }

    /// Every parameter, unit by unit.
    pub fn all(&self) -> impl Iterator<Item = Parameter> {
        self.units.iter().flat_map(Unit::parameters)
    }

    /// The parameters that training changes.
    pub fn trainable(&self) -> impl Iterator<Item = Parameter> {
        self.all().filter(Parameter::is_trainable)
    }

    /// Those of them that this process's stage of a pipeline has.
    pub(crate) fn trainable_here(&self) -> impl Iterator<Item = Parameter> {
        self.trainable().filter(Parameter::is_on_this_stage)
    }

    /// Writes them all to a safetensors file. See [`save_parameters`].
    pub fn save(&self, file: impl AsRef<Path>) -> Result<()> {
        save_parameters(file, self.all().map(|parameter| (parameter.name().to_owned(), parameter)))
    }
}
