//! The flags of `finetune` that become the engine's [`Settings`].
//!
//! A new option is a field here and a line in [`EngineFlags::settings`]. That makes it a flag, a config key, an override
//! and a keyword in Python.

use std::str::FromStr;
use std::time::Duration;

use clap::{ArgAction, Args};
use hasten::internal::parse_seconds;
use hasten::{Compression, Offload, Precision, Result, Settings, Sharding};

use super::flags::whole;
use crate::device_flags::{DeviceFlags, OrAuto, or_auto};

#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
#[allow(clippy::struct_excessive_bools, reason = "switches are independent of each other")]
pub(crate) struct EngineFlags {
    /// Decides the order of rows, dropout masks and a new adapter's start
    #[arg(long, value_name = "N", default_value = "42", help_heading = "Data")]
    pub(crate) seed: u64,

    #[command(flatten)]
    device: DeviceFlags,
    /// auto, fp32, bf16, pure-bf16, fp16 or fp8 [default: auto]
    #[arg(long, value_parser = |text: &str| or_auto(text, Precision::from_str), help_heading = "Device")]
    pub(crate) precision: Option<OrAuto<Precision>>,
    /// Save memory by running each block again in backward
    #[arg(long, action = ArgAction::Set, help_heading = "Device")]
    pub(crate) activation_checkpointing: bool,
    /// Save memory by updating each weight as soon as it has its gradient. It needs --max-grad-norm 0
    #[arg(long, action = ArgAction::Set, help_heading = "Device")]
    pub(crate) optimizer_in_backward: bool,

    /// Processes to start on this machine, one for each card. For several machines, see `hasten launch` [default: 1]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Scale")]
    pub(crate) num_processes: Option<usize>,
    /// What the processes divide: none, optimizer, gradients or full, as in ZeRO 0 to 3 [default: none]
    #[arg(long, value_name = "LEVEL", value_parser = Sharding::from_str, help_heading = "Scale")]
    pub(crate) shard: Option<Sharding>,
    /// What to keep in host memory: none, optimizer or all
    #[arg(long, value_name = "LEVEL", default_value = "none", value_parser = Offload::from_str, help_heading = "Scale")]
    pub(crate) offload: Offload,
    /// Split each layer among this many processes
    #[arg(long, value_name = "N", default_value = "1", value_parser = whole::<1>, help_heading = "Scale")]
    pub(crate) tensor_parallel: usize,
    /// Send gradients in 16 bits, which rounds them: none, fp16 or bf16
    #[arg(long, value_name = "TYPE", default_value = "none", value_parser = Compression::from_str, help_heading = "Scale")]
    pub(crate) gradient_compression: Compression,
    /// Send no gradients, and take the mean of the weights after this many steps. It changes the result
    #[arg(long, value_name = "STEPS", value_parser = whole::<1>, help_heading = "Scale")]
    local_sgd: Option<usize>,
    /// How long a process waits for the others [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds, help_heading = "Scale")]
    timeout: Option<Duration>,
    /// Compare the processes' shapes before each collective
    #[arg(long, action = ArgAction::Set, help_heading = "Scale")]
    debug: bool,
}

impl EngineFlags {
    /// The environment's settings, with these flags over them.
    pub(super) fn settings(&self) -> Result<Settings> {
        let mut settings = self.device.settings()?;
        settings.seed = self.seed;
        if let Some(OrAuto(precision)) = self.precision {
            settings.precision = precision;
        }
        settings.activation_checkpointing = self.activation_checkpointing;
        settings.optimizer_in_backward = self.optimizer_in_backward;
        let least_sharding = if self.offload == Offload::All { Sharding::Full } else { Sharding::None };
        settings.sharding = self.shard.unwrap_or(least_sharding);
        settings.offload = self.offload;
        settings.tensor_parallel = self.tensor_parallel;
        settings.compression = self.gradient_compression;
        settings.local_sgd = self.local_sgd;
        settings.timeout = self.timeout.unwrap_or(settings.timeout);
        settings.debug |= self.debug;
        Ok(settings)
    }
}
