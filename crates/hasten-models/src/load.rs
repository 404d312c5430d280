//! From a model's files to its weights on a device.

use std::collections::HashMap;
use std::rc::Rc;

use hasten::dispatch::{Budgets, Plan, Room, Strategy};
use hasten::{Accelerator, Builder, DType, Device, Parameters, Remedy, Result, WeightSource, refuse};
use serde_json::{Map, Value};

use crate::layer_builder::{ClassifierInit, LayerBuilder, last_stage, table_stage};
use crate::lm_head::{FINAL_LOGITS_BIAS, LmHead};
use crate::lora::{AdapterInit, peft};
use crate::pretrained::read_json;
use crate::qat::FakeQuantizer;
use crate::quantized::remove_quantization_config;
use crate::saved::{MetadataFiles, PROCESSOR_FILES};
use crate::stored_weights::StoredWeights;
use crate::trainable_model::Native;
use crate::transformers::Runner;
use crate::unfrozen::FrozenSource;
use crate::{Labels, LoadOptions, Lora, Model, Pretrained, Qat, Usage};

impl Pretrained {
    /// Downloads the weights if need be, and puts them on the accelerator's device.
    pub fn load(&self, accelerator: &Accelerator, options: &LoadOptions) -> Result<Model> {
        let mut builder = accelerator.builder();
        if let Some(device_map) = &options.places {
            builder = builder.with_places(device_map.clone());
        }
        let mut model = self.build(accelerator, &builder, options)?;
        if self.spec.transformers.is_some() {
            model.runner = Box::new(Runner::new(&model, accelerator, options.dropout)?);
        }
        if options.places.is_some() {
            // The host memory that the weights passed through would count against a budget.
            Device::CPU.empty_cache()?;
        }
        Ok(model)
    }

    /// Plans where the frozen weights go, for [`LoadOptions::places`].
    ///
    /// It downloads them if need be, and reads their types.
    pub fn place(
        &self,
        accelerator: &Accelerator,
        options: &LoadOptions,
        budgets: &Budgets,
        room: Room,
        strategy: &Strategy,
    ) -> Result<Plan> {
        let model = self.build(accelerator, &accelerator.builder().without_weights(), options)?;
        let tied_weights = self.spec.tied_weights(model.has_tied_head());
        accelerator.place(&model.parameters, &tied_weights, budgets, room, strategy)
    }

    fn build(&self, accelerator: &Accelerator, builder: &Builder, options: &LoadOptions) -> Result<Model> {
        // Sizing the model checks the options against it.
        self.model_size(options)?;
        let lora = self.lora(options)?;
        let lora = lora.as_ref();
        self.check_degrees(accelerator.settings().degrees())?;
        if options.qat.is_some() {
            Qat::check_accelerator(accelerator)?;
        }
        let labels = self.labels_to_learn(options)?;
        let quantization = self.quantization(options);

        let mut stored = StoredWeights::open(self)?;
        if lora.is_some_and(|lora| lora.unties(&self.spec)) {
            stored.untie();
        }
        let stored = Rc::new(stored);
        let is_tied = stored.is_tied;

        let builder = builder.with_source(Some(stored.clone())).compact(quantization);
        let builder = trainable_beside(&builder, lora, options);
        let adapter = lora.map(|lora| AdapterInit {
            config: Lora { dropout: options.dropout.unwrap_or(lora.dropout), ..lora.clone() },
            weights: stored.adapter.clone().map(|weights| weights as Rc<dyn WeightSource>),
        });
        let classifier = labels.map(|labels| self.classifier_init(labels, &stored, !options.frozen));
        let fake_quantizer = options.qat.map(FakeQuantizer::new);
        let root = LayerBuilder::root(builder.clone(), &self.spec, adapter, classifier)
            .rounding(fake_quantizer.clone())
            .staged(&self.spec, is_tied)?;
        let network = self.architecture.build(&root, options.dropout)?;
        let is_bias_stored = stored.base.shape(FINAL_LOGITS_BIAS).is_some();
        let mut lm_head = LmHead::new(&builder, &self.spec, &*network, is_tied, is_bias_stored)?;
        if let Some(lm_head) = &mut lm_head
            && options.qat.is_some_and(|qat| qat.rounds_head(is_tied, lora.is_some()))
        {
            lm_head.fake_quantizer.clone_from(&fake_quantizer);
        }

        let mut trainable_tokens = None;
        if let Some(lora) = lora {
            let device = accelerator.device().device();
            let load = |table, stage| {
                self.load_trainable_tokens(&builder.on_stage(stage), device, &stored, table, &lora.trained_tokens)
            };
            let tables = lora.tables_with_trained_rows(&self.spec);
            if !tables.is_empty() && !is_tied {
                self.check_rows_of_separate_head()?;
            }
            if tables.contains(&self.spec.embedding_name()) {
                trainable_tokens = Some(load(self.spec.embedding_name(), table_stage(is_tied))?);
            }
            if let Some(lm_head) = &mut lm_head
                && tables.contains(&self.spec.head_name())
            {
                lm_head.trainable_tokens = if is_tied {
                    trainable_tokens.clone()
                } else {
                    Some(load(self.spec.head_name(), last_stage(&builder))?)
                };
            }
        }
        for weights in stored.all() {
            weights.check_all_read()?;
        }

        let usage = Usage { labels: labels.cloned(), quantization: None, ..self.usage.clone() };
        let metadata = match lora {
            Some(lora) => {
                let usage = Usage { quantization: self.rounding(options), ..usage };
                self.adapter_metadata(lora, &stored, &builder.parameters(), usage)?
            }
            None => self.full_model_metadata(is_tied, accelerator.precision().param_dtype(), usage)?,
        };
        Ok(Model {
            network,
            runner: Box::new(Native),
            spec: Rc::clone(&self.spec),
            lm_head,
            trainable_tokens,
            fake_quantizer,
            parameters: builder.parameters(),
            may_drop_out: options.dropout != Some(0.0),
            metadata,
            frozen_source: options.unfrozen.is_some().then(|| FrozenSource::new(Rc::clone(&stored), accelerator)),
            published: (!stored.base.files.are_plain()).then(|| Rc::clone(&stored.base)),
            group: accelerator.group().clone(),
        })
    }

    /// PEFT takes the config's word for a tie, and would give the head the embedding table's trained rows.
    fn check_rows_of_separate_head(&self) -> Result<()> {
        let continues_rows = self.adapter().is_some_and(|saved| !saved.trained_tokens.is_empty());
        if self.spec.tied_head_name().is_some() && !continues_rows {
            refuse!(
                remedy: Remedy::TrainTables,
                "the adapter must train some tokens' rows, and PEFT would load those wrongly: {} has a head of its \
                 own, though its config does not set tie_word_embeddings to false.",
                self.base.name()
            );
        }
        Ok(())
    }

    /// `None` unless the model is a classifier.
    fn labels_to_learn<'a>(&'a self, options: &'a LoadOptions) -> Result<Option<&'a Labels>> {
        if self.spec.classifier_layers.is_empty() {
            return Ok(None);
        }
        let Some(labels) = options.labels.as_ref().or(self.labels()) else {
            refuse!("{} has not been trained to give labels. Fine-tune it on labelled texts first.", self.base.name());
        };
        Ok(Some(labels))
    }

    /// Each layer comes from the first files that have it. The last layer does so only if it is for these labels.
    fn classifier_init(&self, labels: &Labels, stored: &StoredWeights, is_trained: bool) -> ClassifierInit {
        let layers = self.spec.classifier_layers;
        let mut weights: HashMap<_, Rc<dyn WeightSource>> = HashMap::new();
        for layer in layers {
            for files in stored.all() {
                files.mark_layer_read(layer);
            }
            let is_for_other_labels = Some(layer) == layers.last() && Some(labels) != self.labels();
            if is_for_other_labels {
                continue;
            }
            if let Some(holder) = stored.all().find(|files| files.shape(&format!("{layer}.weight")).is_some()) {
                weights.insert(*layer, holder.clone());
            } else if self.labels().is_some() {
                // A saved classifier that lacks a layer is an error, and not a reason to draw one.
                weights.insert(*layer, stored.base.clone());
            }
        }
        ClassifierInit { num_labels: labels.num_labels(), is_trained, weights }
    }

    fn adapter_metadata(
        &self,
        lora: &Lora,
        stored: &StoredWeights,
        parameters: &Parameters,
        usage: Usage,
    ) -> Result<MetadataFiles> {
        Ok(MetadataFiles {
            is_adapter: true,
            config: peft::config(&self.base, lora, &self.spec, stored.is_tied),
            adapter_tensors: peft::saved_tensors(lora, &self.spec, stored, parameters),
            generation: self.generation_config()?,
            tokenizer: Some(Rc::clone(&self.tokenizer)),
            processor: Vec::new(),
            usage,
            code_files: Vec::new(),
        })
    }

    pub(crate) fn full_model_metadata(&self, is_tied: bool, dtype: DType, usage: Usage) -> Result<MetadataFiles> {
        let mut config = self.config.map.clone();
        // transformers 4 recorded the folder that the base model was loaded from.
        config.shift_remove("_name_or_path");
        let code_files = self.spec.transformers.as_ref().map(|architecture| architecture.code_files.clone());
        if !self.spec.transformers.as_ref().is_some_and(|architecture| architecture.runs_own_code) {
            // The code that it names is not saved, and the type is built in.
            config.shift_remove("auto_map");
        }
        remove_quantization_config(&mut config);
        // transformers would otherwise round the trained weights to the type that the base model was stored in.
        edit_with_text_config(&mut config, |config| {
            for key in ["dtype", "torch_dtype"] {
                if let Some(stated) = config.get_mut(key) {
                    *stated = format!("{dtype:?}").into();
                }
            }
        });
        match &usage.labels {
            Some(labels) => labels.write_to(&mut config),
            // T5's own class reads this key as "do not scale the output", and finds a separate head by itself.
            None if !is_tied && !self.spec.is_encoder_decoder => {
                edit_with_text_config(&mut config, |config| {
                    config.insert("tie_word_embeddings".to_owned(), false.into());
                    // LFM2's older key, which would win.
                    config.shift_remove("tie_embedding");
                });
            }
            None => {}
        }
        if let Some(architecture) = &self.spec.transformers {
            config.insert("architectures".to_owned(), [architecture.class_name()].into());
        }
        Ok(MetadataFiles {
            is_adapter: false,
            code_files: code_files.unwrap_or_default(),
            config: Value::Object(config),
            adapter_tensors: Vec::new(),
            generation: self.generation_config()?,
            tokenizer: Some(Rc::clone(&self.tokenizer)),
            processor: self.processor_files()?,
            usage,
        })
    }

    fn processor_files(&self) -> Result<Vec<(&'static str, Value)>> {
        let mut files = Vec::new();
        if self.spec.layout.has_towers || self.spec.transformers.is_some() {
            for name in PROCESSOR_FILES {
                files.extend(read_json(&self.base, name)?.map(|content| (name, content.map.into())));
            }
        }
        Ok(files)
    }
}

/// Changes a config, and the `text_config` in it if it wraps a text model.
fn edit_with_text_config(config: &mut Map<String, Value>, edit: impl Fn(&mut Map<String, Value>)) {
    edit(config);
    if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
        edit(text_config);
    }
}

/// Says which of the model's own parameters are trained: all, some, none, or an adapter's `modules_to_save`.
pub(crate) fn trainable_beside(builder: &Builder, lora: Option<&Lora>, options: &LoadOptions) -> Builder {
    match (lora.cloned(), options.unfrozen.clone()) {
        (Some(lora), _) => builder.trainable_where(move |name| lora.saves(name)),
        (None, Some(names)) if !options.frozen => builder.trainable_where(move |name| names.contains(name)),
        (None, _) => builder.trainable(!options.frozen),
    }
}
