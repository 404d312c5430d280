//! What a run learns from its records. An objective turns items into a sum, a count and named metrics, and the one
//! training loop does the rest.
//!
//! A new objective is a file here with a [`Kind`], and its line in the list below.

mod class_weights;
mod context;
mod flags;
mod reference;
mod rollouts;
mod sequences;

use std::collections::BTreeMap;

use hasten::{Error, Loss, Means, Pass, Result, Run, refuse};
use hasten_data::Record;
use hasten_models::{ModelSize, Pretrained, Task};
use hasten_report::Values;

pub(crate) use self::context::{Context, InferenceBudget, Phase, Setup};
pub(crate) use self::flags::ObjectiveFlags;

use crate::data::{Columns, Data, Item, Items, RecordKind};
use crate::scoring::{MustStop, Sample, Scorer, Scores};

macro_rules! objectives {
    ($($file:ident,)*) => {
        $(mod $file;)*
        const KINDS: &[&Kind] = &[$(&$file::KIND),*];
    };
}

// A run that names no objective gets the first of these that infers itself. Supervised training always does.
objectives! {
    distill,
    grpo,
    dpo,
    orpo,
    kto,
    dft,
    sft,
    classify,
}

const LANGUAGE_MODELS: &[Task] = &[Task::Causal, Task::Seq2seq];

/// What is known of an objective before any data is read.
pub(crate) struct Kind {
    /// Its name for `--objective`.
    pub(crate) name: &'static str,
    /// Its name in a sentence.
    pub(crate) title: &'static str,
    tasks: &'static [Task],
    pub(crate) records: RecordKind,
    /// The keys of the [`ObjectiveFlags`] that it takes.
    options: &'static [&'static str],
    /// Why it is the objective of a run that names none, if it is.
    infer: fn(&Clues) -> Option<String>,
    /// Whether it compares log-probabilities, which dropout would blur.
    pub(crate) turns_dropout_off: bool,
    /// Where it has other defaults than supervised training.
    pub(crate) batch_size: Option<usize>,
    pub(crate) learning_rates: Option<LearningRates>,
    /// Checks the options against the model. It reads no weights.
    pub(crate) new: fn(&Setup) -> Result<Box<dyn Objective>>,
}

#[derive(Clone, Copy)]
pub(crate) struct LearningRates {
    pub(crate) lora: f64,
    pub(crate) full: f64,
}

/// What an objective is inferred from.
pub(crate) struct Clues<'a> {
    pub(crate) flags: &'a ObjectiveFlags,
    pub(crate) model: &'a Pretrained,
    pub(crate) columns: &'a Columns,
    /// The data's first record.
    pub(crate) record: &'a Record,
}

/// The methods are in the order in which a run calls them. Every rank makes the same calls with the same items.
pub(crate) trait Objective {
    /// Its settings, by name. They are said, and go into checkpoints and the model card, so they hold no path.
    fn settings(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Refuses data that it cannot learn from or score on.
    fn check_data(&self, _data: &Data) -> Result<()> {
        Ok(())
    }

    /// Takes what it needs to know of the training data, such as how common each class is.
    fn fit_to(&mut self, _data: &Data) -> Result<()> {
        Ok(())
    }

    /// What it adds to a run's memory.
    fn needs(&self) -> Needs {
        Needs::default()
    }

    /// Loads any other model, and says what the run's checkpoints must hold.
    fn attach_to(&self, _context: &Context, _run: &mut Run<Items>) -> Result<()> {
        Ok(())
    }

    /// The most that an item of the data can become in a step.
    fn at_its_largest(&self, _context: &Context, item: Item) -> Item {
        item
    }

    /// Works out what needs the weights that the run begins with. A checkpoint that the run is about to resume was
    /// made by a run of `earlier_steps` steps, which has done the same for those.
    fn begin(&self, _context: &Context, _run: &Run<Items>, _items: &Items, _earlier_steps: usize) -> Result<()> {
        Ok(())
    }

    /// Works out what needs a whole batch, before that is split among processes and micro-batches.
    fn prepare(&self, _context: &Context, _phase: Phase, batch: Vec<Item>) -> Result<Prepared> {
        Ok(Prepared::of(batch))
    }

    /// The loss of some prepared items. To try the memory, or to keep pace with other ranks, it also gets items as the
    /// data has them, and that result counts for nothing.
    fn loss(&self, context: &Context, pass: &Pass, items: &[Item]) -> Result<Loss>;

    /// Adds the metrics that follow from the means of others.
    fn derive_metrics(&self, _metrics: &mut BTreeMap<String, f64>) {}

    /// The scores on held-out data, or `None` if the scoring was stopped.
    fn score(&self, scorer: &Scorer, must_stop: MustStop) -> Result<Option<Scores>> {
        scorer.loss_and_metrics(must_stop)
    }

    /// What the model makes of the first held-out items, to show on the terminal.
    fn samples(&self, scorer: &Scorer, _scores: &Scores) -> Result<Vec<Sample>> {
        scorer.generate_samples()
    }
}

/// What an objective adds to the memory of supervised training.
#[derive(Clone, Default)]
pub(crate) struct Needs {
    /// Models that are only run, such as a teacher.
    pub(crate) frozen_models: Vec<ModelSize>,
    pub(crate) completions: Option<Completions>,
}

/// Each prompt becomes so many items, each longer by up to so many tokens.
#[derive(Clone, Copy)]
pub(crate) struct Completions {
    pub(crate) per_prompt: usize,
    pub(crate) max_tokens: usize,
}

/// A whole batch that is ready to be split.
pub(crate) struct Prepared {
    pub(crate) items: Vec<Item>,
    /// The batch's tokens, with those of any items that need no pass.
    pub(crate) tokens: usize,
    pub(crate) trained_tokens: usize,
    pub(crate) metrics: Means,
    /// Texts that the model has written, to keep with the run.
    pub(crate) completions: Vec<Values>,
}

impl Prepared {
    fn of(items: Vec<Item>) -> Self {
        Self {
            tokens: items.iter().map(Item::tokens).sum(),
            trained_tokens: items.iter().map(Item::trained_tokens).sum(),
            items,
            metrics: Means::default(),
            completions: Vec::new(),
        }
    }
}

/// A failure of the user's own code between two steps. Every rank has it alike, so the run can be saved before it ends.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct StopRun(String);

impl StopRun {
    pub(crate) fn error(problem: String) -> Error {
        Error::Other(Box::new(Self(problem)))
    }

    pub(crate) fn is(error: &Error) -> bool {
        matches!(error, Error::Other(cause) if cause.is::<Self>())
    }
}

/// The records and the objective of supervised training, by which `evaluate` and `generate` go.
pub(crate) fn supervised(task: Task) -> (RecordKind, &'static dyn Objective) {
    match task {
        Task::Causal | Task::Seq2seq => (sft::KIND.records, &sft::Sft),
        Task::Classify => (classify::KIND.records, &classify::UNWEIGHTED),
    }
}

impl Kind {
    /// The names that `--objective` takes.
    fn names() -> Vec<&'static str> {
        let mut names: Vec<_> = KINDS.iter().map(|kind| kind.name).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// The objective that was asked for or else inferred, with the reason. It must take all the flags that were given.
    pub(crate) fn choose(clues: &Clues) -> Result<(&'static Self, String)> {
        let task = clues.model.task();
        let mut for_task = KINDS.iter().copied().filter(|kind| kind.tasks.contains(&task));
        let chosen = match &clues.flags.objective {
            Some(name) => for_task.find(|kind| kind.name == name).map(|kind| (kind, "as asked".to_owned())),
            None => for_task.find_map(|kind| Some((kind, (kind.infer)(clues)?))),
        };
        let Some((kind, reason)) = chosen else {
            refuse!(
                "this model's task is {task}, for which the only --objective is sft. Choose a model that writes text."
            );
        };
        if let Some(key) = clues.flags.given().into_iter().find(|key| !kind.options.contains(key)) {
            if classify::KIND.options.contains(&key) {
                refuse!("--{} is for a classifier, such as BERT. Leave it out.", key.replace('_', "-"));
            }
            let takers: Vec<_> =
                KINDS.iter().filter(|kind| kind.options.contains(&key)).map(|kind| kind.name).collect();
            refuse!(
                "--{} is for --objective {}, and this run's is {} ({reason}). Leave it out, or choose that objective.",
                key.replace('_', "-"),
                takers.join(" or "),
                kind.name
            );
        }
        Ok((kind, reason))
    }

    pub(crate) fn is_supervised(&self) -> bool {
        self.name == sft::KIND.name
    }
}
