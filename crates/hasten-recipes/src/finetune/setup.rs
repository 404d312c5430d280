//! The steps between a plan and the first update, in the order in which `train_and_save` takes them.

use std::path::Path;

use hasten::dispatch::Room;
use hasten::internal::PrepackedWeights;
use hasten::{Axis, Checkpoints, Parameter, Pass, Result, Run};
use hasten_models::Model;

use super::announce::{self, say};
use super::batching::MicroBatches;
use super::identity::{DECAYED, DECAYED_MATRICES};
use super::output::{CHECKPOINTS, Output};
use super::plan::TrainingPlan;
use crate::data::{Data, Item, Items};
use crate::objectives::Context;

const MAX_PROBED_EXAMPLES: usize = 16_384;

/// Makes the device map, if one is asked for. `room` is what the frozen weights must leave free.
pub(super) fn place_frozen_weights(plan: &mut TrainingPlan, room: Room) -> Result<()> {
    let Some(budgets) = &plan.budgets else { return Ok(()) };
    let strategy = plan.flags.places.strategy();
    let placement = plan.pretrained.place(&plan.accelerator, &plan.load_options, budgets, room, &strategy)?;
    announce::device_map(&placement, &plan.load_options);
    plan.load_options.places = Some(placement.map);
    Ok(())
}

pub(super) fn open_checkpoints(plan: &TrainingPlan, output: &Output) -> Result<Checkpoints> {
    let flags = plan.flags;
    output.checkpoints(flags.keep_checkpoints, flags.best.keeps_best(), plan.estimate.checkpoint_bytes())
}

pub(super) fn load_model(plan: &TrainingPlan) -> Result<Model> {
    let mut model = plan.pretrained.load(&plan.accelerator, &plan.load_options)?;
    model.set_usage(plan.usage.clone());
    announce::model(plan.model_name, &model, plan.load_options.lora.is_some());
    Ok(model)
}

/// Gives the model its optimizer and its data loader, and checks that a step fits in memory.
pub(super) fn prepare_run(
    plan: &TrainingPlan,
    context: &Context,
    data: &Data,
    micro_batches: &MicroBatches,
) -> Result<Run<Items>> {
    let loader = micro_batches.loader(plan, data.items.clone());
    let mut run = plan.accelerator.prepare(context.model.parameters().clone(), plan.optimizer, loader)?;
    plan.objective.attach_to(context, &mut run)?;
    if plan.accelerator.device().capabilities().reports_out_of_memory {
        probe_memory(plan, context, &mut run, data.longest()?)?;
    }
    Ok(run)
}

/// The frozen weights stay packed for as long as the result lives.
pub(super) fn prepack_weights(model: &Model, micro_batches: &MicroBatches) -> Result<Option<PrepackedWeights>> {
    if !micro_batches.prepacks_weights {
        return Ok(None);
    }
    PrepackedWeights::keep(model.parameters().all()).map(Some)
}

/// Runs the worst case now, because days into the run is too late to find out that it does not fit.
fn probe_memory(plan: &TrainingPlan, context: &Context, run: &mut Run<Items>, longest: Item) -> Result<()> {
    let loss = |pass: &Pass, items: &[Item]| plan.objective.loss(context, pass, items);
    let at_its_largest = |item| plan.objective.at_its_largest(context, item);
    let copies = plan.examples_per_batch().div_ceil(plan.accelerator.mesh().size(Axis::Data)).min(MAX_PROBED_EXAMPLES);
    if plan.accelerator.group().size() > 1 {
        return run.fit_micro_batches(&unlike_copies(&at_its_largest(longest), copies), loss);
    }
    // One process can halve a micro-batch and try again, so only what cannot be split has to fit.
    let indivisible = match plan.objective.needs().completions {
        _ if !plan.flags.engine.optimizer_in_backward => vec![at_its_largest(longest)],
        Some(_) => unlike_copies(&at_its_largest(longest), copies),
        None => run.largest_batch(Item::tokens)?,
    };
    run.rehearse(&indivisible, loss)
}

/// Each copy starts with another token than the one before it, or they would share their prompt and need less memory.
fn unlike_copies(item: &Item, count: usize) -> Vec<Item> {
    let mut other = item.clone();
    for first in other.sequences.iter_mut().filter_map(|sequence| sequence.source.first_mut()) {
        *first = u32::from(*first == 0);
    }
    [item.clone(), other].into_iter().cycle().take(count).collect()
}

/// The learning-rate schedule, gradient clipping, and which parameters get weight decay or another rate.
pub(super) fn set_update_rule(plan: &TrainingPlan, run: &mut Run<Items>) -> Result<()> {
    let flags = plan.flags;
    run.set_schedule(flags.schedule(plan.hyperparameters.steps, plan.hyperparameters.lr));
    let max_grad_norm = if flags.max_grad_norm > 0.0 { Some(flags.max_grad_norm) } else { None };
    run.set_max_grad_norm(max_grad_norm)?;
    if plan.hyperparameters.decays_all {
        run.state_setting(DECAYED, "all");
    } else {
        run.limit_weight_decay(is_decayed);
        run.state_setting(DECAYED, DECAYED_MATRICES);
    }
    if let Some(ratio) = flags.loraplus_lr_ratio {
        run.set_lr_ratios(|parameter| if learns_faster_in_loraplus(parameter) { ratio } else { 1.0 });
    }
    match plan.load_options.dropout {
        Some(rate) => run.state_setting("dropout", rate),
        None => run.state_setting("dropout", "the model's"),
    }
    Ok(())
}

/// Hayou et al., 2024, "LoRA+: Efficient Low Rank Adaptation of Large Models". PEFT also counts vectors, such as DoRA's.
fn learns_faster_in_loraplus(parameter: &Parameter) -> bool {
    parameter.name().contains("lora_B") || parameter.shape().len() == 1
}

/// transformers' Trainer spares norms, and all that has "bias" in its name, as T5's table of positions does.
fn is_decayed(parameter: &Parameter) -> bool {
    parameter.shape().len() > 1 && !parameter.name().contains("bias")
}

/// Loads the newest checkpoint, and gives its step.
///
/// With no checkpoint the run starts afresh, so that one command serves a job's first start and every restart.
pub(super) fn resume(checkpoints: &mut Checkpoints, run: &mut Run<Items>, output: &Path) -> Result<Option<usize>> {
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
