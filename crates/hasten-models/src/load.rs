//! From a model's files to its weights on a device.

use std::collections::HashMap;
use std::rc::Rc;

use hasten::dispatch::{Budgets, Plan, Room, Strategy};
use hasten::{Accelerator, Builder, DType, Device, Init, Result, WeightSource, refuse};
use serde_json::Value;

use crate::architectures::{HEAD, LOGITS_BIAS, Network, Outline};
use crate::lora::rows::TokenRows;
use crate::lora::{Adapter, peft};
use crate::model::Head;
use crate::saved::SavedForm;
use crate::scope::{LabelLayers, Scope};
use crate::weights::Weights;
use crate::{Labels, LoadOptions, Lora, Model, Pretrained, Usage};

impl Pretrained {
    /// Downloads the weights if need be, and puts them on the accelerator's device.
    pub fn load(&self, accelerator: &Accelerator, options: &LoadOptions) -> Result<Model> {
        let builder = accelerator.builder();
        let model = self.build(
            accelerator,
            &options.places.clone().map_or_else(|| builder.clone(), |map| builder.with_places(map)),
            options,
        )?;
        // What the weights passed through would count against a budget.
        options.places.iter().try_for_each(|_| Device::CPU.empty_cache())?;
        Ok(model)
    }

    /// Plans where its frozen weights go, for [`LoadOptions::places`]. It downloads them if need be, and reads their types.
    pub fn place(
        &self,
        accelerator: &Accelerator,
        options: &LoadOptions,
        budgets: &Budgets,
        room: Room,
        strategy: &Strategy,
    ) -> Result<Plan> {
        let model = self.build(accelerator, &accelerator.builder().without_weights(), options)?;
        let is_tied = model.head.as_ref().is_some_and(|head| head.weight.name() != HEAD);
        accelerator.place(&model.parameters, &self.outline.ties(is_tied), budgets, room, strategy)
    }

    fn build(&self, accelerator: &Accelerator, builder: &Builder, options: &LoadOptions) -> Result<Model> {
        let lora = self.footprint(options).and(self.lora(options))?;
        self.check_tensor_parallel(accelerator.settings().tensor_parallel)?;
        let labels = options.labels.as_ref().or(self.labels()).filter(|_| self.is_classifier());
        if self.is_classifier() && labels.is_none() {
            refuse!("{} has not been trained to give labels. Fine-tune it on labelled texts first.", self.base.name());
        }
        let (weights, is_tied) = Weights::of_model(&self.base, &self.outline)?;
        let weights = Rc::new(weights);
        let adapter_weights =
            self.adapter.as_ref().map(|(files, _)| Weights::of_adapter(files).map(Rc::new)).transpose()?;
        let adapter = lora.map(|lora| Adapter {
            shape: Lora { dropout: options.dropout.unwrap_or(lora.dropout), ..lora.clone() },
            weights: adapter_weights.clone().map(|weights| weights as Rc<dyn WeightSource>),
        });
        let all_weights: Vec<_> = adapter_weights.iter().chain([&weights]).collect();

        let quantization = self.quantization(options);
        let builder = builder
            .with_source(Some(weights.clone()))
            .compact(quantization)
            .trainable(lora.is_none() && !options.frozen);
        let label_layers = labels.map(|labels| self.label_layers(labels, &all_weights, !options.frozen));
        let scope = Scope::root(builder.clone(), &self.outline, adapter).with_label_layers(label_layers);
        let network = self.architecture.build(&scope, options.dropout)?;
        let mut head = make_head(&builder, &self.outline, &*network, is_tied, weights.shape(LOGITS_BIAS).is_some())?;
        let mut token_rows = None;
        if let (Some(head), Some(lora)) = (&mut head, lora.filter(|lora| !lora.trained_tokens.is_empty())) {
            let saved = adapter_weights.as_deref().zip(self.adapter().map(|saved| &saved.trained_tokens[..]));
            let place = (&builder, accelerator.device().device());
            let load = |table| TokenRows::load(place, (&weights, &self.outline), table, &lora.trained_tokens, saved);
            token_rows = Some(load(self.outline.embedding_names[0])?);
            head.token_rows = if is_tied { token_rows.clone() } else { Some(load(HEAD)?) };
        }
        all_weights.iter().try_for_each(|weights| weights.check_all_read())?;

        let usage = Usage { labels: labels.cloned(), quantization: lora.and(quantization), ..self.usage.clone() };
        let saved_form = match lora {
            Some(lora) => SavedForm {
                is_adapter: true,
                config: peft::config(self.base.name(), lora, &self.outline, is_tied),
                generation: self.generation_config()?,
                tokenizer: Some(Rc::clone(&self.tokenizer)),
                usage,
            },
            None => self.full_form(is_tied, accelerator.precision().param_dtype(), usage)?,
        };
        let (outline, group) = (Rc::clone(&self.outline), accelerator.group().clone());
        Ok(Model { network, outline, head, token_rows, parameters: builder.parameters(), saved_form, group })
    }

    /// Each layer comes from the first of `weights` that has it, but the last only if it is for these labels.
    fn label_layers(&self, labels: &Labels, weights: &[&Rc<Weights>], are_trained: bool) -> LabelLayers {
        let (layers, mut sources) = (self.outline.label_layers, HashMap::new());
        for layer in layers {
            let is_kept = Some(layer) != layers.last() || Some(labels) == self.labels();
            let holder = weights.iter().find(|weights| is_kept && weights.shape(&format!("{layer}.weight")).is_some());
            // A saved classifier that lacks a layer is an error, and not a reason to draw one.
            let holder = holder.or(weights.last().filter(|_| is_kept && self.labels().is_some()));
            sources.extend(holder.map(|holder| (*layer, Rc::clone(holder) as Rc<dyn WeightSource>)));
            for weights in weights {
                weights.pass_over(layer);
            }
        }
        LabelLayers { outputs: labels.outputs(), are_trained, sources }
    }

    pub(crate) fn full_form(&self, is_tied: bool, dtype: DType, usage: Usage) -> Result<SavedForm> {
        let mut config = self.config.map.clone();
        // transformers 4 recorded the folder that the base model was loaded from.
        config.shift_remove("_name_or_path");
        // transformers would otherwise round the trained weights to the type that the base model was stored in.
        let type_keys: Vec<_> = ["dtype", "torch_dtype"].into_iter().filter(|key| config.contains_key(*key)).collect();
        for key in type_keys {
            config.insert(key.to_owned(), format!("{dtype:?}").into());
        }
        match &usage.labels {
            Some(labels) => labels.write_to(&mut config),
            // T5's own class reads this key as "do not scale the output", and finds a separate head by itself.
            None if !is_tied && !self.outline.is_encoder_decoder => {
                config.insert("tie_word_embeddings".to_owned(), false.into());
            }
            None => {}
        }
        let generation = self.generation_config()?;
        let tokenizer = Some(Rc::clone(&self.tokenizer));
        Ok(SavedForm { is_adapter: false, config: Value::Object(config), generation, tokenizer, usage })
    }
}

/// A bias that the files lack is zero.
pub(crate) fn make_head(
    builder: &Builder,
    outline: &Outline,
    network: &dyn Network,
    is_tied: bool,
    has_bias: bool,
) -> Result<Option<Head>> {
    if !outline.label_layers.is_empty() {
        return Ok(None);
    }
    let own = || {
        builder.parameter(
            HEAD,
            &[outline.vocabulary, outline.width],
            Init::Uniform((outline.width as f64).sqrt().recip()),
        )
    };
    let bias = || builder.buffer(LOGITS_BIAS, &[1, outline.vocabulary], Init::Constant(0.0));
    Ok(Some(Head {
        weight: if is_tied { network.embedding().weight().clone() } else { own()? },
        bias: (outline.has_logits_bias && has_bias).then(bias).transpose()?,
        token_rows: None,
    }))
}
