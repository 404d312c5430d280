//! Reads `metrics.jsonl` into a few hundred points, in constant memory however long the run was.

use std::io::BufRead;

const MOST_POINTS: usize = 256;

#[derive(Default)]
pub(super) struct Curves {
    pub(super) loss: Curve,
    pub(super) eval_loss: Curve,
    pub(super) reward: Curve,
    pub(super) eval_reward: Curve,
    pub(super) completion_length: Curve,
    pub(super) eval_completion_length: Curve,
    pub(super) reward_accuracy: Curve,
    pub(super) eval_reward_accuracy: Curve,
    pub(super) speed: Curve,
}

#[derive(serde::Deserialize)]
struct Line {
    step: u64,
    loss: Option<f64>,
    eval_loss: Option<f64>,
    reward: Option<f64>,
    eval_reward: Option<f64>,
    completion_length: Option<f64>,
    eval_completion_length: Option<f64>,
    reward_accuracy: Option<f64>,
    eval_reward_accuracy: Option<f64>,
    tokens: Option<f64>,
    seconds: Option<f64>,
}

impl Curves {
    pub(super) fn read(metrics: impl BufRead) -> Self {
        let mut curves = Self::default();
        let lines = metrics.split(b'\n').map_while(Result::ok);
        for line in lines.filter_map(|line| serde_json::from_slice::<Line>(&line).ok()) {
            curves.loss.add(line.step, line.loss, 1.0);
            curves.eval_loss.add(line.step, line.eval_loss, 1.0);
            curves.reward.add(line.step, line.reward, 1.0);
            curves.eval_reward.add(line.step, line.eval_reward, 1.0);
            curves.completion_length.add(line.step, line.completion_length, 1.0);
            curves.eval_completion_length.add(line.step, line.eval_completion_length, 1.0);
            curves.reward_accuracy.add(line.step, line.reward_accuracy, 1.0);
            curves.eval_reward_accuracy.add(line.step, line.eval_reward_accuracy, 1.0);
            // Weighted by time, a mean speed is all the tokens over all the seconds.
            if let Some(seconds) = line.seconds.filter(|seconds| (1e-9..1e9).contains(seconds)) {
                curves.speed.add(line.step, line.tokens.map(|tokens| tokens / seconds), seconds);
            }
        }
        curves
    }
}

#[derive(Default)]
pub(super) struct Curve {
    pub(super) points: Vec<Point>,
    /// How often neighbours have been merged.
    halvings: u32,
}

impl Curve {
    /// How many values each point but the last stands for.
    pub(super) fn values_per_point(&self) -> u64 {
        1 << self.halvings
    }

    pub(super) fn mean(&self) -> Option<f64> {
        self.points.iter().copied().reduce(Point::merge).map(|all| all.mean)
    }

    fn add(&mut self, step: u64, value: Option<f64>, weight: f64) {
        // The bound keeps sums and axes finite.
        let Some(value) = value.filter(|value| value.abs() < 1e100) else { return };
        let point = Point { step: step as f64, mean: value, low: value, high: value, weight, count: 1 };
        let full = self.values_per_point();
        match self.points.last_mut() {
            Some(last) if last.count < full => *last = last.merge(point),
            _ => self.points.push(point),
        }
        if self.points.len() > MOST_POINTS {
            self.points = self.points.chunks(2).filter_map(|pair| pair.iter().copied().reduce(Point::merge)).collect();
            self.halvings += 1;
        }
    }
}

/// Neighbouring values, taken together.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub(super) step: f64,
    pub(super) mean: f64,
    pub(super) low: f64,
    pub(super) high: f64,
    weight: f64,
    count: u64,
}

impl Point {
    fn merge(self, other: Self) -> Self {
        let weight = self.weight + other.weight;
        let count = self.count + other.count;
        Self {
            step: self.step + (other.step - self.step) * other.count as f64 / count as f64,
            mean: self.mean + (other.mean - self.mean) * other.weight / weight,
            low: self.low.min(other.low),
            high: self.high.max(other.high),
            weight,
            count,
        }
    }
}
