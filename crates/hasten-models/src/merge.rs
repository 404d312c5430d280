//! From an adapter or a checkpoint to a plain model, one tensor at a time.

use std::collections::BTreeSet;
use std::path::Path;

use hasten::internal::{Entry, write_tensors};
use hasten::{Checkpoint, DType, Result, Tensor, WeightSource, refuse};

use crate::Pretrained;
use crate::architectures::HEAD;
use crate::weights::{WEIGHTS_FILE, Weights};

/// What training has changed.
#[doc(hidden)]
pub enum Trained<'a> {
    /// The adapter that the model itself is.
    SavedAdapter,
    /// With the scale of its adapter, if it is of one.
    Checkpoint(&'a Checkpoint, Option<f64>),
}

/// Writes a checkpoint's parameters as `model.safetensors`.
#[doc(hidden)]
pub fn write_checkpoint_weights(checkpoint: &Checkpoint, folder: &Path, dtype: DType) -> Result<()> {
    let entries: Vec<_> = checkpoint
        .parameters()
        .map(|(name, shape)| Entry { name: name.to_owned(), dtype, shape: shape.to_vec() })
        .collect();
    let mut tensors = entries.iter().map(|entry| checkpoint.weight(&entry.name)?.to_dtype(dtype));
    write_tensors(&folder.join(WEIGHTS_FILE), &entries, &mut tensors)
}

impl Pretrained {
    /// Writes a folder that transformers loads by itself.
    #[doc(hidden)]
    pub fn merge(&self, trained: &Trained, folder: &Path, dtype: DType) -> Result<()> {
        let is_tied = match (trained, &self.adapter) {
            (Trained::Checkpoint(checkpoint, None), _) => {
                write_checkpoint_weights(checkpoint, folder, dtype)?;
                checkpoint.parameters().all(|(name, _)| name != HEAD)
            }
            (Trained::Checkpoint(checkpoint, Some(scale)), _) => {
                let names = checkpoint.parameters().map(|(name, _)| name.to_owned()).collect();
                self.write_adapted(&names, &|name, _| checkpoint.weight(name), *scale, folder, dtype)?
            }
            (Trained::SavedAdapter, Some((files, lora))) => {
                let weights = Weights::of_adapter(files)?;
                let names = lora.adapted(&self.outline).flat_map(|shape| matrices(&shape.path)).collect();
                let load = |name: &str, [rows, columns]: [Option<usize>; 2]| {
                    weights.load(name, &[rows.unwrap_or(lora.rank), columns.unwrap_or(lora.rank)])
                };
                let is_tied = self.write_adapted(&names, &load, lora.scale(), folder, dtype)?;
                weights.check_all_read().map(|()| is_tied)?
            }
            (Trained::SavedAdapter, None) => {
                refuse!("{} is already a plain model. Name an adapter or a checkpoint.", self.base.name())
            }
        };
        self.full_form(is_tied, dtype)?.write(folder, Some(self.tokenizer()))
    }

    /// `load` is told the size that is not the rank. It gives whether the head is tied.
    fn write_adapted(
        &self,
        names: &BTreeSet<String>,
        load: &Load,
        scale: f64,
        folder: &Path,
        dtype: DType,
    ) -> Result<bool> {
        let (base, is_tied) = Weights::of_model(&self.base, &self.outline)?;
        let entry = |name: String| Entry { shape: base.shape(&name).unwrap_or_default().to_vec(), name, dtype };
        let entries: Vec<_> = base.names().into_iter().map(entry).collect();
        let mut tensors = entries.iter().map(|Entry { name, shape, .. }| {
            let weight = base.load(name, shape)?.to_dtype(DType::F32)?;
            let adapter = name.strip_suffix(".weight").map(matrices).filter(|[a, _]| names.contains(a));
            if let (Some([a, b]), [outputs, inputs]) = (adapter, &shape[..]) {
                let (a, b) = (load(&a, [None, Some(*inputs)])?, load(&b, [Some(*outputs), None])?);
                weight.addmm_(&b.to_dtype(DType::F32)?, &a.to_dtype(DType::F32)?, scale)?;
            }
            weight.to_dtype(dtype)
        });
        write_tensors(&folder.join(WEIGHTS_FILE), &entries, &mut tensors).map(|()| is_tied)
    }
}

type Load<'a> = dyn Fn(&str, [Option<usize>; 2]) -> Result<Tensor> + 'a;

fn matrices(layer: &str) -> [String; 2] {
    ["A", "B"].map(|letter| format!("{layer}.lora_{letter}.weight"))
}
