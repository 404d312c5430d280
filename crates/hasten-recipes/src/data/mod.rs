//! From a user's file to examples. Every row is checked before training starts.

mod advice;
mod builder;
mod chat;
mod class_names;
pub(crate) mod columns;
mod conversation;
pub(crate) mod dialogue;
mod division;
mod duplicates;
mod encode;
mod encode_preference;
mod file;
pub(crate) mod flags;
mod held_out_share;
mod hub_source;
mod item;
mod label_flags;
mod label_list;
mod label_source;
mod labels;
mod losses;
mod message;
mod mixture;
mod multi_label;
mod numeric_columns;
mod preference;
mod prompt_source;
pub(crate) mod prompts;
mod record_kind;
mod record_tokenizer;
pub(crate) mod remarks;
mod rows;
mod shape;
mod source;
mod sources;
mod split;
mod store;
mod survey;
mod token_cache;
mod unused;

use std::collections::BTreeSet;

use hasten::{Dataset, Result};
use hasten_data::Record;
use hasten_models::{Example, Labels, Pretrained};

pub(crate) use self::advice::FileFlag;
pub(crate) use self::chat::plain_template;
pub(crate) use self::columns::shortened;
pub(crate) use self::division::{Division, DivisionFlags};
pub(crate) use self::file::DataFile;
pub(crate) use self::flags::Reading;
pub(crate) use self::item::{Item, sequences_of};
pub(crate) use self::labels::Expected;
pub(crate) use self::labels::Outputs;
pub(crate) use self::numeric_columns::with_numbers;
pub(crate) use self::preference::{NamedColumns, preference_columns};
pub(crate) use self::prompt_source::PromptRecord;
pub(crate) use self::record_kind::{GOOD, RecordKind};
pub(crate) use self::rows::is_pipe;
use self::shape::Shape;
pub(crate) use self::source::{Columns, DatasetFlags, Source};
pub(crate) use self::sources::Sources;
pub(crate) use self::store::{Items, Writer as ItemsWriter};
pub(crate) use self::survey::{Counts, Survey};

pub(crate) struct Data {
    pub(crate) items: Items,
    pub(crate) records: RecordKind,
    pub(crate) survey: Survey,
    /// What is trained, in words.
    pub(crate) description: String,
    /// Whether conversations were written out with no template.
    pub(crate) is_plain_chat: bool,
    /// Whether each record is one text, with no prompt.
    pub(crate) is_text: bool,
    pub(crate) columns: (Vec<String>, Option<String>),
    /// Of prompts from a CSV file, the columns that hold only numbers.
    pub(crate) numeric_columns: BTreeSet<String>,
}

/// The column that says whether a record's answer is good, if the record has both.
pub(crate) fn rating_column(record: &Record, model: &Pretrained) -> Option<&'static str> {
    let column = preference::verdict_column(record)?;
    Shape::finds_answer(record, model).then_some(column)
}

impl Data {
    pub(crate) fn labels(&self) -> Option<&Labels> {
        self.items.outputs.as_ref().map(|outputs| &outputs.labels)
    }

    pub(crate) fn longest(&self) -> Result<Item> {
        self.items.example(self.survey.longest)
    }

    pub(crate) fn first_record(&self) -> Result<Vec<Example>> {
        let items = (0..self.survey.of_first_record).map(|position| self.items.example(position));
        Ok(sequences_of(&items.collect::<Result<Vec<_>>>()?))
    }
}
