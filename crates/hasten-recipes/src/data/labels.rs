//! From the labels as a file writes them to a classifier's outputs, which are known only once all have been seen.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hasten::{Result, refuse};
use hasten_models::{Label, Labels};
use unicode_normalization::UnicodeNormalization;

use super::columns::shortened;
use super::label_list::LabelList;
use super::multi_label::{SeenLists, separator_hint, warn_of_joined_labels};
use crate::finetune::announce::say;

const MOST_CLASSES: usize = 10_000;
/// With fewer classes than this, the file may only be a short sample.
const FEW_CLASSES: usize = 20;
/// How programs write a missing value, in lower case.
const MISSING: [&str; 7] = ["", "nan", "n/a", "#n/a", "<na>", "null", "\\n"];
/// Spellings that could name a class, and are missing values only among numbers.
const MISSING_NUMBER: [&str; 5] = ["na", "none", "?", "-", "."];

pub(crate) enum Expected<'a> {
    /// The labels of a trained model. Any other label is a fault of its row.
    Exactly(&'a Labels),
    /// Any labels. They keep the order of the model's `own` classes if those include them all. `as_values` is
    /// `--regression`.
    Any { own: Option<&'a Labels>, as_values: Option<bool> },
}

pub(super) struct Seen<'a> {
    expected: Expected<'a>,
    /// The rows of each label that stands alone.
    rows: BTreeMap<String, usize>,
    lists: SeenLists,
    /// A few lists of ids can look like vectors, where all the data has shown that they are none.
    may_have_vectors: bool,
    /// The rows whose label is not in `rows`, because there were too many labels.
    other_rows: usize,
    /// The first label that is neither a number nor perhaps a missing one.
    word: Option<String>,
    /// The rows whose label looks like a fraction, with a point or a comma.
    fractions: usize,
}

/// What the labels turned out to be.
pub(crate) struct Outputs {
    pub(crate) labels: Labels,
    /// The position of each label among the classes.
    classes: HashMap<String, u32>,
    /// The rows of each class, in that order.
    pub(crate) rows: Vec<usize>,
    /// The rows of each label that is a missing value.
    pub(crate) missing: BTreeMap<String, usize>,
    /// Whether whole numbers were taken for classes, though they might be amounts.
    pub(crate) could_be_values: bool,
    /// Whether a list has a 0 or a 1 for each class, and not the classes' names.
    lists_are_vectors: bool,
}

fn number(name: &str) -> Option<f64> {
    name.parse::<f64>().ok().filter(|number| (*number as f32).is_finite())
}

/// One spelling for labels that are equal. A spreadsheet writes the class 1 as 1.0.
pub(super) fn canonical(written: &str) -> String {
    match written.split_once('.') {
        Some((whole, zeros)) if number(whole).is_some() && zeros.bytes().all(|digit| digit == b'0') => whole.to_owned(),
        _ => written.nfc().collect(),
    }
}

fn is_one_of(name: &str, spellings: &[&str]) -> bool {
    spellings.iter().any(|spelling| name.eq_ignore_ascii_case(spelling))
}

pub(super) fn is_missing_value(name: &str) -> bool {
    is_one_of(name, &MISSING)
}

/// What `datasets` and PyTorch write for a class that is not known.
pub(super) fn is_no_class(name: &str) -> bool {
    name == "-1" || name == "-100"
}

fn may_be_missing(name: &str) -> bool {
    is_missing_value(name) || is_one_of(name, &MISSING_NUMBER) || is_no_class(name)
}

fn by_name(classes: &[String], name: &str) -> Option<usize> {
    classes.iter().position(|class| class == name || (!class.is_ascii() && class.nfc().eq(name.chars())))
}

/// A class is known by its name, or by its position if no class has a number for a name.
fn position(classes: &[String], name: &str) -> Option<usize> {
    let by_number =
        || name.parse().ok().filter(|at| *at < classes.len() && classes.iter().all(|class| number(class).is_none()));
    by_name(classes, name).or_else(by_number)
}

fn not_among(classes: &[String], name: &str) -> String {
    format!("has the label {:?}, which is not among the model's {}.", shortened(name), classes.len())
}

/// Whether transformers made up the names.
pub(super) fn are_placeholders(classes: &[String]) -> bool {
    classes.iter().all(|name| name.starts_with("LABEL_"))
}

fn announce_positions(classes: &[String]) {
    let shown: Vec<_> = classes.iter().enumerate().take(5).map(|(at, name)| format!("{at} is {name:?}")).collect();
    say(format_args!("Notice: numbers are taken for the positions of the model's classes, where {}", shown.join(", ")));
}

impl<'a> Seen<'a> {
    pub(super) fn new(expected: Expected<'a>) -> Self {
        Self {
            expected,
            rows: BTreeMap::new(),
            lists: SeenLists::default(),
            may_have_vectors: true,
            other_rows: 0,
            word: None,
            fractions: 0,
        }
    }

    pub(super) fn in_part_of(whole: &'a Outputs) -> Self {
        Self { may_have_vectors: whole.lists_are_vectors, ..Self::new(Expected::Exactly(&whole.labels)) }
    }

    pub(super) fn add(&mut self, written: &str) -> Result<(), String> {
        let name = canonical(written);
        // A model's class may have a name that looks like a list, such as `[0, 5]`.
        let is_class =
            || matches!(self.expected, Expected::Exactly(Labels::Classes(own)) if by_name(own, &name).is_some());
        if let Some(list) = LabelList::parse(written)
            && !is_class()
        {
            return self.add_list(&list);
        }
        let is_word = number(&name).is_none() && !may_be_missing(&name);
        match self.expected {
            Expected::Exactly(Labels::Value) | Expected::Any { as_values: Some(true), .. } if is_word => {
                return Err(format!("has the label {:?}, where a number is needed.", shortened(&name)));
            }
            Expected::Exactly(labels @ (Labels::Classes(classes) | Labels::MultiLabel(classes)))
                if !self.rows.contains_key(&name) && !may_be_missing(&name) && position(classes, &name).is_none() =>
            {
                let hint = if labels.is_multi_label() { separator_hint(&name) } else { String::new() };
                return Err(not_among(classes, &name) + &hint);
            }
            _ => {}
        }
        if is_word && self.word.is_none() {
            self.word = Some(shortened(&name));
        }
        self.fractions += usize::from(number(&name.replacen(',', ".", 1)).is_some_and(|value| value.fract() != 0.0));
        if self.rows.len() < MOST_CLASSES || self.rows.contains_key(&name) || may_be_missing(&name) {
            *self.rows.entry(name).or_default() += 1;
        } else {
            self.other_rows += 1;
        }
        Ok(())
    }

    fn add_list(&mut self, list: &LabelList) -> Result<(), String> {
        let classes = match self.expected {
            Expected::Exactly(Labels::MultiLabel(classes)) => Some(classes),
            Expected::Exactly(Labels::Classes(_)) => {
                return Err("has a list of labels, and the model gives each text one label.".to_owned());
            }
            Expected::Exactly(_) | Expected::Any { as_values: Some(true), .. } => {
                return Err("has a list of labels, where one number is needed.".to_owned());
            }
            Expected::Any { .. } => None,
        };
        let may_be_vector = list.as_vector().is_some();
        for name in list.entries.iter().chain(&list.absent) {
            if number(name).is_some_and(|value| value.fract() != 0.0) {
                return Err(format!("has {name} among its labels, where a name, an id, or 0 or 1 is needed."));
            }
            if self.lists.rows.contains_key(name) {
                continue;
            }
            if let Some(classes) = classes
                && !may_be_vector
                && position(classes, name).is_none()
            {
                return Err(not_among(classes, name));
            }
            if number(name).is_none() && self.word.is_none() {
                self.word = Some(shortened(name));
            }
        }
        if self.lists.rows.len() <= MOST_CLASSES {
            self.lists.add(list);
        }
        Ok(())
    }

    pub(super) fn settle(mut self) -> Result<Outputs> {
        let has_lists = self.lists.count > 0;
        let are_values = match self.expected {
            Expected::Exactly(labels) => *labels == Labels::Value,
            Expected::Any { .. } if has_lists => false,
            Expected::Any { own, as_values } => {
                as_values.unwrap_or(self.word.is_none() && (self.fractions > 0 || own == Some(&Labels::Value)))
            }
        };
        let missing = self.take_missing(are_values);
        let mut outputs = Outputs {
            labels: Labels::Value,
            classes: HashMap::new(),
            rows: Vec::new(),
            missing,
            could_be_values: false,
            lists_are_vectors: false,
        };
        if are_values {
            return Ok(outputs);
        }
        if self.may_have_vectors
            && let Some((classes, rows)) = self.settle_vectors()?
        {
            return Ok(Outputs { labels: Labels::MultiLabel(classes), rows, lists_are_vectors: true, ..outputs });
        }

        if let Expected::Any { as_values, .. } = self.expected {
            warn_of_joined_labels(if has_lists && self.rows.is_empty() { &self.lists.rows } else { &self.rows });
            if as_values.is_none() && !has_lists {
                self.check_are_classes()?;
                outputs.could_be_values = self.word.is_none() && self.rows.len() > 2;
            }
        }
        if has_lists && let Some(name) = self.rows.keys().find(|name| name.contains(['[', ']']) && name.contains(',')) {
            refuse!(
                "other rows have lists of labels, and {:?} cannot be read as one. Write it as [\"a\", \"b\"].",
                shortened(name)
            );
        }
        for (name, rows) in std::mem::take(&mut self.lists.rows) {
            *self.rows.entry(name).or_default() += rows;
        }
        if self.other_rows > 0 || (has_lists && self.rows.len() > MOST_CLASSES) {
            refuse!(
                "there are more than {MOST_CLASSES} different labels. Check --target, or for numbers pass --regression."
            );
        }
        outputs.labels = match self.expected {
            Expected::Exactly(labels) => labels.clone(),
            Expected::Any { own, .. } => self.labels(own),
        };
        let classes = outputs.labels.names();
        if has_lists && classes.is_empty() {
            refuse!("every list of labels is empty, so there is no class to learn. Check --target.");
        }
        if self.rows.keys().any(|name| by_name(classes, name).is_none()) {
            announce_positions(classes);
        }
        outputs.rows = vec![0; classes.len()];
        for (name, rows) in self.rows {
            let Some(class) = position(classes, &name) else { refuse!("a row {}", not_among(classes, &name)) };
            outputs.rows[class] += rows;
            outputs.classes.insert(name, class as u32);
        }
        Ok(outputs)
    }

    /// If the lists are multi-hot vectors, the classes and the rows of each.
    fn settle_vectors(&self) -> Result<Option<(Vec<String>, Vec<usize>)>> {
        let fixed = if let Expected::Exactly(labels) = self.expected { Some(labels.names()) } else { None };
        let Some(rows) = self.lists.vector_rows(fixed.map(<[String]>::len))? else { return Ok(None) };
        if let Some(name) = self.rows.keys().next() {
            refuse!("the labels are vectors of 0 and 1, but a row has {:?}. Give it a vector too.", shortened(name));
        }
        if rows.len() > MOST_CLASSES {
            refuse!(
                "the vectors have {} entries, and there may be {MOST_CLASSES} classes. Check --target.",
                rows.len()
            );
        }
        let classes = match self.expected {
            Expected::Exactly(labels) => labels.names().to_vec(),
            Expected::Any { own: Some(Labels::MultiLabel(own)), .. }
                if own.len() == rows.len() && are_placeholders(own) =>
            {
                own.clone()
            }
            Expected::Any { .. } => (0..rows.len()).map(|class| class.to_string()).collect(),
        };
        say("Notice: the lists of labels are taken for vectors, with a 0 or a 1 for each class in order");
        if classes.iter().any(|name| number(name).is_none()) {
            announce_positions(&classes);
        }
        Ok(Some((classes, rows)))
    }

    fn take_missing(&mut self, are_values: bool) -> BTreeMap<String, usize> {
        let numbers: Vec<f64> = self
            .rows
            .keys()
            .chain(self.lists.rows.keys())
            .filter(|name| !is_no_class(name))
            .filter_map(|name| number(name))
            .collect();
        let is_among_numbers = self.word.is_none() && !numbers.is_empty();
        // Beside 0 and 1 alone, -1 is usually the class of what is negative.
        let has_room_for_minus_one =
            numbers.iter().any(|value| *value < 0.0) || numbers.iter().all(|value| *value < 2.0);
        let is_missing = |name: &str| match self.expected {
            _ if are_values => number(name).is_none(),
            Expected::Exactly(labels) => position(labels.names(), name).is_none(),
            _ if name == "-1" => self.word.is_some() || !has_room_for_minus_one,
            _ if name == "-100" => numbers.iter().all(|value| *value >= 0.0),
            Expected::Any { .. } => is_missing_value(name) || (is_among_numbers && is_one_of(name, &MISSING_NUMBER)),
        };
        self.rows.extract_if(.., |name, _| is_missing(name)).collect()
    }

    fn check_are_classes(&self) -> Result<()> {
        let rows = self.rows.values().sum::<usize>() + self.other_rows;
        let classes = self.rows.len();
        if let Some(word) = &self.word
            && 2 * self.fractions > rows
        {
            refuse!(
                "most labels look like fractions, but {word:?} is no number. Mend it, or for classes pass --regression=false."
            );
        }
        // Amounts repeat by chance, and free text hardly does.
        let share = if self.word.is_some() { 0.9 } else { 0.5 };
        if classes >= FEW_CLASSES && classes as f64 > share * rows as f64 {
            refuse!(
                "{rows} rows have {classes} different labels, so nearly every row would be a class of its own. To learn \
                 a number, write the labels as plain numbers and pass --regression. If they are classes, pass \
                 --regression=false."
            );
        }
        Ok(())
    }

    /// The model's own classes, if they include every label. A number stands for a position only where transformers made up the names.
    fn labels(&self, own: Option<&Labels>) -> Labels {
        let has_lists = self.lists.count > 0;
        // A lone label is also a list of one.
        if let Some(own @ (Labels::Classes(names) | Labels::MultiLabel(names))) = own
            && (own.is_multi_label() || !has_lists)
        {
            let is_nameless = names.len() == self.rows.len() && are_placeholders(names);
            let find = if is_nameless { position } else { by_name };
            if self.rows.keys().all(|name| find(names, name).is_some()) {
                return own.clone();
            }
        }
        let mut names: Vec<_> = self.rows.keys().cloned().collect();
        if self.word.is_none() {
            let value = |name: &str| number(name).unwrap_or_default();
            names.sort_by(|first, second| value(first).total_cmp(&value(second)));
        }
        if has_lists { Labels::MultiLabel(names) } else { Labels::Classes(names) }
    }
}

impl Outputs {
    /// The position of the class that a user means by this name.
    pub(crate) fn class(&self, written: &str) -> Option<usize> {
        position(self.labels.names(), &canonical(written))
    }

    /// `None` if the label is a missing value.
    pub(super) fn label(&self, written: &str) -> Option<Label> {
        if self.labels.is_multi_label()
            && let Some(list) = LabelList::parse(written)
        {
            return self.classes_of(&list).map(Label::Classes);
        }
        let name = canonical(written);
        if self.labels == Labels::Value {
            return number(&name).map(|value| Label::Value(value as f32));
        }
        if self.missing.contains_key(&name) {
            return None;
        }
        let class = *self.classes.get(&name)?;
        Some(if self.labels.is_multi_label() { Label::Classes(vec![class]) } else { Label::Class(class) })
    }

    fn classes_of(&self, list: &LabelList) -> Option<Vec<u32>> {
        if self.lists_are_vectors {
            let entries = (0..).zip(list.as_vector()?);
            return Some(entries.filter(|(_, is_present)| *is_present).map(|(class, _)| class).collect());
        }
        let classes: Option<BTreeSet<u32>> = list.entries.iter().map(|name| self.classes.get(name).copied()).collect();
        Some(Vec::from_iter(classes?))
    }
}
