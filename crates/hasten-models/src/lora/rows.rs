//! Rows of the embedding table and the head that are trained beside an adapter, as PEFT's `trainable_token_indices`.
//!
//! LoRA leaves both tables frozen. A model could then never learn to write a token whose row was never trained, such
//! as the end-of-turn token of a base model.

use std::rc::Rc;

use hasten::ops::LogitOffsets;
use hasten::torch::without_autocast;
use hasten::{Builder, DType, Device, Init, Parameter, Result, Tensor, WeightSource};

use crate::Pretrained;
use crate::architectures::{HEAD, Outline};
use crate::example::vector;
use crate::weights::Weights;

/// What PEFT puts after a table's name. Despite its name, the tensor holds the rows themselves.
pub(crate) const ROWS: &str = "token_adapter.trainable_tokens_delta";
/// The usual distance between rows is measured on this many.
const SAMPLE: usize = 1024;
/// A row is taken for untrained if it is nearer to another than this share of the usual distance.
const NEAR: f64 = 0.1;

/// The trained rows of one table.
#[derive(Clone)]
pub(crate) struct TokenRows {
    ids: Tensor,
    rows: Parameter,
    /// What the frozen table has in their place.
    frozen: Tensor,
}

/// Gives the rows their first values.
struct Start(Tensor);

impl WeightSource for Start {
    fn load(&self, _: &str, _: &[usize]) -> Result<Tensor> {
        self.0.copy()
    }
}

/// The name of the parameter that holds some rows of the table `weight`.
pub(crate) fn name_for(weight: &str) -> String {
    format!("{}{ROWS}", weight.trim_end_matches("weight"))
}

fn index(ids: &[u32], device: Device) -> Result<Tensor> {
    vector(&ids.iter().map(|id| i64::from(*id)).collect::<Vec<_>>(), device)
}

/// On the host, in 32 bits.
fn read_rows(weights: &Weights, table: &str, outline: &Outline, ids: &[u32]) -> Result<Tensor> {
    let table = weights.lend(table, &[outline.vocabulary, outline.width], false)?;
    table.index_select(0, &index(ids, Device::CPU)?)?.to_dtype(DType::F32)
}

/// Puts `rows` in place of the table's own.
pub(crate) fn replace_rows(table: &Tensor, ids: &[u32], rows: &Tensor) -> Result<()> {
    for (at, id) in ids.iter().enumerate() {
        table.narrow(0, *id as usize, 1)?.copy_(&rows.narrow(0, at, 1)?)?;
    }
    Ok(())
}

impl TokenRows {
    /// `saved` is an adapter that is continued, with the ids of the rows that it has. They come first in `ids`.
    pub(crate) fn load(
        (builder, device): (&Builder, Device),
        (base, outline): (&Weights, &Outline),
        table: &str,
        ids: &[u32],
        saved: Option<(&Weights, &[u32])>,
    ) -> Result<Self> {
        let name = name_for(table);
        let frozen = read_rows(base, table, outline, ids)?;
        let start = frozen.copy()?;
        if let Some((adapter, saved_ids)) = saved.filter(|(adapter, _)| adapter.shape(&name).is_some()) {
            start.narrow(0, 0, saved_ids.len())?.copy_(&adapter.load(&name, &[saved_ids.len(), outline.width])?)?;
        }
        let builder = builder.with_source(Some(Rc::new(Start(start)))).trainable(true);
        let rows = builder.parameter(&name, &[ids.len(), outline.width], Init::Constant(0.0))?;
        Ok(Self { ids: index(ids, device)?, rows, frozen: frozen.to(device, DType::F32)? })
    }

    fn change(&self) -> Result<Tensor> {
        self.rows.tensor().to_dtype(DType::F32)?.sub(&self.frozen)
    }

    /// `embedded` is what the frozen table has for `tokens`.
    pub(crate) fn embed(&self, tokens: &Tensor, embedded: &Tensor) -> Result<Tensor> {
        without_autocast(tokens.device(), || {
            let one_hot = tokens.unsqueeze(1)?.equal_to(&self.ids)?.to_dtype(DType::F32)?;
            embedded.add(&one_hot.matmul(&self.change()?)?.to(embedded.device(), embedded.dtype())?)
        })
    }

    /// What the logits from the frozen head lack, on the head's device.
    pub(crate) fn offsets(&self, states: &Tensor) -> Result<LogitOffsets> {
        let device = states.device();
        let values = without_autocast(device, || {
            states.to_dtype(DType::F32)?.linear(&self.change()?.to(device, DType::F32)?, None)
        })?;
        Ok(LogitOffsets::new(self.ids.to(device, DType::I64)?, values))
    }
}

impl Pretrained {
    /// Those of `tokens` whose rows in the head were never trained. It downloads the weights if need be.
    ///
    /// Such a row is still zero or the mean that it started as, or has only ever been pushed along with its twins.
    pub fn untrained_tokens(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        if tokens.is_empty() {
            return Ok(Vec::new());
        }
        let outline = &self.outline;
        let (weights, is_tied) = Weights::of_model(&self.base, outline)?;
        let table = if is_tied { outline.embedding_names[0] } else { HEAD };
        let read = |ids: &[u32]| read_rows(&weights, table, outline, ids);
        let vocabulary = outline.vocabulary as u32;

        let sample: Vec<u32> = (0..vocabulary).step_by(outline.vocabulary.div_ceil(SAMPLE)).collect();
        let sample_rows = read(&sample)?;
        let mean = sample_rows.sum_over(&[0], true)?.scale((sample.len() as f64).recip())?;
        let squared_distances = |rows: &Tensor, row: &Tensor| rows.sub(row)?.square()?.sum_over(&[1], false);
        let usual = squared_distances(&sample_rows, &mean)?.mean()?.item()?;

        let added = self.tokenizer.added_tokens().into_iter().map(|token| token.id);
        let others: Vec<u32> = added.filter(|id| *id < vocabulary).collect();
        let landmarks = Tensor::cat(&[read(&others)?, mean.zeros_like()?, mean], 0)?;
        let mut untrained = Vec::new();
        for &token in tokens {
            let distances = squared_distances(&landmarks, &read(&[token])?)?.to_vec::<f64>()?;
            let is_near =
                |(at, distance): (usize, &f64)| others.get(at) != Some(&token) && *distance < NEAR * NEAR * usual;
            if distances.iter().enumerate().any(is_near) {
                untrained.push(token);
            }
        }
        Ok(untrained)
    }
}
