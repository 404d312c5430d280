//! Keeping what runs have written out of the data, as with `--data . --output out`.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hasten::{Result, refuse};
use hasten_data::{OutputFilter, ReadOptions};
use hasten_models::is_model_file;

use super::completions::is_completions_file;
use super::metrics::{self, METRICS, PREVIOUS_METRICS};
use super::pages::PAGE_NAMES;
use super::record::RECORD;
use super::{CHECKPOINTS, TENSORBOARD};
use crate::finetune::flags::Flags;

/// A folder with one of these holds a model or a run.
const MARKS: [&str; 5] =
    [RECORD, "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "pytorch_model.bin"];

impl Flags {
    /// How to read the run's data.
    pub(in crate::finetune) fn file_options(&self) -> ReadOptions {
        let mut options = self.rows.file_options(None);
        options.is_output = Some(output_filter(self.output.as_deref()));
        options
    }
}

/// Skips the folders of models and runs below the data's folder, a run's files among the data, and this command's log.
pub(crate) fn output_filter(output: Option<&Path>) -> OutputFilter {
    let output = output.and_then(|folder| folder.canonicalize().ok());
    let streams = [std::io::stdout().as_fd(), std::io::stderr().as_fd()].map(|stream| {
        let metadata = std::fs::File::from(stream.try_clone_to_owned().ok()?).metadata().ok()?;
        Some((metadata.dev(), metadata.ino()))
    });
    OutputFilter::new(move |root, file| {
        let is_run_folder = |folder: &Path| {
            MARKS.iter().any(|name| folder.join(name).exists())
                || metrics::has_metrics(folder)
                || (output.is_some() && folder.canonicalize().ok() == output)
        };
        let depth = file.strip_prefix(root).map_or(0, |below| below.components().count());
        file.ancestors().take(depth).skip(1).any(is_run_folder)
            || is_written_by_a_run(file, is_run_folder)
            || (depth > 1 && is_completions_file(file))
            || file.metadata().is_ok_and(|metadata| streams.contains(&Some((metadata.dev(), metadata.ino()))))
    })
}

/// Refuses a data file that the run itself would write.
pub(super) fn check_is_not_output(flag: &str, file: &Path, output: &Path) -> Result<()> {
    if let Ok(output) = output.canonicalize()
        && file.is_file()
        && is_written_by_a_run(file, |folder| folder == output)
    {
        refuse!(
            "{flag} is {}, where the run writes its output. Rename it, or choose another --output.",
            file.display()
        );
    }
    Ok(())
}

/// Whether the file, or the one that it links to, has a name that a run gives to its output.
fn is_written_by_a_run(file: &Path, is_run_folder: impl Fn(&Path) -> bool) -> bool {
    let Ok(file) = file.canonicalize() else { return false };
    file.ancestors().any(|path| {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        is_output_name(name) && path.parent().is_some_and(&is_run_folder)
    })
}

fn is_output_name(name: &str) -> bool {
    let name = name.rsplit_once(".bak").map_or(name, |(original, _)| original);
    is_model_file(name)
        || [METRICS, PREVIOUS_METRICS, CHECKPOINTS, TENSORBOARD, "wandb"].contains(&name)
        || PAGE_NAMES.contains(&name)
}
