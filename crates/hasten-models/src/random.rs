//! A model with random weights, from a config alone.

use std::rc::Rc;

use hasten::{Accelerator, Result};
use serde_json::Value;

use crate::architectures;
use crate::fields::Fields;
use crate::load::make_head;
use crate::lora::Adapter;
use crate::saved::SavedForm;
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
        let head = make_head(&builder, &outline, &*network, false, false)?;
        let saved_form = SavedForm { config: config.clone(), ..SavedForm::default() };
        let (outline, group) = (Rc::new(outline), accelerator.group().clone());
        Ok(Self { network, outline, head, token_rows: None, parameters: builder.parameters(), saved_form, group })
    }
}
