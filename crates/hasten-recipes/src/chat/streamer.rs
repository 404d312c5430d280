//! Writing an answer as its tokens come.

use std::collections::HashSet;
use std::io::Write;

use hasten::Result;
use hasten::torch::printable;
use hasten_models::{Tokenizer, hub_error};

/// How a model's tokens become the text of an answer.
pub(super) struct Detokenizer<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    /// The special tokens that are left out.
    pub(super) hidden: HashSet<u32>,
    /// Without a template, the space after `Assistant:` is no part of the answer.
    pub(super) trims_start: bool,
}

pub(super) struct Streamer<'a> {
    detokenizer: &'a Detokenizer<'a>,
    out: &'a mut dyn Write,
    token_ids: Vec<u32>,
    /// The text that what has been written is of.
    shown: String,
}

impl<'a> Streamer<'a> {
    pub(super) fn new(detokenizer: &'a Detokenizer<'a>, out: &'a mut dyn Write) -> Self {
        Self { detokenizer, out, token_ids: Vec::new(), shown: String::new() }
    }

    pub(super) fn put(&mut self, token: u32) -> Result<()> {
        if self.detokenizer.hidden.contains(&token) {
            return Ok(());
        }
        self.token_ids.push(token);
        let text = self.text()?;
        // A character may take several tokens, and decodes as U+FFFD until the last has come. A space may go again when
        // a full stop follows it.
        self.show(text.trim_end_matches(['\u{fffd}', ' ']))
    }

    /// Ends the line, and gives the whole answer. Half a character at its end is left out.
    pub(super) fn finish(mut self) -> Result<String> {
        let text = self.text()?.trim_end_matches('\u{fffd}').to_owned();
        self.show(&text)?;
        writeln!(self.out)?;
        self.out.flush()?;
        Ok(text)
    }

    fn text(&self) -> Result<String> {
        let text = self.detokenizer.tokenizer.decode(&self.token_ids, false).map_err(hub_error)?;
        Ok(if self.detokenizer.trims_start { text.trim_start().to_owned() } else { text })
    }

    fn show(&mut self, text: &str) -> Result<()> {
        // Few decoders ever change what they gave before, and then it is better to repeat some text than to lose any.
        let same = self.shown.bytes().zip(text.bytes()).take_while(|(old, new)| old == new).count();
        let new_text = &text[text.floor_char_boundary(same)..];
        if !new_text.is_empty() {
            self.out.write_all(printable(new_text).as_bytes())?;
            self.out.flush()?;
            text.clone_into(&mut self.shown);
        }
        Ok(())
    }
}
