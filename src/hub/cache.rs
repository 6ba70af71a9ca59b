//! One repository's part of the cache, in `huggingface_hub`'s layout:
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG               contents; ETAG.incomplete while they arrive
//!                     snapshots/COMMIT/FILE    a relative link to a blob
//!                     refs/REVISION            the commit of a branch or tag
//!                     .no_exist/COMMIT/FILE    the commit has no such file
//!                     .not_served/COMMIT/FILE  a mirror had no such file (ours alone)
//!                     .listings/COMMIT         the names of all the commit's files, as JSON (ours alone)
//! .locks/models--OWNER--NAME/ETAG.lock         held by whoever downloads the blob
//! ```
//!
//! Other processes read it meanwhile, so each entry appears whole, by a rename, and none is ever removed.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::name::{Name, is_commit};
use crate::files::rename_durably;

pub struct Cache {
    pub folder: PathBuf,
    locks: PathBuf,
}

#[derive(Clone, Copy)]
pub enum Absence {
    /// The hub's `EntryNotFound`, which Python too trusts for good.
    Certain,
    /// A mirror's bare 404, which counts only while the mirror is not asked again.
    NotServed,
}

impl Cache {
    pub fn new(root: &Path, name: &Name) -> Self {
        Self { folder: root.join(name.cache_folder()), locks: root.join(".locks").join(name.cache_folder()) }
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().to_owned())
    }

    pub fn set_commit_of(&self, revision: &str, commit: &str) -> io::Result<()> {
        self.put(&self.folder.join("refs").join(revision), |path| {
            fs::write(path, commit)?;
            File::open(path)?.sync_all()
        })
    }

    pub fn file(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// The names of the commit's cached files, as far as they can be read.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(self.file(commit, &folder)).into_iter().flatten().flatten() {
                let name = format!("{folder}{}", entry.file_name().display());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(name + "/");
                } else {
                    files.push(name);
                }
            }
        }
        files
    }

    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        serde_json::from_slice(&fs::read(self.folder.join(".listings").join(commit)).ok()?).ok()
    }

    pub fn set_listing(&self, commit: &str, files: &[String]) -> io::Result<()> {
        self.put(&self.folder.join(".listings").join(commit), |path| fs::write(path, serde_json::to_vec(files)?))
    }

    pub fn is_absent(&self, commit: &str, file: &str, absence: Absence) -> bool {
        self.marker(commit, file, absence).is_file()
    }

    pub fn mark_absent(&self, commit: &str, file: &str, absence: Absence) -> io::Result<()> {
        self.put(&self.marker(commit, file, absence), |path| fs::write(path, ""))
    }

    fn marker(&self, commit: &str, file: &str, absence: Absence) -> PathBuf {
        let folder = match absence {
            Absence::Certain => ".no_exist",
            Absence::NotServed => ".not_served",
        };
        self.folder.join(folder).join(commit).join(file)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<()> {
        let target = format!("{}blobs/{etag}", "../".repeat(1 + file.split('/').count()));
        // Mounted buckets and FAT have no links.
        self.put(&self.file(commit, file), |path| {
            symlink(target, path).or_else(|_| fs::copy(self.blob(etag), path).map(drop))
        })
    }

    /// Holds the blob against other processes, Python's too, until the result is dropped.
    pub fn lock(&self, etag: &str, before_waiting: impl FnOnce()) -> io::Result<File> {
        fs::create_dir_all(self.folder.join("blobs"))?;
        fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(format!("{etag}.lock"));
        // In a shared cache the file may be another user's, and reading it is enough to lock it.
        let file = File::create(&path).or_else(|error| File::open(&path).map_err(|_| error))?;
        // Some cluster file systems have no locks. There, two downloads write the same bytes to the same places.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            before_waiting();
            file.lock()?;
        }
        Ok(file)
    }

    /// The entry is made outside `refs` and `snapshots`, where Python would take a leftover for a real one.
    fn put(&self, to: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        fs::create_dir_all(to.parent().expect("entries are inside the cache"))?;
        let staging = tempfile::tempdir_in(&self.folder)?;
        let entry = staging.path().join("entry");
        make(&entry)?;
        rename_durably(&entry, to)
    }
}
