//! `hasten generate`: a model's answers to a prompt or to a file of them.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use clap::{ArgAction, Args};
use hasten::torch::{note, printable};
use hasten::{Accelerator, Result, refuse};
use hasten_models::{Example, Generation, Model, Pretrained, hub_error};
use serde_json::{Value, json};

use crate::data::prompts::Prompts;
use crate::data::{DataFile, FileFlag};
use crate::finetune::flags::{not_negative, whole};
use crate::model_flags::{ModelFlags, describe, with_remedy};
use crate::placing::Workload;
use crate::scoring::{label_name, predictions};

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Generate {
    /// What to answer. A classifier may be given two
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        required_unless_present = "input",
        conflicts_with = "input"
    )]
    prompt: Vec<String>,
    /// A file with a prompt in each record or on each line
    #[arg(long, value_name = "PATH")]
    input: Option<PathBuf>,
    /// Leave out the chat template
    #[arg(long, action = ArgAction::Set)]
    raw: bool,
    #[command(flatten)]
    flags: ModelFlags,
    /// Sample at this temperature; 0 takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T", value_parser = not_negative, help_heading = "Generating")]
    temperature: Option<f64>,
    /// Sample among the fewest tokens that have this much probability [default: the model's, or 1]
    #[arg(long, value_name = "P", value_parser = not_negative, help_heading = "Generating")]
    top_p: Option<f64>,
    /// Sample among this many tokens; 0 is all [default: the model's, or 50]
    #[arg(long, value_name = "K", value_parser = whole::<0>, help_heading = "Generating")]
    top_k: Option<usize>,
    /// Above 1, it makes tokens that the text already has less likely [default: the model's]
    #[arg(long, value_name = "FACTOR", value_parser = not_negative, help_heading = "Generating")]
    repetition_penalty: Option<f64>,
    /// Decides what is sampled
    #[arg(long, value_name = "N", default_value = "42", help_heading = "Generating")]
    seed: u64,
    /// Prompts of --input to run together
    #[arg(long, value_name = "N", default_value = "16", value_parser = whole::<1>, help_heading = "Generating")]
    batch_size: usize,
}

/// A loaded model, and how fast it has been.
struct Answerer<'a> {
    accelerator: &'a Accelerator,
    pretrained: &'a Pretrained,
    model: Model,
    /// `None` for a classifier.
    options: Option<Generation>,
    tokens: usize,
    seconds: f64,
}

impl Generate {
    /// Writes the answers to `out` as they come, or the JSON at the end.
    pub fn run(&self, out: &mut impl Write) -> Result<()> {
        let flags = &self.flags;
        if flags.settings()?.ranks.size > 1 {
            refuse!("generate runs in one process. Start it without a launcher.");
        }
        let (accelerator, pretrained) = flags.open()?;
        let open = |path: &PathBuf| DataFile::open(path, FileFlag::Input, &flags.data.file_options_for(&pretrained));
        let prompts = self
            .input
            .as_ref()
            .map(open)
            .transpose()?
            .map_or(Prompts::Typed(&self.prompt), |file| Prompts::File(file.into()));
        if self.prompt.len() > 1 + usize::from(pretrained.is_classifier()) {
            refuse!(
                "--prompt was given {} times. For several prompts, put them in a file and pass --input.",
                self.prompt.len()
            );
        }
        let reading = flags.data.reading(&pretrained)?;
        let options =
            flags.search.generation(&pretrained, &reading)?.map(|options| self.with_sampling(options)).transpose()?;
        let prompts = prompts.encode(&pretrained, &reading, self.raw)?;
        if self.input.is_none() && prompts[0].source.is_empty() {
            refuse!("the prompt has no tokens. Give it some text.");
        }

        let streams =
            self.input.is_none() && !flags.json && options.as_ref().is_some_and(|options| options.num_beams == 1);
        let (model, plan) = flags.load(&pretrained, &accelerator, self.workload(&prompts, options.as_ref()))?;
        let mut answerer =
            Answerer { accelerator: &accelerator, pretrained: &pretrained, model, options, tokens: 0, seconds: 0.0 };
        let (mut texts, mut token_ids) = (Vec::new(), Vec::new());
        for batch in prompts.chunks(self.batch_size) {
            for (text, tokens) in answerer.answer(batch, streams.then_some(&mut *out)).map_err(with_remedy)? {
                match self.input {
                    _ if flags.json => {
                        texts.push(text);
                        token_ids.push(tokens);
                    }
                    // A line for each record, so that they can be laid side by side.
                    Some(_) => writeln!(out, "{}", printable(&text).replace('\n', "\\n"))?,
                    None => writeln!(out, "{}", printable(if streams { "" } else { &text }))?,
                }
            }
        }
        let speed = (answerer.tokens > 0).then(|| answerer.tokens as f64 / answerer.seconds);
        if !flags.json {
            if let Some(speed) = speed {
                note(format_args!("{speed:.1} tokens/s"));
            }
            return Ok(());
        }
        let one_or_all = |all: Value| if self.input.is_some() { all } else { all[0].clone() };
        let results = [
            ("text", one_or_all(json!(texts))),
            ("token_ids", one_or_all(json!(token_ids))),
            ("tokens_per_second", json!(speed)),
        ];
        let placement = plan.map(|plan| describe(&plan, &accelerator)).transpose()?;
        let json: Value = results.into_iter().chain(placement.into_iter().flatten()).collect();
        Ok(writeln!(out, "{}", printable(&json.to_string()))?)
    }

    fn workload(&self, prompts: &[Example], options: Option<&Generation>) -> Workload {
        let batches = prompts.chunks(self.batch_size).map(|batch| batch.iter().map(Example::tokens).sum());
        Workload {
            tokens: batches.max().unwrap_or(0),
            longest: prompts.iter().map(Example::tokens).max().unwrap_or(0),
            texts: options.map_or(0, |options| options.num_beams.saturating_mul(self.batch_size.min(prompts.len()))),
            new_tokens: options.map_or(0, |options| options.max_new_tokens),
            is_scored: false,
        }
    }

    /// A flag for sampling wins over the model's beams, and one for beams over its sampling.
    fn with_sampling(&self, mut options: Generation) -> Result<Generation> {
        let narrows = self.top_p.is_some() || self.top_k.is_some();
        let asked = self.temperature.or((narrows && options.temperature == 0.0).then_some(1.0));
        if asked.map_or(narrows, |temperature| temperature > 0.0) {
            if self.flags.search.num_beams.is_some_and(|beams| beams > 1) {
                refuse!("a beam search does not sample. Leave out --num-beams, or --temperature, --top-p and --top-k.");
            }
            options.num_beams = 1;
        }
        options.temperature = asked.unwrap_or(options.temperature);
        (options.top_p, options.top_k) = (self.top_p.unwrap_or(options.top_p), self.top_k.unwrap_or(options.top_k));
        (options.repetition_penalty, options.seed) =
            (self.repetition_penalty.unwrap_or(options.repetition_penalty), self.seed);
        let Generation { num_beams, temperature, top_k, top_p, .. } = options;
        match num_beams {
            2.. => note(format_args!("Decoding: a search with {num_beams} beams")),
            _ if temperature > 0.0 => {
                note(format_args!("Decoding: sampling at temperature {temperature}, top-k {top_k}, top-p {top_p}"));
            }
            _ => note("Decoding: greedy"),
        }
        options.check().map(|()| options)
    }
}

impl Answerer<'_> {
    /// Each prompt's text and new tokens. A blank prompt gets neither.
    fn answer(&mut self, batch: &[Example], mut stream: Option<&mut impl Write>) -> Result<Vec<(String, Vec<u32>)>> {
        let asked: Vec<_> = batch.iter().filter(|prompt| !prompt.source.is_empty()).cloned().collect();
        let decode = |tokens: &[u32]| self.pretrained.tokenizer().decode(tokens, true).map_err(hub_error);
        let answers = match &mut self.options {
            _ if asked.is_empty() => Vec::new(),
            None => {
                let found = self.accelerator.evaluate(|pass| predictions(&self.model.logits(pass, &asked)?))?;
                found
                    .into_iter()
                    .map(|prediction| (label_name(self.pretrained.labels(), prediction), Vec::new()))
                    .collect()
            }
            Some(options) => {
                let prompts: Vec<_> = asked.into_iter().map(|prompt| prompt.source).collect();
                let (started, mut first_token, mut so_far, mut shown) = (Instant::now(), None, Vec::new(), 0);
                let on_token = |_, token| {
                    first_token.get_or_insert_with(Instant::now);
                    let Some(out) = &mut stream else { return Ok(()) };
                    so_far.push(token);
                    // A character may take several tokens.
                    let text = decode(&so_far)?;
                    if let Some(new) = text.trim_end_matches('\u{fffd}').get(shown..) {
                        shown += new.len();
                        out.write_all(printable(new).as_bytes()).and_then(|()| out.flush())?;
                    }
                    Ok(())
                };
                let outputs =
                    self.accelerator.evaluate(|pass| self.model.generate(pass, &prompts, options, on_token))?;
                options.first_prompt += prompts.len();
                // The first token comes with reading the prompt, which is left out where there are more.
                let tokens = outputs.iter().map(Vec::len).sum::<usize>();
                let first_token = first_token.filter(|_| tokens > prompts.len());
                self.tokens += tokens - first_token.map_or(0, |_| prompts.len());
                self.seconds += first_token.unwrap_or(started).elapsed().as_secs_f64();
                outputs.into_iter().map(|tokens| Ok((decode(&tokens)?, tokens))).collect::<Result<_>>()?
            }
        };
        let mut answers = answers.into_iter();
        Ok(batch
            .iter()
            .map(|prompt| (!prompt.source.is_empty()).then(|| answers.next()).flatten().unwrap_or_default())
            .collect())
    }
}
