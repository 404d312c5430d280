//! A config of torchtune, Axolotl or LLaMA-Factory, as the layer beneath the user's own options.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{ErrorKind, Read};
use std::path::Path;

use clap::ArgMatches;
use hasten::{Error, Result};
use hasten_configs::{Context, Tool};
use serde_json::{Map, Value};

use super::announce::say;
use super::options::all_of;
use super::processes::job_size;
use crate::Options;
use crate::remedies::refusal_at;

const LARGEST_JSON: u64 = 16 << 20;

impl Options {
    /// An override is hasten's if its key is an option, unless the tool has that key with its own meaning.
    pub(super) fn apply_translated_and_typed(
        &mut self,
        name: &str,
        tool: Tool,
        entries: Map<String, Value>,
        flags: &ArgMatches,
        overrides: &[String],
    ) -> Result<()> {
        let is_ours = |assignment: &String| {
            assignment.split_once('=').is_some_and(|(key, value)| {
                Self::check_key(key).is_ok() && !tool.claims_override(&key.replace('-', "_"), value)
            })
        };
        let (ours, theirs): (Vec<_>, Vec<_>) = overrides.iter().cloned().partition(is_ours);
        let typed = self.apply_typed(flags, &ours);
        // The tool's overrides win over flags too.
        for (key, _) in theirs.iter().filter_map(|assignment| assignment.split_once('=')) {
            self.values.remove(&key.replace('-', "_"));
        }
        all_of([typed, self.apply_translated(name, tool, entries, &theirs)])
    }

    /// Sets the options that the config comes to, but for those that are set already.
    pub(super) fn apply_translated(
        &mut self,
        name: &str,
        tool: Tool,
        entries: Map<String, Value>,
        overrides: &[String],
    ) -> Result<()> {
        let as_texts = |values: &[OsString]| values.iter().map(|value| value.to_string_lossy().into_owned()).collect();
        let given: BTreeMap<_, _> = self.values.iter().map(|(key, values)| (key.clone(), as_texts(values))).collect();
        let processes = job_size(self.parse()?.engine.num_processes)?;
        let translation =
            tool.translate(entries, overrides, &Context { options: &given, processes, read_json: &read_json });

        let mut outcomes: Vec<_> =
            translation.problems.iter().map(|problem| Err(Error::refused(problem.clone()))).collect();
        for setting in &translation.settings {
            let outcome = self.set(setting.option, &setting.values);
            self.config_keys.insert(setting.option, setting.key.clone());
            outcomes.push(outcome.map_err(|error| refusal_at(format_args!("`{}`", setting.key), error)));
        }
        if outcomes.iter().any(Result::is_err) {
            let heading = format!(
                "{name} is a config of {tool} that hasten cannot follow. Change each key below with key=value, or \
                 remove it with '~key'."
            );
            return all_of([Err(Error::refused(heading))].into_iter().chain(outcomes));
        }
        self.config_lines.push(format!("Config: {name} is {tool}'s, and a key that is not set has {tool}'s default"));
        self.config_lines.extend(translation.lines.iter().map(|line| format!("  {line}")));
        self.config_lines.extend(translation.notices.iter().map(|notice| format!("Notice: {notice}")));
        Ok(())
    }

    pub(super) fn announce_config(&self) {
        for line in &self.config_lines {
            say(line);
        }
    }
}

fn read_json(path: &Path) -> Result<Option<Value>, String> {
    let mut bytes = Vec::new();
    match fs_err::File::open(path).and_then(|file| file.take(LARGEST_JSON).read_to_end(&mut bytes)) {
        Ok(_) => serde_json::from_slice(&bytes).map_err(|error| format!("{} is not JSON: {error}", path.display())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.to_string()),
    }
}
