//! The tokens that tell NLLB and M2M100 which language a text is in.

use super::family::Family;
use super::{Tokenizer, language_names};
use crate::files::JsonObject;
use crate::{Error, Result};

const MOST_MATCHES: usize = 5;

#[derive(Default)]
pub(super) struct Languages {
    codes: Vec<String>,
    ids: Vec<u32>,
    /// The first NLLB tokenizers put the code after the end token.
    comes_last: bool,
}

impl Languages {
    pub(super) fn find(family: Option<Family>, tokenizer: &tokenizers::Tokenizer, config: &JsonObject) -> Self {
        // Without a tokenizer_class, NLLB passes for M2M100, whose architecture it has.
        if !matches!(family, Some(Family::Nllb | Family::M2m100)) {
            return Self::default();
        }
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let mut found: Vec<_> =
            added.iter().filter_map(|(token, &id)| Some((id, code_of(token)?.to_owned()))).collect();
        found.sort();
        let (ids, codes) = found.into_iter().unzip();
        Self { codes, ids, comes_last: config.get("legacy_behaviour").is_some_and(|flag| flag == true) }
    }
}

fn code_of(token: &str) -> Option<&str> {
    if is_nllb_code(token) { Some(token) } else { token.strip_prefix("__")?.strip_suffix("__") }
}

/// A language and a script, as in `fra_Latn`.
pub(super) fn is_nllb_code(token: &str) -> bool {
    token.split_once('_').is_some_and(|(language, script)| {
        (2..=3).contains(&language.len())
            && script.len() == 4
            && language.chars().chain(script.chars()).all(|c| c.is_ascii_alphabetic())
    })
}

impl Tokenizer {
    /// The language codes of a tokenizer that needs them, such as NLLB's `fra_Latn` or M2M100's `fr`. Else empty.
    pub fn languages(&self) -> &[String] {
        &self.languages.codes
    }

    /// The id of one of [`Self::languages`]. The refusal of any other code lists near matches.
    pub fn language_token(&self, code: &str) -> Result<u32> {
        let Languages { codes, ids, .. } = &self.languages;
        if let Some(index) = codes.iter().position(|known| known == code) {
            return Ok(ids[index]);
        }
        let near = self.near_languages(code);
        Err(Error::Invalid(if codes.is_empty() {
            format!("this model's tokenizer has no language codes, so it cannot use {code:?}. Leave the language out")
        } else if near.is_empty() {
            format!("this model has no language code {code:?}. Use one of: {}", codes.join(", "))
        } else {
            format!("this model has no language code {code:?}. Did you mean {}?", near.join(" or "))
        }))
    }

    /// Up to five of [`Self::languages`] that `word` may mean, best first. It may be a code or an English name.
    pub fn near_languages(&self, word: &str) -> Vec<&str> {
        let word = word.trim().to_lowercase().replace('-', "_");
        let mut near: Vec<_> =
            self.languages().iter().filter_map(|code| Some((likeness(&word, code)?, code.as_str()))).collect();
        near.sort_by_key(|&(likeness, _)| likeness);
        // Guesses would only distract from a language that was recognised.
        if near.first().is_some_and(|&(best, _)| best <= Likeness::SameLanguage) {
            near.retain(|&(likeness, _)| likeness <= Likeness::SameLanguage);
        }
        near.into_iter().take(MOST_MATCHES).map(|(_, code)| code).collect()
    }

    /// Puts the code of `language` and the end token around `ids`.
    pub(super) fn mark_language(&self, ids: &[u32], language: Option<&str>) -> Result<Vec<u32>> {
        let Some(language) = language else {
            let example = self.near_languages("en").first().copied().unwrap_or(&self.languages()[0]);
            return Err(Error::Invalid(format!(
                "this model must be told the language of each text. Give its code, such as {example}"
            )));
        };
        let code = [self.language_token(language)?];
        let end = self.end_token.as_slice();
        Ok(if self.languages.comes_last { [ids, end, &code].concat() } else { [&code, ids, end].concat() })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Likeness {
    SameCode,
    SameLanguage,
    SameStart,
    OneSlip,
}

fn likeness(word: &str, code: &str) -> Option<Likeness> {
    let code = code.to_lowercase();
    let [asked, language] = [word, &code].map(|text| text.split('_').next().unwrap_or_default());
    let mut names: Vec<&str> = language_names::names_of(language).collect();
    names.push(language);
    if word == code {
        Some(Likeness::SameCode)
    } else if names.contains(&asked) {
        Some(Likeness::SameLanguage)
    } else if asked.len() >= 2 && names.iter().any(|name| name.starts_with(asked)) {
        Some(Likeness::SameStart)
    } else {
        (asked.len() >= 3 && names.iter().any(|name| is_one_slip(asked, name))).then_some(Likeness::OneSlip)
    }
}

/// Whether one letter was changed, added or dropped, or two were swapped.
fn is_one_slip(first: &str, second: &str) -> bool {
    let start = first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count();
    let first = &first.as_bytes()[start..];
    let second = &second.as_bytes()[start..];
    let end = first.iter().rev().zip(second.iter().rev()).take_while(|(a, b)| a == b).count();
    match (&first[..first.len() - end], &second[..second.len() - end]) {
        ([a, b], [c, d]) => a == d && b == c,
        (first, second) => first.len() <= 1 && second.len() <= 1,
    }
}
