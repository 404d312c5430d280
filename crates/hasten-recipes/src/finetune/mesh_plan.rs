//! What a dry run says of a job of several processes: each rank's memory and traffic, and a mesh that would fit.

use std::collections::BTreeMap;

use hasten::internal::{divisors, format_bytes};
use hasten::{Axis, Compression, Degrees, MeshShape, Offload, Result, Sharding};
use hasten_data::counted;
use serde::Serialize;

use super::announce::say;
use super::batching::StepSize;
use super::memory::{Layout, MemoryEstimate};
use super::plan::TrainingPlan;
use super::traffic::StageTraffic;
use crate::data::Survey;

/// A suggestion leaves this share of the memory for what the estimate misses.
const HEADROOM: f64 = 0.1;
/// How many times longer a byte takes between machines than within one.
const COST_BETWEEN_MACHINES: u64 = 10;
const MOST_PROCESSES_SUGGESTED: usize = 1024;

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
    let parts: Vec<_> =
        traffic.by_axis().into_iter().map(|(axis, bytes)| format!("{axis} {}", format_bytes(bytes))).collect();
    format!(
        "{who}: layers {first_layer} to {last_layer}, {} of memory, sending {} a step ({})",
        format_bytes(memory),
        format_bytes(traffic.total()),
        parts.join(", ")
    )
}

fn traffic_by_stage(plan: &TrainingPlan, estimate: &MemoryEstimate, step: StepSize) -> Vec<StageTraffic> {
    let stages = estimate.stages().iter().enumerate();
    stages
        .map(|(stage, model)| StageTraffic::of(model, stage, estimate.layout(), &plan.accelerator, step.usual))
        .collect()
}

/// A sentence on the mesh that fits at the least cost: on the job's processes, or else on more machines like its own.
pub(super) fn suggest(plan: &TrainingPlan, survey: &Survey) -> String {
    let ranks = &plan.accelerator.settings().ranks;
    let mut counts = std::iter::successors(Some(ranks.size), |count| {
        Some(count * 2).filter(|next| *next <= MOST_PROCESSES_SUGGESTED)
    });
    let Some(layout) = counts.find_map(|processes| best_layout(plan, survey, processes)) else {
        return format!("No mesh of up to {} such processes would fit.", ranks.size.max(MOST_PROCESSES_SUGGESTED));
    };
    let processes = layout.mesh.processes();
    if processes == ranks.size {
        return format!("This mesh would fit: {}", as_flags(layout, plan.estimate.layout()));
    }
    format!(
        "No mesh of {} processes would fit. This one would: --num-processes {processes} --num-machines {} {}",
        ranks.size,
        processes.div_ceil(ranks.local_size),
        as_flags(layout, plan.estimate.layout())
    )
}

/// Of the layouts that fit, it takes one that recomputes nothing if it can, then one with few axes, then the least traffic.
fn best_layout(plan: &TrainingPlan, survey: &Survey, processes: usize) -> Option<Layout> {
    let per_machine = plan.accelerator.settings().ranks.local_size;
    let limit = plan.estimate.available? as f64 * (1.0 - HEADROOM);
    let cost = |layout: Layout| {
        let estimate = plan.estimate.with_layout(layout, &plan.pretrained).ok()?;
        let step = StepSize::of(plan, &estimate, survey).ok()?;
        if estimate.total(step.largest) as f64 > limit {
            return None;
        }
        let mesh = layout.mesh;
        let traffic = traffic_by_stage(plan, &estimate, step);
        let weighted = (0..processes).map(|rank| {
            let of_stage = &traffic[mesh.coordinate(rank, Axis::Pipeline)];
            of_stage
                .total()
                .saturating_add(of_stage.to_other_machines(rank, per_machine).saturating_mul(COST_BETWEEN_MACHINES - 1))
        });
        let has_idle_ranks = mesh.size(Axis::Data) * mesh.size(Axis::Pipeline) > plan.examples_per_batch();
        let model_axes = [Axis::Pipeline, Axis::Context, Axis::Tensor].into_iter().filter(|axis| mesh.size(*axis) > 1);
        Some((has_idle_ranks, layout.activation_checkpointing, model_axes.count(), weighted.max()))
    };
    let fitting = layouts(plan, processes).into_iter().filter_map(|layout| Some((cost(layout)?, layout)));
    fitting.min_by_key(|(cost, _)| *cost).map(|(_, layout)| layout)
}

/// Every layout of so many processes that the model and the other settings allow.
fn layouts(plan: &TrainingPlan, processes: usize) -> Vec<Layout> {
    let settings = plan.accelerator.settings();
    let mut meshes = Vec::new();
    for pipeline in divisors(processes) {
        let tensor_sizes = divisors(processes / pipeline).filter(|size| *size <= settings.ranks.local_size);
        for tensor in tensor_sizes.filter(|size| *size == 1 || plan.load_options.qat.is_none()) {
            let copies = processes / pipeline / tensor;
            for context in divisors(copies) {
                let degrees = Degrees { pipeline, context, tensor, shard_group: None };
                if plan.pretrained.check_degrees(degrees).is_ok() {
                    let with_group =
                        |size| MeshShape::new(processes, Degrees { shard_group: Some(size), ..degrees }).ok();
                    meshes.extend(divisors(copies).filter_map(with_group));
                }
            }
        }
    }

    let mut layouts = Vec::new();
    for mesh in meshes {
        let is_hybrid = mesh.size(Axis::Replicate) > 1;
        for sharding in [Sharding::None, Sharding::Optimizer, Sharding::Gradients, Sharding::Full] {
            let is_allowed = match sharding {
                Sharding::None => !is_hybrid && settings.offload != Offload::All,
                _ if settings.local_sgd.is_some() || mesh.size(Axis::Shard) == 1 => false,
                _ if settings.compression == Compression::PowerSgd && !is_hybrid => false,
                _ => sharding == Sharding::Full || settings.offload != Offload::All,
            };
            if is_allowed {
                layouts.extend([false, true].map(|activation_checkpointing| Layout {
                    mesh,
                    sharding,
                    activation_checkpointing,
                }));
            }
        }
    }
    layouts
}

/// The flags that turn the `current` layout into this one, when they are given after its own.
fn as_flags(layout: Layout, current: Layout) -> String {
    let [wanted, given] = [layout, current].map(|layout| layout.mesh.degrees());
    let mut flags = vec![format!("--shard {}", layout.sharding)];
    if wanted.shard_group.is_some() || given.shard_group.is_some() {
        flags.push(format!("--shard-group-size {}", layout.mesh.size(Axis::Shard)));
    }
    let degrees = [
        ("pipeline", wanted.pipeline, given.pipeline),
        ("context", wanted.context, given.context),
        ("tensor", wanted.tensor, given.tensor),
    ];
    for (name, wanted, given) in degrees {
        if wanted > 1 || given > 1 {
            flags.push(format!("--{name}-parallel {wanted}"));
        }
    }
    if layout.activation_checkpointing {
        flags.push("--activation-checkpointing".to_owned());
    }
    flags.join(" ")
}
