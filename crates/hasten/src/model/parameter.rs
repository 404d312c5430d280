//! Named tensors, and their groups.

use std::cell::RefCell;
use std::path::Path;
use std::rc::{Rc, Weak};

use super::form::Form;
use super::weight_files::{Entry, write_tensors};
use crate::dispatch::offloaded::Offloaded;
use crate::distributed::mesh::Mesh;
use crate::parallel::messages::{Assembly, Gathering};
use crate::parallel::split::Role;
use crate::{DType, Device, Result, Tensor, refuse};

type Listener = RefCell<Option<Rc<dyn Fn(&Tensor) -> Result<()>>>>;

/// A named weight. A clone is the same weight, which is how weights are tied.
#[derive(Clone)]
pub struct Parameter(Rc<(String, Tensor, Rc<Listener>, Placement)>);

/// How a parameter is kept, and lies over the processes.
pub(crate) struct Placement {
    pub(crate) mesh: Mesh,
    pub(crate) role: Role,
    /// With full sharding, this process's part of the flat tensor, which itself has memory only while its unit runs.
    pub(crate) shard: Option<Tensor>,
    /// Where it is kept, if that is not where it is used. Then too the tensor has memory only while its unit runs.
    pub(crate) offloaded: Option<Offloaded>,
    pub(crate) is_root: bool,
    pub(crate) form: Form,
    pub(crate) shape: Vec<usize>,
}

impl std::fmt::Debug for Parameter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Parameter").field(&(self.name(), self.tensor())).finish()
    }
}

impl Parameter {
    pub(crate) fn new(name: String, tensor: Tensor, placement: Placement) -> Self {
        Self(Rc::new((name, tensor, Rc::default(), placement)))
    }

    /// Calls `listener`, in place of any earlier one, each time that a backward pass has added to the gradient.
    pub(crate) fn on_gradient(&self, listener: impl Fn(&Tensor) -> Result<()> + 'static) -> Result<()> {
        // A tensor takes one hook for life, and a parameter may be in one run after another.
        if self.0.2.borrow().is_none() {
            let current = Rc::clone(&self.0.2);
            self.0.1.on_grad_ready(move |gradient| {
                current.borrow().as_ref().map_or(Ok(()), |listener| listener(gradient))
            })?;
        }
        self.0.2.replace(Some(Rc::new(listener)));
        Ok(())
    }

    /// Its full dotted name.
    pub fn name(&self) -> &str {
        &self.0.0
    }

    /// Its value. Ask for it inside the unit that uses it, and do not keep it: the engine may move it between runs.
    pub fn tensor(&self) -> Tensor {
        self.0.1.clone()
    }

    /// As [`Self::tensor`], and it also fetches an offloaded parameter of the root unit.
    pub fn fetch(&self) -> Result<Tensor> {
        self.where_kept(true)?.to(self.0.1.device(), self.0.1.dtype())
    }

    /// As [`Self::fetch`], on whichever device holds it.
    pub fn where_kept(&self, reads_all: bool) -> Result<Tensor> {
        match self.offloaded().filter(|_| self.0.3.is_root) {
            Some(offloaded) => offloaded.shaped(offloaded.find(self.name(), reads_all)?),
            None => Ok(self.tensor()),
        }
    }

    /// The memory that it takes whole, as it is kept.
    pub fn bytes(&self) -> u64 {
        let Placement { form, shape, .. } = &self.0.3;
        form.shape(shape).iter().fold(form.dtype().size() as u64, |bytes, size| bytes.saturating_mul(*size as u64))
    }

    /// Whether training changes it.
    pub fn is_trainable(&self) -> bool {
        self.0.1.requires_grad()
    }

    /// Its whole shape. With tensor parallelism, [`Self::tensor`] may be a part of that.
    pub fn shape(&self) -> Vec<usize> {
        self.0.3.shape.clone()
    }

    /// Its whole value, however it is sharded or split. Every process must ask for it.
    pub fn gather(&self) -> Result<Tensor> {
        let Placement { mesh, role, shard, offloaded, form, .. } = &self.0.3;
        if let Form::Quantized { kind, .. } = form {
            refuse!("{} is quantised to {kind}, and cannot be saved. Load the model without that.", self.name());
        }
        if let Some(offloaded) = offloaded {
            return offloaded.shaped(offloaded.find(self.name(), false)?)?.copy();
        }
        let part = match shard {
            Some(own) => {
                let whole = Tensor::empty(&self.0.1.shape(), own.dtype(), self.0.1.device())?;
                let assembly = Assembly { parameter: self.clone(), own: own.clone(), whole };
                Gathering::start(&mesh.data, vec![assembly])?.finish()?.remove(0).whole
            }
            None => self.0.1.detach()?,
        };
        let Some(dimension) = role.dimension() else { return Ok(part) };
        let parts = mesh.tensor.start_gather(&part, self.name())?.wait()?;
        Tensor::cat(&parts.split(&vec![part.shape()[0]; mesh.tensor.size()], 0)?, dimension as i64)
    }

    /// The type that it is kept in. A sharded one may be made whole in a narrower one.
    pub(crate) fn dtype(&self) -> DType {
        self.shard().unwrap_or(&self.0.1).dtype()
    }

    pub(crate) fn form(&self) -> Form {
        self.0.3.form
    }

    pub(crate) fn offloaded(&self) -> Option<&Offloaded> {
        self.0.3.offloaded.as_ref()
    }

    pub(crate) fn role(&self) -> Role {
        self.0.3.role
    }

    pub(crate) fn shard(&self) -> Option<&Tensor> {
        self.0.3.shard.as_ref()
    }
}

/// Parameters that are used together, usually one block's. See [`Pass::around`](crate::Pass::around).
#[derive(Clone, Debug)]
pub struct Unit(Rc<UnitParts>);

#[derive(Debug)]
struct UnitParts {
    name: String,
    is_root: bool,
    parameters: RefCell<Vec<Parameter>>,
    next: RefCell<Weak<Self>>,
}

impl Unit {
    /// A unit that was started after `previous`, or without one the root.
    pub(crate) fn new(name: String, previous: Option<&Self>) -> Self {
        let is_root = previous.is_none();
        let parts = Rc::new(UnitParts { name, is_root, parameters: RefCell::default(), next: RefCell::default() });
        previous.map(|previous| previous.0.next.replace(Rc::downgrade(&parts)));
        Self(parts)
    }

    pub(crate) fn add(&self, parameter: Parameter) {
        self.0.parameters.borrow_mut().push(parameter);
    }

    pub(crate) fn id(&self) -> usize {
        Rc::as_ptr(&self.0).addr()
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.id() == other.id()
    }

    pub(crate) fn is_root(&self) -> bool {
        self.0.is_root
    }

    /// Where it runs, if it has parameters.
    pub(crate) fn device(&self) -> Option<Device> {
        self.0.parameters.borrow().first().map(|first| first.0.1.device())
    }

    /// Whether any of its parameters has memory only while it runs.
    pub(crate) fn comes_and_goes(&self) -> bool {
        self.0.parameters.borrow().iter().any(|each| each.shard().is_some() || each.offloaded().is_some())
    }

    /// The unit that was started after it, and so probably runs after it.
    pub(crate) fn next(&self) -> Option<Self> {
        self.0.next.borrow().upgrade().map(Self)
    }

    /// The path of the builder that started it, which is empty for the root unit.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its parameters, in the order that they were made.
    pub fn parameters(&self) -> Vec<Parameter> {
        self.0.parameters.borrow().clone()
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

    /// Those that training changes.
    pub fn trainable(&self) -> impl Iterator<Item = Parameter> {
        self.all().filter(Parameter::is_trainable)
    }

    /// Writes them all to a safetensors file. See [`save_parameters`].
    pub fn save(&self, file: impl AsRef<Path>) -> Result<()> {
        save_parameters(file, self.all().map(|parameter| (parameter.name().to_owned(), parameter)))
    }
}

/// Writes whole parameters to a safetensors file, under the names given.
///
/// Rank 0 writes. Every process must call it if they are sharded or split, and none holds more than one at a time.
pub fn save_parameters(
    file: impl AsRef<Path>,
    parameters: impl IntoIterator<Item = (String, Parameter)>,
) -> Result<()> {
    let mut named: Vec<_> = parameters.into_iter().collect();
    named.sort_by(|first, second| first.0.cmp(&second.0));
    let entries: Vec<_> = named
        .iter()
        .map(|(name, each)| Entry { name: name.clone(), dtype: each.dtype(), shape: each.shape() })
        .collect();
    let mut wholes = named.iter().map(|(_, parameter)| parameter.gather());
    let is_main = named.first().is_none_or(|(_, parameter)| parameter.0.3.mesh.world.is_main());
    let outcome = if is_main { write_tensors(file.as_ref(), &entries, &mut wholes) } else { Ok(()) };
    // The others go on gathering after a write has failed.
    wholes.try_for_each(|whole| whole.map(drop)).and(outcome)
}
