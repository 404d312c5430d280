//! Tokenized items, in memory while they are few and then in a file that has no name.

use std::cell::RefCell;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::rc::Rc;

use hasten::torch::Setup;
use hasten::{Dataset, Error, Result};
use hasten_models::Example;
use tempfile::SpooledTempFile;

use super::Item;
use super::labels::Outputs;

const IN_MEMORY: usize = 2 << 20;

pub(crate) struct Writer {
    /// The items in MessagePack, and where each starts and the last ends.
    files: [BufWriter<SpooledTempFile>; 2],
    count: usize,
    end: u64,
}

/// A clone reads the same files.
#[derive(Clone)]
pub(crate) struct Items {
    files: Rc<RefCell<[SpooledTempFile; 2]>>,
    count: usize,
    pub(crate) outputs: Option<Rc<Outputs>>,
}

pub(super) fn failure(error: &std::io::Error) -> Error {
    Error::Other(
        format!(
            "cannot keep the tokenized data: {error}. Make room in hasten's cache, or point HASTEN_CACHE elsewhere."
        )
        .into(),
    )
}

/// The temporary folder is often in memory. It serves where the cache is part of a read-only image.
pub(super) fn temporary_file() -> SpooledTempFile {
    let cache = Setup::from_env().ok().map(|setup| setup.cache().to_owned());
    let cache = cache.filter(|folder| tempfile::tempfile_in(folder).is_ok());
    tempfile::spooled_tempfile_in(IN_MEMORY, cache.unwrap_or_else(std::env::temp_dir))
}

impl Writer {
    pub(crate) fn new() -> Result<Self> {
        let mut files = [temporary_file(), temporary_file()].map(BufWriter::new);
        files[1].write_all(&0_u64.to_le_bytes())?;
        Ok(Self { files, count: 0, end: 0 })
    }

    pub(crate) fn push(&mut self, sequences: &[Example], note: &str, place: &str) -> Result<()> {
        let bytes = rmp_serde::to_vec(&(sequences, note, place)).map_err(std::io::Error::other)?;
        self.count += 1;
        self.end += bytes.len() as u64;
        let [items, index] = &mut self.files;
        items.write_all(&bytes).and_then(|()| index.write_all(&self.end.to_le_bytes())).map_err(|error| failure(&error))
    }

    pub(crate) fn finish(self, outputs: Option<Outputs>) -> Result<Items> {
        let [items, index] = self.files.map(|file| file.into_inner().map_err(|error| failure(error.error())));
        Ok(Items { files: Rc::new(RefCell::new([items?, index?])), count: self.count, outputs: outputs.map(Rc::new) })
    }
}

impl Dataset for Items {
    type Example = Item;

    fn count(&self) -> usize {
        self.count
    }

    fn example(&self, position: usize) -> Result<Item> {
        let [items, index] = &mut *self.files.borrow_mut();
        let mut bounds = [[0; 8]; 2];
        index.seek(SeekFrom::Start(8 * position as u64))?;
        index.read_exact(bounds.as_flattened_mut())?;
        let [start, end] = bounds.map(u64::from_le_bytes);
        let mut bytes = vec![0; (end - start) as usize];
        items.seek(SeekFrom::Start(start))?;
        items.read_exact(&mut bytes)?;

        let (sequences, note, place) = rmp_serde::from_slice(&bytes).map_err(std::io::Error::other)?;
        let mut item = Item { index: position, sequences, note, place, ..Item::default() };
        if let Some(outputs) = &self.outputs {
            item.sequences[0].label = outputs.label(&item.note);
        }
        Ok(item)
    }
}
