//! The batch size, the length and the rate of a run, where the user has not given them.
//!
//! They follow from the data and the kind of training, never from the hardware, so that a command gives the same
//! model anywhere.

use hasten_data::counted;
use hasten_models::Task;

use super::announce::say;
use super::earlier::EarlierRun;
use super::flags::Flags;
use crate::objectives::Kind;
use crate::rewards::Progress;

/// Adam moves each weight by about the rate in each update, so a run with few updates learns next to nothing.
const ENOUGH_UPDATES: usize = 100;
/// With more passes than this, a model only learns the rows by heart.
const MOST_EPOCHS: usize = 10;
/// The batch size from each number of examples on. Few examples give more updates in small batches.
const BATCH_SIZES: [(usize, usize); 5] = [(0, 4), (128, 8), (256, 16), (50_000, 32), (500_000, 64)];
/// Below this many examples a run is short, and takes larger steps where that is safe.
const FEW_EXAMPLES: usize = 2000;
/// With fewer epochs than this, their ends are too few to choose the best step from.
const ENOUGH_EPOCHS: usize = 3;
const SCORES_OF_A_SHORT_RUN: usize = 10;
const STORED: &str = "as in the checkpoint";

#[derive(Clone, Copy)]
pub(super) struct Hyperparameters {
    pub(super) batch_size: usize,
    pub(super) steps: usize,
    pub(super) steps_per_epoch: usize,
    pub(super) eval_every: usize,
    /// `None` if checkpoints go by the clock.
    pub(super) save_every: Option<usize>,
    pub(super) lr: f64,
    /// Whether norms and biases get weight decay too.
    pub(super) decays_all: bool,
}

/// What the defaults go by.
#[derive(Clone, Copy)]
pub(super) struct Training {
    pub(super) kind: &'static Kind,
    pub(super) task: Task,
    pub(super) is_lora: bool,
    pub(super) examples: usize,
}

impl Hyperparameters {
    /// Says what it chose, and why. A resumed run keeps what it had.
    pub(super) fn choose(flags: &Flags, earlier: Option<&EarlierRun>, training: Training) -> Self {
        let batch_size = match flags.batch_size {
            Some(batch_size) => batch_size,
            None => default_batch_size(earlier, training),
        };
        let steps_per_epoch = training.examples.div_ceil(batch_size);
        let steps = if let Some(steps) = flags.max_steps {
            steps
        } else if let Some(epochs) = flags.epochs {
            epochs.saturating_mul(steps_per_epoch)
        } else {
            default_steps(earlier, steps_per_epoch)
        };
        let steps = steps.min(flags.timing.step_limit.unwrap_or(steps));
        let eval_every = match (flags.eval_every, flags.timing.evals_per_epoch) {
            (Some(steps), _) => steps,
            (None, Some(evals)) => steps_per_epoch.div_ceil(evals),
            (None, None) => default_eval_every(flags, steps, steps_per_epoch),
        };
        if flags.best.early_stopping.is_some_and(|patience| steps.saturating_sub(1) / eval_every <= patience) {
            say("Warning: the run has too few scores for --early-stopping to end it. Lower that, or --eval-every.");
        }
        let save_every = flags.save_every.or(flags.timing.saves_per_epoch.map(|saves| steps_per_epoch.div_ceil(saves)));
        let lr = match flags.lr {
            Some(lr) => lr,
            None => default_lr(earlier, training),
        };
        let decays_all = flags.decay_all.unwrap_or(earlier.is_some_and(EarlierRun::decays_all));
        Self { batch_size, steps, steps_per_epoch, eval_every, save_every, lr, decays_all }
    }

    pub(super) fn progress_after(&self, step: usize) -> Progress {
        Progress { step, total_steps: self.steps, epoch: step as f64 / self.steps_per_epoch as f64 }
    }
}

fn default_batch_size(earlier: Option<&EarlierRun>, Training { kind, examples, .. }: Training) -> usize {
    let (size, reason) = match earlier.and_then(EarlierRun::batch_size) {
        Some(size) => (size, STORED.to_owned()),
        None if let Some(size) = kind.batch_size => (size, format!("{}s, for {}", kind.records.noun(), kind.title)),
        None => (batch_size_for(examples), format!("for {}", counted(examples, kind.records.noun()))),
    };
    say(format_args!("Batch size: {size} ({reason}; --batch-size)"));
    size
}

fn default_steps(earlier: Option<&EarlierRun>, steps_per_epoch: usize) -> usize {
    if let Some(steps) = earlier.and_then(EarlierRun::steps) {
        say(format_args!("Steps: {steps} ({STORED}; --epochs or --max-steps)"));
        return steps;
    }
    let (epochs, reason) = epochs_for(steps_per_epoch);
    say(format_args!("Epochs: {epochs} ({reason}; --epochs)"));
    epochs * steps_per_epoch
}

fn default_eval_every(flags: &Flags, steps: usize, steps_per_epoch: usize) -> usize {
    // A stop takes a best score and so many worse ones, all before the last step.
    let scores_to_stop = flags.best.early_stopping.map_or(0, |patience| patience.saturating_add(2));
    if !flags.best.are_in_use() || steps / steps_per_epoch >= ENOUGH_EPOCHS.max(scores_to_stop) {
        return steps_per_epoch;
    }
    let interval = steps.div_ceil(SCORES_OF_A_SHORT_RUN.max(scores_to_stop.saturating_mul(2)));
    let reason = "the run has too few epochs to choose the best from";
    say(format_args!("Scoring: every {} ({reason}; --eval-every)", counted(interval, "step")));
    interval
}

fn default_lr(earlier: Option<&EarlierRun>, training: Training) -> f64 {
    let (lr, reason) = match earlier.and_then(EarlierRun::lr) {
        Some(lr) => (lr, STORED.to_owned()),
        None => lr_for(training),
    };
    say(format_args!("Learning rate: {lr:e} ({reason}; --lr)"));
    lr
}

fn batch_size_for(examples: usize) -> usize {
    BATCH_SIZES.into_iter().rfind(|(least, _)| examples >= *least).map_or(1, |(_, size)| size)
}

fn epochs_for(per_epoch: usize) -> (usize, String) {
    match ENOUGH_UPDATES.div_ceil(per_epoch) {
        1 => (1, format!("one has {per_epoch} updates, which is enough")),
        epochs @ ..=MOST_EPOCHS => {
            (epochs, format!("to make at least {ENOUGH_UPDATES} updates, at {per_epoch} in each"))
        }
        _ => (MOST_EPOCHS, format!("the most by default, though they make only {} updates", MOST_EPOCHS * per_epoch)),
    }
}

fn lr_for(Training { kind, task, is_lora, examples }: Training) -> (f64, String) {
    match kind.learning_rates {
        Some(rates) if is_lora => return (rates.lora, format!("for {} with LoRA", kind.title)),
        Some(rates) => return (rates.full, format!("for {} on all of a model", kind.title)),
        None => {}
    }
    let (kind, usual, for_few) = match task {
        _ if is_lora => ("LoRA", 3e-4, 6e-4),
        Task::Classify => ("a classifier", 5e-5, 1e-4),
        Task::Seq2seq => return (3e-4, "for all of an encoder-decoder".to_owned()),
        Task::Causal => return (5e-5, "for all of a causal model".to_owned()),
    };
    if examples < FEW_EXAMPLES {
        (for_few, format!("for {kind} on fewer than {FEW_EXAMPLES} examples"))
    } else {
        (usual, format!("for {kind} on {FEW_EXAMPLES} examples or more"))
    }
}
