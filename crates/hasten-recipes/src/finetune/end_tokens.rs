//! Seeing to it that a causal model stops where its answers ended.

use hasten::Result;
use hasten_models::{Pretrained, Task, Usage};

use super::announce::say;
use super::plan::TrainingPlan;
use crate::data::Survey;
use crate::data::remarks::{MOST_NAMED, list};

fn spellings(model: &Pretrained, tokens: &[u32]) -> Option<String> {
    let spelling = |token: &u32| format!("{:?}", model.tokenizer().decode(&[*token], false).unwrap_or_default());
    list(tokens.iter().map(spelling).collect(), MOST_NAMED)
}

/// Adds to `usage` the tokens that end answers and that the model's generation config lacks, and returns them.
pub(super) fn add_end_tokens(model: &Pretrained, survey: &Survey, usage: &mut Usage) -> Result<Vec<u32>> {
    let known = model.stop_tokens()?;
    let new: Vec<u32> = survey.end_tokens.iter().copied().filter(|token| !known.contains(token)).collect();
    if let Some(spellings) = spellings(model, &new) {
        say(format_args!("Notice: answers end with {spellings}, so the saved generation config will stop there too"));
    }
    usage.end_tokens.extend(&new);
    Ok(new)
}

/// Has the adapter train the rows of tokens that the frozen model cannot have learnt to write. This reads weights.
pub(super) fn set_trained_tokens(plan: &mut TrainingPlan, survey: &Survey) -> Result<()> {
    let Some(lora) = &mut plan.load_options.lora else { return Ok(()) };
    let model = &plan.pretrained;
    if let Some(earlier) = &plan.earlier {
        lora.trained_tokens = earlier.trained_tokens();
        // Those were added tokens. Loading the checkpoint says that this run lacks them.
        lora.trained_tokens.retain(|token| (*token as usize) < model.vocab_size());
        return Ok(());
    }
    if model.task() != Task::Causal {
        return Ok(());
    }
    let added = model.tokenizer().added_tokens().into_iter().map(|token| token.id);
    let written: Vec<u32> = added.filter(|token| survey.trains_token(*token)).collect();
    let mut tokens = model.untrained_tokens(&written)?;
    tokens.extend(plan.new_end_tokens.iter().filter(|token| Some(**token) != model.end_token()));
    tokens.sort_unstable();
    tokens.dedup();
    tokens.retain(|token| !lora.trained_tokens.contains(token));
    if let Some(spellings) = spellings(model, &tokens) {
        say(format_args!(
            "Notice: the model has not learnt to write {spellings}, so the adapter also trains its rows in the \
             embedding table and the head"
        ));
    }
    lora.trained_tokens.extend(tokens);
    Ok(())
}
