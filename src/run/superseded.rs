//! The records that a resume with changes has replaced. A checkpoint becomes a model by the record of its own step.

use std::fs;

use anyhow::{Context, Result};

use super::store::steps_in;
use super::{Record, RunFolder};
use crate::files::{remove_folder, rename_durably};
use crate::recipe::Recipe;

const PREFIX: &str = "through-step-";

/// Each is a small run folder, with a `run.json` and a `starting-model/`, named by the last step that it describes.
pub struct Superseded<'a>(pub &'a RunFolder);

impl Superseded<'_> {
    fn through(&self, step: u64) -> RunFolder {
        RunFolder::at(&self.0.superseded().join(format!("{PREFIX}{step:06}")))
    }

    fn last_steps_from(&self, step: u64) -> Result<Vec<u64>> {
        Ok(steps_in(&self.0.superseded(), PREFIX)?.into_iter().filter(|&last| last >= step).collect())
    }

    /// The folder whose record says how `step` was trained: one of these, or the run's own.
    pub fn describing(&self, step: u64) -> Result<RunFolder> {
        Ok(self.last_steps_from(step)?.first().map_or_else(|| self.0.clone(), |&last| self.through(last)))
    }

    /// For a run that goes on from `step`: whatever described later steps no longer does.
    pub fn cut_after(&self, step: u64) -> Result<()> {
        let last_steps = self.last_steps_from(step)?;
        let Some((&kept, later)) = last_steps.split_first() else { return Ok(()) };
        later.iter().rev().try_for_each(|&last| remove_folder(&self.through(last).path))?;
        let from = self.through(kept).path;
        rename_durably(&from, &self.through(step).path).with_context(|| format!("cannot rename {}", from.display()))
    }

    /// Keeps the run's `record`, with its `recipe`, for those steps up to `step` that no older one describes.
    pub fn add(&self, record: &Record, recipe: &Recipe, step: u64) -> Result<()> {
        let (to, partial) = (self.through(step).path, RunFolder::at(&self.0.superseded().join(".partial")));
        if to.exists() {
            return Ok(());
        }
        remove_folder(&partial.path)?;
        fs::create_dir_all(&partial.path).with_context(|| format!("cannot create {}", partial.path.display()))?;
        if let Some(files) = record.starting_files(self.0)? {
            files.write(&partial.starting_model())?;
        }
        Record { recipe: Some(toml::to_string(recipe)?), ..record.clone() }.write(&partial)?;
        rename_durably(&partial.path, &to).with_context(|| format!("cannot write {}", to.display()))
    }
}
