//! Telling stderr what a run has chosen and found.

use std::fmt::Display;
use std::ops::Range;
use std::sync::LazyLock;

use hasten::dispatch::{Place, Plan};
use hasten::internal::format_bytes;
use hasten::ops::AttentionChoice;
use hasten::torch::{installation, note, thread_count};
use hasten::{Accelerator, Axis, Compression, DeviceHandle, Offload, Parameter, Result, Settings, Sharding};
use hasten_data::counted;
use hasten_models::{Labels, LoadOptions, Model, Pretrained};

use super::defaults::Hyperparameters;
use super::memory::MemoryEstimate;
use super::plan::TrainingPlan;
use crate::data::remarks::{MOST_NAMED, list, records_were};
use crate::data::{Data, Outputs, RecordKind, shortened};
use crate::objectives::{Kind, Objective};

const MOST_CLASSES_LISTED: usize = 100;

/// Prints on rank 0 what every process would say alike.
pub(crate) fn say(message: impl Display) {
    static IS_MAIN: LazyLock<bool> =
        LazyLock::new(|| Settings::from_own_variables().ok().is_none_or(|settings| settings.ranks.rank == 0));
    if *IS_MAIN {
        note(message);
    }
}

pub(super) fn accelerator(accelerator: &Accelerator) {
    device(accelerator.device());
    arithmetic(accelerator);
    processes(accelerator);
}

pub(crate) fn device(device: &DeviceHandle) {
    let through = if device.packages().is_empty() {
        String::new()
    } else {
        format!(", through {}", device.packages().join(" and "))
    };
    say(format_args!("Device: {}, {}{through} ({})", device.kind(), device.name(), device.reason()));
}

pub(crate) fn precision(accelerator: &Accelerator) {
    say(format_args!("Precision: {} ({})", accelerator.precision(), accelerator.precision_reason()));
}

fn arithmetic(accelerator: &Accelerator) {
    precision(accelerator);
    if !accelerator.has_fused_optimizers() {
        say("Optimizer: in ordinary operators (PyTorch's fused kernels cannot be used; `hasten test` says why)");
    }
}

/// The layers that each stage of a pipeline has.
pub(super) fn stages(layers_by_stage: &[Range<usize>]) {
    if layers_by_stage.len() > 1 {
        let counts: Vec<_> = layers_by_stage.iter().map(|layers| layers.len().to_string()).collect();
        say(format_args!(
            "Stages: {} layers (balanced by their weights, with the embedding table and the head)",
            counts.join(" + ")
        ));
    }
}

/// One line, or one for each part of the model where they differ.
pub(super) fn attention(choices: &[(&str, AttentionChoice)]) {
    let mut lines: Vec<(Vec<&str>, String)> = Vec::new();
    for (part, choice) in choices {
        let text = choice.to_string();
        match lines.iter_mut().find(|(_, other)| *other == text) {
            Some((parts, _)) => parts.push(part),
            None => lines.push((vec![part], text)),
        }
    }
    for (parts, text) in &lines {
        let place = if lines.len() > 1 { format!("in {}, ", parts.join(" and ")) } else { String::new() };
        say(format_args!("Attention: {place}{text}"));
    }
}

fn processes(accelerator: &Accelerator) {
    let Settings { ranks, sharding, offload, compression, powersgd_rank, local_sgd, .. } = accelerator.settings();
    let mesh = accelerator.mesh();
    let replicas = mesh.size(Axis::Reduce);
    if ranks.size > 1 {
        let mut details = Vec::new();
        if mesh.size(Axis::Data) > 1 {
            details.push(format!("{} replicas share each batch, with sharding `{sharding}`", mesh.size(Axis::Data)));
        } else if replicas > 1 {
            details.push(format!("sharding `{sharding}`"));
        }
        let splits = [
            (Axis::Pipeline, "the layers are split into stages among"),
            (Axis::Context, "each example's tokens are split among"),
            (Axis::Tensor, "each layer is split among"),
        ];
        if mesh.size(Axis::Replicate) > 1 {
            details.push(format!("shard groups of {}", mesh.size(Axis::Shard)));
        }
        for (axis, words) in splits.into_iter().filter(|(axis, _)| mesh.size(*axis) > 1) {
            details.push(format!("{words} {}", mesh.size(axis)));
        }
        match compression {
            Compression::None => {}
            _ if replicas == 1 => {}
            Compression::PowerSgd => {
                details.push(format!("gradients travel as PowerSGD's factors of rank {powersgd_rank}"));
            }
            _ => details.push(format!("gradients travel in {compression}")),
        }
        if replicas > 1
            && let Some(steps) = local_sgd
        {
            details.push(format!("weights are averaged every {}", counted(*steps, "step")));
        }
        say(format_args!("Processes: {} ({})", ranks.size, details.join("; ")));
    }

    if replicas == 1 && *sharding != Sharding::None && accelerator.sharding() == Sharding::None {
        no_effect_with_one_replica("sharding");
    }
    if replicas == 1 && *compression != Compression::None {
        no_effect_with_one_replica("gradient compression");
    }
    if replicas == 1 && local_sgd.is_some() {
        no_effect_with_one_replica("Local SGD");
    }

    match accelerator.offload() {
        Offload::None if *offload == Offload::None => {}
        Offload::None => say("Notice: offload has no effect on the CPU, where everything is in host memory"),
        Offload::Optimizer => say("Offload: the optimizer works in host memory"),
        _ => say("Offload: the optimizer works in host memory, where each block's weights also stay between its runs"),
    }
}

fn no_effect_with_one_replica(feature: &str) {
    say(format_args!("Notice: {feature} has no effect with one replica. --num-processes starts more."));
}

/// `total` is the estimate for a micro-batch of `tokens`.
pub(super) fn memory(estimate: &MemoryEstimate, total: u64, tokens: usize) {
    let available = estimate.available.map(|bytes| format!(" of {}", format_bytes(bytes))).unwrap_or_default();
    say(format_args!(
        "Memory: about {}{available} for {} at once; weights, gradients and optimizer state are {}",
        format_bytes(total),
        counted(tokens, "token"),
        format_bytes(estimate.model_state_bytes())
    ));
}

pub(crate) fn stored_quantization(model: &Pretrained, options: &LoadOptions) {
    if let Some(notice) = model.stored_quantization_notice(options) {
        say(format_args!("Notice: {notice}"));
    }
}

pub(crate) fn device_map(placement: &Plan, options: &LoadOptions) {
    say(format_args!("Device map:\n  {}", placement.to_string().replace('\n', "\n  ")));
    if options.quantization.is_some() && placement.loads.contains_key(&Place::Disk) {
        say("Warning: the weights that stay on disk are quantised again each time that they run, which is slow");
    }
}

/// PyTorch, its threads and its collectives, and whether the device has the memory that the estimate counted on.
pub(super) fn engine(accelerator: &Accelerator, estimate: &MemoryEstimate) -> Result<()> {
    let torch = installation()?;
    let threads = counted(thread_count()?, "thread");
    let backend = match accelerator.group().backend() {
        Some(name) => format!(" in each process, collectives over {name}"),
        None => String::new(),
    };
    say(format_args!("PyTorch: {} ({}), {threads}{backend}", torch.version, torch.origin));

    if let Some(free) = accelerator.device().free_memory()?
        && free < estimate.model_state_bytes()
    {
        note(format_args!("Warning: only {} are free on the device. Is another process using it?", format_bytes(free)));
    }
    Ok(())
}

pub(super) fn objective(kind: &Kind, reason: &str, objective: &dyn Objective) {
    say(format_args!("Objective: {}{} ({reason}; --objective)", kind.name, describe_settings(objective)));
}

/// What follows an objective's name.
pub(super) fn describe_settings(objective: &dyn Objective) -> String {
    let settings: Vec<_> = objective.settings().into_iter().map(|(name, value)| format!(", {name} {value}")).collect();
    settings.concat()
}

pub(crate) fn data(title: &str, data: &Data, max_length: usize) {
    let counts = &data.survey.counts;
    let trained = match data.labels() {
        None if data.records == RecordKind::Prompts => "all in prompts".to_owned(),
        None if counts.trained_tokens == 1 => "of which 1 is trained".to_owned(),
        None => format!("of which {} are trained", counts.trained_tokens),
        Some(Labels::Classes(names)) => counted(names.len(), "class"),
        Some(Labels::MultiLabel(names)) => format!("any number of {} for each", counted(names.len(), "class")),
        Some(_) => "a number for each".to_owned(),
    };
    say(format_args!(
        "{title}: {}, {}, {trained}: {}",
        counted(counts.records, "record"),
        counted(counts.tokens, "token"),
        data.description
    ));
    if data.survey.divided > 0 {
        let reason = if data.is_text {
            format!("texts of more than {max_length} tokens (--max-length) are split")
        } else if data.records == RecordKind::Rated {
            "a preference is a good answer and a bad one".to_owned()
        } else {
            "answers are trained apart where the chat template writes a turn otherwise once more follow".to_owned()
        };
        say(format_args!(
            "Notice: {} gave several examples, {} in all: {reason}",
            counted(data.survey.divided, "record"),
            counts.examples
        ));
    }
    let mut unlabelled = 0;
    if let Some(outputs) = &data.items.outputs {
        labels(outputs);
        unlabelled = outputs.missing.values().sum();
    }
    data.survey.remarks.announce();
    if counts.truncated > 0 {
        let records_were = records_were(counts.truncated);
        say(format_args!("Warning: {records_were} truncated to {max_length} tokens (--max-length)"));
    }
    if let Some(place) = &data.survey.first_skipped {
        say(format_args!(
            "Warning: {} skipped, the first on {place}: a text is blank, or no target token is left",
            records_were(counts.skipped - unlabelled)
        ));
    }
    if counts.unknown_tokens > 0 {
        let (tokens_are, their) =
            if counts.unknown_tokens == 1 { ("token is", "its") } else { ("tokens are", "their") };
        let characters = data.survey.remarks.unknown_characters().map(|list| format!(": {list}")).unwrap_or_default();
        say(format_args!(
            "Warning: {} {tokens_are} unknown to the tokenizer, so {their} text is lost{characters}",
            counts.unknown_tokens
        ));
    }
}

fn labels(outputs: &Outputs) {
    let with_rows = |(name, rows): (&String, &usize)| format!("{:?} ({rows})", shortened(name));
    if let Labels::Classes(names) | Labels::MultiLabel(names) = &outputs.labels {
        let classes = list(names.iter().zip(&outputs.rows).map(with_rows).collect(), MOST_CLASSES_LISTED);
        say(format_args!("Classes: {}", classes.unwrap_or_default()));
    }
    if outputs.could_be_values {
        say("Notice: these whole numbers are taken for classes. If they are amounts or ratings, pass --regression.");
    }
    if let Some(missing) = list(outputs.missing.iter().map(with_rows).collect(), MOST_NAMED) {
        let records = counted(outputs.missing.values().sum(), "record");
        say(format_args!("Warning: {records} skipped for a missing label: {missing}"));
    }
}

pub(super) fn model(name: &str, model: &Model, is_lora: bool) {
    let numel = |parameter: Parameter| parameter.shape().iter().product::<usize>();
    let total: usize = model.parameters().all().map(numel).sum();
    let trainable: usize = model.parameters().trainable().map(numel).sum();
    let method = if is_lora { " with LoRA" } else { "" };
    say(format_args!("Model: {name}, training {trainable} of {total} parameters{method}"));
}

pub(super) fn training(plan: &TrainingPlan) {
    let Hyperparameters { batch_size, steps, lr, .. } = plan.hyperparameters;
    say(format_args!(
        "Training: {} of {}, peak learning rate {lr:e} after {} of warm-up",
        counted(steps, "step"),
        counted(batch_size, plan.kind.records.noun()),
        counted(plan.flags.warmup_steps(steps), "step")
    ));
}
