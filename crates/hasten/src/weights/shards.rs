//! Writing a model's weights as transformers does: one file, or shards with an index.

use std::ops::Range;
use std::path::Path;

use serde_json::{Map, json};

use super::write::{Entry, write_tensors};
use crate::{Result, Tensor};

/// What the Hub advises, and so what other tools expect of a file.
pub const DEFAULT_MAX_SHARD_SIZE: u64 = 5_000_000_000;
const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

/// Writes `model.safetensors` in `folder`, or shards and their index if the tensors exceed `max_shard_size` bytes.
///
/// The tensors come in the order of their entries, and none is split. The weights of an earlier save stay until the new
/// ones are whole, and are then removed.
pub fn write_shards(
    folder: &Path,
    entries: &[Entry],
    tensors: &mut dyn Iterator<Item = Result<Tensor>>,
    max_shard_size: u64,
) -> Result<()> {
    let shards = plan_shards(entries, max_shard_size);
    if shards.len() == 1 {
        write_tensors(&folder.join(SINGLE_FILE), entries, tensors)?;
        return remove_other_weights(folder, &[SINGLE_FILE.to_owned()]);
    }

    let staging = tempfile::Builder::new().prefix(".partial-shards-").tempdir_in(folder)?;
    let mut file_names = Vec::new();
    let mut weight_map = Map::new();
    for (index, shard) in shards.iter().enumerate() {
        let file_name = format!("model-{:05}-of-{:05}.safetensors", index + 1, shards.len());
        let shard_entries = &entries[shard.clone()];
        write_tensors(&staging.path().join(&file_name), shard_entries, &mut tensors.take(shard.len()))?;
        for entry in shard_entries {
            weight_map.insert(entry.name.clone(), json!(file_name));
        }
        file_names.push(file_name);
    }
    let total_size: u64 = entries.iter().map(size_in_bytes).sum();
    let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
    fs_err::write(staging.path().join(INDEX_FILE), format!("{index:#}\n"))?;
    fs_err::File::open(staging.path().join(INDEX_FILE))?.sync_all()?;
    file_names.push(INDEX_FILE.to_owned());

    // The old index goes first and the new one comes last, so that no index ever names the shards of two saves.
    if folder.join(INDEX_FILE).exists() {
        fs_err::remove_file(folder.join(INDEX_FILE))?;
    }
    for file_name in &file_names {
        fs_err::rename(staging.path().join(file_name), folder.join(file_name))?;
    }
    remove_other_weights(folder, &file_names)
}

fn size_in_bytes(entry: &Entry) -> u64 {
    (entry.shape.iter().product::<usize>() * entry.dtype.size()) as u64
}

/// The entries of each shard. A tensor above the limit has a shard to itself.
fn plan_shards(entries: &[Entry], max_shard_size: u64) -> Vec<Range<usize>> {
    let mut shards = Vec::new();
    let mut start = 0;
    let mut shard_size = 0;
    for (index, entry) in entries.iter().enumerate() {
        let size = size_in_bytes(entry);
        if index > start && shard_size + size > max_shard_size {
            shards.push(start..index);
            start = index;
            shard_size = 0;
        }
        shard_size += size;
    }
    shards.push(start..entries.len());
    shards
}

/// An old single file would be loaded in place of new shards, and old shards would only take space.
fn remove_other_weights(folder: &Path, kept: &[String]) -> Result<()> {
    for file in fs_err::read_dir(folder)? {
        let file = file?;
        let name = file.file_name().to_string_lossy().into_owned();
        let is_weights = name == SINGLE_FILE || name == INDEX_FILE || is_shard(&name);
        if is_weights && !kept.contains(&name) {
            fs_err::remove_file(file.path())?;
        }
    }
    Ok(())
}

fn is_shard(file_name: &str) -> bool {
    let Some(rest) = file_name.strip_prefix("model-") else { return false };
    let Some(numbers) = rest.strip_suffix(".safetensors") else { return false };
    let Some((index, count)) = numbers.split_once("-of-") else { return false };
    index.parse::<u32>().is_ok() && count.parse::<u32>().is_ok()
}
