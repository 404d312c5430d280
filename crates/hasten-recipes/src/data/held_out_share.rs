//! Choosing the records that `--eval-fraction` holds out. The choice follows from their texts and the seed alone.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;

use hasten::internal::derive_seed;

#[derive(Clone, Copy, Debug)]
pub(crate) enum HeldOutShare {
    Fraction(f64),
    Records(usize),
}

impl FromStr for HeldOutShare {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.parse(), text.parse()) {
            (Ok(records @ 2..), _) => Ok(Self::Records(records)),
            (_, Ok(fraction)) if fraction > 0.0 && fraction < 1.0 => Ok(Self::Fraction(fraction)),
            _ => Err("it must be a share between 0 and 1, such as 0.1, or a number of records from 2 on"),
        }
    }
}

impl HeldOutShare {
    /// How many of so many records.
    pub(super) fn of(self, records: usize) -> usize {
        match self {
            Self::Fraction(fraction) => ((fraction * records as f64).round() as usize).max(1),
            Self::Records(count) => count,
        }
    }
}

/// A record that may be held out.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    /// Records with one key go to one side.
    pub(super) key: u64,
    /// Each stratum gives its share: a class of a source, or else a source.
    pub(super) stratum: u64,
    /// Whether the stratum must keep a record to train on.
    pub(super) must_remain: bool,
}

/// Records that share a key.
struct Group {
    size: usize,
    /// How many it has of each stratum that must keep a record.
    needed: BTreeMap<u64, usize>,
    /// That of its records which has the least stratum.
    first: Candidate,
}

/// Whether each candidate is held out. About `wanted` are, unless duplicates or rare classes leave too few to choose.
pub(super) fn choose(candidates: &[Candidate], wanted: usize, seed: u64) -> Vec<bool> {
    let mut groups = HashMap::<u64, Group>::new();
    let mut remaining = HashMap::<u64, usize>::new();
    for candidate in candidates {
        let group =
            groups.entry(candidate.key).or_insert(Group { size: 0, needed: BTreeMap::new(), first: *candidate });
        group.size += 1;
        if candidate.must_remain {
            *group.needed.entry(candidate.stratum).or_default() += 1;
            *remaining.entry(candidate.stratum).or_default() += 1;
        }
        if candidate.stratum < group.first.stratum {
            group.first = *candidate;
        }
    }
    let mut strata = BTreeMap::<u64, Vec<Group>>::new();
    for group in groups.into_values() {
        strata.entry(derive_seed(seed, group.first.stratum)).or_default().push(group);
    }
    strata.retain(|_, groups| groups.len() > 1 || !groups[0].first.must_remain);

    let size_of = |groups: &[Group]| groups.iter().map(|group| group.size).sum::<usize>() as f64;
    let share = wanted as f64 / strata.values().map(|groups| size_of(groups)).sum::<f64>();
    let mut held_out = std::collections::HashSet::new();
    // What one stratum's rounding leaves over is carried to the next, so that the total is right too.
    let mut owed = 0.0;
    for mut groups in strata.into_values() {
        owed += share * size_of(&groups);
        groups.sort_by_key(|group| derive_seed(seed, group.first.key));
        for group in &groups {
            let size = group.size as f64;
            let leaves_each_class = group.needed.iter().all(|(stratum, count)| remaining[stratum] > *count);
            if leaves_each_class && size / 2.0 <= owed {
                held_out.insert(group.first.key);
                owed -= size;
                for (stratum, count) in &group.needed {
                    *remaining.entry(*stratum).or_default() -= count;
                }
            }
        }
    }
    candidates.iter().map(|candidate| held_out.contains(&candidate.key)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_gives_its_share_in_any_order_of_the_records() {
        for seed in 0..200 {
            let draw = |label: u64, below: u64| derive_seed(seed, label) % below;
            let sizes: Vec<u64> = (0..2 + draw(0, 30)).map(|class| 10 + draw(1 + class, 60)).collect();
            let mut candidates = Vec::new();
            for (class, size) in (0..).zip(&sizes) {
                candidates.extend((0..*size).map(|row| Candidate {
                    key: class << 32 | row,
                    stratum: class,
                    must_remain: true,
                }));
            }
            let wanted = 1 + draw(99, candidates.len() as u64 / 2) as usize;

            let held_out = choose(&candidates, wanted, seed);
            assert_eq!(held_out.iter().filter(|is_held| **is_held).count(), wanted);
            for (class, size) in (0..).zip(&sizes) {
                let held = candidates.iter().zip(&held_out).filter(|(it, is_held)| it.stratum == class && **is_held);
                let fair = (*size * wanted as u64) as f64 / candidates.len() as f64;
                assert!((held.count() as f64 - fair).abs() <= 1.0, "seed {seed}, class {class}");
            }
            candidates.reverse();
            assert!(choose(&candidates, wanted, seed).into_iter().rev().eq(held_out));
        }
    }

    #[test]
    fn a_class_keeps_a_record_to_train_on() {
        let of = |key, stratum| Candidate { key, stratum, must_remain: true };
        let held_out = choose(&[of(0, 0), of(1, 1), of(1, 1), of(2, 2), of(3, 2)], 4, 0);
        assert_eq!(held_out[..3], [false; 3]);
        assert_ne!(held_out[3], held_out[4]);

        // The only text of class 1 is also one of class 0.
        for seed in 0..20 {
            assert!(!choose(&[of(0, 1), of(0, 0), of(1, 0), of(2, 0)], 3, seed)[0]);
        }
    }
}
