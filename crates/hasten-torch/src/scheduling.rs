//! How the system schedules Gloo's threads.
//!
//! Gloo's socket thread polls for a lock that its worker holds while it sends. When every core is busy, as in training on
//! the CPU, the reply wakes the socket thread on the worker's core. It then displaces the worker, and polls until its time
//! slice ends: milliseconds for each message. A thread under Linux's `SCHED_BATCH` has the same share of the core, but
//! displaces nobody when it wakes.

/// Runs `body`, and has the threads that it starts scheduled as batch work. It is for making a Gloo group.
///
/// A policy that the user has chosen stays, and so does the normal one where the system has no other.
pub fn spawning_batch_threads<T>(body: impl FnOnce() -> T) -> T {
    // A new thread takes the policy of the one that starts it.
    #[cfg(target_os = "linux")]
    let _batch = linux::BatchPolicy::enter();
    body()
}

#[cfg(target_os = "linux")]
mod linux {
    use libc::{SCHED_BATCH, SCHED_OTHER, c_int};

    /// The calling thread is under `SCHED_BATCH` while this lives.
    pub(super) struct BatchPolicy;

    impl BatchPolicy {
        pub(super) fn enter() -> Option<Self> {
            if policy() == SCHED_OTHER && set_policy(SCHED_BATCH) { Some(Self) } else { None }
        }
    }

    impl Drop for BatchPolicy {
        fn drop(&mut self) {
            set_policy(SCHED_OTHER);
        }
    }

    fn policy() -> c_int {
        // SAFETY: it takes no pointer, and 0 is the calling thread.
        unsafe { libc::sched_getscheduler(0) }
    }

    /// Says whether the system allowed it.
    fn set_policy(policy: c_int) -> bool {
        // SAFETY: the parameters are integers, which both policies want to be 0, and they outlive the call.
        unsafe {
            let parameters: libc::sched_param = std::mem::zeroed();
            libc::sched_setscheduler(0, policy, &raw const parameters) == 0
        }
    }

    #[cfg(test)]
    mod tests {
        use super::super::spawning_batch_threads;
        use super::*;

        fn policy_of_a_new_thread() -> c_int {
            std::thread::spawn(policy).join().unwrap()
        }

        #[test]
        fn only_the_threads_that_start_meanwhile_are_batch_work() {
            assert!(set_policy(SCHED_OTHER));
            assert_eq!(spawning_batch_threads(policy_of_a_new_thread), SCHED_BATCH);
            assert_eq!(policy(), SCHED_OTHER);
            assert_eq!(policy_of_a_new_thread(), SCHED_OTHER);
        }

        #[test]
        fn a_policy_that_the_user_has_chosen_stays() {
            for chosen in [SCHED_BATCH, libc::SCHED_IDLE] {
                assert!(set_policy(chosen));
                assert_eq!(spawning_batch_threads(policy_of_a_new_thread), chosen);
                assert_eq!(policy(), chosen);
            }
        }
    }
}
