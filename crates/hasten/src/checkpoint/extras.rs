//! What a program adds to its run's checkpoints.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::{Dataset, Device, Error, Result, Run, Tensor, refuse};

#[derive(Default)]
pub(crate) struct Extras {
    pub(super) identity: BTreeMap<String, String>,
    settings: BTreeMap<String, String>,
    pub(super) notes: BTreeMap<String, String>,
    pub(super) states: BTreeMap<String, Box<dyn State>>,
}

pub(super) trait State {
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

impl<T: Serialize + DeserializeOwned> State for Rc<RefCell<T>> {
    fn store(&self) -> Result<Tensor> {
        pack(&*self.try_borrow().or_else(|_| refuse!("a registered state is borrowed"))?)
    }

    fn load(&self, stored: &Tensor) -> Result<()> {
        *self.try_borrow_mut().or_else(|_| refuse!("it is borrowed"))? = unpack(stored)?;
        Ok(())
    }
}

impl State for Tensor {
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
        self.extras.identity.insert(name.to_owned(), value.to_string());
    }

    /// States something that a resumed run may change, with a notice.
    pub fn state_setting(&mut self, name: &str, value: impl Display) {
        self.extras.settings.insert(name.to_owned(), value.to_string());
    }

    /// Leaves a note in each checkpoint, for [`Checkpoint::note`](crate::Checkpoint::note).
    pub fn annotate(&mut self, name: &str, value: impl Display) {
        self.extras.notes.insert(name.to_owned(), value.to_string());
    }

    /// Saves a value of the program's with each checkpoint, and gives it back at a resume.
    ///
    /// Each process has its own. On another number of processes, all get rank 0's.
    pub fn register_state<T: Serialize + DeserializeOwned + 'static>(&mut self, name: &str, state: &Rc<RefCell<T>>) {
        self.extras.states.insert(name.to_owned(), Box::new(Rc::clone(state)));
    }

    /// As [`Self::register_state`], for a tensor that the program changes in place.
    pub fn register_tensor(&mut self, name: &str, tensor: &Tensor) {
        self.extras.states.insert(name.to_owned(), Box::new(tensor.clone()));
    }

    /// All that a checkpoint would say of how this run trains, by name.
    #[doc(hidden)]
    pub fn description(&self) -> BTreeMap<String, String> {
        let mut digest = Sha256::new();
        for slot in &self.updater.slots {
            digest.update(format!("{} {:?}\n", slot.parameter.name(), slot.parameter.shape()));
        }
        let mut description = self.identity();
        description.extend(self.settings());
        description.insert("set of trained parameters".to_owned(), format!("{:.16x}", digest.finalize()));
        description
    }

    /// What must not change between a save and a resume.
    pub(super) fn identity(&self) -> BTreeMap<String, String> {
        let own = [
            ("seed", self.accelerator.settings().seed.to_string()),
            ("number of examples", self.loader.dataset.count().to_string()),
            ("batch size", self.loader.batch_size.to_string()),
            ("shuffling", self.loader.shuffle.to_string()),
            ("optimizer", self.updater.optimizer.names().0.to_owned()),
        ];
        self.extras.identity.clone().into_iter().chain(own.map(|(name, value)| (name.to_owned(), value))).collect()
    }

    /// What may change, with a notice.
    pub(super) fn settings(&self) -> BTreeMap<String, String> {
        let settings = [
            ("number of steps", self.total_steps.to_string()),
            ("update rule", self.updater.optimizer.describe()),
            ("schedule", self.schedule.to_string()),
            ("largest gradient norm", self.max_grad_norm.map_or_else(|| "none".to_owned(), |norm| norm.to_string())),
            ("precision", self.accelerator.precision().to_string()),
            ("gradient compression", self.layout().compression.to_string()),
            (
                "interval of Local SGD",
                self.layout().local_steps.map_or_else(|| "none".to_owned(), |steps| steps.to_string()),
            ),
        ];
        self.extras.settings.clone().into_iter().chain(settings.map(|(name, value)| (name.to_owned(), value))).collect()
    }
}
