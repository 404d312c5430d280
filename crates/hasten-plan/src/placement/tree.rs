//! A model as a tree of sizes, and the groups of its tensors that must stay together.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{DeviceMap, Place};

/// A part of a model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Module {
    /// The full dotted name.
    pub name: String,
    /// The module's own parameters and buffers.
    pub weights: Vec<Weight>,
    /// The submodules, in the order in which they run.
    pub children: Vec<Self>,
    /// Whether the module must lie in one place, as with `no_split_module_classes`. A leaf always does.
    pub is_whole: bool,
    /// For a whole module, the bytes that stay where it runs, even if it is offloaded: its cache, or an adapter.
    pub kept: u64,
}

/// A parameter or a buffer.
#[derive(Clone, Debug)]
pub struct Weight {
    /// The full dotted name.
    pub name: String,
    /// Tied weights have the same number.
    pub storage: usize,
    /// The tensor's size.
    pub bytes: u64,
}

/// Whole modules, and the own weights of others, joined by their ties.
#[derive(Default)]
pub(super) struct WeightGroup<'a> {
    pub(super) names: Vec<&'a str>,
    pub(super) bytes: u64,
    pub(super) kept: u64,
}

impl Module {
    /// A module that may be split among its children.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The weights of the module and of all its descendants.
    pub fn all_weights(&self) -> Vec<&Weight> {
        self.weights.iter().chain(self.children.iter().flat_map(Self::all_weights)).collect()
    }

    /// The sets of weights that cannot be split, each with the bytes that stay where it runs.
    fn pieces(&self) -> Vec<(Vec<&Weight>, u64)> {
        if self.is_whole || self.children.is_empty() {
            return vec![(self.all_weights(), self.kept)];
        }
        self.weights.iter().map(|weight| (vec![weight], 0)).chain(self.children.iter().flat_map(Self::pieces)).collect()
    }

    /// Joins the pieces that share a tied weight, by union-find. The groups are in the order of their first pieces.
    pub(super) fn groups(&self) -> Vec<WeightGroup<'_>> {
        let pieces: Vec<_> = self.pieces().into_iter().filter(|(weights, _)| !weights.is_empty()).collect();
        let mut parents: Vec<_> = (0..pieces.len()).collect();
        let mut first_piece_of_storage = HashMap::new();
        for (piece, (weights, _)) in pieces.iter().enumerate() {
            for weight in weights {
                let tied_piece = *first_piece_of_storage.entry(weight.storage).or_insert(piece);
                let root = find_root(&parents, piece);
                let tied_root = find_root(&parents, tied_piece);
                parents[root.max(tied_root)] = root.min(tied_root);
            }
        }

        let mut groups = BTreeMap::<usize, WeightGroup>::new();
        let mut counted_storages = HashSet::new();
        for (piece, (weights, kept)) in pieces.into_iter().enumerate() {
            let group = groups.entry(find_root(&parents, piece)).or_default();
            group.kept = group.kept.saturating_add(kept);
            for weight in weights {
                group.names.push(&weight.name);
                if counted_storages.insert(weight.storage) {
                    group.bytes = group.bytes.saturating_add(weight.bytes);
                }
            }
        }
        groups.into_values().collect()
    }

    /// The shortest map that puts each weight in its place.
    pub(super) fn device_map(&self, places: &HashMap<&str, Place>) -> DeviceMap {
        let place_of = |weight: &Weight| places[weight.name.as_str()];
        let weights = self.all_weights();
        let Some(first) = weights.first() else { return DeviceMap::default() };
        if weights.iter().all(|weight| place_of(weight) == place_of(first)) {
            return DeviceMap(vec![(self.name.clone(), place_of(first))]);
        }
        let mut entries: Vec<_> = self.weights.iter().map(|weight| (weight.name.clone(), place_of(weight))).collect();
        for child in &self.children {
            entries.extend(child.device_map(places).0);
        }
        DeviceMap(entries)
    }
}

fn find_root(parents: &[usize], mut piece: usize) -> usize {
    while parents[piece] != piece {
        piece = parents[piece];
    }
    piece
}
