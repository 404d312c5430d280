//! Plots as inline SVG. Places are percentages, so a plot fits any width while its text keeps its size.

use super::axis::Axis;
use super::curves::{Curve, Curves, Point};
use super::score::figure;

/// With more points than this, a line has no dots.
const MOST_DOTS: usize = 24;

/// A plot for each measure that the run has. Where there is a reward, it says more than the loss.
pub(super) fn measures(curves: &Curves) -> [String; 4] {
    let measure = |title, unit, training, held_out, floor| {
        plot(title, unit, &[("training", "Training", training), ("held-out", "Held-out", held_out)], floor)
    };
    [
        measure("Reward", "Mean reward", &curves.reward, &curves.eval_reward, f64::INFINITY),
        measure("Completion length", "Tokens", &curves.completion_length, &curves.eval_completion_length, 0.0),
        measure("Loss", "Loss", &curves.loss, &curves.eval_loss, f64::INFINITY),
        measure("Reward accuracy", "Share", &curves.reward_accuracy, &curves.eval_reward_accuracy, f64::INFINITY),
    ]
}

pub(super) fn speed(curves: &Curves) -> String {
    let Some(mean) = curves.speed.mean() else { return String::new() };
    let legend = format!("{} tokens per second overall", figure(mean));
    plot("Speed", "Tokens per second", &[("training", &legend, &curves.speed)], 0.0)
}

/// Each series is a CSS class, a legend and a curve. The vertical axis reaches down to `floor` at least.
fn plot(title: &str, unit: &str, series: &[(&str, &str, &Curve)], floor: f64) -> String {
    let series: Vec<_> = series.iter().filter(|(.., curve)| !curve.points.is_empty()).collect();
    let Some((.., first)) = series.first() else { return String::new() };
    let points = || series.iter().flat_map(|(.., curve)| &curve.points);
    let x = Axis::for_steps(points().map(|point| point.step).fold(0.0, f64::max));
    let low = points().map(|point| point.low).fold(floor, f64::min);
    let high = points().map(|point| point.high).fold(f64::MIN, f64::max);
    let y = Axis::for_values(low, high);

    let legend = series.iter().map(|(class, name, _)| format!(r#"<span class="key {class}">{name}</span>"#));
    let rows = y.ticks().map(|(place, label)| {
        let at = 100.0 - place;
        format!(r#"<line x2="100%" y1="{at:.2}%" y2="{at:.2}%"/><text class="y" x="-8" y="{at:.2}%">{label}</text>"#)
    });
    let columns = x.ticks().map(|(at, label)| format!(r#"<text x="{at:.2}%" y="100%" dy="20">{label}</text>"#));
    let curves = series.iter().map(|(class, _, curve)| format!(r#"<g class="{class}">{}</g>"#, draw(curve, &x, &y)));
    let legend: String = legend.collect();
    let marks: String = rows.chain(columns).chain(curves).collect();
    let note = match first.values_per_point() {
        1 => String::new(),
        count => format!(" (mean and range of every {count})"),
    };
    format!(
        r#"<figure class="panel"><figcaption><h3>{title}</h3>{legend}</figcaption>
<div class="plot"><span class="unit">{unit}</span><svg role="img" aria-label="{unit} by step">{marks}
<text x="50%" y="100%" dy="42">Step{note}</text></svg></div></figure>
"#
    )
}

fn draw(curve: &Curve, x: &Axis, y: &Axis) -> String {
    let place = |point: &Point, value| (x.place(point.step), 100.0 - y.place(value));
    let edge = |value: fn(&Point) -> f64| {
        curve.points.iter().map(move |point| place(point, value(point))).map(|(x, y)| format!("{x:.2},{y:.2} "))
    };
    let line: String = edge(|point| point.mean).collect();
    let range: String = edge(|point| point.high).chain(edge(|point| point.low).rev()).collect();
    let dotted = if curve.points.len() <= MOST_DOTS { &curve.points[..] } else { &[] };
    let dots = dotted.iter().map(|point| {
        let ((x, y), step, value) = (place(point, point.mean), point.step, figure(point.mean));
        format!(r#"<circle cx="{x:.2}%" cy="{y:.2}%" r="4"><title>Step {step}: {value}</title></circle>"#)
    });
    let shapes = format!(r#"<polygon points="{range}"/><polyline points="{line}"/>"#);
    format!(r#"<svg viewBox="0 0 100 100" preserveAspectRatio="none">{shapes}</svg>{}"#, dots.collect::<String>())
}
