//! Bringing one blob into the cache: lock, resume, verify, publish.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use fs_err::File;

use crate::cache::Cache;
use crate::client::{Blob, Client};
use crate::progress::{self, Direction, Progress};
use crate::response::transport_failure;
use crate::retry::{Backoff, Failure};
use crate::xet::XetFile;
use crate::{Error, hashes, names};

/// Retries in a row that bring no new bytes.
const RETRIES: u32 = 5;
/// Fewer, since there is another way to the file.
const XET_RETRIES: u32 = 2;
/// Longer than any pause of a process that is still at work.
const ABANDONED_AFTER: Duration = Duration::from_mins(15);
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
                hasten_terminal::note(format_args!("Waiting for another process that is downloading {}", self.label));
            }
        };
        let _lock = cache.lock(etag, announce_wait).map_err(Failure::Local)?;
        if is_stored() {
            return Ok(());
        }

        // Where locks do not hold, another process may finish first, and remove this one's file.
        if let Err(failure) = self.download(cache)
            && !is_stored()
        {
            return Err(failure);
        }
        for (partial, _) in cache.partial_blobs(etag) {
            // One that cannot be removed only takes room.
            let _ = fs_err::remove_file(partial);
        }
        Ok(())
    }

    fn download(&self, cache: &Cache) -> Result<(), Failure> {
        let (mut file, mut partial) = cache.new_partial_blob(&self.blob.etag).map_err(Failure::Local)?;
        let copied = self.inherit(cache, &mut file, &partial)?;
        let is_resumed = length(&file)? > 0;
        let xet = if self.client.xet.is_on() { self.blob.xet.as_ref() } else { None };
        if let Err(failure) = self.fill(&mut file, xet) {
            let has_got_further = length(&file)? > copied;
            partial.disable_cleanup(has_got_further);
            return Err(failure);
        }
        let mut defect = self.defect(&mut file)?;
        if defect.is_some() && (is_resumed || xet.is_some()) {
            let what = if is_resumed { "An earlier partial download" } else { "The Xet download" };
            hasten_terminal::note(format_args!("{what} of {} was damaged; starting again", self.label));
            file.set_len(0).map_err(disk)?;
            if let Err(failure) = self.fill(&mut file, None) {
                partial.disable_cleanup(true);
                return Err(failure);
            }
            defect = self.defect(&mut file)?;
        }
        if let Some(defect) = defect {
            return Err(Failure::Permanent(defect));
        }
        file.sync_all().map_err(disk)?;
        fs_err::rename(&partial, cache.blob(&self.blob.etag)).map_err(disk)
    }

    /// Starts `file`, which is at `path`, with the longest earlier download. Gives the number of bytes that it copied.
    fn inherit(&self, cache: &Cache, file: &mut File, path: &Path) -> Result<u64, Failure> {
        // Without a checksum, nothing would show that the earlier part is sound.
        if !names::is_sha256(&self.blob.etag) {
            return Ok(0);
        }
        let earlier = cache.partial_blobs(&self.blob.etag);
        let longest =
            earlier.iter().filter(|(_, metadata)| metadata.len() > 0).max_by_key(|(_, metadata)| metadata.len());
        let Some((longest, _)) = longest else { return Ok(0) };
        for (other, metadata) in &earlier {
            let idle = metadata.modified().ok().and_then(|written| written.elapsed().ok());
            if other != longest && idle.is_some_and(|idle| idle > ABANDONED_AFTER) {
                let _ = fs_err::remove_file(other);
            }
        }
        // The earlier file may still be in use, so it is taken over only where there is no room beside it.
        let lacks_room = self.blob.size.zip(cache.free_bytes()).is_some_and(|(size, free)| size > free);
        if lacks_room
            && let Ok(taken) = fs_err::OpenOptions::new().read(true).write(true).open(longest)
            && fs_err::rename(longest, path).is_ok()
        {
            *file = File::from_parts(taken.into_file(), path);
            return Ok(0);
        }
        // It may be another user's, or gone by now.
        let Ok(mut source) = File::open(longest) else { return Ok(0) };
        io::copy(source.file_mut(), file.file_mut())
            .map_err(|cause| Failure::Local(Error::disk("copy", longest, &cause)))
    }

    /// Fetches what `file` lacks. Whatever Xet does not deliver comes from the file's plain address.
    fn fill(&self, file: &mut File, xet: Option<&XetFile>) -> Result<(), Failure> {
        let mut progress = Progress::start(Direction::Download, self.label, self.blob.size, length(file)?);
        if let Some(xet) = xet
            && let Some(size) = self.blob.size
        {
            let attempt = |file: &mut File, progress: &mut Progress| self.attempt_xet(xet, size, file, progress);
            match self.persist(Backoff::new(XET_RETRIES).impatient(), file, &mut progress, attempt) {
                Ok(()) => return Ok(()),
                Err(failure @ Failure::Local(_)) => return Err(failure),
                Err(failure) => {
                    self.client.xet.turn_off();
                    progress.note(&format!(
                        "Notice: Xet failed ({}), so {} and later files come over plain HTTP. HF_HUB_DISABLE_XET=1 \
                         skips Xet.",
                        failure.cause(),
                        self.label
                    ));
                }
            }
        }
        self.persist(Backoff::new(RETRIES), file, &mut progress, |file, progress| self.attempt_http(file, progress))
    }

    /// Makes attempts for as long as they keep getting further.
    fn persist(
        &self,
        mut backoff: Backoff,
        file: &mut File,
        progress: &mut Progress,
        attempt: impl Fn(&mut File, &mut Progress) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut furthest = length(file)?;
        while let Err(failure) = attempt(file, progress) {
            let reached = length(file)?;
            if reached > furthest {
                furthest = reached;
                backoff.reset();
            }
            backoff.wait(failure, self.label, |line| progress.note(line))?;
        }
        Ok(())
    }

    fn attempt_xet(&self, xet: &XetFile, size: u64, file: &mut File, progress: &mut Progress) -> Result<(), Failure> {
        let mut done = file.seek(SeekFrom::End(0)).map_err(disk)?;
        xet.read(self.client, self.url, done..size, |bytes| {
            file.write_all(bytes).map_err(disk)?;
            done += bytes.len() as u64;
            progress.update(done);
            Ok(())
        })
    }

    fn attempt_http(&self, file: &mut File, progress: &mut Progress) -> Result<(), Failure> {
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
        let Blob { etag, size, .. } = self.blob;
        let found = length(file)?;
        if let Some(size) = size.filter(|&size| size != found) {
            return Ok(Some(format!("it sent more than the {size} bytes that it announced")));
        }
        if !names::is_sha256(etag) {
            return Ok(None);
        }
        let digest = hashes::sha256(file).map_err(disk)?;
        // In a repository that hashes with SHA-256, the etag of a small file is git's hash of it.
        if digest.eq_ignore_ascii_case(etag) || hashes::is_git_hash(etag, file).map_err(disk)? {
            return Ok(None);
        }
        Ok(Some(format!("its SHA-256 checksum is {digest} instead of {etag}")))
    }
}

/// What the cache has yet to receive of a blob.
pub(crate) fn missing_bytes(cache: &Cache, blob: &Blob) -> u64 {
    // In this order, since another process may be about to give its partial file the final name.
    let arrived = cache.partial_blobs(&blob.etag).iter().map(|(_, metadata)| metadata.len()).max();
    if cache.blob(&blob.etag).is_file() {
        return 0;
    }
    blob.size.unwrap_or(0).saturating_sub(arrived.unwrap_or(0))
}

fn length(file: &File) -> Result<u64, Failure> {
    Ok(file.metadata().map_err(disk)?.len())
}

fn disk(error: io::Error) -> Failure {
    Failure::Local(Error::Disk(error))
}
