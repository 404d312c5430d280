//! The flags that choose a device, which every command that uses one shares.

use std::str::FromStr;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgAction, Args};
use hasten::internal::parse_bytes;
use hasten::{DeviceKind, Result, Settings};

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct DeviceFlags {
    #[arg(long, help = device_help(), value_parser = |text: &str| or_auto(text, DeviceKind::from_str), help_heading = "Device")]
    device: Option<OrAuto<DeviceKind>>,
    /// Let the CPU stand in for the named device, as strictly as the real one, to check that a job would run on it
    #[arg(long, action = ArgAction::Set, help_heading = "Device")]
    simulate: Option<bool>,
    /// The memory of each simulated card, such as 16GiB [default: the card's]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, help_heading = "Device")]
    simulate_memory: Option<u64>,
    /// The model of simulated card [default: the vendor's usual one]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new(), help_heading = "Device")]
    simulate_card: Option<String>,
}

fn device_help() -> String {
    let kinds: Vec<_> = DeviceKind::ALL.iter().map(ToString::to_string).collect();
    format!("auto, {} [default: auto]", kinds.join(", "))
}

impl DeviceFlags {
    /// The environment's settings, with these flags over them.
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::from_own_variables()?;
        if let Some(OrAuto(device)) = self.device {
            settings.device = device;
        }
        if self.simulate == Some(false) {
            settings.simulation = None;
        } else if self.simulate.is_some() || self.simulate_memory.is_some() || self.simulate_card.is_some() {
            let simulation = settings.simulation.get_or_insert_default();
            simulation.memory = self.simulate_memory.or(simulation.memory);
            simulation.card = self.simulate_card.clone().or(simulation.card.take());
        }
        Ok(settings)
    }

    /// The flags, for a command line to offer.
    pub fn flags() -> Vec<clap::Arg> {
        Self::augment_args(clap::Command::new(""))
            .get_arguments()
            .cloned()
            .map(crate::finetune::options::adjust)
            .collect()
    }
}

/// `None` stands for `auto`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OrAuto<T>(pub(crate) Option<T>);

pub(crate) fn or_auto<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<OrAuto<T>, String> {
    if text == "auto" {
        return Ok(OrAuto(None));
    }
    Ok(OrAuto(Some(parse(text)?)))
}
