//! What a file's lists of labels are, which only all of them together tell: names, ids or multi-hot vectors.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use hasten::{Result, refuse};

use super::columns::shortened;
use super::label_list::LabelList;
use crate::finetune::announce::say;

const SEPARATORS: [char; 3] = [';', '|', ','];

#[derive(Default)]
pub(super) struct SeenLists {
    pub(super) count: usize,
    /// The lists that are not empty.
    filled: usize,
    /// The lists that have an entry twice, as a list of labels hardly does.
    repeating: usize,
    /// The lists of only 0 and 1, by their length.
    vectors: BTreeMap<usize, Vectors>,
    /// The lists that have each label.
    pub(super) rows: BTreeMap<String, usize>,
}

#[derive(Default)]
struct Vectors {
    count: usize,
    /// How many have a 1 at each position.
    ones: Vec<usize>,
}

impl SeenLists {
    pub(super) fn add(&mut self, list: &LabelList) {
        let names: BTreeSet<&String> = list.entries.iter().collect();
        self.count += 1;
        self.filled += usize::from(!names.is_empty());
        self.repeating += usize::from(names.len() < list.entries.len());
        for name in names {
            *self.rows.entry(name.clone()).or_default() += 1;
        }
        for name in &list.absent {
            self.rows.entry(name.clone()).or_default();
        }
        // A lone 0 or 1 is an id.
        if let Some(vector) = list.as_vector()
            && vector.len() > 1
        {
            let vectors = self.vectors.entry(vector.len()).or_default();
            vectors.count += 1;
            vectors.ones.resize(vector.len(), 0);
            for (ones, is_present) in vectors.ones.iter_mut().zip(vector) {
                *ones += usize::from(is_present);
            }
        }
    }

    /// If the lists are multi-hot vectors, the rows of each position. `classes` is how many the model has, if that is fixed.
    ///
    /// Lists of 0 and 1 that all have one length are vectors, since as ids they would tell no examples apart.
    pub(super) fn vector_rows(&self, classes: Option<usize>) -> Result<Option<Vec<usize>>> {
        if let Some((&length, vectors)) = self.vectors.first_key_value()
            && vectors.count == self.filled
        {
            match classes {
                // A few held-out rows may all have the ids 0 and 1.
                Some(classes) if classes != length && self.repeating == 0 => return Ok(None),
                Some(classes) if classes != length => refuse!(
                    "the labels are vectors of {length} zeros and ones, and the model has {classes} classes. Give each \
                     vector an entry for each class."
                ),
                _ => return Ok(Some(vectors.ones.clone())),
            }
        }
        if 2 * self.repeating <= self.filled {
            return Ok(None);
        }
        let lengths: Vec<_> =
            self.vectors.iter().take(5).map(|(length, vectors)| format!("{} of {length}", vectors.count)).collect();
        if lengths.is_empty() {
            refuse!(
                "most lists of labels have an entry twice, as tags for each token do. A classifier labels whole texts, \
                 so list each label once, or check --target."
            );
        }
        refuse!(
            "the labels look like vectors of 0 and 1, but the {} lists are not all alike: there are {} such entries. Give \
             each vector a 0 or a 1 for each class.",
            self.filled,
            lengths.join(", ")
        )
    }
}

/// What to do if a label that is not known might be several.
pub(super) fn separator_hint(label: &str) -> String {
    match SEPARATORS.into_iter().find(|separator| label.contains(*separator)) {
        Some(separator) => format!(" If it is several labels, pass --label-separator '{separator}'."),
        None => String::new(),
    }
}

/// One label may well contain a separator, so none is ever guessed. A part that also occurs elsewhere is a sign of several.
pub(super) fn warn_of_joined_labels(labels: &BTreeMap<String, usize>) {
    for separator in SEPARATORS {
        let mut parts: HashSet<&str> = labels.keys().map(String::as_str).collect();
        for label in labels.keys().filter(|label| label.contains(separator)) {
            if !label.split(separator).all(|part| parts.insert(part.trim())) {
                say(format_args!(
                    "Warning: {:?} is taken for one class. If it is several labels, pass --label-separator '{separator}'.",
                    shortened(label)
                ));
                return;
            }
        }
    }
}
