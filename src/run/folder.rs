//! The paths in a run folder.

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

    pub fn eval_answers(&self) -> PathBuf {
        self.path.join("eval-answers")
    }

    pub fn samples(&self) -> PathBuf {
        self.path.join("samples.jsonl")
    }

    pub fn tensorboard(&self) -> PathBuf {
        self.path.join("tensorboard")
    }

    pub fn tracker(&self) -> PathBuf {
        self.path.join("tracker")
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.path.join("checkpoints")
    }

    pub fn model(&self) -> PathBuf {
        self.path.join("model")
    }

    /// The run's own copy of the starting model's config and tokenizer.
    pub fn starting_model(&self) -> PathBuf {
        self.path.join("starting-model")
    }

    pub fn superseded(&self) -> PathBuf {
        self.path.join("superseded")
    }

    pub fn lock(&self) -> PathBuf {
        self.path.join(".lock")
    }

    /// Users take a checkpoint's folder for a model's, as it is one in other trainers.
    pub fn refuse_if_checkpoint(&self) -> Result<()> {
        let Some(run) = self.path.ancestors().nth(2).map(Self::at) else { return Ok(()) };
        if !run.holds_run() || self.path.parent() != Some(&run.checkpoints()) {
            return Ok(());
        }
        let (shown, run) = (self.path.display(), run.path.display());
        Err(bad_input!(
            "{shown} is a checkpoint, and no model: give its run, {run}, with --step N, or first write a model with \
             `grpo export {run} --step N --to FOLDER`"
        ))
    }

    /// What a new run would write over.
    pub fn contents(&self) -> Vec<PathBuf> {
        let logs = [self.metrics(), self.evaluations(), self.samples()];
        let folders = [self.checkpoints(), self.model(), self.starting_model(), self.superseded(), self.eval_answers()];
        [self.recipe()].into_iter().chain(folders).chain(logs).collect()
    }

    pub fn holds_run(&self) -> bool {
        self.record().exists()
    }
}
