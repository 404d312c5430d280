//! What a record holds that does not reach the model as it was written. Each kind is counted, and said once.

use std::collections::{BTreeMap, BTreeSet};

use hasten_data::counted;
use serde::{Deserialize, Serialize};

use crate::finetune::announce::say;

/// Names come from the file, so there could be as many as records.
const MOST_KINDS: usize = 200;
pub(crate) const MOST_NAMED: usize = 12;

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) enum Remark {
    /// The chat template leaves this part of the record out.
    Unshown(Unshown),
    /// A message's part of this type, which is not text.
    Part(String),
    /// A message's field that neither hasten nor the template uses.
    Field(String),
    /// Messages that no answer follows.
    Unanswered,
    BlankAnswer,
    /// A column that bears on what the record means, and is not used.
    MeaningfulColumn(String),
    /// Whitespace of this kind, which the tokenizer turns into one space.
    Flattened(String),
    UnknownCharacter(char),
    /// Any other column that is not used.
    Column(String),
    /// A text spells a special token.
    Quoted,
    /// The chosen and the rejected answer give the same tokens.
    SameAnswers,
    /// The two answers do not begin with one prompt, and no column gives it.
    NoSharedPrompt,
    /// A prompt has more tokens than an example may.
    LongPrompt,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) enum Unshown {
    System,
    UserText,
    Reasoning,
    /// The answer holds a second `</think>`, and the template keeps only what follows the last.
    PartOfAnswer,
    Calls,
    TextBesideCalls,
    ToolReplies,
    Tools,
    /// No `{% generation %}` block holds the answer.
    UnmarkedAnswer,
}

/// The remarks on one record.
pub(crate) type Remarks = BTreeSet<Remark>;

/// How many records have each remark.
#[derive(Default)]
pub(crate) struct Tally(BTreeMap<Remark, usize>);

impl Tally {
    pub(super) fn add(&mut self, remarks: Remarks) {
        for remark in remarks {
            let is_open_ended = matches!(
                remark,
                Remark::Column(_)
                    | Remark::MeaningfulColumn(_)
                    | Remark::Field(_)
                    | Remark::Part(_)
                    | Remark::UnknownCharacter(_)
            );
            if !is_open_ended || self.0.len() < MOST_KINDS || self.0.contains_key(&remark) {
                *self.0.entry(remark).or_default() += 1;
            }
        }
    }

    /// The characters that the tokenizer does not know, as a list.
    pub(crate) fn unknown_characters(&self) -> Option<String> {
        let characters = self.0.keys().filter_map(|remark| match remark {
            Remark::UnknownCharacter(character) => Some(format!("{character:?}")),
            _ => None,
        });
        list(characters.collect(), MOST_NAMED)
    }

    pub(crate) fn announce(&self) {
        let mut columns = Vec::new();
        let mut fields = Vec::new();
        for (remark, &count) in &self.0 {
            let records = counted(count, "record");
            match remark {
                Remark::Unshown(what) => say(format_args!("Warning: {}", what.describe(&records))),
                Remark::Part(kind) => say(format_args!(
                    "Warning: parts of the type `{kind}` are left out of {records}, because only text is trained on"
                )),
                Remark::Unanswered => {
                    say(format_args!(
                        "Warning: the last messages are left out of {records}, as no answer follows them"
                    ));
                }
                Remark::BlankAnswer => say(format_args!("Warning: a blank answer is not trained in {records}")),
                Remark::MeaningfulColumn(name) => say(format_args!(
                    "Warning: `{name}` is not used, so what it says is lost in {records}. --source and --target name \
                     the columns to train on."
                )),
                Remark::Flattened(what) => say(format_args!(
                    "Warning: the tokenizer loses {what}, in {records}, so the model can neither read nor write them"
                )),
                Remark::Quoted => {
                    say(format_args!("Notice: a special token is spelled out in {records}, and stays plain text"));
                }
                Remark::SameAnswers => say(format_args!(
                    "Warning: the two answers are the same within --max-length in {records}, which teaches nothing"
                )),
                Remark::NoSharedPrompt => say(format_args!(
                    "Warning: the two answers do not follow one prompt in {records}. If another column has it, pass \
                     --source COLUMN."
                )),
                Remark::LongPrompt => say(format_args!("Warning: the prompt is longer than --max-length in {records}")),
                Remark::Column(name) => columns.push(format!("`{name}` ({records})")),
                Remark::Field(name) => fields.push(format!("`{name}` ({records})")),
                Remark::UnknownCharacter(_) => {}
            }
        }
        if let Some(fields) = list(fields, MOST_NAMED) {
            say(format_args!("Warning: these fields of messages are not used: {fields}"));
        }
        if let Some(columns) = list(columns, MOST_NAMED) {
            say(format_args!("Notice: these columns are not used: {columns}"));
        }
    }
}

impl Unshown {
    fn describe(self, records: &str) -> String {
        let what = match self {
            Self::System => "the system prompt is",
            Self::UserText => "a user's message is",
            Self::Reasoning => "the reasoning is",
            Self::PartOfAnswer => "part of an answer is",
            Self::Calls => "calls of tools are",
            Self::TextBesideCalls => "the text beside a call of a tool is",
            Self::ToolReplies => "replies of tools are",
            Self::Tools => "the tools' definitions are",
            Self::UnmarkedAnswer => {
                return format!(
                    "an answer or its reasoning is not trained in {records}, because no {{% generation %}} block holds it"
                );
            }
        };
        format!("{what} left out of {records}, because the chat template does not show that. See --chat-template.")
    }
}

/// The subject and verb of a passive sentence.
pub(crate) fn records_were(count: usize) -> String {
    if count == 1 { "1 record was".to_owned() } else { format!("{count} records were") }
}

/// The first `most` items, with commas between. `None` if there are none.
pub(crate) fn list(mut items: Vec<String>, most: usize) -> Option<String> {
    let more = items.len().saturating_sub(most);
    items.truncate(most);
    if items.is_empty() {
        return None;
    }
    let named = items.join(", ");
    Some(if more == 0 { named } else { format!("{named} and {more} more") })
}
