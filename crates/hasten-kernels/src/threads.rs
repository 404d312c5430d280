//! Spreading work over the caller's threads.

use std::sync::{Mutex, PoisonError};

/// Less work than this many cycles, roughly, is not worth waking a thread for.
const MIN_CYCLES_PER_THREAD: usize = 12_000;

/// A pool of threads that something else owns.
#[derive(Clone, Copy, Debug)]
pub struct Threads {
    /// The number of threads.
    pub count: usize,
    /// Calls a closure on at most so many threads, and on at least one, and waits for them.
    pub run: fn(usize, &(dyn Fn() + Sync)),
}

impl Threads {
    /// The calling thread.
    pub const ONE: Self = Self { count: 1, run: |_, work| work() };

    /// As many threads as work of about this many cycles can use.
    pub(crate) fn for_cycles(self, cycles: usize) -> Self {
        Self { count: self.count.min(cycles / MIN_CYCLES_PER_THREAD).max(1), ..self }
    }

    /// Each thread takes the next task when it is free, and keeps one scratch value for all its tasks.
    pub(crate) fn for_each<T, Scratch: Default>(
        self,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T, &mut Scratch) + Sync,
    ) {
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        (self.run)(self.count, &|| {
            let mut scratch = Scratch::default();
            while let Some(task) = next() {
                work(task, &mut scratch);
            }
        });
    }
}
