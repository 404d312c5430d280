//! Spreading a model over devices, host memory and disk.
//!
//! The first place that has a budget runs the model, and any weights that are offloaded visit it. If that is an
//! accelerator, what is in host memory is offloaded too.

mod fill;
mod map;
mod tree;

use std::collections::BTreeMap;
use std::fmt;

use self::fill::Filling;
pub use self::map::{DeviceMap, Place};
pub use self::tree::{Module, Weight};
use crate::{format_bytes, parse_bytes};

/// The bytes that each place may hold. One that is absent holds nothing.
pub type Budgets = BTreeMap<Place, u64>;

/// How to choose the places.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// The first device alone if it has room, and else as [`Self::Balanced`].
    #[default]
    Auto,
    /// About as much on each device.
    Balanced,
    /// As little as can be on the first device, and about as much on each other.
    BalancedLow0,
    /// Each device is filled before the next.
    Sequential,
    /// As the map says.
    Explicit(DeviceMap),
}

impl std::str::FromStr for Strategy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.replace('-', "_").as_str() {
            "auto" => Self::Auto,
            "balanced" => Self::Balanced,
            "balanced_low_0" => Self::BalancedLow0,
            "sequential" => Self::Sequential,
            _ if text.contains(['=', '{']) => Self::Explicit(text.parse()?),
            _ => {
                return Err(
                    "it must be auto, balanced, balanced_low_0, sequential, or a map as NAME=PLACE,... or JSON"
                        .to_owned(),
                );
            }
        })
    }
}

/// The budgets in a text such as `cpu=200MB,0=1GiB`.
pub fn parse_budgets(text: &str) -> Result<Budgets, String> {
    let mut budgets = Budgets::new();
    for entry in text.split(',') {
        let Some((place, size)) = entry.split_once('=') else {
            return Err("it must be PLACE=SIZE with commas between, such as cpu=8GB,0=16GiB".to_owned());
        };
        let is_nothing = size.trim().trim_end_matches(char::is_alphabetic).trim() == "0";
        let bytes =
            if is_nothing { 0 } else { parse_bytes(size.trim()).map_err(|problem| format!("`{size}`: {problem}"))? };
        if budgets.insert(place.parse()?, bytes).is_some() {
            return Err(format!("{place} is given twice"));
        }
    }
    Ok(budgets)
}

/// What a plan puts in one place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// The weights that live there.
    pub weights: u64,
    /// Activations, and what the modules that run there keep.
    pub working: u64,
    /// Offloaded weights that are in use, or on their way.
    pub passing: u64,
}

impl Load {
    /// All of it.
    pub fn total(self) -> u64 {
        self.weights.saturating_add(self.working).saturating_add(self.passing)
    }
}

/// A place for every weight, within the budgets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// It covers each weight once.
    pub map: DeviceMap,
    /// For each place that is used.
    pub loads: BTreeMap<Place, Load>,
    /// Those that it was made for.
    pub budgets: Budgets,
}

impl Plan {
    /// Keeps `activations` bytes free in each place that runs something. The error says what is lacking.
    pub fn new(model: &Module, budgets: &Budgets, activations: u64, strategy: &Strategy) -> Result<Self, String> {
        let Some(&main) = budgets.keys().next().filter(|main| **main != Place::Disk) else {
            return Err("a model needs a budget on a device or the cpu to run".to_owned());
        };
        let filling = Filling { groups: model.groups(), main, activations };
        let places = match strategy {
            Strategy::Explicit(map) => filling.as_mapped(map, budgets)?,
            _ => filling.choose(budgets, strategy).ok_or_else(|| filling.shortfall(budgets))?,
        };
        let named = filling
            .groups
            .iter()
            .zip(&places)
            .flat_map(|(group, place)| group.names.iter().map(|name| (*name, *place)));
        Ok(Self { map: model.map(&named.collect()), loads: filling.loads(&places), budgets: budgets.clone() })
    }
}

/// A line for each place, with runs of numbered modules joined.
impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbered = |name: &str| {
            name.rsplit_once('.').and_then(|(stem, last)| Some((stem.to_owned(), last.parse::<usize>().ok()?)))
        };
        let line = |(place, load): (&Place, &Load)| {
            let names: Vec<_> =
                self.map.0.iter().filter(|(_, own)| own == place).map(|(name, _)| name.as_str()).collect();
            let runs = names
                .chunk_by(|one, next| numbered(one).is_some_and(|(stem, at)| numbered(next) == Some((stem, at + 1))));
            let runs = runs.map(|run| match (run, numbered(run[run.len() - 1])) {
                ([first, _, ..], Some((_, last))) => format!("{first}-{last}"),
                ([""], _) => "the whole model".to_owned(),
                _ => run[0].to_owned(),
            });
            let weights =
                format!("{} of weights ({})", format_bytes(load.weights), runs.collect::<Vec<_>>().join(", "));
            let parts = [
                (load.weights > 0).then_some(weights),
                (load.working > 0).then(|| format!("{} to work in", format_bytes(load.working))),
                (load.passing > 0).then(|| format!("{} for offloaded weights in use", format_bytes(load.passing))),
            ];
            let budget = self
                .budgets
                .get(place)
                .filter(|bytes| **bytes < u64::MAX)
                .map(|bytes| format!(" ({})", format_bytes(*bytes)));
            format!(
                "{}{}: {}",
                place.in_words(),
                budget.unwrap_or_default(),
                parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
            )
        };
        formatter.write_str(&self.loads.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}
