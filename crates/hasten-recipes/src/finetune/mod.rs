//! Fine-tuning, from top to bottom. Whatever can be refused is refused before the weights are downloaded.

pub(crate) mod announce;
mod flags;
pub(crate) mod identity;
mod imported;
mod memory;
mod metrics;
pub(crate) mod options;
pub(crate) mod output;
mod processes;
mod progress;
pub(crate) mod report;
mod resolve;
mod signals;
mod training;

use std::path::Path;
use std::time::Instant;

use hasten::torch::{installation, thread_count};
use hasten::{Accelerator, Checkpoints, Error, Loader, Pass, Result, Run, refuse};
use hasten_models::{Example, Hub, Model, Pretrained, hub_error};

use self::announce::say;
use self::flags::Flags;
use self::identity::Identity;
use self::memory::Estimate;
use self::output::{CHECKPOINTS, Leave, Output};
use self::report::Trained;
use self::signals::Signals;
use self::training::Training;
use crate::data::DataFile;
use crate::{Options, Report};

const LARGEST_REHEARSAL: usize = 16_384;

/// Fine-tunes a model on a file and saves it, telling stderr what it chose and how far it is.
///
/// Under a launcher, every process calls it with the same options.
pub fn finetune(options: &Options) -> Result<Report> {
    let flags = options.resolve()?;
    flags.check()?;
    let (model_name, data_path) = flags.required()?;
    let leave = Leave { to_overwrite: flags.overwrite, to_resume: flags.resume };
    let is_main = flags.settings()?.ranks.rank == 0;
    flags.output.iter().filter(|_| is_main).try_for_each(|folder| Output::check(folder, leave))?;
    let data_file = DataFile::open(data_path)?;
    let accelerator = flags.accelerator()?;
    announce::device(accelerator.device());
    announce::arithmetic(&accelerator);
    announce::processes(&accelerator);
    flags.notices.iter().for_each(|notice| say(format_args!("Notice: {notice}")));

    let pretrained = Pretrained::open(&Hub::from_env().map_err(hub_error)?, model_name)?;
    let task = flags.task(&pretrained)?;
    pretrained.check_tensor_parallel(flags.tensor_parallel)?;
    let load_options = flags.load_options(&pretrained)?;
    let footprint = pretrained.footprint(&load_options)?;
    let is_lora = load_options.lora.is_some();
    if is_lora {
        protect_base_model(&flags, &pretrained)?;
    }
    let reading = flags.reading(&pretrained)?;
    let data = data_file.read(&pretrained, &reading)?;
    announce::data(&data, reading.max_length);

    let steps = flags.steps(data.examples.len());
    let report = Report {
        counts: data.counts,
        task,
        device: accelerator.device().kind().to_string(),
        simulated: accelerator.device().is_simulated(),
        precision: accelerator.precision().to_string(),
        steps,
        processes: accelerator.settings().ranks.size,
        trained: None,
        as_json: flags.json,
        is_main,
    };
    let lr = flags.peak_lr(task, is_lora);
    let optimizer = flags.optimizer(lr);
    let estimate = Estimate::new(footprint, &optimizer, &accelerator);
    let (data_digest, longest) =
        (identity::digest(&data.examples), data.examples.iter().max_by_key(|it| it.tokens()).cloned());
    let loader = loader(&flags, data.examples, &estimate, report.processes).map(|loader| loader.max_steps(steps));
    let Some(folder) = flags.output.as_ref().filter(|_| !flags.dry_run) else {
        // The job may be meant for a larger machine than the one that checks it.
        loader.err().iter().for_each(|problem| say(format_args!("Warning: {problem}")));
        return Ok(report);
    };
    let loader = loader?;
    if is_main && flags.resume && !flags.overwrite {
        Output::check_is_no_step_back(folder, steps)?;
    }

    let accelerator = accelerator.join()?;
    let saved_bytes = footprint.trained_parameters.saturating_mul(memory::bytes(accelerator.precision().weight_type()));
    let output = Output::claim(folder, leave, saved_bytes, accelerator.group())?;
    let mut checkpoints = checkpoints(&flags, &output, &estimate)?;
    announce_engine(&accelerator, &estimate)?;
    let identity =
        Identity { model_name, model: pretrained.fingerprint()?, data: data_digest, lora: load_options.lora.as_ref() };
    identity.check_is_shared(accelerator.group())?;
    let prepare = || {
        let model = pretrained.load(&accelerator, &load_options)?;
        announce::model(model_name, &model, is_lora);
        let mut run = accelerator.prepare(model.parameters().clone(), optimizer, loader)?;
        rehearse(&flags, &accelerator, &mut run, &model, longest)?;
        Ok((model, run))
    };
    let (model, mut run) = prepare().map_err(|error| with_remedy(error, &estimate, false))?;
    run.set_schedule(flags.schedule(steps, lr));
    run.set_max_grad_norm((flags.max_grad_norm > 0.0).then_some(flags.max_grad_norm))?;
    identity.mark(&mut run);
    run.state_setting("dropout", flags.dropout.map_or_else(|| "the model's".to_owned(), |rate| rate.to_string()));
    let resumed_from = resume(checkpoints.as_mut().filter(|_| flags.resume), &mut run, folder)?;

    let signals = if options.catches_signals { Signals::catch()? } else { Signals::default() };
    say(format_args!(
        "Training: {steps} steps of {} examples, peak learning rate {lr:e} after {} steps of warm-up",
        flags.batch_size,
        flags.warmup_steps(steps)
    ));
    let (started, save_every) = (Instant::now(), flags.save_every);
    let training =
        Training { accelerator: &accelerator, model: &model, output: &output, checkpoints, save_every, signals };
    let loss = training.train(&mut run).map_err(|error| with_remedy(error, &estimate, true))?;
    let (seconds, skipped_steps) = (started.elapsed().as_secs_f64(), run.steps_skipped());
    drop(run);
    output.save(&model)?;
    let output = folder.display().to_string();
    Ok(Report { trained: Some(Trained { output, loss, skipped_steps, seconds, resumed_from }), ..report })
}

/// Days into the run is too late to find out that something does not fit.
fn rehearse(
    flags: &Flags,
    accelerator: &Accelerator,
    run: &mut Run<Vec<Example>>,
    model: &Model,
    longest: Option<Example>,
) -> Result<()> {
    let (loss, processes) =
        (|pass: &Pass, examples: &[Example]| model.loss(pass, examples), accelerator.group().size());
    let Some(longest) = longest.filter(|_| accelerator.device().capabilities().reports_out_of_memory) else {
        return Ok(());
    };
    if processes > 1 {
        let share = flags.batch_size.div_ceil(processes / flags.tensor_parallel).min(LARGEST_REHEARSAL);
        return run.fit_micro_batches(&vec![longest; share], loss);
    }
    // In one process, halving saves any other micro-batch.
    let indivisible = if flags.optimizer_in_backward { run.largest_batch(Example::tokens)? } else { vec![longest] };
    run.rehearse(&indivisible, loss)
}

fn announce_engine(accelerator: &Accelerator, estimate: &Estimate) -> Result<()> {
    let (torch, backend) = (installation()?, accelerator.group().backend());
    let backend = backend.map_or_else(String::new, |name| format!(" in each process, collectives over {name}"));
    say(format_args!("PyTorch: {} ({}), {} threads{backend}", torch.version, torch.origin, thread_count()?));
    announce::shortage(accelerator.device(), estimate)
}

fn checkpoints(flags: &Flags, output: &Output, estimate: &Estimate) -> Result<Option<Checkpoints>> {
    const PROBLEM: &str = "checkpoints need an --output on a file system that all the machines share";
    let checkpoints = output.checkpoints(flags.keep_checkpoints, estimate.checkpoint())?;
    if checkpoints.is_none() && (flags.resume || flags.save_every.is_some_and(|steps| steps > 0)) {
        refuse!("{PROBLEM}. Choose such a folder, or leave out --save-every and --resume.");
    }
    if checkpoints.is_none() {
        say(format_args!("Warning: this run cannot be resumed, because {PROBLEM}"));
    }
    Ok(checkpoints)
}

/// With no checkpoint it starts afresh, so that one command serves a job's first start and every restart.
fn resume(checkpoints: Option<&mut Checkpoints>, run: &mut Run<Vec<Example>>, output: &Path) -> Result<Option<usize>> {
    let Some(checkpoints) = checkpoints else { return Ok(None) };
    let Some(folder) = checkpoints.resume(run)? else {
        say(format_args!(
            "Notice: there is no checkpoint in {}, so the run starts at step 1",
            output.join(CHECKPOINTS).display()
        ));
        return Ok(None);
    };
    say(format_args!("Resuming after step {}, from {}", run.steps_done(), folder.display()));
    Ok(Some(run.steps_done()))
}

/// Names the options that would help, if memory ran out. Before training, that refuses the job.
fn with_remedy(error: Error, estimate: &Estimate, has_begun: bool) -> Error {
    if !matches!(error, Error::OutOfMemory { .. }) {
        return error;
    }
    let message = format!("{error}\n{}", estimate.remedies(true));
    if has_begun { Error::Other(message.into()) } else { Error::Refused(message) }
}

/// An adapter is no use without its base, and saving one removes any full model from the folder.
fn protect_base_model(flags: &Flags, pretrained: &Pretrained) -> Result<()> {
    let output = flags.output.as_ref().and_then(|folder| folder.canonicalize().ok());
    if output.is_some() && output.as_deref() == pretrained.base_folder() {
        refuse!("the output folder holds the model that the adapter needs. Choose another --output.");
    }
    Ok(())
}

/// Sizes the micro-batches, and says what they will need.
fn loader(
    flags: &Flags,
    examples: Vec<Example>,
    estimate: &Estimate,
    processes: usize,
) -> Result<Loader<Vec<Example>>> {
    let mut lengths: Vec<usize> = examples.iter().map(Example::tokens).collect();
    lengths.sort_unstable();
    let (longest, share) =
        (lengths.last().copied().unwrap_or(0), flags.batch_size.div_ceil(processes / flags.tensor_parallel));
    let token_budget = estimate.token_budget(longest as u64)?;
    let most_tokens = |examples: usize| lengths.iter().rev().take(examples.min(share)).sum::<usize>();
    let loader = Loader::new(examples, flags.batch_size).shuffle(!flags.no_shuffle).balance(Example::tokens);
    let (loader, tokens) = match flags.micro_batch_size.and_then(|asked| asked.0) {
        Some(examples) => (loader.micro_batch_size(examples), most_tokens(examples)),
        None if flags.optimizer_in_backward => (loader, most_tokens(share)),
        None => {
            say(format_args!("Micro-batches: up to {token_budget} tokens (chosen to bound memory)"));
            (loader.token_budget(token_budget, Example::tokens), most_tokens(share).min(token_budget).max(longest))
        }
    };
    announce::memory(estimate, tokens as u64, longest as u64);
    Ok(loader)
}
