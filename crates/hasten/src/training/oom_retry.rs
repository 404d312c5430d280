//! Running out of memory: retrying a step in smaller micro-batches, and rehearsing one before the run begins.

use std::collections::VecDeque;
use std::ops::Range;

use hasten_plan::{Turn, most_in_flight};
use hasten_torch::note;

use super::loader::Budget;
use super::micro_batches::PassKind;
use crate::{Dataset, Error, Loss, Pass, Remedy, Result, Run, bug};

/// One try at a step.
pub(super) struct Attempt<'a, T> {
    batch: &'a [T],
    /// How often the step has already run out of memory.
    pub(super) retries: usize,
    phase: Phase<'a, T>,
}

/// What an attempt is doing, which says what to blame if memory runs out.
enum Phase<'a, T> {
    /// A dummy has no examples, and nor has the planning before the first.
    MicroBatch(&'a [T]),
    /// Waiting for the device, which may only now report what any micro-batch caused.
    Reduction,
}

impl<'a, T> Attempt<'a, T> {
    /// Gives the micro-batch's examples.
    pub(super) fn begin_micro_batch(&mut self, range: Range<usize>) -> &'a [T] {
        let examples = &self.batch[range];
        self.phase = Phase::MicroBatch(examples);
        examples
    }

    pub(super) fn begin_reduction(&mut self) {
        self.phase = Phase::Reduction;
    }
}

impl<D: Dataset> Run<D> {
    /// Runs `work`, and each time that it runs out of memory, halves the micro-batches and runs it again if it can.
    pub(super) fn retry_when_out_of_memory<'a, T>(
        &mut self,
        batch: &'a [D::Example],
        mut work: impl FnMut(&mut Self, &mut Attempt<'a, D::Example>) -> Result<T>,
    ) -> Result<T> {
        // Gradients from an earlier call of `backward` could not be made again.
        let has_whole_model = self.parallel().mesh.shape.degrees().processes_per_example() == 1;
        let may_retry = self.state.is_none() && self.optimizer_in_backward.is_none() && has_whole_model;
        let collectives_before = self.accelerator.group().collectives_started();
        let mut retries = 0;
        loop {
            let mut attempt = Attempt { batch, retries, phase: Phase::MicroBatch(&[]) };
            let error = match work(self, &mut attempt) {
                Err(error @ Error::OutOfMemory { .. }) => error,
                outcome => return outcome,
            };
            let examples = match attempt.phase {
                Phase::MicroBatch(examples) => examples,
                Phase::Reduction => self.largest_micro_batch(batch),
            };
            let have_others_begun = self.accelerator.group().collectives_started() != collectives_before;
            if !may_retry || have_others_begun || examples.len() < 2 {
                return Err(self.suggest_remedy(error, examples.len()));
            }
            self.loader.halve(examples);
            self.recover_memory()?;
            retries += 1;
            note(format_args!(
                "Out of memory in step {} with {} examples at once. Halving the micro-batches and retrying the step.",
                self.progress.steps_done + 1,
                examples.len()
            ));
        }
    }

    /// Runs a micro-batch forward and backward as a step would, and changes nothing.
    ///
    /// Given the largest, it shows at the start of a run whether memory will run out later. It waits for no other process.
    pub fn rehearse(
        &mut self,
        examples: &[D::Example],
        mut loss: impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<()> {
        if self.state.is_some() {
            bug!("a rehearsal cannot begin in the middle of a step");
        }
        let outcome = self.rehearsal_passes(examples, &mut loss);
        self.discard_gradients()?;
        outcome.map_err(|error| self.suggest_remedy(error, examples.len()))
    }

    fn rehearsal_passes(
        &mut self,
        examples: &[D::Example],
        loss: &mut impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<()> {
        let count = Some(examples.len());
        if let Some(optimizer_in_backward) = &self.optimizer_in_backward {
            let pass = self.micro_batch_pass(0, count);
            optimizer_in_backward.rehearse(|| self.forward(|| loss(&pass, examples))?.sum.backward())?;
        } else {
            self.accelerator.group().clone().with_fake_collectives(|| {
                // One more than are ever in flight, so that as many run beside the gradients, as later in a step.
                let mesh = &self.parallel().mesh;
                let passes = most_in_flight(mesh.stage(), mesh.stages()) + 1;
                let mut in_flight = VecDeque::new();
                for turn in self.turns(passes) {
                    if let Turn::Forward(index) = turn {
                        let kind = if index + 1 == passes { PassKind::Last } else { PassKind::Accumulate };
                        in_flight.push_back(self.forward_pass(kind, count, |pass| loss(pass, examples))?);
                    } else if let Some(micro_batch) = in_flight.pop_front() {
                        self.backward_pass(micro_batch)?;
                    }
                }
                Ok::<_, Error>(())
            })?;
        }
        // Some devices say that memory ran out only when they are waited for.
        self.pass.device().synchronize()
    }

    /// [Rehearses](Self::rehearse) the first micro-batch of a share, and halves micro-batches until that fits on every
    /// process. Among several a step can seldom be retried, so give this the largest share that there could be.
    pub fn fit_micro_batches(
        &mut self,
        share: &[D::Example],
        mut loss: impl FnMut(&Pass, &[D::Example]) -> Result<Loss>,
    ) -> Result<()> {
        const STAGE: &str = "the rehearsal";
        let budget_before = self.loader.budget;
        let outcome = loop {
            let first = self.loader.micro_batches(share).first().cloned().unwrap_or_default();
            let examples = &share[first];
            match self.rehearse(examples, &mut loss) {
                Err(Error::OutOfMemory { .. }) if examples.len() > 1 => self.loader.halve(examples),
                outcome => break outcome,
            }
            self.recover_memory()?;
        };
        let world = self.accelerator.group();
        world.agree(STAGE, outcome)?;
        let budgets = world.all_gather_object(STAGE, &self.loader.budget)?;
        self.loader.budget = budgets.into_iter().fold(budget_before, Budget::min);
        if self.loader.budget != budget_before && world.is_main() {
            note(format_args!("Out of memory in the rehearsal. Micro-batches are now at most {}.", self.loader.budget));
        }
        Ok(())
    }

    fn largest_micro_batch<'a>(&self, batch: &'a [D::Example]) -> &'a [D::Example] {
        let micro_batches = self.loader.micro_batches(batch).into_iter().map(|range| &batch[range]);
        micro_batches.max_by_key(|examples| (self.loader.tokens(examples), examples.len())).unwrap_or_default()
    }

    /// After memory ran out: takes any such error that the device has yet to report, and gives its cache back.
    fn recover_memory(&self) -> Result<()> {
        match self.pass.device().synchronize() {
            Ok(()) | Err(Error::OutOfMemory { .. }) => self.pass.device().empty_cache(),
            Err(error) => Err(error),
        }
    }

    fn suggest_remedy(&self, error: Error, examples: usize) -> Error {
        let remedy = if examples == 1 {
            Remedy::ShrinkExample
        } else if self.optimizer_in_backward.is_some() {
            Remedy::ShrinkBatch
        } else if examples > 1 && self.accelerator.group().size() > 1 {
            Remedy::HalveMicroBatches { examples }
        } else {
            return error;
        };
        error.if_out_of_memory_suggest(remedy)
    }
}
