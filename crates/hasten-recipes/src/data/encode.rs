//! From a record's texts to token ids. A problem is worded to follow "line N".

use hasten::refuse;
use hasten_models::{ChatTemplate, Example, Label, Pretrained, Side, Tokenizer};

use super::Reading;
use super::conversation::{Conversation, Rendered};
use super::shape::Content;

#[derive(Default)]
pub(super) struct Encoded {
    /// `None` if the row has nothing to train on.
    pub(super) example: Option<Example>,
    /// What the model is given and what it should answer, as the file has them. A causal model's are left empty.
    pub(super) texts: (String, String),
    pub(super) was_truncated: bool,
    pub(super) has_lost_calls: bool,
    pub(super) unknown_tokens: usize,
}

pub(crate) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    template: Option<&'a ChatTemplate>,
    reading: &'a Reading,
    prefix: &'a str,
    is_encoder_decoder: bool,
    vocabulary: usize,
    /// A classifier needs none.
    end_token: u32,
    end_text: String,
}

fn untokenizable(error: impl std::fmt::Display) -> String {
    format!("cannot be tokenized: {error}")
}

impl<'a> Encoder<'a> {
    pub(crate) fn new(model: &'a Pretrained, reading: &'a Reading) -> hasten::Result<Self> {
        let Some(end_token) = model.end_token().or(model.is_classifier().then_some(u32::MAX)) else {
            refuse!(
                "the model has no end token, so it could not learn to stop. Set eos_token in its tokenizer_config.json."
            );
        };
        let (tokenizer, is_encoder_decoder) = (model.tokenizer(), model.is_encoder_decoder());
        Ok(Self {
            tokenizer,
            template: tokenizer.chat_template().filter(|_| !is_encoder_decoder && !model.is_classifier()),
            reading,
            prefix: reading.usage.prefix.as_deref().unwrap_or_default(),
            is_encoder_decoder,
            vocabulary: model.vocabulary(),
            end_token,
            end_text: tokenizer.decode(&[end_token], false).unwrap_or_default(),
        })
    }

    pub(super) fn has_template(&self) -> bool {
        self.template.is_some()
    }

    pub(super) fn encode(&self, content: Content) -> Result<Encoded, String> {
        let (is_blank, mut encoded) = (|text: &String| text.trim().is_empty(), Encoded::default());
        let mut example = match content {
            Content::Pair(source, target) if is_blank(&source) || is_blank(&target) => return Ok(encoded),
            Content::Text(text) if is_blank(&text) => return Ok(encoded),
            Content::Labelled(texts, label) if texts.iter().all(is_blank) || label.is_empty() => return Ok(encoded),
            Content::Pair(source, target) => {
                let example = self.pair(&format!("{}{source}", self.prefix), &target)?;
                encoded.texts = (source, target);
                example
            }
            Content::Text(text) => {
                let mut text = self.ended(self.ids(&format!("{}{text}", self.prefix), true)?);
                let rest = text.split_off(1);
                Example::new(text, rest)
            }
            Content::Chat(conversation) => {
                let rendered = conversation.with_prefix(self.prefix).render(self.template, &self.end_text)?;
                encoded.has_lost_calls = rendered.has_lost_calls;
                let Some(last) = rendered.turns.last() else { return Ok(encoded) };
                encoded.texts = (rendered.text[..last.start].to_owned(), rendered.text[last.clone()].trim().to_owned());
                if self.is_encoder_decoder {
                    self.pair(&encoded.texts.0, &encoded.texts.1)?
                } else {
                    self.turns(&rendered)?
                }
            }
            Content::Labelled(texts, label) => {
                let example;
                (example, encoded.was_truncated) = self.labelled(&texts)?;
                encoded.texts = (texts.join("\n"), label);
                example
            }
        };
        encoded.was_truncated |= example.label.is_none() && self.truncate(&mut example);
        let ids = || example.source.iter().chain(&example.target).copied();
        if let Some(id) = ids().find(|&id| id as usize >= self.vocabulary) {
            return Err(format!(
                "has the token id {id}, but the model has only {} rows. Check that the tokenizer belongs to it.",
                self.vocabulary
            ));
        }
        let unknown = self.tokenizer.unknown_token().filter(|&id| id != self.end_token);
        encoded.unknown_tokens = ids().filter(|&id| Some(id) == unknown).count();
        encoded.example = (!example.source.is_empty() && example.trained() > 0).then_some(example);
        Ok(encoded)
    }

    /// What a model is given to answer, as the source and target of an example. `is_raw` leaves out any chat template.
    pub(super) fn prompt(&self, content: Content, is_raw: bool) -> Result<Encoded, String> {
        let is_chat = (self.template.is_some() || self.reading.usage.plain_chat) && !is_raw;
        let text = match content {
            Content::Labelled(texts, _) => {
                let (example, was_truncated) = self.labelled(&texts)?;
                return Ok(Encoded { example: Some(example), was_truncated, ..Encoded::default() });
            }
            Content::Chat(conversation) => conversation.with_prefix(self.prefix).prompt(self.template)?,
            Content::Text(text) | Content::Pair(text, _) if is_chat => {
                Conversation::of_prompt(&text).with_prefix(self.prefix).prompt(self.template)?
            }
            Content::Text(text) | Content::Pair(text, _) => format!("{}{text}", self.prefix),
        };
        let mut example = Example::new(self.source(&text, is_chat && self.template.is_some())?, Vec::new());
        let was_truncated = self.is_encoder_decoder && self.truncate(&mut example);
        Ok(Encoded { example: Some(example), was_truncated, ..Encoded::default() })
    }

    /// Its label is for the caller to set.
    fn labelled(&self, texts: &[String]) -> Result<(Example, bool), String> {
        let (first, second) = (format!("{}{}", self.prefix, texts[0]), texts.get(1).map(String::as_str));
        let mut paired = self.tokenizer.encode_pair(&first, second, self.reading.max_length).map_err(untokenizable)?;
        let second = paired.ids.split_off(paired.second_start);
        Ok((Example::labelled(paired.ids, second, Label::Class(0)), paired.was_truncated))
    }

    /// A template writes the special tokens itself.
    fn source(&self, text: &str, is_rendered: bool) -> Result<Vec<u32>, String> {
        if self.is_encoder_decoder {
            return self
                .tokenizer
                .encode_side(text, Side::Source, self.reading.usage.source_lang.as_deref())
                .map_err(untokenizable);
        }
        let mut ids = self.ids(text, !is_rendered)?;
        // Some tokenizers end every text, but here more follows.
        ids.pop_if(|last| *last == self.end_token && !is_rendered);
        Ok(ids)
    }

    fn pair(&self, source: &str, target: &str) -> Result<Example, String> {
        if self.is_encoder_decoder {
            let language = self.reading.usage.target_lang.as_deref();
            let target = self.tokenizer.encode_side(target, Side::Target, language).map_err(untokenizable)?;
            return Ok(Example::new(
                self.source(source, false)?,
                if language.is_some() { target } else { self.ended(target) },
            ));
        }
        if self.template.is_some() {
            let prompt = self.source(&Conversation::of_prompt(source).prompt(self.template)?, true)?;
            return Ok(Example::new(prompt, self.ended(self.ids(target, false)?)));
        }
        let (source, target) = &if self.reading.usage.plain_chat {
            (Conversation::of_prompt(source).prompt(None)?, format!(" {target}"))
        } else {
            (source.to_owned(), target.to_owned())
        };
        // Some tokenizers put a space before every text, so the target's ids are taken from the joined text if they can be.
        let prompt = self.source(source, false)?;
        let target = match self.ids(&format!("{source}{target}"), true)?.strip_prefix(&prompt[..]) {
            Some(rest) => rest.to_vec(),
            None => self.ids(target, false)?,
        };
        Ok(Example::new(prompt, self.ended(target)))
    }

    /// Each stretch is tokenized by itself, as a prompt and its answer are when the model is used.
    fn turns(&self, Rendered { text, turns, .. }: &Rendered) -> Result<Example, String> {
        let mut example = Example::new(self.source(&text[..turns[0].start], self.template.is_some())?, Vec::new());
        let mut read = turns[0].start;
        for turn in turns {
            let (start, between) = (example.target.len(), self.ids(&text[read..turn.start], false)?);
            example.untrained.extend((!between.is_empty()).then(|| start..start + between.len()));
            let answer = self.ids(&text[turn.clone()], false)?;
            // A template may end a turn with a special token other than the tokenizer's end token.
            let is_closed = answer
                .last()
                .is_some_and(|last| self.tokenizer.decode(&[*last], true).is_ok_and(|text| text.is_empty()));
            example.target.extend(between.into_iter().chain(if is_closed && self.template.is_some() {
                answer
            } else {
                self.ended(answer)
            }));
            read = turn.end;
        }
        Ok(example)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, String> {
        self.tokenizer.encode(text, add_special_tokens).map_err(untokenizable)
    }

    fn ended(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if ids.last() != Some(&self.end_token) {
            ids.push(self.end_token);
        }
        ids
    }

    /// Says whether it cut anything. An encoder-decoder's sides each keep their end token and any code after it, as in
    /// transformers. A causal text that is cut loses it, or the model would learn to stop there.
    fn truncate(&self, example: &mut Example) -> bool {
        let (limit, whole) = (self.reading.max_length, example.tokens());
        let Example { source, target, untrained, .. } = example;
        if self.is_encoder_decoder {
            for side in [source, target].into_iter().filter(|side| side.len() > limit) {
                let ending = side.iter().rev().take(2).position(|id| *id == self.end_token).map_or(0, |at| at + 1);
                side.drain(limit - ending..side.len() - ending);
            }
        } else {
            source.truncate(limit);
            target.truncate(limit - source.len());
            untrained.retain(|stretch| stretch.start < target.len());
            untrained.pop_if(|last| last.end >= target.len()).into_iter().for_each(|last| target.truncate(last.start));
        }
        example.tokens() < whole
    }
}
