//! Making a model's parameters: naming them, grouping them, and giving them their first values.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::rc::Rc;

use hasten_plan::{derive_seed, format_bytes};
use hasten_torch::Generator;

use super::form::Form;
use super::parameter::Placement;
use crate::dispatch::offloaded::Offloaded;
use crate::dispatch::{DeviceMap, Place};
use crate::parallel::layout::Layout;
use crate::parallel::residence::hollow;
use crate::parallel::split::Role;
use crate::precision::Arithmetic;
use crate::precision::quantization::BLOCK;
use crate::{
    DType, Device, Offload, Parameter, Parameters, Precision, Quantization, Result, Sharding, Split, Tensor, Unit,
    refuse,
};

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

    /// As [`Self::load`], for a tensor that is only read, and may be the source's own memory. It is soon to be read
    /// whole if `reads_ahead`.
    fn lend(&self, name: &str, shape: &[usize], _reads_ahead: bool) -> Result<Tensor> {
        self.load(name, shape)
    }

    /// The type that [`Self::load`] would give, if that is known without reading.
    fn stored_type(&self, _name: &str, _shape: &[usize]) -> Result<Option<DType>> {
        Ok(None)
    }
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
    keeps_types: bool,
    quantization: Option<Quantization>,
    places: Option<Rc<DeviceMap>>,
}

/// What a linear layer says of its weight.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    /// A type that it is always converted to before use, in which a sharded one is then gathered.
    pub(crate) read_as: Option<DType>,
    pub(crate) is_transposed: bool,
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
            keeps_types: false,
            quantization: None,
            places: None,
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

    /// This place, making parameters on the meta device, which have their shapes and types and take no memory.
    #[must_use]
    pub fn without_weights(&self) -> Self {
        let mut builder = Self { largest_allocation: None, ..self.clone() };
        builder.arithmetic.device = Device::META;
        builder
    }

    /// This place, leaving frozen matrices in their source's 16-bit type, and quantising those of units' linear layers
    /// if asked. The layers, and [`frozen_linear`](crate::ops::frozen_linear), widen them as they are used.
    #[must_use]
    pub fn compact(&self, quantization: Option<Quantization>) -> Self {
        Self { keeps_types: true, quantization, ..self.clone() }
    }

    /// This place, loading each frozen parameter to where a [plan](crate::Accelerator::place) says.
    #[must_use]
    pub fn with_places(&self, map: DeviceMap) -> Self {
        Self { places: Some(Rc::new(map)), ..self.clone() }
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
        (exact.arithmetic.precision, exact.keeps_types) = (Precision::Fp32, false);
        exact.parameter(name, shape, init)
    }

    pub(crate) fn make(&self, name: &str, shape: &[usize], init: Init, product: Option<Product>) -> Result<Parameter> {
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
        let form = self.form(&name, shape, product)?;
        let (dtype, stored_shape) = (form.dtype(), form.shape(&own_shape));
        let bytes = stored_shape.iter().fold(dtype.size() as u64, |bytes, &size| bytes.saturating_mul(size as u64));
        if let Some(limit) = self.largest_allocation.filter(|limit| bytes > *limit) {
            refuse!(
                "{name} takes {}, and one tensor on this device can hold at most {}. Keep it in 16 bits: use pure-bf16, \
                 or bf16 with frozen weights, as in LoRA.",
                format_bytes(bytes),
                format_bytes(limit)
            );
        }
        let value = || {
            // What is quantised is only read.
            let value = match (&self.source, form) {
                (Some(source), Form::Quantized { .. }) => source.lend(&name, shape, false)?,
                (Some(source), _) => source.load(&name, shape)?.detach()?,
                (None, _) => self.initial_value(&name, shape, init)?,
            };
            if value.shape() != shape {
                refuse!("{name} was loaded with shape {:?}, but the model needs {shape:?}", value.shape());
            }
            let Some(dimension) = role.dimension() else { return form.convert(&value) };
            form.convert(
                &value.narrow(dimension as i64, peers.rank() * own_shape[dimension], own_shape[dimension])?.copy()?,
            )
        };
        let (device, home) = self.places_of(&name);
        // An offloaded one of the root unit is never swapped in, and may be larger than what is free.
        let is_root = self.unit.is_root();
        let hollow = |dtype: DType| {
            Tensor::empty(if is_root { &[0] } else { &stored_shape }, dtype, device)
                .and_then(|tensor| hollow(&tensor).map(|()| tensor))
        };
        let (mut shard, mut offloaded) = (None, None);
        let tensor = match (home, &self.source) {
            _ if device == Device::META => Tensor::empty(&stored_shape, dtype, device)?,
            (None, Some(source)) => {
                offloaded = Some(Offloaded::Filed { source: Rc::clone(source), shape: shape.to_vec(), form });
                hollow(dtype)?
            }
            (None, None) => refuse!("{name} is in no file, so it cannot be left on disk"),
            (Some(home), _) if home != device => {
                offloaded = Some(Offloaded::Held(value()?.to(home, dtype)?));
                hollow(dtype)?
            }
            // The root unit is in use throughout, so it stays whole.
            _ if self.layout.sharding != Sharding::Full || is_root => value()?.to(device, dtype)?,
            _ => {
                let range = self.layout.own_range(stored_shape.iter().product());
                let own = value()?.flatten(0, -1)?.narrow(0, range.start, range.len())?.copy()?;
                shard = Some(own.to(if self.layout.offload == Offload::All { Device::CPU } else { device }, dtype)?);
                hollow(product.and_then(|product| product.read_as).filter(|_| dtype == DType::F32).unwrap_or(dtype))?
            }
        };
        tensor.set_requires_grad(self.trainable)?;
        let placement =
            Placement { mesh: self.layout.mesh.clone(), role, shard, offloaded, is_root, form, shape: shape.to_vec() };
        let parameter = Parameter::new(name, tensor, placement);
        self.unit.add(parameter.clone());
        Ok(parameter)
    }

    fn form(&self, name: &str, shape: &[usize], product: Option<Product>) -> Result<Form> {
        let in_source = self.source.as_ref().map(|source| source.stored_type(name, shape)).transpose()?.flatten();
        if let Some((kind, product)) =
            self.quantization.zip(product).filter(|_| !self.trainable && !self.unit.is_root())
        {
            if self.arithmetic.fp8.is_some() {
                refuse!("fp8 would round weights that are quantised a second time. Use --precision bf16.");
            }
            if self.terms() > 1 && !shape[1].is_multiple_of(self.terms() * BLOCK) {
                refuse!(
                    "quantised layers are split in runs of {BLOCK} inputs, and {name} has {} for {} processes. Pass --shard full instead.",
                    shape[1],
                    self.terms()
                );
            }
            return Ok(Form::Quantized { kind, is_transposed: product.is_transposed });
        }
        let kept = in_source
            .filter(|dtype| self.keeps_types && !self.trainable && shape.len() > 1 && self.arithmetic.keeps(*dtype));
        Ok(Form::Floats(kept.unwrap_or_else(|| self.arithmetic.stored_type(shape, self.trainable))))
    }

    /// The device that a parameter is used on, and the one that it is kept on unless it stays in its file.
    fn places_of(&self, name: &str) -> (Device, Option<Device>) {
        let (main, place_of) = (self.arithmetic.device, |name| self.places.as_ref()?.place_of(name));
        let user = match place_of(name) {
            Some(Place::Device(number)) if !self.unit.is_root() && main != Device::META => main.numbered(number),
            _ => main,
        };
        match place_of(name).filter(|_| !self.trainable) {
            Some(Place::Device(number)) => (user, Some(main.numbered(number))),
            Some(Place::Cpu) => (user, Some(Device::CPU)),
            Some(Place::Disk) => (user, None),
            None => (user, Some(user)),
        }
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
