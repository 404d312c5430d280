//! `report.html`.

use super::curves::Curves;
use super::escape::html;
use super::score::figure;
use super::{Score, Summary, classes, plot};

const STYLE: &str = include_str!("page.css");

pub(super) fn render(summary: &Summary, curves: &Curves) -> String {
    let title = html(&summary.title());
    let purpose = summary.purpose();
    let method = if summary.is_adapter { "Fine-tuned with LoRA" } else { "Fine-tuned" };
    let details = summary.details().into_iter();
    let details = details.map(|(name, value)| format!("<dl><dt>{}</dt><dd>{}</dd></dl>\n", html(name), html(&value)));
    let sections = [
        section("Scores on held-out data", "scores", summary.scores.iter().map(score)),
        section("Training", "plots", plot::measures(curves).into_iter().chain([plot::speed(curves)])),
        section("Classes on held-out data", "classes", summary.class_scores.iter().flat_map(classes::panels)),
        section("Details", "details panel", details),
    ]
    .concat();
    format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}: hasten report</title>
<style>
{STYLE}</style>
</head>
<body>
<header><p class="brand">hasten report</p><h1>{title}</h1><p>{method} for {purpose}.</p></header>
<main>
{sections}</main>
</body>
</html>
"#
    )
}

/// Nothing if there is nothing to show.
fn section(title: &str, class: &str, items: impl IntoIterator<Item = String>) -> String {
    let content: String = items.into_iter().collect();
    if content.is_empty() {
        return content;
    }
    format!("<section><h2>{title}</h2><div class=\"{class}\">\n{content}</div></section>\n")
}

fn score(score: &Score) -> String {
    let verdict = score.verdict().map(|verdict| format!(r#" <span class="verdict {verdict}">{verdict}</span>"#));
    let change = score.before.map(|before| format!("<p>from {}{}</p>", figure(before), verdict.unwrap_or_default()));
    let change = change.unwrap_or_default();
    let label = html(score.label());
    let after = figure(score.after);
    format!("<div class=\"panel\"><h3>{label}</h3><strong>{after}</strong>{change}</div>\n")
}
