//! Bringing one blob into the cache: lock, resume, verify, publish.

use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};

use fs_err::{File, OpenOptions};
use sha2::{Digest, Sha256};

use crate::cache::Cache;
use crate::client::{Blob, Client, transport_failure};
use crate::progress::{self, Progress};
use crate::retry::{Backoff, Failure};
use crate::{Error, atomic, names};

/// Retries in a row that bring no new bytes.
const RETRIES: u32 = 5;
const BUFFER_BYTES: usize = 1 << 18;

pub(crate) struct Download<'a> {
    pub(crate) client: &'a Client,
    pub(crate) url: &'a str,
    pub(crate) blob: &'a Blob,
    pub(crate) label: &'a str,
}

impl Download<'_> {
    /// Makes sure that the cache holds the blob. It gets its final name only once it is whole and verified.
    pub(crate) fn store_in(&self, cache: &Cache) -> Result<(), Failure> {
        let etag = &self.blob.etag;
        let path = cache.blob(etag);
        let is_stored = || path.metadata().is_ok_and(|found| self.blob.size.is_none_or(|size| size == found.len()));
        if is_stored() {
            return Ok(());
        }
        let announce_wait = || {
            if self.blob.size.is_some_and(progress::is_worth_showing) {
                progress::note(&format!("Waiting for another process that is downloading {}", self.label));
            }
        };
        let _lock = cache.lock(etag, announce_wait).map_err(Failure::Local)?;
        if is_stored() {
            return Ok(());
        }

        let partial = cache.partial_blob(etag);
        atomic::create_parent(&partial).map_err(Failure::Local)?;
        let mut file = OpenOptions::new().read(true).write(true).create(true).open(&partial).map_err(disk)?;
        let inherited = length(&file)? > 0;
        self.fill(&mut file)?;
        let mut defect = self.defect(&mut file)?;
        if inherited && defect.is_some() {
            progress::note(&format!("An earlier partial download of {} was damaged; starting again", self.label));
            file.set_len(0).map_err(disk)?;
            self.fill(&mut file)?;
            defect = self.defect(&mut file)?;
        }
        if let Some(defect) = defect {
            fs_err::remove_file(&partial).map_err(disk)?;
            return Err(Failure::Permanent(defect));
        }
        file.sync_all().map_err(disk)?;
        fs_err::rename(&partial, &path).map_err(disk)
    }

    /// Fetches what `file` lacks, for as long as attempts keep getting further.
    fn fill(&self, file: &mut File) -> Result<(), Failure> {
        let mut furthest = length(file)?;
        let mut progress = Progress::start(self.label, self.blob.size, furthest);
        let mut backoff = Backoff::new(RETRIES);
        while let Err(failure) = self.attempt(file, &mut progress) {
            let reached = length(file)?;
            if reached > furthest {
                furthest = reached;
                backoff.reset();
            }
            backoff.wait(failure, self.label, |line| progress.note(line))?;
        }
        Ok(())
    }

    fn attempt(&self, file: &mut File, progress: &mut Progress) -> Result<(), Failure> {
        let offset = length(file)?;
        if self.blob.size.is_some_and(|size| offset >= size) {
            return Ok(());
        }
        let stream = self.client.stream(self.url, offset)?;
        let mut done = stream.start;
        file.set_len(done).map_err(disk)?;
        file.seek(SeekFrom::Start(done)).map_err(disk)?;
        let mut body = stream.body.into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        // A body that is too long stops here, and `defect` reports it.
        while self.blob.size.is_none_or(|size| done <= size) {
            let count = body.read(&mut buffer).map_err(|error| transport_failure(error.into()))?;
            if count == 0 {
                break;
            }
            file.write_all(&buffer[..count]).map_err(disk)?;
            done += count as u64;
            progress.update(done);
        }
        match self.blob.size {
            Some(size) if done < size => Err(Failure::transient(format!("it ended after {done} of {size} bytes"))),
            _ => Ok(()),
        }
    }

    /// Compares what is on the disk, resumed parts included, with what the Hub announced.
    fn defect(&self, file: &mut File) -> Result<Option<String>, Failure> {
        let Blob { etag, size } = self.blob;
        let found = length(file)?;
        if let Some(size) = size.filter(|&size| size != found) {
            return Ok(Some(format!("it sent more than the {size} bytes that it announced")));
        }
        if !names::is_sha256(etag) {
            return Ok(None);
        }
        file.rewind().map_err(disk)?;
        let mut hasher = Sha256::new();
        io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, file), &mut hasher).map_err(disk)?;
        let digest = format!("{:x}", hasher.finalize());
        Ok((!digest.eq_ignore_ascii_case(etag)).then(|| format!("its SHA-256 checksum is {digest} instead of {etag}")))
    }
}

fn length(file: &File) -> Result<u64, Failure> {
    Ok(file.metadata().map_err(disk)?.len())
}

fn disk(error: io::Error) -> Failure {
    Failure::Local(Error::Disk(error))
}
