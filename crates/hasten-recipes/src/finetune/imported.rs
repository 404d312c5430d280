//! The two layers below the user's own options: a DeepSpeed JSON, and under it the launch config.

use hasten::internal::configs::{Imported, OptimizerKind, Training};
use hasten::internal::import_configs;
use hasten::{Decay, Offload, Precision, Result, Sharding, refuse};

use super::engine_flags::EngineFlags;
use super::flags::{Flags, LrSchedule};
use super::optimizer_flags::{OptimizerFlags, OptimizerName};
use crate::Options;
use crate::device_flags::OrAuto;

impl Options {
    /// The user's options, with what those layers ask for in place of each default.
    pub(super) fn resolve(&self) -> Result<Flags> {
        let mut flags = self.parse()?;
        flags.give_revision_to_datasets()?;
        let imported = import_configs(flags.deepspeed.as_deref())?;
        flags.notices.clone_from(&imported.notices);
        self.import_engine(&mut flags.engine, &imported)?;
        self.import_optimizer(&mut flags.optim, &imported.training)?;
        self.import_schedule(&mut flags, &imported.training);
        self.import_batch_sizes(&mut flags, &imported.training)?;
        Ok(flags)
    }

    /// Gives the option `key` a config's value, if the config has one and the user has not set the option.
    fn import<T>(&self, key: &str, option: &mut T, value: Option<impl Into<T>>) {
        if !self.values.contains_key(key)
            && let Some(value) = value
        {
            *option = value.into();
        }
    }

    fn import_engine(&self, engine: &mut EngineFlags, imported: &Imported) -> Result<()> {
        // Offloading everything needs full sharding, so a config gives way to the user's choice of either.
        let mut offload = imported.offload;
        if engine.shard.is_some_and(|asked| asked != Sharding::Full) {
            offload = offload.map(|level| level.min(Offload::Optimizer));
        }
        if engine.offload != Offload::All {
            let has_group = engine.shard_group_size.is_some();
            self.import(
                "shard",
                &mut engine.shard,
                imported.sharding.filter(|level| level.shards_optimizer() || !has_group),
            );
        }
        self.import("offload", &mut engine.offload, offload);
        self.import("tensor_parallel", &mut engine.tensor_parallel, imported.tensor_parallel);
        self.import("context_parallel", &mut engine.context_parallel, imported.context_parallel);
        self.import("pipeline_parallel", &mut engine.pipeline_parallel, imported.pipeline_parallel);
        self.import("gradient_compression", &mut engine.gradient_compression, imported.compression);
        self.import(
            "activation_checkpointing",
            &mut engine.activation_checkpointing,
            imported.activation_checkpointing,
        );
        let precision = imported.precision.map(|precision| OrAuto(Some(Precision::from(precision))));
        self.import("precision", &mut engine.precision, precision);
        if engine.shard != Some(Sharding::None) {
            let job = engine.settings_of_job()?;
            self.import(
                "shard_group_size",
                &mut engine.shard_group_size,
                imported.shard_group_size(&job.ranks, job.degrees()),
            );
        }
        Ok(())
    }

    fn import_optimizer(&self, optim: &mut OptimizerFlags, training: &Training) -> Result<()> {
        let name = training.optimizer.map(|kind| match kind {
            OptimizerKind::AdamW => OptimizerName::Adamw,
            OptimizerKind::Sgd => OptimizerName::Sgd,
        });
        self.import("optimizer", &mut optim.optimizer, name);
        self.import("weight_decay", &mut optim.weight_decay, training.weight_decay);
        if optim.optimizer == OptimizerName::Sgd {
            self.import("momentum", &mut optim.momentum, training.momentum);
        }
        if matches!(optim.optimizer, OptimizerName::Adamw | OptimizerName::Adamw8bit) {
            self.import("adam_beta1", &mut optim.adam_beta1, training.betas.map(|[beta1, _]| beta1));
            self.import("adam_beta2", &mut optim.adam_beta2, training.betas.map(|[_, beta2]| beta2));
            self.import("adam_epsilon", &mut optim.adam_epsilon, training.epsilon);
            if training.couples_decay && optim.weight_decay > 0.0 {
                refuse!(
                    "DeepSpeed's Adam with adam_w_mode false adds the weight decay to the gradient, and hasten's does \
                     not. Use AdamW, or no decay."
                );
            }
        }
        Ok(())
    }

    fn import_schedule(&self, flags: &mut Flags, training: &Training) {
        self.import("lr", &mut flags.lr, training.lr);
        self.import("max_grad_norm", &mut flags.max_grad_norm, training.max_grad_norm);
        let Some(scheduler) = training.scheduler else { return };
        let shape = match scheduler.decay {
            Decay::Linear => LrSchedule::Linear,
            Decay::Cosine => LrSchedule::Cosine,
            _ => LrSchedule::Constant,
        };
        self.import("warmup_steps", &mut flags.warmup_steps, scheduler.warmup_steps);
        self.import("lr_schedule", &mut flags.lr_schedule, Some(shape));
        // DeepSpeed's own curve comes and goes with its shape.
        self.import("lr_schedule", &mut flags.scheduler, Some(scheduler));
    }

    fn import_batch_sizes(&self, flags: &mut Flags, training: &Training) -> Result<()> {
        let &Training { batch_size, micro_batch_size, accumulation_steps, .. } = training;
        let replicas = flags.engine.replicas()?;
        let implied_batch_size = match (micro_batch_size, accumulation_steps) {
            (Some(each), Some(passes)) => Some(each.saturating_mul(passes).saturating_mul(replicas)),
            _ => None,
        };
        self.import("batch_size", &mut flags.batch_size, batch_size.or(implied_batch_size));
        self.import("micro_batch_size", &mut flags.micro_batch_size, micro_batch_size.map(|size| OrAuto(Some(size))));

        let Some(passes) = accumulation_steps else { return Ok(()) };
        let is_ignored = if implied_batch_size.is_some() { implied_batch_size != flags.batch_size } else { passes > 1 };
        if is_ignored {
            flags.notices.push(format!(
                "gradient_accumulation_steps ({passes}) has no effect: --batch-size sets the examples of an update, and \
                 hasten splits them itself"
            ));
        }
        Ok(())
    }
}
