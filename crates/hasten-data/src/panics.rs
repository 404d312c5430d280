//! The libraries for Parquet and spreadsheets panic on some damaged files, and on types that they lack.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

/// Gives a panic's message as an error, and prints nothing. `call` must hold only calls of the library, or a bug of
/// ours would be blamed on the file.
pub(crate) fn catch<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    thread_local!(static IS_CATCHING: Cell<bool> = const { Cell::new(false) });
    static QUIET_HOOK: Once = Once::new();
    QUIET_HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |details| {
            if !IS_CATCHING.get() {
                usual(details);
            }
        }));
    });
    IS_CATCHING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_CATCHING.set(false);
    outcome.map_err(|payload| payload.downcast::<String>().map_or_else(|_| "bad structure".to_owned(), |text| *text))
}
