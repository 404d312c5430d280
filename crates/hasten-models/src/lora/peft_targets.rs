//! What PEFT makes of `target_modules` in a mixture, for targets that come from another tool's config.
//!
//! In hasten a name such as `down_proj` always reaches the experts. In PEFT it does so only in the families whose
//! experts were modules in transformers 4.

use std::collections::BTreeSet;

use hasten::{Result, refuse};

use super::Lora;
use super::targets::{Target, ends_with_segments, is_pattern};
use crate::Pretrained;
use crate::architectures::{ModelSpec, ProjectionKind, ProjectionShape};

/// Stands for the names of all the linear layers but the head, which Axolotl and LLaMA-Factory work out for PEFT.
const LINEAR_LAYERS: &str = "linear-layers";
/// As of transformers 5.27.
const CONVERTED_FAMILIES: &str = "afmoe beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe \
    exaone_moe flex_olmo glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe longcat_flash mellum minimax \
    minimax_m2 mixtral olmoe qwen2_moe qwen3_moe qwen3_next qwen3_omni_moe sarvam_mla solar_open";

impl Pretrained {
    /// Rewrites an adapter's targets, so that they reach the layers that they would in PEFT.
    #[doc(hidden)]
    pub fn read_targets_as_peft(&self, lora: &mut Lora) -> Result<()> {
        if let Some(place) = lora.targets.iter().position(|name| name == LINEAR_LAYERS) {
            let names: BTreeSet<_> =
                linear_layers(&self.spec).filter_map(|shape| shape.path.rsplit('.').next()).collect();
            lora.targets.splice(place..=place, names.into_iter().map(str::to_owned));
        }
        if lora.targets.is_empty() || linear_layers(&self.spec).count() == self.spec.projections.len() {
            return Ok(());
        }
        let model_type = self.config.string("model_type")?.unwrap_or_default();
        if CONVERTED_FAMILIES.split_whitespace().any(|family| family == model_type) {
            add_fused_experts(lora, &self.spec);
            Ok(())
        } else {
            spare_experts(lora, &self.spec)
        }
    }
}

fn linear_layers(spec: &ModelSpec) -> impl Iterator<Item = &ProjectionShape> {
    spec.projections.iter().filter(|shape| shape.kind == ProjectionKind::Linear)
}

/// hasten knows the experts' older names only in the families that it implements.
fn add_fused_experts(lora: &mut Lora, spec: &ModelSpec) {
    let has_both = |names: [&str; 2]| names.iter().all(|name| lora.targets.iter().any(|target| target == name));
    if spec.layout.expert_layers.is_some() || !has_both(["gate_proj", "up_proj"]) {
        return;
    }
    for shape in spec.projections.iter().filter(|shape| ends_with_segments(&shape.path, "experts.gate_up_proj")) {
        lora.targets.push(shape.path.clone());
        lora.widen(&shape.path, 2);
    }
}

fn spare_experts(lora: &mut Lora, spec: &ModelSpec) -> Result<()> {
    let mut targets = Vec::new();
    for text in &lora.targets {
        let names_a_parameter = !is_pattern(text) && text.contains("experts.");
        // A name that the model lacks stays, to be refused.
        if names_a_parameter || Lora::is_absent(text, spec) {
            targets.push(text.clone());
        } else {
            targets.extend(Target::new(text)?.paths_among(linear_layers(spec))?);
        }
    }
    if targets.is_empty() {
        refuse!("the targets match no linear layer. Name experts by their parameters, as in experts.down_proj.");
    }
    lora.targets = targets;
    Ok(())
}
