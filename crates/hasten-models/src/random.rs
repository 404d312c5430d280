//! A model with random weights, from a config alone.

use std::rc::Rc;

use hasten::{Accelerator, Result};
use serde_json::Value;

use crate::architectures::{self, ModelSpec};
use crate::json_config::JsonConfig;
use crate::layer_builder::LayerBuilder;
use crate::lm_head::LmHead;
use crate::load::trainable_beside;
use crate::lora::AdapterInit;
use crate::saved::MetadataFiles;
use crate::trainable_model::Native;
use crate::{LoadOptions, Model};

impl Model {
    /// For checks that must need no files. The head is never tied, nothing is rounded in training, and there is no tokenizer to save.
    #[doc(hidden)]
    pub fn random(accelerator: &Accelerator, config: &Value, options: &LoadOptions) -> Result<Self> {
        let keys = config.as_object().cloned().unwrap_or_default();
        let architecture = architectures::from_config(&JsonConfig::new("the config".to_owned(), keys))?;
        let spec = ModelSpec::of(&*architecture)?;
        spec.check_degrees(accelerator.settings().degrees())?;
        let lora = options.lora.as_ref().map(|lora| lora.resolved(&spec)).transpose()?;
        let builder = accelerator.builder().compact(options.quantization);
        let builder = trainable_beside(&builder, lora.as_ref(), options);
        let adapter = lora.map(|config| AdapterInit { config, weights: None });
        let root = LayerBuilder::root(builder.clone(), &spec, adapter, None).staged(&spec, false)?;
        let network = architecture.build(&root, options.dropout)?;
        let lm_head = LmHead::new(&builder, &spec, &*network, false, false)?;
        Ok(Self {
            network,
            runner: Box::new(Native),
            spec: Rc::new(spec),
            lm_head,
            trainable_tokens: None,
            fake_quantizer: None,
            frozen_source: None,
            parameters: builder.parameters(),
            may_drop_out: options.dropout != Some(0.0),
            metadata: MetadataFiles { config: config.clone(), ..MetadataFiles::default() },
            published: None,
            group: accelerator.group().clone(),
        })
    }
}
