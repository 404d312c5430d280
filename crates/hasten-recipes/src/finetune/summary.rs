//! What a finished run says of itself: on stderr, in its report and in its model card.

use hasten::Accelerator;
use hasten_models::{Pretrained, Usage};
use hasten_report::{Score, Summary};

use super::announce::say;
use super::flags::Flags;
use crate::Report;
use crate::scoring::{Sample, Scores};

const SAMPLES_SHOWN: usize = 3;
const CHARACTERS_SHOWN: usize = 160;

/// The scores and samples at one moment.
pub(super) type Standing = (Scores, Vec<Sample>);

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
        ("Seed", flags.seed.to_string()),
        ("Device", format!("{}, in {}", accelerator.device().name(), report.precision)),
        ("Processes", report.processes.to_string()),
        ("hasten", env!("CARGO_PKG_VERSION").to_owned()),
    ];
    Summary {
        base_model: model.base_name().to_owned(),
        base_is_on_hub: model.base_folder().is_none(),
        task: report.task.name(),
        is_adapter: lora_rank.is_some(),
        data: flags.data.as_ref().map(|path| path.display().to_string()).unwrap_or_default(),
        prefix: usage.prefix.clone(),
        source_language: usage.source_lang.clone(),
        target_language: usage.target_lang.clone(),
        facts: facts.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
        ..Summary::default()
    }
}

/// Adds the two standings, and shows the first samples.
pub(super) fn compare(summary: &mut Summary, before: Standing, after: Standing) {
    let scores = before.0.values.into_iter().zip(after.0.values);
    summary.scores = scores
        .map(|((name, before), (_, after))| Score { name: name.to_owned(), before: Some(before), after })
        .collect();
    let sample = |(before, after): (Sample, Sample)| hasten_report::Sample {
        input: after.input,
        expected: after.expected,
        before: Some(before.output),
        after: after.output,
    };
    summary.samples = before.1.into_iter().zip(after.1).map(sample).collect();
    for sample in summary.samples.iter().take(SAMPLES_SHOWN) {
        let before = sample.before.as_ref().unwrap_or(&sample.after);
        for (name, text) in [
            ("Sample:", &sample.input),
            ("  expected", &sample.expected),
            ("  before", before),
            ("  after", &sample.after),
        ] {
            let mut shown: String =
                text.chars().take(CHARACTERS_SHOWN).map(|it| if it.is_control() { ' ' } else { it }).collect();
            shown.extend(text.chars().nth(CHARACTERS_SHOWN).map(|_| '…'));
            say(format_args!("{name:<11}{shown}"));
        }
    }
}
