//! Turning SIGTERM and Ctrl-C into a request to stop after the step.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hasten::Result;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::announce::say;

/// Sooner than this, a signal is the same one again, by another route.
const SAME_SIGNAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Signals(Arc<OnceLock<(i32, Instant)>>);

pub(super) fn name(signal: i32) -> &'static str {
    signal_hook::low_level::signal_name(signal).unwrap_or("a signal")
}

impl Signals {
    pub(super) fn catch() -> Result<Self> {
        let (this, mut signals) = (Self::default(), signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?);
        let first = Arc::clone(&this.0);
        std::thread::Builder::new().name("hasten-signals".to_owned()).spawn(move || {
            for signal in &mut signals {
                if first.set((signal, Instant::now())).is_ok() {
                    say(format_args!("Got {}: saving after this step. A further Ctrl-C stops at once.", name(signal)));
                } else if signal == SIGINT && first.get().is_some_and(|(_, at)| at.elapsed() > SAME_SIGNAL) {
                    let _ = signal_hook::low_level::emulate_default_handler(signal);
                }
            }
        })?;
        Ok(this)
    }

    pub(super) fn caught(&self) -> Option<i32> {
        self.0.get().map(|(signal, _)| *signal)
    }
}
