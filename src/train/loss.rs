//! Every loss, as its gradient by each token's log-prob. docs/maths.md has the formulas.

use std::ops::Range;

use super::minibatch::Weighted;
use crate::recipe::{LossKind, Recipe};

/// One for each sampled token.
#[derive(Clone, Copy)]
pub struct LogProbs<'a> {
    pub current: &'a [f32],
    /// Before the step's first update.
    pub old: &'a [f32],
    /// Under the starting weights, when there is a KL term.
    pub reference: Option<&'a [f32]>,
    pub teacher: Option<&'a [f32]>,
}

impl LogProbs<'_> {
    fn slice(self, tokens: Range<usize>) -> Self {
        let [reference, teacher] = [self.reference, self.teacher].map(|all| all.map(|all| &all[tokens.clone()]));
        Self { current: &self.current[tokens.clone()], old: &self.old[tokens], reference, teacher }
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
    pub teacher_kl: f64,
    pub gap: f64,
}

/// The loss of one update, summed a micro-batch at a time.
pub struct Loss<'a> {
    recipe: &'a Recipe,
    pub totals: Totals,
}

impl<'a> Loss<'a> {
    pub fn new(recipe: &'a Recipe) -> Self {
        Self { recipe, totals: Totals::default() }
    }

    /// Adds a micro-batch, and returns the loss's gradient by each of its current log-probs.
    pub fn add(&mut self, sequences: &[&Weighted<'_>], logprobs: LogProbs<'_>, entropies: &[f32]) -> Vec<f64> {
        self.totals.entropy += entropies.iter().copied().map(f64::from).sum::<f64>();
        let mut d_logprobs = Vec::with_capacity(logprobs.current.len());
        for weighted in sequences {
            let tokens = d_logprobs.len()..d_logprobs.len() + weighted.advantages.len();
            self.totals.tokens += tokens.len();
            match self.recipe.sft {
                Some(_) => self.add_cross_entropy(weighted, &logprobs.current[tokens], &mut d_logprobs),
                None => self.add_policy_gradient(weighted, logprobs.slice(tokens), &mut d_logprobs),
            }
        }
        d_logprobs
    }

    fn add_cross_entropy(&mut self, weighted: &Weighted<'_>, logprobs: &[f32], d_logprobs: &mut Vec<f64>) {
        for (weight, &logprob) in weighted.advantages.iter().zip(logprobs) {
            d_logprobs.push(-weight / weighted.divisor);
            self.totals.loss -= weight * f64::from(logprob) / weighted.divisor;
        }
    }

    fn add_policy_gradient(&mut self, weighted: &Weighted<'_>, logprobs: LogProbs<'_>, d_logprobs: &mut Vec<f64>) {
        let settings = &self.recipe.loss;
        let length = weighted.advantages.len();
        let teacher_weight = self.recipe.teacher.as_ref().map_or(0.0, |teacher| teacher.weight);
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
            // Its mean over sampled tokens is the reverse KL divergence to the teacher.
            let teacher_kl = logprobs.teacher.map_or(0.0, |teacher| f64::from(logprobs.old[token] - teacher[token]));
            let objective = self.objective(log_ratio.exp(), advantage - teacher_weight * teacher_kl, logprob);
            // Schulman's k3 estimator of the KL divergence, `exp(drift) - 1 - drift`.
            let drift = logprobs.reference.map_or(0.0, |reference| f64::from(reference[token]) - logprob);
            let kl = drift.exp_m1() - drift;
            let d_kl = -drift.exp_m1();
            d_logprobs.push((-importance * objective.gradient + settings.kl * d_kl) / weighted.divisor);
            self.totals.loss += (-importance * objective.value + settings.kl * kl) / weighted.divisor;
            self.totals.kl += kl;
            self.totals.teacher_kl += teacher_kl;
            self.totals.gap += gap(token).abs();
            self.totals.clipped += usize::from(objective.clipped);
        }
    }

    fn objective(&self, ratio: f64, advantage: f64, logprob: f64) -> Objective {
        let settings = &self.recipe.loss;
        let (low, high) = (1.0 - settings.clip_low(), 1.0 + settings.clip_high());
        if settings.kind == LossKind::Cispo {
            let gradient = ratio.clamp(0.0, high) * advantage;
            return Objective { value: gradient * logprob, gradient, clipped: ratio > high };
        }
        let unclipped = ratio * advantage;
        let clipped = ratio.clamp(low, high) * advantage;
        if clipped < unclipped {
            Objective { value: clipped, gradient: 0.0, clipped: true }
        } else {
            Objective { value: unclipped, gradient: unclipped, clipped: false }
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
    use crate::recipe::{LossSettings, SftSettings, TeacherSettings};
    use crate::sequence::Sequence;

    const OLD: [f32; 3] = [-0.5, -1.0, -2.5];

    fn evaluate(settings: &LossSettings, advantage: f64, current: &[f32]) -> (Totals, Vec<f64>) {
        evaluate_recipe(&Recipe { loss: settings.clone(), ..Recipe::default() }, advantage, current)
    }

    fn evaluate_recipe(recipe: &Recipe, advantage: f64, current: &[f32]) -> (Totals, Vec<f64>) {
        let teacher = recipe.teacher.as_ref().map(|_| &[-0.25, -3.0, -2.5][..]);
        let weighted = Weighted { sequence: &Sequence::of(&[7; 3]), advantages: vec![advantage; 3], divisor: 6.0 };
        let logprobs = LogProbs { current, old: &OLD, reference: Some(&[-0.75, -1.5, -2.0]), teacher };
        let mut loss = Loss::new(recipe);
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
    fn a_teacher_adds_to_each_tokens_advantage() {
        let teacher = Some(TeacherSettings { weight: 2.0, ..TeacherSettings::default() });
        let loss = LossSettings { mismatch_cap: 0.125, ..LossSettings::default() };
        let (totals, d_logprobs) = evaluate_recipe(&Recipe { teacher, loss, ..Recipe::default() }, 1.0, &OLD);
        assert_eq!(d_logprobs, [1.5, -3.0, 1.0].map(|advantage| -0.125 * advantage / 6.0));
        assert_eq!(totals.teacher_kl, -0.25 + 2.0);
    }

    #[test]
    fn a_warm_starts_loss_is_the_cross_entropy() {
        let recipe = Recipe { sft: Some(SftSettings::default()), ..Recipe::default() };
        let (totals, d_logprobs) = evaluate_recipe(&recipe, 1.0, &[-1.5, -3.0, -4.5]);
        assert_eq!((totals.loss, totals.tokens, d_logprobs), (1.5, 3, vec![-1.0 / 6.0; 3]));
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
