//! The first half of a step: a batch's forward and backward passes.

use std::time::Instant;

use hasten_plan::derive_seed;
use hasten_torch::{note, with_grad};

use super::conclusion::Sums;
use super::loader::Budget;
use super::run::{Pending, Tally};
use crate::accelerator::Stream;
use crate::ops::dropout_mask::{MaskSource, MicroBatch};
use crate::precision::loss_scale::with_current;
use crate::{DType, Dataset, Error, Loss, Pass, Result, Run, Sharding, Step, refuse};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Early,
    /// No other follows in this step, so gradients may leave as they are made.
    Last,
    /// It counts for nothing, and is run only because the other processes need this one's shards.
    Filler,
}

impl<D: Dataset> Run<D> {
    /// Trains on one batch: calls `loss` on each micro-batch, adds up the gradients, and updates the weights.
    ///
    /// If memory runs out, micro-batches are halved for the rest of the run and the step begins again, so `loss` may
    /// see an example twice. With full sharding it may also see one that does not count. If `loss` fails or is not
    /// finite, the weights stay as they were and no gradient is kept.
    pub fn step(
        &mut self,
        batch: &[D::Example],
        mut loss: impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<Step> {
        // Gradients from an earlier call of `backward` could not be made again.
        let may_retry = self.pending.is_none() && self.in_backward.is_none() && self.layout().mesh.tensor.size() == 1;
        let (started, mut retries) = (Instant::now(), 0);
        let collectives = self.accelerator.group().collectives_started();
        let sums = loop {
            let (examples, error) = match self.attempt(batch, &mut loss, retries) {
                Ok(sums) => break sums,
                Err(failure) => failure,
            };
            let has_peers_waiting = self.accelerator.group().collectives_started() != collectives;
            if !matches!(error, Error::OutOfMemory { .. }) || !may_retry || has_peers_waiting || examples.len() < 2 {
                return Err(self.with_remedy(error, examples.len()));
            }
            self.loader.halve(examples);
            self.recover_memory()?;
            retries += 1;
            note(format_args!(
                "Out of memory in step {} with {} examples at once. Halving the micro-batches and retrying the step.",
                self.progress.steps_done + 1,
                examples.len()
            ));
        };
        let step = self.finish_step(sums)?;
        Ok(Step { seconds: step.seconds.max(started.elapsed().as_secs_f64()), ..step })
    }

    /// All of a step that changes no weight. It includes the wait, where some devices first say that memory ran out.
    fn attempt<'a>(
        &mut self,
        batch: &'a [D::Example],
        loss: &mut impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
        retries: usize,
    ) -> Result<Sums, (&'a [D::Example], Error)> {
        self.run_passes(batch, loss)?;
        if let Some(Pending { tally, .. }) = &mut self.pending {
            *tally = Tally { examples: batch.len(), tokens: self.loader.tokens(batch), retries, ..*tally };
        }
        self.sum_step().map_err(|error| {
            let parts = self.loader.micro_batches(batch).into_iter().map(|part| &batch[part]);
            let largest = parts.max_by_key(|part| (self.loader.tokens(part), part.len()));
            (largest.unwrap_or_default(), error)
        })
    }

    /// After memory ran out: takes any such error that the device has yet to report, and gives its cache back.
    fn recover_memory(&self) -> Result<()> {
        match self.pass.device().synchronize() {
            Ok(()) | Err(Error::OutOfMemory { .. }) => self.pass.device().empty_cache(),
            Err(error) => Err(error),
        }
    }

    /// A failure comes with the examples that it happened on.
    fn run_passes<'a>(
        &mut self,
        batch: &'a [D::Example],
        loss: &mut impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<(), (&'a [D::Example], Error)> {
        let (parts, on_none) = (self.loader.micro_batches(batch), |error| (&batch[..0], error));
        if parts.len() > 1 && self.in_backward.is_some() {
            return Err(on_none(accumulation_refusal()));
        }
        let mut passes = parts.len();
        if self.layout().is_in_lockstep() {
            let all = self.layout().mesh.data.exchange("the start of a step", &passes).map_err(on_none)?;
            passes = all.into_iter().fold(passes, usize::max);
        }
        for (number, part) in parts.iter().enumerate() {
            let (examples, turn) = (&batch[part.clone()], if number + 1 == passes { Turn::Last } else { Turn::Early });
            self.take_turn(turn, Some(examples.len()), |pass| loss(pass, examples))
                .map_err(|error| (examples, error))?;
        }
        (parts.len()..passes).try_for_each(|_| self.fill_in(batch, loss)).map_err(on_none)
    }

    /// Makes the collectives of a micro-batch that only other processes have.
    fn fill_in(
        &mut self,
        batch: &[D::Example],
        loss: &mut impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<()> {
        if self.layout().sharding != Sharding::Full {
            return self.boundary.reducer.iter().try_for_each(|reducer| reducer.round(0, true, || Ok(())));
        }
        let any;
        let examples = if let Some(shortest) = batch.chunks(1).min_by_key(|one| self.loader.tokens(one)) {
            shortest
        } else {
            any = [self.loader.dataset.example(0)?];
            &any
        };
        self.take_turn(Turn::Filler, Some(examples.len()), |pass| loss(pass, examples))
    }

    /// Runs a micro-batch forward and backward as a step would, and changes nothing.
    ///
    /// Given the largest, it shows at the start of a run whether memory will run out later. It waits for no other process.
    pub fn rehearse(
        &mut self,
        examples: &[D::Example],
        mut loss: impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<()> {
        if self.pending.is_some() {
            refuse!("a rehearsal cannot begin in the middle of a step");
        }
        let outcome = match &self.in_backward {
            Some(in_backward) => {
                let pass = self.micro_batch_pass(0, Some(examples.len()));
                in_backward.sweep(None, || self.forward(|| loss(&pass, examples))?.sum.backward()).map(drop)
            }
            // The second pass runs beside the gradients, as a step's later micro-batches do.
            None => self.accelerator.group().clone().muted(|| {
                [Turn::Early, Turn::Last]
                    .into_iter()
                    .try_for_each(|turn| self.take_turn(turn, Some(examples.len()), |pass| loss(pass, examples)))
            }),
        };
        // Some devices say that memory ran out only when they are waited for.
        let outcome = outcome.and_then(|()| self.pass.device().synchronize());
        self.discard_gradients()?;
        outcome.map_err(|error| self.with_remedy(error, examples.len()))
    }

    /// [Rehearses](Self::rehearse) the first micro-batch of a share, and halves micro-batches until that fits on every
    /// process. Among several a step can seldom be retried, so give this the largest share that there could be.
    pub fn fit_micro_batches(
        &mut self,
        share: &[D::Example],
        mut loss: impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<()> {
        let before = self.loader.budget;
        let outcome = loop {
            let examples = &share[self.loader.micro_batches(share).first().cloned().unwrap_or_default()];
            match self.rehearse(examples, &mut loss) {
                Err(Error::OutOfMemory { .. }) if examples.len() > 1 => self.loader.halve(examples),
                outcome => break outcome,
            }
            self.recover_memory()?;
        };
        let world = self.accelerator.group();
        world.agree("the rehearsal", outcome)?;
        self.loader.budget =
            world.exchange("the rehearsal", &self.loader.budget)?.into_iter().fold(before, Budget::min);
        if self.loader.budget != before && world.is_main() {
            note(format_args!("Out of memory in the rehearsal. Micro-batches are now at most {}.", self.loader.budget));
        }
        Ok(())
    }

    fn with_remedy(&self, mut error: Error, examples: usize) -> Error {
        if let Error::OutOfMemory { message, .. } = &mut error {
            let remedy = match examples {
                1 => "\nOne example alone does not fit. Shorter examples, activation checkpointing, a 16-bit precision or fewer trained parameters would help.".to_owned(),
                _ if self.in_backward.is_some() => "\nThe optimizer in backward cannot split a batch. A smaller batch would help.".to_owned(),
                2.. if self.accelerator.group().size() > 1 => format!(
                    "\nA step that other processes have begun cannot be retried. {examples} examples at once did not \
                     fit: set the micro-batch size to {}.",
                    examples / 2
                ),
                _ => String::new(),
            };
            message.push_str(&remedy);
        }
        error
    }

    /// Adds the gradient of a loss's sum to each parameter's. On failure, drops all gradients since the last update.
    ///
    /// It sends nothing to other processes, unless gradients are sharded. Then each must call it as often.
    /// Dropout takes a step's calls to go through the share in order.
    pub fn backward(&mut self, loss: impl FnOnce(&Pass) -> Result<Loss>) -> Result<()> {
        self.take_turn(Turn::Early, None, loss)
    }

    /// As [`Self::backward`], for the last time in a step. Gradients then travel while backward goes on.
    pub fn last_backward(&mut self, loss: impl FnOnce(&Pass) -> Result<Loss>) -> Result<()> {
        self.take_turn(Turn::Last, None, loss)
    }

    /// `examples` is how many the micro-batch has, unless the caller cut the batch.
    fn take_turn(
        &mut self,
        turn: Turn,
        examples: Option<usize>,
        loss: impl FnOnce(&Pass) -> Result<Loss>,
    ) -> Result<()> {
        if self.pending.is_some() && self.in_backward.is_some() {
            return Err(accumulation_refusal());
        }
        let outcome = self.accumulate(turn, examples, loss);
        if outcome.is_err() { self.discard_gradients() } else { self.boundary.clear() }.and(outcome)
    }

    fn forward(&self, loss: impl FnOnce() -> Result<Loss>) -> Result<Loss> {
        let forward = || self.accelerator.arithmetic.forward(loss);
        with_grad(true, || with_current(self.progress.loss_scale, forward))
    }

    /// A step's draws depend on its number, and not on what earlier steps or attempts drew.
    fn step_seed(&self) -> u64 {
        derive_seed(self.accelerator.seed(Stream::Dropout), self.progress.steps_done as u64)
    }

    /// The pass for a micro-batch that starts at `first` in this replica's share.
    fn micro_batch_pass(&self, first: usize, examples: Option<usize>) -> Pass {
        let replicas = &self.layout().mesh.data;
        let micro_batch = MicroBatch {
            batch_positions: self.batch_positions.clone(),
            replica: replicas.rank(),
            replicas: replicas.size(),
            first,
            examples,
        };
        self.pass.with_masks(MaskSource::new(self.step_seed(), micro_batch))
    }

    pub(super) fn begin_step(&self) -> Result<Pending> {
        let seed = self.step_seed();
        let replica = self.layout().mesh.data.rank() as u64;
        self.pass.generator().seed(if replica == 0 { seed } else { derive_seed(seed, replica) })?;
        Ok(Pending {
            started: Instant::now(),
            loss: None,
            tally: Tally::default(),
            next_example: 0,
            applied: Vec::new(),
        })
    }

    fn accumulate(
        &mut self,
        turn: Turn,
        examples: Option<usize>,
        loss: impl FnOnce(&Pass) -> Result<Loss>,
    ) -> Result<()> {
        let mut pending = self.pending.take().map_or_else(|| self.begin_step(), Ok)?;
        let pass = self.micro_batch_pass(pending.next_example, examples);
        let Loss { sum, count } = self.forward(|| loss(&pass))?;
        pending.next_example += pass.masks.examples();
        let (sum, count) =
            (with_grad(true, || sum.to_dtype(DType::F32))?, if turn == Turn::Filler { 0 } else { count });
        pending.tally.count += count;
        pending.tally.micro_batches += usize::from(turn != Turn::Filler);

        let scaled = |factor: f64| with_grad(true, || sum.scale(factor))?.backward();
        let mut backward = || match (&self.in_backward, self.progress.loss_scale) {
            _ if count == 0 && self.layout().is_in_lockstep() && self.layout().sharding == Sharding::Full => {
                scaled(0.0)
            }
            _ if count == 0 => Ok(()),
            (Some(in_backward), _) => {
                self.check_finite("loss", sum.item()?)?;
                let stride = self.updater.stride(self.progress.steps_done, self.lr(), count as f64)?;
                in_backward.sweep(Some(stride), || sum.backward()).map(|norms| pending.applied = norms)
            }
            (None, Some(scale)) => scaled(scale.factor),
            (None, None) => sum.backward(),
        };
        match self.boundary.reducer.as_ref().filter(|reducer| reducer.wants_round(turn == Turn::Last)) {
            Some(reducer) => reducer.round(pending.tally.count, count == 0, backward)?,
            None => backward()?,
        }
        if count > 0 {
            let sum = sum.detach()?.reshape(&[])?;
            pending.loss = Some(pending.loss.map_or_else(|| Ok(sum.clone()), |earlier| earlier.add(&sum))?);
        }
        self.pending = Some(pending);
        Ok(())
    }
}

fn accumulation_refusal() -> Error {
    Error::Refused(
        "the optimizer in backward cannot be used with accumulation: a step must be one micro-batch".to_owned(),
    )
}
