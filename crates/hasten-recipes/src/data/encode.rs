//! From what a record says to examples. A problem is worded to follow "line N".

use std::collections::BTreeSet;
use std::ops::Range;

use hasten::refuse;
use hasten_models::{Example, Label, Pretrained, Quoter, Side, Token, Tokenizer, hub_error, unquoted, without_quotes};
use serde::{Deserialize, Serialize};

use super::Reading;
use super::chat::{Chat, Passage};
use super::conversation::Conversation;
use super::duplicates::Fingerprint;
use super::losses::Losses;
use super::message::Role;
use super::prompt_source::PromptRecord;
use super::remarks::{Remark, Remarks};
use super::shape::Content;
use crate::describe_with_flags;

/// What became of one record.
#[derive(Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Encoded {
    /// Empty if the record has nothing to train on.
    pub(super) examples: Vec<Example>,
    /// The [note](super::Item::note) of each example, or none.
    pub(super) notes: Vec<String>,
    /// What the model is given and what it should answer, as the file has them. A causal model's may be empty.
    pub(super) texts: (String, String),
    /// The tokens with which the record's answers end.
    pub(super) end_tokens: BTreeSet<u32>,
    pub(super) was_truncated: bool,
    pub(super) unknown_tokens: usize,
    pub(super) remarks: Remarks,
    /// Only where a share is to be held out.
    pub(super) fingerprint: Option<Fingerprint>,
}

pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    reading: &'a Reading,
    /// A broken template stops only a job that needs it.
    chat: Result<Chat<'a>, String>,
    /// Whether `chat` is the model's own template, which writes all its special tokens itself.
    has_template: bool,
    /// Whether a pair is a conversation of two turns.
    pub(super) pairs_are_chat: bool,
    quoter: Quoter,
    losses: Losses<'a>,
    prefix: String,
    is_encoder_decoder: bool,
    vocabulary: usize,
    start_tokens: Vec<u32>,
    /// A classifier has no use for the end token.
    end_token: u32,
}

fn untokenizable(error: impl std::fmt::Display) -> String {
    format!("cannot be tokenized: {error}")
}

fn is_blank(text: &str) -> bool {
    text.trim().is_empty()
}

/// T5's sentinels are how its users write a gap to fill, so they are never quoted.
pub(super) fn is_sentinel(token: &str) -> bool {
    token.starts_with("<extra_id_")
}

impl<'a> Encoder<'a> {
    pub(super) fn new(model: &'a Pretrained, reading: &'a Reading) -> hasten::Result<Self> {
        // A classifier writes no text, so it needs no end token.
        let unused_end_token = if reading.records.is_answered_in_text() { None } else { Some(u32::MAX) };
        let Some(end_token) = model.end_token().or(unused_end_token) else {
            refuse!(
                "the model has no end token, so it could not learn to stop. Set eos_token in its tokenizer_config.json."
            );
        };
        let tokenizer = model.tokenizer();
        let template = model.chat_template();
        let mut special = tokenizer.added_tokens();
        special.retain(|token| token.is_special && !is_sentinel(&token.text));
        Ok(Self {
            tokenizer,
            reading,
            chat: Chat::new(template.unwrap_or(&reading.plain_template), tokenizer, reading)
                .map_err(|error| describe_with_flags(&error)),
            has_template: template.is_some(),
            pairs_are_chat: template.is_some() || reading.usage.plain_chat,
            quoter: Quoter::new(special.iter().map(|token| token.text.as_str())).map_err(hub_error)?,
            losses: Losses::of(model, reading.records, end_token)?,
            prefix: unquoted(reading.usage.prefix.as_deref().unwrap_or_default()).into_owned(),
            is_encoder_decoder: model.is_encoder_decoder(),
            vocabulary: model.vocab_size(),
            start_tokens: tokenizer.start_tokens().map_err(hub_error)?,
            end_token,
        })
    }

    pub(super) fn has_template(&self) -> bool {
        self.has_template
    }

    pub(super) fn chat(&self) -> Result<&Chat<'a>, String> {
        self.chat.as_ref().map_err(Clone::clone)
    }

    pub(super) fn encode(&self, content: Content) -> Result<Encoded, String> {
        let mut encoded = Encoded::default();
        match content {
            Content::Pair(source, target) if is_blank(&source) || is_blank(&target) => {}
            Content::Pair(source, target) => {
                if self.pairs_are_chat {
                    self.conversation(Conversation::of_pair(source.clone(), Some(target.clone())), &mut encoded)?;
                } else {
                    let quoted = self.prefix.clone() + &self.quote(&source, &mut encoded.remarks);
                    self.pair(&quoted, &target, &mut encoded)?;
                }
                encoded.texts = (source, target);
            }
            Content::Text(text) | Content::Prose(text) if is_blank(&text) => {}
            Content::Text(text) => self.document(&unquoted(&text), &mut encoded)?,
            Content::Prose(text) => self.document(&self.quote(&text, &mut encoded.remarks), &mut encoded)?,
            Content::Chat(conversation) => self.conversation(conversation, &mut encoded)?,
            Content::Labelled(texts, _) if texts.iter().all(|text| is_blank(text)) => {}
            Content::Labelled(texts, label) => {
                self.labelled(&texts, &mut encoded)?;
                encoded.notes.push(label.clone());
                encoded.texts = (texts.join("\n"), label);
            }
            Content::Preference(sides) => return self.preference(*sides),
            Content::Rated(answer, is_good) => return self.rated(*answer, is_good),
            Content::Prompt(prompt, record) => return self.rollout_prompt(*prompt, &record),
        }
        encoded.examples.retain(|example| !example.source.is_empty() && example.trained() > 0);
        self.check_vocabulary(encoded)
    }

    /// What a model is given to answer, as one example. A raw text has no chat template, and keeps its markers.
    pub(super) fn prompt(&self, content: Content, is_raw: bool) -> Result<Encoded, String> {
        let mut encoded = Encoded::default();
        let remarks = &mut encoded.remarks;
        let ids = match content {
            Content::Labelled(texts, _) => {
                self.labelled(&texts, &mut encoded)?;
                return Ok(encoded);
            }
            Content::Preference(_) | Content::Rated(..) | Content::Prompt(..) => return self.encode(content),
            Content::Chat(conversation) => self.rendered_prompt(&self.chat()?.prompt(conversation, remarks)?)?,
            Content::Text(text) | Content::Pair(text, _) if is_raw => {
                self.source(&(self.prefix.clone() + &unquoted(&text)), usize::MAX)?
            }
            Content::Text(text) | Content::Pair(text, _) if self.pairs_are_chat => {
                self.rendered_prompt(&self.chat()?.prompt(Conversation::of_pair(text, None), remarks)?)?
            }
            Content::Text(text) | Content::Prose(text) | Content::Pair(text, _) => {
                self.source(&(self.prefix.clone() + &self.quote(&text, remarks)), usize::MAX)?
            }
        };
        let mut example = Example::new(ids, Vec::new());
        encoded.was_truncated = self.is_encoder_decoder && self.truncate(&mut example);
        encoded.examples.push(example);
        self.check_vocabulary(encoded)
    }

    /// A prompt to sample answers to. One that is too long is left out, since a cut one would ask something else.
    fn rollout_prompt(&self, prompt: Content, record: &PromptRecord) -> Result<Encoded, String> {
        let asks_something = match &prompt {
            Content::Chat(conversation) => {
                conversation.messages.iter().any(|message| message.role == Role::User && !message.is_blank())
            }
            Content::Text(text) => !is_blank(text),
            _ => true,
        };
        if !asks_something {
            return Ok(Encoded::default());
        }
        let mut encoded = self.prompt(prompt, false)?;
        if encoded.examples.iter().any(|example| example.tokens() > self.reading.max_length) {
            encoded.examples.clear();
            encoded.remarks.insert(Remark::LongPrompt);
        }
        encoded.notes.push(serde_json::to_string(record).map_err(|error| format!("cannot be kept: {error}"))?);
        Ok(encoded)
    }

    /// Two whole texts, each of which is trained from the first token at which they differ.
    pub(super) fn continuations(&self, texts: [&str; 2]) -> Result<[Encoded; 2], String> {
        let ids = |text: &str| {
            let ids =
                self.source(&(self.prefix.clone() + &unquoted(text)), self.reading.max_length.saturating_add(1))?;
            Ok::<_, String>(self.ended(ids))
        };
        let ids = [ids(texts[0])?, ids(texts[1])?];
        let shared = ids[0].iter().zip(&ids[1]).take_while(|(left, right)| left == right).count();
        let shared = shared.min(ids[0].len() - 1).min(ids[1].len() - 1);
        let side = |index: usize| {
            let mut example = Example::new(ids[index][..shared].to_vec(), ids[index][shared..].to_vec());
            let mut encoded = Encoded { was_truncated: self.truncate(&mut example), ..Encoded::default() };
            if shared <= self.start_tokens.len() {
                encoded.remarks.insert(Remark::NoSharedPrompt);
            } else if example.trained() > 0 {
                encoded.examples.push(example);
            }
            encoded.end_tokens.insert(self.end_token);
            self.losses.find(&[texts[index]], &mut encoded);
            self.check_vocabulary(encoded)
        };
        Ok([side(0)?, side(1)?])
    }

    fn rendered_prompt(&self, quoted: &str) -> Result<Vec<u32>, String> {
        if self.has_template {
            self.tokenizer.ids(quoted).map_err(untokenizable)
        } else {
            self.source(quoted, usize::MAX)
        }
    }

    fn quote(&self, text: &str, remarks: &mut Remarks) -> String {
        if self.quoter.finds(text) {
            remarks.insert(Remark::Quoted);
        }
        self.quoter.quote(text)
    }

    /// Adds a classifier's example. The caller sets its label.
    fn labelled(&self, texts: &[String], encoded: &mut Encoded) -> Result<(), String> {
        let first = self.prefix.clone() + &self.quote(&texts[0], &mut encoded.remarks);
        let second = texts.get(1).map(|text| self.quote(text, &mut encoded.remarks));
        let mut paired =
            self.tokenizer.encode_pair(&first, second.as_deref(), self.reading.max_length).map_err(untokenizable)?;
        let second = paired.ids.split_off(paired.second_start);
        encoded.was_truncated = paired.was_truncated;
        encoded.examples.push(Example::labelled(paired.ids, second, Label::Class(0)));
        self.losses.find(texts, encoded);
        Ok(())
    }

    /// The first `most` tokens of a text that more follows, with what the model expects around a source.
    fn source(&self, quoted: &str, most: usize) -> Result<Vec<u32>, String> {
        if self.is_encoder_decoder {
            let language = self.reading.usage.source_lang.as_deref();
            let most = self.reading.max_length.saturating_add(1);
            return self.tokenizer.encode_side(quoted, Side::Source, language, most).map_err(untokenizable);
        }
        let tokens = self.tokenizer.tokens(quoted, most).map_err(untokenizable)?;
        Ok(self.started(tokens.into_iter().map(|token| token.id).collect()))
    }

    /// A pair with no chat template around it.
    fn pair(&self, quoted_source: &str, target: &str, encoded: &mut Encoded) -> Result<(), String> {
        let most = self.reading.max_length.saturating_add(1);
        let quoted_target = self.quote(target, &mut encoded.remarks);
        let source_ids = self.source(quoted_source, most)?;
        let target_ids = if self.is_encoder_decoder {
            let language = self.reading.usage.target_lang.as_deref();
            let ids =
                self.tokenizer.encode_side(&quoted_target, Side::Target, language, most).map_err(untokenizable)?;
            if language.is_some() { ids } else { self.ended(ids) }
        } else {
            encoded.end_tokens.insert(self.end_token);
            // Some tokenizers put a space before every text, so the target's ids are taken from the joined text if they can be.
            let joined = self.source(&format!("{quoted_source}{quoted_target}"), most)?;
            self.ended(match joined.strip_prefix(&source_ids[..]) {
                Some(rest) => rest.to_vec(),
                None => self
                    .tokenizer
                    .tokens(&quoted_target, most)
                    .map_err(untokenizable)?
                    .iter()
                    .map(|token| token.id)
                    .collect(),
            })
        };
        let mut example = Example::new(source_ids, target_ids);
        encoded.was_truncated = self.truncate(&mut example);
        encoded.examples.push(example);
        self.losses.find(&[quoted_source, target], encoded);
        Ok(())
    }

    /// Each piece of a long text starts with the token before it, so that every token is trained once.
    fn document(&self, quoted: &str, encoded: &mut Encoded) -> Result<(), String> {
        let ids = self.tokenizer.ids(&(self.prefix.clone() + quoted)).map_err(untokenizable)?;
        let ids = self.ended(self.started(ids));
        let limit = self.reading.max_length;
        let mut next = 1;
        while next < ids.len() {
            let mut source = vec![ids[next - 1]];
            if next > 1 && self.start_tokens.len() + 2 <= limit {
                source = self.started(source);
            }
            let end = ids.len().min(next.saturating_add(limit - source.len()));
            encoded.examples.push(Example::new(source, ids[next..end].to_vec()));
            next = end;
        }
        encoded.end_tokens.insert(self.end_token);
        self.losses.find(&[quoted], encoded);
        Ok(())
    }

    fn conversation(&self, conversation: Conversation, encoded: &mut Encoded) -> Result<(), String> {
        if self.is_encoder_decoder {
            return self.last_answer(conversation, encoded);
        }
        let passages = self.chat()?.passages(conversation, &mut encoded.remarks)?;
        for passage in &passages {
            self.passage(passage, encoded)?;
        }
        self.losses.find(passages.last().map(|passage| &passage.text).as_slice(), encoded);
        Ok(())
    }

    /// An encoder-decoder learns only the last answer, given all the turns before it.
    fn last_answer(&self, conversation: Conversation, encoded: &mut Encoded) -> Result<(), String> {
        let Some((prompt, answer)) = self.chat()?.split_last_answer(conversation, &mut encoded.remarks)? else {
            return Ok(());
        };
        self.pair(&prompt, answer.trim(), encoded)?;
        encoded.texts = (without_quotes(&prompt), answer.trim().to_owned());
        Ok(())
    }

    /// The text is tokenized whole, as transformers does it, and the tokens' places say which are trained.
    fn passage(&self, passage: &Passage, encoded: &mut Encoded) -> Result<(), String> {
        let limit = self.reading.max_length;
        let tokens = self.tokenizer.tokens(&passage.text, limit.saturating_add(1)).map_err(untokenizable)?;
        let mut ids: Vec<u32> = tokens.iter().map(|token| token.id).collect();
        let mut is_trained = vec![false; ids.len()];
        for bytes in &passage.trained {
            is_trained[tokens_in(&tokens, bytes, &passage.text)].fill(true);
        }

        let mut closed = &passage.answers[..];
        if !passage.is_closed {
            closed = &closed[..closed.len() - 1];
            ids.push(self.end_token);
            is_trained.push(true);
            encoded.end_tokens.insert(self.end_token);
        }
        let ends = closed.iter().map(|answer| tokens.partition_point(|token| token.bytes.end < answer.end));
        encoded.end_tokens.extend(ends.filter_map(|at| Some(tokens.get(at)?.id)));
        if !self.has_template {
            ids.splice(..0, self.start_tokens.iter().copied());
            is_trained.splice(..0, self.start_tokens.iter().map(|_| false));
        }

        let is_unread = tokens.len() > limit && tokens[limit].bytes.end < passage.end();
        if is_unread || is_trained.iter().skip(limit).any(|is_trained| *is_trained) {
            encoded.was_truncated = true;
            let last = is_trained.iter().take(limit).rposition(|is_trained| *is_trained);
            ids.truncate(last.map_or(0, |last| last + 1));
        }
        ids.truncate(limit);
        encoded.examples.extend(Example::masked(&ids, &is_trained));
        Ok(())
    }

    /// A text that was rendered already has its start token.
    fn started(&self, ids: Vec<u32>) -> Vec<u32> {
        if ids.starts_with(&self.start_tokens) { ids } else { [&self.start_tokens[..], &ids].concat() }
    }

    fn ended(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if ids.last() != Some(&self.end_token) {
            ids.push(self.end_token);
        }
        ids
    }

    /// Returns whether anything was cut. An encoder-decoder's sides each keep their end token and any code after it, as
    /// in transformers. A causal text that is cut loses its end token, or the model would learn to stop there.
    fn truncate(&self, example: &mut Example) -> bool {
        let limit = self.reading.max_length;
        let whole = example.tokens();
        let Example { source, target, .. } = example;
        if self.is_encoder_decoder {
            for side in [source, target].into_iter().filter(|side| side.len() > limit) {
                let ending = side.iter().rev().take(2).position(|id| *id == self.end_token).map_or(0, |at| at + 1);
                side.drain(limit - ending..side.len() - ending);
            }
        } else {
            source.truncate(limit);
            target.truncate(limit - source.len());
        }
        example.tokens() < whole
    }

    fn check_vocabulary(&self, encoded: Encoded) -> Result<Encoded, String> {
        let highest = encoded.examples.iter().flat_map(|example| example.source.iter().chain(&example.target)).max();
        match highest {
            Some(&id) if id as usize >= self.vocabulary => Err(format!(
                "has the token id {id}, but the model has only {} rows. Check that the tokenizer belongs to it.",
                self.vocabulary
            )),
            _ => Ok(encoded),
        }
    }
}

/// The positions of the tokens that have a part in `bytes`.
fn tokens_in(tokens: &[Token], bytes: &Range<usize>, text: &str) -> Range<usize> {
    if bytes.is_empty() {
        return 0..0;
    }
    let mut first = tokens.partition_point(|token| token.bytes.end <= bytes.start);
    // A marker before an answer may have swallowed the whitespace that the answer starts with.
    if let Some(Token { bytes: own, .. }) = tokens.get(first)
        && let (Some(before), Some(inside)) = (text.get(own.start..bytes.start), text.get(bytes.start..own.end))
        && !is_blank(before)
        && is_blank(inside)
    {
        first += 1;
    }
    first..tokens.partition_point(|token| token.bytes.start < bytes.end).max(first)
}
