//! What a finished run says of itself: on stderr, in its report and in its model card.

use hasten_data::counted;
use hasten_models::Labels;
use hasten_report::Summary;
use serde_json::json;

use super::announce::{describe_settings, say};
use super::plan::TrainingPlan;
use crate::scoring::Sample;

const SAMPLES_SHOWN: usize = 3;
const CHARACTERS_SHOWN: usize = 160;

/// All of the summary but the scores.
pub(super) fn summarize(plan: &TrainingPlan) -> Summary {
    let TrainingPlan { flags, accelerator, pretrained: model, usage, report, .. } = plan;
    let counts = &report.counts;
    let base =
        model.quantization(&plan.load_options).map(|kind| format!(", over weights in {kind}")).unwrap_or_default();
    let method = match &plan.load_options.lora {
        Some(lora) => format!("{} of rank {}{base}", if lora.dora { "DoRA" } else { "LoRA" }, lora.rank),
        None => "Full fine-tuning".to_owned(),
    };
    let objective = format!("{}{}", plan.kind.title, describe_settings(&*plan.objective));
    let facts = [
        ("Method", method),
        ("Objective", objective),
        ("Records", format!("{} ({} skipped, {} truncated)", counts.records, counts.skipped, counts.truncated)),
        ("Tokens", format!("{} ({} unknown)", counts.tokens, counts.unknown_tokens)),
        ("Steps", format!("{} of {}", report.steps, counted(report.batch_size, plan.kind.records.noun()))),
        ("Peak learning rate", format!("{:e}", report.lr)),
        ("Seed", flags.engine.seed.to_string()),
        ("Device", format!("{}, in {}", accelerator.device().name(), report.precision)),
        ("Processes", report.processes.to_string()),
        ("hasten", env!("CARGO_PKG_VERSION").to_owned()),
    ];
    Summary {
        base_model: model.base_folder().is_none().then(|| model.base_name().to_owned()),
        task: report.task.to_string(),
        is_adapter: plan.load_options.lora.is_some(),
        has_towers: model.has_towers(),
        is_plain_chat: usage.plain_chat,
        system: usage.system.clone(),
        chat_template_args: (!usage.chat_template_args.is_empty()).then(|| json!(usage.chat_template_args).to_string()),
        classes: usage.labels.iter().flat_map(Labels::names).cloned().collect(),
        threshold: usage.labels.as_ref().is_some_and(Labels::is_multi_label).then(|| usage.threshold()),
        prefix: usage.prefix.clone(),
        source_language: usage.source_lang.clone(),
        target_language: usage.target_lang.clone(),
        facts: facts.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
        ..Summary::default()
    }
}

/// The samples are the user's rows, so they go to stderr and into no file.
pub(super) fn show_samples(before: &[Sample], after: &[Sample]) {
    for (before, after) in before.iter().zip(after).take(SAMPLES_SHOWN) {
        show_line("Sample:", &after.input);
        if !after.expected.is_empty() {
            show_line("  expected", &after.expected);
        }
        show_line("  before", &before.output);
        show_line("  after", &after.output);
    }
}

fn show_line(label: &str, text: &str) {
    let mut characters = text.chars().map(|character| if character.is_control() { ' ' } else { character });
    let shown: String = characters.by_ref().take(CHARACTERS_SHOWN).collect();
    let ellipsis = if characters.next().is_some() { "…" } else { "" };
    say(format_args!("{label:<11}{shown}{ellipsis}"));
}
