//! Learn: one Adam update for each minibatch. An update is forward, the loss's gradient, backward, clip and apply.

use anyhow::Result;

use super::loss::{LogProbs, Loss, Totals};
use super::minibatch::Minibatch;
use super::monitor::{Monitor, Stage};
use super::optimizer::{LossScale, learning_rate};
use super::pack::{MicroBatch, pack};
use super::state::State;
use crate::backend::{AdamStep, Backend, Learner, Packed, Precision, Scorer, Scores};
use crate::recipe::Recipe;

pub struct Learning<'a> {
    pub recipe: &'a Recipe,
    pub micro_batch_tokens: usize,
    pub monitor: &'a Monitor<'a>,
}

/// What an update measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct Update {
    pub totals: Totals,
    /// Not finite if the update was skipped.
    pub grad_norm: f64,
    pub lr: f64,
    pub loss_scale: Option<f64>,
    pub has_reference: bool,
    pub has_teacher: bool,
}

impl Update {
    pub fn was_applied(&self) -> bool {
        self.grad_norm.is_finite()
    }
}

/// A minibatch in micro-batches, with the log-probs that must be taken before the weights move.
struct Prepared<'a> {
    minibatch: &'a Minibatch<'a>,
    micro_batches: Vec<(MicroBatch<'a>, EarlierLogProbs)>,
    /// No update of this step comes before it, so the run can still stop at the last whole step.
    is_first: bool,
}

#[derive(Default)]
struct EarlierLogProbs {
    /// `None` in the first update, whose own forward pass gives them.
    old: Option<Vec<f32>>,
    reference: Option<Vec<f32>>,
    teacher: Option<Vec<f32>>,
}

impl Learning<'_> {
    pub fn learn(
        &self,
        backend: &mut dyn Backend,
        minibatches: &[Minibatch<'_>],
        state: &mut State,
    ) -> Result<Vec<Update>> {
        let mut updates = Vec::new();
        for prepared in self.prepare(backend, minibatches)? {
            updates.push(self.update(backend, &prepared, state)?);
            self.monitor.time(Stage::UpdateWeights, || backend.update_weights())?;
        }
        Ok(updates)
    }

    fn prepare<'a>(&self, backend: &mut dyn Backend, minibatches: &'a [Minibatch<'a>]) -> Result<Vec<Prepared<'a>>> {
        let mut all = Vec::new();
        for minibatch in minibatches {
            let mut prepared = Prepared { minibatch, micro_batches: Vec::new(), is_first: all.is_empty() };
            for batch in pack(&minibatch.prompts, self.micro_batch_tokens) {
                let earlier = self.earlier_logprobs(backend, &batch.packed, prepared.is_first)?;
                prepared.micro_batches.push((batch, earlier));
            }
            all.push(prepared);
        }
        Ok(all)
    }

    fn earlier_logprobs(&self, backend: &mut dyn Backend, batch: &Packed, is_first: bool) -> Result<EarlierLogProbs> {
        let temperature = self.temperature();
        let timed = |score: &mut dyn FnMut() -> Result<Scores>| -> Result<_> {
            self.monitor.interrupt.check()?;
            Ok(Some(self.monitor.run(Stage::LogProbs, score)?.logprobs))
        };
        let mut earlier = EarlierLogProbs::default();
        if !is_first {
            earlier.old = timed(&mut || backend.learner()?.score(Scorer::Policy, batch, temperature))?;
        }
        if self.has_reference() {
            earlier.reference = timed(&mut || backend.learner()?.score(Scorer::Reference, batch, temperature))?;
        }
        if self.recipe.teacher.is_some() {
            earlier.teacher = timed(&mut || backend.score_by_teacher(batch, temperature))?;
        }
        Ok(earlier)
    }

    /// A gradient that is not finite never reaches the weights.
    fn update(&self, backend: &mut dyn Backend, prepared: &Prepared<'_>, state: &mut State) -> Result<Update> {
        let lr = learning_rate(&self.recipe.optimizer, state.step, self.recipe.steps);
        let (has_reference, has_teacher) = (self.has_reference(), self.recipe.teacher.is_some());
        let mut update = Update { grad_norm: f64::NAN, lr, has_reference, has_teacher, ..Update::default() };
        for scale in self.loss_scales(prepared.minibatch, state) {
            update.loss_scale = scale.map(|scale| scale.factor(prepared.minibatch.tokens));
            let factor = update.loss_scale.unwrap_or(1.0);
            let mut learner = backend.learner()?;
            update.totals = self.accumulate_gradient(&mut *learner, prepared, factor)?;
            update.grad_norm = self.monitor.time(Stage::Optimizer, || learner.gradient_norm())? / factor;
            if update.was_applied() {
                state.updates += 1;
                state.skipped_in_a_row = 0;
                if let Some(scale) = scale {
                    state.loss_scale = scale.after_success();
                }
                let step = self.adam_step(&update, state.updates, factor);
                self.monitor.time(Stage::Optimizer, || learner.apply_gradient(step))?;
                return Ok(update);
            }
        }
        state.skipped_in_a_row += 1;
        Ok(update)
    }

    /// One for each attempt at an update. An fp16 overflow costs another pass at a lower scale, not the rollout.
    fn loss_scales(&self, minibatch: &Minibatch<'_>, state: &State) -> Vec<Option<LossScale>> {
        if !minibatch.is_sound {
            return Vec::new();
        }
        match self.recipe.model.precision {
            Precision::Bf16 => vec![None],
            Precision::Fp16 => state.loss_scale.and_fallbacks().map(Some).collect(),
        }
    }

    fn accumulate_gradient(
        &self,
        learner: &mut dyn Learner,
        prepared: &Prepared<'_>,
        loss_scale: f64,
    ) -> Result<Totals> {
        let monitor = self.monitor;
        let mut loss = Loss::new(self.recipe);
        let tokens = prepared.micro_batches.iter().map(|(batch, _)| batch.packed.targets.len()).sum();
        monitor.observer.begin("update");
        for (batch, earlier) in &prepared.micro_batches {
            if prepared.is_first {
                monitor.interrupt.check()?;
            }
            let (scores, backward) =
                monitor.time(Stage::LogProbs, || learner.forward(&batch.packed, self.temperature()))?;
            monitor.time(Stage::Gradient, || {
                let logprobs = LogProbs {
                    current: &scores.logprobs,
                    old: earlier.old.as_ref().unwrap_or(&scores.logprobs),
                    reference: earlier.reference.as_deref(),
                    teacher: earlier.teacher.as_deref(),
                };
                let d_logprobs = loss.add(&batch.sequences, logprobs, &scores.entropies);
                backward(&d_logprobs.iter().map(|d_logprob| (d_logprob * loss_scale) as f32).collect::<Vec<_>>())
            })?;
            monitor.observer.advance(loss.totals.tokens, loss.totals.tokens, tokens);
        }
        Ok(loss.totals)
    }

    fn adam_step(&self, update: &Update, count: u64, loss_scale: f64) -> AdamStep {
        let settings = &self.recipe.optimizer;
        AdamStep {
            count,
            lr: update.lr,
            betas: settings.betas,
            eps: settings.eps,
            weight_decay: settings.weight_decay,
            gradient_scale: (settings.clip_norm / (update.grad_norm + 1e-6)).min(1.0) / loss_scale,
        }
    }

    fn has_reference(&self) -> bool {
        self.recipe.loss.kl > 0.0
    }

    fn temperature(&self) -> f32 {
        if self.recipe.sft.is_some() { 1.0 } else { self.recipe.rollout.temperature as f32 }
    }
}
