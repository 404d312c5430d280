//! Choosing a place for each group of weights.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::map::covers;
use super::tree::WeightGroup;
use super::{Budgets, DeviceMap, Load, Place, Strategy};
use crate::format_bytes;

pub(super) struct Planner<'a> {
    pub(super) groups: Vec<WeightGroup<'a>>,
    /// Where the model and its offloaded weights run.
    pub(super) main: Place,
    pub(super) activations: u64,
}

/// Binary search for a number that works, such that one less does not.
fn least_that(works: impl Fn(u64) -> bool) -> Option<u64> {
    let mut low = 0;
    let mut high = u64::MAX;
    while low < high {
        let middle = low.midpoint(high);
        if works(middle) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    works(high).then_some(high)
}

fn budget(budgets: &Budgets, place: Place) -> u64 {
    budgets.get(&place).copied().unwrap_or(0)
}

impl Planner<'_> {
    /// Whether weights in this place run where they are, and are not offloaded.
    fn runs_in(&self, place: Place) -> bool {
        place == self.main || matches!(place, Place::Device(_))
    }

    /// `places` has a place for each group.
    pub(super) fn loads(&self, places: &[Place]) -> BTreeMap<Place, Load> {
        let idle = Load { working: self.activations, ..Load::default() };
        let mut loads = BTreeMap::from([(self.main, idle)]);
        for (group, &place) in self.groups.iter().zip(places) {
            let execution_place = if self.runs_in(place) { place } else { self.main };
            let execution_load = loads.entry(execution_place).or_insert(idle);
            execution_load.working = execution_load.working.saturating_add(group.kept);
            let storage_load = loads.entry(place).or_default();
            storage_load.weights = storage_load.weights.saturating_add(group.bytes);
        }
        // Groups from disk pass through host memory.
        if let Some(bytes) = self.largest_pair(places, |place| place == Place::Disk) {
            loads.entry(Place::Cpu).or_default().passing = bytes;
        }
        if let Some(bytes) = self.largest_pair(places, |place| !self.runs_in(place)) {
            loads.entry(self.main).or_default().passing = bytes;
        }
        loads
    }

    /// The most bytes in two successive offloaded groups: one is in use while the next is prefetched.
    fn largest_pair(&self, places: &[Place], is_offloaded: impl Fn(Place) -> bool) -> Option<u64> {
        let offloaded = self.groups.iter().zip(places).filter(|(_, place)| is_offloaded(**place));
        let mut sizes: Vec<_> = offloaded.map(|(group, _)| group.bytes).collect();
        sizes.push(0);
        sizes.windows(2).map(|pair| pair[0].saturating_add(pair[1])).max()
    }

    /// Fills the places in turn. A group goes back to an earlier device only to keep from being offloaded.
    fn place_greedily(&self, order: &[usize], mut free: Budgets) -> Option<Vec<Place>> {
        let mut places = vec![Place::Disk; order.len()];
        let mut current = self.main;
        for &index in order {
            let group = &self.groups[index];
            let need = |place| group.bytes.saturating_add(if self.runs_in(place) { group.kept } else { 0 });
            let with_room = free.iter().filter(|(place, bytes)| need(**place) <= **bytes).map(|(place, _)| *place);
            let place = with_room.min_by_key(|place| (!self.runs_in(*place), *place < current, *place))?;
            *free.get_mut(&place)? -= need(place);
            places[index] = place;
            if self.runs_in(place) {
                current = place;
            }
        }
        Some(places)
    }

    /// What to reserve for offloaded weights depends on which those are, so the reserve grows until the plan fits.
    fn fill_in_order(&self, order: &[usize], budgets: &Budgets) -> Option<Vec<Place>> {
        let mut reserved: Budgets =
            budgets.keys().map(|place| (*place, if self.runs_in(*place) { self.activations } else { 0 })).collect();
        loop {
            let free = budgets.iter().filter_map(|(place, bytes)| Some((*place, bytes.checked_sub(reserved[place])?)));
            let places = self.place_greedily(order, free.collect())?;
            let Some((overfull, load)) = self.first_over_budget(&places, budgets) else { return Some(places) };

            // `place_greedily` has already counted what the groups that run in their own place keep.
            let mut kept_by_residents = 0_u64;
            for (group, &place) in self.groups.iter().zip(&places) {
                if place == overfull && self.runs_in(place) {
                    kept_by_residents = kept_by_residents.saturating_add(group.kept);
                }
            }
            let needed = load.passing.saturating_add(load.working - kept_by_residents);
            let reserve = reserved.get_mut(&overfull)?;
            if *reserve >= needed {
                return None;
            }
            *reserve = needed;
        }
    }

    fn first_over_budget(&self, places: &[Place], budgets: &Budgets) -> Option<(Place, Load)> {
        self.loads(places).into_iter().find(|(place, load)| load.total() > budget(budgets, *place))
    }

    /// Places the groups in the order that they run, unless the largest first keeps them on devices, or off the disk.
    fn fill(&self, budgets: &Budgets) -> Option<Vec<Place>> {
        let mut order: Vec<_> = (0..self.groups.len()).collect();
        let farthest_offload = |places: &Vec<Place>| places.iter().copied().filter(|place| !self.runs_in(*place)).max();
        let in_order = self.fill_in_order(&order, budgets);
        if in_order.as_ref().is_some_and(|places| farthest_offload(places).is_none()) {
            return in_order;
        }
        order.sort_by_key(|index| Reverse(self.groups[*index].bytes));
        let largest_first = self.fill_in_order(&order, budgets);
        in_order.into_iter().chain(largest_first).min_by_key(farthest_offload)
    }

    /// Offloads nothing, and caps the budgets of the main device and of each other one.
    fn fill_devices(&self, budgets: &Budgets, main_cap: u64, other_cap: u64) -> Option<Vec<Place>> {
        let mut capped = Budgets::new();
        for (&place, &bytes) in budgets {
            if self.runs_in(place) {
                capped.insert(place, bytes.min(if place == self.main { main_cap } else { other_cap }));
            }
        }
        self.fill(&capped)
    }

    fn balanced(&self, budgets: &Budgets) -> Option<Vec<Place>> {
        let cap = least_that(|cap| self.fill_devices(budgets, cap, cap).is_some())?;
        self.fill_devices(budgets, cap, cap)
    }

    fn balanced_low_0(&self, budgets: &Budgets) -> Option<Vec<Place>> {
        let main_cap = least_that(|cap| self.fill_devices(budgets, cap, u64::MAX).is_some())?;
        let other_cap = least_that(|cap| self.fill_devices(budgets, main_cap, cap).is_some())?;
        self.fill_devices(budgets, main_cap, other_cap)
    }

    /// A place for each group. If the strategy cannot keep them all on devices, the places are filled in turn.
    pub(super) fn choose(&self, budgets: &Budgets, strategy: &Strategy) -> Option<Vec<Place>> {
        let on_devices = match strategy {
            Strategy::Auto => self.fill_devices(budgets, u64::MAX, 0).or_else(|| self.balanced(budgets)),
            Strategy::Balanced => self.balanced(budgets),
            Strategy::BalancedLow0 => self.balanced_low_0(budgets),
            Strategy::Sequential | Strategy::Explicit(_) => None,
        };
        on_devices.or_else(|| self.fill(budgets))
    }

    /// Says by how much each place that could help alone is too small.
    pub(super) fn describe_shortfall(&self, budgets: &Budgets) -> String {
        let others = [Place::Cpu, Place::Disk].into_iter().filter(|place| *place != self.main);
        let mut ways = Vec::new();
        for place in std::iter::once(self.main).chain(others) {
            let available = budget(budgets, place);
            let fits_with = |more: u64| {
                let mut larger = budgets.clone();
                larger.insert(place, available.saturating_add(more));
                self.fill(&larger).is_some()
            };
            if let Some(more) = least_that(fits_with) {
                ways.push(format!(
                    "{} needs {} more than its {} ({} bytes in all)",
                    place.in_words(),
                    format_bytes(more),
                    format_bytes(available),
                    available.saturating_add(more)
                ));
            }
        }
        format!(
            "the model does not fit: {}. That includes {} for activations.",
            ways.join(", or "),
            format_bytes(self.activations)
        )
    }

    /// A place for each group as the user's map says, if that map is complete and fits.
    pub(super) fn follow_map(&self, map: &DeviceMap, budgets: &Budgets) -> Result<Vec<Place>, String> {
        let names = || self.groups.iter().flat_map(|group| &group.names);
        if let Some((entry, _)) = map.0.iter().find(|(entry, _)| !names().any(|name| covers(entry, name))) {
            let example = names().last().copied().unwrap_or_default();
            return Err(format!(
                "the device map names `{entry}`, which the model lacks. Its names are like `{example}`."
            ));
        }
        let places = self.groups.iter().map(|group| mapped_place(group, map)).collect::<Result<Vec<_>, _>>()?;
        if let Some((place, load)) = self.first_over_budget(&places, budgets) {
            let available = budget(budgets, place);
            return Err(format!(
                "the device map does not fit: {} needs {} more than its {}",
                place.in_words(),
                format_bytes(load.total() - available),
                format_bytes(available)
            ));
        }
        Ok(places)
    }
}

/// The one place that the map gives to a group's weights.
fn mapped_place(group: &WeightGroup, map: &DeviceMap) -> Result<Place, String> {
    let mut mapped = group.names.iter().filter_map(|name| Some((name, map.place_of(name)?)));
    let Some((first, place)) = mapped.next() else {
        return Err(format!(
            "the device map leaves out `{}`. Name it, or give a place for the rest under the empty name.",
            group.names[0]
        ));
    };
    if let Some((name, other)) = mapped.find(|(_, other)| *other != place) {
        return Err(format!(
            "the device map puts `{first}` on {place} and `{name}` on {other}, but a block and tied weights must stay \
             together"
        ));
    }
    Ok(place)
}
