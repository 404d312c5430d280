//! Completions of a batch's prompts, from hasten's own decoder on the weights being trained.

use hasten::{Result, Sharding, refuse};
use hasten_models::{Generation, ModelImpl, hub_error};

use super::{Context, Setup};
use crate::data::Item;
use crate::placing::Workload;
use crate::rewards::Completion;

const DEFAULT_MAX_NEW_TOKENS: usize = 256;
/// More sequences at once make decoding no faster for each.
const MOST_SEQUENCES: usize = 512;

/// How to draw `group_size` completions at this temperature, with no filter of the model's generation config.
pub(super) fn sampling(setup: &Setup, temperature: f64, group_size: usize) -> Result<Generation> {
    let search = &setup.flags.search;
    if search.num_beams.is_some_and(|beams| beams > 1) {
        refuse!("GRPO samples its completions. Leave out --num-beams.");
    }
    let model = setup.pretrained;
    let mut generation = model.generation()?.unfiltered(temperature);
    generation.max_new_tokens = search.max_new_tokens.unwrap_or(DEFAULT_MAX_NEW_TOKENS);
    generation.min_new_tokens = search.min_new_tokens;
    generation.num_return_sequences = group_size;
    if let Some(token) = model.end_token() {
        generation.stop_at(token);
    }
    if let Some(code) = &setup.reading.usage.target_lang {
        generation.first_token = Some(model.tokenizer().language_token(code).map_err(hub_error)?);
    }
    generation.check()?;
    Ok(generation)
}

/// Each prompt's completions, in order. They depend on the seed and on the prompt's position in the batch, and not on
/// the rank that draws them. Every rank gets them all.
pub(super) fn generate(context: &Context, batch: &[Item], generation: &Generation) -> Result<Vec<Completion>> {
    let prompts: Vec<(usize, &Vec<u32>)> = batch.iter().map(|item| &item.sequences[0].source).enumerate().collect();
    let at_once = prompts_at_once(context, batch, generation)?;
    // The decoder takes new prompts as others end, so a rank's share is one call. With sharded weights, it can do so only
    // for hasten's own causal models.
    let model = context.pretrained;
    let refills = context.accelerator.sharding() != Sharding::Full
        || (!model.is_encoder_decoder() && model.implementation().model_impl() == ModelImpl::Native);
    let per_call = if refills { usize::MAX } else { at_once };
    let outputs = context.accelerator.evaluate_all(&prompts, per_call, |pass, share| {
        let prompts: Vec<Vec<u32>> = share.iter().map(|(_, prompt)| (*prompt).clone()).collect();
        let mut generation = generation.clone();
        generation.first_prompt = share[0].0;
        generation.batch_size = Some(at_once);
        context.model.generate(pass, &prompts, &generation, |_, _| Ok(()))
    })?;

    let tokenizer = context.pretrained.tokenizer();
    let completion = |ids: Vec<u32>| Ok(Completion { text: tokenizer.decode(&ids, true).map_err(hub_error)?, ids });
    outputs.into_iter().map(completion).collect()
}

/// As many as the memory has a KV cache for, and at least one.
fn prompts_at_once(context: &Context, prompts: &[Item], generation: &Generation) -> Result<usize> {
    let size = context.pretrained.model_size(context.load_options)?;
    let longest = prompts.iter().map(Item::tokens).max().unwrap_or(0);
    let fits = |count: &usize| {
        let workload = Workload {
            tokens: count * longest,
            longest,
            sequences: count * generation.num_return_sequences,
            max_new_tokens: generation.max_new_tokens,
            top_k: Some(0),
            is_scored: false,
        };
        context.budget.bytes.is_none_or(|spare| workload.bytes(&size, context.accelerator) <= spare)
    };
    let most = prompts.len().min(MOST_SEQUENCES / generation.num_return_sequences);
    Ok((1..=most).rev().find(fits).unwrap_or(1))
}
