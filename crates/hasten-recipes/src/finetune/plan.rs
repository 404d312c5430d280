//! All that is decided and checked before any weight is read. A dry run does only this.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::SystemTime;

use hasten::dispatch::Budgets;
use hasten::torch::internal::Preloading;
use hasten::{Accelerator, Axis, Dataset, Optimizer, Result, refuse};
use hasten_data::counted;
use hasten_models::{Generation, Labels, LoadOptions, Model, ModelImpl, ModelSize, Pretrained, Qat, Usage};

use super::announce::{self, say};
use super::defaults::{Hyperparameters, Training};
use super::earlier::EarlierRun;
use super::end_tokens;
use super::flags::{Flags, check_task};
use super::memory::{Layout, MemoryEstimate};
use super::options::{all_of, refusal_in};
use super::output::start_of_saved_run;
use super::report::Report;
use super::tracking::Tracking;
use crate::Options;
use crate::data::{Columns, Data, Division, Expected, Reading, RecordKind, Sources};
use crate::objectives::{Clues, Context, InferenceBudget, Kind, Objective, Setup};

pub(super) struct TrainingPlan<'a> {
    pub(super) flags: &'a Flags,
    pub(super) model_name: &'a str,
    /// When the plan is made, the accelerator has met the other processes only if the run resumes.
    pub(super) accelerator: Accelerator,
    pub(super) pretrained: Pretrained,
    pub(super) load_options: LoadOptions,
    pub(super) kind: &'static Kind,
    pub(super) objective: Box<dyn Objective>,
    /// The memory for the frozen weights in each place, if a device map is asked for.
    pub(super) budgets: Option<Budgets>,
    pub(super) usage: Usage,
    pub(super) held_out: Option<HeldOutData>,
    pub(super) hyperparameters: Hyperparameters,
    pub(super) earlier: Option<EarlierRun>,
    /// When the run began, which for a resumed one was earlier.
    pub(super) started: SystemTime,
    /// The tokens that end answers, and at which the model did not stop.
    pub(super) new_end_tokens: Vec<u32>,
    pub(super) optimizer: Optimizer,
    pub(super) estimate: MemoryEstimate,
    /// It outlives the plan, to say how the run ended.
    pub(super) tracking: Rc<Tracking>,
    /// The part of the report that is known before training.
    pub(super) report: Report,
}

pub(super) struct HeldOutData {
    pub(super) data: Data,
    /// How to generate the outputs that are scored. `None` for a classifier.
    pub(super) generation: Option<Generation>,
}

/// What the flags come to for one model.
struct ModelOptions {
    reading: Reading,
    load_options: LoadOptions,
    model_size: ModelSize,
}

impl<'a> TrainingPlan<'a> {
    /// The training data comes beside the plan, because the data loader will own it.
    pub(super) fn make(flags: &'a Flags, options: &Options) -> Result<(Self, Data)> {
        // The files come first, since a wrong path is the quickest mistake to find.
        let model_name = flags.required_model()?;
        let inputs = flags.open_inputs()?;

        let accelerator = flags.accelerator()?;
        let ranks = accelerator.settings().ranks.clone();
        // One of several processes may have no core to spare.
        let _preloading = if !flags.dry_run && ranks.size == 1 { Some(Preloading::start()) } else { None };
        announce::accelerator(&accelerator);

        // The model's config and tokenizer.
        let pretrained = open_model(flags, model_name)?;
        let (kind, reason) = choose_objective(flags, &pretrained, &inputs.training)?;
        let resolved = resolve_for_model(flags, &pretrained, kind, &accelerator)?;
        let ModelOptions { mut reading, mut load_options, model_size } = resolved;
        announce::stages(&pretrained.layers_by_stage(accelerator.mesh().size(Axis::Pipeline))?);
        announce::stored_quantization(&pretrained, &load_options);
        let is_lora = load_options.lora.is_some();
        // The checkpoint decides some of the plan, and only rank 0 may see it.
        let accelerator = if flags.resume && !flags.dry_run { accelerator.join()? } else { accelerator };
        let earlier = EarlierRun::find(flags, accelerator.group())?;
        if let Some(started) = start_of_resumed_run(flags, earlier.as_ref()) {
            reading.started = started;
        }

        let mut objective = (kind.new)(&Setup {
            flags,
            model_name,
            accelerator: &accelerator,
            pretrained: &pretrained,
            load_options: &load_options,
            reading: &reading,
        })?;
        announce::objective(kind, &reason, &*objective);

        // Tokenize the data.
        let columns = inputs.training.first_columns().clone();
        let labels = Expected::Any { own: pretrained.labels(), as_values: flags.regression };
        let division = inputs.training.read_divided(&pretrained, &reading, labels, &flags.division, flags.engine.seed);
        let Division { training: data, held_out: share } = match &earlier {
            Some(earlier) => earlier.check_tokens(division, options)?,
            None => division?,
        };
        announce::data("Data", &data, reading.max_length);
        objective.check_data(&data)?;
        objective.fit_to(&data)?;
        check_labels(&pretrained, &data, flags.dry_run)?;
        load_options.labels = data.labels().cloned();
        reading.usage.plain_chat |= data.is_plain_chat;
        let held_out = read_held_out(inputs.held_out, &pretrained, &reading, &data)?.or(share);
        let held_out =
            held_out.map(|it| HeldOutData::new(flags, it, &pretrained, &reading, &*objective)).transpose()?;
        let mut usage = usage_to_save(reading.usage, columns, &pretrained, &data);
        let new_end_tokens = end_tokens::add_end_tokens(&pretrained, &data.survey, &mut usage)?;

        // The optimizer, and the memory that it all needs.
        let training = Training { kind, task: pretrained.task(), is_lora, examples: data.items.count() };
        let hyperparameters = Hyperparameters::choose(flags, earlier.as_ref(), training);
        flags.check_in_backward(Some(hyperparameters.batch_size))?;
        flags.rounding.announce(load_options.qat, hyperparameters.steps);
        let optimizer = flags.optim.build(hyperparameters.lr);
        let budgets = flags.budgets(&accelerator, is_lora)?;
        let needs = objective.needs();
        let new_tokens = needs.completions.map_or(0, |completions| completions.max_tokens);
        let longest = data.survey.most_tokens(1).saturating_add(new_tokens);
        let estimate = MemoryEstimate::new(model_size, &optimizer, &accelerator, accelerator.precision(), longest)?
            .with_layout(Layout::of(&accelerator), &pretrained)?
            .with_budgets(budgets.as_ref())
            .with_needs(&needs);
        let model_impl = pretrained.implementation().model_impl();
        if model_impl == ModelImpl::Native {
            announce::attention(&estimate.attention);
        }

        let report = Report {
            counts: data.survey.counts.clone(),
            task: pretrained.task(),
            objective: kind.name,
            model_impl,
            device: accelerator.device().kind().to_string(),
            simulated: accelerator.device().is_simulated(),
            precision: accelerator.precision().to_string(),
            steps: hyperparameters.steps,
            batch_size: hyperparameters.batch_size,
            lr: hyperparameters.lr,
            processes: ranks.size,
            dry_run: None,
            trained: None,
            as_json: flags.json,
            is_main: ranks.rank == 0,
        };
        let plan = Self {
            flags,
            model_name,
            accelerator,
            pretrained,
            load_options,
            kind,
            objective,
            budgets,
            usage,
            held_out,
            hyperparameters,
            earlier,
            started: reading.started,
            new_end_tokens,
            optimizer,
            estimate,
            tracking: Rc::new(Tracking::new(flags, options)?),
            report,
        };
        Ok((plan, data))
    }

    /// The most items of a prepared batch.
    pub(super) fn examples_per_batch(&self) -> usize {
        let per_prompt = self.objective.needs().completions.map_or(1, |completions| completions.per_prompt);
        self.hyperparameters.batch_size.saturating_mul(per_prompt)
    }

    /// What the objective is given.
    pub(super) fn context<'b>(&'b self, model: &'b Model, budget: InferenceBudget) -> Context<'b> {
        Context {
            accelerator: &self.accelerator,
            pretrained: &self.pretrained,
            load_options: &self.load_options,
            model,
            batch_size: self.hyperparameters.batch_size,
            budget,
        }
    }
}

fn choose_objective(flags: &Flags, model: &Pretrained, sources: &Sources) -> Result<(&'static Kind, String)> {
    Kind::choose(&Clues {
        flags: &flags.objective,
        columns: sources.first_columns(),
        model,
        record: sources.first_record(),
    })
}

fn open_model(flags: &Flags, name: &str) -> Result<Pretrained> {
    let mut pretrained = flags.rows.open_model(name, &flags.implementation)?;
    flags.places.settle_quantization(&mut pretrained);
    if !flags.add_tokens.is_empty() {
        add_tokens(&mut pretrained, &flags.add_tokens)?;
    }
    for notice in flags.notices.iter().map(String::as_str).chain(pretrained.notice()) {
        say(format_args!("Notice: {notice}"));
    }
    Ok(pretrained)
}

fn add_tokens(model: &mut Pretrained, tokens: &[String]) -> Result<()> {
    let old_num_ids = model.tokenizer().num_ids();
    let old_rows = model.vocab_size();
    let ids = model.add_tokens(tokens)?;
    for (token, id) in tokens.iter().zip(ids) {
        if (id as usize) < old_num_ids {
            say(format_args!("Notice: {token:?} is already token {id}, and keeps its rows' values"));
        }
    }
    let added = counted(model.tokenizer().num_ids() - old_num_ids, "token");
    let rows = model.vocab_size();
    if rows > old_rows {
        say(format_args!("Vocabulary: {added} added, so the embedding table grows from {old_rows} to {rows} rows"));
    } else {
        say(format_args!("Vocabulary: {added} added, within the {rows} rows of the embedding table"));
    }
    Ok(())
}

/// Refuses with every flag that does not suit the model, and not only the first.
fn resolve_for_model(
    flags: &Flags,
    model: &Pretrained,
    kind: &Kind,
    accelerator: &Accelerator,
) -> Result<ModelOptions> {
    let reading = flags.rows.reading(model, kind.records);
    let loading = flags.load_options(model, kind).and_then(|options| {
        let size = model.model_size(&options).map_err(|error| flags.blame("qat", error))?;
        if options.qat.is_some() {
            Qat::check_accelerator(accelerator).map_err(|error| flags.blame("qat", error))?;
        }
        Ok((size, options))
    });
    all_of([
        check_task(model, flags.task),
        refusal_in(&reading),
        refusal_in(&loading),
        model.check_degrees(accelerator.settings().degrees()),
        check_against_model(flags, model, kind),
    ])?;
    let mut reading = reading?;
    reading.columns = flags.objective.columns();
    let (model_size, load_options) = loading?;
    if load_options.lora.is_some() && model.is_encoder_decoder() && !flags.add_tokens.is_empty() {
        say(
            "Notice: for the added tokens, an encoder-decoder's adapter trains all of the embedding table and the head",
        );
    }
    Ok(ModelOptions { reading, load_options, model_size })
}

fn check_against_model(flags: &Flags, model: &Pretrained, kind: &Kind) -> Result<()> {
    if flags.regression.is_some() && kind.records != RecordKind::Labelled {
        refuse!("--regression is for a classifier, such as BERT. Leave it out.");
    }
    // A broken generation config would be saved with the model, which would then be of no use.
    model.generation()?;
    // An adapter is no use without its base, and saving one removes any full model from the folder.
    let is_lora = flags.lora_rank.is_some() || model.adapter().is_some();
    let output = flags.output.as_ref().and_then(|folder| folder.canonicalize().ok());
    if is_lora && output.is_some() && output.as_deref() == model.base_folder() {
        refuse!("the output folder holds the model that the adapter needs. Choose another --output.");
    }
    Ok(())
}

/// When the run that is being resumed began, by its checkpoint or else by the record of its saved model.
fn start_of_resumed_run(flags: &Flags, earlier: Option<&EarlierRun>) -> Option<SystemTime> {
    if !flags.resume {
        return None;
    }
    if let Some(started) = earlier.and_then(EarlierRun::started) {
        return Some(started);
    }
    start_of_saved_run(flags.output.as_ref()?)
}

fn check_labels(model: &Pretrained, data: &Data, is_dry_run: bool) -> Result<()> {
    let labels = data.labels();
    warn_of_alike_classes(labels.map_or(&[], Labels::names));
    if let Some(outputs) = &data.items.outputs
        && let Labels::Classes(names) = &outputs.labels
    {
        let with_rows: Vec<_> = names.iter().zip(&outputs.rows).filter(|(_, rows)| **rows > 0).collect();
        if let [(only, _)] = with_rows[..]
            && (names.len() == 1 || model.labels() != labels)
        {
            let problem = format!(
                "every row has the label {only:?}, and a classifier needs at least two. Check --target, and any slice."
            );
            // A dry run may be given a slice of the data.
            if !is_dry_run {
                refuse!("{problem}");
            }
            say(format_args!("Warning: {problem}"));
        }
    }
    if model.labels().is_some() && model.labels() != labels {
        say("Notice: the data has other labels than the model, so the model gets a new last layer");
    }
    Ok(())
}

/// Names the first two classes that differ only in case or in a full stop.
fn warn_of_alike_classes(names: &[String]) {
    let mut spellings = HashMap::new();
    for name in names {
        let normalized = name.to_lowercase().trim_end_matches('.').to_owned();
        if let Some(first) = spellings.insert(normalized, name) {
            say(format_args!("Warning: {first:?} and {name:?} are two classes. If they are one, spell them alike."));
            return;
        }
    }
}

/// It may have only the labels of the `training` data.
fn read_held_out(
    sources: Option<Sources>,
    model: &Pretrained,
    reading: &Reading,
    training: &Data,
) -> Result<Option<Data>> {
    let Some(sources) = sources else { return Ok(None) };
    let labels = training.labels().map_or(Expected::NO_LABELS, Expected::Exactly);
    sources.read(model, reading, labels, true).map(Some)
}

impl HeldOutData {
    fn new(
        flags: &Flags,
        data: Data,
        model: &Pretrained,
        reading: &Reading,
        objective: &dyn Objective,
    ) -> Result<Self> {
        announce::data("Held out", &data, reading.max_length);
        objective.check_data(&data)?;
        let generation = flags.search.for_scores(model, reading, &data)?;
        Ok(Self { data, generation })
    }
}

/// Adds what the data has shown to the usage that is saved with the model. `columns` are those of the first source.
fn usage_to_save(mut usage: Usage, columns: Columns, model: &Pretrained, data: &Data) -> Usage {
    usage.source = columns.source;
    usage.target = columns.target;
    usage.best_step = None;
    usage.labels = data.labels().cloned();
    // Columns that were not named, and that no shape would find again, or that one text must not replace.
    let is_pair = data.columns.0.len() == 2;
    if usage.source.is_empty() && (is_pair || usage.source_lang.is_some() || !model.usage().source.is_empty()) {
        (usage.source, usage.target) = data.columns.clone();
    }
    // A source alone would later be taken for a text to learn.
    if usage.target.is_none()
        && matches!(data.records, RecordKind::Preferences | RecordKind::Rated | RecordKind::Prompts)
    {
        usage.source.clear();
    }
    usage
}
