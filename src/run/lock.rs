//! The lock that makes one process a run folder's only writer.

use std::fs::{self, File, Metadata, TryLockError};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};

use super::RunFolder;
use crate::console;
use crate::error::bad_input;
use crate::files::is_taken;

pub struct Lock {
    pub folder: RunFolder,
    created_folder: bool,
    file: File,
}

impl Lock {
    /// Creates the folder if need be. The operating system frees the lock when the process ends, however it ends.
    pub fn take(folder: &RunFolder) -> Result<Self> {
        let shown = folder.path.display();
        if !folder.holds_run()
            && let Some(taken) = folder.contents().iter().find(|path| is_taken(path))
        {
            let taken = taken.display();
            return Err(bad_input!(
                "{shown} has no run.json, and a new run would overwrite {taken}: choose another --out"
            ));
        }
        let created_folder = !folder.path.exists();
        let file = fs::create_dir_all(&folder.path).and_then(|()| File::create(folder.lock()));
        let file = file.map_err(|cause| bad_input!("cannot write to the run folder {shown}: {cause}"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(bad_input!("another process is training in {shown}")),
            // Some cluster file systems have no locks, which is no reason not to train on them.
            Err(TryLockError::Error(cause)) => console::warn(format!("cannot lock {shown}: {cause}")),
            Ok(()) => {}
        }
        Ok(Self { folder: folder.clone(), created_folder, file })
    }

    /// Comes before every write by path: once the folder has moved, its path may lead into another run.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.is_held(),
            "this run's lock is gone from {}: the folder was moved or deleted, so nothing more is written there. \
             Continue with --resume, and --out where the folder is now",
            self.folder.path.display()
        );
        Ok(())
    }

    pub fn is_held(&self) -> bool {
        let identity = |file: Metadata| (file.dev(), file.ino());
        match (self.file.metadata(), fs::metadata(self.folder.lock())) {
            (Ok(held), Ok(at_path)) => identity(held) == identity(at_path),
            _ => false,
        }
    }
}

impl Drop for Lock {
    /// A run that was refused leaves nothing behind.
    fn drop(&mut self) {
        if self.is_held() && !self.folder.holds_run() {
            let _ = fs::remove_file(self.folder.lock());
            if self.created_folder {
                let _ = fs::remove_dir(&self.folder.path);
            }
        }
    }
}
