//! A run's `checkpoints/` folder: which to resume from, and which to keep.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::checkpoint::{self, Checkpoint, Damage};
use super::evaluations::Evaluations;
use super::folder::RunFolder;
use crate::console;
use crate::error::bad_input;
use crate::files::{is_taken, remove_file, remove_folder};

pub struct Store<'a>(pub &'a RunFolder);

impl Store<'_> {
    pub fn path(&self, step: u64) -> PathBuf {
        self.0.checkpoints().join(format!("step-{step:06}"))
    }

    /// Holds a checkpoint while it is written or deleted, so that one under its own name is always whole.
    pub fn workspace(&self) -> PathBuf {
        self.0.checkpoints().join(".partial")
    }

    /// Oldest first.
    pub fn steps(&self) -> Result<Vec<u64>> {
        steps_in(&self.0.checkpoints(), "step-")
    }

    pub fn best(&self) -> Result<Option<u64>> {
        Ok(Evaluations::read(self.0).best(&self.steps()?).map(|best| best.step))
    }

    pub fn open(&self, step: u64) -> Result<Checkpoint> {
        let path = self.path(step);
        Checkpoint::open(&path)?.map_err(|Damage(what)| bad_input!("{} is damaged: {what}", path.display()))
    }

    /// Names the damaged ones that it passes over. `None` if the run never saved; an error if none is sound.
    pub fn newest_sound(&self) -> Result<Option<Checkpoint>> {
        for path in self.steps()?.into_iter().rev().map(|step| self.path(step)) {
            match Checkpoint::open(&path)? {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(Damage(what)) => console::warn(format!("{} is damaged: {what}", path.display())),
            }
        }
        let folder = self.0.checkpoints();
        if list(&folder)?.iter().any(|name| name.starts_with("step-") || name.starts_with("damaged-")) {
            return Err(bad_input!(
                "every checkpoint in {} is damaged: restore one, or start again with another --out",
                folder.display()
            ));
        }
        Ok(None)
    }

    /// Makes way for a run that goes on from `step`, the newest sound checkpoint.
    pub fn set_aside_after(&self, step: u64) -> Result<()> {
        for damaged in self.steps()?.into_iter().filter(|&later| later > step) {
            let aside = self.set_aside(damaged, "damaged")?;
            console::note(format!("Renamed the damaged checkpoint to {}", aside.display()));
        }
        remove_folder(&self.workspace())
    }

    /// Renames a checkpoint's folder to one that is never resumed from.
    fn set_aside(&self, step: u64, label: &str) -> Result<PathBuf> {
        let mut aside = self.0.checkpoints().join(format!("{label}-step-{step:06}"));
        while is_taken(&aside) {
            aside.add_extension("again");
        }
        let path = self.path(step);
        fs::rename(&path, &aside).with_context(|| format!("cannot rename {}", path.display()))?;
        Ok(aside)
    }

    /// Keeps the newest `keep`, and the best.
    pub fn prune(&self, keep: usize) -> Result<()> {
        let steps = self.steps()?;
        let best = Evaluations::read(self.0).best_of_each_kind(&steps);
        steps.into_iter().rev().skip(keep).filter(|step| !best.contains(step)).try_for_each(|step| self.remove(step))
    }

    /// Files that the user put beside the checkpoint's stay. Of a link to a checkpoint elsewhere, only the link goes.
    fn remove(&self, step: u64) -> Result<()> {
        let path = self.path(step);
        let is_ours = |name: &String| checkpoint::file_names().any(|ours| ours == name);
        if path.is_symlink() {
            remove_file(&path)
        } else if list(&path)?.iter().all(is_ours) {
            fs::rename(&path, self.workspace()).with_context(|| format!("cannot remove {}", path.display()))?;
            remove_folder(&self.workspace())
        } else {
            let aside = self.set_aside(step, "pruned")?;
            checkpoint::file_names().try_for_each(|name| remove_file(&aside.join(name)))
        }
    }
}

/// Of the names in `folder` that are `prefix` and a step in six digits, the steps, ascending.
pub fn steps_in(folder: &Path, prefix: &str) -> Result<Vec<u64>> {
    let mut steps: Vec<u64> = list(folder)?.iter().filter_map(|name| step_of(name, prefix)).collect();
    steps.sort_unstable();
    Ok(steps)
}

pub fn step_of(name: &str, prefix: &str) -> Option<u64> {
    name.strip_prefix(prefix)?.parse().ok().filter(|step| name == format!("{prefix}{step:06}"))
}

pub fn list(folder: &Path) -> Result<Vec<String>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}
