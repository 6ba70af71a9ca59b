//! Brings one blob into the cache: resumed where it broke off, and checked before it gets its name.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::cache::Cache;
use super::http::{Backoff, ByteRange, Client, Fault, Metadata};
use super::name::is_hex;
use crate::console;
use crate::files::rename_durably;

/// Smaller files arrive too fast to be worth a line on the screen.
const ANNOUNCED_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 1 << 18;

pub struct Download<'a> {
    pub client: &'a Client,
    pub url_path: &'a str,
    pub metadata: &'a Metadata,
    /// What messages call the file.
    pub label: &'a str,
}

impl Download<'_> {
    pub fn store_in(&self, cache: &Cache) -> Result<(), Fault> {
        let blob = cache.blob(&self.metadata.etag);
        let is_stored = || fs::metadata(&blob).is_ok_and(|stored| self.has_size(stored.len()));
        if is_stored() {
            return Ok(());
        }
        let waiting = || console::note(format!("Waiting for another process, which is downloading {}", self.label));
        let _lock = cache.lock(&self.metadata.etag, waiting)?;
        if is_stored() {
            return Ok(());
        }
        let partial = blob.with_added_extension("incomplete");
        // What an earlier process left may be damaged, so a resumed download gets a second chance.
        let attempts = if partial.exists() { 2 } else { 1 };
        for _ in 0..attempts {
            self.complete(&partial)?;
            if self.is_intact(&partial)? {
                return Ok(rename_durably(&partial, &blob)?);
            }
            fs::remove_file(&partial)?;
        }
        Err(Fault::Protocol("what it sent does not have the size and hash that it announced".to_owned()))
    }

    fn complete(&self, partial: &Path) -> Result<(), Fault> {
        let mut file = File::options().write(true).create(true).truncate(false).open(partial)?;
        let mut received = match self.metadata.size {
            Some(_) => file.seek(SeekFrom::End(0))?,
            None => 0,
        };
        let bar = self.announce(received);
        let mut backoff = Backoff::default();
        while self.metadata.size.is_none_or(|size| received < size) {
            let Err(fault) = self.receive(&mut file, &bar) else { break };
            // Only failures that get no further count towards giving up.
            let position = file.stream_position()?;
            if position > received {
                (received, backoff) = (position, Backoff::default());
            }
            bar.suspend(|| backoff.wait(self.label, fault))?;
        }
        let length = file.stream_position()?;
        file.set_len(length)?;
        Ok(file.sync_all()?)
    }

    /// One request, for what lies after the file's position.
    fn receive(&self, file: &mut File, bar: &ProgressBar) -> Result<(), Fault> {
        // Without a size, a range might start at the end, which servers refuse.
        let wanted = if self.metadata.size.is_some() { file.stream_position()? } else { 0 };
        let (body, start) = self.client.contents(self.url_path, ByteRange { first: wanted, last: None })?;
        file.seek(SeekFrom::Start(start))?;
        bar.set_position(start);
        // One byte too many fails the check, and an endless body cannot fill the disk.
        let mut body = body.take(self.metadata.size.map_or(u64::MAX, |size| (size - start).saturating_add(1)));
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let count = body.read(&mut buffer).map_err(|error| Fault::Network(error.to_string()))?;
            if count == 0 {
                return Ok(());
            }
            file.write_all(&buffer[..count])?;
            bar.inc(count as u64);
        }
    }

    fn announce(&self, received: u64) -> ProgressBar {
        let Some(size) = self.metadata.size.filter(|&size| size >= ANNOUNCED_BYTES) else {
            return ProgressBar::hidden();
        };
        let resumed = if received > 0 { format!(", resuming after {}", HumanBytes(received)) } else { String::new() };
        console::note(format!("Downloading {} ({}{resumed})", self.label, HumanBytes(size)));
        let style = ProgressStyle::with_template("{wide_bar} {bytes} {bytes_per_sec} {eta} left");
        ProgressBar::new(size).with_style(style.expect("the template is valid"))
    }

    fn has_size(&self, length: u64) -> bool {
        self.metadata.size.is_none_or(|size| size == length)
    }

    fn is_intact(&self, path: &Path) -> io::Result<bool> {
        let (etag, length) = (&self.metadata.etag, fs::metadata(path)?.len());
        if !self.has_size(length) {
            Ok(false)
        } else if is_hex(etag, 64) {
            Ok(hash(Sha256::new(), path)? == *etag)
        } else if is_hex(etag, 40) {
            Ok(hash(Sha1::new_with_prefix(format!("blob {length}\0")), path)? == *etag)
        } else {
            // A mirror's own kind of ETag, which says nothing of the contents.
            Ok(true)
        }
    }
}

fn hash(mut hasher: impl Digest + Write, path: &Path) -> io::Result<String> {
    io::copy(&mut io::BufReader::with_capacity(BUFFER_BYTES, File::open(path)?), &mut hasher)?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
