//! Reading hasten's environment variables.

use std::time::Duration;

use hasten_hardware::Host;

use crate::{Result, refuse};

/// A year, which no clock overflows on.
const MOST_SECONDS: f64 = 3.2e7;

/// The variable's value, or `None` if it is unset, empty or `auto`.
pub(crate) fn variable<T>(host: &Host, name: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>> {
    match host.variable(name) {
        None | Some("" | "auto") => Ok(None),
        Some(text) => match parse(text) {
            Ok(value) => Ok(Some(value)),
            Err(problem) => refuse!("{name}={text}: {problem}"),
        },
    }
}

pub(crate) fn parse_switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Ok(true),
        "0" | "off" | "no" | "false" => Ok(false),
        _ => Err("it must be 1 or 0".to_owned()),
    }
}

/// A duration of a millisecond or more. A longer one than a year is cut to that.
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    match text.parse::<f64>() {
        Ok(seconds) if seconds >= 0.001 => Ok(Duration::from_secs_f64(seconds.min(MOST_SECONDS))),
        _ => Err("it must be a number of seconds above 0".to_owned()),
    }
}

/// Whether operations may use their fast forms. The switch holds for the whole process, so it is not a setting.
pub(crate) fn fast_kernels_switch() -> Result<bool> {
    Ok(variable(&Host::current(), "HASTEN_FAST_KERNELS", parse_switch)?.unwrap_or(true))
}
