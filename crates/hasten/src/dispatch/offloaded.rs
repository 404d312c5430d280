//! A frozen weight that is brought to its device each time that it is used.

use std::rc::Rc;

use crate::model::form::Form;
use crate::{Device, Parameter, Result, Tensor, WeightSource};

pub(crate) enum Offloaded {
    /// In host memory, or for the root unit's also on another accelerator.
    Held(Tensor),
    Filed {
        source: Rc<dyn WeightSource>,
        shape: Vec<usize>,
        form: Form,
    },
}

impl Offloaded {
    /// As it is found, which may not yet be in its form.
    pub(crate) fn find(&self, name: &str, reads_ahead: bool) -> Result<Tensor> {
        match self {
            Self::Held(tensor) => Ok(tensor.clone()),
            Self::Filed { source, shape, .. } => source.lend(name, shape, reads_ahead),
        }
    }

    pub(crate) fn shaped(&self, found: Tensor) -> Result<Tensor> {
        if let Self::Filed { form, .. } = self { form.convert(&found) } else { Ok(found) }
    }
}

/// A weight on its way.
pub(crate) struct Arrival {
    parameter: Parameter,
    found: Tensor,
    /// On an accelerator, the memory that it will fill.
    room: Option<Tensor>,
}

impl Arrival {
    /// Begins to read it, if it is offloaded.
    pub(crate) fn start(parameter: Parameter) -> Result<Option<Self>> {
        let Some(offloaded) = parameter.offloaded() else { return Ok(None) };
        let (found, own) = (offloaded.find(parameter.name(), true)?, parameter.tensor());
        let room = (own.device() != Device::CPU)
            .then(|| Tensor::empty(&own.shape(), own.dtype(), own.device()))
            .transpose()?;
        room.iter().try_for_each(Tensor::expect_copy)?;
        Ok(Some(Self { parameter, found, room }))
    }

    /// An accelerator still has the unit before in its queue, and the copy runs beside that.
    pub(crate) fn finish(self) -> Result<()> {
        let Some(offloaded) = self.parameter.offloaded() else { return Ok(()) };
        let value = offloaded.shaped(self.found)?;
        self.room.iter().try_for_each(|room| room.copy_aside(&value))?;
        self.parameter.tensor().swap_memory(&self.room.unwrap_or(value))
    }
}
