//! LoRA on the experts of a mixture, in the form of PEFT's `target_parameters`.
//!
//! Each expert has its own `A` and `B`. PEFT keeps all of them in two matrices: `A` is `[num_experts * rank, in_features]`,
//! expert by expert, and `B` is `[out_features, rank * num_experts]`, rank by rank. It adds every expert's `B A` to the
//! weights in each step. Here only the tokens go through them.

use hasten::ops::{ExpertInput, Routing, grouped_linear};
use hasten::{Builder, Init, Parameter, Result, Tensor, refuse};

use super::{AdapterInit, LORA_A, LORA_B, LayerShape, Lora};
use crate::architectures::{ModelSpec, ProjectionKind, ProjectionShape};

const GATE_UP_PROJ: &str = "gate_up_proj";
const DOWN_PROJ: &str = "down_proj";

/// The adapter on one stack of experts' matrices.
pub(crate) struct ExpertsLora {
    lora_a: Parameter,
    lora_b: Parameter,
    num_experts: usize,
    scaling: f64,
}

impl ExpertsLora {
    /// `output + scaling * B A input`, with each slot's own expert.
    pub(crate) fn add_to(&self, output: &Tensor, input: ExpertInput, routing: &Routing) -> Result<Tensor> {
        let [lora_a, lora_b] = by_expert(&self.lora_a.tensor(), &self.lora_b.tensor(), self.num_experts)?;
        let thin = grouped_linear(input, &lora_a, routing)?.scale(self.scaling)?;
        output.add(&grouped_linear(ExpertInput::Slots(&thin), &lora_b, routing)?)
    }
}

/// From PEFT's two matrices to `[num_experts, rank, in_features]` and `[num_experts, out_features, rank]`.
pub(crate) fn by_expert(lora_a: &Tensor, lora_b: &Tensor, num_experts: usize) -> Result<[Tensor; 2]> {
    let rank = lora_a.shape()[0] / num_experts;
    let lora_b = lora_b.unflatten(1, &[rank, num_experts])?.permute(&[2, 0, 1])?.contiguous()?;
    Ok([lora_a.unflatten(0, &[num_experts, rank])?, lora_b])
}

/// The path of the module that holds a stack, and the stack's own name.
fn module_and_name(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or(("", path))
}

/// The paths that a stack's `A` and `B` may follow. PEFT wraps the module once for each adapted stack, so with two the
/// first is inside the second.
pub(crate) fn wrapper_paths(path: &str) -> [String; 2] {
    let (module, _) = module_and_name(path);
    [format!("{module}.base_layer"), module.to_owned()]
}

/// The paths that a stack's layers would have if each expert were a module, as the published files have them.
pub(super) fn paths_in_files(shape: &ProjectionShape, spec: &ModelSpec) -> Vec<String> {
    let (module, name) = module_and_name(&shape.path);
    let layers = match (shape.kind, &spec.layout.expert_layers) {
        (ProjectionKind::Experts { .. }, Some(layers)) if name == GATE_UP_PROJ => &layers[..2],
        (ProjectionKind::Experts { .. }, Some(layers)) => &layers[2..],
        _ => &[],
    };
    layers.iter().map(|layer| format!("{module}.{layer}")).collect()
}

impl Lora {
    /// The path that a layer's `A` and `B` follow in PEFT's file.
    pub(crate) fn path_of_matrices(&self, shape: &ProjectionShape) -> String {
        let ProjectionKind::Experts { .. } = shape.kind else { return shape.path.clone() };
        let (module, name) = module_and_name(&shape.path);
        let [inner, outer] = wrapper_paths(&shape.path);
        if name == GATE_UP_PROJ && self.is_target(&format!("{module}.{DOWN_PROJ}")) { inner } else { outer }
    }

    /// Gives a stack that stands for several layers the rank and the alpha of all of them, as PEFT does.
    pub(super) fn widen(&mut self, path: &str, num_layers: usize) {
        if num_layers > 1 {
            let shape = LayerShape { rank: num_layers * self.rank, alpha: num_layers as f64 * self.alpha };
            self.layer_shapes.entry(path.to_owned()).or_insert(shape);
        }
    }

    /// PEFT could not load such an adapter.
    pub(super) fn check_bare_parameters(&self, spec: &ModelSpec) -> Result<()> {
        let option = if self.dora { "DoRA" } else { "dropout" };
        if (self.dora || self.dropout > 0.0)
            && let Some(shape) = self.adapted(spec).find(|shape| shape.kind != ProjectionKind::Linear)
        {
            refuse!(
                "PEFT has no {option} for a mixture's experts or router, such as {}. Leave it off, or name other layers as \
                 LoRA's targets, such as q_proj, k_proj, v_proj and o_proj.",
                shape.path
            );
        }
        Ok(())
    }
}

impl AdapterInit {
    /// The adapter's part for a stack of the experts at `builder`, if that is a target.
    pub(crate) fn experts_for(&self, builder: &Builder, stack: &ProjectionShape) -> Result<Option<ExpertsLora>> {
        if !self.config.adapts(stack) {
            return Ok(None);
        }
        let num_experts = stack.num_matrices();
        let shape = self.config.shape_of(&stack.path);
        let ranks = num_experts * shape.rank;
        let is_inner = self.config.path_of_matrices(stack) != builder.path();
        let builder = if is_inner { builder.child("base_layer") } else { builder.clone() };
        let builder = builder.with_source(self.weights.clone()).trainable(true);
        let init_a = Init::Uniform((stack.in_features as f64).sqrt().recip());
        Ok(Some(ExpertsLora {
            lora_a: builder.parameter(LORA_A, &[ranks, stack.in_features], init_a)?,
            lora_b: builder.parameter(LORA_B, &[stack.out_features, ranks], Init::Constant(0.0))?,
            num_experts,
            scaling: self.config.scale_for(shape),
        }))
    }
}
