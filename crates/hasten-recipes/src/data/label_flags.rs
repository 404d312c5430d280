//! The flags for examples that have several labels, which `finetune`, `evaluate` and `generate` share.

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use hasten::{Result, refuse};
use hasten_models::Usage;

use super::RecordKind;

#[derive(Clone, Debug, Args)]
#[command(about = None, long_about = None)]
pub(crate) struct LabelFlags {
    /// What stands between a classifier's labels where a cell has several, as in `a;b` [default: what the model was
    /// trained with]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Data")]
    label_separator: Option<String>,
    /// Columns of 0 and 1, with commas between, that each say whether an example has the label of that name
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new(), help_heading = "Data")]
    pub(super) label_columns: Vec<String>,
    /// The probability from which a multi-label classifier gives a label [default: the model's, or 0.5]
    #[arg(long, value_name = "P", value_parser = probability, help_heading = "Data")]
    pub(crate) threshold: Option<f64>,
}

fn probability(text: &str) -> Result<f64, String> {
    match text.trim().parse() {
        Ok(number) if number > 0.0 && number < 1.0 => Ok(number),
        _ => Err("it must be above 0 and below 1".to_owned()),
    }
}

impl LabelFlags {
    /// Puts these flags over what the model was saved with. `usage` already has any `--target`.
    pub(super) fn apply(&self, records: RecordKind, usage: &mut Usage) -> Result<()> {
        let has_columns = !self.label_columns.is_empty();
        let given = [
            ("--label-separator", self.label_separator.is_some()),
            ("--label-columns", has_columns),
            ("--threshold", self.threshold.is_some()),
        ];
        if records != RecordKind::Labelled
            && let Some((flag, _)) = given.into_iter().find(|(_, is_given)| *is_given)
        {
            refuse!("{flag} is for a classifier, such as BERT. Leave it out.");
        }
        let names_one_column = usage.target.is_some() || self.label_separator.is_some();
        if has_columns && names_one_column {
            refuse!("--label-columns names a column for each label. Leave it out, or --target and --label-separator.");
        }
        if has_columns || names_one_column {
            usage.label_columns = self.label_columns.iter().map(|name| name.trim().to_owned()).collect();
        }
        if let Some(separator) = &self.label_separator {
            usage.label_separator = if separator.is_empty() { None } else { Some(separator.clone()) };
        }
        Ok(())
    }
}
