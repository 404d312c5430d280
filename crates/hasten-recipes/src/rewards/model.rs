//! A reward model: a classifier with one output, which scores a prompt with its completion.

use std::cell::Cell;
use std::time::SystemTime;

use hasten::{Result, refuse};
use hasten_models::{Chat, Example, Labels, Quoter, hub_error};
use serde_json::{Map, Value, json};

use super::Group;
use crate::data::{Item, sequences_of};
use crate::finetune::announce::say;
use crate::frozen_model::FrozenModel;
use crate::objectives::{Context, Setup};

pub(super) struct RewardModel {
    pub(super) frozen: FrozenModel,
    /// A completion that spells a special token must not be read as one.
    quoter: Quoter,
    /// The time that a template is told.
    started: SystemTime,
    has_warned_of_length: Cell<bool>,
}

impl RewardModel {
    pub(super) fn open(setup: &Setup, name: &str) -> Result<Self> {
        let frozen = FrozenModel::open(setup, "--reward", name)?;
        if frozen.pretrained.labels() != Some(&Labels::Value) {
            refuse!(
                "--reward: {name} is no reward model, which is a sequence classifier with one output. To use another \
                 model, call it from a Python function."
            );
        }
        let special = frozen.pretrained.tokenizer().added_tokens().into_iter().filter(|token| token.is_special);
        let spellings: Vec<String> = special.map(|token| token.text).collect();
        let quoter = Quoter::new(spellings.iter().map(String::as_str)).map_err(hub_error)?;
        Ok(Self { frozen, quoter, started: setup.reading.started, has_warned_of_length: Cell::new(false) })
    }

    /// The reward of each completion of each group, in order. Every rank calls it with the same groups.
    pub(super) fn score(&self, context: &Context, groups: &[Group]) -> Result<Vec<f64>> {
        let mut items = Vec::new();
        for group in groups {
            for completion in group.completions {
                let example = self.encode(group.prompt, &completion.text)?;
                items.push(Item { sequences: vec![example], ..Item::default() });
            }
        }
        let model = self.frozen.model()?;
        context.evaluate(&items, |pass, items| model.logits(pass, &sequences_of(items))?.to_vec())
    }

    /// Messages go through the model's own chat template. Other texts are joined, or are a pair if it learnt from pairs.
    fn encode(&self, prompt: &Value, completion: &str) -> Result<Example> {
        let pretrained = &self.frozen.pretrained;
        let tokenizer = pretrained.tokenizer();
        let max_length = pretrained.max_length().unwrap_or(usize::MAX);
        let completion = self.quoter.quote(completion);

        if let (Value::Array(messages), Some(template)) = (prompt, tokenizer.chat_template()) {
            let mut messages = messages.clone();
            for message in &mut messages {
                if let Some(text) = message["content"].as_str() {
                    message["content"] = self.quoter.quote(text).into();
                }
            }
            messages.push(json!({ "role": "assistant", "content": completion }));
            let arguments = &Map::new();
            let chat =
                Chat { messages: &messages, tools: None, arguments, add_generation_prompt: false, now: self.started };
            let mut ids = tokenizer.ids(&template.apply(chat).map_err(hub_error)?.text).map_err(hub_error)?;
            // The end holds the completion, and the token that the score is read at.
            let excess = ids.len().saturating_sub(max_length);
            self.warn_if_cut(excess > 0, max_length);
            return Ok(Example::new(ids.split_off(excess), Vec::new()));
        }

        let prompt = self.quoter.quote(&text_of(prompt));
        let prompt = pretrained.usage().prefix.clone().unwrap_or_default() + &prompt;
        let encoded = if pretrained.usage().source.len() == 2 {
            tokenizer.encode_pair(&prompt, Some(&completion), max_length)
        } else {
            tokenizer.encode_pair(&(prompt + &completion), None, max_length)
        };
        let mut encoded = encoded.map_err(hub_error)?;
        self.warn_if_cut(encoded.was_truncated, max_length);
        let second = encoded.ids.split_off(encoded.second_start);
        Ok(Example::new(encoded.ids, second))
    }

    fn warn_if_cut(&self, is_cut: bool, max_length: usize) {
        if is_cut && !self.has_warned_of_length.replace(true) {
            say(format_args!(
                "Warning: the reward model reads {max_length} tokens, so it sees only part of a longer prompt and completion"
            ));
        }
    }
}

/// A text itself, or each message's on a line.
fn text_of(prompt: &Value) -> String {
    match prompt {
        Value::Array(messages) => {
            let lines = messages.iter().filter_map(|message| message["content"].as_str());
            lines.flat_map(|line| [line, "\n"]).collect()
        }
        text => text.as_str().unwrap_or_default().to_owned(),
    }
}
