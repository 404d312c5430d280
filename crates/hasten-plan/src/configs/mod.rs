//! Other tools' configs, in hasten's terms. It may change in any release.

#![allow(missing_docs, reason = "each field is the option of that name")]

mod accelerate;
mod deepspeed;
mod section;

pub use self::accelerate::from_launcher;
pub use self::deepspeed::from_deepspeed;
use crate::{Compression, Curve, Decay, Degrees, Offload, Ranks, Sharding, divisors};

/// What a config asks for. `None` leaves the choice to whatever is below it.
#[derive(Clone, Debug, Default)]
pub struct Imported {
    pub sharding: Option<Sharding>,
    pub offload: Option<Offload>,
    pub tensor_parallel: Option<usize>,
    pub context_parallel: Option<usize>,
    pub pipeline_parallel: Option<usize>,
    pub shard_group: Option<ShardGroup>,
    /// Whether the launch config is one for Megatron-LM.
    pub is_for_megatron: bool,
    pub compression: Option<Compression>,
    pub activation_checkpointing: Option<bool>,
    pub precision: Option<MixedPrecision>,
    pub training: Training,
    /// The keys that have no effect, each with the reason.
    pub notices: Vec<String>,
}

/// The processes that share one set of shards, under hybrid sharding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardGroup {
    /// Those of one machine.
    Machine,
    Size(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MixedPrecision {
    No,
    Fp16,
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptimizerKind {
    AdamW,
    Sgd,
}

/// What a program of the user's own decides for itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Training {
    pub batch_size: Option<usize>,
    pub micro_batch_size: Option<usize>,
    pub accumulation_steps: Option<usize>,
    pub max_grad_norm: Option<f64>,
    pub optimizer: Option<OptimizerKind>,
    pub lr: Option<f64>,
    pub betas: Option<[f64; 2]>,
    pub epsilon: Option<f64>,
    pub momentum: Option<f64>,
    pub weight_decay: Option<f64>,
    /// Whether Adam's decay is to be added to the gradient, which hasten does only for SGD.
    pub couples_decay: bool,
    pub scheduler: Option<Scheduler>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scheduler {
    pub decay: Decay,
    pub warmup_steps: Option<usize>,
    /// DeepSpeed's `warmup_min_lr`. This is a learning rate, where the curve's rates are shares of the peak.
    pub least_lr: f64,
    pub curve: Curve,
}

impl Scheduler {
    /// The curve of a run with this peak rate.
    pub fn curve(&self, peak_lr: f64) -> Curve {
        if self.least_lr == 0.0 || peak_lr == 0.0 {
            return self.curve;
        }
        let share = self.least_lr / peak_lr;
        Curve { first_rate: share, last_rate: share, ..self.curve }
    }
}

impl Imported {
    /// The size of a shard group in this job, unless it is all the processes that have the same weights.
    pub fn shard_group_size(&self, ranks: &Ranks, degrees: Degrees) -> Option<usize> {
        let copies = ranks.size / degrees.pipeline.saturating_mul(degrees.tensor).max(1);
        let size = match self.shard_group? {
            ShardGroup::Size(size) => size,
            ShardGroup::Machine => {
                let per_machine = (ranks.local_size / degrees.tensor.max(1)).max(1);
                divisors(copies).filter(|size| per_machine.is_multiple_of(*size)).last()?
            }
        };
        let is_sharded = self.sharding.is_some_and(Sharding::shards_optimizer);
        (is_sharded && size < copies).then_some(size)
    }

    fn set_stage(&mut self, stage: usize) -> Result<(), String> {
        let levels = [Sharding::None, Sharding::Optimizer, Sharding::Gradients, Sharding::Full];
        self.sharding = Some(*levels.get(stage).ok_or(format!("the ZeRO stage is {stage}, and must be 0, 1, 2 or 3"))?);
        Ok(())
    }

    /// Sets the offload from the name of a device, for the optimizer or for the weights.
    fn set_offload(&mut self, key: &str, device: &str, level: Offload) -> Result<(), String> {
        match device {
            "none" => return Ok(()),
            "cpu" => {}
            "nvme" => self.notices.push(format!("{key} is nvme, and hasten offloads to host memory")),
            _ => return Err(format!("{key} is `{device}`, and must be none, cpu or nvme")),
        }
        if level == Offload::All && self.sharding != Some(Sharding::Full) {
            self.notices.push(format!("{key} has no effect without full sharding"));
        } else {
            self.offload = self.offload.max(Some(level));
        }
        Ok(())
    }
}
