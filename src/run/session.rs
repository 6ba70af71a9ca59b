//! The loop of one process's steps, with their logs, evaluations and checkpoints.

use anyhow::{Result, bail, ensure};

use super::advice::Advisor;
use super::answers::SavedAnswers;
use super::evaluations::Evaluations;
use super::lock::Lock;
use super::logs::Logs;
use super::saver::{Saver, Snapshot};
use super::soundness::gives_finite_gradient;
use super::summary::Summary;
use crate::data::Split;
use crate::inputs::Inputs;
use crate::interrupt::Interrupted;
use crate::progress::Progress;
use crate::train::{Batch, Evaluation, Metrics, Observer, RewardFailed, Trainer, evaluate, timed};

const MOST_SKIPPED_UPDATES: u32 = 3;
/// Fewer at the last step, where no later update can show that the weights are still sound.
const MOST_SKIPPED_AT_THE_END: u32 = 2;
const DIVERGED: &str =
    "so the run stops with its checkpoints intact. Try a lower `optimizer.lr`, with --resume --allow-changes";

pub struct Session<'a, 'r> {
    pub trainer: Trainer<'r>,
    pub inputs: &'a mut Inputs<'r>,
    pub lock: &'a Lock,
    pub logs: Logs,
    pub saver: Saver,
    pub progress: Progress,
    pub summary: Summary,
    /// The step of the newest checkpoint, which may still be being written, or 0.
    pub saved_step: u64,
}

impl Session<'_, '_> {
    pub fn run(mut self) -> Result<Summary> {
        let Err(error) = self.train() else {
            self.progress.begin("checkpoint");
            self.saver.wait()?;
            self.prune_answers()?;
            return Ok(self.summary);
        };
        // After any other failure the device's state is in doubt, and the checkpoints that exist are the safe ones.
        let weights_are_sound = error.is::<Interrupted>() || error.is::<RewardFailed>();
        let saved = if weights_are_sound { self.save_before_leaving() } else { self.saver.wait() };
        match saved {
            Err(second) => self.progress.warn(format!("{second:#}")),
            Ok(()) if weights_are_sound && self.saved_step > 0 => {
                self.progress.note(format!("Step {} is saved: continue with --resume", self.saved_step));
            }
            Ok(()) => {}
        }
        // A scheduler signals the reward's process too, and then the signal is the cause.
        self.trainer.interrupt.check()?;
        Err(error)
    }

    fn train(&mut self) -> Result<()> {
        self.prune_answers()?;
        let mut advisor = Advisor::new(&self.lock.folder);
        // Before step 1, or because the run stopped during this step's evaluation.
        if !Evaluations::read(&self.lock.folder).has(self.trainer.state.step)
            && let Some((evaluation, seconds)) = self.evaluate_if_due()?
        {
            self.announce(&evaluation, &mut advisor);
            self.summary.add("eval", seconds);
        }
        self.progress.restart_clock();
        while self.trainer.state.step < self.trainer.recipe.steps {
            self.trainer.interrupt.check()?;
            self.lock.check()?;
            self.step(&mut advisor)?;
            self.saver.poll()?;
        }
        Ok(())
    }

    fn step(&mut self, advisor: &mut Advisor) -> Result<()> {
        let recipe = self.trainer.recipe;
        let (batch, mut metrics) = self.train_and_log_samples()?;
        let state = self.trainer.state;
        let is_last = state.step == recipe.steps;
        let most_skipped = if is_last { MOST_SKIPPED_AT_THE_END } else { MOST_SKIPPED_UPDATES };
        let diverged = state.skipped_in_a_row >= most_skipped;

        // The step is whole, so it is logged even if its evaluation is cut short.
        let evaluated = if diverged { Ok(None) } else { self.evaluate_if_due() };
        let evaluation = evaluated.as_ref().ok().and_then(Option::as_ref);
        metrics.times.eval = evaluation.map(|&(_, seconds)| seconds);
        let mut snapshot = Ok(None);
        // Weights that give no finite gradient must not push the sound checkpoints out.
        let is_sound = state.skipped_in_a_row == 0 || (is_last && !diverged);
        if evaluated.is_ok() && is_sound && self.is_due(recipe.checkpoint.every) {
            self.progress.begin("checkpoint");
            let seconds = metrics.times.checkpoint.insert(0.0);
            snapshot = timed(seconds, || self.snapshot()).map(Some);
        }
        self.logs.write_metrics(&metrics)?;
        if let Some(snapshot) = snapshot? {
            self.commit(snapshot)?;
        }

        self.progress.finish_step(&metrics);
        if let Some((evaluation, _)) = evaluation {
            self.announce(evaluation, advisor);
        }
        self.summary.add_step(&metrics);
        advisor.review(recipe, batch.as_ref(), &metrics).iter().for_each(|warning| self.progress.warn(warning));
        if diverged {
            bail!("the gradient was not finite in {} updates in a row, {DIVERGED}", state.skipped_in_a_row);
        }
        evaluated.map(drop)
    }

    /// A warm start samples no batch.
    fn train_and_log_samples(&mut self) -> Result<(Option<Batch>, Metrics)> {
        let recipe = self.trainer.recipe;
        let mut set = self.inputs.problem_set(Split::Train);
        if let Some(sft) = &recipe.sft {
            let (rows, metrics) = self.trainer.supervised_step(&set, sft.batch, &self.progress)?;
            self.logs.write_demonstrations(metrics.step, &rows, &set.model.tokenizer, recipe.log.samples)?;
            return Ok((None, metrics));
        }
        set.rewards.begin_step(self.trainer.state.step + 1);
        let (batch, metrics) = self.trainer.step(&mut set, &self.progress)?;
        self.logs.write_samples(metrics.step, &batch, self.inputs, recipe.log.samples)?;
        Ok((Some(batch), metrics))
    }

    /// Fails for weights that have diverged.
    fn snapshot(&mut self) -> Result<Snapshot> {
        let (backend, state) = (&mut *self.trainer.backend, self.trainer.state);
        ensure!(
            gives_finite_gradient(&mut *backend.learner()?, &self.inputs.train_problems()[0].prompt_ids)?,
            "the weights of step {} give a gradient that is not finite, {DIVERGED}",
            state.step
        );
        self.saver.snapshot(backend, state)
    }

    /// Starts writing the current step's snapshot.
    fn commit(&mut self, snapshot: Snapshot) -> Result<()> {
        self.saver.commit(snapshot, self.logs.files()?);
        self.saved_step = self.trainer.state.step;
        Ok(())
    }

    fn is_due(&self, every: u64) -> bool {
        let step = self.trainer.state.step;
        step.is_multiple_of(every) || step >= self.trainer.recipe.steps
    }

    /// Also returns the seconds that it took.
    fn evaluate_if_due(&mut self) -> Result<Option<(Evaluation, f64)>> {
        if self.inputs.eval.is_none() || !self.is_due(self.trainer.recipe.eval.every) {
            return Ok(None);
        }
        let Trainer { backend, interrupt, state, .. } = &mut self.trainer;
        let mut seconds = 0.0;
        self.inputs.rewards.begin_evaluation(state.step);
        let mut watch = self.progress.watch("eval", interrupt);
        let evaluation =
            timed(&mut seconds, || evaluate(&mut *backend.engine(), self.inputs.problem_set(Split::Eval), &mut watch))?;
        drop(watch);
        let step = state.step;
        self.lock.check()?;
        SavedAnswers(&self.lock.folder).write(step, &evaluation)?;
        self.logs.write_evaluation(step, &evaluation)?;
        self.prune_answers()?;
        Ok(Some((evaluation, seconds)))
    }

    fn prune_answers(&self) -> Result<()> {
        self.lock.check()?;
        SavedAnswers(&self.lock.folder).prune(self.saved_step)
    }

    fn announce(&self, evaluation: &Evaluation, advisor: &mut Advisor) {
        let percent = |share: Option<f64>| share.map_or("-".into(), |share| format!("{:.1}%", 100.0 * share));
        let error = evaluation.standard_error.map_or(String::new(), |error| format!(" ± {:.1}", 100.0 * error));
        let passed = match self.trainer.recipe.eval.answers {
            1 => String::new(),
            answers => format!(", pass@{answers} {}", percent(evaluation.pass_at_k)),
        };
        self.progress.note(format!(
            "eval at step {}: accuracy {}{error} on {} problems{passed}, {} truncated",
            self.trainer.state.step,
            percent(evaluation.accuracy),
            evaluation.problems,
            percent(Some(evaluation.truncated))
        ));
        for warning in advisor.review_evaluation(self.trainer.recipe, evaluation) {
            self.progress.warn(warning);
        }
    }

    fn save_before_leaving(&mut self) -> Result<()> {
        let state = self.trainer.state;
        if state.step > self.saved_step {
            self.progress.note(format!("Saving step {}; another SIGINT or SIGTERM exits at once", state.step));
            let snapshot = self.snapshot()?;
            self.commit(snapshot)?;
        }
        self.saver.wait()
    }
}
