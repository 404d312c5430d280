//! A conversation: its history, what of that fits the context, and each answer.

use std::io::Write;

use hasten::torch::note;
use hasten::{Accelerator, Error, Result, refuse};
use hasten_data::counted;
use hasten_models::{Generation, Model};
use signal_hook::consts::SIGINT;

use super::input::{Entry, Input};
use super::interrupt::Interrupt;
use super::streamer::{Detokenizer, Streamer};
use crate::data::dialogue::{DialogueEncoder, Exchange};
use crate::model_flags::suggest_offload;

const HELP: &str = r#"/clear   Forget the conversation
/exit    Leave, as Ctrl-D does
/help    Show this
"""      Alone on a line, it begins a message of several lines, and ends it
Ctrl-C   Stop an answer, or discard what you have typed"#;

pub(super) struct Session<'a> {
    pub(super) accelerator: &'a Accelerator,
    pub(super) model: Model,
    pub(super) encoder: DialogueEncoder<'a>,
    pub(super) detokenizer: Detokenizer<'a>,
    pub(super) generation: Generation,
    /// The most tokens of a prompt and its answer together.
    pub(super) context_length: usize,
    pub(super) history: Vec<Exchange>,
}

impl Session<'_> {
    pub(super) fn talk(&mut self, out: &mut dyn Write) -> Result<()> {
        let mut input = Input::open()?;
        let interrupt = Interrupt::catch(input.is_terminal())?;
        if input.is_terminal() {
            note("Type a message, or /help.");
        }
        while let Some(entry) = input.next_entry()? {
            let outcome = match entry {
                Entry::Command(command) if matches!(command.as_str(), "/exit" | "/quit" | "/bye") => break,
                Entry::Command(command) => self.run_command(&command),
                Entry::Message(question) => self.answer(question, &interrupt, out),
            };
            match outcome {
                // Someone at a terminal can try again. A script's later answers would stand beside the wrong lines.
                Err(Error::Refused(problem)) if input.is_terminal() => note(format_args!("Notice: {problem}")),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn run_command(&mut self, command: &str) -> Result<()> {
        match command {
            "/clear" => {
                self.history.clear();
                note("The conversation is forgotten.");
            }
            "/help" | "/?" => note(HELP),
            _ => refuse!("there is no command {command}. /help lists them."),
        }
        Ok(())
    }

    fn answer(&mut self, question: String, interrupt: &Interrupt, out: &mut dyn Write) -> Result<()> {
        let prompt = self.fit_prompt(&question)?;
        let room = self.context_length - prompt.len();
        let mut generation = self.generation.clone();
        generation.max_new_tokens = generation.max_new_tokens.min(room);
        generation.min_new_tokens = generation.min_new_tokens.map(|least| least.min(room));

        let mut streamer = Streamer::new(&self.detokenizer, out);
        let mut has_ended = false;
        let on_token = |_, token| {
            has_ended = generation.stops_at(token);
            if has_ended {
                return Ok(());
            }
            streamer.put(token)?;
            if interrupt.is_requested() {
                return Err(Error::Interrupted { signal: SIGINT, message: "stopped by Ctrl-C".to_owned() });
            }
            Ok(())
        };
        interrupt.begin_answer();
        let outcome = self.accelerator.evaluate(|pass| self.model.generate(pass, &[prompt], &generation, on_token));
        interrupt.end_answer();
        let answer = streamer.finish()?;

        match outcome {
            Err(Error::Interrupted { .. }) => note("Stopped."),
            Err(error) => return Err(suggest_offload(error)),
            Ok(_) if has_ended => {}
            Ok(_) if room < self.generation.max_new_tokens => note(format_args!(
                "Notice: the answer was cut where the context of {} tokens ends (--max-length)",
                self.context_length
            )),
            Ok(_) => note(format_args!(
                "Notice: the answer was cut after {} (--max-new-tokens)",
                counted(generation.max_new_tokens, "token")
            )),
        }
        self.history.push(Exchange { question, answer });
        Ok(())
    }

    /// Drops the oldest turns until there is room for an answer. The system prompt is no turn, and stays.
    fn fit_prompt(&mut self, question: &str) -> Result<Vec<u32>> {
        let alone = self.encoder.prompt(&[], question)?.ids.len();
        if alone >= self.context_length {
            refuse!(
                "the message makes a prompt of {alone} tokens, and the context holds {} with the answer. Shorten it, or \
                 raise --max-length.",
                self.context_length
            );
        }
        // Few answers come near their limit, so a small context is not given up to one.
        let reserved = self.generation.max_new_tokens.min(self.context_length / 4).max(1);
        let mut dropped = 0;
        let mut prompt = self.encoder.prompt(&self.history, question)?.ids;
        while prompt.len() + reserved > self.context_length && dropped < self.history.len() {
            dropped += 1;
            prompt = self.encoder.prompt(&self.history[dropped..], question)?.ids;
        }
        if dropped > 0 {
            self.history.drain(..dropped);
            note(format_args!(
                "Notice: the conversation has outgrown the context of {} tokens (--max-length), and loses its oldest {}",
                self.context_length,
                if dropped == 1 { "turn".to_owned() } else { counted(dropped, "turn") }
            ));
        }
        Ok(prompt)
    }
}
