//! `hasten generate`: a model's answers to a prompt or to a file of them.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use clap::{ArgAction, Args};
use hasten::torch::{note, printable};
use hasten::{Accelerator, Result, refuse};
use hasten_models::{Example, Generation, Model, Pretrained, Tokenizer, hub_error};
use serde_json::{Value, json};

use crate::data::prompts::Prompts;
use crate::data::{DataFile, FileFlag};
use crate::finetune::flags::{not_negative, whole};
use crate::model_flags::{LoadedModel, ModelFlags, add_placement, suggest_offload};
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
    generation: Option<Generation>,
    throughput: Throughput,
}

#[derive(Default)]
struct Answer {
    text: String,
    /// The new tokens. A classifier has none.
    token_ids: Vec<u32>,
}

#[derive(Default)]
struct Throughput {
    tokens: usize,
    seconds: f64,
}

/// Writes one answer as its tokens come, like transformers' `TextStreamer`.
struct TextStreamer<'a> {
    out: &'a mut dyn Write,
    tokenizer: &'a Tokenizer,
    token_ids: Vec<u32>,
    bytes_written: usize,
}

impl Generate {
    /// Writes the answers to `out` as they come, or the JSON at the end.
    pub fn run(&self, out: &mut impl Write) -> Result<()> {
        let flags = &self.flags;
        if flags.settings()?.ranks.size > 1 {
            refuse!("generate runs in one process. Start it without a launcher.");
        }
        let (accelerator, pretrained) = flags.open()?;
        let prompts = self.open_prompts(&pretrained)?;
        let reading = flags.data.reading(&pretrained)?;
        let mut generation = flags.search.generation(&pretrained, &reading)?;
        if let Some(generation) = &mut generation {
            self.set_sampling(generation)?;
            announce_decoding(generation);
            generation.check()?;
        }
        let prompts = prompts.encode(&pretrained, &reading, self.raw)?;
        if self.input.is_none() && prompts[0].source.is_empty() {
            refuse!("the prompt has no tokens. Give it some text.");
        }

        // A beam search knows no token for certain until it ends.
        let has_one_beam = generation.as_ref().is_some_and(|generation| generation.num_beams == 1);
        let streams = has_one_beam && self.input.is_none() && !flags.json;
        let workload = self.workload(&prompts, generation.as_ref());
        let LoadedModel { model, placement } = flags.load(&pretrained, &accelerator, workload)?;
        let mut answerer = Answerer {
            accelerator: &accelerator,
            pretrained: &pretrained,
            model,
            generation,
            throughput: Throughput::default(),
        };

        let mut for_json = Vec::new();
        for batch in prompts.chunks(self.batch_size) {
            let streamer = if streams { Some(TextStreamer::new(out, pretrained.tokenizer())) } else { None };
            for answer in answerer.answer(batch, streamer).map_err(suggest_offload)? {
                if flags.json {
                    for_json.push(answer);
                } else if streams {
                    writeln!(out)?;
                } else if self.input.is_some() {
                    // A line for each record, so that they can be laid side by side.
                    writeln!(out, "{}", printable(&answer.text).replace('\n', "\\n"))?;
                } else {
                    writeln!(out, "{}", printable(&answer.text))?;
                }
            }
        }

        let speed = answerer.throughput.tokens_per_second();
        if flags.json {
            let mut result = self.as_json(&for_json, speed);
            result["model_impl"] = json!(pretrained.implementation().model_impl());
            if let Some(placement) = &placement {
                add_placement(&mut result, placement, &accelerator)?;
            }
            writeln!(out, "{}", printable(&result.to_string()))?;
        } else if let Some(speed) = speed {
            note(format_args!("{speed:.1} tokens/s"));
        }
        Ok(())
    }

    fn open_prompts(&self, model: &Pretrained) -> Result<Prompts<'_>> {
        if let Some(path) = &self.input {
            let file = DataFile::open(path, FileFlag::Input, &self.flags.data.file_options_for(model))?;
            return Ok(Prompts::File(file.into()));
        }
        let most_prompts = if model.is_classifier() { 2 } else { 1 };
        if self.prompt.len() > most_prompts {
            refuse!(
                "--prompt was given {} times. For several prompts, put them in a file and pass --input.",
                self.prompt.len()
            );
        }
        Ok(Prompts::Typed(&self.prompt))
    }

    /// A file's answers are lists, and a typed prompt's answer stands alone.
    fn as_json(&self, answers: &[Answer], tokens_per_second: Option<f64>) -> Value {
        let mut text: Value = answers.iter().map(|answer| json!(answer.text)).collect();
        let mut token_ids: Value = answers.iter().map(|answer| json!(answer.token_ids)).collect();
        if self.input.is_none() {
            text = text[0].clone();
            token_ids = token_ids[0].clone();
        }
        json!({ "text": text, "token_ids": token_ids, "tokens_per_second": tokens_per_second })
    }

    fn workload(&self, prompts: &[Example], generation: Option<&Generation>) -> Workload {
        let batch_tokens = prompts.chunks(self.batch_size).map(|batch| batch.iter().map(Example::tokens).sum());
        let mut workload = Workload {
            tokens: batch_tokens.max().unwrap_or(0),
            longest: prompts.iter().map(Example::tokens).max().unwrap_or(0),
            ..Workload::default()
        };
        if let Some(generation) = generation {
            workload.sequences = generation.num_beams.saturating_mul(self.batch_size.min(prompts.len()));
            workload.max_new_tokens = generation.max_new_tokens;
        }
        workload
    }

    /// A flag for sampling wins over the model's beams, and one for beams over its sampling.
    fn set_sampling(&self, generation: &mut Generation) -> Result<()> {
        let has_top_p_or_k = self.top_p.is_some() || self.top_k.is_some();
        let asks_to_sample = match self.temperature {
            Some(temperature) => temperature > 0.0,
            None => has_top_p_or_k,
        };
        if asks_to_sample {
            if self.flags.search.num_beams.is_some_and(|beams| beams > 1) {
                refuse!("a beam search does not sample. Leave out --num-beams, or --temperature, --top-p and --top-k.");
            }
            generation.num_beams = 1;
        }
        if let Some(temperature) = self.temperature {
            generation.temperature = temperature;
        } else if has_top_p_or_k && generation.temperature == 0.0 {
            generation.temperature = 1.0;
        }
        generation.top_p = self.top_p.unwrap_or(generation.top_p);
        generation.top_k = self.top_k.unwrap_or(generation.top_k);
        generation.repetition_penalty = self.repetition_penalty.unwrap_or(generation.repetition_penalty);
        generation.seed = self.seed;
        Ok(())
    }
}

fn announce_decoding(generation: &Generation) {
    let &Generation { num_beams, temperature, top_k, top_p, .. } = generation;
    if num_beams > 1 {
        note(format_args!("Decoding: a search with {num_beams} beams"));
    } else if temperature > 0.0 {
        note(format_args!("Decoding: sampling at temperature {temperature}, top-k {top_k}, top-p {top_p}"));
    } else {
        note("Decoding: greedy");
    }
}

impl Answerer<'_> {
    /// An answer for each prompt. A blank prompt gets an empty one.
    fn answer(&mut self, batch: &[Example], streamer: Option<TextStreamer>) -> Result<Vec<Answer>> {
        let not_blank: Vec<_> = batch.iter().filter(|prompt| !prompt.source.is_empty()).cloned().collect();
        let mut answers = if not_blank.is_empty() { Vec::new() } else { self.run_model(not_blank, streamer)? };
        for (position, prompt) in batch.iter().enumerate() {
            if prompt.source.is_empty() {
                answers.insert(position, Answer::default());
            }
        }
        Ok(answers)
    }

    fn run_model(&mut self, prompts: Vec<Example>, mut streamer: Option<TextStreamer>) -> Result<Vec<Answer>> {
        let Some(generation) = &mut self.generation else { return self.classify(&prompts) };
        let prompts: Vec<_> = prompts.into_iter().map(|prompt| prompt.source).collect();
        let started = Instant::now();
        let mut prefill_ended = None;
        let on_token = |_, token| {
            prefill_ended.get_or_insert_with(Instant::now);
            match &mut streamer {
                Some(streamer) => streamer.put(token),
                None => Ok(()),
            }
        };
        let outputs = self.accelerator.evaluate(|pass| self.model.generate(pass, &prompts, generation, on_token))?;
        generation.first_prompt += prompts.len();

        // The speed is that of decoding, so the prefill and its tokens count only where there are no others.
        let tokens: usize = outputs.iter().map(Vec::len).sum();
        match prefill_ended {
            Some(prefill_ended) if tokens > prompts.len() => self.throughput.add(tokens - prompts.len(), prefill_ended),
            _ => self.throughput.add(tokens, started),
        }

        let mut answers = Vec::new();
        for token_ids in outputs {
            let text = self.pretrained.tokenizer().decode(&token_ids, true).map_err(hub_error)?;
            answers.push(Answer { text, token_ids });
        }
        Ok(answers)
    }

    fn classify(&self, prompts: &[Example]) -> Result<Vec<Answer>> {
        let predicted = self.accelerator.evaluate(|pass| predictions(&self.model.logits(pass, prompts)?))?;
        let names = predicted.into_iter().map(|prediction| label_name(self.pretrained.labels(), prediction));
        Ok(names.map(|text| Answer { text, token_ids: Vec::new() }).collect())
    }
}

impl Throughput {
    fn add(&mut self, tokens: usize, since: Instant) {
        self.tokens += tokens;
        self.seconds += since.elapsed().as_secs_f64();
    }

    fn tokens_per_second(&self) -> Option<f64> {
        if self.tokens > 0 { Some(self.tokens as f64 / self.seconds) } else { None }
    }
}

impl<'a> TextStreamer<'a> {
    fn new(out: &'a mut dyn Write, tokenizer: &'a Tokenizer) -> Self {
        Self { out, tokenizer, token_ids: Vec::new(), bytes_written: 0 }
    }

    fn put(&mut self, token: u32) -> Result<()> {
        self.token_ids.push(token);
        let text = self.tokenizer.decode(&self.token_ids, true).map_err(hub_error)?;
        // A character may take several tokens, and decodes as U+FFFD until the last has come.
        if let Some(new_text) = text.trim_end_matches('\u{fffd}').get(self.bytes_written..) {
            self.bytes_written += new_text.len();
            self.out.write_all(printable(new_text).as_bytes())?;
            self.out.flush()?;
        }
        Ok(())
    }
}
