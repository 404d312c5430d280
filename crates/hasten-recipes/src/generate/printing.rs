//! Writing answers to a terminal or a pipe, as they come.

use std::collections::BTreeMap;
use std::io::Write;

use hasten::Result;
use hasten::torch::printable;
use hasten_models::{Tokenizer, hub_error};

use super::answerer::{Answer, AnswerSink};

/// Takes the answers in any order, and writes each as soon as all before it have been.
pub(super) struct AnswerWriter<'a> {
    out: &'a mut dyn Write,
    pub(super) style: Style<'a>,
    /// Answers that came before their turn, by position.
    waiting: BTreeMap<usize, Answer>,
    written: usize,
}

pub(super) enum Style<'a> {
    /// They are kept for one object at the end.
    Json(Vec<Answer>),
    Streamed(TextStreamer<'a>),
    /// A line for each, so that they can be laid beside their records.
    Lines,
    Whole,
}

/// Writes one answer as its tokens come, like transformers' `TextStreamer`.
pub(super) struct TextStreamer<'a> {
    tokenizer: &'a Tokenizer,
    token_ids: Vec<u32>,
    bytes_written: usize,
}

impl<'a> AnswerWriter<'a> {
    pub(super) fn new(out: &'a mut dyn Write, style: Style<'a>) -> Self {
        Self { out, style, waiting: BTreeMap::new(), written: 0 }
    }
}

impl AnswerSink for AnswerWriter<'_> {
    fn stream(&mut self, token: u32) -> Result<()> {
        match &mut self.style {
            Style::Streamed(streamer) => streamer.put(token, self.out),
            _ => Ok(()),
        }
    }

    fn finish(&mut self, position: usize, answer: Answer) -> Result<()> {
        self.waiting.insert(position, answer);
        while let Some(answer) = self.waiting.remove(&self.written) {
            self.written += 1;
            match &mut self.style {
                Style::Json(answers) => answers.push(answer),
                Style::Streamed(_) => writeln!(self.out)?,
                Style::Lines => writeln!(self.out, "{}", printable(&answer.text).replace('\n', "\\n"))?,
                Style::Whole => writeln!(self.out, "{}", printable(&answer.text))?,
            }
        }
        Ok(())
    }
}

impl<'a> TextStreamer<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, token_ids: Vec::new(), bytes_written: 0 }
    }

    fn put(&mut self, token: u32, out: &mut dyn Write) -> Result<()> {
        self.token_ids.push(token);
        let text = self.tokenizer.decode(&self.token_ids, true).map_err(hub_error)?;
        // A character may take several tokens, and decodes as U+FFFD until the last has come.
        if let Some(new_text) = text.trim_end_matches('\u{fffd}').get(self.bytes_written..) {
            self.bytes_written += new_text.len();
            out.write_all(printable(new_text).as_bytes())?;
            out.flush()?;
        }
        Ok(())
    }
}
