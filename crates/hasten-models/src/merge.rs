//! From an adapter or a checkpoint to a plain model, one tensor at a time.

use std::collections::BTreeMap;
use std::path::Path;

use hasten::internal::{Entry, write_tensors};
use hasten::{Checkpoint, DType, Result, Tensor, WeightSource, refuse};

use crate::architectures::{HEAD, LOGITS_BIAS};
use crate::weights::{WEIGHTS_FILE, Weights};
use crate::{Pretrained, Usage};

/// What training has changed.
#[doc(hidden)]
pub enum Trained<'a> {
    /// The adapter that the model itself is.
    SavedAdapter,
    /// With the scale of its adapter, if it is of one.
    Checkpoint(&'a Checkpoint, Option<f64>),
}

/// Trained tensors, each of which replaces one of the model's or is half of an adapter on it.
struct Changes<'a> {
    shapes: BTreeMap<String, Vec<usize>>,
    load: &'a dyn Fn(&str, &[usize]) -> Result<Tensor>,
    scale: f64,
}

/// Writes a checkpoint's parameters as `model.safetensors`.
#[doc(hidden)]
pub fn write_checkpoint_weights(checkpoint: &Checkpoint, folder: &Path, dtype: DType) -> Result<()> {
    let changes = Changes { shapes: shapes_in(checkpoint), load: &|name, _| checkpoint.weight(name), scale: 0.0 };
    changes.write(None, false, folder, dtype)
}

fn shapes_in(checkpoint: &Checkpoint) -> BTreeMap<String, Vec<usize>> {
    checkpoint.parameters().map(|(name, shape)| (name.to_owned(), shape.to_vec())).collect()
}

impl Pretrained {
    /// Writes a folder that transformers loads by itself.
    #[doc(hidden)]
    pub fn merge(&self, trained: &Trained, usage: Usage, folder: &Path, dtype: DType) -> Result<()> {
        let adapter;
        let changes = match (trained, &self.adapter) {
            (Trained::Checkpoint(checkpoint, scale), _) => Changes {
                shapes: shapes_in(checkpoint),
                load: &|name, _| checkpoint.weight(name),
                scale: scale.unwrap_or(0.0),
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
                shapes.iter().try_for_each(|(name, shape)| adapter.load(name, shape).map(drop))?;
                adapter.check_all_read()?;
                Changes { shapes, load: &|name, shape| adapter.load(name, shape), scale: lora.scale() }
            }
            (Trained::SavedAdapter, None) => {
                refuse!("{} is already a plain model. Name an adapter or a checkpoint.", self.base.name())
            }
        };
        // A full checkpoint lacks only what is never trained.
        let is_whole = matches!(trained, Trained::Checkpoint(_, None)) && !self.outline.has_logits_bias;
        let base = (!is_whole).then(|| Weights::of_model(&self.base, &self.outline)).transpose()?;
        changes.write(base.as_ref().map(|(weights, _)| weights), self.outline.is_transposed, folder, dtype)?;
        let is_tied = base.map_or(!changes.shapes.contains_key(HEAD), |(_, is_tied)| is_tied);
        self.full_form(is_tied, dtype, usage)?.write(folder)
    }
}

impl Changes<'_> {
    fn write(&self, base: Option<&Weights>, is_transposed: bool, folder: &Path, dtype: DType) -> Result<()> {
        let of_base =
            base.into_iter().flat_map(|base| base.names().map(|name| (name, base.shape(name).unwrap_or_default())));
        let replacements = self.shapes.iter().filter(|(name, _)| base.is_none() || !name.contains(".lora_"));
        let shapes: BTreeMap<&String, &[usize]> =
            of_base.chain(replacements.map(|(name, shape)| (name, &shape[..]))).collect();
        let entry = |(name, shape): (&String, &[usize])| Entry {
            name: name.clone(),
            dtype: if name == LOGITS_BIAS { DType::F32 } else { dtype },
            shape: shape.to_vec(),
        };
        let entries: Vec<_> = shapes.into_iter().map(entry).collect();
        let mut tensors = entries.iter().map(|Entry { name, shape, dtype }| {
            let Some(base) = base.filter(|_| !self.shapes.contains_key(name)) else {
                return (self.load)(name, shape)?.to_dtype(*dtype);
            };
            let weight = base.load(name, shape)?.to_dtype(DType::F32)?;
            let matrix =
                |name: String| Some((self.load)(&name, self.shapes.get(&name)?).and_then(|it| it.to_dtype(DType::F32)));
            if let Some([Some(a), Some(b)]) = name.strip_suffix(".weight").map(|layer| matrices(layer).map(matrix)) {
                if is_transposed { weight.transpose(0, 1)? } else { weight.clone() }.addmm_(&b?, &a?, self.scale)?;
            }
            weight.to_dtype(*dtype)
        });
        write_tensors(&folder.join(WEIGHTS_FILE), &entries, &mut tensors)
    }
}

fn matrices(layer: &str) -> [String; 2] {
    ["A", "B"].map(|letter| format!("{layer}.lora_{letter}.weight"))
}
