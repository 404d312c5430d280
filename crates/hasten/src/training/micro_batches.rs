//! Gradient accumulation: cutting a batch into micro-batches, and keeping the books as each one runs.

use std::ops::Range;
use std::time::Instant;

use hasten_plan::{Turn, derive_seed, one_forward_one_backward};
use hasten_torch::with_grad;

use super::run::StepState;
use super::stats::Counts;
use crate::accelerator::RngStream;
use crate::model::dropout_mask::{MaskSource, MicroBatch};
use crate::parallel::reducer::ExpectedBackwards;
use crate::{DType, Dataset, Loss, Metric, Pass, Result, Run, refuse};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PassKind {
    /// More follow in this step, as under DDP's `no_sync`.
    Accumulate,
    /// The step's last, so gradients may leave as they are made.
    Last,
    /// It counts for nothing, and runs only because the other ranks need this rank's shards.
    Dummy,
}

/// A micro-batch between its forward pass and its backward pass.
pub(super) struct InFlight {
    pub(super) pass: Pass,
    pub(super) kind: PassKind,
    pub(super) loss: Loss,
    pub(super) expected_backwards: ExpectedBackwards,
}

impl<D: Dataset> Run<D> {
    /// Each micro-batch's place in this rank's batch. Dummies follow, with no examples, if another rank has more.
    pub(super) fn plan_micro_batches(&self, batch: &[D::Example]) -> Result<Vec<(Range<usize>, PassKind)>> {
        let ranges = self.loader.micro_batches(batch);
        self.check_accumulation(ranges.len() > 1)?;
        let mut passes = ranges.len();
        if self.parallel().runs_in_lockstep() {
            let by_rank = self.parallel().mesh.data.all_gather_object("the start of a step", &passes)?;
            passes = by_rank.into_iter().fold(passes, usize::max);
        }
        let mut micro_batches = Vec::new();
        for (index, range) in ranges.into_iter().enumerate() {
            micro_batches.push((range, if index + 1 == passes { PassKind::Last } else { PassKind::Accumulate }));
        }
        micro_batches.resize(passes, (0..0, PassKind::Dummy));
        Ok(micro_batches)
    }

    /// The order of this stage's passes.
    pub(super) fn turns(&self, micro_batches: usize) -> Vec<Turn> {
        let mesh = &self.parallel().mesh;
        one_forward_one_backward(mesh.stage(), mesh.stages(), micro_batches)
    }

    /// The forward pass of a micro-batch that only other ranks have. With whole weights they need none of this rank.
    pub(super) fn dummy_forward(
        &mut self,
        batch: &[D::Example],
        loss: &mut impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<Option<InFlight>> {
        if !self.parallel().sharding.shards_parameters() {
            return Ok(None);
        }
        let shortest = batch.chunks(1).min_by_key(|one| self.loader.tokens(one));
        let examples = match shortest {
            Some(shortest) => shortest,
            None => &[self.loader.dataset.example(0)?],
        };
        self.forward_pass(PassKind::Dummy, Some(examples.len()), |pass| loss(pass, examples)).map(Some)
    }

    /// All that the other ranks need of a dummy that had no forward pass.
    pub(super) fn dummy_reduction(&self) -> Result<()> {
        let Some(reducer) = &self.reducer else { return Ok(()) };
        let is_dummy = true;
        reducer.begin_reduction(0, is_dummy)?;
        reducer.end_reduction()
    }

    /// Whether a loss without terms goes through backward all the same, because other ranks need its all-gathers.
    pub(super) fn runs_empty_backwards(&self) -> bool {
        self.parallel().runs_in_lockstep() && self.parallel().sharding.shards_parameters()
    }

    /// A model that kept all the tokens on each rank would have its gradient counted once for each.
    pub(super) fn check_tokens_were_shared(&self, pass: &Pass) -> Result<()> {
        if self.parallel().mesh.context.size() > 1 && !pass.has_shared_tokens.get() {
            refuse!(
                "context parallelism is for the decoders of hasten-models, and this model does not divide its tokens"
            );
        }
        Ok(())
    }

    /// Takes the state of the step under way, or begins a step.
    pub(super) fn resume_or_begin_step(&mut self) -> Result<StepState> {
        if let Some(state) = self.state.take() {
            return Ok(state);
        }
        let replica = self.parallel().mesh.data.rank() as u64;
        let seed = if replica == 0 { self.step_seed() } else { derive_seed(self.step_seed(), replica) };
        self.pass.generator().seed(seed)?;
        Ok(StepState {
            started: Instant::now(),
            loss_sum: None,
            metrics: Vec::new(),
            counts: Counts::default(),
            next_example: 0,
            consumed_grad_norms: Vec::new(),
        })
    }

    /// Takes the state of the step that is to be reduced. Among several replicas, this one may have had no examples.
    pub(super) fn end_accumulation(&mut self) -> Result<StepState> {
        if self.state.is_none() && self.parallel().mesh.data.size() == 1 {
            refuse!("there is nothing to update with: the batch was empty, or `backward` was not called");
        }
        self.resume_or_begin_step()
    }

    /// Records what only [`Self::step`] knows of this rank's batch.
    pub(super) fn count_batch(&mut self, batch: &[D::Example], retries: usize) {
        if let Some(state) = &mut self.state {
            state.counts.examples = batch.len();
            state.counts.tokens = self.loader.tokens(batch);
            state.counts.retries = retries;
        }
    }

    /// The pass for a micro-batch that starts at example `first` of this rank's batch.
    pub(super) fn micro_batch_pass(&self, first: usize, examples: Option<usize>) -> Pass {
        let dp = &self.parallel().mesh.data;
        let micro_batch = MicroBatch {
            batch_positions: self.batch_positions.clone(),
            replica: dp.rank(),
            replicas: dp.size(),
            first,
            examples,
        };
        self.pass.for_micro_batch(MaskSource::new(self.step_seed(), micro_batch))
    }

    /// A step's draws depend on its number, and not on what earlier steps or attempts drew.
    fn step_seed(&self) -> u64 {
        derive_seed(self.accelerator.seed(RngStream::Dropout), self.progress.steps_done as u64)
    }
}

impl StepState {
    /// Counts a micro-batch that has run forward. Gives its loss in 32 bits, with no terms if it is a dummy.
    pub(super) fn count_micro_batch(&mut self, kind: PassKind, pass: &Pass, loss: &Loss) -> Result<Loss> {
        self.next_example += pass.masks.examples();
        let sum = with_grad(true, || loss.sum.to_dtype(DType::F32))?;
        if kind == PassKind::Dummy {
            return Ok(Loss::new(sum, 0));
        }
        self.counts.terms += loss.count;
        self.counts.micro_batches += 1;
        for metric in &loss.metrics {
            self.metrics.push(Metric { sum: metric.sum.detach()?.reshape(&[])?, ..*metric });
        }
        Ok(Loss::new(sum, loss.count))
    }

    pub(super) fn add_loss(&mut self, loss: &Loss) -> Result<()> {
        if loss.count == 0 {
            return Ok(());
        }
        let sum = loss.sum.detach()?.reshape(&[])?;
        self.loss_sum = Some(match &self.loss_sum {
            Some(earlier) => earlier.add(&sum)?,
            None => sum,
        });
        Ok(())
    }
}
