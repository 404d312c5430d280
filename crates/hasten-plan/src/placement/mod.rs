//! Spreading a model over devices, host memory and disk, as accelerate's `infer_auto_device_map` does.
//!
//! The first place that has a budget runs the model, and any weights that are offloaded visit it. If that is an
//! accelerator, what is in host memory is offloaded too.

mod fill;
mod map;
mod tree;

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use self::fill::Planner;
pub use self::map::{DeviceMap, Place};
pub use self::tree::{Module, Weight};
use crate::{format_bytes, parse_bytes};

/// The bytes that each place may hold. A place that is absent holds nothing.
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
    /// The sum of the three.
    pub fn total(self) -> u64 {
        self.weights.saturating_add(self.working).saturating_add(self.passing)
    }
}

/// A place for every weight, within the budgets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The device map, which covers each weight once.
    pub map: DeviceMap,
    /// The load of each place that is used.
    pub loads: BTreeMap<Place, Load>,
    /// The budgets that the plan was made for.
    pub budgets: Budgets,
}

impl Plan {
    /// Keeps `activations` bytes free in each place that runs something. The error says what is lacking.
    pub fn new(model: &Module, budgets: &Budgets, activations: u64, strategy: &Strategy) -> Result<Self, String> {
        let Some(&main) = budgets.keys().next().filter(|main| **main != Place::Disk) else {
            return Err("a model needs a budget on a device or the cpu to run".to_owned());
        };
        let planner = Planner { groups: model.groups(), main, activations };
        let places = match strategy {
            Strategy::Explicit(map) => planner.follow_map(map, budgets)?,
            _ => planner.choose(budgets, strategy).ok_or_else(|| planner.describe_shortfall(budgets))?,
        };
        let mut place_of_weight = HashMap::new();
        for (group, place) in planner.groups.iter().zip(&places) {
            place_of_weight.extend(group.names.iter().map(|name| (*name, *place)));
        }
        Ok(Self { map: model.device_map(&place_of_weight), loads: planner.loads(&places), budgets: budgets.clone() })
    }
}

/// A line for each place.
impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.loads.iter().map(|(place, load)| self.describe_place(*place, *load)).collect();
        formatter.write_str(&lines.join("\n"))
    }
}

impl Plan {
    fn describe_place(&self, place: Place, load: Load) -> String {
        let mut parts = Vec::new();
        if load.weights > 0 {
            let entries = self.map.0.iter().filter(|(_, entry_place)| *entry_place == place);
            let names: Vec<_> = entries.map(|(name, _)| name.as_str()).collect();
            parts.push(format!("{} of weights ({})", format_bytes(load.weights), abbreviate_names(&names)));
        }
        if load.working > 0 {
            parts.push(format!("{} to work in", format_bytes(load.working)));
        }
        if load.passing > 0 {
            parts.push(format!("{} for offloaded weights in use", format_bytes(load.passing)));
        }
        let budget = match self.budgets.get(&place) {
            Some(&bytes) if bytes < u64::MAX => format!(" ({})", format_bytes(bytes)),
            _ => String::new(),
        };
        format!("{}{budget}: {}", place.in_words(), parts.join(", "))
    }
}

/// Joins consecutive modules, as in `layers.0-11`.
fn abbreviate_names(names: &[&str]) -> String {
    let are_consecutive = |name: &&str, next: &&str| {
        split_index(name).is_some_and(|(stem, index)| split_index(next) == Some((stem, index + 1)))
    };
    let mut runs = Vec::new();
    for run in names.chunk_by(are_consecutive) {
        if let [first, .., last] = run
            && let Some((_, last_index)) = split_index(last)
        {
            runs.push(format!("{first}-{last_index}"));
        } else if run == [""] {
            runs.push("the whole model".to_owned());
        } else {
            runs.push(run[0].to_owned());
        }
    }
    runs.join(", ")
}

/// From `layers.3` to `layers` and 3.
fn split_index(name: &str) -> Option<(&str, usize)> {
    let (stem, last) = name.rsplit_once('.')?;
    Some((stem, last.parse().ok()?))
}
