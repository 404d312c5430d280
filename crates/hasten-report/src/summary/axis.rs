//! An axis with round ticks.

/// As many as have room for their labels on a phone.
const MOST_INTERVALS: f64 = 6.0;

pub(super) struct Axis {
    low: f64,
    high: f64,
    interval: f64,
}

impl Axis {
    /// From 0 to the last step, with ticks at whole steps.
    pub(super) fn for_steps(last: f64) -> Self {
        let high = last.max(1.0);
        Self { low: 0.0, high, interval: round_interval(high).max(1.0) }
    }

    /// From the tick below `low` to the tick above `high`.
    pub(super) fn for_values(low: f64, high: f64) -> Self {
        // A flat curve still needs some height.
        let span = (high - low).max(high.abs() / 100.0).max(1e-4);
        let interval = round_interval(span);
        let low = (low / interval).floor() * interval;
        Self { low, high: ((high / interval).ceil() * interval).max(low + interval), interval }
    }

    /// How far along `value` lies, in percent.
    pub(super) fn place(&self, value: f64) -> f64 {
        100.0 * (value - self.low) / (self.high - self.low)
    }

    /// Each tick's place and label.
    pub(super) fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let first = (self.low / self.interval).round() as i64;
        let last = (self.high / self.interval + 1e-6).floor() as i64;
        (first..=last).map(|index| index as f64 * self.interval).map(|value| (self.place(value), self.label(value)))
    }

    fn label(&self, value: f64) -> String {
        let (unit, suffix) = match self.high.abs().max(self.low.abs()) {
            _ if value == 0.0 => return "0".into(),
            1e9.. => return format!("{value:.1e}"),
            1e6.. => (1e6, "M"),
            1e4.. => (1e3, "k"),
            _ => (1.0, ""),
        };
        let decimals = (-(self.interval / unit).log10() - 1e-6).ceil() as usize;
        format!("{:.decimals$}{suffix}", value / unit)
    }
}

/// 1, 2 or 5 times a power of ten.
fn round_interval(span: f64) -> f64 {
    let least = span / MOST_INTERVALS;
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= least).unwrap_or(10.0) * power
}
