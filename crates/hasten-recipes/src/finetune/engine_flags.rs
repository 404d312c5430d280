//! The flags of `finetune` that become the engine's [`Settings`].
//!
//! A new option is a field here and a line in [`EngineFlags::settings`]. That makes it a flag, a config key, an override
//! and a keyword in Python.

use std::str::FromStr;
use std::time::Duration;

use clap::{ArgAction, Args};
use hasten::internal::parse_seconds;
use hasten::{Compression, Offload, Precision, Result, Settings, Sharding, refuse};

use super::flags::whole;
use super::processes::job_size;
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
    /// The machines that those are spread over, for the plan of a --dry-run [default: 1]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Scale")]
    pub(crate) num_machines: Option<usize>,
    /// What the processes divide: none, optimizer, gradients or full, as in ZeRO 0 to 3 [default: none]
    #[arg(long, value_name = "LEVEL", value_parser = Sharding::from_str, help_heading = "Scale")]
    pub(crate) shard: Option<Sharding>,
    /// Shard only within groups of this many processes, such as a machine's. It implies --shard full [default: all]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Scale")]
    pub(crate) shard_group_size: Option<usize>,
    /// What to keep in host memory: none, optimizer or all
    #[arg(long, value_name = "LEVEL", default_value = "none", value_parser = Offload::from_str, help_heading = "Scale")]
    pub(crate) offload: Offload,
    /// Split each layer among this many processes
    #[arg(long, value_name = "N", default_value = "1", value_parser = whole::<1>, help_heading = "Scale")]
    pub(crate) tensor_parallel: usize,
    /// Split each example's tokens among this many processes
    #[arg(long, value_name = "N", default_value = "1", value_parser = whole::<1>, help_heading = "Scale")]
    pub(crate) context_parallel: usize,
    /// Split the layers into this many stages, each on its own processes
    #[arg(long, value_name = "N", default_value = "1", value_parser = whole::<1>, help_heading = "Scale")]
    pub(crate) pipeline_parallel: usize,
    /// Send less of the gradients, which changes them: none, fp16, bf16 or powersgd
    #[arg(long, value_name = "TYPE", default_value = "none", value_parser = Compression::from_str, help_heading = "Scale")]
    pub(crate) gradient_compression: Compression,
    /// The rank of the factors that powersgd sends [default: 4]
    #[arg(long, value_name = "N", value_parser = whole::<1>, help_heading = "Scale")]
    powersgd_rank: Option<usize>,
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
        let least_sharding = if self.implies_full_sharding() { Sharding::Full } else { Sharding::None };
        settings.sharding = self.shard.unwrap_or(least_sharding);
        settings.offload = self.offload;
        settings.tensor_parallel = self.tensor_parallel;
        settings.context_parallel = self.context_parallel;
        settings.pipeline_parallel = self.pipeline_parallel;
        settings.shard_group_size = self.shard_group_size;
        settings.compression = self.gradient_compression;
        if self.powersgd_rank.is_some() && self.gradient_compression != Compression::PowerSgd {
            refuse!("--powersgd-rank is for --gradient-compression powersgd. Add that, or leave it out.");
        }
        settings.powersgd_rank = self.powersgd_rank.unwrap_or(settings.powersgd_rank);
        settings.local_sgd = self.local_sgd;
        settings.timeout = self.timeout.unwrap_or(settings.timeout);
        settings.debug |= self.debug;
        Ok(settings)
    }

    fn implies_full_sharding(&self) -> bool {
        self.offload == Offload::All || self.shard_group_size.is_some()
    }

    /// The same for the whole job, whose other processes may be yet to start, or in a dry run only imagined.
    pub(super) fn settings_of_job(&self) -> Result<Settings> {
        let mut settings = self.settings()?;
        let processes = job_size(self.num_processes)?;
        let ranks = &mut settings.ranks;
        if ranks.size > 1 {
            let machines = ranks.size.div_ceil(ranks.local_size);
            if let Some(asked) = self.num_machines.filter(|asked| *asked != machines) {
                refuse!(
                    "num_machines is {asked}, but the launcher has started {machines}. Pass num_machines={machines}."
                );
            }
            return Ok(settings);
        }
        let machines = self.num_machines.unwrap_or(1);
        if !processes.is_multiple_of(machines) {
            refuse!(
                "{machines} machines cannot have equal shares of {processes} processes. Change --num-processes, which counts all."
            );
        }
        ranks.size = processes;
        ranks.local_size = processes / machines;
        Ok(settings)
    }

    /// How many sets of processes get different examples, as far as these flags say before they are checked.
    pub(super) fn replicas(&self) -> Result<usize> {
        let per_replica = self.settings()?.degrees().processes_per_example();
        Ok((job_size(self.num_processes)? / per_replica).max(1))
    }
}
