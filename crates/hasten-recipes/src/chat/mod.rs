//! `hasten chat`: talking with a model in the terminal.

mod input;
mod interrupt;
mod session;
mod streamer;

use std::io::Write;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use hasten::torch::note;
use hasten::{Error, Result, refuse};
use hasten_models::{Generation, Pretrained, Task};

use self::session::Session;
use self::streamer::Detokenizer;
use crate::adjust;
use crate::data::dialogue::DialogueEncoder;
use crate::data::{Reading, RecordKind};
use crate::model_flags::{LoadedModel, ModelFlags};
use crate::placing::Workload;
use crate::sampling_flags::SamplingFlags;

/// Enough for most models to reason and then answer.
const DEFAULT_MAX_NEW_TOKENS: usize = 2048;
/// Each answer reads the whole conversation again, which at a model's full length would take minutes.
const LONGEST_DEFAULT_CONTEXT: usize = 8192;
/// The flags that come with `generate`'s, and are for files, translation or answers that cannot stream.
const UNUSED_FLAGS: [&str; 14] = [
    "label_separator",
    "label_columns",
    "threshold",
    "json",
    "num_beams",
    "source",
    "target",
    "source_lang",
    "target_lang",
    "split",
    "encoding",
    "delimiter",
    "header",
    "cache_tokens",
];

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Chat {
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
}

impl Chat {
    /// The subcommand, with its flags.
    pub fn command() -> Command {
        let for_chat = |flag: clap::Arg| {
            match flag.get_id().as_str() {
            "system" => flag.help("The system prompt [default: what the model was trained with]"),
            "prefix" => flag.help("Text to put before the first message [default: what the model was trained with]"),
            "chat_template" => flag.help("A Jinja file, or a model to take the template from [default: the model's]"),
            "max_length" => flag.help(format!(
                "The context: the most tokens of the conversation and an answer together [default: the model's, at most \
                 {LONGEST_DEFAULT_CONTEXT}]"
            )),
            "max_new_tokens" => flag.help(format!("The most tokens of an answer [default: {DEFAULT_MAX_NEW_TOKENS}]")),
            name if UNUSED_FLAGS.contains(&name) => flag.hide(true),
            _ => flag,
        }
        };
        Self::augment_args(Command::new("chat"))
            .mut_args(adjust)
            .mut_args(for_chat)
            .args_override_self(true)
            .about("Talk with a model or an adapter in the terminal")
    }

    /// `matches` are of [`Self::command`].
    pub fn from_matches(matches: &ArgMatches) -> Result<Self> {
        for id in matches.ids().map(clap::Id::as_str) {
            if UNUSED_FLAGS.contains(&id) && matches.value_source(id) == Some(ValueSource::CommandLine) {
                refuse!("chat has no use for --{}. Leave it out, or use `hasten generate`.", id.replace('_', "-"));
            }
        }
        Self::from_arg_matches(matches).map_err(|error| Error::refused(error.to_string()))
    }

    /// Answers stdin until it ends. Only the answers go to `out`.
    pub fn run(&self, out: &mut impl Write) -> Result<()> {
        let flags = &self.flags;
        if flags.settings()?.ranks.size > 1 {
            refuse!("chat runs in one process. Start it without a launcher.");
        }
        let (accelerator, pretrained) = flags.open()?;
        check_can_chat(&pretrained)?;
        let reading = flags.data.reading(&pretrained, RecordKind::Answers)?;
        let generation = self.generation(&pretrained, &reading)?;
        let context_length = self.context_length(&pretrained);

        let encoder = DialogueEncoder::new(&pretrained, &reading)?;
        let has_template = pretrained.chat_template().is_some();
        if !has_template && !reading.usage.plain_chat {
            note(
                "Notice: this model has no chat template, so turns are written as `User:` and `Assistant:` lines, which \
                 it may not know. `hasten generate` gives it a plain prompt.",
            );
        }
        // A template that refuses a system prompt is also found here, before the weights are read.
        if encoder.prompt(&[], "Hello")?.lacks_system {
            note("Warning: the system prompt is left out, because the chat template does not show it");
        }
        let mut hidden = pretrained.tokenizer().added_tokens();
        hidden.retain(|token| token.is_special && !encoder.marks_reasoning(&token.text));
        let detokenizer = Detokenizer {
            tokenizer: pretrained.tokenizer(),
            hidden: hidden.into_iter().map(|token| token.id).collect(),
            trims_start: !has_template,
        };

        let workload = Workload {
            tokens: context_length,
            longest: context_length,
            sequences: 1,
            top_k: (generation.temperature > 0.0).then_some(generation.top_k),
            ..Workload::default()
        };
        let LoadedModel { model, .. } = flags.load(&pretrained, &accelerator, workload)?;
        let history = Vec::new();
        Session { accelerator: &accelerator, model, encoder, detokenizer, generation, context_length, history }
            .talk(out)
    }

    fn generation(&self, model: &Pretrained, reading: &Reading) -> Result<Generation> {
        let search = &self.flags.search;
        let max_new_tokens = search.max_new_tokens.unwrap_or(DEFAULT_MAX_NEW_TOKENS);
        let Some(mut generation) = search.with_limit(model, reading, max_new_tokens)? else {
            hasten::bug!("a causal model has no generation config");
        };
        if generation.num_beams > 1 {
            note("Notice: the model asks for a beam search, which cannot stream, so chat uses one beam");
            generation.num_beams = 1;
        }
        self.sampling.apply(&mut generation);
        generation.check()?;
        let Generation { temperature, top_k, top_p, .. } = generation;
        if temperature > 0.0 {
            note(format_args!("Decoding: sampling at temperature {temperature}, top-k {top_k}, top-p {top_p}"));
        } else {
            note("Decoding: greedy");
        }
        Ok(generation)
    }

    fn context_length(&self, model: &Pretrained) -> usize {
        let limits = [model.max_length(), model.length_limit()].into_iter().flatten();
        self.flags.data.max_length.unwrap_or(limits.fold(LONGEST_DEFAULT_CONTEXT, usize::min))
    }
}

fn check_can_chat(model: &Pretrained) -> Result<()> {
    let kind = match model.task() {
        Task::Causal => return Ok(()),
        Task::Seq2seq => "an encoder-decoder, which answers one text at a time",
        Task::Classify => "a classifier, which gives a label",
    };
    refuse!("chat needs a causal model, and this is {kind}. Try it with `hasten generate --prompt TEXT`.")
}
