//! From an adapter or a checkpoint to a plain model, one tensor at a time.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use hasten::internal::{Entry, write_shards};
use hasten::{Checkpoint, DType, Quantization, Result, Tensor, WeightSource, bug, refuse};

use crate::architectures::{ModelSpec, ProjectionKind, ProjectionShape};
use crate::checkpoint_layout::CheckpointLayout;
use crate::lm_head::FINAL_LOGITS_BIAS;
use crate::lora::dora::{self, MAGNITUDE};
use crate::lora::experts::{by_expert, wrapper_paths};
use crate::lora::trainable_tokens::{self, TRAINABLE_TOKENS_SUFFIX};
use crate::lora::{LORA_A, LORA_B};
use crate::stored_weights::StoredWeights;
use crate::weights::Weights;
use crate::{Pretrained, Usage};

/// What training has changed.
#[doc(hidden)]
pub enum Trained<'a> {
    /// The adapter that the model itself is.
    SavedAdapter,
    /// A checkpoint, which may be of an adapter.
    Checkpoint(&'a Checkpoint, Option<TrainedAdapter>),
}

/// What merging needs to know of an adapter, beside its tensors.
#[doc(hidden)]
#[derive(Clone, Default)]
pub struct TrainedAdapter {
    pub scale: f64,
    /// The scales of the layers that have their own, by path.
    pub layer_scales: BTreeMap<String, f64>,
    /// The tokens whose rows it trains.
    pub trained_tokens: Vec<u32>,
    /// Whether it gives a tied model's head a table of its own.
    pub unties: bool,
}

/// How merged weights are stored.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct SaveFormat {
    pub dtype: DType,
    /// In bytes.
    pub max_shard_size: u64,
}

/// Trained tensors, each of which replaces one of the model's or is part of an adapter on it.
struct TrainedTensors<'a> {
    files: TrainedFiles<'a>,
    shapes: BTreeMap<String, Vec<usize>>,
    adapter: TrainedAdapter,
}

enum TrainedFiles<'a> {
    Checkpoint(&'a Checkpoint),
    Adapter(Rc<Weights>),
}

/// The model that was trained from.
struct BaseModel<'a> {
    weights: &'a StoredWeights,
    spec: &'a ModelSpec,
    /// The rounding of the weights that the adapter was trained over. It belongs with those rounded weights.
    quantization: Option<Quantization>,
}

/// A model's weights with any saved adapter merged in, read one tensor at a time.
pub(crate) struct MergedWeights<'a> {
    model: &'a Pretrained,
    pub(crate) stored: StoredWeights,
    adapter: Option<TrainedTensors<'a>>,
}

impl<'a> MergedWeights<'a> {
    /// Downloads the weights if need be.
    pub(crate) fn open(model: &'a Pretrained) -> Result<Self> {
        let mut weights = Self { model, stored: StoredWeights::open(model)?, adapter: None };
        if model.adapter.is_some() {
            let adapter = model.saved_adapter_tensors(&weights.stored)?;
            adapter.check_fit(&weights.base())?;
            weights.adapter = Some(adapter);
        }
        Ok(weights)
    }

    /// In fp32 with an adapter, and otherwise as it is stored.
    pub(crate) fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        match &self.adapter {
            Some(adapter) => adapter.merged(&self.base(), name, shape),
            None => self.stored.load(name, shape),
        }
    }

    fn base(&self) -> BaseModel<'_> {
        let quantization = self.model.rounding_to_merge(self.model.usage.quantization);
        BaseModel { weights: &self.stored, spec: &self.model.spec, quantization }
    }
}

/// Writes a checkpoint's parameters as `model.safetensors`, or its shards.
#[doc(hidden)]
pub fn write_checkpoint_weights(checkpoint: &Checkpoint, folder: &Path, format: SaveFormat) -> Result<()> {
    TrainedTensors::of_checkpoint(checkpoint, None).write(None, folder, format)
}

impl Pretrained {
    /// Writes a folder that transformers loads by itself.
    #[doc(hidden)]
    pub fn merge(&self, trained: &Trained, mut usage: Usage, folder: &Path, format: SaveFormat) -> Result<()> {
        let quantization = self.rounding_to_merge(usage.quantization.take());

        // A checkpoint lacks what is not trained.
        let is_tied = if let Trained::Checkpoint(checkpoint, None) = trained
            && !self.spec.has_final_logits_bias
            && self.spec.layout == CheckpointLayout::default()
            && self.spec.transformers.is_none()
            && !self.spec.has_buffers
            && let tensors = TrainedTensors::of_checkpoint(checkpoint, None)
            && tensors.are_all_of(&self.spec)
        {
            tensors.write(None, folder, format)?;
            !tensors.shapes.contains_key(self.spec.head_name())
        } else {
            if matches!(trained, Trained::SavedAdapter) && self.adapter.is_none() {
                refuse!("{} is already a plain model. Name an adapter or a checkpoint.", self.base.name());
            }
            let mut weights = StoredWeights::open(self)?;
            if matches!(trained, Trained::Checkpoint(_, Some(adapter)) if adapter.unties) {
                weights.untie();
            }
            let tensors = match trained {
                Trained::Checkpoint(checkpoint, adapter) => TrainedTensors::of_checkpoint(checkpoint, adapter.clone()),
                Trained::SavedAdapter => self.saved_adapter_tensors(&weights)?,
            };
            let base = BaseModel { weights: &weights, spec: &self.spec, quantization };
            tensors.check_fit(&base)?;
            tensors.write(Some(&base), folder, format)?;
            weights.is_tied && !tensors.shapes.contains_key(self.spec.head_name())
        };
        self.full_model_metadata(is_tied, format.dtype, usage)?.write(folder)
    }

    /// Weights that are stored in NF4 were not rounded again.
    fn rounding_to_merge(&self, trained_with: Option<Quantization>) -> Option<Quantization> {
        trained_with.filter(|kind| Some(*kind) != self.stored_kind())
    }

    fn saved_adapter_tensors(&self, stored: &StoredWeights) -> Result<TrainedTensors<'_>> {
        let Some((lora, weights)) = self.adapter().zip(stored.adapter.clone()) else {
            bug!("there is no adapter to merge")
        };
        let mut shapes = BTreeMap::new();
        for layer in lora.adapted(&self.spec) {
            let ranks = layer.num_matrices() * lora.rank_of(&layer.path);
            let path = lora.path_of_matrices(layer);
            shapes.insert(format!("{path}.{LORA_A}"), vec![ranks, layer.in_features]);
            shapes.insert(format!("{path}.{LORA_B}"), vec![layer.out_features, ranks]);
            if lora.dora {
                shapes.insert(format!("{}.{MAGNITUDE}", layer.path), vec![layer.out_features]);
            }
        }
        // These are merged as the base model's own tensors, so they are only checked here.
        for name in stored.names().into_iter().filter(|name| stored.is_replaced(name)) {
            let head_shape = vec![self.spec.vocab_size, self.spec.hidden_size];
            stored.stored_type(name, self.spec.parameter_shapes.get(name).unwrap_or(&head_shape))?;
        }
        for name in weights.names() {
            if name.ends_with(TRAINABLE_TOKENS_SUFFIX) {
                shapes.insert(name.clone(), vec![lora.trained_tokens.len(), self.spec.hidden_size]);
            } else if self.spec.classifier_layers.iter().any(|layer| name.starts_with(layer)) {
                shapes.insert(name.clone(), weights.shape(name).unwrap_or_default().to_vec());
            }
        }
        // A tensor that is missing, misshapen or left over is found before anything is written.
        for (name, shape) in &shapes {
            weights.load(name, shape)?;
        }
        weights.check_all_read()?;
        let adapter = TrainedAdapter {
            scale: lora.scale(),
            layer_scales: lora.layer_scales(),
            trained_tokens: lora.trained_tokens.clone(),
            unties: lora.unties(&self.spec),
        };
        Ok(TrainedTensors { files: TrainedFiles::Adapter(weights), shapes, adapter })
    }
}

impl<'a> TrainedTensors<'a> {
    fn of_checkpoint(checkpoint: &'a Checkpoint, adapter: Option<TrainedAdapter>) -> Self {
        let shapes = checkpoint.parameters().map(|(name, shape)| (name.to_owned(), shape.to_vec())).collect();
        Self { files: TrainedFiles::Checkpoint(checkpoint), shapes, adapter: adapter.unwrap_or_default() }
    }

    /// Whether no part of the model was frozen.
    fn are_all_of(&self, spec: &ModelSpec) -> bool {
        let own_head = if spec.tie_word_embeddings { None } else { spec.lm_head_name() };
        spec.parameter_shapes.keys().map(String::as_str).chain(own_head).all(|name| self.shapes.contains_key(name))
    }

    /// A run that continued an adapter may have had other tables than the adapter's base model has.
    fn check_fit(&self, base: &BaseModel) -> Result<()> {
        let has_other_size =
            |table| self.shapes.get(table).is_some_and(|shape| base.weights.shape(table).as_ref() != Some(shape));
        let has_no_row = |token: &u32| *token as usize >= base.spec.vocab_size;
        if base.spec.tables().any(has_other_size) || self.adapter.trained_tokens.iter().any(has_no_row) {
            refuse!("the checkpoint has another vocabulary than the model. Name the adapter that its run began from.");
        }
        Ok(())
    }

    /// Writes these tensors merged into the base model's, or with no base as they are.
    fn write(&self, base: Option<&BaseModel>, folder: &Path, format: SaveFormat) -> Result<()> {
        let mut shapes: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
        if let Some(BaseModel { weights, .. }) = base {
            shapes.extend(weights.names().into_iter().map(|name| (name, weights.shape(name).unwrap_or_default())));
        }
        for (name, shape) in &self.shapes {
            let is_merged_away = base.is_some() && (name.contains(".lora_") || name.ends_with(TRAINABLE_TOKENS_SUFFIX));
            if !is_merged_away {
                shapes.insert(name, shape.clone());
            }
        }
        let mut entries = Vec::new();
        for (name, shape) in shapes {
            let dtype = if name == FINAL_LOGITS_BIAS { DType::F32 } else { format.dtype };
            entries.push(Entry { name: name.to_owned(), dtype, shape });
        }
        let mut tensors = entries.iter().map(|Entry { name, shape, dtype }| match base {
            Some(base) if !self.shapes.contains_key(name) => self.merged(base, name, shape)?.to_dtype(*dtype),
            _ => self.load(name, shape)?.to_dtype(*dtype),
        });
        let write = |entries: &[Entry], tensors: &mut dyn Iterator<Item = _>| {
            write_shards(folder, entries, tensors, format.max_shard_size)
        };
        match base {
            Some(base) => base.weights.base.files.write_like(&entries, &mut tensors, write),
            None => write(&entries, &mut tensors),
        }
    }

    /// One of the base model's tensors, with the adapter's part in it.
    fn merged(&self, base: &BaseModel, name: &str, shape: &[usize]) -> Result<Tensor> {
        let weight = base.weights.load(name, shape)?.to_dtype(DType::F32)?;
        if let Some(rows) = self.get_fp32(&trainable_tokens::parameter_name(name))? {
            trainable_tokens::replace_rows(&weight, &self.adapter.trained_tokens, &rows)?;
        }
        let Some(layer) = base.spec.projections.iter().find(|layer| layer.weight_name() == name) else {
            return Ok(weight);
        };
        // A layer that was trained whole was not rounded.
        if base.weights.is_replaced(name) {
            return Ok(weight);
        }

        let is_transposed =
            base.spec.fan_in_fan_out || matches!(layer.kind, ProjectionKind::Experts { is_transposed: true, .. });
        let stack = if shape.len() == 2 { weight.unsqueeze(0)? } else { weight.clone() };
        let stack = if is_transposed { stack.transpose(1, 2)? } else { stack };
        let low_rank = self.low_rank_of(layer)?;
        let scale = self.adapter.layer_scales.get(&layer.path).copied().unwrap_or(self.adapter.scale);
        for index in 0..layer.num_matrices() {
            let matrix_of = |stack: &Tensor| stack.narrow(0, index, 1)?.flatten(0, 1);
            // A view of `weight` as `[out_features, in_features]`.
            let matrix = matrix_of(&stack)?;
            if let Some(quantization) = base.quantization
                && layer.is_quantizable
            {
                matrix.copy_(&quantization.round(&matrix)?)?;
            }
            if let Some([lora_a, lora_b]) = &low_rank {
                matrix.addmm_(&matrix_of(lora_b)?, &matrix_of(lora_a)?, scale)?;
            }
            if let Some(magnitude) = self.get_fp32(&format!("{}.{MAGNITUDE}", layer.path))? {
                dora::set_row_norms(&matrix, &magnitude)?;
            }
        }
        Ok(weight)
    }

    /// An adapted layer's `A` and `B`, each with a matrix for every one of the layer's.
    fn low_rank_of(&self, layer: &ProjectionShape) -> Result<Option<[Tensor; 2]>> {
        let paths = match layer.kind {
            ProjectionKind::Experts { .. } => wrapper_paths(&layer.path).to_vec(),
            ProjectionKind::Linear | ProjectionKind::Router => vec![layer.path.clone()],
        };
        for path in paths {
            // The two stacks of a module are told apart by their sizes.
            if let Some(lora_a) = self.get_fp32(&format!("{path}.{LORA_A}"))?
                && let Some(lora_b) = self.get_fp32(&format!("{path}.{LORA_B}"))?
                && (path == layer.path
                    || [lora_b.shape()[0], lora_a.shape()[1]] == [layer.out_features, layer.in_features])
            {
                return by_expert(&lora_a, &lora_b, layer.num_matrices()).map(Some);
            }
        }
        Ok(None)
    }

    fn get_fp32(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(shape) = self.shapes.get(name) else { return Ok(None) };
        Ok(Some(self.load(name, shape)?.to_dtype(DType::F32)?))
    }

    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        match &self.files {
            TrainedFiles::Checkpoint(checkpoint) => checkpoint.weight(name),
            TrainedFiles::Adapter(weights) => weights.load(name, shape),
        }
    }
}
