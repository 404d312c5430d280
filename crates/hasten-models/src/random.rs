//! A model with random weights, from a config alone.

use hasten::{Accelerator, Init, Result};
use serde_json::Value;

use crate::architectures::{self, HEAD};
use crate::fields::Fields;
use crate::lora::Adapter;
use crate::model::SavedForm;
use crate::scope::Scope;
use crate::{LoadOptions, Model};

impl Model {
    /// For checks that must need no files. Its head is never tied, and it has no tokenizer to save.
    #[doc(hidden)]
    pub fn random(accelerator: &Accelerator, config: &Value, options: &LoadOptions) -> Result<Self> {
        let fields = Fields::new("the config".to_owned(), config.as_object().cloned().unwrap_or_default());
        let architecture = architectures::from_config(&fields)?;
        let outline = architecture.outline();
        outline.splitting.check(accelerator.settings().tensor_parallel)?;
        let adapter = options.lora.clone().map(|shape| Adapter { shape, weights: None });
        let builder = accelerator.builder().trainable(adapter.is_none());
        let network = architecture.build(&Scope::root(builder.clone(), &outline, adapter), options.dropout)?;
        let init = Init::Uniform((outline.width as f64).sqrt().recip());
        let head = builder.parameter(HEAD, &[outline.vocabulary, outline.width], init)?;
        let saved_form = SavedForm::Full { config: config.clone(), generation: None };
        Ok(Self {
            network,
            head,
            parameters: builder.parameters(),
            tokenizer: None,
            saved_form,
            group: accelerator.group().clone(),
        })
    }
}
