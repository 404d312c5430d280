//! The two layers below the user's own options: a DeepSpeed JSON, and under it the launch config.

use hasten::internal::configs::{Imported, Training};
use hasten::internal::import_configs;
use hasten::{Decay, Offload, Result, Sharding, refuse};

use super::flags::{Flags, Rule};
use crate::Options;

impl Options {
    /// The options over what those layers ask for.
    pub(super) fn resolve(&self) -> Result<Flags> {
        let own = self.parse()?;
        let Imported {
            sharding,
            offload,
            tensor_parallel,
            compression,
            activation_checkpointing,
            precision,
            training,
            mut notices,
        } = import_configs(own.deepspeed.as_deref())?;
        let mut all = self.clone();
        let may_offload_all = own.shard.is_none_or(|asked| asked == Sharding::Full);
        all.offer("shard", sharding.filter(|_| own.offload != Offload::All))?;
        all.offer("offload", offload.map(|level| if may_offload_all { level } else { level.min(Offload::Optimizer) }))?;
        all.offer("tensor_parallel", tensor_parallel)?;
        all.offer("gradient_compression", compression)?;
        all.offer("activation_checkpointing", activation_checkpointing)?;
        all.offer("precision", precision)?;
        all.offer_rule(&training)?;

        let flags = all.parse()?;
        let replicas = (super::processes::job_size(flags.num_processes)? / flags.tensor_parallel).max(1);
        let Training { batch_size, micro_batch_size, accumulation_steps, .. } = training;
        let product = micro_batch_size
            .zip(accumulation_steps)
            .map(|(each, passes)| each.saturating_mul(passes).saturating_mul(replicas));
        all.offer("batch_size", batch_size.or(product))?;
        all.offer("micro_batch_size", micro_batch_size)?;

        let mut flags = all.parse()?;
        if let Some(passes) = accumulation_steps
            .filter(|passes| if product.is_some() { product != flags.batch_size } else { *passes > 1 })
        {
            notices.push(format!(
                "gradient_accumulation_steps ({passes}) has no effect: --batch-size sets the examples of an update, and hasten splits them itself"
            ));
        }
        if training.couples_decay && flags.weight_decay > 0.0 && matches!(flags.optimizer, Rule::Adamw) {
            refuse!(
                "DeepSpeed's Adam with adam_w_mode false adds the weight decay to the gradient, and hasten's does not. Use AdamW, or no decay."
            );
        }
        flags.scheduler = training.scheduler.filter(|_| !self.values.contains_key("lr_schedule"));
        flags.notices = notices;
        Ok(flags)
    }

    fn offer_rule(&mut self, training: &Training) -> Result<()> {
        self.offer("optimizer", training.optimizer)?;
        match self.parse()?.optimizer {
            Rule::Adamw => {
                self.offer("adam_beta1", training.betas.map(|[first, _]| first))?;
                self.offer("adam_beta2", training.betas.map(|[_, second]| second))?;
                self.offer("adam_epsilon", training.epsilon)?;
            }
            Rule::Sgd => self.offer("momentum", training.momentum)?,
        }
        self.offer("lr", training.lr)?;
        self.offer("weight_decay", training.weight_decay)?;
        self.offer("max_grad_norm", training.max_grad_norm)?;
        self.offer("warmup_steps", training.scheduler.and_then(|scheduler| scheduler.warmup_steps))?;
        let shape = |decay| match decay {
            Decay::Linear => "linear",
            Decay::Cosine => "cosine",
            _ => "constant",
        };
        self.offer("lr_schedule", training.scheduler.map(|scheduler| shape(scheduler.decay)))
    }

    /// Sets an option that the user has not.
    fn offer(&mut self, key: &str, value: Option<impl ToString>) -> Result<()> {
        let Some(value) = value.filter(|_| !self.values.contains_key(key)) else { return Ok(()) };
        self.set(key, [value.to_string()]).or_else(|error| refuse!("from the DeepSpeed or launch config: {error}"))
    }
}
