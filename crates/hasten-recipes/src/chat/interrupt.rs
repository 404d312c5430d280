//! Ctrl-C during an answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hasten::Result;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

/// Catches SIGINT for the rest of the process.
#[derive(Default)]
pub(super) struct Interrupt {
    is_requested: Arc<AtomicBool>,
    is_between_answers: Arc<AtomicBool>,
}

impl Interrupt {
    /// A chat that waits on a pipe has no Ctrl-D, so there Ctrl-C between answers ends it as it ends any program.
    pub(super) fn catch(is_terminal: bool) -> Result<Self> {
        let interrupt = Self::default();
        interrupt.end_answer();
        if !is_terminal {
            flag::register_conditional_default(SIGINT, Arc::clone(&interrupt.is_between_answers))?;
        }
        flag::register(SIGINT, Arc::clone(&interrupt.is_requested))?;
        Ok(interrupt)
    }

    pub(super) fn begin_answer(&self) {
        self.is_requested.store(false, Ordering::SeqCst);
        self.is_between_answers.store(false, Ordering::SeqCst);
    }

    pub(super) fn end_answer(&self) {
        self.is_between_answers.store(true, Ordering::SeqCst);
    }

    pub(super) fn is_requested(&self) -> bool {
        self.is_requested.load(Ordering::SeqCst)
    }
}
