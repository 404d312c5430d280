//! A model as a tree of sizes, and the groups of its tensors that must stay together.

use std::collections::{BTreeMap, HashMap};

use super::{DeviceMap, Place};

/// A part of a model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Module {
    /// The full dotted name.
    pub name: String,
    /// Its own parameters and buffers.
    pub weights: Vec<Weight>,
    /// In the order in which they run.
    pub children: Vec<Self>,
    /// Whether it must lie in one place. A module with no children always does.
    pub is_whole: bool,
    /// For a whole one, the bytes that stay where it runs, even if it is offloaded: its cache, or an adapter.
    pub kept: u64,
}

/// A parameter or a buffer.
#[derive(Clone, Debug)]
pub struct Weight {
    /// The full dotted name.
    pub name: String,
    /// Tied weights have the same number.
    pub storage: usize,
    /// Its size.
    pub bytes: u64,
}

/// Whole modules, and the own weights of others, joined by their ties.
#[derive(Default)]
pub(super) struct Group<'a> {
    pub(super) names: Vec<&'a str>,
    pub(super) bytes: u64,
    pub(super) kept: u64,
}

impl Module {
    /// One that may be split among its children.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// All its weights, and those below it.
    pub fn all_weights(&self) -> Vec<&Weight> {
        self.weights.iter().chain(self.children.iter().flat_map(Self::all_weights)).collect()
    }

    fn pieces(&self) -> Vec<(Vec<&Weight>, u64)> {
        if self.is_whole || self.children.is_empty() {
            return vec![(self.all_weights(), self.kept)];
        }
        self.weights.iter().map(|weight| (vec![weight], 0)).chain(self.children.iter().flat_map(Self::pieces)).collect()
    }

    /// In the order of their first members.
    pub(super) fn groups(&self) -> Vec<Group<'_>> {
        let pieces: Vec<_> = self.pieces().into_iter().filter(|(weights, _)| !weights.is_empty()).collect();
        let (mut leaders, mut holders) = ((0..pieces.len()).collect::<Vec<_>>(), HashMap::new());
        let leader = |leaders: &[usize], piece| {
            std::iter::successors(Some(piece), |at| Some(leaders[*at]).filter(|next| next != at))
                .last()
                .unwrap_or(piece)
        };
        for (piece, (weights, _)) in pieces.iter().enumerate() {
            for weight in weights {
                let (one, other) =
                    (leader(&leaders, piece), leader(&leaders, *holders.entry(weight.storage).or_insert(piece)));
                leaders[one.max(other)] = one.min(other);
            }
        }
        let mut groups = BTreeMap::<usize, Group>::new();
        for (piece, (weights, kept)) in pieces.into_iter().enumerate() {
            let group = groups.entry(leader(&leaders, piece)).or_default();
            group.kept = group.kept.saturating_add(kept);
            for weight in weights {
                group.names.push(&weight.name);
                group.bytes = group.bytes.saturating_add(holders.remove(&weight.storage).map_or(0, |_| weight.bytes));
            }
        }
        groups.into_values().collect()
    }

    /// The shortest map that puts each weight in its place.
    pub(super) fn map(&self, places: &HashMap<&str, Place>) -> DeviceMap {
        let place = |weight: &Weight| places[weight.name.as_str()];
        let all = self.all_weights();
        DeviceMap(match all.first().map(|first| place(first)) {
            None => Vec::new(),
            Some(first) if all.iter().all(|weight| place(weight) == first) => vec![(self.name.clone(), first)],
            Some(_) => {
                let own = self.weights.iter().map(|weight| (weight.name.clone(), place(weight)));
                own.chain(self.children.iter().flat_map(|child| child.map(places).0)).collect()
            }
        })
    }
}
