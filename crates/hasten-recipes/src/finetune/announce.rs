//! Telling stderr what a run has chosen and found.

use std::fmt::Display;
use std::ops::Range;
use std::sync::LazyLock;

use hasten::internal::format_bytes;
use hasten::ops::AttentionChoice;
use hasten::torch::note;
use hasten::{Accelerator, Compression, DeviceHandle, Offload, Parameter, Result, Settings, Sharding};
use hasten_models::{Example, Label, Labels, Model, Pretrained, hub_error};

use super::memory::Estimate;
use crate::data::remarks::{MOST_NAMED, list, records, records_were};
use crate::data::{Data, Outputs, shortened};
use crate::scoring::label_name;

const MOST_CLASSES_LISTED: usize = 100;

/// For what every process would say alike.
pub(crate) fn say(message: impl Display) {
    static IS_MAIN: LazyLock<bool> =
        LazyLock::new(|| Settings::from_own_variables().ok().is_none_or(|it| it.ranks.rank == 0));
    if *IS_MAIN {
        note(message);
    }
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

pub(super) fn arithmetic(accelerator: &Accelerator) {
    precision(accelerator);
    if !accelerator.has_fused_optimizers() {
        say("Optimizer: in ordinary operators (PyTorch's fused kernels cannot be used; `hasten test` says why)");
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

pub(super) fn processes(accelerator: &Accelerator) {
    let Settings { ranks, tensor_parallel, sharding, offload, compression, local_sgd, .. } = accelerator.settings();
    let replicas = ranks.size / tensor_parallel;
    if ranks.size > 1 {
        let details = [
            (replicas > 1).then(|| format!("{replicas} replicas share each batch, with sharding `{sharding}`")),
            (*tensor_parallel > 1).then(|| format!("each layer is split among {tensor_parallel}")),
            (replicas > 1 && *compression != Compression::None).then(|| format!("gradients travel in {compression}")),
            local_sgd.filter(|_| replicas > 1).map(|steps| format!("weights are averaged every {steps} steps")),
        ];
        say(format_args!(
            "Processes: {} ({})",
            ranks.size,
            details.into_iter().flatten().collect::<Vec<_>>().join("; ")
        ));
    }
    let idle = [
        (*sharding != Sharding::None && accelerator.sharding() == Sharding::None, "sharding"),
        (*compression != Compression::None && replicas == 1, "gradient compression"),
        (local_sgd.is_some() && replicas == 1, "Local SGD"),
    ];
    for (_, name) in idle.into_iter().filter(|(is_idle, _)| *is_idle) {
        say(format_args!("Notice: {name} has no effect with one replica. --num-processes starts more."));
    }
    match accelerator.offload() {
        Offload::None if *offload == Offload::None => {}
        Offload::None => say("Notice: offload has no effect on the CPU, where everything is in host memory"),
        Offload::Optimizer => say("Offload: the optimizer works in host memory"),
        _ => say("Offload: the optimizer works in host memory, where each block's weights also stay between its runs"),
    }
}

pub(super) fn memory(estimate: &Estimate, tokens: u64, longest: u64) {
    let available = estimate.available.map_or_else(String::new, |bytes| format!(" of {}", format_bytes(bytes)));
    say(format_args!(
        "Memory: about {}{available} for {tokens} tokens at once; weights, gradients and optimizer state are {}",
        format_bytes(estimate.total(tokens, longest)),
        format_bytes(estimate.fixed())
    ));
}

/// Another process may hold memory that the estimate counted on.
pub(super) fn shortage(device: &DeviceHandle, estimate: &Estimate) -> Result<()> {
    if let Some(free) = device.free_memory()?.filter(|free| *free < estimate.fixed()) {
        note(format_args!("Warning: only {} are free on the device. Is another process using it?", format_bytes(free)));
    }
    Ok(())
}

pub(crate) fn data(title: &str, data: &Data, max_length: usize) {
    let counts = &data.survey.counts;
    let trained = match data.labels() {
        None => format!("of which {} are trained", counts.trained_tokens),
        Some(Labels::Classes(names)) => format!("{} classes", names.len()),
        Some(_) => "a number for each".to_owned(),
    };
    say(format_args!(
        "{title}: {}, {} tokens, {trained}: {}",
        records(counts.records),
        counts.tokens,
        data.description
    ));
    if data.survey.divided > 0 {
        let reason = if data.is_text {
            format!("texts of more than {max_length} tokens (--max-length) are split")
        } else {
            "answers are trained apart where the chat template writes a turn otherwise once more follow".to_owned()
        };
        say(format_args!(
            "Notice: {} gave several examples, {} in all: {reason}",
            records(data.survey.divided),
            counts.examples
        ));
    }
    data.examples.outputs.iter().for_each(labels);
    data.survey.remarks.announce();
    if counts.truncated > 0 {
        let records_were = records_were(counts.truncated);
        say(format_args!("Warning: {records_were} truncated to {max_length} tokens (--max-length)"));
    }
    if let Some(place) = &data.survey.first_skipped {
        say(format_args!(
            "Warning: {} skipped, the first on {place}: a text is blank, or no target token is left",
            records_were(
                counts.skipped - data.examples.outputs.iter().flat_map(|it| it.missing.values()).sum::<usize>()
            )
        ));
    }
    if counts.unknown_tokens > 0 {
        let (tokens_are, their) =
            if counts.unknown_tokens == 1 { ("token is", "its") } else { ("tokens are", "their") };
        say(format_args!(
            "Warning: {} {tokens_are} unknown to the tokenizer, so {their} text is lost{}",
            counts.unknown_tokens,
            data.survey.remarks.unknown_characters().map_or_else(String::new, |characters| format!(": {characters}"))
        ));
    }
}

fn labels(outputs: &Outputs) {
    let counted = |(name, rows): (&String, &usize)| format!("{:?} ({rows})", shortened(name));
    if let Labels::Classes(names) = &outputs.labels {
        let classes = list(names.iter().zip(&outputs.rows).map(counted).collect(), MOST_CLASSES_LISTED);
        say(format_args!("Classes: {}", classes.unwrap_or_default()));
    }
    if outputs.could_be_values {
        say("Notice: these whole numbers are taken for classes. If they are amounts or ratings, pass --regression.");
    }
    if let Some(missing) = list(outputs.missing.iter().map(counted).collect(), MOST_NAMED) {
        say(format_args!(
            "Warning: {} skipped for a missing label: {missing}",
            records(outputs.missing.values().sum())
        ));
    }
}

pub(super) fn model(name: &str, model: &Model, is_lora: bool) {
    let count = |parameters: &mut dyn Iterator<Item = Parameter>| {
        parameters.map(|each| each.shape().iter().product::<usize>()).sum::<usize>()
    };
    let (all, trained) = (count(&mut model.parameters().all()), count(&mut model.parameters().trainable()));
    say(format_args!(
        "Model: {name}, training {trained} of {all} parameters{}",
        if is_lora { " with LoRA" } else { "" }
    ));
}

/// An example as the model sees it, with what is trained between ⟦ and ⟧.
pub(super) fn example(model: &Pretrained, example: &Example, labels: Option<&Labels>) -> Result<String> {
    let text = |tokens: &[u32]| model.tokenizer().decode(tokens, false).map_err(hub_error);
    let Example { source, target, untrained, label, .. } = example;
    let label = label.map(|label| match label {
        Label::Class(class) => label_name(labels, class.into()),
        Label::Value(value) => value.to_string(),
        _ => String::new(),
    });
    if let Some(label) = label {
        return Ok(format!("{} → ⟦{label}⟧", text(&[&source[..], target].concat())?));
    }
    let mut shown = text(source)?;
    let mut ids = Vec::new();
    if model.is_encoder_decoder() {
        shown.push_str(" → ");
    } else {
        ids.extend(source.last());
    }
    let first = ids.len();
    ids.extend(target);
    // Decoded by itself, a stretch would lose the space that it starts with.
    let stretch = |positions: Range<usize>| -> Result<String> {
        let (start, end) = (first + positions.start, first + positions.end);
        let before = start.saturating_sub(1);
        match text(&ids[before..end])?.strip_prefix(&text(&ids[before..start])?) {
            Some(own) => Ok(own.to_owned()),
            None => text(&ids[start..end]),
        }
    };
    let mut start = 0;
    for gap in untrained.iter().chain([&(target.len()..target.len())]) {
        if start < gap.start {
            shown.extend(["⟦", &stretch(start..gap.start)?, "⟧", &stretch(gap.clone())?]);
        }
        start = gap.end;
    }
    Ok(shown)
}
