//! What a file's records became at earlier starts, so that a large file is tokenized once.
//!
//! An entry is one chunk of records, and is named by a digest of those records and of all else that decides their
//! tokens. So it cannot be stale, and a file that has been moved, piped or added to finds its entries too. The file is
//! still read at each start, and gives the same notices.

use std::cell::OnceCell;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hasten::torch::Setup;
use hasten_data::{Row, counted};
use hasten_models::Pretrained;
use rayon::prelude::*;
use rustix::process::geteuid;
use sha2::{Digest, Sha256};

use super::Reading;
use super::encode::Encoded;
use crate::finetune::announce::say;

/// An entry that no run has used for this long is removed.
const LIFETIME: Duration = Duration::from_hours(7 * 24);
const MOST_BYTES: u64 = 16 << 30;
/// A run's entries take at most one part in so many of the disk's free space, which checkpoints may need.
const FREE_SPACE_DIVISOR: u64 = 10;

pub(super) struct TokenCache<'a> {
    model: &'a Pretrained,
    reading: &'a Reading,
    /// What the first records decided about all of them.
    choices: &'a str,
    /// Those of the entries that are there at the start.
    used_bytes: u64,
    /// It is opened for the first full chunk, and is `None` if the cache is off or cannot be used.
    folder: OnceCell<Option<Folder>>,
    reused_records: usize,
    has_stored: bool,
}

struct Folder {
    path: PathBuf,
    /// A digest of all that decides the tokens, but for the records.
    identity: Sha256,
    /// The bytes that this run may still add.
    room: u64,
}

type Outcome = Result<Encoded, String>;

impl<'a> TokenCache<'a> {
    /// Entries expire here, even for a run that keeps none.
    pub(super) fn new(model: &'a Pretrained, reading: &'a Reading, choices: &'a str) -> Self {
        let used_bytes = own_folder().filter(|path| is_private(path)).map_or(0, |path| remove_unused(&path));
        Self { model, reading, choices, used_bytes, folder: OnceCell::new(), reused_records: 0, has_stored: false }
    }

    /// What `encode` makes of each row. A cache that is absent, damaged or full costs only the time to call it.
    pub(super) fn encode(&mut self, rows: &[Row], encode: impl Fn(&Row) -> Outcome + Sync) -> Vec<Outcome> {
        let encode_all = || rows.par_iter().map(&encode).collect::<Vec<_>>();
        self.folder.get_or_init(|| Folder::open(self.model, self.reading, self.choices, self.used_bytes));
        let Some(Some(folder)) = self.folder.get_mut() else { return encode_all() };
        let Some(file) = folder.entry_of(rows) else { return encode_all() };

        // One record is tokenized again, in case the digest has missed something.
        if let Some(stored) = read_entry(&file)
            && stored.len() == rows.len()
            && encode(&rows[0]).as_ref() == Ok(&stored[0])
        {
            self.reused_records += rows.len();
            return stored.into_iter().map(Ok).collect();
        }
        let outcomes = encode_all();
        if let Ok(encoded) = outcomes.iter().map(Result::as_ref).collect::<Result<Vec<_>, _>>()
            && folder.write_entry(&file, &encoded).is_ok()
            && !self.has_stored
        {
            self.has_stored = true;
            say(format_args!(
                "Tokens: kept in {} for the next start, with any texts to score (--cache-tokens=false keeps none)",
                folder.path.display()
            ));
        }
        outcomes
    }

    pub(super) fn announce(&self, file_name: &str) {
        let Some(Some(folder)) = self.folder.get() else { return };
        let path = folder.path.display();
        if self.reused_records > 0 {
            say(format_args!(
                "Tokens: those of {} of {file_name} are from {path}",
                counted(self.reused_records, "record")
            ));
        }
    }
}

impl Folder {
    fn open(model: &Pretrained, reading: &Reading, choices: &str, used_bytes: u64) -> Option<Self> {
        if !reading.caches_tokens {
            return None;
        }
        let identity = identity(model, reading, choices)?;
        let path = own_folder()?;
        fs_err::create_dir_all(path.parent()?).ok()?;
        let _ = std::fs::DirBuilder::new().mode(0o700).create(&path);
        if !is_private(&path) {
            return None;
        }

        let disk = rustix::fs::statvfs(&path).ok()?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let room = MOST_BYTES.saturating_sub(used_bytes).min(free / FREE_SPACE_DIVISOR);
        Some(Self { path, identity, room })
    }

    /// `None` if a row is no record.
    fn entry_of(&self, rows: &[Row]) -> Option<PathBuf> {
        let mut digest = self.identity.clone();
        for Row { place, record } in rows {
            serde_json::to_writer(&mut digest, &(place.is_in_markdown(), record.as_ref().ok()?)).ok()?;
        }
        Some(self.path.join(format!("{:x}", digest.finalize())))
    }

    /// An entry is a checksum, and then the records in MessagePack. It appears whole, since all ranks write it at once.
    fn write_entry(&mut self, file: &Path, encoded: &[&Encoded]) -> std::io::Result<()> {
        let contents = rmp_serde::to_vec(encoded).map_err(std::io::Error::other)?;
        self.room = self.room.checked_sub(contents.len() as u64).ok_or(std::io::ErrorKind::StorageFull)?;
        let mut partial = tempfile::NamedTempFile::new_in(&self.path)?;
        partial.write_all(&crc32fast::hash(&contents).to_le_bytes())?;
        partial.write_all(&contents)?;
        partial.persist(file)?;
        Ok(())
    }
}

fn own_folder() -> Option<PathBuf> {
    Some(Setup::from_env().ok()?.cache().join(format!("tokens-{}", geteuid().as_raw())))
}

/// Tokens can be turned back into the user's text, so each user has a folder that nobody else can read.
fn is_private(folder: &Path) -> bool {
    let Ok(metadata) = folder.symlink_metadata() else { return false };
    metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o777 == 0o700
}

/// `None` if there is no telling when the template would give the same tokens again.
fn identity(model: &Pretrained, reading: &Reading, choices: &str) -> Option<Sha256> {
    let Reading { usage, records, columns: _, max_length, started, plain_template, caches_tokens: _ } = reading;
    let template = model.chat_template().unwrap_or(plain_template);
    let settings = (usage, records, max_length, template.sources(), template.clock_readings(*started)?, choices);
    Some(Sha256::new_with_prefix(format!(
        "{:?}",
        (env!("HASTEN_SOURCE_HASH"), model.tokenization_identity(), settings)
    )))
}

fn read_entry(file: &Path) -> Option<Vec<Encoded>> {
    let bytes = fs_err::read(file).ok()?;
    let (checksum, contents) = bytes.split_first_chunk()?;
    if u32::from_le_bytes(*checksum) != crc32fast::hash(contents) {
        return None;
    }
    // Its lifetime starts again.
    let _ = std::fs::File::open(file).and_then(|file| file.set_modified(SystemTime::now()));
    rmp_serde::from_slice(contents).ok()
}

/// Gives the bytes of the entries that are left.
fn remove_unused(folder: &Path) -> u64 {
    let mut bytes = 0;
    for entry in fs_err::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        let is_unused = metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > LIFETIME));
        if !is_unused || fs_err::remove_file(entry.path()).is_err() {
            bytes += metadata.len();
        }
    }
    bytes
}
