//! From options to what the library takes, with the defaults that depend on the model or the data.

use std::collections::BTreeSet;

use hasten::dispatch::{Budgets, Place};
use hasten::internal::Install;
use hasten::{Accelerator, Decay, Error, Precision, Result, Schedule, refuse};
use hasten_data::counted;
use hasten_models::{LoadOptions, Lora, Pretrained, Task};

use super::announce::say;
use super::flags::{Flags, LrSchedule};
use super::options::all_of;
use super::processes::job_size;
use crate::device_flags::OrAuto;
use crate::objectives::Kind;
use crate::remedies::refusal_at;

/// What transformers gives each device by default.
const TRAINERS_BATCH_SIZE: usize = 8;

impl Flags {
    /// Refuses all that is wrong whatever the model and the data are.
    pub(super) fn check(&self) -> Result<()> {
        all_of([
            self.required_model().map(drop),
            self.check_sources(),
            self.check_transformers_names(),
            self.check_in_backward(self.batch_size),
            self.check_topology(),
            self.optim.check(),
            self.push.check(),
            self.check_has_held_out(),
            self.check_trackers(),
            self.check_warmup(),
        ])
    }

    fn check_warmup(&self) -> Result<()> {
        if self.timing.quadratic_warmup && self.scheduler.is_some() {
            refuse!(
                "DeepSpeed's scheduler has a warm-up of its own. Leave --quadratic-warmup out, or pass --lr-schedule."
            );
        }
        Ok(())
    }

    fn check_topology(&self) -> Result<()> {
        let job = self.engine.settings_of_job()?;
        let is_launched = self.engine.settings()?.ranks.size > 1;
        if job.ranks.local_size < job.ranks.size && !is_launched && !self.dry_run {
            refuse!(
                "a job on several machines is started on each with `hasten launch`. To see its plan here, add --dry-run."
            );
        }
        job.mesh()?;
        Ok(())
    }

    fn check_transformers_names(&self) -> Result<()> {
        if self.gradient_accumulation_steps.is_none() && self.per_device_train_batch_size.is_none() {
            return Ok(());
        }
        let per_device = self
            .per_device_train_batch_size
            .or(self.fixed_micro_batch_size())
            .or(self.batch_size)
            .unwrap_or(TRAINERS_BATCH_SIZE);
        let accumulation_steps = self.gradient_accumulation_steps.unwrap_or(1);
        let replicas = self.engine.replicas()?;
        refuse!(
            "hasten has no --per-device-train-batch-size or --gradient-accumulation-steps: it takes the examples per \
             update and splits them itself. For {per_device} per device times {} on {}, pass --batch-size {}.",
            counted(accumulation_steps, "step"),
            if replicas == 1 { "one device".to_owned() } else { format!("{replicas} devices") },
            per_device.saturating_mul(accumulation_steps).saturating_mul(replicas)
        )
    }

    /// `None` if micro-batches are sized by tokens.
    pub(super) fn fixed_micro_batch_size(&self) -> Option<usize> {
        self.micro_batch_size.and_then(|OrAuto(size)| size)
    }

    pub(super) fn check_in_backward(&self, batch_size: Option<usize>) -> Result<()> {
        if !self.engine.optimizer_in_backward {
            return Ok(());
        }
        let mut conflicts = Vec::new();
        if self.max_grad_norm > 0.0 {
            conflicts.push("clipping (pass --max-grad-norm 0)");
        }
        if let Some(micro_batch_size) = self.fixed_micro_batch_size()
            && batch_size.is_some_and(|batch_size| micro_batch_size < batch_size)
        {
            conflicts.push("accumulation (leave out --micro-batch-size, and lower --batch-size)");
        }
        if let Some(OrAuto(Some(Precision::Fp16))) = self.engine.precision {
            conflicts.push("fp16's loss scaling (pass --precision bf16)");
        }
        if !conflicts.is_empty() {
            refuse!(
                "--optimizer-in-backward uses each gradient before it has the others, so it cannot be combined with {}",
                conflicts.join(", or with ")
            );
        }
        Ok(())
    }

    /// Refuses unless all the options that have no default are given.
    pub(super) fn required_model(&self) -> Result<&str> {
        let mut missing = Vec::new();
        if self.model.is_none() {
            missing.push("--model");
        }
        if self.data.is_empty() {
            missing.push("--data");
        }
        if self.output.is_none() && !self.dry_run {
            missing.push("--output");
        }
        if missing.is_empty()
            && let Some(model) = &self.model
        {
            return Ok(model);
        }
        refuse!("finetune needs {}, as a flag or in the config", missing.join(" and "))
    }

    /// An accelerator that has not met the other processes. In a dry run they need not exist.
    pub(super) fn accelerator(&self) -> Result<Accelerator> {
        let settings = self.engine.settings()?;
        let processes = job_size(self.engine.num_processes)?;
        if processes != settings.ranks.size && !self.dry_run {
            refuse!(
                "num_processes is {processes}, but only the `hasten` command starts processes. Start this program with `hasten launch`."
            );
        }
        let device = settings.open_device(if self.dry_run { Install::Never } else { Install::IfThereIsNone })?;
        Accelerator::plan(device, self.engine.settings_of_job()?)
    }

    pub(super) fn load_options(&self, model: &Pretrained, kind: &Kind) -> Result<LoadOptions> {
        let mut options = LoadOptions::default();
        let keeps_dropout = !kind.turns_dropout_off || self.lora_dropout.is_some_and(|rate| rate > 0.0);
        options.dropout = if keeps_dropout { self.dropout } else { Some(self.dropout.unwrap_or(0.0)) };
        options.quantization = self.places.quantization(model);
        options.qat = self.rounding.resolve(kind).map_err(|error| self.blame("qat", error))?;
        options.unfrozen = self.unfrozen(model)?;
        options.lora = model.adapter().cloned().or(self.lora_rank.map(Lora::new));
        let Some(lora) = &mut options.lora else {
            if self.has_lora_options() {
                refuse!(
                    "LoRA options were given without --lora-rank. Add it, or leave them out to train the whole model."
                );
            }
            return Ok(options);
        };
        lora.rank = self.lora_rank.unwrap_or(lora.rank);
        lora.alpha = self.lora_alpha.unwrap_or(lora.alpha);
        lora.dropout = self.lora_dropout.unwrap_or(lora.dropout);
        lora.rank_stabilised = self.lora_rslora.unwrap_or(lora.rank_stabilised);
        lora.dora = self.lora_dora.unwrap_or(lora.dora);
        if model.adapter().is_none() {
            lora.ensure_weight_tying = self.lora_ensure_weight_tying.unwrap_or(true);
        } else if self.lora_ensure_weight_tying.is_some_and(|is_asked| is_asked != lora.ensure_weight_tying) {
            refuse!("an adapter that is continued keeps its own tying. Leave --lora-ensure-weight-tying out.");
        }
        if !self.lora_modules_to_save.is_empty() {
            lora.modules_to_save = self.lora_modules_to_save.iter().map(|name| name.trim().to_owned()).collect();
        }
        match self.lora_targets.as_slice() {
            [] => {}
            [only] if only == "all-linear" => lora.targets.clear(),
            names => lora.targets = rejoin_patterns(names),
        }
        if self.lora_targets_as_in_peft {
            model.read_targets_as_peft(lora).map_err(|error| self.blame("lora_targets", error))?;
        }
        if self.skip_absent_lora_targets {
            skip_absent_targets(&mut lora.targets, model);
        }
        match model.lora(&options) {
            Ok(lora) => options.lora = lora,
            Err(error) if fits_with_default_targets(model, &options) => return Err(self.blame("lora_targets", error)),
            Err(error) => return Err(error),
        }
        Ok(options)
    }

    /// The parameters to train, if the rest are frozen.
    fn unfrozen(&self, model: &Pretrained) -> Result<Option<BTreeSet<String>>> {
        if self.train_layers.is_none() && self.train_only.is_empty() {
            return Ok(None);
        }
        let mut names = BTreeSet::new();
        if let Some(count) = self.train_layers {
            names = model.parameters_of_blocks(count).map_err(|error| self.blame("train_layers", error))?;
        }
        for target in rejoin_patterns(&self.train_only) {
            names.extend(model.parameters_named(&target).map_err(|error| self.blame("train_only", error))?);
        }
        // A classifier's own layers are always trained.
        if names.is_empty() && model.task() != Task::Classify {
            refuse!("--train-layers 0 leaves nothing to train. Raise it, or add --train-only.");
        }
        Ok(Some(names))
    }

    /// Has a refusal of `option` name the key of another tool's config that set it, if one did.
    pub(super) fn blame(&self, option: &str, error: Error) -> Error {
        match self.config_keys.get(option) {
            Some(key) => refusal_at(format_args!("`{key}`"), error),
            None => error,
        }
    }

    fn has_lora_options(&self) -> bool {
        self.lora_alpha.is_some()
            || self.lora_dropout.is_some()
            || self.loraplus_lr_ratio.is_some()
            || self.lora_rslora == Some(true)
            || self.lora_dora == Some(true)
            || self.lora_ensure_weight_tying.is_some()
            || !self.lora_targets.is_empty()
            || !self.lora_modules_to_save.is_empty()
    }

    /// The memory for the frozen weights in each place, if a device map is asked for. Training uses one device.
    pub(super) fn budgets(&self, accelerator: &Accelerator, is_lora: bool) -> Result<Option<Budgets>> {
        let Some(mut budgets) = self.places.budgets(accelerator)? else { return Ok(None) };
        let is_other_device = |place: &Place| matches!(place, Place::Device(1..));
        if !is_lora {
            refuse!(
                "only frozen weights can be placed. Add --lora-rank, or to train the whole model use --offload and --shard."
            );
        }
        if self.places.named_places().any(|place| is_other_device(&place)) || accelerator.settings().ranks.size > 1 {
            refuse!(
                "in training a device map is for one process and its device 0. For more, pass --num-processes and --shard full instead."
            );
        }
        budgets.retain(|place, _| !is_other_device(place));
        Ok(Some(budgets))
    }

    pub(super) fn warmup_steps(&self, steps: usize) -> usize {
        self.timing.warmup_steps(self.warmup_steps, steps)
    }

    pub(super) fn schedule(&self, steps: usize, peak_lr: f64) -> Schedule {
        let warmup_steps = self.warmup_steps(steps);
        if warmup_steps >= steps {
            let steps = counted(steps, "step");
            say(format_args!("Warning: the run ends after {steps}, within its warm-up of {warmup_steps}"));
        }
        let decay = match self.lr_schedule {
            LrSchedule::Linear => Decay::Linear,
            LrSchedule::Cosine => Decay::Cosine,
            LrSchedule::Constant => Decay::Constant,
        };
        let schedule = Schedule::new(decay, warmup_steps).with_min_lr_ratio(self.timing.min_lr_ratio);
        let schedule = schedule.with_quadratic_warmup(self.timing.quadratic_warmup);
        schedule.with_curve(self.scheduler.map(|scheduler| scheduler.curve(peak_lr)))
    }
}

fn fits_with_default_targets(model: &Pretrained, options: &LoadOptions) -> bool {
    let mut options = options.clone();
    if let Some(lora) = &mut options.lora {
        lora.targets.clear();
    }
    model.lora(&options).is_ok()
}

/// If all are absent they stay, to be refused, because no targets would mean every layer.
fn skip_absent_targets(targets: &mut Vec<String>, model: &Pretrained) {
    let (absent, present): (Vec<_>, Vec<_>) = targets.iter().cloned().partition(|name| model.lacks_lora_target(name));
    if !absent.is_empty() && !present.is_empty() {
        say(format_args!("Notice: this model has no {}, so LoRA adapts the other targets", absent.join(", ")));
        *targets = present;
    }
}

/// A list is cut at every comma, also at the one in a regular expression's `{1,2}`.
fn rejoin_patterns(pieces: &[String]) -> Vec<String> {
    let mut targets: Vec<String> = Vec::new();
    for piece in pieces {
        match targets.last_mut() {
            Some(last) if last.matches('{').count() > last.matches('}').count() => *last = format!("{last},{piece}"),
            _ => targets.push(piece.trim().to_owned()),
        }
    }
    targets
}
