//! Choosing a place for each group of weights.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::map::covers;
use super::tree::Group;
use super::{Budgets, DeviceMap, Load, Place, Strategy};
use crate::format_bytes;

pub(super) struct Filling<'a> {
    pub(super) groups: Vec<Group<'a>>,
    /// Where the model and its offloaded weights run.
    pub(super) main: Place,
    pub(super) activations: u64,
}

/// A number that works, such that one less does not.
fn least(works: impl Fn(u64) -> bool) -> Option<u64> {
    let (mut low, mut high) = (0, u64::MAX);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if works(middle) { (low, middle) } else { (middle + 1, high) };
    }
    works(high).then_some(high)
}

fn budget(budgets: &Budgets, place: Place) -> u64 {
    budgets.get(&place).copied().unwrap_or(0)
}

impl Filling<'_> {
    fn runs_in(&self, place: Place) -> bool {
        place == self.main || matches!(place, Place::Device(_))
    }

    pub(super) fn loads(&self, places: &[Place]) -> BTreeMap<Place, Load> {
        let (mut loads, homes) = (BTreeMap::<Place, Load>::new(), || self.groups.iter().zip(places.iter().copied()));
        let idle = Load { working: self.activations, ..Load::default() };
        loads.insert(self.main, idle);
        for (group, place) in homes() {
            let runner = loads.entry(if self.runs_in(place) { place } else { self.main }).or_insert(idle);
            runner.working = runner.working.saturating_add(group.kept);
            let home = loads.entry(place).or_default();
            home.weights = home.weights.saturating_add(group.bytes);
        }
        // One group is in use while the next is on its way. Those from disk pass through host memory.
        let largest_pair = |passes: &dyn Fn(Place) -> bool| {
            let sizes: Vec<_> =
                homes().filter(|(_, place)| passes(*place)).map(|(group, _)| group.bytes).chain([0]).collect();
            sizes.windows(2).map(|pair| pair[0].saturating_add(pair[1])).max()
        };
        let passing = [
            (Place::Cpu, largest_pair(&|place| place == Place::Disk)),
            (self.main, largest_pair(&|place| !self.runs_in(place))),
        ];
        for (place, bytes) in passing.into_iter().filter_map(|(place, bytes)| Some((place, bytes?))) {
            loads.entry(place).or_default().passing = bytes;
        }
        loads
    }

    /// Fills the places in turn. A group goes back to an earlier device only to keep from being offloaded.
    fn walk(&self, order: &[usize], mut room: Budgets) -> Option<Vec<Place>> {
        let (mut places, mut current) = (vec![Place::Disk; order.len()], self.main);
        for (at, group) in order.iter().map(|at| (*at, &self.groups[*at])) {
            let need = |place| group.bytes.saturating_add(if self.runs_in(place) { group.kept } else { 0 });
            let with_room = room.iter().filter(|(place, room)| need(**place) <= **room).map(|(place, _)| *place);
            let place = with_room.min_by_key(|place| (!self.runs_in(*place), *place < current, *place))?;
            room.entry(place).and_modify(|room| *room -= need(place));
            (places[at], current) = (place, if self.runs_in(place) { place } else { current });
        }
        Some(places)
    }

    /// What to hold back for offloaded weights depends on which those are, so it grows until the plan fits.
    fn fill_in(&self, order: &[usize], budgets: &Budgets) -> Option<Vec<Place>> {
        let mut held: Budgets =
            budgets.keys().map(|place| (*place, if self.runs_in(*place) { self.activations } else { 0 })).collect();
        loop {
            let room = budgets.iter().filter_map(|(place, bytes)| Some((*place, bytes.checked_sub(held[place])?)));
            let places = self.walk(order, room.collect())?;
            let loads = self.loads(&places);
            let Some((place, load)) = loads.iter().find(|(place, load)| load.total() > budget(budgets, **place)) else {
                return Some(places);
            };
            let residents = self.groups.iter().zip(&places).filter(|(_, own)| *own == place && self.runs_in(*place));
            let own_kept = residents.fold(0, |sum: u64, (group, _)| sum.saturating_add(group.kept));
            let needed = load.passing.saturating_add(load.working - own_kept);
            if std::mem::replace(held.get_mut(place)?, needed) >= needed {
                return None;
            }
        }
    }

    /// In the order that they run, unless putting the largest first keeps them all on the devices, or off the disk.
    fn fill(&self, budgets: &Budgets) -> Option<Vec<Place>> {
        let mut order: Vec<_> = (0..self.groups.len()).collect();
        let farthest = |places: &Vec<Place>| places.iter().copied().filter(|place| !self.runs_in(*place)).max();
        let in_order = self.fill_in(&order, budgets);
        if in_order.as_ref().is_some_and(|places| farthest(places).is_none()) {
            return in_order;
        }
        order.sort_by_key(|at| Reverse(self.groups[*at].bytes));
        in_order.into_iter().chain(self.fill_in(&order, budgets)).min_by_key(farthest)
    }

    pub(super) fn choose(&self, budgets: &Budgets, strategy: &Strategy) -> Option<Vec<Place>> {
        let on_devices = |[first, others]: [u64; 2]| {
            let runners = budgets.iter().filter(|(place, _)| self.runs_in(**place));
            self.fill(
                &runners
                    .map(|(place, bytes)| (*place, (*bytes).min(if *place == self.main { first } else { others })))
                    .collect(),
            )
        };
        let balanced = || least(|cap| on_devices([cap; 2]).is_some()).and_then(|cap| on_devices([cap; 2]));
        let chosen = match strategy {
            Strategy::Auto => on_devices([u64::MAX, 0]).or_else(balanced),
            Strategy::Balanced => balanced(),
            Strategy::BalancedLow0 => least(|first| on_devices([first, u64::MAX]).is_some())
                .and_then(|first| on_devices([first, least(|others| on_devices([first, others]).is_some())?])),
            _ => None,
        };
        chosen.or_else(|| self.fill(budgets))
    }

    /// By how much each place that could help alone is too small.
    pub(super) fn shortfall(&self, budgets: &Budgets) -> String {
        let with = |more: &[(Place, u64)]| {
            let mut larger = budgets.clone();
            larger.extend(more.iter().map(|(place, bytes)| (*place, budget(budgets, *place).saturating_add(*bytes))));
            self.fill(&larger).is_some()
        };
        let advice = |place: Place| {
            let (more, has) = (least(|more| with(&[(place, more)]))?, budget(budgets, place));
            Some(format!(
                "{} needs {} more than its {} ({} bytes in all)",
                place.in_words(),
                format_bytes(more),
                format_bytes(has),
                has.saturating_add(more)
            ))
        };
        let others = [Place::Cpu, Place::Disk].into_iter().filter(|place| *place != self.main);
        let ways: Vec<_> = std::iter::once(self.main).chain(others).filter_map(advice).collect();
        format!(
            "the model does not fit: {}. That includes {} for activations.",
            ways.join(", or "),
            format_bytes(self.activations)
        )
    }

    pub(super) fn as_mapped(&self, map: &DeviceMap, budgets: &Budgets) -> Result<Vec<Place>, String> {
        let names = || self.groups.iter().flat_map(|group| &group.names);
        if let Some((entry, _)) = map.0.iter().find(|(entry, _)| !names().any(|name| covers(entry, name))) {
            let example = names().last().copied().unwrap_or_default();
            return Err(format!(
                "the device map names `{entry}`, which the model lacks. Its names are like `{example}`."
            ));
        }
        let place = |group: &Group| {
            let mut mapped = group.names.iter().filter_map(|name| Some((name, map.place_of(name)?)));
            let Some((first, place)) = mapped.next() else {
                return Err(format!(
                    "the device map leaves out `{}`. Name it, or give a place for the rest under the empty name.",
                    group.names[0]
                ));
            };
            match mapped.find(|(_, other)| *other != place) {
                Some((name, other)) => Err(format!(
                    "the device map puts `{first}` on {place} and `{name}` on {other}, but a block and tied weights must stay together"
                )),
                None => Ok(place),
            }
        };
        let places = self.groups.iter().map(place).collect::<Result<Vec<_>, _>>()?;
        let loads = self.loads(&places);
        match loads
            .iter()
            .map(|(place, load)| (place, load.total(), budget(budgets, *place)))
            .find(|(_, need, has)| need > has)
        {
            Some((place, need, has)) => Err(format!(
                "the device map does not fit: {} needs {} more than its {}",
                place.in_words(),
                format_bytes(need - has),
                format_bytes(has)
            )),
            None => Ok(places),
        }
    }
}
