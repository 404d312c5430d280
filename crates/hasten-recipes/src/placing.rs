//! The flags that make a frozen model smaller or spread it out, and the room that it needs to run.

use std::str::FromStr;

use clap::Args;
use hasten::dispatch::{Budgets, Place, Room, Strategy, parse_budgets};
use hasten::ops::{AttentionChoice, padded_size, scores_per_token};
use hasten::{Accelerator, DeviceHandle, Precision, Quantization, Result};
use hasten_models::{ModelSize, Pretrained};

use crate::finetune::announce::say;
use crate::finetune::memory::saturating_sum;

const LARGEST_MAP: u64 = 1 << 20;
/// The KV cache grows in steps of this many tokens.
const SPARE_TOKENS: usize = 64;

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct PlaceFlags {
    /// Round the frozen weights of the blocks as they load: int8, nf4 or none [default: as an adapter was trained,
    /// or nf4 for a model that is stored so]
    #[arg(long, value_name = "TYPE", value_parser = QuantizationChoice::from_str, help_heading = "Large models")]
    quantize: Option<QuantizationChoice>,
    /// Spread the frozen weights over devices, cpu and disk: auto, balanced, balanced_low_0, sequential, or a map
    /// as NAME=PLACE,... or in JSON or a JSON file
    #[arg(long, value_name = "MAP", value_parser = parse_map, help_heading = "Large models")]
    device_map: Option<Strategy>,
    /// What the model may take in each place, such as cpu=8GB,0=16GiB. It implies --device-map auto
    #[arg(long, value_name = "PLACE=SIZE,...", value_parser = parse_budgets, help_heading = "Large models")]
    max_memory: Option<Budgets>,
}

/// A quantisation, or none.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuantizationChoice(pub(crate) Option<Quantization>);

impl FromStr for QuantizationChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        if name == "none" {
            return Ok(Self(None));
        }
        name.parse().map(|kind| Self(Some(kind))).map_err(|_| "it must be int8 or nf4, or none".to_owned())
    }
}

/// What the user asked for, or else what the adapter was trained with.
pub(crate) fn choose_quantization(
    asked: Option<QuantizationChoice>,
    trained: Option<Quantization>,
) -> Option<Quantization> {
    let Some(QuantizationChoice(asked)) = asked else {
        if let Some(trained) = trained {
            say(format_args!("Quantisation: {trained} (as the adapter was trained)"));
        }
        return trained;
    };
    if let Some(trained) = trained
        && asked != Some(trained)
    {
        say(format_args!("Warning: the adapter was trained on {trained} weights, and may answer worse on others"));
    }
    asked
}

fn parse_map(text: &str) -> Result<Strategy, String> {
    let size = match std::fs::metadata(text) {
        // A bare word is a strategy, even if a file has that name.
        Ok(file) if text.contains(['.', '/']) => file.len(),
        _ => return text.parse(),
    };
    if size > LARGEST_MAP {
        return Err("a device map may hold at most 1 MiB. Is this the right file?".to_owned());
    }
    let json = fs_err::read_to_string(text).map_err(|error| format!("{error}. It must be a JSON file in UTF-8."))?;
    json.trim_start_matches('\u{feff}')
        .trim()
        .parse()
        .map(Strategy::Explicit)
        .map_err(|problem: String| problem.chars().take(200).collect())
}

impl PlaceFlags {
    /// Lets `--quantize` win over what an adapter was trained with, and says which it is.
    pub(crate) fn settle_quantization(&self, model: &mut Pretrained) {
        let chosen = choose_quantization(self.quantize, model.usage().quantization);
        if chosen.is_none() && self.quantize.is_some() {
            model.forget_quantization();
        }
    }

    pub(crate) fn quantization(&self, model: &Pretrained) -> Option<Quantization> {
        match self.quantize {
            Some(QuantizationChoice(asked)) => asked,
            None => model.usage().quantization,
        }
    }

    /// `None` if no device map is asked for.
    pub(crate) fn budgets(&self, accelerator: &Accelerator) -> Result<Option<Budgets>> {
        if self.device_map.is_none() && self.max_memory.is_none() {
            return Ok(None);
        }
        Ok(Some(accelerator.budgets(&self.max_memory.clone().unwrap_or_default())?))
    }

    pub(crate) fn named_places(&self) -> impl Iterator<Item = Place> {
        let mapped = if let Some(Strategy::Explicit(map)) = &self.device_map { &map.0[..] } else { &[] };
        mapped.iter().map(|(_, place)| *place).chain(self.max_memory.iter().flat_map(|budgets| budgets.keys().copied()))
    }

    pub(crate) fn strategy(&self) -> Strategy {
        self.device_map.clone().unwrap_or_default()
    }
}

/// The most that a model runs at once, with no gradients.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Workload {
    pub(crate) tokens: usize,
    pub(crate) longest: usize,
    /// The sequences that are generated together, with each beam as one.
    pub(crate) sequences: usize,
    pub(crate) max_new_tokens: usize,
    /// The tokens that sampling chooses among, of which 0 is all. `None` if nothing is sampled.
    pub(crate) top_k: Option<usize>,
    /// Whether the loss is computed.
    pub(crate) is_scored: bool,
}

impl Workload {
    /// All of the workload's room, on one device.
    pub(crate) fn bytes(self, model: &ModelSize, accelerator: &Accelerator) -> u64 {
        let room = self.room(model, accelerator.precision(), accelerator.device());
        // A decoder's blocks also cache its encoder's keys.
        room.activations.saturating_add(room.cache.saturating_mul(2 * model.blocks))
    }

    pub(crate) fn room(self, model: &ModelSize, precision: Precision, handle: &DeviceHandle) -> Room {
        let device = handle.device();
        let tokens = padded_size(self.tokens, device) as u64;
        let sequences = self.sequences as u64;

        // Where attention holds scores at all, they pass through three tensors.
        let holds_scores = model.attention(self.longest).into_iter().any(|(_, shape)| {
            let choice = AttentionChoice::of(shape.with_dropout(false), precision.compute_dtype(), handle);
            !choice.is_ok_and(|choice| choice.floats_per_score() == 0)
        });
        let floats_per_score = if holds_scores { 3 } else { 0 };
        let scores = scores_per_token(self.longest, device).saturating_mul(floats_per_score * model.num_heads);
        let block_activations = tokens.saturating_mul(model.block_activations.saturating_add(scores)).saturating_mul(4);

        let context = self.longest.saturating_add(self.max_new_tokens).min(1 << 40);
        let kv_cache_per_block = sequences
            .saturating_mul((padded_size(context, device) + SPARE_TOKENS) as u64)
            .saturating_mul(model.kv_cache_per_token)
            .saturating_mul(precision.compute_dtype().size() as u64)
            .saturating_add(sequences.saturating_mul(model.recurrent_state / model.blocks.max(1)).saturating_mul(4));

        // The next token's logits pass through three tensors. Sampling sorts its candidates, weighs them and adds them up.
        let candidates = match self.top_k {
            None => 0,
            Some(0) => model.vocab_size,
            Some(top_k) => model.vocab_size.min(top_k as u64),
        };
        let next_token_logits = sequences.saturating_mul(model.vocab_size * 12 + candidates * 28);
        let scored_logits = if self.is_scored { tokens.saturating_mul(model.vocab_size) } else { 0 };
        let operations =
            Room::for_operations(device, model.largest_matrix, model.quantization.is_some(), scored_logits);

        let mut room = Room::default();
        // A block's KV cache is copied as it grows.
        room.activations = saturating_sum([block_activations, next_token_logits, kv_cache_per_block, operations]);
        room.cache = kv_cache_per_block;
        room
    }
}
