//! Every loss, as one derivative a token. docs/maths.md has the formulas.

use super::batch::{Group, Sample};
use crate::recipe::{LossKind, LossSettings};

/// One answer's log-probs, one a token.
pub struct LogProbs<'a> {
    pub current: &'a [f32],
    /// Before the step's first update.
    pub old: &'a [f32],
    /// Under the starting weights, when there is a KL term.
    pub reference: Option<&'a [f32]>,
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

/// The loss of one update.
pub struct Loss<'a> {
    settings: &'a LossSettings,
    max_tokens: usize,
    answers: usize,
    /// Answer tokens that are not masked, whether or not they have a gradient.
    pub tokens: usize,
}

impl<'a> Loss<'a> {
    pub fn new(settings: &'a LossSettings, max_tokens: usize, groups: &[Group]) -> Self {
        let samples = || groups.iter().flat_map(|group| &group.samples);
        let mut loss = Self { settings, max_tokens, answers: samples().count(), tokens: 0 };
        loss.tokens = samples().filter(|sample| !loss.masks(sample)).map(|sample| sample.answer.tokens.len()).sum();
        loss
    }

    fn masks(&self, sample: &Sample) -> bool {
        self.settings.mask_truncated && sample.answer.truncated
    }

    pub fn has_gradient(&self, sample: &Sample) -> bool {
        !self.masks(sample) && (sample.advantage != 0.0 || self.settings.kl > 0.0)
    }

    /// Appends the derivative of the update's loss by each of the answer's current log-probs.
    pub fn differentiate(&self, sample: &Sample, logprobs: &LogProbs<'_>, totals: &mut Totals, out: &mut Vec<f64>) {
        let (settings, length) = (self.settings, logprobs.current.len());
        let divisor = match settings.kind {
            LossKind::Dapo | LossKind::Cispo => self.tokens,
            LossKind::Grpo | LossKind::Gspo => self.answers * length,
            LossKind::DrGrpo => self.answers * self.max_tokens,
        } as f64;
        let gap = |token: usize| f64::from(logprobs.old[token] - sample.answer.logprobs[token]);
        let mismatch = |token: usize| gap(token).exp().min(settings.mismatch_cap);
        let log_ratio = |token: usize| f64::from(logprobs.current[token] - logprobs.old[token]);
        let average = |of: &dyn Fn(usize) -> f64| (0..length).map(of).sum::<f64>() / length as f64;
        // With one ratio for the answer, each token moves every token's term, so it takes their mean weight.
        let shared = (settings.kind == LossKind::Gspo).then(|| (average(&log_ratio), average(&mismatch)));

        for token in 0..length {
            let logprob = f64::from(logprobs.current[token]);
            let (log_ratio, weight) = shared.unwrap_or_else(|| (log_ratio(token), mismatch(token)));
            let gain = self.gain(log_ratio.exp(), sample.advantage, logprob);
            let drift = logprobs.reference.map_or(0.0, |reference| f64::from(reference[token]) - logprob);
            let growth = drift.exp_m1();
            out.push((-weight * gain.slope - settings.kl * growth) / divisor);
            totals.loss += (-weight * gain.value + settings.kl * (growth - drift)) / divisor;
            totals.kl += growth - drift;
            totals.gap += gap(token).abs();
            totals.clipped += usize::from(gain.clipped);
        }
        totals.tokens += length;
    }

    fn gain(&self, ratio: f64, advantage: f64, logprob: f64) -> Gain {
        let (low, high) = (1.0 - self.settings.clip_low(), 1.0 + self.settings.clip_high());
        if self.settings.kind == LossKind::Cispo {
            let slope = ratio.clamp(0.0, high) * advantage;
            return Gain { value: slope * logprob, slope, clipped: ratio > high };
        }
        let (free, bounded) = (ratio * advantage, ratio.clamp(low, high) * advantage);
        if bounded < free {
            Gain { value: bounded, slope: 0.0, clipped: true }
        } else {
            Gain { value: free, slope: free, clipped: false }
        }
    }
}

/// A token's policy term, which training raises, and its derivative by the log of the ratio.
struct Gain {
    value: f64,
    slope: f64,
    clipped: bool,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::batch::tests::group;

    const OLD: [f32; 3] = [-0.5, -1.0, -2.5];

    fn evaluate(settings: &LossSettings, advantage: f64, current: &[f32]) -> (Totals, Vec<f64>) {
        let groups = [group(&[0.0; 3])];
        let sample = Sample { advantage, ..groups[0].samples[2].clone() };
        let logprobs = LogProbs { current, old: &OLD, reference: Some(&[-0.75, -1.5, -2.0]) };
        let (mut totals, mut derivatives) = Default::default();
        Loss::new(settings, 10, &groups).differentiate(&sample, &logprobs, &mut totals, &mut derivatives);
        (totals, derivatives)
    }

    #[test]
    fn derivatives_match_finite_differences() {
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
    fn each_loss_has_its_own_divisor() {
        for (kind, divisor) in [(LossKind::Dapo, 6.0), (LossKind::Grpo, 9.0), (LossKind::DrGrpo, 30.0)] {
            let (_, derivatives) = evaluate(&LossSettings { kind, ..LossSettings::default() }, 1.0, &OLD);
            assert_eq!(derivatives[1], -1.0 / divisor, "{kind}");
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
