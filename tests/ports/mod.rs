//! Ports for jobs whose ranks a test starts by hand.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering};

/// Below those that the system gives out, so that no other test's socket takes it before the job does.
pub(crate) fn free_port() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidate =
        || 10_000 + ((std::process::id() % 9000 * 131 + NEXT.fetch_add(1, Ordering::Relaxed)) % 9000) as u16;
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(candidate).find(is_free).unwrap().to_string()
}
