//! A second model that a run only reads, such as a teacher or a reward model.

use std::cell::OnceCell;

use hasten::{Accelerator, Result, bug};
use hasten_models::{Hub, LoadOptions, Model, ModelImpl, ModelSize, Pretrained, hub_error};

use crate::objectives::Setup;
use crate::remedies::refusal_at;

/// It is opened when a run is planned, and loaded once the processes have met. It is sharded as the trained model is.
pub(crate) struct FrozenModel {
    pub(crate) pretrained: Pretrained,
    pub(crate) size: ModelSize,
    options: LoadOptions,
    model: OnceCell<Model>,
}

impl FrozenModel {
    /// The model that `flag` has named. `--model-impl` and `--quantize` are for the trained model, and do not apply.
    pub(crate) fn open(setup: &Setup, flag: &str, name: &str) -> Result<Self> {
        Self::open_as(setup, name, None, LoadOptions::default()).map_err(|error| refusal_at(flag, error))
    }

    /// The trained model as the run begins, run and rounded in the same way.
    pub(crate) fn copy_of_start(setup: &Setup) -> Result<Self> {
        let mut options = LoadOptions::default();
        options.quantization = setup.load_options.quantization;
        let model_impl = setup.pretrained.implementation().model_impl();
        Self::open_as(setup, &setup.flags.implementation.revision.name_of(setup.model_name), Some(model_impl), options)
    }

    fn open_as(setup: &Setup, name: &str, model_impl: Option<ModelImpl>, mut options: LoadOptions) -> Result<Self> {
        let mut open_options = setup.flags.implementation.open_options();
        open_options.model_impl = model_impl;
        let pretrained = Pretrained::open_with(&Hub::from_env().map_err(hub_error)?, name, open_options)?;
        pretrained.check_degrees(setup.accelerator.settings().degrees())?;
        options.frozen = true;
        Ok(Self { size: pretrained.model_size(&options)?, pretrained, options, model: OnceCell::new() })
    }

    /// Its Hub id. A folder's path is not for a model card.
    pub(crate) fn public_name(&self) -> &str {
        if self.pretrained.base_folder().is_some() { "a local model" } else { self.pretrained.base_name() }
    }

    pub(crate) fn load(&self, accelerator: &Accelerator) -> Result<()> {
        let model = self.pretrained.load(accelerator, &self.options)?;
        self.model.get_or_init(|| model);
        Ok(())
    }

    pub(crate) fn model(&self) -> Result<&Model> {
        let Some(model) = self.model.get() else { bug!("a frozen model was run before it was loaded") };
        Ok(model)
    }
}
