//! Tokenized examples, in memory while they are few and then in a file that has no name.

use std::cell::RefCell;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};

use hasten::torch::Setup;
use hasten::{Dataset, Error, Result};
use hasten_models::Example;
use tempfile::SpooledTempFile;

use super::labels::Outputs;

const IN_MEMORY: usize = 2 << 20;
/// A stored example starts with the lengths of its source, its target and its untrained ranges. Their contents follow,
/// and then the label's text.
const HEADER_WORDS: usize = 3;

pub(super) struct Writer {
    /// The examples, and where each starts and the last ends.
    files: [BufWriter<SpooledTempFile>; 2],
    count: usize,
    end: u64,
}

pub(crate) struct Examples {
    files: RefCell<[SpooledTempFile; 2]>,
    count: usize,
    pub(crate) outputs: Option<Outputs>,
}

fn failure(error: &std::io::Error) -> Error {
    Error::Other(
        format!(
            "cannot keep the tokenized data: {error}. Make room in hasten's cache, or point HASTEN_CACHE elsewhere."
        )
        .into(),
    )
}

impl Writer {
    pub(super) fn new() -> Result<Self> {
        // The temporary folder is often in memory. It serves where the cache is part of a read-only image.
        let cache = Setup::from_env()
            .ok()
            .map(|setup| setup.cache().to_owned())
            .filter(|folder| tempfile::tempfile_in(folder).is_ok());
        let folder = cache.unwrap_or_else(std::env::temp_dir);
        let mut files = [(); 2].map(|()| BufWriter::new(tempfile::spooled_tempfile_in(IN_MEMORY, &folder)));
        files[1].write_all(&0_u64.to_le_bytes())?;
        Ok(Self { files, count: 0, end: 0 })
    }

    pub(super) fn push(&mut self, Example { source, target, untrained, .. }: &Example, label: &str) -> Result<()> {
        let header = [source.len(), target.len(), untrained.len()].map(|length| length as u32);
        let stretches = untrained.iter().flat_map(|stretch| [stretch.start as u32, stretch.end as u32]);
        let words = header.iter().chain(source).chain(target).copied().chain(stretches);
        let bytes: Vec<u8> = words.flat_map(u32::to_le_bytes).chain(label.bytes()).collect();
        self.count += 1;
        self.end += bytes.len() as u64;
        let [examples, index] = &mut self.files;
        examples
            .write_all(&bytes)
            .and_then(|()| index.write_all(&self.end.to_le_bytes()))
            .map_err(|error| failure(&error))
    }

    pub(super) fn finish(self, outputs: Option<Outputs>) -> Result<Examples> {
        let [examples, index] = self.files.map(|file| file.into_inner().map_err(|error| failure(error.error())));
        Ok(Examples { files: RefCell::new([examples?, index?]), count: self.count, outputs })
    }
}

impl Examples {
    pub(super) fn with_written_label(&self, position: usize) -> Result<(Example, String)> {
        let [examples, index] = &mut *self.files.borrow_mut();
        let mut bounds = [[0; 8]; 2];
        index.seek(SeekFrom::Start(8 * position as u64))?;
        index.read_exact(bounds.as_flattened_mut())?;
        let [start, end] = bounds.map(u64::from_le_bytes);
        let mut bytes = vec![0; (end - start) as usize];
        examples.seek(SeekFrom::Start(start))?;
        examples.read_exact(&mut bytes)?;

        let words: Vec<u32> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let (header, rest) = words.split_at(HEADER_WORDS);
        let (source, rest) = rest.split_at(header[0] as usize);
        let (target, rest) = rest.split_at(header[1] as usize);
        let (stretches, rest) = rest.split_at(2 * header[2] as usize);
        let mut example = Example::new(source.to_vec(), target.to_vec());
        example.untrained = stretches.chunks(2).map(|ends| ends[0] as usize..ends[1] as usize).collect();
        let label = String::from_utf8_lossy(&bytes[4 * (words.len() - rest.len())..]);
        Ok((example, label.into_owned()))
    }
}

impl Dataset for Examples {
    type Example = Example;

    fn count(&self) -> usize {
        self.count
    }

    fn example(&self, position: usize) -> Result<Example> {
        let (mut example, written) = self.with_written_label(position)?;
        example.label = self.outputs.as_ref().and_then(|outputs| outputs.label(&written));
        Ok(example)
    }
}
