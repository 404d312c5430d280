//! A model of which only the config is read.

use std::collections::HashMap;
use std::rc::Rc;

use hasten::dispatch::{Budgets, Plan, Room, Strategy};
use hasten::{Accelerator, Builder, DType, Parameters, Result, Tensor, WeightSource, refuse};

use crate::architectures::{self, Architecture, Outline};
use crate::fields::Fields;
use crate::load::make_head;
use crate::lora::Adapter;
use crate::pretrained::locate;
use crate::scope::{LabelLayers, Scope};
use crate::{Footprint, Hub, Labels, LoadOptions, Pretrained};

/// An architecture with its sizes. It needs no weights and no tokenizer.
pub struct Blueprint {
    config: Fields,
    architecture: Rc<dyn Architecture>,
    outline: Rc<Outline>,
}

/// Weights of which only the type is known.
struct Stated(DType);

impl WeightSource for Stated {
    fn load(&self, name: &str, _: &[usize]) -> Result<Tensor> {
        refuse!("a blueprint has no {name} to load")
    }

    fn stored_type(&self, _: &str, _: &[usize]) -> Result<Option<DType>> {
        Ok(Some(self.0))
    }
}

impl Pretrained {
    /// What its config alone says.
    pub fn blueprint(&self) -> Blueprint {
        Blueprint {
            config: self.config.clone(),
            architecture: Rc::clone(&self.architecture),
            outline: Rc::clone(&self.outline),
        }
    }
}

impl Blueprint {
    /// Opens a Hub id or a folder. An adapter stands for the model that it was trained on.
    pub fn open(hub: &Hub, name: &str) -> Result<Self> {
        let (_, _, config) = locate(hub, name)?;
        let architecture = architectures::from_config(&config)?;
        Ok(Self { outline: Rc::new(architecture.outline()), architecture, config })
    }

    /// Checks the options against the model, and sizes it.
    pub fn footprint(&self, options: &LoadOptions) -> Result<Footprint> {
        options.lora.iter().try_for_each(|lora| lora.check(&self.outline))?;
        Ok(Footprint::of(&self.outline, &self.config, options.lora.as_ref(), options))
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
        let stated = Stated(if self.footprint(options)?.is_stored_in_halves { DType::BF16 } else { DType::F32 });
        let parameters = self.build(&accelerator.builder().with_source(Some(Rc::new(stated))), options)?;
        accelerator.place(&parameters, &self.outline.ties(self.outline.may_tie_head), budgets, room, strategy)
    }

    fn build(&self, builder: &Builder, options: &LoadOptions) -> Result<Parameters> {
        let Self { config, architecture, outline } = self;
        self.footprint(options)?;
        let builder = builder.without_weights().compact(options.quantization);
        let builder = builder.trainable(options.lora.is_none() && !options.frozen);
        let outputs = options.labels.clone().or(Labels::of_config(config)?).map_or(2, |labels| labels.outputs());
        let label_layers = LabelLayers { outputs, are_trained: !options.frozen, sources: HashMap::new() };
        let adapter = options.lora.clone().map(|shape| Adapter { shape, weights: None });
        let network = architecture
            .build(&Scope::root(builder.clone(), outline, adapter).with_label_layers(Some(label_layers)), None)?;
        make_head(&builder, outline, &*network, outline.may_tie_head, false)?;
        Ok(builder.parameters())
    }
}
