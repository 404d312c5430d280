//! Fine-tuning, from top to bottom. Whatever can be refused is refused before the weights are downloaded.

pub(crate) mod announce;
mod config_file;
mod defaults;
mod earlier;
mod ending;
mod engine_flags;
pub(crate) mod flags;
pub(crate) mod held_out;
pub(crate) mod identity;
mod imported;
mod log;
pub(crate) mod memory;
mod optimizer_flags;
pub(crate) mod options;
mod other_tools;
pub(crate) mod output;
mod plan;
pub(crate) mod processes;
mod profile;
mod progress;
pub(crate) mod report;
mod resolve;
mod signals;
mod stopping;
mod summary;
mod training;

use std::path::Path;
use std::time::Instant;

use hasten::torch::{installation, thread_count};
use hasten::{Accelerator, Checkpoints, Dataset, Error, Parameter, Pass, Result, Run, refuse};
use hasten_models::{ChatTemplate, Example, Model};

use self::announce::say;
use self::defaults::Hyperparameters;
use self::ending::Ending;
use self::flags::Flags;
use self::held_out::HeldOut;
use self::identity::{DECAYED, DECAYED_MATRICES, Identity};
use self::memory::Estimate;
use self::output::{CHECKPOINTS, Leave, Output, SavedRun, Stage, check_is_not_output};
use self::plan::{MicroBatches, Plan};
use self::signals::Signals;
use self::training::Training;
use crate::data::Examples;
use crate::describe_with_flags;
use crate::{Options, Report};

const LARGEST_REHEARSAL: usize = 16_384;

/// Fine-tunes a model on a file and saves it, telling stderr what it chose and how far it is.
///
/// Under a launcher, every process calls it with the same options.
pub fn finetune(options: &Options) -> Result<Report> {
    let flags = options.resolve()?;
    flags.check()?;
    let leave = Leave { to_overwrite: flags.overwrite, to_resume: flags.resume };
    let is_main = flags.engine.settings()?.ranks.rank == 0;
    if is_main && let Some(folder) = &flags.output {
        Output::check(folder, leave)?;
        check_is_not_output("--data", flags.data.as_ref(), folder)?;
        check_is_not_output("--eval-data", flags.eval_data.as_ref(), folder)?;
    }
    let plan = Plan::make(&flags, options)?;
    let Some(folder) = flags.output.as_ref().filter(|_| !flags.dry_run) else { return plan.into_dry_run(&flags) };
    if is_main && flags.resume && !flags.overwrite {
        Output::check_is_no_step_back(folder, plan.report.steps)?;
    }
    carry_out(plan, &flags, (folder, leave), options.catches_signals)
}

fn carry_out(plan: Plan, flags: &Flags, (folder, leave): (&Path, Leave), catches_signals: bool) -> Result<Report> {
    let sizes = MicroBatches::choose(flags, &plan)?;
    let (scored_at_once, room) = plan.room(&sizes)?;
    let Plan {
        accelerator,
        pretrained,
        mut load_options,
        budgets,
        usage,
        data,
        held_out,
        hyperparameters,
        earlier,
        started,
        new_end_tokens,
        optimizer,
        estimate,
        report,
    } = plan;
    let Hyperparameters { batch_size, steps, lr, .. } = hyperparameters;
    let accelerator = &accelerator.join()?;
    if let Some(lora) = &mut load_options.lora {
        stopping::set_trained_tokens(&pretrained, &data.survey, &new_end_tokens, earlier.as_ref(), lora)?;
    }
    if let Some(budgets) = &budgets {
        let place = |strategy: &_| pretrained.place(accelerator, &load_options, budgets, room, strategy);
        load_options.places = Some(flags.places.announce(&load_options, place)?.map);
    }
    let output = &mut Output::claim(folder, leave, estimate.saved(), accelerator.group())?;
    let mut checkpoints = checkpoints(flags, output, &estimate)?;
    announce_engine(accelerator, &estimate)?;
    let (model_name, lora) = (flags.required()?.0, load_options.lora.as_ref());
    let identity = Identity {
        model_name,
        model: pretrained.fingerprint()?,
        data: data.survey.digest(),
        options: &load_options,
        templates: flags.rows.chat_template.as_ref().and(pretrained.chat_template()).map(ChatTemplate::sources),
        started,
        usage: &usage,
    };
    identity.check_is_shared(accelerator.group())?;

    let (longest, epoch) = (data.longest()?, data.examples.count().div_ceil(batch_size));
    let prepare = || {
        let mut model = pretrained.load(accelerator, &load_options)?;
        model.set_usage(usage.clone());
        announce::model(model_name, &model, lora.is_some());
        let loader = sizes.loader(flags, data.examples).max_steps(steps);
        let mut run = accelerator.prepare(model.parameters().clone(), optimizer, loader)?;
        rehearse(flags, accelerator, &mut run, &model, longest, batch_size)?;
        Ok((model, run))
    };
    let (model, mut run) = prepare().map_err(|error| with_remedy(error, &estimate, false))?;
    set_update_rule(&mut run, flags, hyperparameters)?;
    identity.mark(&mut run);

    let held_out = held_out.as_ref().map(|(data, generation)| HeldOut {
        accelerator,
        pretrained: &pretrained,
        data,
        generation: generation.as_ref(),
        batch_size: scored_at_once,
    });
    let summary = summary::of(flags, accelerator, &pretrained, &usage, &report);
    let mut ending =
        Ending { accelerator, flags, held_out: held_out.as_ref(), summary, report, signals: Signals::default() };
    if let Some(saved) = ending.already_trained(output, run.description(), checkpoints.as_ref())? {
        drop(run);
        return ending.take_up(output, saved, model, load_options);
    }
    // Before a resume, while the weights are still those that the run began with.
    let before = held_out.as_ref().map(|held_out| held_out.evaluate(&model)).transpose();
    let before = before.map_err(|error| with_remedy(error, &estimate, false))?;
    let resumed_from = resume(checkpoints.as_mut().filter(|_| flags.resume), &mut run, folder)?;

    let signals = if catches_signals { Signals::catch()? } else { Signals::default() };
    ending.signals = signals.clone();
    say(format_args!(
        "Training: {steps} steps of {batch_size} examples, peak learning rate {lr:e} after {} steps of warm-up",
        flags.warmup_steps(steps)
    ));
    let scorer = held_out.as_ref().map(|held_out| held_out.scorer(&model));
    let held_out = scorer
        .as_ref()
        .zip(before.as_ref())
        .map(|(scorer, before)| (scorer, flags.eval_every.unwrap_or(epoch), &before.scores));
    let clock = Instant::now();
    let training = Training { accelerator, model: &model, output, checkpoints, flags, held_out, signals };
    let (loss, mut log) = training.train(&mut run).map_err(|error| with_remedy(error, &estimate, true))?;
    let saved = SavedRun {
        stage: Stage::Saved,
        settings: run.description(),
        started,
        checkpoint: Checkpoints::new(output.folder().join(CHECKPOINTS)).steps().unwrap_or_default().pop(),
        loss: loss.is_finite().then_some(loss),
        skipped_steps: run.steps_skipped(),
        seconds: clock.elapsed().as_secs_f64(),
        held_out: None,
        scores: Vec::new(),
    };
    drop(run);
    ending.save(output, &model, &saved, log.as_mut())?;
    ending.finish(output, &model, saved, before, log, resumed_from)
}

fn set_update_rule(run: &mut Run<Examples>, flags: &Flags, chosen: Hyperparameters) -> Result<()> {
    run.set_schedule(flags.schedule(chosen.steps, chosen.lr));
    run.set_max_grad_norm((flags.max_grad_norm > 0.0).then_some(flags.max_grad_norm))?;
    if !chosen.decays_all {
        run.limit_weight_decay(is_decayed);
    }
    run.state_setting(DECAYED, if chosen.decays_all { "all" } else { DECAYED_MATRICES });
    run.state_setting("dropout", flags.dropout.map_or_else(|| "the model's".to_owned(), |rate| rate.to_string()));
    Ok(())
}

/// transformers' Trainer spares norms, and all that has "bias" in its name, as T5's table of positions does.
fn is_decayed(parameter: &Parameter) -> bool {
    parameter.shape().len() > 1 && !parameter.name().contains("bias")
}

/// Days into the run is too late to find out that something does not fit.
fn rehearse(
    flags: &Flags,
    accelerator: &Accelerator,
    run: &mut Run<Examples>,
    model: &Model,
    longest: Example,
    batch_size: usize,
) -> Result<()> {
    let (loss, processes) =
        (|pass: &Pass, examples: &[Example]| model.loss(pass, examples), accelerator.group().size());
    if !accelerator.device().capabilities().reports_out_of_memory {
        return Ok(());
    }
    if processes > 1 {
        let share = batch_size.div_ceil(processes / flags.engine.tensor_parallel).min(LARGEST_REHEARSAL);
        return run.fit_micro_batches(&vec![longest; share], loss);
    }
    // In one process, halving saves any other micro-batch.
    let indivisible =
        if flags.engine.optimizer_in_backward { run.largest_batch(Example::tokens)? } else { vec![longest] };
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
fn resume(checkpoints: Option<&mut Checkpoints>, run: &mut Run<Examples>, output: &Path) -> Result<Option<usize>> {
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
    let message = format!("{}\n{}", describe_with_flags(&error), estimate.remedies(true));
    if has_begun { Error::Other(message.into()) } else { Error::refused(message) }
}
