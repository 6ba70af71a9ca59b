//! A run's `checkpoints/` folder: which to resume from, and which to keep.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::checkpoint::{Checkpoint, Damage};
use super::folder::RunFolder;
use super::logs;
use crate::console;
use crate::error::bad_input;
use crate::files::remove_folder;

pub struct Store<'a>(pub &'a RunFolder);

impl Store<'_> {
    pub fn path(&self, step: u64) -> PathBuf {
        self.0.checkpoints().join(format!("step-{step:06}"))
    }

    /// Holds a checkpoint while it is written or deleted, so that one under its own name is always whole.
    pub fn workspace(&self) -> PathBuf {
        self.0.checkpoints().join(".partial")
    }

    fn names(&self) -> Result<Vec<String>> {
        let folder = self.0.checkpoints();
        if !folder.exists() {
            return Ok(Vec::new());
        }
        let entries = fs::read_dir(&folder).with_context(|| format!("cannot list {}", folder.display()))?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    /// Oldest first.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let step =
            |name: &String| name.strip_prefix("step-")?.parse().ok().filter(|&step| self.path(step).ends_with(name));
        let mut steps: Vec<u64> = self.names()?.iter().filter_map(step).collect();
        steps.sort_unstable();
        Ok(steps)
    }

    /// The checkpoint that evaluated best; of equals, the newest.
    pub fn best(&self) -> Result<Option<u64>> {
        let accuracies = logs::accuracies(self.0);
        let evaluated = self.steps()?.into_iter().filter(|step| accuracies.contains_key(step));
        Ok(evaluated.max_by(|a, b| accuracies[a].total_cmp(&accuracies[b])))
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
        if self.names()?.iter().any(|name| name.starts_with("step-") || name.starts_with("damaged-")) {
            let folder = self.0.checkpoints();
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
            let mut aside = self.0.checkpoints().join(format!("damaged-step-{damaged:06}"));
            while aside.exists() {
                aside.add_extension("again");
            }
            let path = self.path(damaged);
            fs::rename(&path, &aside).with_context(|| format!("cannot rename {}", path.display()))?;
            console::note(format!("Renamed the damaged checkpoint to {}", aside.display()));
        }
        remove_folder(&self.workspace())
    }

    /// Keeps the newest `keep`, and the best.
    pub fn prune(&self, keep: usize) -> Result<()> {
        let best = self.best()?;
        for step in self.steps()?.into_iter().rev().skip(keep).filter(|&step| Some(step) != best) {
            let path = self.path(step);
            fs::rename(&path, self.workspace()).with_context(|| format!("cannot remove {}", path.display()))?;
            remove_folder(&self.workspace())?;
        }
        Ok(())
    }
}
