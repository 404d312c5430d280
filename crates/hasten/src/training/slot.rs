//! The part of a trained parameter that this process updates, and bringing the update to all who use it.

use std::cell::Cell;
use std::ops::Range;

use crate::parallel::layout::Layout;
use crate::parallel::messages::{Assembly, Gathering};
use crate::parallel::split::Role;
use crate::{Parameter, Result, Sharding, Tensor};

pub(crate) struct Slot {
    pub(crate) parameter: Parameter,
    /// Which of the parameter's elements it has.
    pub(crate) range: Range<usize>,
    /// Those elements, where the model reads them.
    home: Tensor,
    /// What the rule updates: the same tensor, or with offload a copy on the host.
    pub(crate) value: Tensor,
    /// What the rule remembers about each element.
    pub(crate) state: Vec<Tensor>,
    /// A parameter counts only the steps in which it had a gradient.
    pub(crate) updates: Cell<usize>,
    /// Whether the optimizer's weight decay applies to it.
    pub(crate) decays: Cell<bool>,
}

impl Slot {
    pub(crate) fn new(parameter: Parameter, layout: &Layout, state_copies: usize) -> Result<Self> {
        let range = layout.updated_range(parameter.tensor().numel());
        let home = match parameter.shard() {
            Some(shard) => shard.clone(),
            None if layout.sharding == Sharding::None => parameter.tensor().detach()?,
            None => parameter.tensor().detach()?.flatten(0, -1)?.narrow(0, range.start, range.len())?,
        };
        let value = home.to(layout.optimizer_device(), home.dtype())?;
        let state = (0..state_copies).map(|_| value.zeros_like()).collect::<Result<_>>()?;
        Ok(Self { parameter, range, home, value, state, updates: Cell::new(0), decays: Cell::new(true) })
    }

    /// Of a tensor like `value`, the elements for which this process alone answers, if any.
    pub(crate) fn own_part(&self, tensor: &Tensor, layout: &Layout) -> Result<Option<Tensor>> {
        if layout.mesh.tensor.rank() > 0 && !matches!(self.parameter.role(), Role::Cut(_)) {
            return Ok(None);
        }
        let own = layout.own_range(self.parameter.tensor().numel());
        if own == self.range {
            return Ok(Some(tensor.clone()));
        }
        tensor.flatten(0, -1)?.narrow(0, own.start - self.range.start, own.len()).map(Some)
    }

    /// Takes what the program has written into the model.
    pub(crate) fn read_home(&self) -> Result<()> {
        if self.home.device() == self.value.device() { Ok(()) } else { self.value.copy_(&self.home) }
    }

    pub(crate) fn bring_home(&self) -> Result<()> {
        if self.home.device() == self.value.device() { Ok(()) } else { self.home.copy_(&self.value) }
    }
}

/// Gives the model the slots' values: from the host to the device, and from each process to the others.
pub(crate) fn publish(slots: &[Slot], layout: &Layout) -> Result<()> {
    slots.iter().try_for_each(Slot::bring_home)?;
    if layout.sharding == Sharding::None || layout.mesh.data.size() == 1 {
        return Ok(());
    }
    let assembly = |slot: &Slot| {
        Ok(Assembly {
            parameter: slot.parameter.clone(),
            own: slot.home.clone(),
            whole: slot.parameter.tensor().detach()?,
        })
    };
    let assemblies =
        slots.iter().filter(|slot| slot.parameter.shard().is_none()).map(assembly).collect::<Result<_>>()?;
    Gathering::start(&layout.mesh.data, assemblies)?.finish().map(drop)
}

/// Local SGD's one collective.
pub(crate) fn average(slots: &[Slot], layout: &Layout) -> Result<()> {
    let replicas = &layout.mesh.data;
    for slot in slots {
        let wide = slot.value.to_dtype(crate::DType::F32)?;
        let sum = replicas.start_sum(&wide, format_args!("the weights of {}", slot.parameter.name()))?.wait()?;
        slot.value.copy_(&sum.scale((replicas.size() as f64).recip())?)?;
    }
    Ok(())
}
