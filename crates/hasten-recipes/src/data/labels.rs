//! From the labels as a file writes them to a classifier's outputs, which are known only once all have been seen.

use std::collections::{BTreeMap, HashMap};

use hasten::{Result, refuse};
use hasten_models::{Label, Labels};
use unicode_normalization::UnicodeNormalization;

use super::columns::shortened;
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
    /// The rows of each label.
    rows: BTreeMap<String, usize>,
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
}

fn number(name: &str) -> Option<f64> {
    name.parse::<f64>().ok().filter(|number| (*number as f32).is_finite())
}

/// One spelling for labels that are equal. A spreadsheet writes the class 1 as 1.0.
fn canonical(written: &str) -> String {
    match written.split_once('.') {
        Some((whole, zeros)) if number(whole).is_some() && zeros.bytes().all(|digit| digit == b'0') => whole.to_owned(),
        _ => written.nfc().collect(),
    }
}

fn is_one_of(name: &str, spellings: &[&str]) -> bool {
    spellings.iter().any(|spelling| name.eq_ignore_ascii_case(spelling))
}

/// What `datasets` and PyTorch write for a class that is not known.
fn is_no_class(name: &str) -> bool {
    name == "-1" || name == "-100"
}

fn may_be_missing(name: &str) -> bool {
    is_one_of(name, &MISSING) || is_one_of(name, &MISSING_NUMBER) || is_no_class(name)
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

impl<'a> Seen<'a> {
    pub(super) fn new(expected: Expected<'a>) -> Self {
        Self { expected, rows: BTreeMap::new(), other_rows: 0, word: None, fractions: 0 }
    }

    pub(super) fn add(&mut self, written: &str) -> Result<(), String> {
        let name = canonical(written);
        let is_word = number(&name).is_none() && !may_be_missing(&name);
        match self.expected {
            Expected::Exactly(Labels::Value) | Expected::Any { as_values: Some(true), .. } if is_word => {
                return Err(format!("has the label {:?}, where a number is needed.", shortened(&name)));
            }
            Expected::Exactly(Labels::Classes(classes))
                if !self.rows.contains_key(&name) && !may_be_missing(&name) && position(classes, &name).is_none() =>
            {
                let count = classes.len();
                return Err(format!("has the label {:?}, which is not among the model's {count}.", shortened(&name)));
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

    pub(super) fn settle(mut self) -> Result<Outputs> {
        let are_values = match self.expected {
            Expected::Exactly(labels) => *labels == Labels::Value,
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
        };
        if are_values {
            return Ok(outputs);
        }

        let classes = match self.expected {
            Expected::Exactly(Labels::Classes(classes)) => classes.clone(),
            Expected::Any { own, as_values: None } => {
                self.check_are_classes()?;
                outputs.could_be_values = self.word.is_none() && self.rows.len() > 2;
                self.classes(own)
            }
            Expected::Any { own, .. } => self.classes(own),
            Expected::Exactly(_) => Vec::new(),
        };
        if self.other_rows > 0 {
            refuse!(
                "there are more than {MOST_CLASSES} different labels. Check --target, or for numbers pass --regression."
            );
        }
        if self.rows.keys().any(|name| by_name(&classes, name).is_none()) {
            let shown: Vec<_> =
                classes.iter().enumerate().take(5).map(|(at, name)| format!("{at} is {name:?}")).collect();
            say(format_args!(
                "Notice: numbers are taken for the positions of the model's classes, where {}",
                shown.join(", ")
            ));
        }
        outputs.rows = vec![0; classes.len()];
        for (name, rows) in self.rows {
            let class = position(&classes, &name).unwrap_or_default();
            outputs.rows[class] += rows;
            outputs.classes.insert(name, class as u32);
        }
        outputs.labels = Labels::Classes(classes);
        Ok(outputs)
    }

    fn take_missing(&mut self, are_values: bool) -> BTreeMap<String, usize> {
        let numbers: Vec<f64> =
            self.rows.keys().filter(|name| !is_no_class(name)).filter_map(|name| number(name)).collect();
        let is_among_numbers = self.word.is_none() && !numbers.is_empty();
        // Beside 0 and 1 alone, -1 is usually the class of what is negative.
        let has_room_for_minus_one =
            numbers.iter().any(|value| *value < 0.0) || numbers.iter().all(|value| *value < 2.0);
        let is_missing = |name: &str| match self.expected {
            _ if are_values => number(name).is_none(),
            Expected::Exactly(Labels::Classes(classes)) => position(classes, name).is_none(),
            _ if name == "-1" => self.word.is_some() || !has_room_for_minus_one,
            _ if name == "-100" => numbers.iter().all(|value| *value >= 0.0),
            _ => is_one_of(name, &MISSING) || (is_among_numbers && is_one_of(name, &MISSING_NUMBER)),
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
    fn classes(&self, own: Option<&Labels>) -> Vec<String> {
        if let Some(Labels::Classes(own)) = own {
            let is_nameless = own.len() == self.rows.len() && own.iter().all(|name| name.starts_with("LABEL_"));
            let find = if is_nameless { position } else { by_name };
            if self.rows.keys().all(|name| find(own, name).is_some()) {
                return own.clone();
            }
        }
        let mut names: Vec<_> = self.rows.keys().cloned().collect();
        if self.word.is_none() {
            let value = |name: &str| number(name).unwrap_or_default();
            names.sort_by(|first, second| value(first).total_cmp(&value(second)));
        }
        names
    }
}

impl Outputs {
    /// `None` if the label is a missing value.
    pub(super) fn label(&self, written: &str) -> Option<Label> {
        let name = canonical(written);
        if self.labels == Labels::Value {
            number(&name).map(|value| Label::Value(value as f32))
        } else {
            self.classes.get(&name).map(|class| Label::Class(*class))
        }
    }
}
