//! The mesh that a dry run suggests for a job that does not fit.

use hasten::internal::divisors;
use hasten::{Axis, Compression, Degrees, MeshShape, Offload, Sharding};

use super::batching::StepSize;
use super::memory::{Layout, MemoryEstimate};
use super::mesh_plan::traffic_by_stage;
use super::plan::TrainingPlan;
use super::traffic::StageTraffic;
use crate::data::Survey;

/// A suggestion leaves this share of the memory for what the estimate misses.
const HEADROOM: f64 = 0.1;
const MOST_PROCESSES_SUGGESTED: usize = 1024;
/// What a card of 400 TFLOPS computes while it sends a byte within its machine, at 200 GB/s.
const OPERATIONS_PER_BYTE: f64 = 2000.0;
/// How many times longer a byte takes between machines than within one.
const COST_BETWEEN_MACHINES: f64 = 10.0;
/// The share of a step that each split of the model loses to latency and to smaller matmuls.
const COST_OF_AN_AXIS: f64 = 0.1;
/// Context parallelism is suggested only if it leaves a rank so many tokens of the longest example.
const FEWEST_CONTEXT_TOKENS: u64 = 4096;

/// A sentence on the mesh that fits at the least cost: on the job's processes, or else on more machines like its own.
pub(super) fn suggest(plan: &TrainingPlan, survey: &Survey) -> String {
    let ranks = &plan.accelerator.settings().ranks;
    let given = plan.accelerator.settings().degrees();
    let mut counts = std::iter::successors(Some(ranks.size), |count| {
        Some(count * 2).filter(|next| *next <= MOST_PROCESSES_SUGGESTED)
    });
    let Some(layout) = counts.find_map(|processes| best_layout(plan, survey, processes)) else {
        return format!("No mesh of up to {} such processes would fit.", ranks.size.max(MOST_PROCESSES_SUGGESTED));
    };
    let processes = layout.mesh.processes();
    if processes == ranks.size {
        return format!("This mesh would fit: {}", as_flags(layout, given));
    }
    format!(
        "No mesh of {} processes would fit. This one would: --num-processes {processes} --num-machines {} {}",
        ranks.size,
        processes.div_ceil(ranks.local_size),
        as_flags(layout, given)
    )
}

fn best_layout(plan: &TrainingPlan, survey: &Survey, processes: usize) -> Option<Layout> {
    let limit = plan.estimate.available? as f64 * (1.0 - HEADROOM);
    let cost_if_it_fits = |layout: Layout| {
        let estimate = plan.estimate.with_layout(layout, &plan.pretrained).ok()?;
        let step = StepSize::of(plan, &estimate, survey).ok()?;
        let context = layout.mesh.size(Axis::Context) as u64;
        let has_enough_tokens = context == 1 || step.largest.longest >= context * FEWEST_CONTEXT_TOKENS;
        let fits = estimate.total(step.largest) as f64 <= limit;
        (fits && has_enough_tokens).then(|| step_cost(plan, &estimate, step))
    };
    let fitting = layouts(plan, processes).into_iter().filter_map(|layout| Some((cost_if_it_fits(layout)?, layout)));
    fitting.min_by(|(one, _), (other, _)| one.total_cmp(other)).map(|(_, layout)| layout)
}

/// How long a step takes the busiest rank, counted in floating-point operations. It is only good for ranking layouts.
fn step_cost(plan: &TrainingPlan, estimate: &MemoryEstimate, step: StepSize) -> f64 {
    let Layout { mesh, activation_checkpointing, .. } = estimate.layout();
    let per_parameter_and_token = if activation_checkpointing { 8.0 } else { 6.0 };
    let parameters = estimate.stages().iter().map(|stage| stage.parameters as f64).sum::<f64>();
    let arithmetic =
        per_parameter_and_token * parameters * step.usual.tokens as f64 / mesh.degrees().processes_per_example() as f64;

    let per_machine = plan.accelerator.settings().ranks.local_size;
    let traffic = traffic_by_stage(plan, estimate, step);
    let cost_of_rank = |rank: usize| {
        let cost_of = |traffic: &StageTraffic| {
            let to_other_machines = traffic.to_other_machines(rank, per_machine) as f64;
            OPERATIONS_PER_BYTE * (traffic.total() as f64 + to_other_machines * (COST_BETWEEN_MACHINES - 1.0))
        };
        let of_stage = &traffic[mesh.coordinate(rank, Axis::Pipeline)];
        let hidden = cost_of(&of_stage.overlapped()).min(arithmetic);
        arithmetic + cost_of(of_stage) - hidden
    };
    let busiest = (0..mesh.processes()).map(cost_of_rank).fold(0.0, f64::max);

    let passes = step.usual.passes as f64;
    let with_bubble = (passes + (mesh.size(Axis::Pipeline) - 1) as f64) / passes;
    let model_axes = [Axis::Pipeline, Axis::Context, Axis::Tensor].into_iter().filter(|axis| mesh.size(*axis) > 1);
    busiest * with_bubble * (1.0 + COST_OF_AN_AXIS * model_axes.count() as f64)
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

/// The flags that give this layout, when they come after those that ask for the `given` degrees.
fn as_flags(layout: Layout, given: Degrees) -> String {
    let wanted = layout.mesh.degrees();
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
