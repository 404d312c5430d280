//! From an adapter or a checkpoint to a plain model, one tensor at a time.

use std::collections::BTreeMap;
use std::path::Path;

use hasten::internal::{Entry, write_shards};
use hasten::{Checkpoint, DType, Quantization, Result, Tensor, WeightSource, refuse};

use crate::architectures::ModelSpec;
use crate::checkpoint_layout::CheckpointLayout;
use crate::lm_head::FINAL_LOGITS_BIAS;
use crate::lora::trainable_tokens::{self, TRAINABLE_TOKENS_SUFFIX};
use crate::lora::{LORA_A, LORA_B};
use crate::weights::Weights;
use crate::{Pretrained, Usage};

/// What training has changed.
#[doc(hidden)]
pub enum Trained<'a> {
    /// The adapter that the model itself is.
    SavedAdapter,
    /// A checkpoint, the scale of its adapter if it has one, and the tokens whose rows that adapter trains.
    Checkpoint(&'a Checkpoint, Option<f64>, Vec<u32>),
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
    lora_scale: f64,
    trained_tokens: &'a [u32],
}

enum TrainedFiles<'a> {
    Checkpoint(&'a Checkpoint),
    Adapter(Weights),
}

/// The model that was trained from.
struct BaseModel<'a> {
    weights: Weights,
    spec: &'a ModelSpec,
    /// The rounding of the weights that the adapter was trained over. It belongs with those rounded weights.
    quantization: Option<Quantization>,
}

/// Writes a checkpoint's parameters as `model.safetensors`, or its shards.
#[doc(hidden)]
pub fn write_checkpoint_weights(checkpoint: &Checkpoint, folder: &Path, format: SaveFormat) -> Result<()> {
    TrainedTensors::of_checkpoint(checkpoint, 0.0, &[]).write(None, folder, format)
}

impl Pretrained {
    /// Writes a folder that transformers loads by itself.
    #[doc(hidden)]
    pub fn merge(&self, trained: &Trained, mut usage: Usage, folder: &Path, format: SaveFormat) -> Result<()> {
        let tensors = match trained {
            Trained::Checkpoint(checkpoint, lora_scale, trained_tokens) => {
                TrainedTensors::of_checkpoint(checkpoint, lora_scale.unwrap_or(0.0), trained_tokens)
            }
            Trained::SavedAdapter => self.saved_adapter_tensors()?,
        };
        // Weights that are stored in NF4 were not rounded again.
        let quantization = usage.quantization.take().filter(|kind| Some(*kind) != self.stored_kind());

        // A full checkpoint lacks only what is never trained.
        let has_every_tensor = matches!(trained, Trained::Checkpoint(_, None, _))
            && !self.spec.has_final_logits_bias
            && self.spec.layout == CheckpointLayout::default()
            && self.spec.transformers.is_none()
            && !self.spec.has_buffers;
        let is_tied = if has_every_tensor {
            tensors.write(None, folder, format)?;
            !tensors.shapes.contains_key(self.spec.head_name())
        } else {
            let (weights, is_tied) = Weights::of_model(&self.base, &self.spec)?;
            tensors.write(Some(&BaseModel { weights, spec: &self.spec, quantization }), folder, format)?;
            is_tied
        };
        self.full_model_metadata(is_tied, format.dtype, usage)?.write(folder)
    }

    fn saved_adapter_tensors(&self) -> Result<TrainedTensors<'_>> {
        let Some(adapter) = &self.adapter else {
            refuse!("{} is already a plain model. Name an adapter or a checkpoint.", self.base.name());
        };
        let lora = &adapter.config;
        let weights = Weights::of_adapter(&adapter.files)?;
        let mut shapes = BTreeMap::new();
        for layer in lora.adapted(&self.spec) {
            shapes.insert(format!("{}.{LORA_A}", layer.path), vec![lora.rank, layer.in_features]);
            shapes.insert(format!("{}.{LORA_B}", layer.path), vec![layer.out_features, lora.rank]);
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
        Ok(TrainedTensors {
            files: TrainedFiles::Adapter(weights),
            shapes,
            lora_scale: lora.scale(),
            trained_tokens: &lora.trained_tokens,
        })
    }
}

impl<'a> TrainedTensors<'a> {
    fn of_checkpoint(checkpoint: &'a Checkpoint, lora_scale: f64, trained_tokens: &'a [u32]) -> Self {
        let shapes = checkpoint.parameters().map(|(name, shape)| (name.to_owned(), shape.to_vec())).collect();
        Self { files: TrainedFiles::Checkpoint(checkpoint), shapes, lora_scale, trained_tokens }
    }

    /// Writes these tensors merged into the base model's, or with no base as they are.
    fn write(&self, base: Option<&BaseModel>, folder: &Path, format: SaveFormat) -> Result<()> {
        let mut shapes: BTreeMap<&String, &[usize]> = BTreeMap::new();
        if let Some(BaseModel { weights, .. }) = base {
            shapes.extend(weights.names().map(|name| (name, weights.shape(name).unwrap_or_default())));
        }
        for (name, shape) in &self.shapes {
            let is_merged_away = base.is_some() && (name.contains(".lora_") || name.ends_with(TRAINABLE_TOKENS_SUFFIX));
            if !is_merged_away {
                shapes.insert(name, shape);
            }
        }
        let mut entries = Vec::new();
        for (name, shape) in shapes {
            let dtype = if name == FINAL_LOGITS_BIAS { DType::F32 } else { format.dtype };
            entries.push(Entry { name: name.clone(), dtype, shape: shape.to_vec() });
        }
        let mut tensors = entries.iter().map(|Entry { name, shape, dtype }| match base {
            Some(base) if !self.shapes.contains_key(name) => self.merged(base, name, shape)?.to_dtype(*dtype),
            _ => self.load(name, shape)?.to_dtype(*dtype),
        });
        let write = |entries: &[Entry], tensors: &mut dyn Iterator<Item = _>| {
            write_shards(folder, entries, tensors, format.max_shard_size)
        };
        match base {
            Some(base) => base.weights.files.write_like(&entries, &mut tensors, write),
            None => write(&entries, &mut tensors),
        }
    }

    /// One of the base model's tensors, with the adapter's part in it.
    fn merged(&self, base: &BaseModel, name: &str, shape: &[usize]) -> Result<Tensor> {
        let weight = base.weights.load(name, shape)?.to_dtype(DType::F32)?;
        if let Some(rows) = self.get_fp32(&trainable_tokens::parameter_name(name))? {
            trainable_tokens::replace_rows(&weight, self.trained_tokens, &rows)?;
        }
        let Some(layer) = name.strip_suffix(".weight") else { return Ok(weight) };
        if !base.spec.projections.iter().any(|projection| projection.path == layer) {
            return Ok(weight);
        }

        // `matrix` is a view of `weight` as `[out_features, in_features]`.
        let matrix = if base.spec.fan_in_fan_out { weight.transpose(0, 1)? } else { weight.clone() };
        if let Some(quantization) = base.quantization {
            matrix.copy_(&quantization.round(&matrix)?)?;
        }
        if let Some(lora_a) = self.get_fp32(&format!("{layer}.{LORA_A}"))?
            && let Some(lora_b) = self.get_fp32(&format!("{layer}.{LORA_B}"))?
        {
            matrix.addmm_(&lora_b, &lora_a, self.lora_scale)?;
        }
        Ok(weight)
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
