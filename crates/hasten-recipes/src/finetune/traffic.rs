//! Estimating the bytes that each rank sends in a step, and how many of them go between machines.
//!
//! Collectives are taken to be rings, as Gloo's are and a vendor's are for large messages.

use hasten::internal::compressed_elements;
use hasten::{Accelerator, Axis, Compression, Device, Precision, Sharding};
use hasten_models::ModelSize;

use super::memory::{Layout, Parts, bytes};

/// About how many trained matrices a block has. An adapter has two for each.
const MATRICES_PER_BLOCK: u64 = 7;

/// What one replica does in a usual step.
#[derive(Clone, Copy)]
pub(super) struct StepWork {
    pub(super) tokens: u64,
    pub(super) passes: u64,
}

/// The ranks that a rank's bytes go to.
#[derive(Clone, Copy)]
enum Route {
    /// The next rank along an axis.
    Ring(Axis),
    /// Every other rank along an axis, in equal shares.
    AllToAll(Axis),
    /// The rank of this stage that has the same tokens.
    ToStage(usize),
}

/// What each rank of one stage sends in a step.
pub(super) struct StageTraffic {
    layout: Layout,
    flows: Vec<(Route, f64)>,
}

/// The facts behind a [`StageTraffic`].
struct Sender<'a> {
    model: &'a ModelSize,
    stage: usize,
    layout: Layout,
    accelerator: &'a Accelerator,
    work: StepWork,
}

impl StageTraffic {
    /// `model` is the stage's part.
    pub(super) fn of(
        model: &ModelSize,
        stage: usize,
        layout: Layout,
        accelerator: &Accelerator,
        work: StepWork,
    ) -> Self {
        let sender = Sender { model, stage, layout, accelerator, work };
        let mut flows = sender.for_gradients();
        flows.extend([sender.for_tensor_parallelism(), sender.for_context_parallelism()]);
        flows.extend(sender.for_pipeline());
        flows.retain(|(_, bytes)| *bytes >= 1.0);
        Self { layout, flows }
    }

    pub(super) fn total(&self) -> u64 {
        self.flows.iter().map(|(_, bytes)| bytes).sum::<f64>() as u64
    }

    /// The part that travels while the device computes: that of a shard group which reduces in every backward pass.
    pub(super) fn overlapped(&self) -> Self {
        let mut flows = self.flows.clone();
        flows.retain(|(route, _)| {
            matches!(route, Route::Ring(Axis::Shard)) && self.layout.sharding >= Sharding::Gradients
        });
        Self { layout: self.layout, flows }
    }

    /// The bytes along each axis that has any.
    pub(super) fn by_axis(&self) -> Vec<(Axis, u64)> {
        let axis_of = |route: Route| match route {
            Route::Ring(axis) | Route::AllToAll(axis) => axis,
            Route::ToStage(_) => Axis::Pipeline,
        };
        let along =
            |axis| self.flows.iter().filter(|(route, _)| axis_of(*route) == axis).map(|(_, bytes)| bytes).sum::<f64>();
        Axis::ALL.into_iter().map(|axis| (axis, along(axis) as u64)).filter(|(_, bytes)| *bytes > 0).collect()
    }

    /// The part that one of the stage's ranks sends to other machines, each of which has so many ranks.
    pub(super) fn to_other_machines(&self, rank: usize, per_machine: usize) -> u64 {
        let mesh = self.layout.mesh;
        let is_distant = |axis: Axis, coordinate: usize| {
            let other = rank - mesh.coordinate(rank, axis) * mesh.stride(axis) + coordinate * mesh.stride(axis);
            other / per_machine != rank / per_machine
        };
        let distant_share = |route: Route| match route {
            Route::Ring(axis) => f64::from(is_distant(axis, (mesh.coordinate(rank, axis) + 1) % mesh.size(axis))),
            Route::AllToAll(axis) => {
                let distant = (0..mesh.size(axis)).filter(|coordinate| is_distant(axis, *coordinate)).count();
                distant as f64 / (mesh.size(axis) - 1) as f64
            }
            Route::ToStage(stage) => f64::from(is_distant(Axis::Pipeline, stage)),
        };
        self.flows.iter().map(|(route, bytes)| distant_share(*route) * bytes).sum::<f64>() as u64
    }
}

impl Sender<'_> {
    fn size(&self, axis: Axis) -> f64 {
        self.layout.mesh.size(axis) as f64
    }

    fn precision(&self) -> Precision {
        self.accelerator.precision()
    }

    fn param_size(&self) -> f64 {
        bytes(self.precision().param_dtype()) as f64
    }

    fn compute_size(&self) -> f64 {
        bytes(self.precision().compute_dtype()) as f64
    }

    fn gradient_size(&self) -> f64 {
        match self.accelerator.settings().compression {
            Compression::Fp16 | Compression::Bf16 => 2.0,
            _ => self.param_size(),
        }
    }

    /// What a rank sends for a whole of so many bytes.
    fn all_gather(&self, axis: Axis, whole: f64) -> f64 {
        whole * (self.size(axis) - 1.0) / self.size(axis)
    }

    fn all_reduce(&self, axis: Axis, whole: f64) -> f64 {
        2.0 * self.all_gather(axis, whole)
    }

    /// Gloo makes it an all-reduce.
    fn reduce_scatter(&self, whole: f64) -> f64 {
        let is_on_host = self.accelerator.device().device() == Device::CPU;
        if is_on_host { self.all_reduce(Axis::Shard, whole) } else { self.all_gather(Axis::Shard, whole) }
    }

    /// The elements of the hidden states of this rank's tokens, over a step.
    fn hidden_elements(&self) -> f64 {
        self.work.tokens as f64 / self.size(Axis::Context) * self.model.hidden_size as f64
    }

    /// How often the blocks' own collectives run: forward, backward, and any recomputation.
    fn runs_of_blocks(&self) -> f64 {
        self.model.blocks as f64 * if self.layout.activation_checkpointing { 3.0 } else { 2.0 }
    }

    fn for_gradients(&self) -> Vec<(Route, f64)> {
        let trained = Parts::trained(self.model, self.layout.mesh).total() as f64;
        let reduction = self.reduce_scatter(trained * self.gradient_size());
        let updated_weights = self.all_gather(Axis::Shard, trained * self.param_size());
        let within_shard_group = match self.layout.sharding {
            Sharding::None => return vec![self.between_replicas(Axis::Reduce, 1.0)],
            Sharding::Optimizer => reduction + updated_weights,
            Sharding::Gradients => reduction * self.work.passes as f64 + updated_weights,
            _ => self.for_full_sharding(),
        };
        vec![
            (Route::Ring(Axis::Shard), within_shard_group),
            self.between_replicas(Axis::Replicate, self.size(Axis::Shard)),
        ]
    }

    fn for_full_sharding(&self) -> f64 {
        let model = self.model;
        let trained = Parts::trained(model, self.layout.mesh);
        let frozen = Parts::frozen(model, self.layout.mesh).frozen_bytes(model, self.precision());
        // An adapter's matrices are gathered in their own type, and a linear layer's in that of the matmuls.
        let gathered_size = if model.is_adapter { self.param_size() } else { self.compute_size() };
        let block_weights = trained.blocks as f64 * gathered_size + frozen.blocks as f64;
        let mut each_pass = 2.0 * self.all_gather(Axis::Shard, block_weights)
            + self.reduce_scatter(trained.blocks as f64 * self.gradient_size());

        let once = if self.layout.shards_tables(model) {
            let head = model.vocab_size as f64 * model.hidden_size as f64 / self.size(Axis::Tensor);
            let is_trained = trained.tables > 0;
            let head_size = if !is_trained && model.is_stored_in_16_bits { 2.0 } else { self.compute_size() };
            each_pass += 2.0 * self.all_gather(Axis::Shard, head * head_size);
            if is_trained {
                each_pass += self.reduce_scatter(head * self.param_size());
            }
            // At most a row for each token, and its gradient.
            if self.stage == 0 {
                2.0 * self.all_gather(Axis::Shard, self.hidden_elements() * self.param_size())
            } else {
                0.0
            }
        } else {
            each_pass += self.reduce_scatter(trained.tables as f64 * self.gradient_size());
            self.all_gather(Axis::Shard, trained.tables as f64 * self.param_size())
        };
        each_pass * self.work.passes as f64 + once
    }

    /// The sum over an axis whose ranks each have the same one of so many shards.
    fn between_replicas(&self, axis: Axis, shards: f64) -> (Route, f64) {
        let settings = self.accelerator.settings();
        let trained = Parts::trained(self.model, self.layout.mesh);
        let whole = if settings.compression == Compression::PowerSgd {
            let compressed = |numel: u64| {
                let numel = (numel as f64 / shards) as usize;
                compressed_elements(numel, self.model.hidden_size as usize, settings.powersgd_rank).unwrap_or(numel)
                    as f64
            };
            let matrices = self.model.blocks.max(1) * MATRICES_PER_BLOCK * if self.model.is_adapter { 2 } else { 1 };
            4.0 * (compressed(trained.blocks / matrices) * matrices as f64 + compressed(trained.tables))
        } else if let Some(interval) = settings.local_sgd {
            4.0 * trained.total() as f64 / interval as f64
        } else {
            trained.total() as f64 / shards * self.gradient_size()
        };
        (Route::Ring(axis), self.all_reduce(axis, whole))
    }

    fn for_tensor_parallelism(&self) -> (Route, f64) {
        let in_blocks = 2.0 * self.runs_of_blocks() * self.compute_size();
        let for_embeddings = if self.stage == 0 { self.param_size() } else { 0.0 };
        let for_head = if self.model.vocab_size > 0 { 4.0 } else { 0.0 };
        let whole = self.hidden_elements() * (in_blocks + for_embeddings + for_head);
        (Route::Ring(Axis::Tensor), self.all_reduce(Axis::Tensor, whole))
    }

    fn for_context_parallelism(&self) -> (Route, f64) {
        let model = self.model;
        // Queries and outputs, and keys and values, of which each rank needs at least a head.
        let head_dim = model.query_size as f64 / model.num_heads.max(1) as f64;
        let keys_and_values = model.kv_cache_per_token as f64 / self.size(Axis::Tensor);
        let per_token = 2.0 * model.query_size as f64 / self.size(Axis::Tensor)
            + keys_and_values.max(2.0 * head_dim * self.size(Axis::Context));
        let own = self.work.tokens as f64 / self.size(Axis::Context) * per_token * self.compute_size();
        (Route::AllToAll(Axis::Context), self.all_gather(Axis::Context, own * self.runs_of_blocks()))
    }

    fn for_pipeline(&self) -> Vec<(Route, f64)> {
        let last = self.layout.mesh.size(Axis::Pipeline) - 1;
        let neighbours = [self.stage.checked_sub(1), (self.stage < last).then_some(self.stage + 1)];
        let stream = self.hidden_elements() * self.param_size();
        let mut flows: Vec<_> = neighbours.into_iter().flatten().map(|stage| (Route::ToStage(stage), stream)).collect();
        if last > 0 && self.model.is_tied && [0, last].contains(&self.stage) {
            let shards = if self.layout.sharding.shards_optimizer() { self.size(Axis::Shard) } else { 1.0 };
            let table = Parts::trained(self.model, self.layout.mesh).tables as f64 / shards;
            flows.push((Route::ToStage(last - self.stage), table * self.param_size()));
        }
        flows
    }
}
