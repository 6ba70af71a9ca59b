//! Every loss, as its gradient by each token's log-prob. docs/maths.md has the formulas.

use std::ops::Range;

use super::minibatch::Weighted;
use crate::recipe::{LossKind, LossSettings};

/// One for each sampled token.
#[derive(Clone, Copy)]
pub struct LogProbs<'a> {
    pub current: &'a [f32],
    /// Before the step's first update.
    pub old: &'a [f32],
    /// Under the starting weights, when there is a KL term.
    pub reference: Option<&'a [f32]>,
}

impl LogProbs<'_> {
    fn slice(self, tokens: Range<usize>) -> Self {
        let reference = self.reference.map(|reference| &reference[tokens.clone()]);
        Self { current: &self.current[tokens.clone()], old: &self.old[tokens], reference }
    }
}

/// Sums over trained tokens. Only `loss` is already divided.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub loss: f64,
    pub tokens: usize,
    pub clipped: usize,
    pub entropy: f64,
    pub kl: f64,
    pub gap: f64,
}

/// The loss of one update, summed a micro-batch at a time.
pub struct Loss<'a> {
    settings: &'a LossSettings,
    pub totals: Totals,
}

impl<'a> Loss<'a> {
    pub fn new(settings: &'a LossSettings) -> Self {
        Self { settings, totals: Totals::default() }
    }

    /// Adds a micro-batch, and returns the loss's gradient by each of its current log-probs.
    pub fn add(&mut self, sequences: &[&Weighted<'_>], logprobs: LogProbs<'_>, entropies: &[f32]) -> Vec<f64> {
        self.totals.entropy += entropies.iter().copied().map(f64::from).sum::<f64>();
        let mut d_logprobs = Vec::with_capacity(logprobs.current.len());
        for weighted in sequences {
            let tokens = d_logprobs.len()..d_logprobs.len() + weighted.advantages.len();
            self.add_sequence(weighted, logprobs.slice(tokens), &mut d_logprobs);
        }
        d_logprobs
    }

    fn add_sequence(&mut self, weighted: &Weighted<'_>, logprobs: LogProbs<'_>, d_logprobs: &mut Vec<f64>) {
        let (settings, length) = (self.settings, weighted.advantages.len());
        let gap = |token: usize| f64::from(logprobs.old[token] - weighted.sequence.logprobs[token]);
        // Truncated importance sampling, for the engine's policy being not quite the learner's.
        let importance = |token: usize| gap(token).exp().min(settings.mismatch_cap);
        let log_ratio = |token: usize| f64::from(logprobs.current[token] - logprobs.old[token]);
        let average = |of: &dyn Fn(usize) -> f64| (0..length).map(of).sum::<f64>() / length as f64;
        // With one ratio for the sequence, each token moves every token's term, so it takes their mean weight.
        let shared = (settings.kind == LossKind::Gspo).then(|| (average(&log_ratio), average(&importance)));

        for (token, &advantage) in weighted.advantages.iter().enumerate() {
            let logprob = f64::from(logprobs.current[token]);
            let (log_ratio, importance) = shared.unwrap_or_else(|| (log_ratio(token), importance(token)));
            let objective = self.objective(log_ratio.exp(), advantage, logprob);
            // Schulman's k3 estimator of the KL divergence, `exp(drift) - 1 - drift`.
            let drift = logprobs.reference.map_or(0.0, |reference| f64::from(reference[token]) - logprob);
            let (kl, d_kl) = (drift.exp_m1() - drift, -drift.exp_m1());
            d_logprobs.push((-importance * objective.gradient + settings.kl * d_kl) / weighted.divisor);
            self.totals.loss += (-importance * objective.value + settings.kl * kl) / weighted.divisor;
            self.totals.kl += kl;
            self.totals.gap += gap(token).abs();
            self.totals.clipped += usize::from(objective.clipped);
        }
        self.totals.tokens += length;
    }

    fn objective(&self, ratio: f64, advantage: f64, logprob: f64) -> Objective {
        let (low, high) = (1.0 - self.settings.clip_low(), 1.0 + self.settings.clip_high());
        if self.settings.kind == LossKind::Cispo {
            let gradient = ratio.clamp(0.0, high) * advantage;
            return Objective { value: gradient * logprob, gradient, clipped: ratio > high };
        }
        let (free, bounded) = (ratio * advantage, ratio.clamp(low, high) * advantage);
        if bounded < free {
            Objective { value: bounded, gradient: 0.0, clipped: true }
        } else {
            Objective { value: free, gradient: free, clipped: false }
        }
    }
}

/// A token's policy term, which training raises, and its gradient by the log of the ratio.
struct Objective {
    value: f64,
    gradient: f64,
    clipped: bool,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sequence::Sequence;

    const OLD: [f32; 3] = [-0.5, -1.0, -2.5];

    fn evaluate(settings: &LossSettings, advantage: f64, current: &[f32]) -> (Totals, Vec<f64>) {
        let weighted = Weighted { sequence: &Sequence::of(&[7; 3]), advantages: vec![advantage; 3], divisor: 6.0 };
        let logprobs = LogProbs { current, old: &OLD, reference: Some(&[-0.75, -1.5, -2.0]) };
        let mut loss = Loss::new(settings);
        let d_logprobs = loss.add(&[&weighted], logprobs, &[]);
        (loss.totals, d_logprobs)
    }

    #[test]
    fn gradients_match_finite_differences() {
        const NUDGE: f32 = 1.0 / 1024.0;
        for kind in [LossKind::Dapo, LossKind::Grpo, LossKind::DrGrpo, LossKind::Gspo] {
            let settings = LossSettings { kind, kl: 0.3, mismatch_cap: 1.5, ..LossSettings::default() };
            for (advantage, token) in [0.7, -1.2].into_iter().flat_map(|a| (0..3).map(move |token| (a, token))) {
                let at = |nudge: f32| {
                    let mut current = [-0.125, -1.0625, -3.0];
                    current[token] += nudge;
                    evaluate(&settings, advantage, &current)
                };
                let measured = (at(NUDGE).0.loss - at(-NUDGE).0.loss) / f64::from(2.0 * NUDGE);
                assert!((measured - at(0.0).1[token]).abs() < 1e-6, "{kind}, advantage {advantage}, token {token}");
            }
        }
    }

    #[test]
    fn cispo_keeps_the_gradient_that_clipping_drops() {
        let raised = [-0.5, -0.25, -2.5];
        let with = |kind| evaluate(&LossSettings { kind, clip_high: Some(0.5), ..Default::default() }, 1.0, &raised);
        let (dapo, cispo) = (with(LossKind::Dapo), with(LossKind::Cispo));
        assert_eq!((dapo.1[1], dapo.0.clipped), (0.0, 1));
        assert_eq!((cispo.1[1], cispo.0.clipped), (-1.5 / 6.0, 1));
    }
}
