//! One Adam update: forward, the loss's derivatives, backward, clip, apply.

use anyhow::Result;

use super::batch::Group;
use super::loss::{LogProbs, Loss, Totals};
use super::metrics::{Times, timed};
use super::optimizer::learning_rate;
use super::pack::{MicroBatch, pack};
use super::{State, Trainer};
use crate::backend::{AdamStep, Pass, Precision};
use crate::progress::Progress;

/// An update's answers, with the log-probs that must be taken before the weights move.
pub struct Part<'a> {
    loss: Loss<'a>,
    batches: Vec<Prepared<'a>>,
    /// No update of this step comes before it, so the run can still stop at the last whole step.
    is_first: bool,
    /// Weights that have blown up give equal rewards, and so a zero gradient that would hide the fault.
    sampled_soundly: bool,
}

struct Prepared<'a> {
    batch: MicroBatch<'a>,
    /// `None` in the first update, whose own forward pass gives them.
    old: Option<Vec<f32>>,
    reference: Option<Vec<f32>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Update {
    pub totals: Totals,
    pub grad_norm: f64,
    pub lr: f64,
    pub loss_scale: Option<f64>,
    pub has_reference: bool,
}

impl Update {
    pub fn was_applied(&self) -> bool {
        self.grad_norm.is_finite()
    }
}

impl<'r> Trainer<'r> {
    /// Splits the groups among the step's updates, and packs the answers that have a gradient.
    pub(super) fn prepare<'a>(&mut self, groups: &'a [Group], times: &mut Times) -> Result<Vec<Part<'a>>>
    where
        'r: 'a,
    {
        let recipe = self.recipe;
        let mut parts = Vec::new();
        for groups in groups.chunks(groups.len() / recipe.loss.updates) {
            let (loss, is_first) = (Loss::new(&recipe.loss, recipe.rollout.max_tokens, groups), parts.is_empty());
            let mut batches = Vec::new();
            for batch in pack(groups, |sample| loss.has_gradient(sample), self.micro_batch_tokens) {
                let mut score = |needed: bool, pass| {
                    self.interrupt.check()?;
                    let forward = || self.backend.forward(&batch.groups, pass, recipe.rollout.temperature as f32);
                    needed.then(|| Ok(timed(&mut times.log_probs, forward)?.logprobs)).transpose() as Result<_>
                };
                let (old, reference) = (score(!is_first, Pass::Score)?, score(recipe.loss.kl > 0.0, Pass::Reference)?);
                batches.push(Prepared { batch, old, reference });
            }
            let mut samples = groups.iter().flat_map(|group| &group.samples);
            let sampled_soundly = samples.all(|sample| sample.answer.logprobs.iter().all(|value| value.is_finite()));
            parts.push(Part { loss, batches, is_first, sampled_soundly });
        }
        Ok(parts)
    }

    /// A gradient that is not finite never reaches the weights.
    pub(super) fn update(
        &mut self,
        part: &Part<'_>,
        state: &mut State,
        times: &mut Times,
        progress: &Progress,
    ) -> Result<Update> {
        let (recipe, settings) = (self.recipe, &self.recipe.optimizer);
        let scaled = recipe.model.precision == Precision::Fp16;
        let mut update = Update {
            totals: Totals::default(),
            grad_norm: f64::NAN,
            lr: learning_rate(settings, state.step, recipe.steps),
            loss_scale: None,
            has_reference: recipe.loss.kl > 0.0,
        };
        // An fp16 overflow costs another pass at a lower scale, not the rollout.
        let attempts = if scaled { usize::MAX } else { 1 };
        for scale in state.loss_scale.and_fallbacks().take(if part.sampled_soundly { attempts } else { 0 }) {
            update.loss_scale = scaled.then(|| scale.factor(part.loss.tokens));
            let factor = update.loss_scale.unwrap_or(1.0);
            update.totals = self.accumulate_gradient(part, factor, times, progress)?;
            update.grad_norm = timed(&mut times.optimizer, || self.backend.gradient_norm())? / factor;
            let adam = update.was_applied().then(|| AdamStep {
                count: state.updates + 1,
                lr: update.lr,
                betas: settings.betas,
                eps: settings.eps,
                weight_decay: settings.weight_decay,
                gradient_scale: (settings.clip_norm / (update.grad_norm + 1e-6)).min(1.0) / factor,
            });
            timed(&mut times.optimizer, || self.backend.apply_gradient(adam))?;
            if update.was_applied() {
                state.updates += 1;
                state.skipped_in_a_row = 0;
                state.loss_scale = if scaled { scale.after_success() } else { scale };
                return Ok(update);
            }
        }
        state.skipped_in_a_row += 1;
        Ok(update)
    }

    fn accumulate_gradient(
        &mut self,
        part: &Part<'_>,
        loss_scale: f64,
        times: &mut Times,
        progress: &Progress,
    ) -> Result<Totals> {
        let temperature = self.recipe.rollout.temperature as f32;
        let tokens = part.batches.iter().map(|prepared| prepared.batch.answer_tokens()).sum();
        let mut totals = Totals::default();
        progress.begin("update");
        for prepared in &part.batches {
            if part.is_first {
                self.interrupt.check()?;
            }
            let groups = &prepared.batch.groups;
            let scores = timed(&mut times.log_probs, || self.backend.forward(groups, Pass::Train, temperature))?;
            timed(&mut times.gradient, || {
                totals.entropy += scores.entropies.iter().copied().map(f64::from).sum::<f64>();
                let derivatives = prepared.derivatives(&part.loss, &scores.logprobs, &mut totals);
                self.backend.backward(&derivatives.iter().map(|slope| (slope * loss_scale) as f32).collect::<Vec<_>>())
            })?;
            progress.advance(totals.tokens, totals.tokens, tokens);
        }
        Ok(totals)
    }
}

impl Prepared<'_> {
    fn derivatives(&self, loss: &Loss<'_>, current: &[f32], totals: &mut Totals) -> Vec<f64> {
        let mut derivatives = Vec::with_capacity(current.len());
        for sample in &self.batch.samples {
            let tokens = derivatives.len()..derivatives.len() + sample.answer.tokens.len();
            let logprobs = LogProbs {
                current: &current[tokens.clone()],
                old: &self.old.as_deref().unwrap_or(current)[tokens.clone()],
                reference: self.reference.as_deref().map(|reference| &reference[tokens]),
            };
            loss.differentiate(sample, &logprobs, totals, &mut derivatives);
        }
        derivatives
    }
}
