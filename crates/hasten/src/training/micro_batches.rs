//! Gradient accumulation: cutting a batch into micro-batches, and keeping the books as each one runs.

use std::ops::Range;
use std::time::Instant;

use hasten_plan::derive_seed;
use hasten_torch::with_grad;

use super::run::StepState;
use super::stats::Counts;
use crate::accelerator::RngStream;
use crate::model::dropout_mask::{MaskSource, MicroBatch};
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

pub(super) struct MicroBatchPlan {
    /// Each micro-batch's place in this rank's batch.
    pub(super) micro_batches: Vec<(Range<usize>, PassKind)>,
    /// How many more micro-batches another rank has, whose collectives this rank must also make.
    pub(super) dummies: usize,
}

impl<D: Dataset> Run<D> {
    pub(super) fn plan_micro_batches(&self, batch: &[D::Example]) -> Result<MicroBatchPlan> {
        let ranges = self.loader.micro_batches(batch);
        self.check_accumulation(ranges.len() > 1)?;
        let mut passes = ranges.len();
        if self.parallel().runs_in_lockstep() {
            let by_rank = self.parallel().mesh.dp.all_gather_object("the start of a step", &passes)?;
            passes = by_rank.into_iter().fold(passes, usize::max);
        }
        let dummies = passes - ranges.len();
        let mut micro_batches = Vec::new();
        for (index, range) in ranges.into_iter().enumerate() {
            micro_batches.push((range, if index + 1 == passes { PassKind::Last } else { PassKind::Accumulate }));
        }
        Ok(MicroBatchPlan { micro_batches, dummies })
    }

    /// Makes the collectives of a micro-batch that only other ranks have.
    pub(super) fn dummy_micro_batch(
        &mut self,
        batch: &[D::Example],
        loss: &mut impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<()> {
        // With whole weights the only collectives are the reduction's, and no model need run.
        if !self.parallel().sharding.shards_parameters() {
            let Some(reducer) = &self.reducer else { return Ok(()) };
            let is_dummy = true;
            reducer.begin_reduction(0, is_dummy)?;
            return reducer.end_reduction();
        }
        let shortest = batch.chunks(1).min_by_key(|one| self.loader.tokens(one));
        let examples = match shortest {
            Some(shortest) => shortest,
            None => &[self.loader.dataset.example(0)?],
        };
        self.forward_backward(PassKind::Dummy, Some(examples.len()), |pass| loss(pass, examples))
    }

    /// The backward pass of a loss without terms. It adds nothing, and runs only if other ranks need its all-gathers.
    pub(super) fn dummy_backward(&self, loss: &Loss) -> Result<()> {
        if self.parallel().runs_in_lockstep() && self.parallel().sharding.shards_parameters() {
            with_grad(true, || loss.sum.scale(0.0))?.backward()?;
        }
        Ok(())
    }

    /// Takes the state of the step under way, or begins a step.
    pub(super) fn resume_or_begin_step(&mut self) -> Result<StepState> {
        if let Some(state) = self.state.take() {
            return Ok(state);
        }
        let replica = self.parallel().mesh.dp.rank() as u64;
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
        if self.state.is_none() && self.parallel().mesh.dp.size() == 1 {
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
        let dp = &self.parallel().mesh.dp;
        let micro_batch = MicroBatch {
            batch_positions: self.batch_positions.clone(),
            replica: dp.rank(),
            replicas: dp.size(),
            first,
            examples,
        };
        self.pass.with_masks(MaskSource::new(self.step_seed(), micro_batch))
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
