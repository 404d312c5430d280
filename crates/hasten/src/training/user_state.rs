//! What a program adds to its run's checkpoints.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Dataset, Device, Error, Result, Run, Tensor, bug, refuse};

#[derive(Default)]
pub(super) struct UserState {
    pub(super) identity: BTreeMap<String, String>,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) notes: BTreeMap<String, String>,
    /// Those of the checkpoint that the run has resumed.
    pub(super) resumed_notes: BTreeMap<String, String>,
    pub(super) states: BTreeMap<String, Box<dyn Stateful>>,
}

pub(super) trait Stateful {
    fn store(&self) -> Result<Tensor>;
    fn load(&self, stored: &Tensor) -> Result<()>;
}

/// Any value, as MessagePack's bytes. JSON would lose infinities, and a best loss often starts as one.
pub(super) fn pack(value: &impl Serialize) -> Result<Tensor> {
    let bytes = rmp_serde::to_vec_named(value).map_err(|error| Error::Other(error.into()))?;
    Tensor::from_slice(&bytes, &[bytes.len()], Device::CPU)
}

pub(super) fn unpack<T: DeserializeOwned>(stored: &Tensor) -> Result<T> {
    rmp_serde::from_slice(&stored.to_vec::<u8>()?).or_else(|error| refuse!("it was saved as another type ({error})"))
}

impl<T: Serialize + DeserializeOwned> Stateful for Rc<RefCell<T>> {
    fn store(&self) -> Result<Tensor> {
        pack(&*self.try_borrow().or_else(|_| bug!("a registered state is borrowed"))?)
    }

    fn load(&self, stored: &Tensor) -> Result<()> {
        *self.try_borrow_mut().or_else(|_| refuse!("it is borrowed"))? = unpack(stored)?;
        Ok(())
    }
}

impl Stateful for Tensor {
    fn store(&self) -> Result<Tensor> {
        self.detach()
    }

    fn load(&self, stored: &Tensor) -> Result<()> {
        if stored.shape() != self.shape() {
            refuse!("it was saved with shape {:?}, and now has {:?}", stored.shape(), self.shape());
        }
        self.detach()?.copy_(stored)
    }
}

impl<D: Dataset> Run<D> {
    /// States something that a resumed run must share with the saved one, such as a digest of the data.
    pub fn identify(&mut self, name: &str, value: impl Display) {
        self.user_state.identity.insert(name.to_owned(), value.to_string());
    }

    /// States something that a resumed run may change, with a notice.
    pub fn state_setting(&mut self, name: &str, value: impl Display) {
        self.user_state.settings.insert(name.to_owned(), value.to_string());
    }

    /// Leaves a note in each checkpoint, for [`Checkpoint::note`](crate::Checkpoint::note).
    pub fn annotate(&mut self, name: &str, value: impl Display) {
        self.user_state.notes.insert(name.to_owned(), value.to_string());
    }

    /// A note of the checkpoint that the run has resumed.
    pub fn resumed_note(&self, name: &str) -> Option<&str> {
        self.user_state.resumed_notes.get(name).map(String::as_str)
    }

    /// Saves a value of the program's with each checkpoint, and gives it back at a resume.
    ///
    /// Each process has its own. On another number of processes, all get rank 0's.
    pub fn register_state<T: Serialize + DeserializeOwned + 'static>(&mut self, name: &str, state: &Rc<RefCell<T>>) {
        self.user_state.states.insert(name.to_owned(), Box::new(Rc::clone(state)));
    }

    /// As [`Self::register_state`], for a tensor that the program changes in place.
    pub fn register_tensor(&mut self, name: &str, tensor: &Tensor) {
        self.user_state.states.insert(name.to_owned(), Box::new(tensor.clone()));
    }
}
