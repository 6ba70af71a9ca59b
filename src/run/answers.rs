//! `eval-answers/`: every answer of a run's first evaluation, and of its newest.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::RunFolder;
use super::evaluations::Evaluations;
use super::store::{Store, list, step_of};
use crate::files::{remove_file, replace_file};
use crate::train::Evaluation;

pub struct SavedAnswers<'a>(pub &'a RunFolder);

impl SavedAnswers<'_> {
    pub fn path(&self, step: u64) -> PathBuf {
        self.0.eval_answers().join(format!("step-{step:06}.jsonl"))
    }

    /// Comes before the evaluation's line in the log, so that a line never lacks its answers.
    pub fn write(&self, step: u64, evaluation: &Evaluation) -> Result<()> {
        let folder = self.0.eval_answers();
        if !folder.exists() {
            fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        replace_file(&self.path(step), evaluation.answers_text()?)
    }

    /// Keeps the first and the newest of those in the log, and the one that would be the newest after a kill.
    pub fn prune(&self) -> Result<()> {
        let (evaluations, saved) = (Evaluations::read(self.0), Store(self.0).steps()?.pop());
        let logged = || evaluations.steps().iter().copied().filter(|&step| self.path(step).exists());
        let kept = [logged().next(), logged().next_back(), logged().rfind(|&step| Some(step) <= saved)];
        for name in list(&self.0.eval_answers())? {
            let step = |ending| step_of(name.strip_suffix(ending)?, "step-");
            if step(".jsonl.partial").is_some() || step(".jsonl").is_some_and(|step| !kept.contains(&Some(step))) {
                remove_file(&self.0.eval_answers().join(name))?;
            }
        }
        Ok(())
    }
}
