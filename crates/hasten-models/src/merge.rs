//! From an adapter or a checkpoint to a plain model, one tensor at a time.

use std::collections::BTreeMap;
use std::path::Path;

use hasten::internal::{Entry, write_tensors};
use hasten::{Checkpoint, DType, Quantization, Result, Tensor, WeightSource, refuse};

use crate::architectures::{HEAD, LOGITS_BIAS, Outline};
use crate::lora::rows::{self, ROWS};
use crate::weights::{WEIGHTS_FILE, Weights};
use crate::{Pretrained, Usage};

/// What training has changed.
#[doc(hidden)]
pub enum Trained<'a> {
    /// The adapter that the model itself is.
    SavedAdapter,
    /// With the scale of its adapter, if it is of one, and the tokens whose rows that trains.
    Checkpoint(&'a Checkpoint, Option<f64>, Vec<u32>),
}

/// Trained tensors, each of which replaces one of the model's or is half of an adapter on it.
struct Changes<'a> {
    shapes: BTreeMap<String, Vec<usize>>,
    load: &'a dyn Fn(&str, &[usize]) -> Result<Tensor>,
    scale: f64,
    trained_tokens: &'a [u32],
}

/// The model that was trained from.
struct Base<'a> {
    weights: Weights,
    outline: &'a Outline,
    /// The adapter was trained over weights that were rounded so, and belongs with those.
    quantization: Option<Quantization>,
}

/// Writes a checkpoint's parameters as `model.safetensors`.
#[doc(hidden)]
pub fn write_checkpoint_weights(checkpoint: &Checkpoint, folder: &Path, dtype: DType) -> Result<()> {
    let load = &|name: &str, _: &[usize]| checkpoint.weight(name);
    Changes { shapes: shapes_in(checkpoint), load, scale: 0.0, trained_tokens: &[] }.write(None, folder, dtype)
}

fn shapes_in(checkpoint: &Checkpoint) -> BTreeMap<String, Vec<usize>> {
    checkpoint.parameters().map(|(name, shape)| (name.to_owned(), shape.to_vec())).collect()
}

impl Pretrained {
    /// Writes a folder that transformers loads by itself.
    #[doc(hidden)]
    pub fn merge(&self, trained: &Trained, mut usage: Usage, folder: &Path, dtype: DType) -> Result<()> {
        let adapter;
        let changes = match (trained, &self.adapter) {
            (Trained::Checkpoint(checkpoint, scale, trained_tokens), _) => Changes {
                shapes: shapes_in(checkpoint),
                load: &|name, _| checkpoint.weight(name),
                scale: scale.unwrap_or(0.0),
                trained_tokens,
            },
            (Trained::SavedAdapter, Some((files, lora))) => {
                adapter = Weights::of_adapter(files)?;
                let mut shapes = BTreeMap::new();
                for layer in lora.adapted(&self.outline) {
                    shapes.extend(
                        matrices(&layer.path)
                            .into_iter()
                            .zip([vec![lora.rank, layer.inputs], vec![layer.outputs, lora.rank]]),
                    );
                }
                let of_labels = adapter
                    .names()
                    .filter(|name| self.outline.label_layers.iter().any(|layer| name.starts_with(layer)));
                shapes.extend(of_labels.map(|name| (name.clone(), adapter.shape(name).unwrap_or_default().to_vec())));
                let of_rows = adapter.names().filter(|name| name.ends_with(ROWS));
                shapes.extend(of_rows.map(|name| (name.clone(), vec![lora.trained_tokens.len(), self.outline.width])));
                shapes.iter().try_for_each(|(name, shape)| adapter.load(name, shape).map(drop))?;
                adapter.check_all_read()?;
                Changes {
                    shapes,
                    load: &|name, shape| adapter.load(name, shape),
                    scale: lora.scale(),
                    trained_tokens: &lora.trained_tokens,
                }
            }
            (Trained::SavedAdapter, None) => {
                refuse!("{} is already a plain model. Name an adapter or a checkpoint.", self.base.name())
            }
        };
        // A full checkpoint lacks only what is never trained.
        let is_whole = matches!(trained, Trained::Checkpoint(_, None, _)) && !self.outline.has_logits_bias;
        let base = (!is_whole).then(|| Weights::of_model(&self.base, &self.outline)).transpose()?;
        let is_tied = base.as_ref().map_or(!changes.shapes.contains_key(HEAD), |(_, is_tied)| *is_tied);
        let quantization = usage.quantization.take();
        let base = base.map(|(weights, _)| Base { weights, outline: &self.outline, quantization });
        changes.write(base.as_ref(), folder, dtype)?;
        self.full_form(is_tied, dtype, usage)?.write(folder)
    }
}

impl Changes<'_> {
    fn write(&self, base: Option<&Base>, folder: &Path, dtype: DType) -> Result<()> {
        let mut shapes: BTreeMap<&String, &[usize]> = BTreeMap::new();
        if let Some(Base { weights, .. }) = base {
            shapes.extend(weights.names().map(|name| (name, weights.shape(name).unwrap_or_default())));
        }
        let is_of_adapter = |name: &str| name.contains(".lora_") || name.ends_with(ROWS);
        let replacements = self.shapes.iter().filter(|(name, _)| base.is_none() || !is_of_adapter(name));
        shapes.extend(replacements.map(|(name, shape)| (name, &shape[..])));
        let entry = |(name, shape): (&String, &[usize])| Entry {
            name: name.clone(),
            dtype: if name == LOGITS_BIAS { DType::F32 } else { dtype },
            shape: shape.to_vec(),
        };
        let entries: Vec<_> = shapes.into_iter().map(entry).collect();
        let mut tensors = entries.iter().map(|Entry { name, shape, dtype }| match base {
            Some(base) if !self.shapes.contains_key(name) => self.merged(base, name, shape)?.to_dtype(*dtype),
            _ => (self.load)(name, shape)?.to_dtype(*dtype),
        });
        write_tensors(&folder.join(WEIGHTS_FILE), &entries, &mut tensors)
    }

    /// One of the base's tensors, with the adapter's part in it.
    fn merged(&self, base: &Base, name: &str, shape: &[usize]) -> Result<Tensor> {
        let weight = base.weights.load(name, shape)?.to_dtype(DType::F32)?;
        if let Some(trained) = self.trained(&rows::name_for(name))? {
            rows::replace_rows(&weight, self.trained_tokens, &trained)?;
        }
        let is_projection = |layer: &&str| base.outline.projections.iter().any(|shape| shape.path == *layer);
        let Some(layer) = name.strip_suffix(".weight").filter(is_projection) else { return Ok(weight) };

        let matrix = if base.outline.is_transposed { weight.transpose(0, 1)? } else { weight.clone() };
        if let Some(quantization) = base.quantization {
            matrix.copy_(&quantization.round(&matrix)?)?;
        }
        let [a, b] = matrices(layer);
        if let (Some(a), Some(b)) = (self.trained(&a)?, self.trained(&b)?) {
            matrix.addmm_(&b, &a, self.scale)?;
        }
        Ok(weight)
    }

    fn trained(&self, name: &str) -> Result<Option<Tensor>> {
        self.shapes.get(name).map(|shape| (self.load)(name, shape)?.to_dtype(DType::F32)).transpose()
    }
}

fn matrices(layer: &str) -> [String; 2] {
    ["A", "B"].map(|letter| format!("{layer}.lora_{letter}.weight"))
}
