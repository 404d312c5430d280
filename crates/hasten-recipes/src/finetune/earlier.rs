//! What the checkpoint that a run is about to resume says of that run, which the plan needs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use hasten::{Checkpoints, Error, Group};
use serde::{Deserialize, Serialize};

use super::flags::Flags;
use super::identity::{DATA, DECAYED, DECAYED_MATRICES, ENCODING, STARTED, TRAINED_TOKENS};
use super::output::CHECKPOINTS;
use crate::data::{Data, Division};
use crate::{Options, describe_with_flags};

#[derive(Deserialize, Serialize)]
pub(super) struct EarlierRun {
    checkpoint: PathBuf,
    stated: BTreeMap<String, String>,
}

impl EarlierRun {
    /// `None` unless the run resumes. What is wrong with a checkpoint is said when it is loaded.
    pub(super) fn find(flags: &Flags, group: &Group) -> Result<Option<Self>, Error> {
        if !flags.resume {
            return Ok(None);
        }
        let own = if group.is_main() { Self::read(flags) } else { None };
        if group.size() == 1 { Ok(own) } else { group.broadcast_value(&own, 0) }
    }

    fn read(flags: &Flags) -> Option<Self> {
        let (checkpoint, stated) = Checkpoints::new(flags.output.as_ref()?.join(CHECKPOINTS)).newest_description()?;
        Some(Self { checkpoint, stated })
    }

    pub(super) fn batch_size(&self) -> Option<usize> {
        self.stated.get("batch size")?.parse().ok().filter(|size| *size > 0)
    }

    pub(super) fn steps(&self) -> Option<usize> {
        self.stated.get("number of steps")?.parse().ok()
    }

    pub(super) fn lr(&self) -> Option<f64> {
        self.stated.get("update rule")?.strip_prefix("lr ")?.split(',').next()?.parse().ok()
    }

    pub(super) fn decays_all(&self) -> bool {
        self.stated.get(DECAYED).is_none_or(|decayed| decayed != DECAYED_MATRICES)
    }

    pub(super) fn started(&self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(self.stated.get(STARTED)?.parse().ok()?))
    }

    pub(super) fn trained_tokens(&self) -> Vec<u32> {
        self.stated.get(TRAINED_TOKENS).and_then(|list| serde_json::from_str(list).ok()).unwrap_or_default()
    }

    /// Refuses to go on with a run whose tokens an earlier hasten made otherwise. `data` is what this one makes.
    pub(super) fn check_tokens(&self, data: Result<Division, Error>, options: &Options) -> Result<Division, Error> {
        if self.stated.contains_key(ENCODING) {
            return data;
        }
        let cause = match data {
            Ok(data) if self.stated.get(DATA).is_none_or(|digest| *digest == data.training.survey.digest()) => {
                return Ok(data);
            }
            Ok(data) => format!(
                "the data has changed: it gives other tokens than the run was trained on. If the file and the options \
                 are still the same, that is because the hasten that began the run {}.",
                old_fault(&data.training)
            ),
            Err(refusal @ Error::Refused(_)) => {
                format!("this hasten refuses its data:\n{}", describe_with_flags(&refusal))
            }
            Err(other) => return Err(other),
        };
        Err(Error::refused(format!(
            "cannot resume from {}, because {cause}\nThe checkpoint is whole. To go on from its weights, with a new \
             optimizer and schedule:\n{}",
            self.checkpoint.display(),
            self.commands_to_continue(options)?
        )))
    }

    /// The commands that turn the checkpoint into a model, and train that model with the same options.
    fn commands_to_continue(&self, options: &Options) -> Result<String, Error> {
        // The checkpoint is `OUTPUT/checkpoints/step-N`.
        let output = self.checkpoint.ancestors().nth(2).unwrap_or(&self.checkpoint).display();
        let step = self.checkpoint.file_name().unwrap_or_default().display();
        let weights = format!("{output}-{step}");
        // The checkpoint names its model as it was then, perhaps by a path from another working folder.
        let model_flag = match options.values.get("model").and_then(|names| names.first()) {
            Some(name) => format!(" --model={}", for_shell(&name.to_string_lossy())),
            None => String::new(),
        };
        let mut next = options.clone();
        next.set("model", [&weights])?;
        next.set("output", [format!("{output}-continued")])?;
        next.values.remove("resume");
        Ok(format!(
            "  hasten merge-weights {} {}{model_flag}\n  hasten finetune {}",
            for_shell(&self.checkpoint.to_string_lossy()),
            for_shell(&weights),
            as_flags(&next)
        ))
    }
}

fn old_fault(data: &Data) -> &'static str {
    if data.labels().is_some() {
        "took missing labels for classes, or a special token's spelling for that token"
    } else if data.is_text {
        "cut long documents, took each line of Markdown for one, or did not tokenize them as transformers does"
    } else {
        "left out parts of records, or did not follow the chat template and the tokenizer as transformers does"
    }
}

fn as_flags(options: &Options) -> String {
    let mut flags = Vec::new();
    for (key, values) in &options.values {
        let key = key.replace('_', "-");
        flags.extend(values.iter().map(|value| format!("--{key}={}", for_shell(&value.to_string_lossy()))));
    }
    flags.join(" ")
}

fn for_shell(text: &str) -> String {
    shlex::try_quote(text).unwrap_or(text.into()).into_owned()
}
