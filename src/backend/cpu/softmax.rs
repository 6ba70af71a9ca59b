//! The distribution that one row of logits stands for.

use crate::backend::Sampling;

pub struct Distribution<'a> {
    logits: &'a [f32],
    temperature: f32,
    row_max: f32,
    /// `exp((logit - row_max) / temperature)`, which is proportional to the probability.
    masses: Vec<f32>,
    row_sum: f64,
}

impl<'a> Distribution<'a> {
    pub fn new(logits: &'a [f32], temperature: f32) -> Self {
        let row_max = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let masses: Vec<f32> = logits.iter().map(|logit| ((logit - row_max) / temperature).exp()).collect();
        let row_sum = masses.iter().map(|&mass| f64::from(mass)).sum();
        Self { logits, temperature, row_max, masses, row_sum }
    }

    pub fn logprob(&self, token: u32) -> f32 {
        (self.logits[token as usize] - self.row_max) / self.temperature - self.row_sum.ln() as f32
    }

    pub fn entropy(&self) -> f32 {
        let weighted =
            self.masses.iter().zip(self.logits).map(|(mass, logit)| f64::from(mass * (logit - self.row_max)));
        (self.row_sum.ln() - weighted.sum::<f64>() / self.row_sum / f64::from(self.temperature)) as f32
    }

    /// The first of the likeliest tokens. Like `sample`, it gives `None` if the logits are not finite.
    pub fn likeliest(&self) -> Option<u32> {
        if !self.row_sum.is_finite() {
            return None;
        }
        self.logits.iter().position(|&logit| logit == self.row_max).map(|token| token as u32)
    }

    /// The token at which the cumulative probability passes `unit`, a number in [0, 1).
    pub fn sample(&self, unit: f32) -> Option<u32> {
        let target = f64::from(unit) * self.row_sum;
        self.cumulative_masses().position(|sum| sum > target).map(|token| token as u32)
    }

    fn cumulative_masses(&self) -> impl Iterator<Item = f64> {
        self.masses.iter().scan(0.0, |sum, &mass| {
            *sum += f64::from(mass);
            Some(*sum)
        })
    }

    /// Writes the loss's gradient by each logit, given that by the log-prob of `token`.
    pub fn backward(&self, token: u32, d_logprob: f32, d_logits: &mut [f32]) {
        let scale = d_logprob / self.temperature;
        let per_mass = -scale / self.row_sum as f32;
        d_logits.iter_mut().zip(&self.masses).for_each(|(d_logit, mass)| *d_logit = per_mass * mass);
        d_logits[token as usize] += scale;
    }
}

/// Minus infinity in place of the logits that top-k and top-p leave out. A NaN stays.
pub fn truncated(logits: &[f32], sampling: Sampling) -> Vec<f32> {
    let mask_below = |cutoff: f32, logits: &[f32]| -> Vec<f32> {
        logits.iter().map(|&logit| if logit < cutoff { f32::NEG_INFINITY } else { logit }).collect()
    };
    let mut sorted = logits.to_vec();
    sorted.sort_unstable_by(|left, right| right.total_cmp(left));
    let last_of_top_k = sampling.top_k.unwrap_or(usize::MAX).min(sorted.len()) - 1;
    let top_k = mask_below(sorted[last_of_top_k], &sorted);

    let distribution = Distribution::new(&top_k, sampling.temperature);
    let wanted = f64::from(sampling.top_p.unwrap_or(1.0)) * distribution.row_sum;
    let last_of_top_p = distribution.cumulative_masses().position(|sum| sum >= wanted);
    mask_below(sorted[last_of_top_p.unwrap_or(last_of_top_k)], logits)
}

#[test]
fn top_p_is_a_share_of_what_top_k_leaves() {
    let logits = [0.1_f32, 0.4, 0.05, 0.25, 0.1, 0.1].map(|probability| 2.0 * probability.ln());
    let kept = |top_k, top_p| -> Vec<usize> {
        let logits = truncated(&logits, Sampling { temperature: 2.0, top_k, top_p });
        (0..logits.len()).filter(|&token| logits[token].is_finite()).collect()
    };
    assert_eq!(kept(Some(2), None), [1, 3]);
    assert_eq!(kept(Some(3), None), [0, 1, 3, 4, 5], "ties stay together");
    assert_eq!(kept(Some(99), Some(1.0)), [0, 1, 2, 3, 4, 5]);
    assert_eq!(kept(None, Some(0.6)), [1, 3]);
    assert_eq!(kept(Some(2), Some(0.6)), [1]);
    assert_eq!(kept(None, Some(1e-9)), [1]);
}
