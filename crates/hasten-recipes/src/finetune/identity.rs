//! What a checkpoint says about the model and the data that it belongs to. Old checkpoints are compared with these
//! names and digests, so they must never change.

use std::path::Path;
use std::time::SystemTime;

use std::collections::BTreeMap;

use hasten::{Group, Result, Run, refuse};
use hasten_models::ModelImpl;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::plan::TrainingPlan;
use crate::data::{Items, Survey};

pub(crate) const MODEL: &str = "model";
pub(crate) const MODEL_NAME: &str = "model name";
/// Stated only if it is transformers, whose names for parameters may differ from hasten's.
pub(crate) const MODEL_IMPL: &str = "model implementation";
pub(crate) const USAGE: &str = "usage";
pub(crate) const LORA_SCALE: &str = "LoRA scale";
pub(crate) const LAYER_SCALES: &str = "LoRA scales by layer";
pub(crate) const ADDED_TOKENS: &str = "list of added tokens";
pub(crate) const TRAINED_TOKENS: &str = "trained tokens";
pub(crate) const QUANTIZATION: &str = "quantization";
pub(crate) const CHAT_TEMPLATE: &str = "chat template";
/// Stated only for an adapter that trains a tied model's two tables apart.
pub(crate) const UNTIED_TABLES: &str = "untying of the tables";
/// Stated only if a part of a whole model is frozen, which the checkpoint then lacks.
pub(crate) const PARTLY_FROZEN: &str = "partly frozen";
const QAT: &str = "quantisation-aware training";
const FIRST_ROUNDED_STEP: &str = "first rounded step";
const LORAPLUS_RATIO: &str = "LoRA+ ratio";
/// Supervised training states none.
const OBJECTIVE: &str = "objective";
/// Stated only if held-out scores decide it.
const STEP_CHOICE: &str = "choice of the step to save";
pub(super) const DATA: &str = "data";
/// In seconds since 1970.
pub(super) const STARTED: &str = "start time";
/// The first release stated none, and made other tokens of some records.
pub(super) const ENCODING: &str = "encoding";
/// The first release stated none, and decayed all.
pub(super) const DECAYED: &str = "set of decayed parameters";
pub(super) const DECAYED_MATRICES: &str = "all but norms and biases";

pub(super) struct Identity<'a> {
    plan: &'a TrainingPlan<'a>,
    digests: Digests,
    layer_scales: BTreeMap<String, f64>,
}

#[derive(Deserialize, Serialize)]
struct Digests {
    model: String,
    data: String,
}

impl<'a> Identity<'a> {
    pub(super) fn new(plan: &'a TrainingPlan<'a>, survey: &Survey) -> Result<Self> {
        let digests = Digests { model: plan.pretrained.fingerprint()?, data: survey.digest() };
        Ok(Self { plan, digests, layer_scales: plan.pretrained.lora_layer_scales(&plan.load_options)? })
    }

    /// Each machine has read its own copy of the files.
    pub(super) fn check_is_same_on_all_ranks(&self, group: &Group) -> Result<()> {
        const ADVICE: &str = "Give every machine the same files and options.";
        let by_rank = group.all_gather_object("comparing the model and the data", &self.digests)?;
        if let Some(rank) = by_rank.iter().position(|digests| digests.model != by_rank[0].model) {
            refuse!("rank {rank} has not the same model as rank 0. {ADVICE}");
        }
        if let Some(rank) = by_rank.iter().position(|digests| digests.data != by_rank[0].data) {
            refuse!("rank {rank} has not the same data as rank 0. {ADVICE}");
        }
        Ok(())
    }

    /// Has the run write all this into its checkpoints.
    pub(super) fn attach_to(&self, run: &mut Run<Items>) {
        let plan = self.plan;
        run.identify(MODEL, &self.digests.model);
        run.identify(DATA, &self.digests.data);
        if !plan.kind.is_supervised() {
            run.identify(OBJECTIVE, plan.kind.name);
        }
        for (name, value) in plan.objective.settings() {
            run.state_setting(name, value);
        }
        if let Some(choice) = plan.flags.best.describe() {
            run.state_setting(STEP_CHOICE, choice);
        }
        if plan.pretrained.implementation().model_impl() == ModelImpl::Transformers {
            run.annotate(MODEL_IMPL, "transformers");
        }
        if let Some(lora) = &plan.load_options.lora {
            run.identify(LORA_SCALE, lora.scale());
            run.annotate(TRAINED_TOKENS, json!(lora.trained_tokens));
            if !self.layer_scales.is_empty() {
                run.annotate(LAYER_SCALES, json!(self.layer_scales));
            }
            if plan.pretrained.adapter().is_none() && plan.pretrained.is_untied_by(lora) {
                run.identify(UNTIED_TABLES, true);
            }
        }
        if plan.load_options.unfrozen.is_some() {
            run.annotate(PARTLY_FROZEN, true);
        }
        if !plan.flags.add_tokens.is_empty() {
            run.identify(ADDED_TOKENS, json!(plan.flags.add_tokens));
        }
        if let Some(kind) = plan.load_options.quantization {
            run.identify(QUANTIZATION, kind);
        }
        if let Some(qat) = plan.load_options.qat {
            run.identify(QAT, qat);
            run.state_setting(FIRST_ROUNDED_STEP, plan.flags.rounding.first_step());
        }
        if let Some(ratio) = plan.flags.loraplus_lr_ratio {
            run.identify(LORAPLUS_RATIO, ratio);
        }
        // The model's own template can be found again.
        if plan.flags.rows.chat_template.is_some()
            && let Some(template) = plan.pretrained.chat_template()
        {
            run.annotate(CHAT_TEMPLATE, json!(template.sources()));
        }
        run.annotate(ENCODING, 2);
        run.annotate(STARTED, plan.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs());
        run.annotate(USAGE, json!(plan.usage));
        // `merge-weights` may be run from another working folder.
        let folder = Path::new(plan.model_name).canonicalize().ok().filter(|path| path.is_dir());
        let name = plan.flags.implementation.revision.name_of(plan.model_name);
        run.annotate(MODEL_NAME, folder.as_deref().and_then(Path::to_str).unwrap_or(&name));
    }
}
