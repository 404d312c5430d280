//! Rows of the embedding table and the head that are trained beside an adapter, as PEFT's `trainable_token_indices`.
//!
//! LoRA leaves both tables frozen. A model could then never learn to write a token whose row was never trained, such
//! as the end-of-turn token of a base model.

use std::rc::Rc;

use hasten::ops::LogitOffsets;
use hasten::torch::without_autocast;
use hasten::{Builder, DType, Device, Init, Parameter, Result, Tensor, WeightSource};

use super::InitialValue;
use crate::Pretrained;
use crate::architectures::ModelSpec;
use crate::indices::index_tensor;
use crate::stored_weights::StoredWeights;

/// What PEFT puts after a table's name. Despite its name, the tensor holds the rows themselves.
pub(crate) const TRAINABLE_TOKENS_SUFFIX: &str = "token_adapter.trainable_tokens_delta";
/// The usual distance between rows is measured on this many rows.
const SAMPLED_ROWS: usize = 1024;
/// A row is taken for untrained if it is nearer to another than this share of the usual distance.
const UNTRAINED_DISTANCE: f64 = 0.1;

/// The trained rows of one table.
#[derive(Clone)]
pub(crate) struct TrainableTokens {
    ids: Tensor,
    rows: Parameter,
    /// What the frozen table has in their place.
    frozen: Tensor,
}

/// The name of the parameter that holds some rows of the table `weight`.
pub(crate) fn parameter_name(weight: &str) -> String {
    format!("{}{TRAINABLE_TOKENS_SUFFIX}", weight.trim_end_matches("weight"))
}

fn id_tensor(ids: &[u32], device: Device) -> Result<Tensor> {
    index_tensor(&ids.iter().map(|id| i64::from(*id)).collect::<Vec<_>>(), device)
}

/// The rows of a stored table, on the host and in 32 bits.
fn read_rows(weights: &StoredWeights, table: &str, spec: &ModelSpec, ids: &[u32]) -> Result<Tensor> {
    let table = weights.lend(table, &[spec.vocab_size, spec.hidden_size], false)?;
    table.index_select(0, &id_tensor(ids, Device::CPU)?)?.to_dtype(DType::F32)
}

/// Puts `rows` in place of the table's own.
pub(crate) fn replace_rows(table: &Tensor, ids: &[u32], rows: &Tensor) -> Result<()> {
    for (index, id) in ids.iter().enumerate() {
        table.narrow(0, *id as usize, 1)?.copy_(&rows.narrow(0, index, 1)?)?;
    }
    Ok(())
}

impl TrainableTokens {
    /// How far training has moved the rows.
    fn delta(&self) -> Result<Tensor> {
        self.rows.tensor().to_dtype(DType::F32)?.sub(&self.frozen)
    }

    /// Corrects `embeds`, which the frozen table gave for `input_ids`.
    pub(crate) fn update_embeds(&self, input_ids: &Tensor, embeds: &Tensor) -> Result<Tensor> {
        without_autocast(input_ids.device(), || {
            let one_hot = input_ids.unsqueeze(1)?.equal_to(&self.ids)?.to_dtype(DType::F32)?;
            embeds.add(&one_hot.matmul(&self.delta()?)?.to(embeds.device(), embeds.dtype())?)
        })
    }

    /// What the logits from the frozen head lack, on the head's device.
    pub(crate) fn logit_offsets(&self, hidden_states: &Tensor) -> Result<LogitOffsets> {
        let device = hidden_states.device();
        let values = without_autocast(device, || {
            hidden_states.to_dtype(DType::F32)?.linear(&self.delta()?.to(device, DType::F32)?, None)
        })?;
        Ok(LogitOffsets::new(self.ids.to(device, DType::I64)?, values))
    }
}

impl Pretrained {
    /// Makes the rows `ids` of `table` trainable. Those that a saved adapter has already trained come first in `ids`.
    pub(crate) fn load_trainable_tokens(
        &self,
        builder: &Builder,
        device: Device,
        stored: &StoredWeights,
        table: &str,
        ids: &[u32],
    ) -> Result<TrainableTokens> {
        let name = parameter_name(table);
        let hidden_size = self.spec.hidden_size;
        let frozen = read_rows(stored, table, &self.spec, ids)?;
        let initial = frozen.copy()?;
        if let Some(saved) = self.adapter()
            && let Some(adapter_weights) = &stored.adapter
            && adapter_weights.shape(&name).is_some()
        {
            let num_saved = saved.trained_tokens.len();
            initial.narrow(0, 0, num_saved)?.copy_(&adapter_weights.load(&name, &[num_saved, hidden_size])?)?;
        }
        let builder = builder.with_source(Some(Rc::new(InitialValue(initial)))).trainable(true);
        let rows = builder.parameter(&name, &[ids.len(), hidden_size], Init::Constant(0.0))?;
        Ok(TrainableTokens { ids: id_tensor(ids, device)?, rows, frozen: frozen.to(device, DType::F32)? })
    }

    /// The `tokens` whose rows in the head were never trained. It downloads the weights if need be.
    ///
    /// Such a row is still zero or the mean that it started as, or has only ever been pushed along with its twins.
    pub fn untrained_tokens(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        if tokens.is_empty() {
            return Ok(Vec::new());
        }
        let spec = &self.spec;
        let weights = StoredWeights::open(self)?;
        let table = if weights.is_tied { spec.embedding_name() } else { spec.head_name() };
        let read = |ids: &[u32]| read_rows(&weights, table, spec, ids);
        let vocab_size = spec.vocab_size as u32;

        let sample: Vec<u32> = (0..vocab_size).step_by(spec.vocab_size.div_ceil(SAMPLED_ROWS)).collect();
        let sample_rows = read(&sample)?;
        let mean = sample_rows.sum_over(&[0], true)?.scale((sample.len() as f64).recip())?;
        let usual_squared_distance = squared_distances(&sample_rows, &mean)?.mean()?.item()?;
        let threshold = UNTRAINED_DISTANCE * UNTRAINED_DISTANCE * usual_squared_distance;

        // An untrained row is near another added token's, or zero, or the mean.
        let added_ids: Vec<u32> =
            self.tokenizer.added_tokens().into_iter().map(|token| token.id).filter(|id| *id < vocab_size).collect();
        let references = Tensor::cat(&[read(&added_ids)?, mean.zeros_like()?, mean], 0)?;
        let mut untrained = Vec::new();
        for &token in tokens {
            let distances = squared_distances(&references, &read(&[token])?)?.to_vec::<f64>()?;
            let is_near_another =
                |(index, distance): (usize, &f64)| added_ids.get(index) != Some(&token) && *distance < threshold;
            if distances.iter().enumerate().any(is_near_another) {
                untrained.push(token);
            }
        }
        Ok(untrained)
    }
}

fn squared_distances(rows: &Tensor, row: &Tensor) -> Result<Tensor> {
    rows.sub(row)?.square()?.sum_over(&[1], false)
}
