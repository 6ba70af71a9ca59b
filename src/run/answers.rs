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

    /// Keeps the first and the newest of those in the log, and those that could be the newest after a kill. The
    /// checkpoint of step `saving` may not be on disk yet, so a resume starts from it or from the one before.
    pub fn prune(&self, saving: u64) -> Result<()> {
        let (evaluations, on_disk) = (Evaluations::read(self.0), Store(self.0).steps()?.pop().unwrap_or(0));
        let logged = || evaluations.steps().iter().copied().filter(|&step| self.path(step).exists());
        let newest_at = |checkpoint| logged().rfind(|&step| step <= checkpoint);
        let kept = [logged().next(), logged().next_back(), newest_at(on_disk), newest_at(saving)];
        for name in list(&self.0.eval_answers())? {
            let step = |ending| step_of(name.strip_suffix(ending)?, "step-");
            if step(".jsonl.partial").is_some() || step(".jsonl").is_some_and(|step| !kept.contains(&Some(step))) {
                remove_file(&self.0.eval_answers().join(name))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_that_is_still_being_written_keeps_its_answers() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = RunFolder::at(scratch.path());
        let answers = SavedAnswers(&folder);
        fs::create_dir(folder.eval_answers()).unwrap();
        fs::write(folder.evaluations(), (0..=8).map(|step| format!("{{\"step\": {step}}}\n")).collect::<String>())
            .unwrap();
        (0..=8).for_each(|step| fs::write(answers.path(step), "").unwrap());
        let kept_once_on_disk = |checkpoint| {
            fs::create_dir_all(Store(&folder).path(checkpoint)).unwrap();
            answers.prune(6).unwrap();
            Vec::from_iter((0..=8).filter(|&step| answers.path(step).exists()))
        };
        assert_eq!(kept_once_on_disk(3), [0, 3, 6, 8]);
        assert_eq!(kept_once_on_disk(6), [0, 6, 8]);
    }
}
