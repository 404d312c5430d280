//! The reference model of DPO and KTO, which is the model as the run began. No second model is kept in memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hasten::{Dataset, Error, Result, Run};
use hasten_data::counted;
use hasten_models::{LoadOptions, Lora, Pretrained};

use super::sequences::sequence_log_probs;
use super::{Context, Phase};
use crate::data::{Item, Items};
use crate::finetune::announce::say;

/// The state's name in checkpoints.
const STATE: &str = "reference log-probabilities";
const PROGRESS_INTERVAL: Duration = Duration::from_secs(30);

/// The log-probability of each sequence of an item, by the item's index.
type Table = BTreeMap<usize, Vec<f32>>;

#[derive(Default)]
pub(super) struct Reference {
    /// Those of the training items, which checkpoints hold. It stays empty where the adapter can be turned off.
    stored: Rc<RefCell<Table>>,
    /// What this start has computed, to put back if a resume replaces it with the fewer of a shorter run.
    computed: RefCell<Option<Table>>,
    held_out: RefCell<Table>,
}

/// Whether the model without its adapter is the model that the run began with.
///
/// It is not for an adapter that is continued, nor where rows or modules are trained beside the adapter.
pub(super) fn is_model_without_adapter(model: &Pretrained, options: &LoadOptions) -> bool {
    let trains_adapter_alone = |lora: &Lora| lora.modules_to_save.is_empty() && lora.trained_tokens.is_empty();
    model.adapter().is_none() && options.lora.as_ref().is_some_and(trains_adapter_alone)
}

/// The indices of the items of each step that meets new ones.
pub(super) fn first_epoch<'a>(
    context: &Context,
    run: &'a Run<Items>,
    items: &Items,
) -> impl ExactSizeIterator<Item = Vec<usize>> + use<'a> {
    let steps = items.count().div_ceil(context.batch_size).min(run.total_steps());
    (0..steps).map(|step| run.batch_indices(step))
}

impl Reference {
    pub(super) fn attach_to(&self, run: &mut Run<Items>) {
        run.register_state(STATE, &self.stored);
    }

    /// Computes all that training will need, unless the adapter can be turned off or a checkpoint has it.
    ///
    /// `prepare` gives a batch's items the sequences that the objective will ask about.
    pub(super) fn begin(
        &self,
        context: &Context,
        run: &Run<Items>,
        items: &Items,
        earlier_steps: usize,
        prepare: impl Fn(Vec<Item>) -> Result<Vec<Item>>,
    ) -> Result<()> {
        if is_model_without_adapter(context.pretrained, context.load_options) {
            say("Reference: the same model, with the adapter off");
            return Ok(());
        }
        let batches = first_epoch(context, run, items);
        let steps = batches.len();
        if earlier_steps >= steps {
            say("Reference: its log-probabilities are in the checkpoint");
            return Ok(());
        }
        say(format_args!("Reference: computing its log-probabilities once, for {}", counted(steps, "step")));
        let mut table = Table::new();
        let mut last_line = Instant::now();
        for (step, indices) in batches.enumerate() {
            let batch = prepare(indices.into_iter().map(|index| items.example(index)).collect::<Result<_>>()?)?;
            table.extend(batch.iter().map(|item| item.index).zip(log_probs(context, &batch, true)?));
            if last_line.elapsed() >= PROGRESS_INTERVAL {
                say(format_args!("reference {}/{steps}", step + 1));
                last_line = Instant::now();
            }
        }
        self.stored.replace(table.clone());
        self.computed.replace(Some(table));
        Ok(())
    }

    /// Sets each item's [`Item::reference`]. The first scoring must come before the weights change.
    pub(super) fn fill(&self, context: &Context, phase: Phase, batch: &mut [Item]) -> Result<()> {
        if phase != Phase::HeldOut
            && let Some(computed) = self.computed.take()
        {
            self.stored.replace(computed);
        }
        let values = match phase {
            Phase::HeldOut => self.of_held_out(context, batch)?,
            Phase::Training(_) if is_model_without_adapter(context.pretrained, context.load_options) => {
                log_probs(context, batch, false)?
            }
            Phase::Training(_) => look_up(&self.stored.borrow(), batch).ok_or_else(|| {
                Error::refused(
                    "the checkpoint was made by a shorter run, and lacks the reference's log-probabilities for the \
                     later steps. Give the run its earlier length, or start a new one.",
                )
            })?,
        };
        for (item, reference) in batch.iter_mut().zip(values) {
            item.reference = reference;
        }
        Ok(())
    }

    fn of_held_out(&self, context: &Context, batch: &[Item]) -> Result<Vec<Vec<f32>>> {
        if let Some(known) = look_up(&self.held_out.borrow(), batch) {
            return Ok(known);
        }
        let values = log_probs(context, batch, true)?;
        self.held_out.borrow_mut().extend(batch.iter().map(|item| item.index).zip(values.clone()));
        Ok(values)
    }
}

fn look_up(table: &Table, batch: &[Item]) -> Option<Vec<Vec<f32>>> {
    batch.iter().map(|item| table.get(&item.index).cloned()).collect()
}

/// The log-probability of each sequence of each item, under the model as it is now.
pub(super) fn log_probs(context: &Context, batch: &[Item], uses_adapter: bool) -> Result<Vec<Vec<f32>>> {
    context.evaluate(batch, |pass, items| {
        let pass = if uses_adapter { pass.clone() } else { pass.without_adapters() };
        let values = sequence_log_probs(context.model, &pass, items)?.to_vec::<f32>()?;
        Ok(values.chunks(items[0].sequences.len()).map(<[f32]>::to_vec).collect())
    })
}
