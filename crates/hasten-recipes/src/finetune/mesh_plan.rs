//! What a dry run says of a job of several processes: each rank's memory and traffic.

use std::collections::BTreeMap;

use hasten::internal::format_bytes;
use hasten::{Axis, Result};
use hasten_data::counted;
use serde::Serialize;

use super::announce::say;
use super::batching::StepSize;
use super::memory::MemoryEstimate;
use super::plan::TrainingPlan;
use super::traffic::StageTraffic;

/// The part of `--dry-run --json` that is about the mesh. All sizes are in bytes, and traffic is for one step.
#[derive(Clone, Debug, Serialize)]
pub(super) struct MeshPlan {
    mesh: BTreeMap<String, usize>,
    ranks: Vec<RankPlan>,
    traffic_between_machines: u64,
}

#[derive(Clone, Debug, Serialize)]
struct RankPlan {
    rank: usize,
    stage: usize,
    /// The first and the last.
    layers: [usize; 2],
    memory: u64,
    traffic: u64,
    traffic_to_other_machines: u64,
}

impl MeshPlan {
    /// The plan for the job as it is asked for, which this also prints.
    pub(super) fn announce(plan: &TrainingPlan, step: StepSize) -> Result<Self> {
        let mesh = plan.accelerator.mesh();
        let per_machine = plan.accelerator.settings().ranks.local_size;
        let layers = plan.pretrained.layers_by_stage(mesh.size(Axis::Pipeline))?;
        let memory = plan.estimate.total_by_stage(step.largest);
        let traffic = traffic_by_stage(plan, &plan.estimate, step);
        let of_rank = |rank: usize| {
            let stage = mesh.coordinate(rank, Axis::Pipeline);
            RankPlan {
                rank,
                stage,
                layers: [layers[stage].start, layers[stage].end.saturating_sub(1)],
                memory: memory[stage],
                traffic: traffic[stage].total(),
                traffic_to_other_machines: traffic[stage].to_other_machines(rank, per_machine),
            }
        };
        let ranks: Vec<_> = (0..mesh.processes()).map(of_rank).collect();
        let between_machines = ranks.iter().map(|rank| rank.traffic_to_other_machines).fold(0, u64::saturating_add);

        let machines = mesh.processes().div_ceil(per_machine);
        let mut lines = vec![format!("Plan: {mesh}, on {}", counted(machines, "machine"))];
        for (of_stage, traffic) in ranks.chunks(mesh.stride(Axis::Pipeline)).zip(&traffic) {
            lines.push(describe_stage(of_stage, traffic));
        }
        if machines > 1 {
            lines.push(format!("{} go between machines in a step", format_bytes(between_machines)));
        }
        say(lines.join("\n  "));

        let axes = Axis::ALL.into_iter().filter(|axis| *axis != Axis::Reduce);
        let sizes = axes.map(|axis| (axis.to_string(), mesh.size(axis))).collect();
        Ok(Self { mesh: sizes, ranks, traffic_between_machines: between_machines })
    }
}

fn describe_stage(ranks: &[RankPlan], traffic: &StageTraffic) -> String {
    let RankPlan { rank, layers: [first_layer, last_layer], memory, .. } = ranks[0];
    let who =
        if ranks.len() == 1 { format!("rank {rank}") } else { format!("ranks {rank} to {}", rank + ranks.len() - 1) };
    let layers = if first_layer == last_layer {
        format!("layer {first_layer}")
    } else {
        format!("layers {first_layer} to {last_layer}")
    };
    let parts: Vec<_> =
        traffic.by_axis().into_iter().map(|(axis, bytes)| format!("{axis} {}", format_bytes(bytes))).collect();
    format!(
        "{who}: {layers}, {} of memory, sending {} a step ({})",
        format_bytes(memory),
        format_bytes(traffic.total()),
        parts.join(", ")
    )
}

pub(super) fn traffic_by_stage(plan: &TrainingPlan, estimate: &MemoryEstimate, step: StepSize) -> Vec<StageTraffic> {
    let stages = estimate.stages().iter().enumerate();
    stages
        .map(|(stage, model)| StageTraffic::of(model, stage, estimate.layout(), &plan.accelerator, step.usual))
        .collect()
}
