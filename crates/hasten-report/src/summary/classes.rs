//! The report's panels for a classifier: each class's scores, the confusion matrix and the commonest mistakes.

use super::escape::html;
use crate::scores::{ClassScore, ClassScores, Confusion};

/// Up to so many classes, the matrix is a table with its counts.
const LARGEST_TABLE: usize = 20;
/// Up to so many it is a picture. Beyond them a cell would be too small to see.
const LARGEST_PICTURE: usize = 150;
const MOST_MISTAKES: usize = 50;

pub(super) fn panels(scores: &ClassScores) -> Vec<String> {
    let mut panels = vec![class_table(scores)];
    if let Some(rows) = scores.matrix(LARGEST_TABLE) {
        panels.push(matrix_table(scores, &rows));
    } else if scores.confusions.is_some() {
        panels.extend(mistakes(scores));
        if scores.classes.len() <= LARGEST_PICTURE {
            panels.push(matrix_picture(scores));
        }
    }
    panels
}

fn panel(title: &str, caption: &str, content: &str) -> String {
    format!("<div class=\"panel\"><h3>{title}</h3><p>{caption}</p>{content}</div>\n")
}

/// A long or wide table scrolls within its panel.
fn table(class: &str, head: &str, rows: impl Iterator<Item = String>) -> String {
    let rows = rows.map(|row| format!("<tr>{row}</tr>\n")).collect::<Vec<_>>().concat();
    format!(
        "<div class=\"scroll {class}\" tabindex=\"0\"><table><thead><tr>{head}</tr></thead><tbody>\n{rows}</tbody></table></div>"
    )
}

/// `bdi` keeps a label that runs from right to left from reordering its neighbours.
fn name(class: &ClassScore) -> String {
    format!("<bdi>{}</bdi>", html(&class.label))
}

fn class_table(scores: &ClassScores) -> String {
    let rows = scores.weakest_first().into_iter().map(|class| {
        format!(
            r#"<th>{}</th><td>{:.3}</td><td>{:.3}</td><td class="bar" style="--share:{f1:.2}">{f1:.3}</td><td>{}</td><td>{}</td><td>{}</td>"#,
            name(class),
            class.precision(),
            class.recall(),
            class.support(),
            class.false_positives,
            class.false_negatives,
            f1 = class.f1(),
        )
    });
    let head = "<th>Class</th><td>Precision</td><td>Recall</td><td>F1</td><td>Support</td><td>False positives</td>\
                <td>False negatives</td>";
    let caption = format!("After training, with the lowest F1 first. Classes: {}.", scores.classes.len());
    panel("Each class", &caption, &table("long", head, rows))
}

/// A cell's class in the style sheet, and its share of its row. Even one example must show.
fn shade(scores: &ClassScores, cell: &Confusion) -> String {
    let kind = if cell.expected == cell.predicted { "right" } else { "wrong" };
    let share = cell.count as f64 / scores.classes[cell.expected].support().max(1) as f64;
    format!(r#"class="{kind}" style="--share:{:.2}""#, 0.25 + 0.75 * share)
}

fn matrix_table(scores: &ClassScores, counts: &[Vec<usize>]) -> String {
    let mut head = vec!["<th></th>".to_owned()];
    let mut rows = Vec::new();
    for (expected, class) in scores.classes.iter().enumerate() {
        let number = expected + 1;
        head.push(format!(r#"<td title="{}">{number}</td>"#, html(&class.label)));
        let cells = counts[expected].iter().enumerate().map(|(predicted, &count)| match count {
            0 => r#"<td class="zero">0</td>"#.to_owned(),
            _ => format!("<td {}>{count}</td>", shade(scores, &Confusion { expected, predicted, count })),
        });
        rows.push(format!("<th><small>{number}</small> {}</th>{}", name(class), cells.collect::<String>()));
    }
    let caption = "A row for each true class, and a column for each predicted one.";
    panel("Confusion matrix", caption, &table("matrix", &head.concat(), rows.into_iter()))
}

fn matrix_picture(scores: &ClassScores) -> String {
    let label = |class: usize| html(&scores.classes[class].label);
    let cells = scores.cells().map(|cell| {
        let Confusion { expected, predicted, count } = *cell;
        let title = format!("{} → {}: {count}", label(expected), label(predicted));
        let shade = shade(scores, cell);
        format!(r#"<rect x="{predicted}" y="{expected}" width="1" height="1" {shade}><title>{title}</title></rect>"#)
    });
    let cells = cells.collect::<Vec<_>>().join("\n");
    let size = scores.classes.len();
    let picture = format!(
        r#"<svg class="heat" viewBox="0 0 {size} {size}" role="img" aria-label="Confusion matrix">{cells}</svg>"#
    );
    let caption = "A row for each true class, and a column for each predicted one. Point at a cell for its classes.";
    panel("Confusion matrix", caption, &picture)
}

fn mistakes(scores: &ClassScores) -> Option<String> {
    let mistakes = scores.mistakes();
    if mistakes.is_empty() {
        return None;
    }
    let rows = mistakes.iter().take(MOST_MISTAKES).map(|cell| {
        let expected = name(&scores.classes[cell.expected]);
        let predicted = name(&scores.classes[cell.predicted]);
        format!("<th>{expected}</th><th>{predicted}</th><td>{}</td>", cell.count)
    });
    let head = "<th>True class</th><th>Predicted class</th><td>Examples</td>";
    let caption = format!("{} of the {} pairs that were confused.", mistakes.len().min(MOST_MISTAKES), mistakes.len());
    Some(panel("The commonest mistakes", &caption, &table("long", head, rows)))
}
