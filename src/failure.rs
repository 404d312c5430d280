//! The one place where an error becomes a message and an exit status.

use hasten::Error;
use hasten::torch::note_error;
use hasten_recipes::describe_with_flags;

const FAILED: u8 = 1;
const REFUSED: u8 = 2;

/// Prints the error, and gives the exit status.
pub(crate) fn report(error: &Error) -> u8 {
    let (message, status) = message_and_status(error);
    note_error(message);
    status
}

fn message_and_status(error: &Error) -> (String, u8) {
    let message = describe_with_flags(error);
    match error {
        Error::Refused(_) => (message, REFUSED),
        Error::Bug(_) => {
            (format!("{message}\nThis is a bug in hasten. Report it with the output of `hasten env`."), FAILED)
        }
        _ => (message, FAILED),
    }
}

#[cfg(test)]
mod tests {
    use hasten::{Problem, Remedy};

    use super::*;

    #[test]
    fn only_a_refusal_exits_with_2_and_its_remedy_names_the_flag() {
        let refusal = Error::refused(Problem::new("too large.", Remedy::ShardFully));
        assert_eq!(refusal.to_string(), "too large. Use full sharding.");
        assert_eq!(message_and_status(&refusal), ("too large. Pass --shard full.".to_owned(), 2));

        let (message, status) = message_and_status(&Error::Bug("no such tensor".to_owned()));
        assert!(message.starts_with("no such tensor\nThis is a bug in hasten"), "{message}");
        assert_eq!(status, 1);
    }
}
