//! The model card.

use super::escape::{markdown, quoted};
use super::score::figure;
use super::{Summary, usage};
use crate::scores::ClassScores;

const MOST_CLASSES: usize = 30;

pub(super) fn render(summary: &Summary) -> String {
    let base = markdown(summary.base_model.as_deref().unwrap_or("a local model"));
    let kind = if summary.is_adapter { "A LoRA adapter for" } else { "A version of" };
    let scores = summary.scores.iter().map(|score| {
        let before = figure(score.before.unwrap_or(f64::NAN));
        format!("| {} | {before} | {} |", markdown(score.label()), figure(score.after))
    });
    let details =
        summary.details().into_iter().map(|(name, value)| format!("| {} | {} |", markdown(name), markdown(&value)));
    let sections = [
        Some(front_matter(summary)),
        Some(format!("# {}", markdown(&summary.title()))),
        Some(format!("{kind} {base}, trained with hasten for {}.", summary.purpose())),
        Some(format!("## Use\n\n```python\n{}\n```", usage::snippet(summary))),
        table("## Scores on held-out data\n\n| Score | Before | After |\n|---|--:|--:|", scores),
        summary.class_scores.as_ref().and_then(class_table),
        table("## Training\n\n| Name | Value |\n|---|---|", details),
    ];
    sections.into_iter().flatten().collect::<Vec<_>>().join("\n\n") + "\n"
}

fn front_matter(summary: &Summary) -> String {
    let library = if summary.is_adapter { "peft" } else { "transformers" };
    let mut lines = vec![format!("library_name: {library}")];
    if let Some(base) = &summary.base_model {
        lines.push(format!("base_model: {}", quoted(base)));
    }
    // The Hub has no pipeline for text-to-text generation in general.
    if summary.task != "seq2seq" || summary.target_language.is_some() {
        lines.push(format!("pipeline_tag: {}", summary.purpose().replace(' ', "-")));
    }
    let lora = if summary.is_adapter { "- lora\n" } else { "" };
    format!("---\n{}\ntags:\n- hasten\n{lora}---", lines.join("\n"))
}

fn class_table(scores: &ClassScores) -> Option<String> {
    let count = scores.classes.len();
    let title = if count > MOST_CLASSES {
        format!("The {MOST_CLASSES} of {count} classes with the lowest F1")
    } else {
        "Each class".to_owned()
    };
    let rows = scores.at_most(MOST_CLASSES).into_iter().map(|class| {
        let label = markdown(&class.label);
        format!(
            "| {label} | {:.3} | {:.3} | {:.3} | {} |",
            class.precision(),
            class.recall(),
            class.f1(),
            class.support()
        )
    });
    table(&format!("### {title}\n\n| Class | Precision | Recall | F1 | Support |\n|---|--:|--:|--:|--:|"), rows)
}

/// Nothing if there are no rows.
fn table(head: &str, rows: impl Iterator<Item = String>) -> Option<String> {
    let rows: Vec<_> = rows.collect();
    (!rows.is_empty()).then(|| format!("{head}\n{}", rows.join("\n")))
}
