//! What a finished run says of itself: on stderr, in its report and in its model card.

use hasten::Accelerator;
use hasten_models::{Labels, Pretrained, Usage};
use hasten_report::Summary;
use serde_json::json;

use super::announce::say;
use super::flags::Flags;
use crate::Report;
use crate::scoring::Sample;

const SAMPLES_SHOWN: usize = 3;
const CHARACTERS_SHOWN: usize = 160;

pub(super) fn of(
    flags: &Flags,
    accelerator: &Accelerator,
    model: &Pretrained,
    usage: &Usage,
    report: &Report,
) -> Summary {
    let (counts, lora_rank) = (&report.counts, flags.lora_rank.or(model.adapter().map(|lora| lora.rank)));
    let base = flags.places.quantization(model).map(|kind| format!(", over weights in {kind}")).unwrap_or_default();
    let facts = [
        (
            "Method",
            lora_rank.map_or_else(|| "Full fine-tuning".to_owned(), |rank| format!("LoRA of rank {rank}{base}")),
        ),
        ("Records", format!("{} ({} skipped, {} truncated)", counts.records, counts.skipped, counts.truncated)),
        ("Tokens", format!("{} ({} unknown)", counts.tokens, counts.unknown_tokens)),
        ("Steps", format!("{} of {} examples", report.steps, report.batch_size)),
        ("Peak learning rate", format!("{:e}", report.lr)),
        ("Seed", flags.engine.seed.to_string()),
        ("Device", format!("{}, in {}", accelerator.device().name(), report.precision)),
        ("Processes", report.processes.to_string()),
        ("hasten", env!("CARGO_PKG_VERSION").to_owned()),
    ];
    Summary {
        base_model: model.base_folder().is_none().then(|| model.base_name().to_owned()),
        task: report.task.name(),
        is_adapter: lora_rank.is_some(),
        is_plain_chat: usage.plain_chat,
        system: usage.system.clone(),
        chat_template_args: (!usage.chat_template_args.is_empty()).then(|| json!(usage.chat_template_args).to_string()),
        classes: if let Some(Labels::Classes(names)) = &usage.labels { names.clone() } else { Vec::new() },
        prefix: usage.prefix.clone(),
        source_language: usage.source_lang.clone(),
        target_language: usage.target_lang.clone(),
        facts: facts.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
        ..Summary::default()
    }
}

/// They are the user's rows, so they go to stderr and into no file.
pub(super) fn show_samples(before: &[Sample], after: &[Sample]) {
    for (before, after) in before.iter().zip(after).take(SAMPLES_SHOWN) {
        for (name, text) in [
            ("Sample:", &after.input),
            ("  expected", &after.expected),
            ("  before", &before.output),
            ("  after", &after.output),
        ] {
            let mut shown: String =
                text.chars().take(CHARACTERS_SHOWN).map(|it| if it.is_control() { ' ' } else { it }).collect();
            shown.extend(text.chars().nth(CHARACTERS_SHOWN).map(|_| '…'));
            say(format_args!("{name:<11}{shown}"));
        }
    }
}
