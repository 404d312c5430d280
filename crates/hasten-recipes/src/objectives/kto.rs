//! KTO: a good answer's gain over the reference is to rise above a baseline, and a bad one's to fall below it.
//!
//! The baseline estimates how far the model has moved in general, from prompts that are given other prompts' answers.
//! Ethayarajh et al., 2024, "KTO: Model Alignment as Prospect Theoretic Optimization".

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use hasten::{Dataset, Loss, Pass, Result, Run, bug, refuse};
use hasten_models::Example;

use super::dpo::positive_beta;
use super::reference::{Reference, first_epoch, log_probs};
use super::sequences::{add_reward_margin, count_wins, sequence_log_probs, vector};
use super::{Clues, Context, Kind, LANGUAGE_MODELS, LearningRates, Objective, Phase, Prepared, Setup};
use crate::data::{Data, GOOD, Item, Items, RecordKind, rating_column};
use crate::finetune::announce::say;

pub(super) const KIND: Kind = Kind {
    name: "kto",
    title: "KTO",
    tasks: LANGUAGE_MODELS,
    records: RecordKind::Rated,
    options: &["beta", "label", "rejected", "desirable_weight", "undesirable_weight"],
    infer,
    turns_dropout_off: true,
    batch_size: None,
    learning_rates: Some(LearningRates { lora: 1e-4, full: 1e-5 }),
    new,
};

/// Beyond this ratio of the two kinds' total weights, the lighter kind has little say.
const MOST_IMBALANCE: f64 = 2.0;

struct Kto {
    beta: f64,
    desirable_weight: f64,
    undesirable_weight: f64,
    /// The most tokens of a prompt with another's answer, where the two are one sequence.
    max_length: Option<usize>,
    reference: Reference,
    partners: RefCell<Option<Partners>>,
}

/// Whose answer each training prompt is given: that of the item before it in its first batch. It stays the same in
/// later epochs, so that the reference's log-probabilities can be stored.
struct Partners {
    items: Items,
    by_index: HashMap<usize, usize>,
}

fn infer(clues: &Clues) -> Option<String> {
    if clues.flags.label.is_some() {
        return Some("--label is given".to_owned());
    }
    if clues.columns.target.is_some() || !clues.columns.source.is_empty() {
        return None;
    }
    Some(format!("`{}` says whether each answer is good", rating_column(clues.record, clues.model)?))
}

fn new(setup: &Setup) -> Result<Box<dyn Objective>> {
    if setup.flags.batch_size == Some(1) {
        refuse!("KTO's baseline gives each prompt another's answer, so it needs a --batch-size of 2 or more.");
    }
    let flags = &setup.flags.objective;
    Ok(Box::new(Kto {
        beta: positive_beta(setup)?,
        desirable_weight: flags.desirable_weight.unwrap_or(1.0),
        undesirable_weight: flags.undesirable_weight.unwrap_or(1.0),
        max_length: if setup.pretrained.is_encoder_decoder() { None } else { Some(setup.reading.max_length) },
        reference: Reference::default(),
        partners: RefCell::default(),
    }))
}

fn is_good(item: &Item) -> bool {
    item.note == GOOD
}

/// The nearest item before each that has another prompt. Held-out data is never shuffled, and often has a prompt's answers
/// next to each other.
fn held_out_partners(batch: &[Item]) -> Vec<Item> {
    let partner = |(position, item): (usize, &Item)| {
        let mut earlier = batch[position + 1..].iter().chain(&batch[..position]).rev();
        earlier.find(|other| other.sequences[0].source != item.sequences[0].source).unwrap_or(item).clone()
    };
    batch.iter().enumerate().map(partner).collect()
}

impl Kto {
    /// Gives each item a second sequence: its prompt with its partner's answer.
    fn with_mismatches(&self, mut batch: Vec<Item>, partners: &[Item]) -> Vec<Item> {
        for (item, partner) in batch.iter_mut().zip(partners) {
            let mut mismatch: Example = partner.sequences[0].clone();
            mismatch.source.clone_from(&item.sequences[0].source);
            if let Some(max_length) = self.max_length {
                mismatch.target.truncate(max_length - mismatch.source.len());
            }
            item.sequences.push(mismatch);
        }
        batch
    }

    fn with_training_mismatches(&self, batch: Vec<Item>) -> Result<Vec<Item>> {
        let Some(Partners { items, by_index }) = &*self.partners.borrow() else { bug!("KTO has not begun") };
        let partners: Vec<Item> =
            batch.iter().map(|item| items.example(by_index[&item.index])).collect::<Result<_>>()?;
        Ok(self.with_mismatches(batch, &partners))
    }
}

impl Objective for Kto {
    fn settings(&self) -> Vec<(&'static str, String)> {
        vec![
            ("beta", self.beta.to_string()),
            ("desirable weight", self.desirable_weight.to_string()),
            ("undesirable weight", self.undesirable_weight.to_string()),
        ]
    }

    fn check_data(&self, data: &Data) -> Result<()> {
        let mut good = 0;
        for index in 0..data.items.count() {
            good += usize::from(is_good(&data.items.example(index)?));
        }
        let bad = data.items.count() - good;
        say(format_args!("Ratings: {good} good, {bad} bad"));
        let ratio = (good as f64 * self.desirable_weight) / (bad as f64 * self.undesirable_weight);
        if good == 0 || bad == 0 {
            say("Warning: every answer has the same rating, and KTO learns best from both kinds");
        } else if !(MOST_IMBALANCE.recip()..=MOST_IMBALANCE).contains(&ratio) {
            say(format_args!(
                "Warning: the good answers weigh {ratio:.2} times what the bad ones do. --undesirable-weight {:.2} \
                 would make them even.",
                good as f64 * self.desirable_weight / bad as f64
            ));
        }
        Ok(())
    }

    fn attach_to(&self, _: &Context, run: &mut Run<Items>) -> Result<()> {
        self.reference.attach_to(run);
        Ok(())
    }

    fn begin(&self, context: &Context, run: &Run<Items>, items: &Items, earlier_steps: usize) -> Result<()> {
        let mut by_index = HashMap::new();
        for indices in first_epoch(context, run, items) {
            let mut partners = indices.clone();
            partners.rotate_right(1);
            by_index.extend(indices.into_iter().zip(partners));
        }
        self.partners.replace(Some(Partners { items: items.clone(), by_index }));
        self.reference.begin(context, run, items, earlier_steps, |batch| self.with_training_mismatches(batch))
    }

    fn prepare(&self, context: &Context, phase: Phase, batch: Vec<Item>) -> Result<Prepared> {
        let mut batch = if phase == Phase::HeldOut {
            let partners = held_out_partners(&batch);
            self.with_mismatches(batch, &partners)
        } else {
            self.with_training_mismatches(batch)?
        };
        self.reference.fill(context, phase, &mut batch)?;

        let mut mismatches = Vec::new();
        for item in &mut batch {
            mismatches.push(Item { sequences: item.sequences.split_off(1), ..Item::default() });
        }
        let mut log_ratios = 0.0;
        for (item, policy) in batch.iter().zip(log_probs(context, &mismatches, true)?) {
            log_ratios += f64::from(policy[0]) - item.reference_at(1);
        }
        let kl = (log_ratios / batch.len() as f64).max(0.0);
        for item in &mut batch {
            item.baseline = kl;
        }
        let mut prepared = Prepared::of(batch);
        prepared.metrics.add("kl", kl, 1);
        Ok(prepared)
    }

    fn loss(&self, context: &Context, pass: &Pass, items: &[Item]) -> Result<Loss> {
        let log_probs = sequence_log_probs(context.model, pass, items)?;
        let device = log_probs.device();
        let by_rating =
            |good: f64, bad: f64| vector(items.iter().map(|item| if is_good(item) { good } else { bad }), device);
        let signs = by_rating(1.0, -1.0)?;

        let log_ratios = log_probs.sub(&vector(items.iter().map(|item| item.reference_at(0)), device)?)?;
        let gains = log_ratios.add_scalar(-items[0].baseline)?.mul(&signs)?;
        let losses = gains.scale(-self.beta)?.sigmoid()?;
        let sum = losses.mul(&by_rating(self.desirable_weight, self.undesirable_weight)?)?.sum()?;

        let rewards = log_ratios.detach()?.scale(self.beta)?;
        let good = items.iter().filter(|item| is_good(item)).count();
        Ok(Loss::new(sum, items.len())
            .with_metric("reward_accuracy", count_wins(&rewards.mul(&signs)?)?, items.len())
            .with_metric("reward_chosen", rewards.mul(&by_rating(1.0, 0.0)?)?.sum()?, good)
            .with_metric("reward_rejected", rewards.mul(&by_rating(0.0, 1.0)?)?.sum()?, items.len() - good))
    }

    fn derive_metrics(&self, metrics: &mut BTreeMap<String, f64>) {
        add_reward_margin(metrics);
    }
}
