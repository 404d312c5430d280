//! A model with its weights: its loss and its logits.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use hasten::internal::{DEFAULT_MAX_SHARD_SIZE, Entry, write_parameters, write_shards};
use hasten::{Group, Loss, Parameters, Pass, Result, Tensor, refuse, save_parameters};

use crate::architectures::{ModelSpec, Network};
use crate::batch::PackedBatch;
use crate::indices::index_tensor;
use crate::lm_head::LmHead;
use crate::lora::peft;
use crate::lora::trainable_tokens::TrainableTokens;
use crate::qat::FakeQuantizer;
use crate::saved::MetadataFiles;
use crate::trainable_model::TrainableModel;
use crate::unfrozen::FrozenSource;
use crate::weights::Weights;
use crate::{Example, Usage, label_loss};

/// A language model or a classifier, on a device.
pub struct Model {
    pub(crate) network: Box<dyn Network>,
    /// Runs the forward pass.
    pub(crate) runner: Box<dyn TrainableModel>,
    pub(crate) spec: Rc<ModelSpec>,
    /// `None` for a classifier, whose head is part of its network.
    pub(crate) lm_head: Option<LmHead>,
    /// The rows of the embedding table that are trained beside an adapter.
    pub(crate) trainable_tokens: Option<TrainableTokens>,
    pub(crate) fake_quantizer: Option<FakeQuantizer>,
    pub(crate) parameters: Parameters,
    /// Only for a model of which a part is trained.
    pub(crate) frozen_source: Option<FrozenSource>,
    /// `false` if all its dropout was turned off.
    pub(crate) may_drop_out: bool,
    pub(crate) metadata: MetadataFiles,
    /// The files that it was loaded from, if saving has to follow their layout.
    pub(crate) published: Option<Rc<Weights>>,
    pub(crate) group: Group,
}

impl Model {
    /// The model's parameters, under transformers' names.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Turns the rounding of [quantisation-aware training](crate::LoadOptions::qat) off or on. It starts on.
    pub fn enable_fake_quantization(&self, is_enabled: bool) {
        if let Some(fake_quantizer) = &self.fake_quantizer {
            fake_quantizer.is_enabled.set(is_enabled);
        }
    }

    /// The cross-entropy of the examples' trained tokens or classes, or the squared error of their values.
    pub fn loss(&self, pass: &Pass, examples: &[Example]) -> Result<Loss> {
        if self.lm_head.is_none() {
            let logits = self.classify(pass, examples)?;
            return Ok(Loss::new(label_loss(&logits, examples)?, examples.len()));
        }
        let predictions = self.predict(pass, examples)?;
        Ok(Loss::new(predictions.cross_entropy()?, predictions.count()))
    }

    /// The logits that predict each trained token, in the examples' order, or a classifier's for each example.
    pub fn logits(&self, pass: &Pass, examples: &[Example]) -> Result<Tensor> {
        if self.lm_head.is_none() {
            return self.classify(pass, examples);
        }
        self.predict(pass, examples)?.logits()
    }

    /// The sources as a batch for the encoder, if the model has one.
    pub(crate) fn encoder_batch<'a>(
        &self,
        sources: impl IntoIterator<Item = &'a Vec<u32>>,
        pass: &Pass,
    ) -> Option<PackedBatch> {
        self.spec.is_encoder_decoder.then(|| PackedBatch::new(sources, pass.device()))
    }

    /// The decoder's last hidden states, at `rows_to_keep` or else at every token. The encoder runs if it has a batch.
    ///
    /// In a pipeline, only the last stage gets them.
    pub(crate) fn forward(
        &self,
        pass: &Pass,
        encoder_batch: Option<&PackedBatch>,
        batch: &PackedBatch,
        rows_to_keep: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        let network = &self.network;
        let decoder_pass = batch.packed_pass(pass);
        if pass.has_stages() {
            let inputs_embeds = if pass.is_first_stage() { Some(self.embed(batch)?) } else { None };
            return network.forward_stage(&decoder_pass, batch, inputs_embeds.as_ref(), rows_to_keep);
        }
        let Some(encoder_batch) = encoder_batch else {
            let inputs_embeds = self.embed(batch)?;
            return network.forward_decoder(&decoder_pass, batch, &inputs_embeds, None, rows_to_keep).map(Some);
        };
        let [encoder_embeds, inputs_embeds] = &self.embed_together(encoder_batch, batch)?;
        let encoder_pass = encoder_batch.packed_pass(pass);
        let encoder_hidden_states = network.forward_encoder(&encoder_pass, encoder_batch, encoder_embeds)?;
        network
            .forward_decoder(&decoder_pass, batch, inputs_embeds, Some(&encoder_hidden_states), rows_to_keep)
            .map(Some)
    }

    /// A classifier's logits, `[examples, num_labels]`.
    fn classify(&self, pass: &Pass, examples: &[Example]) -> Result<Tensor> {
        if examples.is_empty() || examples.iter().any(|example| example.source.is_empty()) {
            refuse!("a batch needs at least one example, and each example a token");
        }
        let input_ids = examples.iter().map(|example| example.source.iter().chain(&example.target));
        let batch = PackedBatch::new(input_ids, pass.device());
        let second_segment_starts: Vec<_> = examples.iter().map(|example| example.source.len()).collect();
        self.runner.classify(self, pass, &batch, &second_segment_starts)
    }

    pub(crate) fn embed(&self, batch: &PackedBatch) -> Result<Tensor> {
        self.embed_known_tokens(&batch.ids_by_row(), &batch.input_tensor()?)
    }

    /// One lookup for both batches, because each lookup's gradient is as large as the table.
    fn embed_together(&self, encoder_batch: &PackedBatch, decoder_batch: &PackedBatch) -> Result<[Tensor; 2]> {
        let input_ids = [encoder_batch.ids_by_row(), decoder_batch.ids_by_row()].concat();
        let embeds = self.embed_known_tokens(&input_ids, &index_tensor(&input_ids, encoder_batch.device)?)?;
        let parts = embeds.split(&[encoder_batch.rows(), decoder_batch.rows()], 0)?;
        Ok([parts[0].clone(), parts[1].clone()])
    }

    /// A table that is divided among ranks goes by the ids on the host.
    fn embed_known_tokens(&self, on_host: &[i64], input_ids: &Tensor) -> Result<Tensor> {
        match self.network.input_embeddings().forward_split(on_host, input_ids.device())? {
            Some(embeds) => self.with_trained_rows(input_ids, embeds),
            None => self.embed_tokens(input_ids),
        }
    }

    /// For a table that is whole on this rank.
    pub(crate) fn embed_tokens(&self, input_ids: &Tensor) -> Result<Tensor> {
        let table = self.network.input_embeddings();
        let embeds = if self.has_tied_head() { table.forward_tied(input_ids)? } else { table.forward(input_ids)? };
        self.with_trained_rows(input_ids, embeds)
    }

    fn with_trained_rows(&self, input_ids: &Tensor, embeds: Tensor) -> Result<Tensor> {
        match &self.trainable_tokens {
            Some(trainable_tokens) => trainable_tokens.update_embeds(input_ids, &embeds),
            None => Ok(embeds),
        }
    }

    /// Whether the head's weight is the embedding table.
    pub(crate) fn has_tied_head(&self) -> bool {
        let table = self.network.input_embeddings().weight();
        self.lm_head.as_ref().is_some_and(|lm_head| lm_head.weight.name() == table.name())
    }

    /// Says how the model is given its texts, which [`Self::save`] writes as `hasten.json`.
    pub fn set_usage(&mut self, usage: Usage) {
        let current = &mut self.metadata.usage;
        *current = Usage { labels: current.labels.take(), quantization: current.quantization, ..usage };
    }

    /// Has [`Usage::best_step`] saved with the model.
    pub fn set_best_step(&mut self, step: Option<usize>) {
        self.metadata.usage.best_step = step;
    }

    /// Writes a folder that transformers loads, or for LoRA one that PEFT loads. Other files in it stay.
    ///
    /// A model above 5 GB is written in shards with an index. In a job of several processes, each must call it, and
    /// rank 0 writes.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.save_in_shards(folder, DEFAULT_MAX_SHARD_SIZE)
    }

    /// As [`Self::save`], with shards of at most `max_shard_size` bytes. An adapter is one file, as PEFT needs.
    pub fn save_in_shards(&self, folder: impl AsRef<Path>, max_shard_size: u64) -> Result<()> {
        const STAGE: &str = "saving the model";
        let folder = folder.as_ref();
        let outcome = if self.group.is_main() { self.metadata.write(folder) } else { Ok(()) };
        self.group.agree(STAGE, outcome)?;

        let outcome = if self.metadata.is_adapter {
            let by_name: HashMap<_, _> = self.parameters.all().map(|each| (each.name().to_owned(), each)).collect();
            let tensors = self.metadata.adapter_tensors.iter();
            let named = tensors.map(|(stored_name, name)| (stored_name.clone(), by_name[name].clone()));
            save_parameters(folder.join(peft::WEIGHTS_FILE), named)
        } else {
            let named = self.parameters.all().map(|parameter| (parameter.name().to_owned(), parameter));
            let write = |entries: &[Entry], tensors: &mut dyn Iterator<Item = _>| {
                write_shards(folder, entries, tensors, max_shard_size)
            };
            let write_as_published = |entries: &[Entry], tensors: &mut dyn Iterator<Item = _>| match &self.published {
                Some(weights) => weights.files.write_like(entries, tensors, write),
                None => write(entries, tensors),
            };
            write_parameters(named, |entries, tensors| {
                let Some(source) = &self.frozen_source else { return write_as_published(entries, tensors) };
                let (entries, mut tensors) = source.restore(&self.parameters, entries, tensors);
                write_as_published(&entries, &mut tensors)
            })
        };
        self.group.agree(STAGE, outcome)
    }
}
