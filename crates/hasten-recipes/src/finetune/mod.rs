//! Fine-tuning, from top to bottom. Whatever can be refused is refused before the weights are downloaded.

pub(crate) mod announce;
mod batching;
mod best_step;
mod config_file;
mod defaults;
mod dry_run;
mod earlier;
mod end_tokens;
mod ending;
mod engine_flags;
pub(crate) mod flags;
pub(crate) mod held_out;
pub(crate) mod identity;
mod imported;
mod inputs;
mod logger;
pub(crate) mod memory;
mod mesh_plan;
mod mesh_search;
pub(crate) mod optimizer_flags;
pub(crate) mod options;
mod other_tools;
pub(crate) mod output;
mod periodic_scoring;
mod plan;
mod prepacking;
pub(crate) mod processes;
mod profile;
mod progress;
mod qat_flags;
mod recipe_columns;
pub(crate) mod report;
mod resolve;
mod schedule_flags;
mod setup;
mod signals;
mod summary;
mod tracker_flags;
mod tracking;
mod traffic;
mod training;
mod translated;

use std::path::Path;
use std::rc::Rc;

use hasten::Result;

use self::batching::{MicroBatches, ScoringBatches, activation_room};
use self::dry_run::dry_run;
use self::earlier::EarlierRun;
use self::ending::Ending;
use self::held_out::HeldOut;
use self::identity::Identity;
use self::output::{Output, check_is_no_step_back};
use self::periodic_scoring::PeriodicScoring;
use self::plan::TrainingPlan;
use self::signals::Signals;
use self::training::{TrainedRun, Trainer};
use crate::data::Data;
use crate::objectives::InferenceBudget;
use crate::{Options, Report};

/// Fine-tunes a model on a file and saves it, telling stderr what it chose and how far it is.
///
/// Under a launcher, every process calls it with the same options.
pub fn finetune(options: &Options) -> Result<Report> {
    options.announce_config();
    let flags = options.resolve()?;
    flags.check()?;
    let is_main = flags.engine.settings()?.ranks.rank == 0;
    if is_main && let Some(folder) = &flags.output {
        flags.check_output(folder)?;
    }

    let (plan, data) = TrainingPlan::make(&flags, options)?;
    let folder = match &flags.output {
        Some(folder) if !flags.dry_run => folder,
        _ => return dry_run(plan, &data),
    };
    if is_main && flags.resume && !flags.overwrite {
        check_is_no_step_back(folder, plan.hyperparameters.steps)?;
    }
    if is_main {
        let is_adapter = plan.load_options.lora.is_some();
        flags.push.check_access(is_adapter.then(|| plan.pretrained.base_name()))?;
    }
    let tracking = Rc::clone(&plan.tracking);
    let outcome = train_and_save(plan, &data, folder, options.catches_signals);
    tracking.finish(&outcome);
    let mut report = outcome?;
    if is_main && let Some(trained) = &mut report.trained {
        trained.pushed_to = flags.push.push(folder, options.catches_signals)?;
    }
    Ok(report)
}

fn train_and_save(mut plan: TrainingPlan, data: &Data, folder: &Path, catches_signals: bool) -> Result<Report> {
    let flags = plan.flags;
    let micro_batches = MicroBatches::choose(&plan, &data.survey)?;
    let scoring_batches = ScoringBatches::choose(&plan)?;
    let room = activation_room(&plan, &micro_batches, &scoring_batches);

    // From here on, every rank must make the same collectives in the same order.
    plan.accelerator = plan.accelerator.join()?;
    end_tokens::set_trained_tokens(&mut plan, &data.survey)?;
    setup::place_frozen_weights(&mut plan, room)?;
    let plan = &plan;
    let group = plan.accelerator.group();
    let mut output = Output::claim(folder, flags.overwrite_policy(), plan.estimate.saved_model_bytes(), group)?;
    let mut checkpoints = setup::open_checkpoints(plan, &output)?;
    announce::engine(&plan.accelerator, &plan.estimate)?;
    let identity = Identity::new(plan, &data.survey)?;
    identity.check_is_same_on_all_ranks(group)?;

    // The weights, the optimizer and the data loader.
    let refuse_if_out_of_memory = |error| plan.estimate.out_of_memory_in_setup(error);
    let mut model = setup::load_model(plan).map_err(refuse_if_out_of_memory)?;
    let budget =
        InferenceBudget { tokens: micro_batches.step.token_budget, bytes: plan.estimate.spare_for_inference() };
    let budget = budget.agreed(group)?;
    let context = plan.context(&model, budget);
    let mut run = setup::prepare_run(plan, &context, data, &micro_batches).map_err(refuse_if_out_of_memory)?;
    setup::set_update_rule(plan, &mut run)?;
    identity.attach_to(&mut run);

    // A resumed run may have trained to its end already.
    let held_out = HeldOut::new(plan, scoring_batches.batch_size, budget);
    let mut ending = Ending { plan, held_out: held_out.as_ref(), signals: Signals::default(), history: None };
    if flags.resume
        && let Some(saved) = ending.find_saved_run(&output, run.description(), &checkpoints)?
    {
        drop(run);
        return ending.finish_saved_run(&mut output, saved, model);
    }

    // These come before a resume, while the weights are still those that the run began with.
    let earlier_steps = plan.earlier.as_ref().and_then(EarlierRun::steps).unwrap_or(0);
    let earlier_steps = group.broadcast_value(&earlier_steps, 0)?;
    plan.objective.begin(&context, &run, &data.items, earlier_steps).map_err(refuse_if_out_of_memory)?;
    let baseline = match &held_out {
        Some(held_out) => Some(held_out.evaluate(&model).map_err(refuse_if_out_of_memory)?),
        None => None,
    };
    let mut scoring = match (&held_out, &baseline) {
        (Some(held_out), Some(baseline)) => Some(PeriodicScoring::new(plan, &model, held_out, baseline)?),
        _ => None,
    };
    let mut resumed_from = None;
    if flags.resume {
        resumed_from = setup::resume(&mut checkpoints, &mut run, folder)?;
        periodic_scoring::check_best_is_not_forgotten(plan, &run)?;
        if let Some(scoring) = &mut scoring {
            scoring.resume(plan, &mut run, &mut checkpoints)?;
        }
    }

    // Train.
    let signals = if catches_signals { Signals::catch()? } else { Signals::default() };
    ending.signals = signals.clone();
    announce::training(plan);
    let prepacked = setup::prepack_weights(&model, &micro_batches).map_err(refuse_if_out_of_memory)?;
    let trainer = Trainer::new(plan, context, &mut output, checkpoints, scoring, signals);
    let TrainedRun { record, mut logger, history } =
        trainer.train(&mut run).map_err(|error| plan.estimate.out_of_memory_in_training(error))?;

    // Save, score and report. The optimizer's state and any packed weights are freed first.
    drop(run);
    drop(prepacked);
    // Saving gathers whole tensors, which would not fit in the holes that shards have left.
    if group.size() > 1 {
        plan.accelerator.device().device().empty_cache()?;
    }
    ending.history = history;
    model.set_best_step(record.best_step);
    ending.save_model(&mut output, &model, &record, logger.as_mut())?;
    ending.score_and_describe(&mut output, &model, record, baseline, logger, resumed_from)
}
