//! What the user sees on stderr.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use hasten_terminal::note;
use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};

const QUIET_BELOW_BYTES: u64 = 20_000_000;
const LINE_INTERVAL: Duration = Duration::from_secs(15);

pub(crate) fn is_worth_showing(size: u64) -> bool {
    size >= QUIET_BELOW_BYTES
}

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Download,
    Upload,
}

/// The progress of one file.
pub(crate) enum Progress {
    Quiet,
    Bar(ProgressBar),
    Lines { verb: &'static str, label: String, size: u64, last: Instant },
}

impl Progress {
    pub(crate) fn start(direction: Direction, label: &str, size: Option<u64>, done: u64) -> Self {
        let Some(size) = size.filter(|&size| is_worth_showing(size)) else { return Self::Quiet };
        let resuming = if done > 0 { format!(", resuming at {}", DecimalBytes(done)) } else { String::new() };
        let verb = match direction {
            Direction::Download => "Download",
            Direction::Upload => "Upload",
        };
        note(format_args!("{verb}ing {label} ({}{resuming})", DecimalBytes(size)));
        if !io::stderr().is_terminal() {
            return Self::Lines { verb, label: label.to_owned(), size, last: Instant::now() };
        }
        let style = ProgressStyle::with_template("{wide_bar} {decimal_bytes}, {decimal_bytes_per_sec}, {eta} left")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        Self::Bar(ProgressBar::new(size).with_style(style).with_position(done).with_finish(ProgressFinish::AndClear))
    }

    pub(crate) fn update(&mut self, done: u64) {
        match self {
            Self::Bar(bar) => bar.set_position(done),
            Self::Lines { verb, label, size, last } if last.elapsed() >= LINE_INTERVAL => {
                note(format_args!("{verb}ed {:.0}% of {label}", 100.0 * done as f64 / *size as f64));
                *last = Instant::now();
            }
            Self::Lines { .. } | Self::Quiet => {}
        }
    }

    /// Writes a line without tearing the bar.
    pub(crate) fn note(&self, line: &str) {
        match self {
            Self::Bar(bar) => bar.suspend(|| note(line)),
            Self::Lines { .. } | Self::Quiet => note(line),
        }
    }
}
