//! A model's parameters: making them alike on every process, and sharding them. `gradients.rs` holds its backward pass.

use std::ops::Range;

use super::Process;
use super::gradients::Gradients;
use crate::model::form::Form;
use crate::model::parameter::Placement;
use crate::parallel::layout::Layout;
use crate::parallel::residence::{Residence, hollow};
use crate::parallel::split::Role;
use crate::training::slot::{Slot, average, publish};
use crate::{DType, Device, Group, Offload, Parameter, Result, Sharding, Tensor, Unit, refuse};

/// One of the program's own tensors.
pub struct HostedParameter {
    /// Its name in the model.
    pub name: String,
    /// The tensor itself.
    pub tensor: Tensor,
    /// With full sharding, the number of the only block that uses it. It may then be on any device.
    pub block: Option<usize>,
}

/// A model that the program runs. Parameters and blocks go by their positions.
pub struct HostedModel {
    pub(super) layout: Layout,
    /// What the forward pass reads.
    pub(super) parameters: Vec<Parameter>,
    /// For each parameter, what gets its finished gradient and is updated. Without sharding it is the parameter.
    pub(super) holders: Vec<Tensor>,
    /// With sharding, one for each trained parameter.
    slots: Vec<Slot>,
    /// The root, and then the blocks.
    pub(super) units: Vec<Unit>,
    pub(super) residence: Residence,
    pub(super) gradients: Gradients,
}

impl HostedModel {
    /// Gives every process rank 0's values. The program must then make each block's tensors hold their [`Self::shard`].
    pub fn new(process: &Process, given: &[HostedParameter], blocks: usize) -> Result<Self> {
        let layout = process.layout().clone();
        let strays = given.iter().filter(|_| layout.reduces() || layout.sharding != Sharding::None);
        let stray = strays.filter(|it| it.block.is_none()).find(|it| it.tensor.device() != layout.device);
        layout.mesh.world.agree("preparing a model", stray.map_or(Ok(()), |stray| misplaced(stray, layout.device)))?;
        check_alike(&layout.mesh.world, given)?;

        let mut units = vec![Unit::new(String::new(), None)];
        (0..blocks).for_each(|block| units.push(Unit::new(block.to_string(), units.last())));
        let (mut parameters, mut holders, mut slots) = (Vec::new(), Vec::new(), Vec::new());
        for each in given {
            let parameter = place(&layout, each)?;
            at(&units, each.block.map_or(0, |block| block + 1))?.add(parameter.clone());
            let has_slot = layout.sharding != Sharding::None && parameter.is_trainable();
            let slot = has_slot.then(|| Slot::new(parameter.clone(), &layout, 0)).transpose()?;
            holders.push(slot.as_ref().filter(|_| each.block.is_none()).map_or(&each.tensor, |it| &it.value).clone());
            slots.extend(slot);
            parameters.push(parameter);
        }
        let residence = Residence::new(layout.mesh.data.clone());
        let gradients = Gradients::new(&layout, &parameters, &units)?;
        Ok(Self { layout, parameters, holders, slots, units, residence, gradients })
    }

    /// What the forward pass must read for a parameter. A block's has memory only while the block runs.
    pub fn whole(&self, parameter: usize) -> Result<Tensor> {
        Ok(at(&self.parameters, parameter)?.tensor())
    }

    /// Between runs, gives a block's [whole](Self::whole) tensor memory of no particular content, or takes that back.
    pub fn lend_memory(&self, parameter: usize, lends: bool) -> Result<()> {
        let parameter = at(&self.parameters, parameter)?;
        match (parameter.tensor(), parameter.shard()) {
            (_, None) => Ok(()),
            (whole, _) if lends => whole.swap_memory(&Tensor::empty(&whole.shape(), whole.dtype(), whole.device())?),
            (whole, _) => hollow(&whole),
        }
    }

    /// The flat stretch of a parameter that this process updates or keeps, if it is sharded, and which elements it has.
    pub fn shard(&self, parameter: usize) -> Result<Option<(Tensor, Range<usize>)>> {
        let parameter = at(&self.parameters, parameter)?;
        let slot = self.slots.iter().find(|slot| slot.parameter.name() == parameter.name());
        let shard = slot.map(|slot| &slot.value).or(parameter.shard());
        Ok(shard.map(|shard| (shard.clone(), self.layout.own_range(parameter.tensor().numel()))))
    }

    /// A parameter's whole value. Every process must ask for it.
    pub fn gather(&self, parameter: usize) -> Result<Tensor> {
        at(&self.parameters, parameter)?.gather()
    }

    /// Makes a block whole, and sends for the one that will probably run after it.
    pub fn enter(&self, block: usize, next: Option<usize>) -> Result<()> {
        self.residence.enter(self.block(block)?, next.and_then(|next| self.block(next).ok()).cloned())
    }

    /// Frees a block's weights, unless another of its runs is under way.
    pub fn leave(&self, block: usize) -> Result<()> {
        self.residence.leave(self.block(block)?)
    }

    /// Gives the model what an optimizer has written into the shards.
    pub fn publish(&mut self) -> Result<()> {
        self.gradients.forget_weights();
        self.residence.clear()?;
        publish(&self.slots, &self.layout)
    }

    /// Takes up values that the program has written into the whole parameters and the blocks' shards.
    pub fn reread(&self) -> Result<()> {
        self.residence.clear()?;
        self.slots
            .iter()
            .try_for_each(|it| if it.parameter.shard().is_some() { it.bring_home() } else { it.read_home() })
    }

    /// Gives each trained parameter its mean over the processes, for Local SGD.
    pub fn average(&self) -> Result<()> {
        let trained = self.parameters.iter().filter(|each| each.is_trainable());
        average(
            &trained.map(|each| Slot::new(each.clone(), &self.layout, 0)).collect::<Result<Vec<_>>>()?,
            &self.layout,
        )
    }

    /// Gives the tensors rank 0's values. They travel as bytes, so that all of a device's share one message.
    pub fn follow_main(&self, tensors: &[Tensor]) -> Result<()> {
        let (group, mut left) = (&self.layout.mesh.data, tensors.to_vec());
        left.retain(|tensor| tensor.numel() > 0 && group.size() > 1);
        while let Some(device) = left.first().map(Tensor::device) {
            let alike: Vec<_> = left.extract_if(.., |it| it.device() == device).collect();
            let bytes = alike.iter().map(|it| it.flatten(0, -1)?.contiguous()?.reinterpret(DType::U8));
            let bytes = bytes.collect::<Result<Vec<_>>>()?;
            let joined = Tensor::cat(&bytes, 0)?;
            group.follow_main(&joined, "the model's buffers")?;
            if !group.is_main() {
                let parts = joined.split(&bytes.iter().map(Tensor::numel).collect::<Vec<_>>(), 0)?;
                // A copy is aligned for its type.
                let typed = |own: &Tensor, part: &Tensor| part.copy()?.reinterpret(own.dtype())?.reshape(&own.shape());
                alike.iter().zip(&parts).try_for_each(|(own, part)| own.copy_(&typed(own, part)?))?;
            }
        }
        Ok(())
    }

    pub(super) fn block(&self, block: usize) -> Result<&Unit> {
        at(&self.units[1..], block)
    }
}

fn at<T>(items: &[T], position: usize) -> Result<&T> {
    items.get(position).map_or_else(|| refuse!("the model has no part number {position}"), Ok)
}

fn misplaced(stray: &HostedParameter, device: Device) -> Result<()> {
    let (name, place) = (&stray.name, stray.tensor.device());
    refuse!(
        "{name} is on {place:?}, and this process trains on {device:?}. Move the model there, or let prepare place it."
    )
}

fn check_alike(world: &Group, given: &[HostedParameter]) -> Result<()> {
    let describe = |HostedParameter { name, tensor, .. }: &HostedParameter| {
        let state = if tensor.requires_grad() { "trained" } else { "frozen" };
        format!("{name} ({:?} {:?}, {state})", tensor.dtype(), tensor.shape())
    };
    let own: Vec<String> = given.iter().map(describe).collect();
    let main = world.broadcast_value(&own, 0)?;
    let name =
        |outline: &[String], at: usize| outline.get(at).map_or("no further parameter", String::as_str).to_owned();
    let unlike = (0..own.len().max(main.len())).find(|at| own.get(*at) != main.get(*at));
    let refusal =
        |at| refuse!("the model has {}, where rank 0's has {}. Give all one model.", name(&own, at), name(&main, at));
    world.agree("preparing a model", unlike.map_or(Ok(()), refusal))
}

fn place(layout: &Layout, HostedParameter { name, tensor, block }: &HostedParameter) -> Result<Parameter> {
    let (group, dtype) = (&layout.mesh.data, tensor.dtype());
    if block.is_none() {
        if group.size() > 1 && tensor.numel() > 0 {
            tensor.detach()?.copy_(&group.broadcast(tensor, 0)?)?;
        }
        return Ok(unsharded(layout, name, tensor));
    }
    let whole = group.broadcast(&tensor.detach()?.to(layout.device, dtype)?, 0)?;
    let range = layout.own_range(whole.numel());
    let shard = whole.flatten(0, -1)?.narrow(0, range.start, range.len())?.copy()?;
    let shard = shard.to(if layout.offload == Offload::All { Device::CPU } else { layout.device }, dtype)?;
    hollow(&whole)?;
    whole.set_requires_grad(tensor.requires_grad())?;
    Ok(Parameter::new(name.clone(), whole, placement(layout, tensor, Some(shard))))
}

pub(super) fn unsharded(layout: &Layout, name: &str, tensor: &Tensor) -> Parameter {
    Parameter::new(name.to_owned(), tensor.clone(), placement(layout, tensor, None))
}

fn placement(layout: &Layout, tensor: &Tensor, shard: Option<Tensor>) -> Placement {
    let (mesh, role, form) = (layout.mesh.clone(), Role::of(None, 0), Form::Floats(tensor.dtype()));
    Placement { mesh, role, is_root: shard.is_none(), shard, offloaded: None, form, shape: tensor.shape() }
}
