//! Making a model's parameters: naming them, grouping them, and giving them their first values.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::rc::Rc;

use hasten_plan::placement::{DeviceMap, Place};
use hasten_plan::{derive_seed, even_range, format_bytes};
use hasten_torch::Generator;

use super::offloaded::Offloaded;
use super::parameter::{Location, ParameterSpec};
use super::sharding::{FlatShard, TpPlacement, shard_parameter};
use super::stage::Stage;
use super::storage::{StorageFormat, placeholder};
use crate::parallel_config::ParallelConfig;
use crate::precision::PrecisionPolicy;
use crate::precision::quantization::BLOCK;
use crate::{
    DType, Device, Parameter, Parameters, Precision, Quantization, Remedy, Result, Split, Tensor, Unit, WeightSource,
    bug, refuse,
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

type NameFilter = Rc<dyn Fn(&str) -> bool>;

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
    /// Picks, by full name, the parameters that are trained though the others here are frozen.
    also_trained: Option<NameFilter>,
    split: Option<Split>,
    stage: Stage,
    pub(crate) policy: PrecisionPolicy,
    parallel: Rc<ParallelConfig>,
    largest_allocation: Option<u64>,
    seed: u64,
    keeps_file_dtypes: bool,
    quantization: Option<Quantization>,
    device_map: Option<Rc<DeviceMap>>,
    makes_tensors: bool,
}

/// What a linear layer says of its weight.
#[derive(Clone, Copy)]
pub(crate) struct LinearWeight {
    /// A type that the weight is always cast to before use. A sharded fp32 weight is all-gathered in that type.
    pub(crate) read_as: Option<DType>,
    pub(crate) is_transposed: bool,
}

/// What a parameter is for, where that decides how it is kept.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Other,
    Linear(LinearWeight),
    TokenTable,
}

/// A parameter that is about to be made.
struct Request<'a> {
    name: &'a str,
    shape: &'a [usize],
    init: Init,
    role: Role,
    format: StorageFormat,
    tp_placement: TpPlacement,
    /// The shape of this rank's part, in its format.
    stored_shape: Vec<usize>,
}

impl Builder {
    pub(crate) fn new(
        policy: PrecisionPolicy,
        parallel: ParallelConfig,
        largest_allocation: Option<u64>,
        seed: u64,
    ) -> Self {
        let unit = Unit::root();
        let registry = Rc::new(RefCell::new(Registry { units: vec![unit.clone()], names: HashSet::new() }));
        Self {
            registry,
            path: String::new(),
            unit,
            source: None,
            trainable: true,
            also_trained: None,
            split: None,
            stage: Stage::Every,
            policy,
            parallel: Rc::new(parallel),
            largest_allocation,
            seed,
            keeps_file_dtypes: false,
            quantization: None,
            device_map: None,
            makes_tensors: true,
        }
    }

    /// A builder whose parameters have names and shapes, and no tensors. It does not load PyTorch.
    ///
    /// Building a model with it lists the model's parameters. Such a model cannot run.
    #[doc(hidden)]
    pub fn for_shapes() -> Self {
        Self {
            makes_tensors: false,
            ..Self::new(PrecisionPolicy::fp32_on_host(), ParallelConfig::one_process(), None, 0)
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
        let units = &mut self.registry.borrow_mut().units;
        let unit = units[units.len() - 1].followed_by(self.path.clone());
        units.push(unit.clone());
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
        Self { trainable, also_trained: None, ..self.clone() }
    }

    /// This place, making frozen parameters but for those whose full names `is_trained` accepts.
    #[must_use]
    pub fn trainable_where(&self, is_trained: impl Fn(&str) -> bool + 'static) -> Self {
        Self { trainable: false, also_trained: Some(Rc::new(is_trained)), ..self.clone() }
    }

    /// This place, making layers that tensor parallelism splits in this way, or with `None` leaves whole.
    ///
    /// Every parameter that is used inside [`Pass::in_parallel`](crate::Pass::in_parallel) needs a split, and no other.
    #[must_use]
    pub fn split(&self, split: Option<Split>) -> Self {
        let split = if self.parallel.mesh.tp.size() > 1 { split } else { None };
        Self { split, ..self.clone() }
    }

    /// The stages of the job's pipeline.
    #[doc(hidden)]
    pub fn stages(&self) -> usize {
        self.parallel.mesh.stages()
    }

    /// The ranks that share each [split](Self::split) layer.
    #[doc(hidden)]
    pub fn tp_size(&self) -> usize {
        self.parallel.mesh.tp.size()
    }

    /// This process's stage.
    #[doc(hidden)]
    pub fn own_stage(&self) -> usize {
        self.parallel.mesh.stage()
    }

    /// This place, making parameters that only these stages load. The others know their names and shapes.
    #[doc(hidden)]
    #[must_use]
    pub fn on_stage(&self, stage: Stage) -> Self {
        if self.stages() == 1 {
            return self.clone();
        }
        let mut builder = Self { stage, ..self.clone() };
        builder.policy.device = if stage.is_here(&self.parallel.mesh) { self.parallel.device } else { Device::META };
        builder
    }

    /// This place, making parameters on the meta device, which have their shapes and types and take no memory.
    #[must_use]
    pub fn without_weights(&self) -> Self {
        let mut builder = Self { largest_allocation: None, ..self.clone() };
        builder.policy.device = Device::META;
        builder
    }

    /// This place, leaving frozen matrices in their source's 16-bit type, and quantising those of units' linear layers
    /// if asked. The layers, and [`frozen_linear`](crate::ops::frozen_linear), upcast them as they are used.
    #[must_use]
    pub fn compact(&self, quantization: Option<Quantization>) -> Self {
        Self { keeps_file_dtypes: true, quantization, ..self.clone() }
    }

    /// This place, giving frozen matrices the type of the matmuls whatever their source's is.
    #[doc(hidden)]
    #[must_use]
    pub fn upcasting(&self) -> Self {
        Self { keeps_file_dtypes: false, ..self.clone() }
    }

    /// This place, loading each frozen parameter to where a [plan](crate::Accelerator::place) says.
    #[must_use]
    pub fn with_places(&self, map: DeviceMap) -> Self {
        Self { device_map: Some(Rc::new(map)), ..self.clone() }
    }

    /// How many ranks' partial sums make up the outputs of a layer here.
    pub(crate) fn rowwise_ranks(&self) -> usize {
        if self.split == Some(Split::Inputs) { self.parallel.mesh.tp.size() } else { 1 }
    }

    /// Makes a parameter of this whole shape. Its random start depends on the seed and its full name alone.
    pub fn parameter(&self, name: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        self.make(name, shape, init, Role::Other)
    }

    /// Makes an embedding table or a head, of `[vocab_size, hidden_size]`. Tensor parallelism and full sharding divide its
    /// rows, and it must then be used through [`SplitTable`](crate::internal::SplitTable).
    #[doc(hidden)]
    pub fn token_table(&self, name: &str, shape: [usize; 2], init: Init) -> Result<Parameter> {
        let mesh = &self.parallel.mesh;
        let ranks = mesh.tp.size() * if self.shards_tables() { mesh.shard.size() } else { 1 };
        if shape[0] < ranks {
            refuse!(remedy: Remedy::ShardInGroups, "{} has {} rows, too few for {ranks} processes.", self.child(name).path, shape[0]);
        }
        self.make(name, &shape, init, Role::TokenTable)
    }

    fn shards_tables(&self) -> bool {
        self.parallel.sharding.shards_parameters() && self.parallel.mesh.shard.size() > 1
    }

    /// Makes a parameter that is never trained, and is kept in 32 bits.
    pub fn buffer(&self, name: &str, shape: &[usize], init: Init) -> Result<Parameter> {
        let mut exact = self.trainable(false);
        exact.policy.precision = Precision::Fp32;
        exact.keeps_file_dtypes = false;
        exact.parameter(name, shape, init)
    }

    pub(crate) fn make(&self, name: &str, shape: &[usize], init: Init, role: Role) -> Result<Parameter> {
        if self.also_trained.as_ref().is_some_and(|is_trained| is_trained(&self.child(name).path)) {
            return self.trainable(true).make(name, shape, init, role);
        }
        let name = self.child(name).path;
        if !self.registry.borrow_mut().names.insert(name.clone()) {
            bug!("two parameters are named {name}. Give each its own name, or clone one to share it.");
        }
        let tp = &self.parallel.mesh.tp;
        let tp_placement = match role {
            Role::TokenTable if tp.size() > 1 => TpPlacement::Rows,
            _ => TpPlacement::of(self.split, shape.len()),
        };
        tp_placement.check(&name, shape, tp)?;
        let local_shape = tp_placement.local_shape(shape, tp);
        let format = self.storage_format(&name, shape, role)?;
        self.check_allocation(&name, format.bytes(&local_shape))?;

        let stored_shape = format.stored_shape(&local_shape);
        let request = Request { name: &name, shape, init, role, format, tp_placement, stored_shape };
        let (tensor, location) = if self.makes_tensors {
            let (tensor, location) = self.materialize(&request)?;
            tensor.set_requires_grad(self.trainable)?;
            (Some(tensor), location)
        } else {
            (None, Location::Resident)
        };
        let spec = ParameterSpec {
            shape: shape.to_vec(),
            format,
            mesh: self.parallel.mesh.clone(),
            tp_placement,
            stage: self.stage,
            location,
            is_in_root_unit: self.unit.is_root(),
        };
        let parameter = Parameter::new(name, tensor, spec);
        self.unit.add(parameter.clone());
        Ok(parameter)
    }

    fn storage_format(&self, name: &str, shape: &[usize], role: Role) -> Result<StorageFormat> {
        let file_dtype = match &self.source {
            Some(source) => source.stored_type(name, shape)?,
            None => None,
        };
        if !self.trainable
            && !self.unit.is_root()
            && let Some(kind) = self.quantization
            && let Role::Linear(linear) = role
            && self.source.as_ref().is_none_or(|source| source.may_quantize(name, kind))
        {
            self.check_quantizable(name, shape)?;
            return Ok(StorageFormat::Quantized { kind, is_transposed: linear.is_transposed });
        }
        let is_frozen_matrix = !self.trainable && shape.len() > 1;
        if self.keeps_file_dtypes
            && is_frozen_matrix
            && let Some(dtype) = file_dtype
            && self.policy.can_keep(dtype)
        {
            return Ok(StorageFormat::Floats(dtype));
        }
        Ok(StorageFormat::Floats(self.policy.storage_dtype(shape, self.trainable)))
    }

    fn check_quantizable(&self, name: &str, shape: &[usize]) -> Result<()> {
        if self.policy.fp8.is_some() {
            refuse!(remedy: Remedy::UseBf16, "fp8 would round weights that are quantised a second time.");
        }
        let ranks = self.rowwise_ranks();
        if ranks > 1 && !shape[1].is_multiple_of(ranks * BLOCK) {
            refuse!(
                remedy: Remedy::ShardInstead { axis: "tensor".to_owned() },
                "tensor parallelism splits quantised layers in runs of {BLOCK} inputs, and {name} has {} for {ranks} \
                 processes.",
                shape[1]
            );
        }
        Ok(())
    }

    fn check_allocation(&self, name: &str, bytes: u64) -> Result<()> {
        if let Some(limit) = self.largest_allocation
            && bytes > limit
        {
            refuse!(
                "{name} takes {}, and one tensor on this device can hold at most {}. Keep it in 16 bits: use pure-bf16, \
                 or bf16 with frozen weights, as in LoRA.",
                format_bytes(bytes),
                format_bytes(limit)
            );
        }
        Ok(())
    }

    /// Puts a parameter's elements where they belong. Gives the tensor that the model reads, and their location.
    fn materialize(&self, request: &Request) -> Result<(Tensor, Location)> {
        let dtype = request.format.dtype();
        let device = self.execution_device(request.name);
        let has_sharded_rows = matches!(request.role, Role::TokenTable) && self.shards_tables();
        if device == Device::META {
            let is_here = self.stage.is_here(&self.parallel.mesh);
            let location = if is_here {
                Location::Resident
            } else {
                Location::OtherStage { device: self.parallel.device, has_sharded_rows }
            };
            return Ok((Tensor::empty(&request.stored_shape, dtype, device)?, location));
        }
        if let Some(offloaded) = self.offload(request, device)? {
            // An offloaded weight of the root unit is never swapped in, and may be larger than what is free.
            let shape = if self.unit.is_root() { &[0] } else { &request.stored_shape[..] };
            return Ok((placeholder(shape, dtype, device)?, Location::Offloaded(offloaded)));
        }
        if has_sharded_rows || request.tp_placement == TpPlacement::Rows {
            return self.load_own_rows(request);
        }
        // The rest of the root unit is in use throughout a pass, so it stays whole.
        if self.parallel.sharding.shards_parameters() && !self.unit.is_root() {
            let gather_dtype = match request.role {
                Role::Linear(LinearWeight { read_as: Some(narrower), .. }) if dtype == DType::F32 => narrower,
                _ => dtype,
            };
            let FlatShard { shard, unsharded } =
                shard_parameter(self.local_value(request)?, gather_dtype, &self.parallel)?;
            return Ok((unsharded, Location::Sharded(shard)));
        }
        Ok((self.local_value(request)?.to(device, dtype)?, Location::Resident))
    }

    /// Reads only this rank's rows of a table, since all of them may be larger than everything else that it holds.
    fn load_own_rows(&self, request: &Request) -> Result<(Tensor, Location)> {
        let &Request { name, shape, init, format, tp_placement, .. } = request;
        let mesh = &self.parallel.mesh;
        let full = match &self.source {
            Some(source) => source.lend(name, shape, false)?,
            None => self.initial_value(name, shape, init)?,
        };
        let slice = tp_placement.slice(shape, &mesh.tp).map_or(0..shape[0], |(_, rows)| rows);
        let rows = if self.shards_tables() {
            even_range(slice.len(), mesh.shard.rank(), mesh.shard.size())
        } else {
            0..slice.len()
        };
        let own = format.convert(&full.narrow(0, slice.start + rows.start, rows.len())?.copy()?)?;
        if !self.shards_tables() {
            return Ok((own.to(self.parallel.device, format.dtype())?, Location::Resident));
        }
        let location = Location::ShardedRows { rows, device: self.parallel.device };
        Ok((own.to(self.parallel.shard_device(), format.dtype())?, location))
    }

    fn place_of(&self, name: &str) -> Option<Place> {
        self.device_map.as_ref()?.place_of(name)
    }

    /// The device that a parameter is used on.
    fn execution_device(&self, name: &str) -> Device {
        let main = self.policy.device;
        match self.place_of(name) {
            Some(Place::Device(number)) if !self.unit.is_root() && main != Device::META => main.numbered(number),
            _ => main,
        }
    }

    /// Keeps a frozen parameter where the device map says, if that is not the device that it is used on.
    fn offload(&self, request: &Request, execution_device: Device) -> Result<Option<Offloaded>> {
        if self.trainable {
            return Ok(None);
        }
        let &Request { name, shape, format, .. } = request;
        let storage_device = match self.place_of(name) {
            None => execution_device,
            Some(Place::Device(number)) => self.policy.device.numbered(number),
            Some(Place::Cpu) => Device::CPU,
            Some(Place::Disk) => {
                let Some(source) = self.source.clone() else {
                    refuse!("{name} is in no file, so it cannot be left on disk");
                };
                return Ok(Some(Offloaded::OnDisk { source, shape: shape.to_vec(), format }));
            }
        };
        if storage_device == execution_device {
            return Ok(None);
        }
        Ok(Some(Offloaded::InMemory(self.local_value(request)?.to(storage_device, format.dtype())?)))
    }

    /// This tensor-parallel rank's part of the first value, on the host and in the parameter's format.
    fn local_value(&self, request: &Request) -> Result<Tensor> {
        let &Request { name, shape, init, format, tp_placement, .. } = request;
        if let Some(source) = &self.source
            && let StorageFormat::Quantized { kind, .. } = format
            && let Some(stored) = source.load_quantized(name, kind)?
        {
            // Its first two dimensions are rows and blocks of columns, so it splits as the matrix does.
            return tp_placement.local_value(stored, &self.parallel.mesh.tp);
        }
        let full = match &self.source {
            // A value that is to be quantised is only read, and needs no copy.
            Some(source) if matches!(format, StorageFormat::Quantized { .. }) => source.lend(name, shape, false)?,
            Some(source) => source.load(name, shape)?.detach()?,
            None => self.initial_value(name, shape, init)?,
        };
        if full.shape() != shape {
            refuse!("{name} was loaded with shape {:?}, but the model needs {shape:?}", full.shape());
        }
        format.convert(&tp_placement.local_value(full, &self.parallel.mesh.tp)?)
    }

    /// All of the first value of a parameter that was made here, on the host and in its format. `None` without weights.
    pub(crate) fn whole_value(&self, parameter: &Parameter, init: Init) -> Result<Option<Tensor>> {
        if self.policy.device == Device::META {
            return Ok(None);
        }
        let shape = parameter.shape();
        let format = parameter.format();
        let request = Request {
            name: parameter.name(),
            shape: &shape,
            init,
            role: Role::Other,
            format,
            tp_placement: TpPlacement::Replicate,
            stored_shape: format.stored_shape(&shape),
        };
        self.local_value(&request).map(Some)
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
