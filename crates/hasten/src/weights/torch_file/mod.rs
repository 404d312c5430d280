//! The tensors of a file that `torch.save` wrote, found without running anything in it.

mod archive;
mod cursor;
mod objects;
mod pickle;
mod views;

use std::collections::BTreeMap;
use std::path::Path;

use self::cursor::Cursor;
use self::objects::Object;
use self::pickle::Pickle;
use self::views::Storages;
use super::stored::StoredTensor;
use crate::{Result, refuse};

/// The number that the first pickle of the legacy format from before PyTorch 1.6 holds.
const LEGACY_MAGIC: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// The pickles of the magic number, a version and a description of the machine.
const LEGACY_HEADERS: usize = 3;
const MAX_TENSORS: usize = 50_000;

enum ParseError {
    Damage(String),
    /// A function or class that is not on the allow-list.
    Global(String),
    NoTensors,
}

impl<T: Into<String>> From<T> for ParseError {
    fn from(damage: T) -> Self {
        Self::Damage(damage.into())
    }
}

type Parsed<T> = std::result::Result<T, ParseError>;

pub(super) fn is_torch_file(file: &[u8]) -> bool {
    file.starts_with(archive::ENTRY) || file.windows(LEGACY_MAGIC.len()).take(16).any(|bytes| bytes == LEGACY_MAGIC)
}

pub(super) fn index(path: &Path, file: &[u8]) -> Result<BTreeMap<String, StoredTensor>> {
    let path = path.display();
    let contents = if file.starts_with(archive::ENTRY) { read_archive(file) } else { read_legacy(file) };
    match contents.and_then(|(pickle, storages)| tensors(&pickle, &storages)) {
        Ok(tensors) => Ok(tensors),
        Err(ParseError::Damage(damage)) => {
            refuse!("{path} is not a whole PyTorch file: {damage}. Download or save it again.")
        }
        Err(ParseError::Global(name)) => refuse!(
            "{path} asks for the Python object {name:?}, and hasten runs no code from a weight file. If you trust the \
             file, load it in Python and save it as safetensors."
        ),
        Err(ParseError::NoTensors) => refuse!(
            "{path} is not a dictionary of tensors. If it is a training checkpoint, save only the model's state_dict()."
        ),
    }
}

fn read_archive(file: &[u8]) -> Parsed<(Pickle<'_>, Storages<'_>)> {
    let entries = archive::entries(file)?;
    let entry_range = |name: &str| entries.get(name).cloned().ok_or_else(|| format!("it has no {name:?}"));
    if entry_range("byteorder").is_ok_and(|order| file[order] != *b"little") {
        return Err("its numbers are big-endian".into());
    }
    let pickle = pickle::read(&mut Cursor::new(&file[entry_range("data.pkl")?], 0))?;
    let storages =
        pickle.storages.keys().map(|&key| Ok((key, entry_range(&format!("data/{key}"))?))).collect::<Parsed<_>>()?;
    Ok((pickle, storages))
}

/// After the headers come the object, a list of its storages' keys, and each of those with its length in elements.
fn read_legacy(file: &[u8]) -> Parsed<(Pickle<'_>, Storages<'_>)> {
    let mut input = Cursor::new(file, 0);
    for _ in 0..LEGACY_HEADERS {
        pickle::read(&mut input)?;
    }
    let pickle = pickle::read(&mut input)?;
    let keys = pickle::read(&mut input)?;
    let mut storages = Storages::new();
    for key in keys.root.items(&keys.heap)? {
        let known = if let Object::Text(key) = key { pickle.storages.get_key_value(key) } else { None };
        let (&key, dtype) = known.ok_or("it lists a storage that no tensor uses")?;
        let length = input.number(8)?.saturating_mul(dtype.bitsize() / 8);
        storages.insert(key, input.skip(length)?);
    }
    Ok((pickle, storages))
}

/// The tensors of a `state_dict`. Entries that are not tensors are passed over.
fn tensors(Pickle { root, heap, .. }: &Pickle, storages: &Storages) -> Parsed<BTreeMap<String, StoredTensor>> {
    let &Object::Dictionary(entries) = root else { return Err(ParseError::NoTensors) };
    if heap[entries].len() > 2 * MAX_TENSORS {
        return Err(format!("it has more than {MAX_TENSORS} tensors").into());
    }
    let mut tensors = BTreeMap::new();
    for entry in heap[entries].chunks(2) {
        if let &[Object::Text(name), Object::Tensor(arguments)] = entry {
            let Some(stored) = views::locate(&heap[arguments], heap, storages) else {
                return Err(format!("the tensor {name:?} does not fit its storage").into());
            };
            tensors.insert(name.to_owned(), stored);
        }
    }
    if tensors.is_empty() { Err(ParseError::NoTensors) } else { Ok(tensors) }
}
