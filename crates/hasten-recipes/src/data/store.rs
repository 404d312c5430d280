//! Tokenized examples, in memory while they are few and then in a file that has no name.

use std::cell::RefCell;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};

use hasten::torch::Setup;
use hasten::{Dataset, Error, Result};
use hasten_models::Example;
use tempfile::SpooledTempFile;

use super::labels::{Outputs, Provisional};

const IN_MEMORY: usize = 2 << 20;
/// The lengths of the source and the target, and the label's two words. The untrained stretches come last.
const HEADER_WORDS: usize = 4;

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

    pub(super) fn push(
        &mut self,
        Example { source, target, untrained, .. }: &Example,
        (class, value): Provisional,
    ) -> Result<()> {
        let header = [source.len() as u32, target.len() as u32, class, value.to_bits()];
        let stretches = untrained.iter().flat_map(|stretch| [stretch.start as u32, stretch.end as u32]);
        let bytes: Vec<u8> =
            header.iter().chain(source).chain(target).copied().chain(stretches).flat_map(u32::to_le_bytes).collect();
        (self.count, self.end) = (self.count + 1, self.end + bytes.len() as u64);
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

impl Dataset for Examples {
    type Example = Example;

    fn count(&self) -> usize {
        self.count
    }

    fn example(&self, position: usize) -> Result<Example> {
        let [examples, index] = &mut *self.files.borrow_mut();
        let mut bounds = [[0; 8]; 2];
        index.seek(SeekFrom::Start(8 * position as u64))?;
        index.read_exact(bounds.as_flattened_mut())?;
        let [start, end] = bounds.map(u64::from_le_bytes);
        let mut bytes = vec![[0; 4]; (end - start) as usize / 4];
        examples.seek(SeekFrom::Start(start))?;
        examples.read_exact(bytes.as_flattened_mut())?;

        let words: Vec<u32> = bytes.into_iter().map(u32::from_le_bytes).collect();
        let (header, rest) = words.split_at(HEADER_WORDS);
        let (source, rest) = rest.split_at(header[0] as usize);
        let (target, stretches) = rest.split_at(header[1] as usize);
        let mut example = Example::new(source.to_vec(), target.to_vec());
        example.untrained = stretches.chunks(2).map(|ends| ends[0] as usize..ends[1] as usize).collect();
        example.label = self.outputs.as_ref().map(|outputs| outputs.label((header[2], f32::from_bits(header[3]))));
        Ok(example)
    }
}
