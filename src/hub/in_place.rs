//! Reads a file where it is: on disk, or on the hub by range requests.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::Result;

use super::http::{Backoff, ByteRange, Client, Fault};
use crate::error::bad_input;

pub trait Seekable: Read + Seek {}

impl<T: Read + Seek> Seekable for T {}

pub fn open_on_disk(path: &Path) -> Result<Box<dyn Seekable>> {
    Ok(Box::new(File::open(path).map_err(|error| bad_input!("cannot read {}: {error}", path.display()))?))
}

/// Each read is one request, so it wants a large buffer in front of it.
pub struct RemoteFile {
    pub client: Client,
    pub url_path: String,
    /// What messages call the file.
    pub label: String,
    pub size: u64,
    pub position: u64,
}

impl RemoteFile {
    fn request(&self, bytes: &mut [u8]) -> Result<(), Fault> {
        let last = self.position + bytes.len() as u64 - 1;
        let (mut body, start) =
            self.client.contents(&self.url_path, ByteRange { first: self.position, last: Some(last) })?;
        if start != self.position {
            return Err(Fault::Protocol("it sends only whole files: download this one first".to_owned()));
        }
        body.read_exact(bytes).map_err(|error| Fault::Network(error.to_string()))
    }
}

impl Read for RemoteFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.size.saturating_sub(self.position).min(buffer.len() as u64) as usize;
        if count == 0 {
            return Ok(0);
        }
        let mut backoff = Backoff::default();
        while let Err(fault) = self.request(&mut buffer[..count]) {
            backoff.wait(&self.label, fault).map_err(|fault| io::Error::other(fault.to_string()))?;
        }
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for RemoteFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(distance) => self.size.checked_add_signed(distance),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
