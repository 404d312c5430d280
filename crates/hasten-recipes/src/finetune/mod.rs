//! Fine-tuning, from top to bottom. Whatever can be refused is refused before the weights are downloaded.

mod flags;
mod memory;
pub(crate) mod options;
mod output;
mod progress;
pub(crate) mod report;
mod resolve;

use std::path::Path;
use std::time::Instant;

use hasten::torch::{installation, note, thread_count};
use hasten::{Accelerator, Error, Loader, Parameter, Result, Run, refuse};
use hasten_models::{Example, Hub, Model, Pretrained, hub_error};
use serde_json::json;

use self::flags::Flags;
use self::output::{Metrics, Output};
use self::progress::Progress;
use self::report::Trained;
use crate::data::{Data, DataFile};
use crate::{Options, Report};

/// Fine-tunes a model on a file and saves it, telling stderr what it chose and how far it is.
pub fn finetune(options: &Options) -> Result<Report> {
    let flags = options.resolve()?;
    flags.check()?;
    let (model_name, data_path) = required(&flags)?;
    let accelerator = flags.accelerator()?;
    flags.output.iter().try_for_each(|folder| Output::check(folder, flags.overwrite))?;
    let data_file = DataFile::open(data_path)?;
    announce_device(&accelerator);

    let pretrained = Pretrained::open(&Hub::from_env().map_err(hub_error)?, model_name)?;
    let task = flags.task(&pretrained)?;
    let load_options = flags.load_options(&pretrained)?;
    let footprint = pretrained.footprint(&load_options)?;
    let is_lora = load_options.lora.is_some();
    if is_lora {
        protect_base_model(&flags, &pretrained)?;
    }
    let reading = flags.reading(&pretrained)?;
    let data = data_file.read(&pretrained, &reading)?;
    announce_data(&data, reading.max_length);

    let steps = flags.steps(data.examples.len());
    let (device, precision) = (accelerator.device().kind().to_string(), accelerator.precision().to_string());
    let report = Report { counts: data.counts, task, device, precision, steps, trained: None, as_json: flags.json };
    let lr = flags.peak_lr(task, is_lora);
    let optimizer = flags.optimizer(lr);
    let budget = memory::token_budget(
        &footprint,
        &optimizer,
        flags.activation_checkpointing,
        data.examples.iter().map(Example::tokens).max().unwrap_or(0) as u64,
        accelerator.device().capabilities().memory,
    );
    let Some(folder) = flags.output.as_ref().filter(|_| !flags.dry_run) else {
        // The job may be meant for a larger machine than the one that checks it.
        budget.err().iter().for_each(|problem| note(format_args!("Warning: {problem}")));
        return Ok(report);
    };
    let loader = loader(&flags, data.examples, budget?).max_steps(steps);

    let output = Output::claim(folder, flags.overwrite, footprint.trained_parameters.saturating_mul(4))?;
    let torch = installation()?;
    note(format_args!("PyTorch: {} ({}), {} threads", torch.version, torch.origin, thread_count()?));
    let model = pretrained.load(&accelerator, &load_options)?;
    announce_model(model_name, &model, is_lora);
    let mut run = accelerator.prepare(model.parameters().clone(), optimizer, loader)?;
    run.set_schedule(flags.schedule(steps));
    run.set_max_grad_norm((flags.max_grad_norm > 0.0).then_some(flags.max_grad_norm))?;

    note(format_args!(
        "Training: {steps} steps of {} examples, peak learning rate {lr:e} after {} steps of warm-up",
        flags.batch_size,
        flags.warmup_steps(steps)
    ));
    let started = Instant::now();
    let loss = train(run, &model, output.start_metrics()?)?;
    let seconds = started.elapsed().as_secs_f64();
    output.save(&model)?;
    Ok(Report { trained: Some(Trained { output: folder.display().to_string(), loss, seconds }), ..report })
}

/// Returns the last step's loss.
fn train(mut run: Run<Vec<Example>>, model: &Model, mut metrics: Metrics) -> Result<f64> {
    let mut progress = Progress::start(run.total_steps());
    let mut loss = f64::NAN;
    while let Some(batch) = run.next_batch()? {
        let step = run.step(&batch, |pass, examples| model.loss(pass, examples)).map_err(with_memory_remedy)?;
        let tokens: usize = batch.iter().map(Example::tokens).sum();
        metrics.append(&json!({
            "step": step.number,
            "loss": step.loss,
            "grad_norm": step.grad_norm,
            "lr": step.lr,
            "examples": batch.len(),
            "tokens": tokens,
            "trained_tokens": step.count,
            "seconds": step.seconds, }));
        progress.advance(&step, tokens);
        loss = step.loss;
    }
    run.check_weights()?;
    Ok(loss)
}

fn with_memory_remedy(error: Error) -> Error {
    if !matches!(error, Error::OutOfMemory { .. }) {
        return error;
    }
    Error::Other(
        format!("{error}. Try a lower --micro-batch-size or --max-length, or --activation-checkpointing.").into(),
    )
}

fn required(flags: &Flags) -> Result<(&str, &Path)> {
    let needs = [
        ("--model", flags.model.is_none()),
        ("--data", flags.data.is_none()),
        ("--output", flags.output.is_none() && !flags.dry_run),
    ];
    let missing: Vec<_> = needs.into_iter().filter_map(|(flag, is_missing)| is_missing.then_some(flag)).collect();
    match flags.model.as_deref().zip(flags.data.as_deref()) {
        Some(both) if missing.is_empty() => Ok(both),
        _ => refuse!("finetune needs {}, as a flag or in the config", missing.join(" and ")),
    }
}

/// An adapter is no use without its base, and saving one removes any full model from the folder.
fn protect_base_model(flags: &Flags, pretrained: &Pretrained) -> Result<()> {
    let output = flags.output.as_ref().and_then(|folder| folder.canonicalize().ok());
    if output.is_some() && output.as_deref() == pretrained.base_folder() {
        refuse!("the output folder holds the model that the adapter needs. Choose another --output.");
    }
    Ok(())
}

fn loader(flags: &Flags, examples: Vec<Example>, token_budget: usize) -> Loader<Vec<Example>> {
    let loader = Loader::new(examples, flags.batch_size).shuffle(!flags.no_shuffle);
    if let Some(examples) = flags.micro_batch_size.and_then(|asked| asked.0) {
        return loader.micro_batch_size(examples);
    }
    note(format_args!("Micro-batches: up to {token_budget} tokens (chosen to bound memory; the update is the same)"));
    loader.token_budget(token_budget, Example::tokens)
}

fn announce_device(accelerator: &Accelerator) {
    let device = accelerator.device();
    note(format_args!("Device: {}, {} ({})", device.kind(), device.name(), device.reason()));
    note(format_args!("Precision: {} ({})", accelerator.precision(), accelerator.precision_reason()));
}

fn announce_data(data: &Data, max_length: usize) {
    let counts = &data.counts;
    let template = if data.uses_chat_template { " in the chat template" } else { "" };
    note(format_args!(
        "Data: {} records, {} tokens, of which {} are trained: {}{template}",
        counts.records, counts.tokens, counts.trained_tokens, data.columns
    ));
    if counts.truncated > 0 {
        note(format_args!(
            "Warning: {} records were truncated to {max_length} tokens (--max-length)",
            counts.truncated
        ));
    }
    if let Some(line) = data.first_skipped_line {
        note(format_args!(
            "Warning: {} records were skipped, the first on line {line}: a text is blank, or no target token is left",
            counts.skipped
        ));
    }
    if counts.unknown_tokens > 0 {
        note(format_args!(
            "Warning: {} tokens are unknown to the tokenizer, so their text is lost",
            counts.unknown_tokens
        ));
    }
}

fn announce_model(name: &str, model: &Model, is_lora: bool) {
    let count =
        |parameters: &mut dyn Iterator<Item = Parameter>| parameters.map(|each| each.tensor().numel()).sum::<usize>();
    let (all, trained) = (count(&mut model.parameters().all()), count(&mut model.parameters().trainable()));
    note(format_args!(
        "Model: {name}, training {trained} of {all} parameters{}",
        if is_lora { " with LoRA" } else { "" }
    ));
}
