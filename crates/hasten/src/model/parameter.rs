//! A named weight, and where its elements are.

use std::cell::RefCell;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use super::offloaded::Offloaded;
use super::sharding::TpPlacement;
use super::stage::Stage;
use super::storage::StorageFormat;
use crate::distributed::mesh::Mesh;
use crate::distributed::shards::{GatherTarget, ShardAllGather, all_gather_rows};
use crate::weights::write::{Entry, write_tensors};
use crate::{DType, Device, Result, Tensor, refuse};

type GradHook = Rc<dyn Fn(&Tensor) -> Result<()>>;

/// A named weight. A clone is the same weight, which is how weights are tied.
#[derive(Clone)]
pub struct Parameter(Rc<ParameterData>);

struct ParameterData {
    name: String,
    /// What the model reads, and autograd gives a gradient. `None` from a builder that only records shapes.
    tensor: Option<Tensor>,
    spec: ParameterSpec,
    grad_hook: Rc<RefCell<Option<GradHook>>>,
}

/// How a parameter is stored, and how it lies over the ranks.
pub(crate) struct ParameterSpec {
    /// The full shape, before any split.
    pub(crate) shape: Vec<usize>,
    pub(crate) format: StorageFormat,
    pub(crate) mesh: Mesh,
    pub(crate) tp_placement: TpPlacement,
    pub(crate) stage: Stage,
    pub(crate) location: Location,
    pub(crate) is_in_root_unit: bool,
}

/// Where a parameter's elements are between its uses.
pub(crate) enum Location {
    /// In its own tensor.
    Resident,
    /// Divided among a shard group, with this flat shard here. Its tensor has memory only while its unit runs.
    Sharded(Tensor),
    /// Away from its device. Then too its tensor has memory only while its unit runs.
    Offloaded(Offloaded),
    /// A token table that is divided among a shard group. Its tensor has these rows of its tensor-parallel slice.
    ShardedRows { rows: Range<usize>, device: Device },
    /// On another stage of the pipeline. Its tensor here is on the meta device.
    OtherStage { device: Device, has_sharded_rows: bool },
}

impl std::fmt::Debug for Parameter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Parameter").field(&(self.name(), &self.0.tensor)).finish()
    }
}

impl Parameter {
    pub(crate) fn new(name: String, tensor: Option<Tensor>, spec: ParameterSpec) -> Self {
        Self(Rc::new(ParameterData { name, tensor, spec, grad_hook: Rc::default() }))
    }

    fn value(&self) -> &Tensor {
        self.0.tensor.as_ref().expect("a model that was built for its shapes is never run")
    }

    /// Its full dotted name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its value. Ask for it inside the unit that uses it, and do not keep it: the engine may move it between runs.
    pub fn tensor(&self) -> Tensor {
        self.value().clone()
    }

    /// As [`Self::tensor`], and it also fetches an offloaded parameter of the root unit.
    pub fn fetch(&self) -> Result<Tensor> {
        self.where_kept(true)?.to(self.value().device(), self.value().dtype())
    }

    /// As [`Self::fetch`], on whichever device holds it.
    pub fn where_kept(&self, reads_all: bool) -> Result<Tensor> {
        match self.offloaded() {
            Some(offloaded) if self.0.spec.is_in_root_unit => offloaded.read(self.name(), reads_all),
            _ => Ok(self.tensor()),
        }
    }

    /// The memory that it takes whole, as it is kept.
    pub fn bytes(&self) -> u64 {
        self.0.spec.format.bytes(&self.0.spec.shape)
    }

    /// Whether training changes it.
    pub fn is_trainable(&self) -> bool {
        self.value().requires_grad()
    }

    /// Its whole shape. With tensor parallelism, [`Self::tensor`] may be a part of that.
    pub fn shape(&self) -> Vec<usize> {
        self.0.spec.shape.clone()
    }

    /// Its whole value, however it is sharded or split. Every process must ask for it.
    pub fn gather(&self) -> Result<Tensor> {
        let ParameterData { name, spec, .. } = &*self.0;
        if let StorageFormat::Quantized { kind, .. } = spec.format {
            refuse!("{name} is quantised to {kind}, and cannot be saved. Load the model without that.");
        }
        let on_stage = self.gather_within_stage()?;
        if spec.stage == Stage::Every {
            return Ok(on_stage);
        }
        // The broadcast overwrites the tensors of all stages but the owner.
        let owner = spec.stage.owner();
        let buffer = if owner == spec.mesh.stage() || !self.is_on_this_stage() { on_stage } else { on_stage.copy()? };
        spec.mesh.pipeline.broadcast_async(&buffer, owner, name)?.wait()
    }

    /// Its whole value, on a stage that has it. Any other gets a tensor of no particular content.
    pub(crate) fn gather_within_stage(&self) -> Result<Tensor> {
        let ParameterData { name, spec, .. } = &*self.0;
        let tensor = self.value();
        let tp = &spec.mesh.tp;
        let local = match &spec.location {
            Location::OtherStage { device, .. } => return Tensor::empty(&spec.shape, self.dtype(), *device),
            Location::Offloaded(offloaded) => return offloaded.read(name, false)?.copy(),
            Location::Resident => tensor.detach()?,
            Location::Sharded(shard) => {
                let full = Tensor::empty(&tensor.shape(), shard.dtype(), tensor.device())?;
                let target = GatherTarget { name: name.clone(), shard: shard.clone(), full };
                ShardAllGather::start(&spec.mesh.shard, vec![target])?.wait()?.remove(0)
            }
            Location::ShardedRows { device, .. } => {
                let own = tensor.detach()?.to(*device, tensor.dtype())?;
                all_gather_rows(&spec.mesh.shard, &own, self.local_shape()[0], name)?
            }
        };
        match spec.tp_placement {
            TpPlacement::Replicate | TpPlacement::Partial => Ok(local),
            TpPlacement::Rows => all_gather_rows(tp, &local, spec.shape[0], name),
            TpPlacement::Shard(dim) => {
                let stacked = tp.all_gather_async(&local, name)?.wait()?;
                Tensor::cat(&stacked.split(&vec![local.shape()[0]; tp.size()], 0)?, dim as i64)
            }
        }
    }

    /// Calls `hook`, in place of any earlier one, each time that a backward pass has added to the gradient.
    pub(crate) fn set_post_accumulate_grad_hook(&self, hook: impl Fn(&Tensor) -> Result<()> + 'static) -> Result<()> {
        // A tensor takes one hook for life, and a parameter may be in one run after another.
        if self.0.grad_hook.borrow().is_none() {
            let current = Rc::clone(&self.0.grad_hook);
            self.value().on_grad_ready(move |grad| match &*current.borrow() {
                Some(hook) => hook(grad),
                None => Ok(()),
            })?;
        }
        self.0.grad_hook.replace(Some(Rc::new(hook)));
        Ok(())
    }

    /// The type that it is kept in. A sharded one may be all-gathered in a narrower one.
    pub(crate) fn dtype(&self) -> DType {
        self.shard().unwrap_or(self.value()).dtype()
    }

    pub(crate) fn format(&self) -> StorageFormat {
        self.0.spec.format
    }

    pub(crate) fn tp_placement(&self) -> TpPlacement {
        self.0.spec.tp_placement
    }

    pub(crate) fn mesh(&self) -> &Mesh {
        &self.0.spec.mesh
    }

    pub(crate) fn stage(&self) -> Stage {
        self.0.spec.stage
    }

    /// The shape of this tensor-parallel rank's part, before any sharding.
    pub(crate) fn local_shape(&self) -> Vec<usize> {
        self.tp_placement().local_shape(&self.0.spec.shape, &self.mesh().tp)
    }

    /// Whether its tensor stays as it is while units run.
    #[doc(hidden)]
    pub fn is_resident(&self) -> bool {
        !matches!(self.0.spec.location, Location::Sharded(_) | Location::Offloaded(_))
    }

    pub(crate) fn is_on_this_stage(&self) -> bool {
        !matches!(self.0.spec.location, Location::OtherStage { .. })
    }

    pub(crate) fn has_sharded_rows(&self) -> bool {
        self.sharded_elements().is_some()
    }

    /// As [`Self::has_sharded_rows`], as the stage that has it would answer.
    pub(crate) fn is_sharded_by_rows_on_its_stage(&self) -> bool {
        matches!(
            self.0.spec.location,
            Location::ShardedRows { .. } | Location::OtherStage { has_sharded_rows: true, .. }
        )
    }

    /// For a table with sharded rows, which elements of the flat tensor-parallel slice its tensor has.
    pub(crate) fn sharded_elements(&self) -> Option<Range<usize>> {
        let Location::ShardedRows { rows, .. } = &self.0.spec.location else { return None };
        let row_length = self.0.spec.shape[1];
        Some(rows.start * row_length..rows.end * row_length)
    }

    pub(crate) fn shard(&self) -> Option<&Tensor> {
        match &self.0.spec.location {
            Location::Sharded(shard) => Some(shard),
            _ => None,
        }
    }

    pub(crate) fn offloaded(&self) -> Option<&Offloaded> {
        match &self.0.spec.location {
            Location::Offloaded(offloaded) => Some(offloaded),
            _ => None,
        }
    }
}

/// Writes whole parameters to a safetensors file, under the names given.
///
/// Rank 0 writes. Every process must call it if they are sharded or split, and none holds more than one at a time.
pub fn save_parameters(
    file: impl AsRef<Path>,
    parameters: impl IntoIterator<Item = (String, Parameter)>,
) -> Result<()> {
    write_parameters(parameters, |entries, tensors| write_tensors(file.as_ref(), entries, tensors))
}

/// As [`save_parameters`], with `write` to take the entries and their tensors on rank 0.
pub fn write_parameters(
    parameters: impl IntoIterator<Item = (String, Parameter)>,
    write: impl FnOnce(&[Entry], &mut dyn Iterator<Item = Result<Tensor>>) -> Result<()>,
) -> Result<()> {
    let mut named: Vec<_> = parameters.into_iter().collect();
    named.sort_by(|first, second| first.0.cmp(&second.0));
    let entries: Vec<_> = named
        .iter()
        .map(|(name, each)| Entry { name: name.clone(), dtype: each.dtype(), shape: each.shape() })
        .collect();
    let mut full_values = named.iter().map(|(_, parameter)| parameter.gather());
    let is_main = named.first().is_none_or(|(_, parameter)| parameter.0.spec.mesh.world.is_main());
    let written = if is_main { write(&entries, &mut full_values) } else { Ok(()) };
    // Every rank makes all the all-gathers, also rank 0 after a write has failed.
    for full_value in full_values {
        full_value?;
    }
    written
}
