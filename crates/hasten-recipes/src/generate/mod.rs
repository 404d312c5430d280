//! `hasten generate`: a model's answers to a prompt or to a file of them.

mod answerer;
mod csv_cells;
mod lengths;
mod output_file;
mod predictions;
mod printing;

use std::io::Write;
use std::path::PathBuf;

use clap::{ArgAction, Args};
use hasten::dispatch::Plan;
use hasten::torch::{note, printable};
use hasten::{Accelerator, Result, refuse};
use hasten_data::counted;
use hasten_models::{Generation, Pretrained};
use serde_json::{Value, json};

use self::answerer::{Answer, Answerer};
use self::lengths::Lengths;
use self::output_file::OutputFile;
use self::predictions::Records;
use self::printing::{AnswerWriter, Style, TextStreamer};
use crate::data::prompts::Prompts;
use crate::data::{DataFile, DatasetFlags, FileFlag, Reading, RecordKind, Source};
use crate::finetune::flags::whole;
use crate::model_flags::{LoadedModel, ModelFlags, add_placement};
use crate::objectives::supervised;
use crate::sampling_flags::SamplingFlags;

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
    /// A file or a dataset on the Hub, with a prompt in each record or on each line
    #[arg(long, value_name = "SOURCE")]
    input: Option<PathBuf>,
    #[command(flatten)]
    datasets: DatasetFlags,
    /// Write each record of --input with its prediction to this file: NAME.jsonl or NAME.csv [default: print the answers]
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    output: Option<PathBuf>,
    /// Replace a file that is at --output, once all the records have their predictions
    #[arg(long, action = ArgAction::Set)]
    overwrite: bool,
    /// Leave out the chat template
    #[arg(long, action = ArgAction::Set)]
    raw: bool,
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    /// Samples to draw for each prompt
    #[arg(long, value_name = "N", default_value = "1", value_parser = whole::<1>, help_heading = "Generating")]
    num_return_sequences: usize,
    /// Prompts of --input to run together
    #[arg(long, value_name = "N", default_value = "16", value_parser = whole::<1>, help_heading = "Generating")]
    batch_size: usize,
}

/// A model whose weights have not been read, and how it is to be asked.
struct Job {
    accelerator: Accelerator,
    pretrained: Pretrained,
    reading: Reading,
    /// `None` for a classifier.
    generation: Option<Generation>,
}

impl Generate {
    /// Writes the answers to `out` as they come, or the JSON at the end. With `--output`, it says there what was written.
    pub fn run(&self, out: &mut impl Write) -> Result<()> {
        let flags = &self.flags;
        if flags.settings()?.ranks.size > 1 {
            refuse!("generate runs in one process. Start it without a launcher.");
        }
        let input = self.datasets.sources(self.input.as_slice(), flags.data.split.as_ref())?.pop();
        self.datasets.check_apply_to(input.iter())?;
        let output = match &self.output {
            Some(output) => Some(OutputFile::plan(output, input.as_ref().and_then(Source::path), self.overwrite)?),
            None if self.overwrite => refuse!("--overwrite is for --output. Name a file to write, or leave it out."),
            None => None,
        };
        let (accelerator, pretrained) = flags.open()?;
        let (records, _) = supervised(pretrained.task());
        let prompts = self.open_prompts(input.as_ref(), &pretrained, records)?;
        let mut reading = flags.data.reading(&pretrained, records)?;
        if let Some(source) = input
            && !source.columns.is_empty()
        {
            reading = reading.with_columns(&pretrained, source.columns);
        }
        let mut generation = flags.search.generation(&pretrained, &reading)?;
        if let Some(generation) = &mut generation {
            self.set_sampling(generation)?;
            announce_decoding(generation);
            generation.check()?;
        } else if self.num_return_sequences > 1 {
            refuse!("a classifier gives one label, and draws no samples. Leave out --num-return-sequences.");
        }
        let job = Job { accelerator, pretrained, reading, generation };
        match output {
            Some(output) => self.write_file(&job, prompts, &output, out),
            None => self.print(&job, prompts, out),
        }
    }

    fn print(&self, job: &Job, prompts: Prompts, out: &mut dyn Write) -> Result<()> {
        let prompts = prompts.encode(&job.pretrained, &job.reading, self.raw)?;
        if self.input.is_none() && prompts[0].source.is_empty() {
            refuse!("the prompt has no tokens. Give it some text.");
        }
        // A beam search knows no token for certain until it ends.
        let has_one_beam = job.generation.as_ref().is_some_and(|generation| generation.num_beams == 1);
        let style = if self.flags.json {
            Style::Json(Vec::new())
        } else if self.has_several_answers() {
            Style::Lines
        } else if has_one_beam {
            Style::Streamed(TextStreamer::new(job.pretrained.tokenizer()))
        } else {
            Style::Whole
        };
        let mut lengths = Lengths::new(self.batch_size);
        for prompt in &prompts {
            lengths.add(prompt);
        }
        let (mut answerer, placement) = self.load(job, &lengths)?;
        let mut writer = AnswerWriter::new(out, style);
        answerer.answer(prompts, &mut writer)?;

        if let Style::Json(answers) = writer.style {
            return print_json(self.as_json(&answers), job, &answerer, placement.as_ref(), out);
        }
        announce_speed(&answerer);
        Ok(())
    }

    fn write_file(&self, job: &Job, prompts: Prompts, output: &OutputFile, out: &mut dyn Write) -> Result<()> {
        let mut lengths = Lengths::new(self.batch_size);
        let records = Records::read(prompts, job, self.raw, output, &mut lengths)?;
        let rows = output.start(&records.columns())?;
        let (mut answerer, placement) = self.load(job, &lengths)?;
        records.write_predictions(&mut answerer, self.batch_size, rows)?;

        let path = output.path.display().to_string();
        if self.flags.json {
            let result = json!({ "output": path, "records": lengths.count, "skipped": records.blank });
            return print_json(result, job, &answerer, placement.as_ref(), out);
        }
        announce_speed(&answerer);
        Ok(writeln!(out, "Wrote {} to {}", counted(lengths.count, "record"), printable(&path))?)
    }

    fn load<'a>(&self, job: &'a Job, lengths: &Lengths) -> Result<(Answerer<'a>, Option<Plan>)> {
        let Job { accelerator, pretrained, generation, .. } = job;
        let workload = lengths.workload(generation.as_ref());
        let LoadedModel { model, placement } = self.flags.load(pretrained, accelerator, workload)?;
        Ok((Answerer::new(accelerator, pretrained, model, generation.clone(), self.batch_size), placement))
    }

    fn has_several_answers(&self) -> bool {
        self.input.is_some() || self.num_return_sequences > 1
    }

    fn open_prompts(&self, input: Option<&Source>, model: &Pretrained, records: RecordKind) -> Result<Prompts<'_>> {
        if let Some(source) = input {
            let file = DataFile::open(source, FileFlag::Input, &self.flags.data.file_options_for(model))?;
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
    fn as_json(&self, answers: &[Answer]) -> Value {
        let mut text: Value = answers.iter().map(|answer| json!(answer.text)).collect();
        let mut token_ids: Value = answers.iter().map(|answer| json!(answer.token_ids)).collect();
        if !self.has_several_answers() {
            text = text[0].clone();
            token_ids = token_ids[0].clone();
        }
        json!({ "text": text, "token_ids": token_ids })
    }

    /// A flag for sampling wins over the model's beams, and one for beams over its sampling.
    fn set_sampling(&self, generation: &mut Generation) -> Result<()> {
        if self.sampling.ask_to_sample().unwrap_or(self.num_return_sequences > 1) {
            if self.flags.search.num_beams.is_some_and(|beams| beams > 1) {
                refuse!(
                    "a beam search does not sample. Leave out --num-beams, or --temperature, --top-p, --top-k and \
                     --num-return-sequences."
                );
            }
            generation.num_beams = 1;
        }
        self.sampling.apply(generation);
        if self.num_return_sequences > 1 && generation.temperature == 0.0 && self.sampling.ask_to_sample().is_none() {
            generation.temperature = 1.0;
        }
        generation.num_return_sequences = self.num_return_sequences;
        generation.batch_size = Some(self.batch_size);
        Ok(())
    }
}

fn print_json(
    mut result: Value,
    job: &Job,
    answerer: &Answerer,
    placement: Option<&Plan>,
    out: &mut dyn Write,
) -> Result<()> {
    result["tokens_per_second"] = json!(answerer.tokens_per_second());
    result["model_impl"] = json!(job.pretrained.implementation().model_impl());
    if let Some(placement) = placement {
        add_placement(&mut result, placement, &job.accelerator)?;
    }
    Ok(writeln!(out, "{}", printable(&result.to_string()))?)
}

fn announce_speed(answerer: &Answerer) {
    if let Some(speed) = answerer.tokens_per_second() {
        note(format_args!("{speed:.1} tokens/s"));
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
