//! The model card.

use super::escape::{markdown, quoted};
use super::score::figure;
use super::{Summary, file_name, usage};

pub(super) fn render(summary: &Summary) -> String {
    let (base, data) = (markdown(summary.base_name()), markdown(file_name(&summary.data)));
    let kind = if summary.is_adapter { "A LoRA adapter for" } else { "A version of" };
    let scores = summary.scores.iter().map(|score| {
        let before = figure(score.before.unwrap_or(f64::NAN));
        format!("| {} | {before} | {} |", markdown(score.label()), figure(score.after))
    });
    let details =
        summary.details().into_iter().map(|(name, value)| format!("| {} | {} |", markdown(name), markdown(&value)));
    let sections = [
        Some(front_matter(summary)),
        Some(format!("# {base}, fine-tuned")),
        Some(format!("{kind} {base}, trained with hasten on {data} for {}.", summary.purpose())),
        Some(format!("## Use\n\n```python\n{}\n```", usage::snippet(summary))),
        table("## Scores on held-out data\n\n| Score | Before | After |\n|---|--:|--:|", scores),
        table("## Training\n\n| Name | Value |\n|---|---|", details),
    ];
    sections.into_iter().flatten().collect::<Vec<_>>().join("\n\n") + "\n"
}

fn front_matter(summary: &Summary) -> String {
    let library = if summary.is_adapter { "peft" } else { "transformers" };
    let mut lines = vec![format!("library_name: {library}")];
    if summary.base_is_on_hub {
        lines.push(format!("base_model: {}", quoted(&summary.base_model)));
    }
    // The Hub has no pipeline for text-to-text generation in general.
    if summary.task != "seq2seq" || summary.target_language.is_some() {
        lines.push(format!("pipeline_tag: {}", summary.purpose().replace(' ', "-")));
    }
    let lora = if summary.is_adapter { "- lora\n" } else { "" };
    format!("---\n{}\ntags:\n- hasten\n{lora}---", lines.join("\n"))
}

/// Nothing if there are no rows.
fn table(head: &str, rows: impl Iterator<Item = String>) -> Option<String> {
    let rows: Vec<_> = rows.collect();
    (!rows.is_empty()).then(|| format!("{head}\n{}", rows.join("\n")))
}
