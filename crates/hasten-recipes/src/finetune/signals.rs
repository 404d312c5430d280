//! Turning the signals that would end a run into a request to stop after the step.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hasten::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};

use super::announce::say;

/// Sooner than this, a signal is the same one again, by another route.
const SAME_SIGNAL: Duration = Duration::from_millis(500);

/// The first signal that has reached this process. By default none is caught.
#[derive(Clone, Default)]
pub(super) struct Signals(Arc<OnceLock<Caught>>);

struct Caught {
    signal: i32,
    time: Instant,
}

pub(super) fn name(signal: i32) -> &'static str {
    signal_hook::low_level::signal_name(signal).unwrap_or("a signal")
}

impl Signals {
    pub(super) fn catch() -> Result<Self> {
        // Schedulers send the last two as a warning that the job is about to end.
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGUSR1, SIGUSR2])?;
        if !hasten_launch::ignores_hangup() {
            signals.add_signal(SIGHUP)?;
        }
        let save_lock = hasten_launch::hold_save_lock().inspect_err(|error| {
            say(format_args!("Warning: {error}. After a signal, the launcher may not wait for a slow save."));
        });
        let this = Self::default();
        let first = Arc::clone(&this.0);
        std::thread::Builder::new().name("hasten-signals".to_owned()).spawn(move || {
            // This thread lasts as long as the process, so the save of the final model is waited for too.
            let _held = save_lock;
            for signal in &mut signals {
                if first.set(Caught { signal, time: Instant::now() }).is_ok() {
                    say(format_args!("Got {}: saving after this step. A further Ctrl-C stops at once.", name(signal)));
                } else if signal == SIGINT && first.get().is_some_and(|first| first.time.elapsed() > SAME_SIGNAL) {
                    let _ = signal_hook::low_level::emulate_default_handler(signal);
                }
            }
        })?;
        Ok(this)
    }

    pub(super) fn caught(&self) -> Option<i32> {
        self.0.get().map(|caught| caught.signal)
    }
}
