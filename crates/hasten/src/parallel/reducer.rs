//! Where gradients are reduced: summed over the ranks that have the same weights, in buckets that leave while backward goes on.
//!
//! Without sharding a bucket is all-reduced, as in DDP (Li et al., 2020, "PyTorch Distributed"). With sharding it is
//! reduce-scattered, as in ZeRO (Rajbhandari et al., 2020), and each rank gets the sums for its own shards. Hybrid sharding
//! and PowerSGD leave the sum between replicas to the end of the step.
//!
//! A reduction sends every bucket once, in a fixed order, with zeros for a gradient that a rank lacks. So the ranks make
//! the same collectives whatever parameters each has used. A bucket leaves when backward is through with all its units.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};

use hasten_plan::{Segment, shard_range};
use hasten_torch::operator;

use super::gradient_buckets::{GradientSpec, plan_gradient_buckets};
use super::powersgd::{FlatGradient, PowerSgd};
use super::replica_sum::{Narrowing, all_reduce_in_place};
use crate::distributed::Work;
use crate::distributed::shards::{BUCKETS_IN_FLIGHT, bucket_columns, filled_columns, segment_views};
use crate::model::unit::UnitId;
use crate::parallel_config::ParallelConfig;
use crate::{Compression, Group, Parameter, Parameters, Result, Tensor, Unit};

pub(crate) struct Reducer {
    parallel: ParallelConfig,
    /// The ranks that each bucket is summed over.
    group: Group,
    /// The ranks whose sums are then added up at the end of the step.
    replicas: Group,
    powersgd: Option<PowerSgd>,
    /// The factor on this step's gradients, which PowerSGD must not carry into the next.
    pub(crate) loss_scale: Cell<f64>,
    /// How many ranks each sum is scattered over. It is 1 for an all-reduce.
    shards: usize,
    /// This stage's trained parameters, in the model's order.
    params: Vec<ReducedParam>,
    buckets: Vec<Vec<Segment>>,
    state: RefCell<State>,
}

struct ReducedParam {
    parameter: Parameter,
    /// `None` for the root unit, whose parameters any unit may use until the end of backward.
    unit: Option<UnitId>,
    /// The elements that go into buckets. A table with sharded rows has none, since its gradient is already a sum.
    numel: usize,
}

/// For each unit, how many of its runs backward has still to go through.
pub(crate) type ExpectedBackwards = HashMap<UnitId, usize>;

impl ReducedParam {
    /// The part of the gradient that a rank keeps, if the buckets are scattered over `shards`.
    fn flat_gradient(&self, rank: usize, shards: usize) -> FlatGradient<'_> {
        let kept = self.parameter.sharded_elements().unwrap_or_else(|| shard_range(self.numel, rank, shards));
        let columns = if let [_, .., columns] = self.parameter.local_shape()[..] { Some(columns) } else { None };
        FlatGradient { name: self.parameter.name(), numel: kept.len(), columns }
    }

    fn gradient_spec(&self) -> GradientSpec<UnitId> {
        GradientSpec { numel: self.numel, dtype: self.parameter.dtype(), unit: self.unit }
    }
}

/// What a step has reduced so far.
#[derive(Default)]
struct State {
    expected_backwards: ExpectedBackwards,
    reduction: Option<Reduction>,
    reductions_done: usize,
    in_flight: VecDeque<SentBucket>,
    /// For each of `params`, the flat sum of this rank's shard.
    sums: Vec<Option<Tensor>>,
    /// After a reduction, the form in which those are to travel to the other replicas.
    owed_to_replicas: Option<Narrowing>,
    /// With several replicas, what has been summed over them too.
    totals: Vec<Tensor>,
    /// For each of `params`, whether this rank had a gradient for it.
    is_used: Vec<bool>,
}

/// The reduction under way.
struct Reduction {
    next_bucket: usize,
    narrowing: Narrowing,
    /// Whether its backward pass counts for nothing, so that the parameters it reaches are not marked as used.
    is_dummy: bool,
    /// The flat gradient that is being sent. A large one spans several buckets.
    current_grad: Option<Tensor>,
}

struct SentBucket {
    index: usize,
    narrowing: Narrowing,
    work: Work,
}

impl Reducer {
    pub(crate) fn new(parallel: &ParallelConfig, parameters: &Parameters) -> Result<Self> {
        let mut params = Vec::new();
        for unit in parameters.units() {
            let unit_id = if unit.is_root() { None } else { Some(unit.id()) };
            for parameter in unit.parameters() {
                if parameter.is_trainable() && parameter.is_on_this_stage() {
                    let numel = if parameter.has_sharded_rows() { 0 } else { parameter.tensor().numel() };
                    params.push(ReducedParam { parameter, unit: unit_id, numel });
                }
            }
        }

        let mesh = &parallel.mesh;
        let uses_powersgd = parallel.compression == Compression::PowerSgd;
        let (group, replicas) = if parallel.sharding.shards_optimizer() {
            (mesh.shard.clone(), mesh.replicate.clone())
        } else if uses_powersgd {
            (Group::default(), mesh.reduce.clone())
        } else {
            (mesh.reduce.clone(), Group::default())
        };
        let shards = if parallel.sharding.shards_optimizer() { group.size() } else { 1 };
        let gradients: Vec<_> = params.iter().map(ReducedParam::gradient_spec).collect();
        let buckets = plan_gradient_buckets(&gradients, shards, group.has_vendor_backend());
        let mut powersgd = None;
        if uses_powersgd {
            let kept: Vec<_> = params.iter().map(|param| param.flat_gradient(group.rank(), shards)).collect();
            powersgd = Some(PowerSgd::new(&kept, parallel.powersgd_rank, parallel.optimizer_device())?);
        }
        let parallel = parallel.clone();
        let reducer = Self {
            parallel,
            group,
            replicas,
            powersgd,
            loss_scale: Cell::new(1.0),
            shards,
            params,
            buckets,
            state: RefCell::default(),
        };
        reducer.reset();
        Ok(reducer)
    }

    /// What lasts from one step to the next, by name. Each rank has its own.
    pub(crate) fn lasting_state(&self) -> Vec<(String, Tensor)> {
        self.powersgd.as_ref().map(PowerSgd::state).unwrap_or_default()
    }

    /// After a step whose gradients were not applied, lets none of them reach a later one.
    pub(crate) fn clear_lasting_gradients(&self) -> Result<()> {
        self.powersgd.as_ref().map_or(Ok(()), PowerSgd::clear_errors)
    }

    /// Drops all that the step has summed.
    pub(crate) fn reset(&self) {
        let count = self.params.len();
        self.state.replace(State { sums: vec![None; count], is_used: vec![false; count], ..State::default() });
    }

    /// Whether a backward pass is to reduce its gradients: each one if they are sharded, and else only the step's last.
    pub(crate) fn reduces_in_backward(&self, is_last_of_step: bool) -> bool {
        self.parallel.sharding.shards_gradients() || (is_last_of_step && self.owes_reduction())
    }

    /// Whether the step's one reduction of accumulated gradients has yet to be made.
    pub(super) fn owes_reduction(&self) -> bool {
        !self.parallel.sharding.shards_gradients() && self.state.borrow().reductions_done == 0
    }

    /// Notes that a unit has run forward, so that its buckets must wait for its backward.
    pub(crate) fn expect_backward(&self, unit: &Unit) {
        *self.state.borrow_mut().expected_backwards.entry(unit.id()).or_default() += 1;
    }

    pub(super) fn replace_expected_backwards(&self, expected: ExpectedBackwards) -> ExpectedBackwards {
        std::mem::replace(&mut self.state.borrow_mut().expected_backwards, expected)
    }

    /// Notes that backward is through with one run of a unit, and sends the buckets that are then ready.
    pub(crate) fn finish_backward(&self, unit: &Unit) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        if let Some(expected) = state.expected_backwards.get_mut(&unit.id()) {
            *expected = expected.saturating_sub(1);
        }
        while let Some(index) = self.next_bucket(state)
            && self.is_ready(state, index)
        {
            self.send_bucket(state, index)?;
        }
        Ok(())
    }

    /// Begins a reduction, whose buckets leave as backward goes. This rank's gradients are of a sum of `count` terms.
    pub(crate) fn begin_reduction(&self, count: usize, is_dummy: bool) -> Result<()> {
        // The gradient of a sum would overflow in fp16, where that of the mean does not.
        let mut fp16_prescale = 1.0;
        if self.parallel.compression == Compression::Fp16 {
            let counts = self.parallel.mesh.data.all_gather_object("the count of tokens", &count)?;
            fp16_prescale = (counts.iter().sum::<usize>().max(1) as f64).recip();
        }
        // Gradients that are there before a dummy pass came from a real one.
        if is_dummy {
            for index in self.unsent_grads()? {
                self.state.borrow_mut().is_used[index] = true;
            }
        }
        let narrowing = Narrowing { compression: self.parallel.compression, fp16_prescale };
        self.state.borrow_mut().reduction = Some(Reduction { next_bucket: 0, narrowing, is_dummy, current_grad: None });
        Ok(())
    }

    /// Sends the buckets that have not yet left. It waits for none of them.
    pub(crate) fn end_reduction(&self) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        while let Some(index) = self.next_bucket(state) {
            self.send_bucket(state, index)?;
        }
        if let Some(reduction) = state.reduction.take() {
            self.take_sharded_tables(state, reduction.is_dummy)?;
            state.owed_to_replicas = Some(reduction.narrowing);
        }
        state.reductions_done += 1;
        Ok(())
    }

    /// Moves the gradients of the tables with sharded rows to the sums.
    fn take_sharded_tables(&self, state: &mut State, is_dummy: bool) -> Result<()> {
        for (index, param) in self.params.iter().enumerate().filter(|(_, param)| param.parameter.has_sharded_rows()) {
            let rows = param.parameter.tensor();
            let grad = rows.grad()?;
            rows.clear_grad()?;
            state.is_used[index] |= grad.is_some() && !is_dummy;
            let grad = match grad {
                Some(grad) => grad,
                None => rows.detach()?.zeros_like()?,
            };
            let grad = grad.flatten(0, -1)?.to(self.parallel.optimizer_device(), grad.dtype())?;
            match &state.sums[index] {
                Some(sum) => sum.add_(&grad)?,
                None => state.sums[index] = Some(grad),
            }
        }
        Ok(())
    }

    /// A whole reduction of the gradients as they are, with no backward pass beside it.
    pub(super) fn reduce_now(&self, count: usize) -> Result<()> {
        self.begin_reduction(count, false)?;
        self.end_reduction()
    }

    /// The trained parameters, by index, that hold a gradient which no bucket has taken.
    ///
    /// After a reduction, those got more gradient once their bucket had left, as one that two units share may.
    pub(crate) fn unsent_grads(&self) -> Result<Vec<usize>> {
        let mut indices = Vec::new();
        for (index, param) in self.params.iter().enumerate() {
            // An empty parameter is in no bucket, so its gradient never leaves.
            if param.numel > 0 && param.parameter.tensor().grad()?.is_some() {
                indices.push(index);
            }
        }
        Ok(indices)
    }

    /// The trained parameters, by index, that this rank has sent no gradient for.
    pub(super) fn unused_parameters(&self) -> Vec<usize> {
        let state = self.state.borrow();
        (0..self.params.len()).filter(|index| !state.is_used[*index]).collect()
    }

    /// Waits for every bucket. For each trained parameter, gives the flat sum of the part that this rank updates.
    pub(crate) fn wait_for_sums(&self) -> Result<Vec<Tensor>> {
        let state = &mut *self.state.borrow_mut();
        self.receive_until(state, 0)?;
        let mut sums = Vec::new();
        for (param, sum) in self.params.iter().zip(&state.sums) {
            sums.push(match sum {
                Some(sum) => sum.clone(),
                None => Tensor::empty(&[0], param.parameter.dtype(), self.parallel.optimizer_device())?,
            });
        }
        if self.replicas.size() == 1 {
            return Ok(sums);
        }
        if let Some(narrowing) = state.owed_to_replicas.take() {
            match &self.powersgd {
                Some(powersgd) => powersgd.all_reduce_in_place(&self.replicas, &sums, self.loss_scale.get())?,
                None => all_reduce_in_place(&self.replicas, &sums, narrowing, "the replicas' gradients")?,
            }
            // A gradient that came late makes a second reduction, of only what is new.
            for (sum, earlier) in sums.iter().zip(&state.totals) {
                sum.add_(earlier)?;
            }
            state.totals = sums;
            state.sums.fill(None);
        }
        Ok(state.totals.clone())
    }

    fn next_bucket(&self, state: &State) -> Option<usize> {
        let index = state.reduction.as_ref()?.next_bucket;
        if index < self.buckets.len() { Some(index) } else { None }
    }

    fn is_ready(&self, state: &State, bucket_index: usize) -> bool {
        self.buckets[bucket_index].iter().all(|segment| match self.params[segment.tensor].unit {
            Some(unit) => state.expected_backwards.get(&unit).is_none_or(|expected| *expected == 0),
            None => false,
        })
    }

    /// Starts one bucket's all_reduce or reduce_scatter.
    fn send_bucket(&self, state: &mut State, index: usize) -> Result<()> {
        // An all-reduced bucket becomes the sums themselves. Any other is a temporary, of which few should exist at once.
        let becomes_sums = self.shards == 1
            && !state.reduction.as_ref().is_some_and(|reduction| reduction.narrowing.changes_type())
            && self.parallel.device == self.parallel.optimizer_device();
        if !becomes_sums {
            self.receive_until(state, BUCKETS_IN_FLIGHT - 1)?;
        }
        let Some(reduction) = &mut state.reduction else { return Ok(()) };

        let bucket = &self.buckets[index];
        let buffer = reduction.narrowing.apply(self.fill_bucket(bucket, reduction, &mut state.is_used)?)?;
        let of = format!("the gradients from {}", self.params[bucket[0].tensor].parameter.name());
        let work = if self.shards == 1 {
            self.group.all_reduce_async(&buffer, of)?
        } else {
            self.group.reduce_scatter_async(&buffer, of)?
        };
        reduction.next_bucket += 1;
        state.in_flight.push_back(SentBucket { index, narrowing: reduction.narrowing, work });
        Ok(())
    }

    /// Moves gradients from their parameters into a buffer of `[shards, columns]`.
    fn fill_bucket(&self, bucket: &[Segment], reduction: &mut Reduction, is_used: &mut [bool]) -> Result<Tensor> {
        let first = &self.params[bucket[0].tensor];
        let shape = [self.shards, bucket_columns(bucket)];
        let dtype = first.parameter.dtype();
        let device = self.parallel.device;

        // A gradient that is exactly the bucket needs no copy.
        if bucket.len() == 1 && first.numel == shape[0] * shape[1] {
            return match self.grad_for(&bucket[0], reduction, is_used)? {
                Some(grad) => grad.to_dtype(dtype)?.reshape(&shape),
                None => Tensor::full(&shape, 0.0, dtype, device),
            };
        }

        // Unsharded gradients lie end to end, so one call joins them.
        if self.shards == 1 {
            let mut grads = Vec::new();
            for segment in bucket {
                grads.push(match self.grad_for(segment, reduction, is_used)? {
                    Some(grad) => grad,
                    None => Tensor::full(&[self.params[segment.tensor].numel], 0.0, dtype, device)?,
                });
            }
            return Tensor::cat(&grads, 0)?.to(device, dtype)?.reshape(&shape);
        }

        let buffer = Tensor::empty(&shape, dtype, device)?;
        for segment in bucket {
            let grad = self.grad_for(segment, reduction, is_used)?;
            self.copy_segment(grad.as_ref(), &buffer, segment)?;
        }
        Ok(buffer)
    }

    /// The flat gradient that a segment is cut from. At its first segment, it is taken off its parameter.
    fn grad_for(&self, segment: &Segment, reduction: &mut Reduction, is_used: &mut [bool]) -> Result<Option<Tensor>> {
        if segment.columns.start == 0 {
            let tensor = self.params[segment.tensor].parameter.tensor();
            reduction.current_grad = None;
            if let Some(grad) = tensor.grad()? {
                reduction.current_grad = Some(grad.contiguous()?.flatten(0, -1)?);
                is_used[segment.tensor] |= !reduction.is_dummy;
            }
            tensor.clear_grad()?;
        }
        Ok(reduction.current_grad.clone())
    }

    /// Writes a segment of each rank's shard of `grad` to that rank's row, and zeros where there is nothing to write.
    fn copy_segment(&self, grad: Option<&Tensor>, buffer: &Tensor, segment: &Segment) -> Result<()> {
        let has_padding = !self.params[segment.tensor].numel.is_multiple_of(self.shards);
        if grad.is_none() || has_padding {
            operator!("aten::zero_", buffer.narrow(1, segment.offset, segment.columns.len())?)?;
        }
        if let Some(grad) = grad {
            for views in segment_views(grad, buffer, segment)? {
                views.in_bucket.copy_(&views.in_tensor)?;
            }
        }
        Ok(())
    }

    /// Waits for the oldest buckets until at most `most_in_flight` are left, and adds what they bring to the sums.
    fn receive_until(&self, state: &mut State, most_in_flight: usize) -> Result<()> {
        while state.in_flight.len() > most_in_flight
            && let Some(sent) = state.in_flight.pop_front()
        {
            let bucket = &self.buckets[sent.index];
            let dtype = self.params[bucket[0].tensor].parameter.dtype();
            let row = sent.work.wait()?.flatten(0, -1)?.to(self.parallel.optimizer_device(), dtype)?;
            sent.narrowing.undo_(&row)?;
            for segment in bucket {
                self.add_segment(&mut state.sums[segment.tensor], &row, segment)?;
            }
        }
        Ok(())
    }

    fn add_segment(&self, sum: &mut Option<Tensor>, row: &Tensor, segment: &Segment) -> Result<()> {
        let own_shard = if self.shards == 1 { 0 } else { self.group.rank() };
        let shard_length = shard_range(self.params[segment.tensor].numel, own_shard, self.shards).len();
        let columns = filled_columns(&segment.columns, shard_length);
        if columns == 0 {
            return Ok(());
        }
        let received = row.narrow(0, segment.offset, columns)?;
        let sum = match sum {
            Some(sum) => sum,
            None if columns == shard_length => {
                *sum = Some(received);
                return Ok(());
            }
            None => sum.insert(Tensor::full(&[shard_length], 0.0, row.dtype(), row.device())?),
        };
        sum.narrow(0, segment.columns.start, columns)?.add_(&received)
    }
}
