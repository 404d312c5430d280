//! A model of which only the config is read.

use std::collections::HashMap;
use std::rc::Rc;

use hasten::dispatch::{Budgets, Plan, Room, Strategy};
use hasten::{Accelerator, Builder, DType, Parameters, Result, Tensor, WeightSource, bug};

use crate::architectures::{Architecture, ModelSpec};
use crate::implementation;
use crate::json_config::JsonConfig;
use crate::layer_builder::{ClassifierInit, LayerBuilder};
use crate::lm_head::LmHead;
use crate::load::trainable_beside;
use crate::lora::AdapterInit;
use crate::pretrained::ModelLocation;
use crate::{Hub, Labels, LoadOptions, Lora, ModelSize, OpenOptions, Pretrained};

/// An architecture with its sizes. It needs no weights and no tokenizer.
pub struct Blueprint {
    config: JsonConfig,
    architecture: Rc<dyn Architecture>,
    spec: Rc<ModelSpec>,
}

/// Weights of which only the type is known.
struct StatedDType(DType);

impl WeightSource for StatedDType {
    fn load(&self, name: &str, _: &[usize]) -> Result<Tensor> {
        bug!("a blueprint has no {name} to load")
    }

    fn stored_type(&self, _: &str, _: &[usize]) -> Result<Option<DType>> {
        Ok(Some(self.0))
    }
}

impl Pretrained {
    /// What the model's config alone says.
    pub fn blueprint(&self) -> Blueprint {
        Blueprint {
            config: self.config.clone(),
            architecture: Rc::clone(&self.architecture),
            spec: Rc::clone(&self.spec),
        }
    }
}

impl Blueprint {
    /// Opens a Hub id or a folder. An adapter stands for the model that it was trained on.
    pub fn open(hub: &Hub, name: &str) -> Result<Self> {
        Self::open_with(hub, name, OpenOptions::NATIVE)
    }

    /// As [`Pretrained::open_with`].
    pub fn open_with(hub: &Hub, name: &str, options: OpenOptions) -> Result<Self> {
        let ModelLocation { base, config, .. } = ModelLocation::find(hub, name)?;
        let (architecture, _) = implementation::choose(&base, &config, options)?;
        Ok(Self { spec: Rc::new(ModelSpec::of(&*architecture)?), architecture, config })
    }

    /// Checks the options against the model, and sizes it.
    pub fn model_size(&self, options: &LoadOptions) -> Result<ModelSize> {
        Ok(ModelSize::of(&self.spec, &self.config, self.lora(options)?.as_ref(), options))
    }

    fn lora(&self, options: &LoadOptions) -> Result<Option<Lora>> {
        options.lora.as_ref().map(|lora| lora.resolved(&self.spec)).transpose()
    }

    /// The model's parameters on the meta device, in the accelerator's precision.
    pub fn parameters(&self, accelerator: &Accelerator, options: &LoadOptions) -> Result<Parameters> {
        self.build(&accelerator.builder(), options)
    }

    /// Foresees [`Pretrained::place`], trusting the config for the files' type and for whether the head is tied.
    pub fn place(
        &self,
        accelerator: &Accelerator,
        options: &LoadOptions,
        budgets: &Budgets,
        room: Room,
        strategy: &Strategy,
    ) -> Result<Plan> {
        let dtype = if self.model_size(options)?.is_stored_in_16_bits { DType::BF16 } else { DType::F32 };
        let parameters = self.build(&accelerator.builder().with_source(Some(Rc::new(StatedDType(dtype)))), options)?;
        let tied_weights = self.spec.tied_weights(self.spec.tie_word_embeddings);
        accelerator.place(&parameters, &tied_weights, budgets, room, strategy)
    }

    fn build(&self, builder: &Builder, options: &LoadOptions) -> Result<Parameters> {
        let Self { config, architecture, spec } = self;
        let lora = self.lora(options)?;
        let builder = builder.without_weights().compact(options.quantization);
        let builder = trainable_beside(&builder, lora.as_ref(), options);
        let labels = options.labels.clone().or(Labels::of_config(config)?);
        let num_labels = labels.map_or(2, |labels| labels.num_labels());
        let classifier = ClassifierInit { num_labels, is_trained: !options.frozen, weights: HashMap::new() };
        let adapter = lora.map(|config| AdapterInit { config, weights: None });
        let network =
            architecture.build(&LayerBuilder::root(builder.clone(), spec, adapter, Some(classifier)), None)?;
        LmHead::new(&builder, spec, &*network, spec.tie_word_embeddings, false)?;
        Ok(builder.parameters())
    }
}
