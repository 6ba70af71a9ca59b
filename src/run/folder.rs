//! The paths in a run folder, and the lock that keeps a second process out.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::error::bad_input;

#[derive(Clone, Debug)]
pub struct RunFolder {
    pub path: PathBuf,
}

impl RunFolder {
    pub fn at(path: &Path) -> Self {
        Self { path: path.into() }
    }

    /// Written before anything else, so it tells a run from other folders.
    pub fn record(&self) -> PathBuf {
        self.path.join("run.json")
    }

    pub fn recipe(&self) -> PathBuf {
        self.path.join("recipe.toml")
    }

    pub fn metrics(&self) -> PathBuf {
        self.path.join("metrics.jsonl")
    }

    pub fn evaluations(&self) -> PathBuf {
        self.path.join("eval.jsonl")
    }

    pub fn samples(&self) -> PathBuf {
        self.path.join("samples.jsonl")
    }

    pub fn tensorboard(&self) -> PathBuf {
        self.path.join("tensorboard")
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.path.join("checkpoints")
    }

    pub fn model(&self) -> PathBuf {
        self.path.join("model")
    }

    pub fn holds_run(&self) -> bool {
        self.record().exists()
    }

    /// Creates the folder if need be. The operating system frees the lock when the process ends, however it ends.
    pub fn lock(&self) -> Result<Lock> {
        let (shown, path) = (self.path.display(), self.path.join(".lock"));
        let ours =
            [self.recipe(), self.metrics(), self.evaluations(), self.samples(), self.checkpoints(), self.model()];
        if let Some(taken) = ours.iter().find(|path| path.exists()).filter(|_| !self.holds_run()) {
            let taken = taken.display();
            return Err(bad_input!(
                "{shown} has no run.json, and a new run would overwrite {taken}: choose another --out"
            ));
        }
        let created = !self.path.exists();
        let file = fs::create_dir_all(&self.path).and_then(|()| File::create(&path));
        let file = file.map_err(|cause| bad_input!("cannot write to the run folder {shown}: {cause}"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(bad_input!("another process is training in {shown}")),
            // Some cluster file systems have no locks, which is no reason not to train on them.
            Err(TryLockError::Error(cause)) => crate::console::warn(format!("cannot lock {shown}: {cause}")),
            Ok(()) => {}
        }
        Ok(Lock { folder: self.clone(), path, created, _file: file })
    }
}

pub struct Lock {
    folder: RunFolder,
    path: PathBuf,
    created: bool,
    _file: File,
}

impl Drop for Lock {
    /// A run that was refused leaves nothing behind.
    fn drop(&mut self) {
        if !self.folder.holds_run() && fs::remove_file(&self.path).is_ok() && self.created {
            let _ = fs::remove_dir(&self.folder.path);
        }
    }
}
