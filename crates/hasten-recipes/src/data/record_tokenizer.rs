//! One source's records, through their shape and the encoder. A problem is worded to follow "line N".

use hasten::{Error, Result};
use hasten_data::{Place, Record};
use hasten_models::Pretrained;

use super::conversation::Context;
use super::duplicates::Fingerprint;
use super::encode::{Encoded, Encoder};
use super::shape::{Content, Shape};
use super::unused::Used;
use super::{Reading, RecordKind};
use crate::finetune::announce::say;

/// What to keep of a record beside its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Keep {
    Nothing,
    /// For data that is scored.
    Texts,
    /// For data of which a share will be.
    TextsAndFingerprint,
}

pub(super) struct RecordTokenizer<'a> {
    encoder: Encoder<'a>,
    reading: &'a Reading,
    shape: &'a Shape,
    used: Used,
    is_chat: bool,
    keep: Keep,
}

impl<'a> RecordTokenizer<'a> {
    pub(super) fn new(
        model: &'a Pretrained,
        reading: &'a Reading,
        shape: &'a Shape,
        is_chat: bool,
        keep: Keep,
    ) -> Result<Self> {
        let mut encoder = Encoder::new(model, reading)?;
        if is_chat {
            encoder.pairs_are_chat = true;
            if !encoder.chat().map_err(Error::refused)?.ends_turns() && encoder.has_template() {
                say("Notice: the chat template ends no turn with a special token, so each answer gets the end token");
            }
        } else if reading.usage.system.is_some() && matches!(shape, Shape::Text(_)) {
            say("Warning: the system prompt is not used, because these records are plain texts");
        }
        Ok(Self { encoder, reading, shape, used: Used::new(shape.used()), is_chat, keep })
    }

    pub(super) fn encode(&self, place: &Place, record: &Record) -> Result<Encoded, String> {
        let is_named = self.reading.usage.names_columns();
        if !is_named {
            self.shape.check_is_supervised(record)?;
        }
        let context = context_of(record, self.shape, self.is_chat, is_named)?;
        let said = match self.shape.content(record, &context)? {
            Content::Text(text) if place.is_in_markdown() => Content::Prose(text),
            other => other,
        };
        let fingerprint = if self.keep == Keep::TextsAndFingerprint { Some(Fingerprint::of(&said)) } else { None };
        let mut encoded = self.encoder.encode(said)?;
        encoded.fingerprint = fingerprint;
        // Rewards may read any column.
        if self.reading.records != RecordKind::Prompts {
            self.used.remark_on_others(record, &context, &mut encoded.remarks);
        }
        if self.keep == Keep::Nothing {
            encoded.texts = Default::default();
        }
        Ok(encoded)
    }
}

/// What is read beside the shape's own columns. All of a file is trained in one format, so bare pairs have nothing.
fn context_of<'a>(record: &'a Record, shape: &Shape, is_chat: bool, is_named: bool) -> Result<Context<'a>, String> {
    if !shape.has_answer() || (is_named && !is_chat) {
        return Ok(Context::default());
    }
    let context = Context::of(record, &shape.used());
    match context.first_column() {
        Some(column) if !is_chat => Err(format!(
            "has a `{column}`, which the first rows lack, so they would be trained in another format. Move one such row \
             to the top, or to leave that column out pass --source and --target."
        )),
        _ if is_named => Ok(context.without_unreadable()),
        _ => Ok(context),
    }
}
