//! A built-in recipe cannot know the user's file, so the columns that it names hold only for a file that has them.

use std::path::Path;

use hasten::Result;
use hasten_data::Records;

use crate::Options;
use crate::data::columns::find;

impl Options {
    /// `typed` has the user's own options, whose columns always stay.
    pub(super) fn drop_absent_columns(&mut self, typed: &Self) -> Result<()> {
        if typed.has("source") || typed.has("target") {
            return Ok(());
        }
        let first_value = |key: &str| self.values.get(key).and_then(|values| values.first());
        let (Some(source), Some(data)) = (first_value("source"), first_value("data")) else { return Ok(()) };
        // A pipe can be read only once. What is wrong with a file is said when the run reads it.
        let path = Path::new(data);
        if !path.is_file() && !path.is_dir() {
            return Ok(());
        }
        let rows = self.parse()?.rows;
        let records = Records::open(path, &rows.file_options(rows.split.as_ref()));
        let Some(first) = records.ok().and_then(|mut records| records.next()?.ok()?.record.ok()) else { return Ok(()) };

        let source = source.to_string_lossy().into_owned();
        if find(&first, &source).is_none() && find(&first, "translation").is_none() {
            self.values.retain(|key, _| key != "source" && key != "target");
            self.config_lines.push(format!("Notice: the data has no `{source}`, so the recipe's columns are left out"));
        }
        Ok(())
    }
}
