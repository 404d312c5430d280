//! All that is decided and checked before any weight is read. A dry run does only this.

use std::collections::HashMap;
use std::time::SystemTime;

use hasten::dispatch::{Budgets, Room};
use hasten::{Accelerator, Dataset, Loader, Optimizer, Result, refuse};
use hasten_models::{Example, Generation, Labels, LoadOptions, Pretrained, Usage};

use super::announce::{self, say};
use super::defaults::Hyperparameters;
use super::earlier::EarlierRun;
use super::flags::{Flags, Task};
use super::memory::Estimate;
use super::options::{all_of, refusal_in};
use super::output::Output;
use super::report::{self, Report};
use super::stopping;
use crate::data::{Data, DataFile, Examples, Expected, FileFlag};
use crate::{Options, scoring};

pub(super) struct Plan {
    /// It has not met the other processes.
    pub(super) accelerator: Accelerator,
    pub(super) pretrained: Pretrained,
    pub(super) load_options: LoadOptions,
    /// For the frozen weights, if a device map is asked for.
    pub(super) budgets: Option<Budgets>,
    pub(super) usage: Usage,
    pub(super) data: Data,
    /// With how to generate for it.
    pub(super) held_out: Option<(Data, Option<Generation>)>,
    pub(super) hyperparameters: Hyperparameters,
    pub(super) earlier: Option<EarlierRun>,
    /// When the run began, which for a resumed one was earlier.
    pub(super) started: SystemTime,
    /// The tokens that end answers, and at which the model did not stop.
    pub(super) new_end_tokens: Vec<u32>,
    pub(super) optimizer: Optimizer,
    pub(super) estimate: Estimate,
    pub(super) report: Report,
}

impl Plan {
    pub(super) fn make(flags: &Flags, options: &Options) -> Result<Self> {
        let (model_name, data_path) = flags.required()?;
        let file = DataFile::open(data_path, FileFlag::Data, &flags.file_options(flags.rows.split.as_ref()))?;
        let open = |path| DataFile::open(path, FileFlag::EvalData, &flags.file_options(flags.eval_split.as_ref()));
        let held_out_file = flags.held_out().map(open).transpose()?;
        let accelerator = flags.accelerator()?;
        // One of several processes may have no core to spare.
        let preloads = !flags.dry_run && accelerator.settings().ranks.size == 1;
        let _preloading = preloads.then(hasten::torch::internal::Preloading::start);
        announce::device(accelerator.device());
        announce::arithmetic(&accelerator);
        announce::processes(&accelerator);

        let pretrained = open_model(flags, model_name)?;
        let task = Task::of(&pretrained, flags.task);
        let reading = flags.rows.reading(&pretrained);
        let loading =
            flags.load_options(&pretrained).and_then(|options| Ok((pretrained.footprint(&options)?, options)));
        all_of([
            refusal_in(&task),
            refusal_in(&reading),
            refusal_in(&loading),
            pretrained.check_tensor_parallel(flags.engine.tensor_parallel),
            check_against(flags, &pretrained),
        ])?;
        let task = task?;
        let mut reading = reading?;
        let (footprint, mut load_options) = loading?;

        let earlier = EarlierRun::find(flags);
        if flags.resume {
            let of_saved_run = || Output::start_of_saved_run(flags.output.as_ref()?);
            let started = earlier.as_ref().and_then(EarlierRun::started).or_else(of_saved_run);
            reading.started = started.unwrap_or(reading.started);
        }
        let labels = Expected::Any { own: pretrained.labels(), as_values: flags.regression };
        let data = file.read(&pretrained, &reading, labels, false);
        let data = match &earlier {
            Some(earlier) => earlier.check_tokens(data, options)?,
            None => data?,
        };
        announce::data("Data", &data, reading.max_length);
        check_classes(data.labels(), flags.dry_run)?;
        load_options.labels = data.labels().cloned();
        if pretrained.labels().is_some_and(|own| Some(own) != data.labels()) {
            say("Notice: the data has other labels than the model, so the model gets a new last layer");
        }
        reading.usage.plain_chat |= data.is_plain_chat;
        let read_held_out = |file: DataFile| -> Result<_> {
            let labels = data.labels().map_or(Expected::Any { own: None, as_values: None }, Expected::Exactly);
            let held_out = file.read(&pretrained, &reading, labels, true)?;
            announce::data("Held out", &held_out, reading.max_length);
            let generation = flags.search.for_scores(&pretrained, &reading, &held_out)?;
            Ok((held_out, generation))
        };
        let held_out = held_out_file.map(read_held_out).transpose()?;

        let mut usage = reading.usage;
        usage.labels = data.labels().cloned();
        // Columns that were not named, and that no shape would find again.
        if usage.source.is_empty() && (usage.source_lang.is_some() || !pretrained.usage().source.is_empty()) {
            (usage.source, usage.target) = data.columns.clone();
        }
        let new_end_tokens = stopping::add_end_tokens(&pretrained, &data.survey, &mut usage)?;
        let is_lora = load_options.lora.is_some();
        let hyperparameters = Hyperparameters::choose(flags, earlier.as_ref(), data.examples.count(), task, is_lora);
        flags.check_in_backward(Some(hyperparameters.batch_size))?;
        let optimizer = flags.optim.build(hyperparameters.lr);
        let report = Report {
            counts: data.survey.counts.clone(),
            task,
            device: accelerator.device().kind().to_string(),
            simulated: accelerator.device().is_simulated(),
            precision: accelerator.precision().to_string(),
            steps: hyperparameters.steps,
            batch_size: hyperparameters.batch_size,
            lr: hyperparameters.lr,
            processes: accelerator.settings().ranks.size,
            plan: None,
            trained: None,
            as_json: flags.json,
            is_main: accelerator.settings().ranks.rank == 0,
        };
        let budgets = flags.budgets(&accelerator, is_lora)?;
        let longest = data.survey.most_tokens(1);
        let estimate = Estimate::new(footprint, &optimizer, &accelerator, accelerator.precision(), longest)?
            .within(budgets.as_ref());
        announce::attention(&estimate.attention);
        Ok(Self {
            accelerator,
            pretrained,
            load_options,
            budgets,
            usage,
            data,
            held_out,
            hyperparameters,
            earlier,
            started: reading.started,
            new_end_tokens,
            optimizer,
            estimate,
            report,
        })
    }

    /// How many held-out examples to score together, and what training or scoring needs beside the frozen weights.
    pub(super) fn room(&self, sizes: &MicroBatches) -> Result<(usize, Room)> {
        let (model, fixed) = (self.pretrained.footprint(&self.load_options)?, self.estimate.fixed());
        let spare = self.estimate.available.map(|bytes| bytes.saturating_sub(fixed) / 2);
        let (examples, scoring) = self.held_out.as_ref().map_or((1, 0), |(data, search)| {
            let search = search.as_ref().filter(|_| self.pretrained.is_encoder_decoder());
            let (examples, workload) = scoring::size(data, search, &model, &self.accelerator, spare);
            (examples, fixed.saturating_add(workload.bytes(&model, &self.accelerator)))
        });
        let mut room = Room::default();
        room.activations = sizes.memory.max(scoring).saturating_sub(self.estimate.frozen());
        Ok((examples, room))
    }

    pub(super) fn into_dry_run(self, flags: &Flags) -> Result<Report> {
        let sizes = MicroBatches::choose(flags, &self)?;
        // A real run on a card tries the example, where a dry one has only the estimate.
        self.estimate.check_fits(self.data.survey.most_tokens(1) as u64)?;
        if let Some(budgets) = &self.budgets {
            let (blueprint, room) = (self.pretrained.blueprint(), self.room(&sizes)?.1);
            flags.places.announce(&self.load_options, |strategy| {
                blueprint.place(&self.accelerator, &self.load_options, budgets, room, strategy)
            })?;
        }
        let example = announce::example(&self.pretrained, &self.data.examples.example(0)?, self.data.labels())?;
        say(format_args!("The first example, with what is trained between ⟦ and ⟧:\n{example}"));
        let first_record = self.data.first_record()?.iter().map(report::Tokens::of).collect();
        let plan = report::Plan { memory: sizes.memory, example, first_record };
        Ok(Report { plan: Some(plan), ..self.report })
    }
}

fn open_model(flags: &Flags, name: &str) -> Result<Pretrained> {
    let mut pretrained = flags.rows.open_model(name)?;
    flags.places.settle_quantization(&mut pretrained);
    for notice in flags.notices.iter().map(String::as_str).chain(pretrained.notice()) {
        say(format_args!("Notice: {notice}"));
    }
    Ok(pretrained)
}

fn check_against(flags: &Flags, model: &Pretrained) -> Result<()> {
    if flags.regression.is_some() && !model.is_classifier() {
        refuse!("--regression is for a classifier, such as BERT. Leave it out.");
    }
    // It is saved with the model, which would then be of no use.
    model.generation()?;
    // An adapter is no use without its base, and saving one removes any full model from the folder.
    let output = flags.output.as_ref().and_then(|folder| folder.canonicalize().ok());
    if (flags.lora_rank.is_some() || model.adapter().is_some())
        && output.is_some()
        && output.as_deref() == model.base_folder()
    {
        refuse!("the output folder holds the model that the adapter needs. Choose another --output.");
    }
    Ok(())
}

/// A dry run may be given a slice of the data.
fn check_classes(labels: Option<&Labels>, is_dry: bool) -> Result<()> {
    let Some(Labels::Classes(names)) = labels else { return Ok(()) };
    let mut spellings = HashMap::new();
    let mut earlier = |name| spellings.insert(str::to_lowercase(name).trim_end_matches('.').to_owned(), name);
    if let Some((first, second)) = names.iter().find_map(|name| Some((earlier(name)?, name))) {
        say(format_args!("Warning: {first:?} and {second:?} are two classes. If they are one, spell them alike."));
    }
    let [only] = &names[..] else { return Ok(()) };
    let problem = format!("every row has the label {only:?}, and a classifier needs at least two. Check --target.");
    if !is_dry {
        refuse!("{problem}");
    }
    say(format_args!("Warning: {problem}"));
    Ok(())
}

pub(super) struct MicroBatches {
    batch_size: usize,
    token_budget: usize,
    memory: u64,
}

impl MicroBatches {
    /// Sizes them, and says what they will need.
    pub(super) fn choose(flags: &Flags, plan: &Plan) -> Result<Self> {
        let Plan { data: Data { survey, .. }, estimate, report, .. } = plan;
        let batch_size = plan.hyperparameters.batch_size;
        let longest = survey.most_tokens(1);
        let share = batch_size.div_ceil(report.processes / flags.engine.tensor_parallel);
        let token_budget = estimate.token_budget(longest as u64)?;
        let tokens = match flags.micro_batch_size.and_then(|asked| asked.0) {
            Some(examples) => survey.most_tokens(examples.min(share)),
            None if flags.engine.optimizer_in_backward => survey.most_tokens(share),
            None => {
                say(format_args!("Micro-batches: up to {token_budget} tokens (chosen to bound memory)"));
                survey.most_tokens(share).min(token_budget).max(longest)
            }
        };
        announce::memory(estimate, tokens as u64, longest as u64);
        Ok(Self { batch_size, token_budget, memory: estimate.total(tokens as u64, longest as u64) })
    }

    pub(super) fn loader(&self, flags: &Flags, examples: Examples) -> Loader<Examples> {
        let loader = Loader::new(examples, self.batch_size).shuffle(!flags.no_shuffle).balance(Example::tokens);
        match flags.micro_batch_size.and_then(|asked| asked.0) {
            Some(examples) => loader.micro_batch_size(examples),
            None if flags.engine.optimizer_in_backward => loader,
            None => loader.token_budget(self.token_budget, Example::tokens),
        }
    }
}
