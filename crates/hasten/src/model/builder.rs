//! Making a model's parameters: naming them, grouping them, and giving them their first values.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::rc::Rc;

use hasten_plan::{derive_seed, format_bytes};
use hasten_torch::Generator;

use super::parameter::Placement;
use crate::parallel::layout::Layout;
use crate::parallel::residence::hollow;
use crate::parallel::split::Role;
use crate::precision::Arithmetic;
use crate::{DType, Device, Offload, Parameter, Parameters, Precision, Result, Sharding, Split, Tensor, Unit, refuse};

/// How a parameter starts when it is not loaded.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Init {
    /// Every element is this.
    Constant(f64),
    /// Normal around zero, with this standard deviation.
    Normal(f64),
    /// Uniform between this bound and its negative.
    Uniform(f64),
}

/// Stored weights, such as [`WeightFiles`](crate::WeightFiles).
pub trait WeightSource {
    /// The tensor of that name. One that is missing or has another shape is an error.
    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor>;
}

struct Registry {
    units: Vec<Unit>,
    names: HashSet<String>,
}

/// A place in a model's tree of names, where parameters are made.
#[derive(Clone)]
pub struct Builder {
    registry: Rc<RefCell<Registry>>,
    path: String,
    unit: Unit,
    source: Option<Rc<dyn WeightSource>>,
    trainable: bool,
    split: Option<Split>,
    pub(crate) arithmetic: Arithmetic,
    layout: Rc<Layout>,
    largest_allocation: Option<u64>,
    seed: u64,
}

impl Builder {
    pub(crate) fn new(arithmetic: Arithmetic, layout: Layout, largest_allocation: Option<u64>, seed: u64) -> Self {
        let unit = Unit::new(String::new(), None);
        let registry = Rc::new(RefCell::new(Registry { units: vec![unit.clone()], names: HashSet::new() }));
        Self {
            registry,
            path: String::new(),
            unit,
            source: None,
            trainable: true,
            split: None,
            arithmetic,
            layout: Rc::new(layout),
            largest_allocation,
            seed,
        }
    }

    /// The dotted name of this place.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The place `name` below this one.
    #[must_use]
    pub fn child(&self, name: impl Display) -> Self {
        let path = if self.path.is_empty() { name.to_string() } else { format!("{}.{name}", self.path) };
        Self { path, ..self.clone() }
    }

    /// This place, as the start of a new unit that holds every parameter made through the returned builder.
    pub fn start_unit(&self) -> (Unit, Self) {
        let unit = Unit::new(self.path.clone(), self.registry.borrow().units.last());
        self.registry.borrow_mut().units.push(unit.clone());
        (unit.clone(), Self { unit, ..self.clone() })
    }

    /// This place, loading parameters from `source`, or with `None` starting them afresh.
    #[must_use]
    pub fn with_source(&self, source: Option<Rc<dyn WeightSource>>) -> Self {
        Self { source, ..self.clone() }
    }

    /// This place, making parameters that training changes, or frozen ones.
    #[must_use]
    pub fn trainable(&self, trainable: bool) -> Self {
        Self { trainable, ..self.clone() }
    }

    /// This place, making layers that tensor parallelism splits in this way, or with `None` leaves whole.
    ///
    /// Every parameter that is used inside [`Pass::in_parallel`](crate::Pass::in_parallel) needs a split, and no other.
    #[must_use]
    pub fn split(&self, split: Option<Split>) -> Self {
        Self { split: split.filter(|_| self.layout.mesh.tensor.size() > 1), ..self.clone() }
    }

    /// How many processes' terms make up the outputs of a layer here.
    pub(crate) fn terms(&self) -> usize {
        if self.split == Some(Split::Inputs) { self.layout.mesh.tensor.size() } else { 1 }
    }

    /// Makes a parameter of this whole shape. Its random start depends on the seed and its full name alone.
    pub fn parameter(&self, name: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        self.make(name, shape, init, None)
    }

    /// Makes a parameter that is never trained, and is kept in 32 bits.
    pub fn buffer(&self, name: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        let mut exact = self.trainable(false);
        exact.arithmetic.precision = Precision::Fp32;
        exact.parameter(name, shape, init)
    }

    /// `read_as` is a type that it is always converted to before use, in which a sharded one is then gathered.
    pub(crate) fn make(&self, name: &str, shape: &[usize], init: Init, read_as: Option<DType>) -> Result<Parameter> {
        let name = self.child(name).path;
        if !self.registry.borrow_mut().names.insert(name.clone()) {
            refuse!("two parameters are named {name}. Give each its own name, or clone one to share it.");
        }
        let (role, peers) = (Role::of(self.split, shape.len()), &self.layout.mesh.tensor);
        let mut own_shape = shape.to_vec();
        if let Some(dimension) = role.dimension() {
            if !shape[dimension].is_multiple_of(peers.size()) {
                refuse!(
                    "{name} has shape {shape:?}, and {} cannot be split among {} processes",
                    shape[dimension],
                    peers.size()
                );
            }
            own_shape[dimension] /= peers.size();
        }
        let dtype = self.arithmetic.stored_type(shape, self.trainable);
        let bytes = own_shape
            .iter()
            .fold(if dtype == DType::F32 { 4 } else { 2 }, |bytes: u64, &size| bytes.saturating_mul(size as u64));
        if let Some(limit) = self.largest_allocation.filter(|limit| bytes > *limit) {
            refuse!(
                "{name} takes {}, and one tensor on this device can hold at most {}. Keep it in 16 bits: use pure-bf16, \
                 or bf16 with frozen weights, as in LoRA.",
                format_bytes(bytes),
                format_bytes(limit)
            );
        }
        let mut value = match &self.source {
            Some(source) => source.load(&name, shape)?.detach()?,
            None => self.initial_value(&name, shape, init)?,
        };
        if value.shape() != shape {
            refuse!("{name} was loaded with shape {:?}, but the model needs {shape:?}", value.shape());
        }
        if let Some(dimension) = role.dimension() {
            value =
                value.narrow(dimension as i64, peers.rank() * own_shape[dimension], own_shape[dimension])?.copy()?;
        }
        let (tensor, shard) = self.place(&value, dtype, read_as)?;
        tensor.set_requires_grad(self.trainable)?;
        let parameter = Parameter::new(name, tensor, Placement { mesh: self.layout.mesh.clone(), role, shard });
        self.unit.add(parameter.clone());
        Ok(parameter)
    }

    /// The parameter's tensor, and its shard if only that is kept. The root unit is in use throughout, so it stays whole.
    fn place(&self, value: &Tensor, dtype: DType, read_as: Option<DType>) -> Result<(Tensor, Option<Tensor>)> {
        let device = self.arithmetic.device;
        if self.layout.sharding != Sharding::Full || self.unit.is_root() {
            // It is converted where it is, because the device may lack its type. And the fused optimizers would
            // update the wrong elements of a strided view.
            return Ok((value.to_dtype(dtype)?.contiguous()?.to(device, dtype)?, None));
        }
        let range = self.layout.own_range(value.numel());
        let shard = value.flatten(0, -1)?.narrow(0, range.start, range.len())?.to_dtype(dtype)?.copy()?;
        let shard = shard.to(if self.layout.offload == Offload::All { Device::CPU } else { device }, dtype)?;
        let tensor = Tensor::empty(&value.shape(), read_as.unwrap_or(dtype), device)?;
        hollow(&tensor)?;
        Ok((tensor, Some(shard)))
    }

    /// Drawn on the host, so that every device starts from the same weights.
    fn initial_value(&self, name: &str, shape: &[usize], init: Init) -> Result<Tensor> {
        let seed = name.bytes().fold(self.seed, |seed, byte| derive_seed(seed, byte.into()));
        let generator = Generator::new(Device::CPU, seed)?;
        let tensor = Tensor::empty(shape, DType::F32, Device::CPU)?;
        match init {
            Init::Constant(value) => return Tensor::full(shape, value, DType::F32, Device::CPU),
            Init::Normal(deviation) => tensor.normal_(0.0, deviation, &generator)?,
            Init::Uniform(bound) => tensor.uniform_(-bound, bound, &generator)?,
        }
        Ok(tensor)
    }

    /// Every parameter made so far, anywhere in this tree.
    pub fn parameters(&self) -> Parameters {
        Parameters { units: self.registry.borrow().units.clone() }
    }
}
