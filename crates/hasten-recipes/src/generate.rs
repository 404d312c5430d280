//! `hasten generate`: a model's answers to a prompt or to a file of them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{ArgAction, Args};
use hasten::torch::{note, printable};
use hasten::{Accelerator, Result, refuse};
use hasten_models::{Example, Generation, GenerationEvent, Model, Pretrained, Tokenizer, hub_error};
use serde_json::{Value, json};

use crate::data::prompts::Prompts;
use crate::data::{DataFile, FileFlag, RecordKind};
use crate::finetune::flags::{not_negative, whole};
use crate::model_flags::{LoadedModel, ModelFlags, add_placement, suggest_offload};
use crate::objectives::{label_name, predictions, supervised};
use crate::placing::Workload;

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
    /// Samples to draw for each prompt
    #[arg(long, value_name = "N", default_value = "1", value_parser = whole::<1>, help_heading = "Generating")]
    num_return_sequences: usize,
    /// Decides what is sampled
    #[arg(long, value_name = "N", default_value = "42", help_heading = "Generating")]
    seed: u64,
    /// Prompts of --input to run together
    #[arg(long, value_name = "N", default_value = "16", value_parser = whole::<1>, help_heading = "Generating")]
    batch_size: usize,
}

/// A loaded model.
struct Answerer<'a> {
    accelerator: &'a Accelerator,
    pretrained: &'a Pretrained,
    model: Model,
}

#[derive(Default)]
struct Answer {
    text: String,
    /// The new tokens. A classifier has none.
    token_ids: Vec<u32>,
}

/// Takes the answers in any order, and writes each as soon as all before it have been.
struct AnswerWriter<'a> {
    out: &'a mut dyn Write,
    style: Style<'a>,
    /// Answers that came before their turn, by position.
    waiting: BTreeMap<usize, Answer>,
    written: usize,
}

enum Style<'a> {
    /// They are kept for one object at the end.
    Json(Vec<Answer>),
    Streamed(TextStreamer<'a>),
    /// A line for each, so that they can be laid beside their records.
    Lines,
    Whole,
}

/// Writes one answer as its tokens come, like transformers' `TextStreamer`.
struct TextStreamer<'a> {
    tokenizer: &'a Tokenizer,
    token_ids: Vec<u32>,
    bytes_written: usize,
}

/// Times the decode steps. A sequence's first token comes from reading its prompt, so neither it nor its time counts.
struct DecodingClock {
    started: Instant,
    last_token: Instant,
    has_token: Vec<bool>,
    decoded_tokens: usize,
    decoding_time: Duration,
    /// Those of the sequences that have ended.
    all_tokens: usize,
}

impl Generate {
    /// Writes the answers to `out` as they come, or the JSON at the end.
    pub fn run(&self, out: &mut impl Write) -> Result<()> {
        let flags = &self.flags;
        if flags.settings()?.ranks.size > 1 {
            refuse!("generate runs in one process. Start it without a launcher.");
        }
        let (accelerator, pretrained) = flags.open()?;
        let (records, _) = supervised(pretrained.task());
        let prompts = self.open_prompts(&pretrained, records)?;
        let reading = flags.data.reading(&pretrained, records)?;
        let mut generation = flags.search.generation(&pretrained, &reading)?;
        if let Some(generation) = &mut generation {
            self.set_sampling(generation)?;
            announce_decoding(generation);
            generation.check()?;
        } else if self.num_return_sequences > 1 {
            refuse!("a classifier gives one label, and draws no samples. Leave out --num-return-sequences.");
        }
        let prompts = prompts.encode(&pretrained, &reading, self.raw)?;
        if self.input.is_none() && prompts[0].source.is_empty() {
            refuse!("the prompt has no tokens. Give it some text.");
        }

        // A beam search knows no token for certain until it ends.
        let has_one_beam = generation.as_ref().is_some_and(|generation| generation.num_beams == 1);
        let style = if flags.json {
            Style::Json(Vec::new())
        } else if self.has_several_answers() {
            Style::Lines
        } else if has_one_beam {
            Style::Streamed(TextStreamer::new(pretrained.tokenizer()))
        } else {
            Style::Whole
        };
        let workload = self.workload(&prompts, generation.as_ref());
        let LoadedModel { model, placement } = flags.load(&pretrained, &accelerator, workload)?;
        let answerer = Answerer { accelerator: &accelerator, pretrained: &pretrained, model };
        let mut writer = AnswerWriter { out, style, waiting: BTreeMap::new(), written: 0 };
        let speed = self.answer_all(&answerer, prompts, generation.as_ref(), &mut writer).map_err(suggest_offload)?;

        if let Style::Json(answers) = writer.style {
            let mut result = self.as_json(&answers, speed);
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

    fn has_several_answers(&self) -> bool {
        self.input.is_some() || self.num_return_sequences > 1
    }

    /// A blank prompt gets empty answers. Gives the tokens a second, if there were any tokens.
    fn answer_all(
        &self,
        answerer: &Answerer,
        prompts: Vec<Example>,
        generation: Option<&Generation>,
        writer: &mut AnswerWriter,
    ) -> Result<Option<f64>> {
        let mut not_blank = Vec::new();
        // Where each answer of those prompts goes among all.
        let mut positions = Vec::new();
        for (index, prompt) in prompts.into_iter().enumerate() {
            let own_positions = index * self.num_return_sequences..(index + 1) * self.num_return_sequences;
            if prompt.source.is_empty() {
                for position in own_positions {
                    writer.finish(position, Answer::default())?;
                }
            } else {
                not_blank.push(prompt);
                positions.extend(own_positions);
            }
        }
        if let Some(generation) = generation
            && !not_blank.is_empty()
        {
            return answerer.generate(not_blank, &positions, generation, writer).map(Some);
        }
        for (batch, positions) in not_blank.chunks(self.batch_size).zip(positions.chunks(self.batch_size)) {
            for (answer, position) in answerer.classify(batch)?.into_iter().zip(positions) {
                writer.finish(*position, answer)?;
            }
        }
        Ok(None)
    }

    fn open_prompts(&self, model: &Pretrained, records: RecordKind) -> Result<Prompts<'_>> {
        if let Some(path) = &self.input {
            let file = DataFile::open(path, FileFlag::Input, &self.flags.data.file_options_for(model))?;
            return Ok(Prompts::File(file.into()));
        }
        if self.prompt.len() > records.most_sources() {
            refuse!(
                "--prompt was given {} times. For several prompts, put them in a file and pass --input.",
                self.prompt.len()
            );
        }
        Ok(Prompts::Typed(&self.prompt))
    }

    /// Several answers are lists, and a typed prompt's only answer stands alone.
    fn as_json(&self, answers: &[Answer], tokens_per_second: Option<f64>) -> Value {
        let mut text: Value = answers.iter().map(|answer| json!(answer.text)).collect();
        let mut token_ids: Value = answers.iter().map(|answer| json!(answer.token_ids)).collect();
        if !self.has_several_answers() {
            text = text[0].clone();
            token_ids = token_ids[0].clone();
        }
        json!({ "text": text, "token_ids": token_ids, "tokens_per_second": tokens_per_second })
    }

    fn workload(&self, prompts: &[Example], generation: Option<&Generation>) -> Workload {
        // Any neighbours may be read together, once earlier prompts have ended.
        let batches = prompts.windows(self.batch_size.min(prompts.len()).max(1));
        let batch_tokens = batches.map(|batch| batch.iter().map(Example::tokens).sum());
        let mut workload = Workload {
            tokens: batch_tokens.max().unwrap_or(0),
            longest: prompts.iter().map(Example::tokens).max().unwrap_or(0),
            ..Workload::default()
        };
        if let Some(generation) = generation {
            workload.sequences = generation.rows_per_prompt().saturating_mul(self.batch_size.min(prompts.len()));
            workload.max_new_tokens = generation.max_new_tokens;
            workload.top_k = (generation.temperature > 0.0).then_some(generation.top_k);
        }
        workload
    }

    /// A flag for sampling wins over the model's beams, and one for beams over its sampling.
    fn set_sampling(&self, generation: &mut Generation) -> Result<()> {
        let has_sampling_flag = self.top_p.is_some() || self.top_k.is_some() || self.num_return_sequences > 1;
        let asks_to_sample = match self.temperature {
            Some(temperature) => temperature > 0.0,
            None => has_sampling_flag,
        };
        if asks_to_sample {
            if self.flags.search.num_beams.is_some_and(|beams| beams > 1) {
                refuse!(
                    "a beam search does not sample. Leave out --num-beams, or --temperature, --top-p, --top-k and \
                     --num-return-sequences."
                );
            }
            generation.num_beams = 1;
        }
        if let Some(temperature) = self.temperature {
            generation.temperature = temperature;
        } else if has_sampling_flag && generation.temperature == 0.0 {
            generation.temperature = 1.0;
        }
        generation.top_p = self.top_p.unwrap_or(generation.top_p);
        generation.top_k = self.top_k.unwrap_or(generation.top_k);
        generation.repetition_penalty = self.repetition_penalty.unwrap_or(generation.repetition_penalty);
        generation.num_return_sequences = self.num_return_sequences;
        generation.batch_size = Some(self.batch_size);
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
    /// Gives the tokens a second.
    fn generate(
        &self,
        prompts: Vec<Example>,
        positions: &[usize],
        generation: &Generation,
        writer: &mut AnswerWriter,
    ) -> Result<f64> {
        let prompts: Vec<_> = prompts.into_iter().map(|prompt| prompt.source).collect();
        let mut clock = DecodingClock::start(positions.len());
        let on_event = |event| match event {
            GenerationEvent::Token { sequence, token } => {
                clock.count_token(sequence);
                writer.stream(token)
            }
            GenerationEvent::Finished { sequence, tokens } => {
                clock.all_tokens += tokens.len();
                let text = self.pretrained.tokenizer().decode(&tokens, true).map_err(hub_error)?;
                writer.finish(positions[sequence], Answer { text, token_ids: tokens })
            }
        };
        self.accelerator.evaluate(|pass| self.model.generate_each(pass, &prompts, generation, on_event))?;
        Ok(clock.tokens_per_second())
    }

    fn classify(&self, prompts: &[Example]) -> Result<Vec<Answer>> {
        let predicted = self.accelerator.evaluate(|pass| predictions(&self.model.logits(pass, prompts)?))?;
        let names = predicted.into_iter().map(|prediction| label_name(self.pretrained.labels(), prediction));
        Ok(names.map(|text| Answer { text, token_ids: Vec::new() }).collect())
    }
}

impl DecodingClock {
    fn start(sequences: usize) -> Self {
        let started = Instant::now();
        let has_token = vec![false; sequences];
        Self {
            started,
            last_token: started,
            has_token,
            decoded_tokens: 0,
            decoding_time: Duration::ZERO,
            all_tokens: 0,
        }
    }

    fn count_token(&mut self, sequence: usize) {
        let now = Instant::now();
        if self.has_token[sequence] {
            self.decoded_tokens += 1;
            self.decoding_time += now - self.last_token;
        }
        self.has_token[sequence] = true;
        self.last_token = now;
    }

    /// A beam search tells no tokens as it goes, and an answer of one token has no decode step. Then all the time counts.
    fn tokens_per_second(&self) -> f64 {
        if self.decoded_tokens == 0 {
            return self.all_tokens as f64 / self.started.elapsed().as_secs_f64();
        }
        self.decoded_tokens as f64 / self.decoding_time.as_secs_f64()
    }
}

impl AnswerWriter<'_> {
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
    fn new(tokenizer: &'a Tokenizer) -> Self {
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
