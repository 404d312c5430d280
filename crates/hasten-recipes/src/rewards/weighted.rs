//! All of a run's rewards, and their weighted sum for each completion.

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use hasten::{Accelerator, Means, Result, refuse};
use hasten_data::{Record, counted};
use hasten_models::ModelSize;

use super::model::RewardModel;
use super::{Group, Progress, Reward, Scored, open};
use crate::finetune::announce::say;
use crate::objectives::{Context, Setup, StopRun};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(5);

pub(crate) struct Rewards {
    terms: Vec<Term>,
    has_warned_of_none: Cell<bool>,
}

struct Term {
    /// No other term has it.
    name: String,
    weight: f64,
    source: Source,
}

enum Source {
    Function(Box<dyn Reward>),
    Model(Box<RewardModel>),
}

/// The model that a `--reward` names, if it is one. A folder or a Hub id needs no `model:` before it.
fn model_name(spec: &str) -> Option<&str> {
    if let Some((kind, name)) = spec.split_once(':') {
        return kind.trim().eq_ignore_ascii_case("model").then_some(name);
    }
    let path = Path::new(spec);
    let is_hub_id = spec.contains('/') && path.extension().is_none_or(|extension| extension != "py");
    (is_hub_id || path.join("config.json").is_file()).then_some(spec)
}

impl Rewards {
    pub(crate) fn open(setup: &Setup, specs: &[String], weights: &[f64], timeout: Option<Duration>) -> Result<Self> {
        if !weights.is_empty() && weights.len() != specs.len() {
            refuse!(
                "--reward-weights has {}, for {}. Give one for each --reward.",
                counted(weights.len(), "weight"),
                counted(specs.len(), "reward")
            );
        }
        let timeout = choose_timeout(setup.accelerator, timeout)?;
        let mut terms: Vec<Term> = Vec::new();
        for (position, spec) in specs.iter().enumerate() {
            let source = match model_name(spec) {
                Some(name) => Source::Model(RewardModel::open(setup, name)?.into()),
                None => Source::Function(open(spec, setup.reading.usage.target.as_deref(), timeout)?),
            };
            let mut name = match &source {
                Source::Function(function) => function.name().to_owned(),
                Source::Model(_) => "model".to_owned(),
            };
            if terms.iter().any(|term| term.name == name) {
                name = format!("{name}_{}", position + 1);
            }
            terms.push(Term { name, weight: weights.get(position).copied().unwrap_or(1.0), source });
        }
        Ok(Self { terms, has_warned_of_none: Cell::new(false) })
    }

    /// The sum in words, with no path and no pattern.
    pub(crate) fn describe(&self) -> String {
        let describe = |Term { name, weight, .. }: &Term| {
            if weight.to_bits() == 1_f64.to_bits() { name.clone() } else { format!("{weight} * {name}") }
        };
        self.terms.iter().map(describe).collect::<Vec<_>>().join(" + ")
    }

    /// Looks at a record's columns before training. The problem is worded to follow "line N".
    pub(crate) fn check(&self, columns: &Record) -> Result<(), String> {
        for term in &self.terms {
            if let Source::Function(function) = &term.source {
                function.check(columns)?;
            }
        }
        Ok(())
    }

    fn models(&self) -> impl Iterator<Item = &RewardModel> {
        self.terms.iter().filter_map(|term| match &term.source {
            Source::Model(model) => Some(&**model),
            Source::Function(_) => None,
        })
    }

    pub(crate) fn model_sizes(&self) -> Vec<ModelSize> {
        self.models().map(|model| model.frozen.size).collect()
    }

    pub(crate) fn load_models(&self, accelerator: &Accelerator) -> Result<()> {
        self.models().try_for_each(|model| model.frozen.load(accelerator))
    }

    /// The reward of each completion of each group, in order. As in TRL, a term that gives `None` is left out of the sum,
    /// and a completion for which all do has no reward. Every rank calls it with the same groups.
    pub(crate) fn score(
        &self,
        context: &Context,
        groups: &[Group],
        progress: Progress,
        metrics: &mut Means,
    ) -> Result<Vec<Option<f64>>> {
        let places: Vec<&str> = groups.iter().flat_map(|group| group.completions.iter().map(|_| group.place)).collect();
        let mut totals = vec![None; places.len()];
        for Term { name, weight, source } in &self.terms {
            let rewards = match source {
                Source::Function(function) => call_on_each_replica(context, &**function, groups, progress, metrics)?,
                Source::Model(model) => model.score(context, groups)?.into_iter().map(Some).collect(),
            };
            for ((total, reward), place) in totals.iter_mut().zip(rewards).zip(&places) {
                let Some(reward) = reward else { continue };
                let sum = total.unwrap_or(0.0) + weight * reward;
                // Beyond this, a group's variance would overflow.
                if !(sum as f32).is_finite() {
                    let problem =
                        format!("the reward `{name}` gave {reward:e} for {place}, and must stay finite in 32 bits.");
                    return Err(StopRun::error(problem));
                }
                *total = Some(sum);
                if self.terms.len() > 1 {
                    metrics.add(&format!("rewards/{name}"), reward, 1);
                }
            }
        }
        if let Some(position) = totals.iter().position(Option::is_none)
            && !self.has_warned_of_none.replace(true)
        {
            say(format_args!(
                "Warning: every reward gave None for a completion of {}. Such completions are not learnt from.",
                places[position]
            ));
        }
        Ok(totals)
    }
}

/// The other ranks must still be waiting when a reward is given up on, or no checkpoint could be saved.
fn choose_timeout(accelerator: &Accelerator, asked: Option<Duration>) -> Result<Duration> {
    let settings = accelerator.settings();
    if settings.ranks.size == 1 {
        return Ok(asked.unwrap_or(DEFAULT_TIMEOUT));
    }
    let longest = settings.timeout / 2;
    if asked.is_some_and(|asked| asked > longest) {
        refuse!(
            "the other processes wait {} s for one that is late, so --reward-timeout may be at most half of that. Raise \
             --timeout too.",
            settings.timeout.as_secs_f64()
        );
    }
    Ok(asked.unwrap_or(DEFAULT_TIMEOUT.min(longest)))
}

/// Each replica scores its share of the groups. A failure on any is every rank's.
fn call_on_each_replica(
    context: &Context,
    function: &dyn Reward,
    groups: &[Group],
    progress: Progress,
    metrics: &mut Means,
) -> Result<Vec<Option<f64>>> {
    let accelerator = context.accelerator;
    // The parts of a split model must get the same rewards, even from a function that would not repeat itself.
    let speaks_for_replica = accelerator.mesh().reports_loss(accelerator.group().rank());
    let share = if speaks_for_replica { accelerator.split_between_processes(groups) } else { &[] };
    let own = if share.is_empty() { Ok(Scored::default()) } else { function.score(share, progress) };

    let mut rewards = Vec::new();
    for outcome in accelerator.group().all_gather_object("the rewards", &own)? {
        let scored = outcome.map_err(StopRun::error)?;
        let groups = scored.rewards.len();
        for (name, mean) in scored.metrics {
            metrics.add(&format!("rewards/{}/{name}", function.name()), mean * groups as f64, groups);
        }
        rewards.extend(scored.rewards.into_iter().flatten());
    }
    Ok(rewards)
}
