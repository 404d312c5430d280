//! A model's place in a pipeline: the stage of each parameter, and the tensors at a stage's two ends.

use std::cell::RefCell;

use crate::Tensor;
use crate::distributed::Work;
use crate::distributed::mesh::Mesh;

/// The stages of a pipeline that have a parameter. See [`Builder::on_stage`](crate::Builder::on_stage).
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Each stage, as in a model that has not been cut.
    Every,
    /// This one.
    Only(usize),
    /// The two ends, as for an embedding table that is also the head. Their gradients are summed.
    FirstAndLast,
}

impl Stage {
    /// The stage whose copy is saved, and is counted in a norm.
    pub(crate) fn owner(self) -> usize {
        match self {
            Self::Only(stage) => stage,
            Self::Every | Self::FirstAndLast => 0,
        }
    }

    pub(crate) fn is_here(self, mesh: &Mesh) -> bool {
        match self {
            Self::Every => true,
            Self::Only(stage) => stage == mesh.stage(),
            Self::FirstAndLast => mesh.stage() == 0 || mesh.is_last_stage(),
        }
    }
}

/// Where one micro-batch's graph begins and ends on this stage.
#[derive(Default)]
pub(crate) struct Boundary {
    /// From the stage before, which gets their gradients.
    pub(crate) inputs: RefCell<Vec<Tensor>>,
    /// For the stage after, which gives their gradients.
    pub(crate) outputs: RefCell<Vec<Tensor>>,
}

/// The latest sends in each direction. A stage works on while they travel.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) activations: RefCell<Vec<Work>>,
    pub(crate) gradients: RefCell<Vec<Work>>,
}
