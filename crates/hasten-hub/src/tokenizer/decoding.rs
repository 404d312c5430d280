//! From ids to text.

use super::{Tokenizer, guard};
use crate::{Error, Result};

/// What `clean_up_tokenization_spaces` joins to the word before it, in transformers' order.
const CLEAN_UPS: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

impl Tokenizer {
    /// The text of `ids`, as transformers' `decode` gives it. Ids beyond the vocabulary are passed over.
    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        let text = guard(|| match &self.spm {
            Some(spm) => Ok(spm.decode(&self.inner, ids, skip_special_tokens)),
            None => self.inner.decode(ids, skip_special_tokens),
        })
        .map_err(|problem| Error::Malformed(format!("the model's tokenizer cannot decode these ids: {problem}")))?;
        let clean_ups = if self.cleans_up_spaces { &CLEAN_UPS[..] } else { &[] };
        Ok(clean_ups.iter().fold(text, |text, spaced| text.replace(spaced, spaced.trim())))
    }
}
