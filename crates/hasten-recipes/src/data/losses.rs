//! What a tokenizer cannot keep of a text.

use std::collections::BTreeSet;

use hasten::Result;
use hasten_models::{Pretrained, Tokenizer, hub_error};

use super::RecordKind;
use super::encode::Encoded;
use super::remarks::Remark;

const WHITESPACE: [(&str, &str); 3] = [("\n", "line breaks"), ("\t", "tabs"), ("  ", "runs of spaces")];
/// A record's unknown characters are looked for among this many.
const CHARACTERS_SEARCHED: usize = 4096;

pub(super) struct Losses<'a> {
    tokenizer: &'a Tokenizer,
    /// The whitespace that does not come back from its tokens, with its name.
    flattened: Vec<(&'static str, &'static str)>,
    /// The unknown token's id and its spelling, which in some tokenizers is also a marker that texts hold on purpose.
    unknown_token: Option<(u32, String)>,
}

impl<'a> Losses<'a> {
    pub(super) fn of(model: &'a Pretrained, records: RecordKind, end_token: u32) -> Result<Self> {
        let tokenizer = model.tokenizer();
        let mut flattened = Vec::new();
        // A classifier writes no text, and none has ever read whitespace.
        if records.is_answered_in_text() {
            for (whitespace, name) in WHITESPACE {
                let ids = tokenizer.ids(&format!("a{whitespace}b")).unwrap_or_default();
                if !tokenizer.decode(&ids, true).map_err(hub_error)?.contains(whitespace) {
                    flattened.push((whitespace, name));
                }
            }
        }
        let unknown = tokenizer.unknown_token().filter(|id| *id != end_token);
        let unknown_token = unknown.map(|id| (id, tokenizer.decode(&[id], false).unwrap_or_default()));
        Ok(Self { tokenizer, flattened, unknown_token })
    }

    /// Notes what is missing from the examples that were made of these texts.
    pub(super) fn find(&self, texts: &[impl AsRef<str>], encoded: &mut Encoded) {
        for (whitespace, name) in &self.flattened {
            if texts.iter().any(|text| text.as_ref().trim().contains(whitespace)) {
                encoded.remarks.insert(Remark::Flattened((*name).to_owned()));
            }
        }
        let Some((unknown, spelling)) = &self.unknown_token else { return };
        let ids = encoded.examples.iter().flat_map(|example| example.source.iter().chain(&example.target));
        let spelled = texts.iter().flat_map(|text| text.as_ref().matches(spelling)).filter(|found| !found.is_empty());
        encoded.unknown_tokens = ids.filter(|id| *id == unknown).count().saturating_sub(spelled.count());
        if encoded.unknown_tokens == 0 {
            return;
        }
        let characters = texts.iter().flat_map(|text| text.as_ref().chars().take(CHARACTERS_SEARCHED));
        for character in characters.filter(|character| !character.is_ascii_alphanumeric()).collect::<BTreeSet<_>>() {
            if self.tokenizer.ids(&character.to_string()).is_ok_and(|ids| ids.contains(unknown)) {
                encoded.remarks.insert(Remark::UnknownCharacter(character));
            }
        }
    }
}
